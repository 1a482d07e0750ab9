import random
import time
from contextlib import closing, suppress
from datetime import timedelta

import apsw
import pytest

import tlstore
from tests.maintenance.files import churn, found, mark, sql, stored_bytes
from tests.messages import assistant, user
from tlstore.search import stale
from tlstore.storage.engine import residue


def test_a_deleted_family_leaves_no_byte_and_its_space_is_returned(repo, path):
    repo.durable("kept").append([user("stays")])
    repo.create("a", metadata={"note": "zqcanary"})
    repo.create("child", parent_id="a")
    chat = repo.durable("child")
    chat.append([user(f"zqcanary {n} " * 3000) for n in range(40)])
    chat.append_draft("t", "zqcanary")
    repo.rename("a", "zqcanary")
    repo.inbox.deliver("a", user("zqcanary"))
    repo.usage.append("a", {"note": "zqcanary"})
    repo.records.put("a", "space", {"zqcanary": b"zqcanary"})
    assert found(repo, "zqcanary")
    assert repo.delete("a", dry_run=True) == (["a", "child"], 40, [], None)
    assert repo.stats().file_bytes > 1_500_000
    assert repo.delete("a") == (["a", "child"], 40, [], None)
    assert b"zqcanary" not in stored_bytes(path)
    assert len(stored_bytes(path)) < 300_000
    assert (found(repo, "stays"), repo.check()) == (["kept"], [])
    assert not repo.delete("a")


@pytest.mark.parametrize("seed", range(8))
def test_no_copy_of_a_moved_row_outlives_a_delete(repo, path, seed):
    """Short rows that are often edited make SQLite rebuild pages, which before 3.55 left copies behind."""
    chance = random.Random(seed)
    with repo.transaction():
        sessions = [repo.create(f"s{number}") for number in range(60)]
        for _ in range(1500):
            number = chance.randrange(60)
            held, text = sessions[number].messages, mark(number) + "x" * chance.randrange(400)
            if not held or chance.random() < 0.4:
                held.append(user(text))
            elif chance.random() < 0.5:
                del held[chance.randrange(len(held))]
            else:
                held[0] = held[0].replace(content=text)
            repo.save(sessions[number])
    for number in chance.sample(range(60), 40):
        repo.delete(f"s{number}")
        assert mark(number).encode() not in stored_bytes(path)


@pytest.mark.parametrize("seed", range(6))
def test_no_term_in_the_index_outlives_a_delete(repo, path, seed):
    churn(repo, seed)
    repo.search("anything")
    for number in random.Random(seed).sample(range(8), 6):
        assert repo.delete(f"s{number}").residue is None
        assert mark(number).encode() not in stored_bytes(path)
    assert repo.check() == []
    for summary in repo.list():
        for message in repo.load(summary.id).messages:
            assert message.id in [hit.entry_id for hit in repo.search(message.text.split()[0], limit=1000)]


def test_no_page_of_a_half_merged_index_stays_filed_under_a_deleted_term(repo, path, monkeypatch):
    """Neighbouring terms that differ only at the end make a page's key a whole term."""
    monkeypatch.setattr(stale, "_ERASE_COST", 0)
    repo.durable("kept").append([user(f"w{n}kept") for n in range(1500)])
    for part in range(4):
        repo.durable("gone").append([user(" ".join(f"w{n}zqcanary{part}{end}" for n in range(700))) for end in "abcde"])
        repo.search("anything")
    sql(path, "PRAGMA secure_delete = ON; INSERT INTO search (search, rank) VALUES ('usermerge', 4), ('merge', 20)")
    sql(path, "INSERT INTO search (search, rank) VALUES ('usermerge', 16)")
    assert any(b"zqcanary" in key for (key,) in sql(path, "SELECT CAST(term AS BLOB) FROM search_idx"))
    repo.delete("gone")
    assert repo.stats().search_indexed
    assert b"zqcanary" not in stored_bytes(path)
    assert all(found(repo, f"w{n}kept") == ["kept"] for n in range(1500))
    assert repo.check() == []


def test_a_long_reader_is_reported_and_a_later_delete_finishes(repo, path):
    repo.durable("a").append([user("zqcanary")])
    with closing(apsw.Connection(str(path))) as reader:
        reader.execute("BEGIN; SELECT count(*) FROM messages").fetchall()
        deletion = repo.delete("a")
        assert deletion.ids == ["a"]
        assert "reader" in deletion.residue
        repo.durable("b").append([user("writers go on")])
    assert b"zqcanary" in stored_bytes(path)
    assert repo.delete("a").residue is None
    assert b"zqcanary" not in stored_bytes(path)


@pytest.mark.parametrize("inside", ["transaction", "update"])
def test_the_purge_follows_the_commit_of_an_outer_transaction(repo, path, inside):
    repo.durable("a").append([user("zqcanary")])
    repo.create("b")
    repo.search("zqcanary")
    if inside == "update":
        repo.update("b", lambda _: repo.delete("a"))
    else:
        with repo.transaction():
            assert "transaction" in repo.delete("a").residue
    assert b"zqcanary" not in stored_bytes(path)


def test_a_delete_that_is_rolled_back_loses_nothing(repo):
    repo.durable("a").append([user("walrus")])
    repo.search("walrus")
    with pytest.raises(KeyError), repo.transaction():
        repo.delete("a")
        raise KeyError
    assert found(repo, "walrus") == ["a"]


def test_deletes_harm_no_process_that_is_writing(repo, path, spawn):
    source = """
        import sys, tlstore
        with tlstore.open(sys.argv[1], durability="process") as repo:
            chat = repo.durable(sys.argv[2])
            print("ready")
            for number in range(400):
                chat.append([{"role": "user", "content": f"{number} " * (number % 300)}])
                chat.read_messages(3)
    """
    writers = [spawn(source, path, name) for name in ("w1", "w2")]
    assert [writer.stdout.readline() for writer in writers] == ["ready\n"] * 2
    while True:
        repo.durable("a").append([user("zqcanary " * 100)] * 20)
        repo.search("zqcanary")
        if repo.delete("a").residue is None:
            assert b"zqcanary" not in stored_bytes(path)
        if None not in [writer.poll() for writer in writers]:
            break
    assert [repo.load(name).messages[-1].text[:3] for name in ("w1", "w2")] == ["399", "399"]
    assert (repo.stats().messages, repo.check()) == (800, [])


def test_a_large_body_is_stored_once_and_forks_outlive_the_original(repo):
    image = user([{"type": "image_url", "image_url": {"url": "data:image/png;base64," + "QUJD" * 500_000}}])
    repo.durable("a").append([image])
    session = repo.load("a")
    for number in range(50):
        session.messages += [assistant(f"answer {number}"), user(f"question {number}")]
        repo.save(session)
        staged = session.copy()
        staged.archive(through=session.messages[-2].id, summary=f"summary {number}")
        repo.checkpoint_retrieval_window(session, staged)
    for number in range(10):
        repo.fork("a", f"fork{number}")
    repo.delete("a")
    assert (repo.stats().blobs, repo.check()) == (1, [])
    assert repo.stats().file_bytes < 3_000_000
    assert all(repo.load(f"fork{number}").messages[0].to_dict() == image for number in range(10))
    repo.prune(prefix="fork")
    assert repo.stats().file_bytes < 300_000


def remaining(repo):
    return sorted(summary.id for summary in repo.list(limit=1000))


@pytest.mark.parametrize(
    "criteria", [{}, {"prefix": ""}, {"include_pinned": True}, {"keep_last": -1}, {"older_than": "1d"}, {"prefix": 1}]
)
def test_prune_needs_a_valid_criterion(repo, criteria):
    repo.create("a")
    with pytest.raises(tlstore.InvalidInput):
        repo.prune(**criteria)
    assert remaining(repo) == ["a"]


def test_prune_treats_a_family_by_its_newest_member(repo, monkeypatch):
    earlier = time.time() - 7200
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: earlier)
        for id, parent in [("old", None), ("old child", "old"), ("alive", None), ("idle child", "alive")]:
            repo.create(id, parent_id=parent)
    repo.create("busy child", parent_id="alive")
    assert repo.prune(older_than=3600, keep_last=2).ids == []
    assert repo.prune(older_than=3600, dry_run=True).ids == ["old", "old child"]
    assert repo.prune(older_than=timedelta(hours=1)).ids == ["old", "old child"]
    assert remaining(repo) == ["alive", "busy child", "idle child"]


def test_prune_keeps_the_newest_the_pinned_the_leased_and_other_prefixes(repo, path):
    for id in ("other", "u:pinned", "u:leased", "u:1", "u:2"):
        repo.durable(id).append([user(f"text of {id}")])
    repo.update("u:pinned", lambda session: setattr(session, "pinned", True))
    repo.create("helper", parent_id="u:leased")
    with repo.acquire("helper", "run"):
        repo.rename("u:2", "newest")
        assert repo.prune(keep_last=1, prefix="u:") == (["u:1"], 1, ["u:leased", "helper"], None)
        with pytest.raises(tlstore.SessionBusy):
            repo.delete("u:leased")
    assert b"text of u:1" not in stored_bytes(path)
    repo.prune(prefix="u:", include_pinned=True)
    assert remaining(repo) == ["other"]


def test_text_that_looks_like_a_no_does_not_prune_a_pinned_session(repo):
    repo.create("a")
    repo.update("a", lambda session: setattr(session, "pinned", True))
    with pytest.raises(tlstore.InvalidInput, match="include_pinned"):
        repo.prune(keep_last=0, include_pinned="false")
    assert remaining(repo) == ["a"]


def test_prune_works_in_batches_and_spares_a_session_that_wakes_meanwhile(repo, path):
    for number in range(250):
        repo.create(f"s{number}")
    steps = []

    def progress(done, total):
        steps.append((done, total))
        other.rename("s249", "in use")

    with tlstore.open(path, timeout=0) as other:
        assert len(repo.prune(keep_last=0, progress=progress).ids) == 249
    assert len(steps) > 2
    assert steps[-1] == (250, 250)
    assert remaining(repo) == ["s249"]


def test_a_readonly_store_only_previews(repo, path):
    repo.durable("a").append([user("text")])
    with tlstore.open(path, readonly=True) as reader:
        for call in (lambda **o: reader.delete("a", **o), lambda **o: reader.prune(keep_last=0, **o)):
            assert call(dry_run=True).ids == ["a"]
            with pytest.raises(tlstore.Unsupported):
                call()
        assert reader.scrub("text", dry_run=True).ids == ["a"]
        with pytest.raises(tlstore.Unsupported):
            reader.scrub("text")


@pytest.mark.parametrize("stop_after", [None, 0, 1, 3])
@pytest.mark.parametrize("in_place", [True, False])
def test_a_large_prune_clears_the_index_in_steps(repo, path, in_place, stop_after, monkeypatch):
    """Others write and search between the steps, and if the prune is cut short, the next delete finishes its work."""
    chance, write, steps = random.Random(1), stale.write, []
    for _ in range(6):
        for id in ("kept", "old1", "old2"):
            words = (" ".join(f"zq{id}{chance.randrange(10**5)}" for _ in range(20)) for _ in range(40))
            repo.durable(id).append([user(f"shared {text}") for text in words])
        repo.search("shared")

    def meddle(*arguments):
        if len(steps) == stop_after:
            raise KeyboardInterrupt
        steps.append(None)
        other.durable("new").append([user("shared zqnew")])
        assert len(found(reader, "shared", limit=1000)) == 240 + len(steps)
        return write(*arguments)

    other, reader = tlstore.open(path, timeout=0, durability="process"), tlstore.open(path, readonly=True)
    with other, reader:
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(stale, "_ALWAYS_IN_PLACE_BYTES", 1 << 30 if in_place else 0)
            patch.setattr(stale, "write", meddle)
            assert repo.prune(prefix="old").residue is None
            assert (len(steps) > 3, repo.stats().search_indexed) == (True, in_place)
        if stop_after is not None:
            assert (b"zqold" in stored_bytes(path), repo.check()) == (True, [])
            assert repo.delete("nobody").residue is None
        assert b"zqold" not in stored_bytes(path)
    assert len(found(repo, "shared", limit=1000)) == 240 + len(steps)
    assert repo.check() == []


def test_a_bad_progress_argument_is_refused_before_anything_is_pruned(repo):
    repo.create("chat")
    with pytest.raises(tlstore.InvalidInput, match="progress"):
        repo.prune(keep_last=0, progress=True)
    assert repo.load("chat") is not None


def test_a_file_that_cannot_be_shortened_still_loses_the_session(repo, monkeypatch):
    def fail(tx):
        raise apsw.CorruptError("a wrong pointer map")

    repo.durable("s", create=True).append([{"role": "user", "content": "x" * 50_000}])
    monkeypatch.setattr(residue, "return_space", fail)
    deletion = repo.delete("s")
    assert (repo.list(), "damaged" in deletion.residue) == ([], True)
