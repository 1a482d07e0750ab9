"""The snapshot that a large fork returns."""

from typing import Any

from tlstore.model.merge import State
from tlstore.model.session import Session
from tlstore.transaction import cached
from tlstore.transaction.access import Access


class LazySession(Session):
    """A snapshot that reads its messages, as they are by then, when anything but its name is first needed."""

    __slots__ = ("_access", "_unloaded")
    _access: Access
    _unloaded: State

    id: Any = property(lambda self: self._unloaded.header.id)
    uuid: Any = property(lambda self: self._unloaded.header.uuid)

    @classmethod
    def of(cls, access: Access, unloaded: Session) -> Session:
        session = cls.__new__(cls)
        session._reset(unloaded._base)
        session._access, session._unloaded = access, session._base
        del session._base
        return session

    def __getattr__(self, name: str) -> Any:
        if name != "_base":
            raise AttributeError(f"'Session' object has no attribute {name!r}")
        cache = self._access.database.cache
        transcript = self._access.read_session(
            self._unloaded.header, lambda session: cached.whole_transcript(cache, session.tx, session.header)
        )
        with self._lock:
            try:  # Another thread may have loaded it meanwhile.
                return object.__getattribute__(self, name)
            except AttributeError:
                self._base = self._unloaded._replace(transcript=transcript)
                return self._base

    def __reduce__(self) -> Any:
        return object.__new__, (Session,), self.__getstate__()
