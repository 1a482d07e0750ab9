"""Finding, vetting, creating and connecting to a database file."""

import contextlib
import os
import time
from collections.abc import Iterator

import apsw

from tlstore.errors import InvalidInput, NotFound, Unsupported
from tlstore.storage import schema
from tlstore.storage.engine import files, readonly, restores, system, wal
from tlstore.storage.engine.connection import MEMORY, Options, Tx, not_a_database, timed_out
from tlstore.storage.locks.mounts import network_filesystem
from tlstore.storage.locks.writer_queue import WriterQueue

_SMALLEST_DATABASE = 512
_ALLOW_NETWORK = "TLSTORE_ALLOW_NETWORK_MOUNT"


def file_name(path: object, what: str) -> str:
    """A user's path as a name that SQLite can open."""
    return _names(path, what)[0]


def _names(path: object, what: str) -> tuple[str, str]:
    """`file_name`, and its real path."""
    if not isinstance(path, str | os.PathLike) or (name := os.fsdecode(path)) in ("", MEMORY) or "\0" in name:
        raise InvalidInput(f"{what} must be a file name, not {path!r:.80}")
    name = os.path.expanduser(name)
    try:
        (real := os.path.realpath(name)).encode()
    except UnicodeEncodeError:
        raise InvalidInput(f"{what} {name!r:.200} is not valid UTF-8, which SQLite needs; choose another") from None
    return name, real


def resolve(path: str | os.PathLike[str], readonly: bool, allow_network: bool) -> str:
    """The real path of a database, checked as far as it can be without opening it."""
    if isinstance(path, str | os.PathLike) and os.fsdecode(path) == MEMORY:
        return MEMORY
    name = _names(path, "the path")[1]
    if os.path.isdir(name):
        raise InvalidInput(f"{name} is a directory; name a file inside it")
    if not os.path.exists(name):
        if readonly:
            raise NotFound(f"{name} does not exist")
        if not os.path.isdir(os.path.dirname(name)):
            raise NotFound(f"{name}: its directory does not exist; create it first")
    elif not os.path.isfile(name):
        raise InvalidInput(f"{name} is not a regular file")
    allow_network = allow_network or os.environ.get(_ALLOW_NETWORK) == "1"
    if not allow_network and (kind := network_filesystem(name)) is not None:
        raise Unsupported(
            f"{name} is on a network mount ({kind}), where SQLite's WAL can lose commits; move it to a local "
            f"disk or, if only this host ever opens it, pass allow_network_mount=True or set {_ALLOW_NETWORK}=1"
        )
    return name


def connect(options: Options, *, writer: bool) -> Tx:
    if options.readonly:
        return readonly.connect(options)
    with _vetted(options) if writer and options.path != MEMORY else contextlib.nullcontext():
        tx = Tx(options.path, readonly=False, timeout=options.timeout)
        try:
            tx.rows("PRAGMA temp_store = MEMORY")
            if writer:
                tx.rows(
                    f"PRAGMA synchronous = {'FULL' if options.durability == 'full' else 'NORMAL'};"
                    "PRAGMA fullfsync = ON; PRAGMA checkpoint_fullfsync = ON; PRAGMA secure_delete = ON;"
                    f"PRAGMA wal_autocheckpoint = {wal.CHECKPOINT_PAGES}; PRAGMA journal_size_limit = {wal.KEPT_BYTES};"
                    "PRAGMA cache_size = -8000; PRAGMA user_version"
                )
        except BaseException:
            tx.close(checkpoint=False)
            raise
    return tx


@contextlib.contextmanager
def _vetted(options: Options) -> Iterator[None]:
    """Make sure that the side files are this database's only ones, and its own. No restore can run in the block."""
    path = options.path
    with files.locked(path, options.timeout) as store:
        if (names := os.stat(path).st_nlink) > 1:
            raise Unsupported(
                f"{path} has {names} hard links, and commits made under one name would be lost under another; "
                "remove the other links, or open a copy"
            )
        wal.refuse_foreign(store, path)
        in_wal_mode = store.is_in_wal_mode()
        if not in_wal_mode and store.schema_version() == restores.RESTORED:
            files.remove(path + "-wal", path + "-shm")
            files.sync_folder(path)
        if not in_wal_mode or os.path.exists(path + "-journal"):
            store.close()  # Rolling a journal back takes the exclusive lock.
        yield


def _refuse_foreign(path: str) -> None:
    """Check the file without locking it, which for another program's database would leave files beside it."""
    with files.guarded(path) as file:
        if file.application_id() == schema.APPLICATION_ID and file.user_version() <= len(schema.LADDER):
            return
    tx = Tx(path, readonly=True, timeout=0, uri=files.uri(path, "immutable=1"))
    try:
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
                system.create_private(path)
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
        elif not options.readonly and (not current or tx.value("PRAGMA journal_mode") != "wal"):
            try:
                if not queue.acquire(options.timeout):
                    raise timed_out(path, options.timeout)
                _install(tx)
            finally:
                queue.release()
    except BaseException:
        tx.close(checkpoint=False)
        raise
    return tx


def reconnect(options: Options) -> Tx:
    """A writer's connection after a fork or a failure. The store may have been restored while it had none."""
    tx = connect(options, writer=True)
    try:
        if not options.readonly and tx.value("PRAGMA journal_mode") != "wal":
            _install(tx)
    except BaseException:
        tx.close(checkpoint=False)
        raise
    return tx


def _install(tx: Tx) -> None:
    """Write the schema before switching to WAL, so that the file's own header always identifies it."""
    if schema.version_of(tx, tx.path) < len(schema.LADDER) or restores.is_unrecorded(tx):
        tx.rows("PRAGMA auto_vacuum = INCREMENTAL; BEGIN IMMEDIATE")
        _bring_up_to_date(tx)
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


def _bring_up_to_date(tx: Tx) -> None:
    version = schema.version_of(tx, tx.path)
    if not version and tx.path != MEMORY:
        files.remove(tx.path + "-shm")  # It may be in use by a process whose store was deleted from this path.
    # Format 1 did not record its schema version.
    restored = restores.is_unrecorded(tx) if version > 1 else restores.schema_version(tx) == restores.BACKUP
    if restored:
        tx.record_restore()
    schema.upgrade(tx, tx.path)
    restores.record_schema_version(tx)
