import contextlib
import os
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import apsw
import pytest

from tests.storage.processes import descriptors_under
from tlstore.storage.locks import guard

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows needs no lock guard")

# Each connection is the last to close unless it sees another's lock, and then deletes the WAL.
VISITOR = """
    import apsw, sys
    for _ in range(int(sys.argv[2])):
        connection = apsw.Connection(sys.argv[1])
        connection.set_busy_timeout(int(sys.argv[3]))
        try:
            connection.execute("INSERT INTO t VALUES ('visitor')")
            print("committed")
        except apsw.BusyError:
            print("busy")
        connection.close()
"""


def create(path):
    with contextlib.closing(apsw.Connection(path)) as connection:
        connection.execute("PRAGMA journal_mode=WAL; CREATE TABLE t (x)").fetchall()
    return path


@pytest.fixture
def path(tmp_path):
    return create(os.path.realpath(tmp_path / "agent.db"))


@pytest.fixture
def visit(path, spawn):
    return lambda: spawn(VISITOR, path, 1, 0).communicate()[0].strip()


@contextlib.contextmanager
def connect(path, *, protected=True, query=None):
    if protected:
        guard.protect(path)
    flags = apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_URI
    connection = apsw.Connection(f"file:{path}?{query}" if query else path, flags=flags)
    try:
        connection.set_busy_timeout(30_000)
        count(connection)
        yield connection
    finally:
        connection.close()
        if protected:
            guard.unprotect(path)


def count(connection):
    return connection.execute("SELECT count(*) FROM t").get


def open_and_close(path):
    for suffix in ("", "-wal", "-shm"):
        with contextlib.suppress(FileNotFoundError):
            open(path + suffix, "rb").close()


def lock_kinds(path):
    if not os.path.exists("/proc/locks"):
        pytest.skip("reads /proc")
    with open("/proc/locks") as locks:
        return {line.split()[1] for line in locks if f":{os.stat(path).st_ino} " in line}


def keeps_write_lock(connection, path, visit):
    connection.execute("BEGIN IMMEDIATE")
    open_and_close(path)
    outcome = visit()
    connection.execute("ROLLBACK")
    return {"busy": True, "committed": False}[outcome]


@pytest.mark.parametrize("protected", [True, False])
def test_only_a_protected_database_keeps_its_write_lock(path, visit, protected):
    with connect(path, protected=protected) as connection:
        assert keeps_write_lock(connection, path, visit) is protected


@pytest.mark.parametrize(("protected", "survivors"), [(True, 3), (False, 2)])
def test_only_a_protected_database_keeps_every_commit(path, visit, protected, survivors):
    with connect(path, protected=protected) as connection:
        open_and_close(path)
        assert visit() == "committed"
        connection.execute("INSERT INTO t VALUES ('resident')")
        assert visit() == "committed"
    with connect(path) as connection:
        assert count(connection) == survivors


def test_no_commit_is_lost_while_a_thread_keeps_opening_the_files(path, spawn):
    done = threading.Event()

    def meddle():
        while not done.wait(0.001):
            open_and_close(path)
            with contextlib.closing(sqlite3.connect(path, timeout=30)) as other:
                other.execute("SELECT count(*) FROM t").fetchall()

    commits = 0
    with connect(path) as connection, ThreadPoolExecutor() as pool:
        meddler = pool.submit(meddle)
        try:
            writers = [spawn(VISITOR, path, 100, 30_000) for _ in range(3)]
            while any(writer.poll() is None for writer in writers):
                connection.execute("INSERT INTO t VALUES ('resident')")
                commits += 1
                done.wait(0.001)
        finally:
            done.set()
        meddler.result()
    assert [writer.stdout.read().count("committed") for writer in writers] == [100] * 3
    with connect(path) as connection:
        assert count(connection) == commits + 300
        assert connection.pragma("integrity_check") == "ok"


def test_the_last_close_leaves_no_wal_and_no_descriptor(path, tmp_path):
    with connect(path) as first, connect(path) as second:
        first.execute("INSERT INTO t VALUES (1)")
        first.close()
        assert count(second) == 1
    assert os.listdir(tmp_path) == ["agent.db"]
    assert descriptors_under(tmp_path) == []


def test_lock_protection_is_reference_counted(path, visit):
    guard.protect(path)
    guard.protect(path)
    for expected in (True, False):
        guard.unprotect(path)
        with connect(path, protected=False) as connection:
            assert keeps_write_lock(connection, path, visit) is expected


def test_a_neighbour_with_a_longer_name_keeps_its_posix_locks(path):
    neighbour = create(path + "2")
    with connect(path), connect(neighbour, protected=False):
        assert lock_kinds(path) == {"OFDLCK"}
        assert lock_kinds(neighbour) == {"POSIX"}


def test_a_writer_may_join_a_read_only_connection(path, visit, tmp_path):
    with connect(path, query="mode=ro") as reader, connect(path) as writer:
        assert keeps_write_lock(writer, path, visit)
        assert visit() == "committed"
        assert os.path.exists(path + "-wal")
        assert lock_kinds(path) == {"OFDLCK"}
        assert count(reader) == 1
        reader.close()
    assert os.listdir(tmp_path) == ["agent.db"]
    assert descriptors_under(tmp_path) == []


def test_a_file_without_write_permission_can_be_read(path, tmp_path, spawn):
    source = """
        import apsw, os, sys
        from tlstore.storage.locks import guard
        if os.geteuid() == 0:
            os.chroot(os.path.dirname(sys.argv[1]))
            os.chdir("/")
            os.setuid(65534)
            sys.argv[1] = "/agent.db"
        guard.protect(sys.argv[1])
        connection = apsw.Connection(sys.argv[1])
        print(connection.readonly("main"), connection.execute("SELECT count(*) FROM t").get)
    """
    os.chmod(path, 0o444)
    os.chmod(tmp_path, 0o777)
    assert spawn(source, path).communicate()[0] == "True 0\n"


def test_an_immutable_connection_reads_and_leaves_the_locks_alone(path, visit):
    with connect(path) as connection:
        with connect(path, query="immutable=1") as frozen:
            assert count(frozen) == 0
        assert keeps_write_lock(connection, path, visit)


def test_files_that_are_deleted_and_made_again_are_protected(path, visit):
    with connect(path, query="immutable=1"):
        for _ in range(2):
            assert not os.path.exists(path + "-shm")
            with connect(path) as connection:
                assert keeps_write_lock(connection, path, visit)
        os.unlink(path)
        with connect(create(path)) as connection:
            assert keeps_write_lock(connection, path, visit)
            assert visit() == "committed"
            assert os.path.exists(path + "-wal")


def test_threads_may_hold_many_databases(tmp_path):
    def work(thread):
        with contextlib.ExitStack() as stack:
            for number in range(20):
                name = os.path.realpath(tmp_path / f"{thread}-{number}.db")
                connection = stack.enter_context(connect(create(name)))
                connection.execute("BEGIN IMMEDIATE")
                open_and_close(name)
                with (
                    contextlib.closing(sqlite3.connect(name, timeout=0)) as other,
                    pytest.raises(sqlite3.OperationalError, match="locked"),
                ):
                    other.execute("BEGIN IMMEDIATE")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert descriptors_under(tmp_path) == []


def test_a_forked_child_neither_frees_nor_keeps_its_parents_locks(path, visit, spawn):
    source = """
        import apsw, os, sys
        from tlstore.storage.locks import guard
        guard.protect(sys.argv[1])
        connection = apsw.Connection(sys.argv[1])
        connection.execute("BEGIN IMMEDIATE")
        if os.fork() == 0:
            print("forked")
        sys.stdin.readline()
        os._exit(0)
    """
    parent = spawn(source, path)
    assert parent.stdout.readline() == "forked\n"
    assert visit() == "busy"
    parent.kill()
    parent.wait()
    assert visit() == "committed"
