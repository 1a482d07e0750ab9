"""A session service for Google's Agent Development Kit."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

from tlstore.adapters.interface import (
    MESSAGE_BYTES,
    Backend,
    Body,
    Encoded,
    Store,
    StoredSession,
    StoreTx,
    decode_json,
    encode_json,
    join_key,
    missing_extra,
    no_connection,
    one_store,
    same,
    split_key,
)
from tlstore.errors import InvalidInput, Unsupported

try:
    from google.adk.errors import StaleSessionError
    from google.adk.errors.already_exists_error import AlreadyExistsError
    from google.adk.errors.session_not_found_error import SessionNotFoundError
    from google.adk.events.event import Event
    from google.adk.platform.time import get_time
    from google.adk.platform.uuid import new_uuid
    from google.adk.sessions._session_util import extract_json_safe_state_delta
    from google.adk.sessions.base_session_service import BaseSessionService, GetSessionConfig, ListSessionsResponse
    from google.adk.sessions.session import Session
    from google.adk.sessions.state import State
    from pydantic import ValidationError
except ImportError as error:
    raise missing_extra("adk", error, "google.adk") from error


_ROOT = "adk"
# SQLAlchemy's options that only tune or log connections. tlstore has no such pool, so they change nothing.
_ENGINE_TUNING = ("pool", "max_overflow", "echo", "connect_args", "future", "hide_parameters", "logging_name")


class _Delta(NamedTuple):
    """A change of state by scope, ready for the disk."""

    app: dict[str, bytes]
    user: dict[str, bytes]
    session: dict[str, bytes]


class _Incoming(NamedTuple):
    """An event on its way to the store."""

    event: Event
    id: str
    entry: Encoded
    delta: _Delta | None


class TLStoreSessionService(BaseSessionService):
    """Stands in for `SqliteSessionService`, and for `DatabaseSessionService` on SQLite.

    A session is the store's session `adk/<app>/<user>/<id>`, with its events as messages and its state as metadata.
    App and user state are in `repo.state`, under `adk/<app>` and `adk/<app>/<user>`. It raises ADK's own errors
    where ADK has them, and otherwise `tlstore.Error`.
    """

    db_engine = database_session_factory = property(no_connection)

    def __init__(
        self,
        db_path: Store | None = None,
        db_engine: Any = None,
        *,
        db_url: str | None = None,
        store: Store | None = None,
        **engine_options: Any,
    ) -> None:
        """`db_path`, `db_url` and `store` are three names for one argument. An engine raises `Unsupported`."""
        for name in engine_options:
            if not name.startswith(_ENGINE_TUNING):
                raise Unsupported(f"tlstore has no engine option {name!r}; pass a repository from tlstore.open(path)")
        self._store = one_store(db_path=db_path, db_url=db_url, store=store, db_engine=db_engine)
        self._backend = Backend(self._store, framework=_ROOT)

    @cached_property
    def _backend(self) -> Backend:
        return Backend(self._store, framework=_ROOT)

    async def prepare_tables(self) -> None:
        """The store was made ready when it was opened."""

    async def close(self) -> None:
        """Close a file that was given by name, unless another adapter still uses it. The next call opens it again."""
        if (backend := vars(self).pop("_backend", None)) is not None:
            await backend.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        ours = TLStoreSessionService
        # A batch must not slip past a subclass that hooks only `append_event`.
        if cls.append_event is not ours.append_event and cls.append_events is ours.append_events:
            cls.append_events = BaseSessionService.append_events  # type: ignore[method-assign]

    async def create_session(
        self, *, app_name: str, user_id: str, state: dict[str, Any] | None = None, session_id: str | None = None
    ) -> Session:
        """Create a session and store its first state, in every scope. Raises `AlreadyExistsError`."""
        name = session_id if session_id and session_id.strip() else new_uuid()
        delta, now = self._delta(state), get_time()

        def body(store: StoreTx) -> Session:
            if store.find(id := _resolve(store, app_name, user_id, name)) is not None:
                raise AlreadyExistsError(f"Session with id {name} already exists.")
            log = store.open(id, created_at=now)
            _apply(store, log, app_name, user_id, delta)
            return _session(store, log, [])

        return await self._backend.awrite(body)

    async def get_session(
        self, *, app_name: str, user_id: str, session_id: str, config: GetSessionConfig | None = None
    ) -> Session | None:
        """The session, or None. Events come in the order in which they were stored, whatever their timestamps."""

        def body(store: StoreTx) -> Session | None:
            log = store.find(_resolve(store, app_name, user_id, session_id))
            if log is None:
                return None
            # Only JSON turns base64 back into the bytes of a signature.
            raw = [encode_json(event, "event", MESSAGE_BYTES) for event in _select(log, config or GetSessionConfig())]
            return _session(store, log, [Event.model_validate_json(event) for event in raw])

        return await self._backend.aread(body)

    async def list_sessions(self, *, app_name: str, user_id: str | None = None) -> ListSessionsResponse:
        """The sessions of a user, or of the whole app, with their state and no events, oldest update first."""
        prefix = join_key(_ROOT, app_name, "") if user_id is None else join_key(_ROOT, app_name, user_id, "")

        def body(store: StoreTx) -> list[Session]:
            logs = store.roots(prefix)
            return [_session(store, log, []) for log in logs if log.id.count("/") == 3]

        found = await self._backend.aread(body)
        return ListSessionsResponse(sessions=sorted(found, key=lambda s: (s.last_update_time, s.user_id, s.id)))

    async def delete_session(self, app_name: str, user_id: str, session_id: str) -> None:
        """Delete a session, if it exists, as `SessionRepository.delete` does. App and user state stay."""
        id = await self._backend.aread(lambda store: _resolve(store, app_name, user_id, session_id))
        await self._backend.run_writes(partial(self._backend.delete, id))

    async def get_user_state(self, *, app_name: str, user_id: str) -> dict[str, Any]:
        """A user's state, without the `user:` prefix."""
        return await self._backend.aread(partial(StoreTx.state, namespace=join_key(_ROOT, app_name, user_id)))

    async def append_event(self, session: Session, event: Event) -> Event:
        """`append_events` for one event."""
        await self._append(session, [event])
        return event

    async def append_events(self, session: Session, events: list[Event]) -> list[Event]:
        """Store the events that are not partial, with their state, all or none, and then update `session`.

        An event that is already stored is a retry, and is not stored or applied again. Raises `StaleSessionError`
        if the stored events have changed since `session` was read, `SessionNotFoundError`, or `AlreadyExistsError`
        if an id belongs to a different event. A cancellation is raised only once the write has settled.
        """
        await self._append(session, events)
        return list(events)

    async def _append(self, session: Session, events: list[Event]) -> None:
        incoming = [self._incoming(event) for event in events if not event.partial]
        if not incoming:
            return
        id = join_key(_ROOT, session.app_name, session.user_id, session.id)

        def body(store: StoreTx) -> tuple[list[_Incoming], bool]:
            log = store.find(id)
            if log is None:
                raise SessionNotFoundError(f"Session {session.id} not found.")
            fresh = _unstored(log, incoming)
            marker = getattr(session, "_storage_update_marker", None)
            current = _is_current(log, session, marker, incoming)
            if fresh and not current:
                raise StaleSessionError(
                    f"Session {session.id} has been modified in storage since it was loaded; get it again."
                )
            if fresh:
                log.append([item.entry for item in fresh])
            for item in fresh:
                _apply(store, log, session.app_name, session.user_id, item.delta)
            if current:
                # Moved now, because the next write through the same object may share this commit.
                session._storage_update_marker = _marker(log)
                log.on_rollback(partial(setattr, session, "_storage_update_marker", marker))
            return fresh, current

        write = self._backend.awrite(body)
        try:
            await write
        finally:
            # Even when cancelled: a session that has the new marker must have the events too.
            if write.done() and write.future.exception() is None:
                self._publish(session, incoming, *write.future.result())

    def _publish(self, session: Session, incoming: list[_Incoming], fresh: list[_Incoming], current: bool) -> None:
        held = set() if len(fresh) == len(incoming) else {event.id for event in session.events}
        for event, *_ in incoming:
            if event.id not in held:
                held.add(event.id)
                self._apply_temp_state(session, event)
                self._commit_event_to_session(session, self._trim_temp_delta_state(event))
                if current:
                    session.last_update_time = event.timestamp

    def _incoming(self, event: Event) -> _Incoming:
        changes = event.actions.state_delta if event.actions else None
        stored = event
        if changes and any(key.startswith(State.TEMP_PREFIX) for key in changes):
            # The caller's event is trimmed only after the commit, so that a retry still has its temporary state.
            stored = self._trim_temp_delta_state(event.model_copy(update={"actions": event.actions.model_copy()}))
        entry = self._backend.encode(decode_json(stored.model_dump_json(exclude_none=True)), event.id, "event")
        return _Incoming(event, "" if entry.message is None else entry.message.id, entry, self._delta(changes))

    def _delta(self, changes: dict[str, Any] | None) -> _Delta | None:
        if not changes:
            return None
        scopes = extract_json_safe_state_delta(changes)
        return _Delta._make(self._backend.encode_values(scopes[scope]) for scope in _Delta._fields)


def check_event(raw: bytes) -> None:
    """Raise `InvalidInput` unless `get_session` could load this JSON."""
    try:
        Event.model_validate_json(raw)
    except ValidationError as error:
        raise InvalidInput(f"it is not a valid event ({error.errors()[0]['msg']})") from None


def _resolve(store: StoreTx, app_name: str, user_id: str, session_id: str) -> str:
    """Blanks around an id are ignored, unless an imported session has them."""
    exact, stripped = (join_key(_ROOT, app_name, user_id, id) for id in (session_id, session_id.strip()))
    return exact if exact == stripped or store.find(exact) is not None else stripped


def _apply(store: StoreTx, log: StoredSession, app_name: str, user_id: str, delta: _Delta | None) -> None:
    if delta is not None:
        log.set_metadata(delta.session)
        if delta.app:
            store.set_state(join_key(_ROOT, app_name), delta.app)
        if delta.user:
            store.set_state(join_key(_ROOT, app_name, user_id), delta.user)


def _unstored(log: StoredSession, incoming: list[_Incoming]) -> list[_Incoming]:
    """The events that are not retries."""
    fresh, bodies = [], dict[str, Body | None]()
    for item in incoming:
        earlier = bodies.get(item.id)
        if earlier is None and item.id and (stored := log.message(item.id)) is not None:
            earlier = stored.to_dict()
        if earlier is None:
            fresh.append(item)
            bodies[item.id] = item.entry.body if item.id else None
        elif not same(earlier, item.entry.body):
            raise AlreadyExistsError(f"Session {log.id} already has a different event with id {item.event.id}.")
    return fresh


def _marker(log: StoredSession) -> str:
    return f"{log.uuid}@{log.head}"


def _is_current(log: StoredSession, session: Session, marker: str | None, incoming: list[_Incoming]) -> bool:
    """Whether a session has seen every stored change, apart from those of these events that are being retried."""
    if marker == _marker(log):
        return True
    ids = {item.id for item in incoming}
    if marker is not None:
        uuid, _, head = marker.partition("@")
        return uuid == log.uuid and log.only_appended(int(head), ids)
    # A session that was built by hand, or has been through JSON, can be judged only by its events or its clock.
    others = [message.to_dict() for message in log.tail(len(ids) + 1) if message.id not in ids]
    if others and session.events:
        return any(event.id == others[-1].get("id") for event in reversed(session.events))
    return not others or _timestamp(log, others[-1]) <= session.last_update_time


def _timestamp(log: StoredSession, event: Mapping[str, Any]) -> float:
    return float(event.get("timestamp", log.created_at))


def _select(log: StoredSession, config: GetSessionConfig) -> list[Body]:
    count, earliest = config.num_recent_events, config.after_timestamp
    if earliest is None:
        return log.bodies(count)
    events = [event for event in log.bodies() if _timestamp(log, event) >= earliest]
    return events if count is None else events[max(len(events) - count, 0) :]


def _session(store: StoreTx, log: StoredSession, events: list[Event]) -> Session:
    _, app_name, user_id, session_id = split_key(log.id)
    state = log.metadata()
    for prefix, scope in ((State.APP_PREFIX, (app_name,)), (State.USER_PREFIX, (app_name, user_id))):
        state.update({prefix + key: value for key, value in store.state(join_key(_ROOT, *scope)).items()})
    last = log.bodies(1) if log.length else [{}]
    session = Session(
        app_name=app_name,
        user_id=user_id,
        id=session_id,
        state=state,
        events=events,
        last_update_time=_timestamp(log, last[0]),
    )
    session._storage_update_marker = _marker(log)
    return session
