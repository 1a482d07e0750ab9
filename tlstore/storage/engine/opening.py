"""Finding, vetting, creating and connecting to a database file."""

import contextlib
import os
import time

import apsw

from tlstore.errors import InvalidInput, NotFound, Unsupported
from tlstore.storage import schema
from tlstore.storage.engine.connection import MEMORY, Options, Tx, not_a_database, timed_out
from tlstore.storage.locks.mounts import network_filesystem
from tlstore.storage.locks.writer_queue import WriterQueue

# A commit that grows the WAL syncs the file's size too, and takes twice as long as one that reuses it.
_WAL_PAGES = 500
_WAL_KEPT_BYTES = 16 << 20
_SMALLEST_DATABASE = 512


def file_name(path: object, what: str) -> str:
    """A user's path as a name that SQLite can open."""
    if not isinstance(path, str | os.PathLike) or (name := os.fsdecode(path)) in ("", MEMORY) or "\0" in name:
        raise InvalidInput(f"{what} must be a file name, not {path!r:.80}")
    name = os.path.expanduser(name)
    try:
        os.path.realpath(name).encode()
    except UnicodeEncodeError:
        raise InvalidInput(f"{what} {name!r:.200} is not valid UTF-8, which SQLite needs; choose another") from None
    return name


def resolve(path: str | os.PathLike[str], readonly: bool, allow_network: bool) -> str:
    """The real path of a database, checked as far as it can be without opening it."""
    if isinstance(path, str | os.PathLike) and os.fsdecode(path) == MEMORY:
        return MEMORY
    name = os.path.realpath(file_name(path, "the path"))
    if os.path.isdir(name):
        raise InvalidInput(f"{name} is a directory; name a file inside it")
    if not os.path.exists(name):
        if readonly:
            raise NotFound(f"{name} does not exist")
        if not os.path.isdir(os.path.dirname(name)):
            raise NotFound(f"{name}: its directory does not exist; create it first")
    elif not os.path.isfile(name):
        raise InvalidInput(f"{name} is not a regular file")
    if not allow_network and (kind := network_filesystem(name)) is not None:
        raise Unsupported(
            f"{name} is on a network mount ({kind}), where SQLite's WAL can lose commits; move it to a local "
            "disk, or pass allow_network_mount=True if only this host ever opens it"
        )
    return name


def connect(options: Options, *, writer: bool) -> Tx:
    tx = Tx(options.path, readonly=options.readonly, timeout=options.timeout)
    try:
        tx.rows("PRAGMA temp_store = MEMORY")
        if writer:
            tx.rows(
                f"PRAGMA synchronous = {'FULL' if options.durability == 'full' else 'NORMAL'};"
                "PRAGMA fullfsync = ON; PRAGMA checkpoint_fullfsync = ON; PRAGMA secure_delete = ON;"
                f"PRAGMA wal_autocheckpoint = {_WAL_PAGES}; PRAGMA journal_size_limit = {_WAL_KEPT_BYTES};"
                "PRAGMA cache_size = -8000"
            )
    except BaseException:
        tx.close(checkpoint=False)
        raise
    return tx


def sync_recovered(tx: Tx, options: Options) -> None:
    """Make whatever a new connection can see durable.

    A writer that died, or failed, before its sync leaves a commit that recovery makes visible without syncing it.
    A retry would find it there and acknowledge it. A checkpoint syncs the WAL first, and this kind never waits.
    """
    if options.durability == "full" and not options.readonly:
        with contextlib.suppress(apsw.Error):  # On a full disk the store must still open.
            tx.rows("PRAGMA wal_checkpoint(PASSIVE)")


def _refuse_foreign(path: str) -> None:
    """Check the file without locking it, which for another program's database would leave files beside it."""
    uri = "file:" + "".join(f"%{byte:02x}" for byte in os.fsencode(path.replace(os.sep, "/"))) + "?immutable=1"
    tx = Tx(path, readonly=True, timeout=0, uri=uri)
    try:
        is_ours = tx.value("PRAGMA application_id") == schema.APPLICATION_ID
        if not is_ours or tx.value("PRAGMA user_version") > len(schema.LADDER):
            schema.version_of(tx, path)
    except (apsw.CorruptError, apsw.IOError):
        pass  # Caught halfway through a write. The check under a lock that follows decides.
    except apsw.NotADBError:
        # Power may have failed while the file was being created. Its journal then undoes that.
        if not os.path.exists(path + "-journal"):
            raise
    finally:
        tx.close(checkpoint=False)


def prepare(options: Options, queue: WriterQueue) -> Tx:
    """Create or upgrade the file if it needs it, and return its first connection."""
    path = options.path
    if path != MEMORY:
        try:
            if not options.readonly:
                # Only a new file is ever opened here, so closing it cannot drop anyone's locks.
                os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        except FileExistsError:
            pass
        if size := os.path.getsize(path):
            # SQLite would take a file of one byte for an empty database, and overwrite it.
            if size < _SMALLEST_DATABASE and not os.path.exists(path + "-journal"):
                raise not_a_database(path)
            _refuse_foreign(path)
    tx = connect(options._replace(readonly=False) if path == MEMORY else options, writer=True)
    try:
        current = schema.version_of(tx, path) == len(schema.LADDER)
        if path == MEMORY:
            _install(tx)
        elif options.readonly:
            if not current:
                raise Unsupported(f"{path} is empty or has an older format; open it once without readonly")
        elif not current or tx.value("PRAGMA journal_mode") != "wal":
            try:
                if not queue.acquire(options.timeout):
                    raise timed_out(path, options.timeout)
                _install(tx)
            finally:
                queue.release()
        else:
            sync_recovered(tx, options)
    except BaseException:
        tx.close(checkpoint=False)
        raise
    return tx


def _install(tx: Tx) -> None:
    """Write the schema before switching to WAL, so that the file's own header always identifies it."""
    if schema.version_of(tx, tx.path) < len(schema.LADDER):
        tx.rows("PRAGMA auto_vacuum = INCREMENTAL; BEGIN IMMEDIATE")
        schema.upgrade(tx, tx.path)
        tx.run("COMMIT")
    deadline = time.monotonic() + tx.timeout
    while True:
        try:
            mode = tx.value("PRAGMA journal_mode = WAL")
            break
        except apsw.BusyError:  # The switch does not always consult the busy handler.
            if time.monotonic() > deadline:
                raise
            time.sleep(0.002)
    if mode != "wal" and tx.path != MEMORY:
        raise Unsupported(f"{tx.path} is on a file system that cannot hold a SQLite WAL")
