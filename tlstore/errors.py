"""Every error that tlstore raises."""


class Error(Exception):
    """The base of every tlstore error."""


class InvalidInput(Error, ValueError):
    """An argument is malformed or past a limit. Nothing was written."""

    # If `max_tokens` was too small, the least that would do.
    needed: int | None = None


class InboxFull(InvalidInput):
    """The session has as many unread items as it can hold. Nothing was written."""


class NotFound(Error, LookupError):
    """The session, message, question or file does not exist."""


class Conflict(Error):
    """The stored state is not the one that the call relies on. Nothing was written."""


class TurnConflict(Conflict):
    """The turn id already has another outcome or other messages."""


class SessionDeleted(Conflict):
    """The snapshot, handle or run belongs to a session that has been deleted."""


class SessionBusy(Conflict):
    """Another run holds the session's lease, or the store requires a lease. `run_id` is the holder's, if any."""

    def __init__(self, *args: object, run_id: str | None = None) -> None:
        super().__init__(*args)
        self.run_id = run_id


class Fenced(Conflict):
    """This run no longer owns the session."""


class Timeout(Error):
    """The write lock did not come free in time. Nothing was written."""


class Unsupported(Error):
    """This store, file or persister cannot do what was asked."""


class StorageError(Error):
    """The disk or the database failed."""


class OutcomeUnknown(StorageError):
    """A commit failed but may have landed. Retrying it is safe."""
