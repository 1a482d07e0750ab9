"""Finding damage."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice

from tlstore.maintenance.walk import each_session
from tlstore.model.header import Header
from tlstore.results import Problem, Progress
from tlstore.scheduling import queue
from tlstore.search import audit as search_audit
from tlstore.search import index, stale
from tlstore.storage import audit
from tlstore.storage.engine import blame
from tlstore.storage.engine.connection import DAMAGE, DamageError, Tx
from tlstore.storage.tables import message_rows, registry, sessions
from tlstore.storage.tables.registry import Page, Table, Values
from tlstore.transaction.access import Access

_Findings = Iterator[tuple[str, str]]
# The kind of problem that it is if the step cannot finish, and the step.
_Step = tuple[str, Callable[[Tx], list[Problem]]]
_DIAGNOSIS_SECONDS = 3.0
_MOST_REMEMBERED = 250_000


def check(access: Access, rebuild_index: bool, progress: Progress | None, *, quick: bool = False) -> list[Problem]:
    """Each step and each session is read in a transaction of its own. `quick` trusts a row whose checksum is right."""
    if rebuild_index:
        stale.drop(access.database)
        index.catch_up(access.database)
    problems: list[Problem] = []

    def run(kind: str, id: str | None, body: Callable[[Tx], list[Problem]]) -> None:
        try:
            problems.extend(access.read(body))
        except DamageError as error:
            problems.append(Problem(kind, id, f"it cannot be read: {error.__cause__ or error}"))
        except Exception as error:
            if not (problems and blame.may_be_damage(error)):
                raise
            problems.append(Problem(kind, id, f"it cannot be read: {error!r}"))

    for kind, body in _store_steps(access.read(audit.rules_to_apply)):
        run(kind, None, body)
    indexed = not quick and not any(problem.kind == "search" for problem in problems)
    unsound = {problem.session_id for problem in problems if problem.kind == "header"}
    for header in each_session(access, progress, problems.append):
        if header.id not in unsound:
            run("integrity", header.id, partial(_session, header.sid, indexed, quick))
    return list(dict.fromkeys(problems))


def diagnose(id: str | None, tx: Tx) -> str | None:
    """Some damage, if there is any in one session, or in as much of the store as can be read in a few seconds."""
    try:
        with suppress(TypeError, ValueError):
            header = None if id is None else sessions.find(tx, id)
            if header is not None and (found := _session(header.sid, False, False, tx)):
                return f"session {id!r}: {found[0].detail}"
        with audit.time_limit(tx, deadline := time.monotonic() + _DIAGNOSIS_SECONDS):
            steps = [body for _, body in _store_steps(audit.all_rules())]
            steps += [partial(_session, sid, False, False) for sid in sessions.sids(tx)]
            for body in steps:
                if time.monotonic() < deadline and (found := body(tx)):
                    return found[0].detail
    except (DamageError, *DAMAGE) as error:
        return str(error)
    return None


def _store_steps(rules: list[audit.Rule]) -> Iterator[_Step]:
    yield "schema", lambda tx: [Problem("schema", None, text) for text in audit.schema_differences(tx)]
    yield "integrity", search_audit.file_integrity
    for rule in rules:
        yield rule.kind, partial(_breaches, rule)
    yield "search", search_audit.problems
    for table in registry.with_rows(of_store=True):
        yield table.problem, partial(_store_table, table)


def _breaches(rule: audit.Rule, tx: Tx) -> list[Problem]:
    return [Problem(rule.kind, id, text) for id, text in audit.breaches(tx, rule)]


def _store_table(table: Table, tx: Tx) -> list[Problem]:
    found = filter(None, (table.fault(0, values) for _, values in table.scan(tx, 0)))
    return [Problem(kind, None, text) for kind, text in islice(found, audit.MOST)]


def _session(sid: int, indexed: bool, quick: bool, tx: Tx) -> list[Problem]:
    if (header := sessions.by_sid(tx, sid)) is None:
        return []
    stored = set[str]()
    tables = (_rows(tx, header, table, stored, quick) for table in registry.with_rows())
    found = [finding for findings in tables for finding in islice(findings, audit.MOST)]
    # A damaged row would show in the index and the queue too, so those are checked only for a sound session.
    if not found and indexed:
        found = [("search", text) for text in islice(search_audit.wrong_texts(tx, header), audit.MOST)]
    return [Problem(kind, header.id, text) for kind, text in found or _readiness(tx, header)]


def _rows(tx: Tx, header: Header, table: Table, stored: set[str], quick: bool) -> _Findings:
    """Test a page at once, and go through it row by row only if it fails.

    `stored` gathers the ids of messages that are known to be there, which saves looking them up for their turns.
    """
    for page in table.pages(tx, header.sid):
        if not _is_sound(tx, header, table, page, stored, quick):
            for values in registry.rows_of(page):
                yield from _row(tx, header, table, values, quick)
        elif table is message_rows.TABLE and len(stored) < _MOST_REMEMBERED:
            stored.update(page["id"])


def _is_sound(tx: Tx, header: Header, table: Table, page: Page, stored: set[str], quick: bool) -> bool:
    if quick and table.is_intact(header.sid, page):
        return True
    return table.has_no_fault(header.sid, page) and table.has_no_problems(tx, header, page, stored)


def _row(tx: Tx, header: Header, table: Table, values: Values, quick: bool) -> list[tuple[str, str]]:
    if quick and "checksum" in values and table.matches_checksum(header.sid, values):
        return []
    return [fault] if (fault := table.fault(header.sid, values)) else list(table.problems(tx, header, values))


def _readiness(tx: Tx, header: Header) -> _Findings:
    if (problem := queue.problem(tx, header)) is not None:
        yield "ready", problem
