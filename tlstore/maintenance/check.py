"""Finding damage. Each rule and each session is read in a transaction of its own."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

from tlstore.errors import InvalidInput, StorageError
from tlstore.maintenance.walk import each_session
from tlstore.model import control
from tlstore.model.header import Header
from tlstore.results import Problem, Progress
from tlstore.search import audit as search_audit
from tlstore.search import index, stale
from tlstore.search import table as search_table
from tlstore.storage import audit
from tlstore.storage.engine.connection import DamageError, Tx
from tlstore.storage.tables import fields, inbox, messages, registry, sessions
from tlstore.storage.tables.keys import at_of
from tlstore.storage.tables.registry import Table, Values
from tlstore.storage.tables.shapes import Content
from tlstore.transaction.access import Access

_Findings = Iterator[tuple[str, str]]


def check(access: Access, rebuild_index: bool, progress: Progress | None) -> list[Problem]:
    if rebuild_index:
        stale.drop(access.database)
        index.catch_up(access.database)
    problems: list[Problem] = []

    def run(kind: str, id: str | None, body: Callable[[Tx], list[Problem]]) -> None:
        try:
            problems.extend(access.read(body))
        except DamageError as error:
            problems.append(Problem(kind, id, f"it cannot be read: {error.__cause__ or error}"))

    run("schema", None, lambda tx: [Problem("schema", None, text) for text in audit.schema_differences(tx)])
    run("integrity", None, search_audit.file_integrity)
    for rule in (*audit.orphan_rules(), *audit.RULES):
        run(rule.kind, None, partial(_breaches, rule))
    run("search", None, search_audit.problems)
    indexed = not any(problem.kind == "search" for problem in problems)
    unsound = {problem.session_id for problem in problems if problem.kind == "header"}
    try:
        for header in each_session(access, progress):
            if header.id not in unsound:
                run("integrity", header.id, partial(_session, header.sid, indexed))
    except DamageError as error:
        problems.append(Problem("integrity", None, f"the sessions cannot be listed: {error.__cause__}"))
    for table in registry.with_rows(of_store=True):
        run(table.problem, None, partial(_store_table, table))
    return list(dict.fromkeys(problems))


def _breaches(rule: audit.Rule, tx: Tx) -> list[Problem]:
    return [Problem(rule.kind, id, text) for id, text in audit.breaches(tx, rule)]


def _store_table(table: Table, tx: Tx) -> list[Problem]:
    found = filter(None, (_malformed(table, values) for _, values in table.scan(tx, 0)))
    return [Problem(kind, None, text) for kind, text in islice(found, audit.MOST)]


def _session(sid: int, indexed: bool, tx: Tx) -> list[Problem]:
    if (header := sessions.by_sid(tx, sid)) is None:
        return []
    mark = search_table.mark_of(tx, sid) if indexed and search_table.revision(tx) is not None else None
    tables = (_rows(tx, header, table, 0 if mark is None else mark.position) for table in registry.with_rows())
    found = [finding for findings in tables for finding in islice(findings, audit.MOST)]
    return [Problem(kind, header.id, text) for kind, text in found or _readiness(tx, header)]


def _rows(tx: Tx, header: Header, table: Table, indexed_through: int) -> _Findings:
    for _, values in table.scan(tx, header.sid):
        if malformed := _malformed(table, values):
            yield malformed
        elif found := list(table.problems(tx, header, values)):
            yield from found
        elif table is messages.TABLE and values["position"] <= indexed_through:
            at = at_of(header.sid, values["position"])
            if search_audit.is_misindexed(tx, at, values["body"]):
                yield "search", f"the index has the wrong text for {table.describe(values)}"


def _malformed(table: Table, values: Values) -> tuple[str, str] | None:
    try:
        table.validate(table.decode(values))
    except StorageError:
        kind = table.problem if Content.OWN_JSON in table.contents.values() else "json"
        return kind, f"{table.describe(values)} is not JSON"
    except InvalidInput as error:
        return table.problem, f"{table.describe(values)}: {error}"
    return None


def _readiness(tx: Tx, header: Header) -> _Findings:
    if header.run_id is not None:
        return
    holds = fields.holds(tx, header)
    questions, wait = control.questions_in(holds), control.wait_in(holds)
    deadlines = [each.deadline for each in questions if each.state == "pending"] + [wait and wait.deadline]
    if header.due_at != min((moment for moment in deadlines if isinstance(moment, int | float)), default=None):
        yield "ready", "its place in the ready queue does not match its deadlines"
    unread = inbox.waking_since(tx, header) is not None
    answered = any(each.state == "answered" for each in questions)
    # While something is held, a run may leave input or an answer that it has seen without being woken for it.
    if header.ready_at is None and (header.woken_at is not None or (unread and not header.holds)):
        yield "ready", "it has work waiting, but is not in the ready queue"
    if header.ready_at is not None and not (unread or answered or header.woken_at is not None):
        yield "ready", "it is in the ready queue with nothing to do"
