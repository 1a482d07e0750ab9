"""Finding damage. Each rule and each session is read in a transaction of its own."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from tlstore.model import control
from tlstore.model.codec import decode
from tlstore.model.header import Header
from tlstore.model.transcript import position_in
from tlstore.results import Problem, Progress
from tlstore.search import audit as search_audit
from tlstore.search import index
from tlstore.search import table as search_table
from tlstore.storage import audit, inventory, values
from tlstore.storage.engine.connection import DamageError, Tx
from tlstore.storage.tables import blobs, fields, inbox, messages, sessions
from tlstore.storage.tables.keys import MAX_POSITION, span
from tlstore.transaction.access import Access

_Findings = Iterator[tuple[str, str]]

# What a field must be, by space or else by guarded key: a type, or the record that it is the fields of.
_SHAPES: dict[str, Any] = {
    control.QUESTIONS: control.Question,
    control.ARCHIVES: control.ArchiveEvent,
    control.CLOSED_QUESTIONS: list,
}
_GUARDED_SHAPES: dict[str, Any] = {
    "tasks": list,
    "task_version": int,
    "permission": control.Posture,
    "child_wait": control.ChildWait,
    "loop": control.Loop,
    "outcome": str,
}


def check(access: Access, rebuild_index: bool, progress: Progress | None) -> list[Problem]:
    if rebuild_index:
        access.write(search_table.drop)
        index.catch_up(access.database)
    problems: list[Problem] = []

    def run(kind: str, id: str | None, body: Callable[[Tx], list[Problem]]) -> None:
        try:
            problems.extend(access.read(body))
        except DamageError as error:
            problems.append(Problem(kind, id, f"it cannot be read: {error.__cause__ or error}"))

    run("schema", None, lambda tx: [Problem("schema", None, text) for text in audit.schema_differences(tx)])
    run("integrity", None, search_audit.file_integrity)
    for rule in audit.RULES:
        run(rule.kind, None, partial(_breaches, rule))
    run("search", None, search_audit.problems)
    indexed = not any(problem.kind == "search" for problem in problems)
    unsound = {problem.session_id for problem in problems if problem.kind == "header"}
    try:
        done, total, sid = 0, access.read(inventory.session_count), 0
        while (header := access.read(partial(sessions.after_sid, sid=sid))) is not None:
            if header.id not in unsound:
                run("integrity", header.id, partial(_session, header.sid, indexed))
            done, sid = done + 1, header.sid
            if progress is not None:
                progress(done, max(done, total))
    except DamageError as error:
        problems.append(Problem("integrity", None, f"the sessions cannot be listed: {error.__cause__}"))
    run("json", None, lambda tx: [Problem(kind, None, text) for kind, text in _values(tx, values.STATE, 0)])
    return list(dict.fromkeys(problems))


def _breaches(rule: audit.Rule, tx: Tx) -> list[Problem]:
    return [Problem(rule.kind, id, text) for id, text in audit.breaches(tx, rule)]


def _session(sid: int, indexed: bool, tx: Tx) -> list[Problem]:
    if (header := sessions.by_sid(tx, sid)) is None:
        return []
    parts = [_messages(tx, header, indexed and search_table.revision(tx) is not None), _turns(tx, header)]
    parts += [_values(tx, table, sid) for table in (values.FIELDS, values.INBOX, values.USAGE)]
    found = [finding for part in parts for finding in islice(part, audit.MOST)]
    if not found:
        try:
            found += _readiness(tx, header)
        except (TypeError, ValueError):
            found.append(("field", "a question or the child wait has a value of the wrong type"))
    return [Problem(kind, header.id, text) for kind, text in found]


def _decoded(raw: bytes | None) -> Any:
    """The value, or `...` if it is not JSON."""
    try:
        return decode(raw or b"")
    except (ValueError, RecursionError):
        return ...


def _messages(tx: Tx, header: Header, indexed: bool) -> _Findings:
    after, end = span(header.sid)
    mark = search_table.mark_of(tx, header.sid) if indexed else None
    while rows := messages.bodies(tx, after, end):
        envelopes = audit.envelopes(tx, after, rows[-1][0])
        for at, raw in rows:
            (id, blob, listed_at), position = envelopes[at], at & MAX_POSITION
            if position != (listed_at or position_in(str(id))):
                yield "message_id", f"message {id!r} cannot be found by its id"
            if raw is None:
                continue
            if not isinstance(_decoded(raw), dict):
                yield "json", f"message {id!r} is not a JSON object"
            elif blob is not None and blobs.hash_of(raw) != blob:
                yield "blob", f"the body of message {id!r} does not match its checksum"
            elif mark is not None and position <= mark.position and search_audit.is_misindexed(tx, at, raw):
                yield "search", f"the index has the wrong text for message {id!r}"
        after = rows[-1][0]


def _turns(tx: Tx, header: Header) -> _Findings:
    for id, raw, sealed in audit.turn_rows(tx, header.sid):
        entries = _decoded(raw)
        if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
            yield "turn", f"the entries of turn {id!r} are not a list of ids"
        elif not sealed and any(messages.position_of(tx, header, entry)[0] is None for entry in entries):
            yield "turn", f"turn {id!r} has lost a message"


def _values(tx: Tx, table: values.Table, sid: int) -> _Findings:
    for rowid, group, key, raw in values.scan(tx, table, sid):
        if raw is None:
            continue
        name = f"usage record {rowid & MAX_POSITION}" if table is values.USAGE else f"{table.name} {group}[{key!r}]"
        if (value := _decoded(raw)) is ...:
            yield "json", f"{name} is not JSON"
        elif table is values.FIELDS:
            shape = _GUARDED_SHAPES.get(key or "") if group == control.GUARDED else _SHAPES.get(group or "")
            if shape is not None and not _fits(value, shape):
                yield "field", f"{name} is not a valid {shape.__name__}"
        elif table is not values.STATE and not isinstance(value, dict):
            yield "json", f"{name} is not a JSON object"


def _fits(value: Any, shape: Any) -> bool:
    if not hasattr(shape, "_fields"):
        return type(value) is shape
    return type(value) is dict and {*shape._fields} - {*shape._field_defaults} <= value.keys() <= {*shape._fields}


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
