"""Real limits on space, and transactions that die under their callers."""

import contextlib
import signal

import apsw
import pytest

import tlstore
from tests.faults.children import Child
from tests.faults.operations import view
from tests.messages import contents, user
from tests.systems import needs_limits
from tlstore.storage.engine import writer
from tlstore.storage.engine.connection import Tx

HUGE = user("x" * 400_000)


@contextlib.contextmanager
def page_limit(repo):
    def limit(pages):
        repo._access.database.exclusively(lambda tx: tx.rows(f"PRAGMA max_page_count = {pages(tx)}"))

    limit(lambda tx: tx.value("PRAGMA page_count") + 20)
    yield
    limit(lambda _: 1 << 30)


@contextlib.contextmanager
def file_size_limit(_, size=300_000):
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("limit", "cause"),
    [(page_limit, "free some space"), pytest.param(file_size_limit, "File too large", marks=needs_limits)],
)
def test_a_save_that_does_not_fit_changes_nothing_and_works_once_there_is_room(prepared, limit, cause):
    def scenario(path):
        with tlstore.open(path) as repo:
            before, session = view(repo), repo.load("chat")
            session.messages += [user("small"), HUGE]
            session.title = "Trip"
            with limit(repo):
                for _ in range(2):
                    with pytest.raises(tlstore.StorageError, match=cause):
                        repo.save(session)
                    assert view(repo) == before
                repo.rename("other", "Small writes still fit")
            repo.save(session)
            assert session == repo.load("chat", cached=False)
            assert repo.check() == []
            return len(session.messages) - len(before["chat"]["messages"])

    assert Child(scenario, prepared()).result() == 2


@needs_limits
def test_a_store_whose_wal_cannot_be_folded_in_closes_and_keeps_its_commits(path):
    def scenario():
        with tlstore.open(path) as repo:
            repo.durable("chat").append([HUGE])
        with file_size_limit(None), tlstore.open(path) as repo:
            repo.durable("chat").append([user("y" * 50_000)])

    Child(scenario).result()
    assert path.with_name("store.db-wal").exists()
    with tlstore.open(path) as repo:
        assert [len(text) for text in contents(repo.durable("chat").read_messages())] == [400_000, 50_000]


def swallow_a_full_disk(repo):
    """Returns the titles that are left by a transaction that carries on after it has died."""
    chat = repo.durable("chat")
    with page_limit(repo), pytest.raises(tlstore.StorageError) as raised, repo.transaction():
        repo.rename("chat", "before")
        with contextlib.suppress(tlstore.StorageError):
            chat.append([HUGE])
        with contextlib.suppress(tlstore.StorageError):
            repo.rename("chat", "after")
    return repo.load("chat").title, str(raised.value)


def test_a_transaction_that_swallows_a_full_disk_commits_nothing(repo):
    title, error = swallow_a_full_disk(repo)
    assert title is None
    assert "disk is full" in error
    assert repo.rename("chat", "later")


def test_without_the_check_the_rest_of_a_dead_transaction_commits(repo, monkeypatch):
    monkeypatch.setattr(writer, "_check_alive", lambda tx: None)
    with pytest.raises(pytest.fail.Exception, match="DID NOT RAISE"):
        swallow_a_full_disk(repo)
    assert repo.load("chat").title == "after"


def test_an_update_whose_callback_swallows_a_full_disk_writes_nothing(repo):
    chat = repo.durable("chat")

    def mutate(session):
        session.title = "Trip"
        with contextlib.suppress(tlstore.StorageError):
            chat.append([HUGE])

    with page_limit(repo), pytest.raises(tlstore.StorageError, match="disk is full"):
        repo.update("chat", mutate)
    assert repo.load("chat").title is None


def test_a_swallowed_refusal_undoes_only_its_own_part(repo):
    chat = repo.durable("chat")
    with repo.transaction():
        chat.append([user("kept")])
        with contextlib.suppress(KeyError), repo.transaction():
            chat.append([user("undone")])
            repo.rename("chat", "undone")
            raise KeyError
        chat.append([user("kept too")])
    assert contents(chat.read_messages()) == ["kept", "kept too"]
    assert repo.load("chat").title is None
    assert repo.check() == []


@pytest.mark.parametrize("nested", [False, True])
def test_a_rollback_that_fails_commits_nothing_and_frees_the_lock(repo, path, monkeypatch, nested):
    chat, run = repo.durable("chat"), Tx.run

    def no_rollback(tx, sql, *values):
        if sql.startswith("ROLLBACK"):
            raise apsw.IOError("injected")
        return run(tx, sql, *values)

    with monkeypatch.context() as patch, pytest.raises(tlstore.StorageError if nested else KeyError):
        patch.setattr(Tx, "run", no_rollback, raising=False)
        outer = repo.transaction() if nested else contextlib.nullcontext()
        with outer, contextlib.suppress(*[KeyError] * nested), repo.transaction():
            chat.append([user("undone")])
            raise KeyError
    with tlstore.open(path, timeout=0) as other:
        other.durable("chat").append([user("other")])
    chat.append([user("own")])
    assert contents(chat.read_messages()) == ["other", "own"]
