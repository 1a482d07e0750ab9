import io
import json
import os
import shutil

import pytest

import tlstore
from tests.format import sample
from tests.maintenance.files import sql
from tests.messages import contents, user
from tests.stress.damage import PAGE, command, transcripts
from tlstore import transfer

IDS = [f"s{number}" for number in range(40)]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    path = tmp_path_factory.mktemp("sound") / "store.db"
    with tlstore.open(path, durability="process") as repo:
        for id in IDS:
            repo.create(id, metadata={"owner": id})
            repo.durable(id).append([user(f"{id}-{number:02} " + "x" * 300) for number in range(25)])
        repo.rename("s3", "My own title")
    return path


@pytest.fixture
def new(tmp_path):
    return tmp_path / "new.db"


def zero(sound, path, page):
    raw = bytearray(sound.read_bytes())
    raw[(page - 1) * PAGE : page * PAGE] = bytes(PAGE)
    path.write_bytes(raw)


def pages_of(sound, name, kind):
    return sql(sound, f"SELECT pageno, ncell FROM dbstat WHERE name = '{name}' AND pagetype = '{kind}' ORDER BY path")


def recovered(path, new):
    before = path.read_bytes()
    result = transfer.recover(path, new)
    assert path.read_bytes() == before
    assert sorted(os.listdir(path.parent)) == [new.name, path.name]
    with tlstore.open(new, readonly=True) as repo:
        assert repo.check() == []
        assert result[:2] == repo.stats()[:2]
    return result


def test_a_bad_page_in_the_middle_of_a_session_costs_only_its_own_messages(sound, path, new):
    page, cells = pages_of(sound, "messages", "leaf")[41]
    zero(sound, path, page)
    result = recovered(path, new)
    assert result[:2] == (40, 1000 - cells)
    original, saved = transcripts(sound, IDS), transcripts(new, IDS)
    hurt = {id for id in IDS if saved[id] != original[id]}
    assert all(set(saved[id]) < set(original[id]) for id in hurt)
    assert {problem.session_id for problem in result.lost} == {None, *hurt}
    assert f"({page})" in result.lost[0].detail


@pytest.mark.parametrize("ids", [None, IDS])
def test_an_export_goes_past_a_bad_page_and_imports(sound, path, new, tmp_path, ids):
    page, cells = pages_of(sound, "messages", "leaf")[41]
    zero(sound, path, page)
    with tlstore.open(path) as repo:
        result = transfer.export(repo, tmp_path / "out.jsonl", ids)
    assert result[:2] == (40, 1000 - cells)
    assert any("of its 25 messages cannot be found" in line for line in result.damaged)
    with tlstore.open(new) as repo:
        assert transfer.import_paths(repo, tmp_path / "out.jsonl")[:4] == (40, 1000 - cells, 0, 0)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("messages", "internal"),
        ("sessions", "internal"),
        ("sqlite_autoindex_sessions_1", "leaf"),
        ("sqlite_autoindex_fields_1", "leaf"),
        ("sessions_by_revision", "leaf"),
        ("sqlite_schema", "internal"),
        ("sqlite_schema", "leaf"),
    ],
)
def test_a_bad_page_that_holds_no_rows_costs_nothing(sound, path, new, name, kind):
    zero(sound, path, pages_of(sound, name, kind)[0][0])
    assert recovered(path, new) == (40, 1000, [])
    assert transcripts(new, IDS) == transcripts(sound, IDS)
    with tlstore.open(new) as repo:
        assert [repo.load(id).metadata["owner"] for id in IDS] == IDS


def test_sessions_whose_headers_are_lost_keep_their_ids_and_messages(sound, path, new):
    page, cells = pages_of(sound, "sessions", "leaf")[0]
    zero(sound, path, page)
    result = recovered(path, new)
    assert transcripts(new, IDS) == transcripts(sound, IDS)
    assert {problem.session_id for problem in result.lost} == {None, *IDS[:cells]}


def test_a_file_cut_short_keeps_every_message_before_the_cut(sound, path, new):
    last = sound.stat().st_size // PAGE * 2 // 3
    path.write_bytes(sound.read_bytes()[: last * PAGE])
    with pytest.raises(tlstore.StorageError, match="tlstore recover"):
        tlstore.open(path, readonly=True)
    result = recovered(path, new)
    assert result.messages == sum(cells for page, cells in pages_of(sound, "messages", "leaf") if page <= last) > 300
    assert result.lost


def test_a_cell_pointer_bit_that_sqlite_ignores_costs_nothing(sound, path, new):
    page, _ = pages_of(sound, "messages", "leaf")[41]
    raw = bytearray(sound.read_bytes())
    raw[(page - 1) * PAGE + 10] ^= 0x80  # The top bit of the second pointer.
    path.write_bytes(raw)
    assert recovered(path, new) == (40, 1000, [])


def test_a_message_whose_stated_size_runs_off_its_page_is_kept(sound, path, new):
    page, _ = pages_of(sound, "messages", "leaf")[41]
    raw, start = bytearray(sound.read_bytes()), (page - 1) * PAGE
    raw[start + int.from_bytes(raw[start + 10 : start + 12])] |= 0x40  # 8,192 more bytes in the second cell.
    path.write_bytes(raw)
    assert recovered(path, new)[:2] == (40, 1000)


def test_a_message_whose_key_names_no_session_goes_back_to_its_own(sound, path, new):
    shutil.copy(sound, path)
    sql(path, "UPDATE messages SET at = at + (1 << 50) WHERE body LIKE '%s7-03%'")
    assert recovered(path, new) == (40, 1000, [])
    assert transcripts(new, IDS) == transcripts(sound, IDS)


def test_a_garbled_title_costs_only_the_title(sound, path, new):
    path.write_bytes(sound.read_bytes().replace(b"My own title", b"My \xefwn title"))
    assert recovered(path, new) == (40, 1000, [("header", "s3", "its title cannot be read")])


def test_a_session_whose_id_has_become_anothers_gets_its_own_back(sound, path, new):
    ((uuid,),) = sql(sound, "SELECT uuid FROM sessions WHERE id = 's1'")
    path.write_bytes(sound.read_bytes().replace(f"s1{uuid}".encode(), f"s3{uuid}".encode()))
    recovered(path, new)
    assert transcripts(new, IDS) == transcripts(sound, IDS)
    with tlstore.open(new) as repo:
        assert (repo.load("s1").title, repo.load("s3").title) == (None, "My own title")


def test_a_session_that_lost_an_inbox_item_and_an_archive_event_is_saved(path, new):
    with tlstore.open(path) as repo:
        repo.durable("a").append([user("old"), user("kept")])
        session = repo.load("a")
        staged = session.copy()
        staged.archive(through=session.messages[0].id, summary="recap")
        repo.checkpoint_retrieval_window(session, staged)
        context = repo.durable("a").read_messages()
        for text in ("one", "two"):
            repo.inbox.deliver("a", user(text))
    sql(path, "DELETE FROM fields; DELETE FROM inbox WHERE at = (SELECT min(at) FROM inbox)")
    assert {problem.kind for problem in transfer.recover(path, new).lost} == {"counter", "archive"}
    with tlstore.open(new) as repo:
        assert repo.check() == []
        assert repo.durable("a").read_messages() == context
        assert contents([item.message for item in repo.inbox.pending("a")]) == ["two"]


@pytest.mark.parametrize(
    ("damage", "gone", "lines"),
    [
        ("UPDATE messages SET checksum = 0 WHERE id = 'ask'", ["ask"], {"a1": None, "b1": "a1"}),
        ("UPDATE set_aside SET checksum = 0 WHERE id = 'a1'", ["a1"], {"a2": None, "b1": None}),
        ("DELETE FROM set_aside WHERE id = 'b1'", ["b1"], {"a1": "ask", "b2": None}),
        ("UPDATE set_aside SET after = 'ghost' WHERE id = 'a1'", [], {"a1": None, "b1": "a1"}),
        ("UPDATE set_aside SET after = 'b2' WHERE id = 'a1'", [], {"a1": "b2", "b1": None}),
        ("UPDATE set_aside SET line = 64 WHERE id = 'b2'", [], {"a1": "ask", "b1": "a1", "b2": None}),
    ],
)
def test_a_line_that_has_lost_its_place_is_kept_with_its_session(path, new, tmp_path, damage, gone, lines):
    with tlstore.open(path) as repo:
        for before, ids in ((None, ["ask", "a1", "b1", "b2"]), ("b1", ["a2"]), ("a1", ["now"])):
            if before:
                repo.branch("s", before=before)
            repo.durable("s").append([tlstore.Message(user(id), id=id) for id in ids])
    sql(path, damage)
    with tlstore.open(path, readonly=True) as repo:
        assert transfer.export(repo, tmp_path / "out.jsonl").damaged
    with tlstore.open(tmp_path / "imported.db") as repo:
        assert not transfer.import_paths(repo, tmp_path / "out.jsonl").problems
    assert "branch" in {problem.kind for problem in transfer.recover(path, new).lost}
    for store in (new, tmp_path / "imported.db"):
        with tlstore.open(store) as repo:
            assert repo.check() == []
            assert {line.entry_id: line.after for line in repo.durable("s").branches()} == lines
        kept = sql(store, "SELECT id FROM history UNION ALL SELECT id FROM set_aside")
        assert sorted([id for (id,) in kept] + gone) == ["a1", "a2", "ask", "b1", "b2", "now"]


def test_a_store_whose_first_two_pages_are_zeroed_is_recovered_whole(sound, path, new):
    path.write_bytes(bytes(2 * PAGE) + sound.read_bytes()[2 * PAGE :])
    assert transfer.recover(path, new) == (40, 1000, [])


def test_commits_that_are_only_in_the_wal_are_recovered(repo, path, new, tmp_path):
    repo.durable("a").append([user("logged")])
    repo.durable("gone").delete()
    repo.durable("a").append([user("later")])
    for suffix in ("", "-wal"):
        shutil.copy(f"{path}{suffix}", tmp_path / f"crashed.db{suffix}")
    assert transfer.recover(tmp_path / "crashed.db", new) == (1, 2, [])
    with tlstore.open(new) as saved:
        assert contents(saved.load("a").messages) == ["logged", "later"]
        changes = list(saved.watch(repo.stats().revision, timeout=0))
        assert [(change.id, change.deleted) for change in changes] == [("gone", True), ("a", False)]


@pytest.mark.parametrize("place", ["header", "salt", "middle", "last commit"])
def test_commits_behind_damage_in_the_wal_are_named_as_lost(repo, path, new, tmp_path, place):
    for number in range(10):
        repo.durable("a").append([user(str(number))])
    shutil.copy(path, tmp_path / "crashed.db")
    wal = bytearray(path.with_name(f"{path.name}-wal").read_bytes())
    last = len(wal.rstrip(b"\0")) - 1
    wal[{"header": 0, "salt": 17, "middle": wal.index(b'"content":"5"'), "last commit": last}[place]] ^= 4
    (tmp_path / "crashed.db-wal").write_bytes(wal)
    _, messages, lost = transfer.recover(tmp_path / "crashed.db", new)
    assert messages == {"middle": 5, "last commit": 9}.get(place, 0)
    # Damage to the last commit alone is what a power cut during a write leaves.
    assert ["the WAL is damaged" in problem.detail for problem in lost] == [True] * (place != "last commit")


def test_a_store_of_format_1_is_recovered_with_all_that_an_export_has(path, new):
    def lines(store):
        with tlstore.open(store, readonly=True) as repo:
            transfer.export(repo, out := io.BytesIO())
        return [json.loads(line) | {"revision": 0} for line in out.getvalue().splitlines()]

    zero(sample.FOLDER / "format-1.db", path, 1)
    assert recovered(path, new).lost == []
    shutil.copy(sample.FOLDER / "format-1.db", path)
    assert lines(new) == lines(path)
    with tlstore.open(new) as repo, pytest.raises(tlstore.SessionBusy):
        repo.durable("chat").append([user("without the lease that the store requires")])


def test_recover_refuses_to_overwrite_and_refuses_a_foreign_or_newer_file(sound, path, new):
    with pytest.raises(tlstore.Conflict, match="never overwrites"):
        transfer.recover(sound, sound)
    sql(path, "CREATE TABLE other (x)")
    with pytest.raises(tlstore.Unsupported, match="not a tlstore file"):
        transfer.recover(path, new)
    shutil.copy(sound, path)
    sql(path, "CREATE TABLE later (x); PRAGMA user_version = 99")
    with pytest.raises(tlstore.Unsupported, match="newer"):
        transfer.recover(path, new)
    assert not new.exists()


def test_the_recover_command_says_by_its_exit_code_whether_anything_was_lost(sound, path, tmp_path):
    assert command("recover", sound, tmp_path / "whole.db") == 0
    zero(sound, path, pages_of(sound, "messages", "leaf")[3][0])
    assert command("recover", path, tmp_path / "part.db") == 1
    assert command("recover", path, tmp_path / "part.db") == 4


def test_recover_finishes_a_committed_rewind_and_brings_back_no_deleted_session(path, new):
    with tlstore.open(path) as repo:
        repo.durable("a").append([user("kept"), user("cut"), user("after")])
        repo.durable("b").append([user("deleted")])
    sql(path, "UPDATE sessions SET rewinding = 128")
    sql(path, "DELETE FROM sessions WHERE sid = 2; INSERT INTO detached (sid) VALUES (2)")
    assert transfer.recover(path, new) == (1, 1, [])
