import io
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import tlstore
from tests.messages import assistant, call, result, user
from tests.systems import is_private
from tests.transfer.samples import SECRET, contents, exported, fill, jsonl, lines_of, portable, problems
from tlstore import PersistencePolicy, transfer
from tlstore.storage.tables import registry
from tlstore.transfer.native import dump

# What each store numbers for itself.
OWN_COLUMNS = {"sid", "at", "born", "revision", "head", "control", "rewound", "removed", "recent"}
# These describe a file, not its sessions.
LOCAL = {"deletions", "detached", "edits", "lease_holders", "settings", "search"}
DUMPED = {part for table in registry.TABLES if table.name not in LOCAL for part in table.parts}


def tables(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.row_factory = sqlite3.Row
        names = [row[0] for row in connection.execute("SELECT name FROM sqlite_schema WHERE type = 'table'")]
        return {name: [dict(row) for row in connection.execute(f"SELECT * FROM {name}")] for name in names}


def test_every_table_of_the_schema_is_exported_or_known_to_be_local(repo, path):
    fill(repo)
    stored = tables(path)
    assert stored.keys() == DUMPED | LOCAL - {"search"}
    assert [name for name in DUMPED if not stored[name]] == []


def test_every_column_comes_back_the_same(repo, path, target, load):
    fill(repo)
    assert problems(load(exported(repo))) == []
    before, after = tables(path), tables(target.path)

    def rows(table):
        return sorted(repr({name: row[name] for name in row if name not in OWN_COLUMNS}) for row in table)

    # A draft's chunks are joined.
    for name in DUMPED - {"drafts"}:
        assert rows(after[name]) == rows(before[name]), name
    assert portable(target) == portable(repo)
    assert target.check() == []


def test_an_imported_session_carries_on_where_it_was(repo, target, load):
    fill(repo)
    receipt = repo.inbox.deliver("main", user("Admitted"), message_id="in-1")
    load(exported(repo))
    chat = target.durable("main")
    assert not chat.commit_turn("t2", [user("Own id"), assistant("Popped")]).newly_committed
    for turn_id in ("t1", "t4"):
        with pytest.raises(tlstore.TurnConflict):
            chat.commit_turn(turn_id, [user("Other")])
    assert target.inbox.deliver("main", user("Admitted"), message_id="in-1") == receipt
    assert not target.usage.append("main", {"tokens": 5}, key="r1")
    assert not target.rename("main", "Generated", generated=True)
    assert list(chat.session().metadata) == ["zebra", "apple"]
    chat.append_draft("t5", " more")
    assert chat.drafts() == {"t5": "Half a sentence more"}
    assert chat.read_messages() == repo.durable("main").read_messages()
    chat.append([result("c9")])
    assert chat.session().questions == []
    target.children.finish("child", "completed", user("Done"))
    assert chat.session().child_wait is None
    assert [hit.session_id for hit in target.search("Own id")] == ["main"]
    target.rewind("main", before=chat.session().archives[0].summary_id)
    assert not any(message.archived for message in chat.session().messages)
    assert target.check() == []


def test_an_import_is_a_new_lifetime_for_old_snapshots(repo, target, load):
    repo.durable("a").append([user("Hi")])
    stale, raw = repo.load("a"), exported(repo)
    repo.delete("a")
    for store in (repo, target):
        load(raw, store)
        assert store.load("a").uuid == stale.uuid
        assert store.load("a").revision > stale.revision
        stale.messages.append(user("Late"))
        with pytest.raises(tlstore.SessionDeleted):
            store.save(stale)


def test_readiness_is_carried_over_and_leases_are_not(repo, target, load):
    for id in ("idle", "woken", "running"):
        repo.create(id)
    repo.inbox.deliver("woken", user("Go"))
    with repo.acquire("running", "old-run", ttl=3600):
        load(exported(repo))
    assert [one.run_id for one in target.list()] == [None] * 3
    with target.acquire_next("w") as first, target.acquire_next("w") as second:
        assert {first.id, second.id} == {"woken", "running"}
        assert target.acquire_next("w") is None


def test_a_session_keeps_its_place_in_the_ready_queue(repo, target, load):
    for id in ("first", "second"):
        repo.create(id)
        repo.inbox.deliver(id, user("Go"))
    repo.acquire_next("w").release()
    load(exported(repo))
    with repo.acquire_next("w") as ours, target.acquire_next("w") as theirs:
        assert ours.id == theirs.id == "second"


def test_loop_state_comes_along_and_a_command_for_the_old_run_is_rejected(repo, target, load):
    repo.create("parent")
    repo.create("child", parent_id="parent")
    with repo.acquire("child", "run") as run:
        repo.loops.start("child", "op-1", by="parent", goal="Look", bounds={"steps": 3})
        run.loops.checkpoint(run.load("child"), run.loops.claim()[0])
        repo.loops.stop("child", "op-2", by="parent")
        assert load(exported(repo)).problems == 0
    assert target.load("child").loop == repo.load("child").loop
    for operation in ("op-1", "op-2"):
        assert target.loops.outcome("child", operation) == repo.loops.outcome("child", operation)
    assert target.check() == []


def test_importing_twice_changes_nothing(repo, target, load):
    fill(repo)
    load(exported(repo))
    before = exported(target)
    assert load(exported(repo)) == (0, 0, 2, 0, [])
    assert exported(target) == before


def test_a_later_export_extends_an_untouched_copy(repo, target, load):
    fill(repo)
    load(exported(repo))
    target.search("brief")
    for added in (result("c9", "aardvark"), user("More")):
        target.load("main")
        repo.durable("main").append([added])
        assert load(exported(repo)) == (0, 1, 2, 0, [])
        assert contents(target) == contents(repo)
        assert portable(target) == portable(repo)
        assert target.load("main").questions == []
    assert len(target.search("aardvark")) == len(target.search("brief")) == 1
    assert target.check() == []


@pytest.mark.parametrize("difference", ["another lifetime", "changed here", "saved here", "removed there", "older"])
def test_a_different_session_is_never_overwritten(repo, target, load, difference):
    chat = repo.durable("a")
    chat.append([user("One"), assistant("Two")])
    older = exported(repo)
    repo.rename("a", "Renamed")
    if difference == "another lifetime":
        target.durable("a").append([user("Mine")])
    else:
        load(exported(repo))
    if difference == "changed here":
        target.rename("a", "Mine")
    if difference == "saved here":
        target.update("a", lambda session: (session.metadata.update(k=1), session.messages.append(user("Three"))))
    if difference == "removed there":
        chat.pop()
    chat.append([user("Three")])
    before = exported(target)
    [(line, reason)] = problems(load(older if difference == "older" else exported(repo)))
    assert (line, reason[:24]) == (2, "session 'a' was left out")
    assert exported(target) == before


def test_children_are_not_given_to_a_stranger_with_their_parents_id(repo, target, load):
    fill(repo)
    target.create("main")
    target.state.set("app", "count", 9)
    assert load(exported(repo)).problems == 3
    assert target.load("child") is None
    assert target.state.items("app") == {"count": 9, "theme": None}


def test_chosen_sessions_bring_descendants_but_no_shared_state(repo, target, load):
    fill(repo)
    repo.create("other")
    assert {entry["id"] for entry in lines_of(exported(repo, ["main"])) if entry["type"] == "session"} == {
        "main",
        "child",
    }
    imported = load(exported(repo, ["child"]))
    assert [item.harmless for item in imported.left_out] == [True]
    assert (target.load("child").parent_id, target.load("child").root_id) == (None, "child")
    assert target.state.items("app") == {}
    assert target.check() == []
    with pytest.raises(tlstore.NotFound):
        exported(repo, ["missing"])


def test_an_export_cut_anywhere_is_reported_and_repeating_it_ends_whole(repo, load):
    fill(repo)
    raw, whole = exported(repo), contents(repo)
    ends = [index for index in range(len(raw) - 1) if raw[index] == 10]
    for cut in [*(end + 1 for end in ends), *(end - 3 for end in ends)]:
        with tlstore.open(":memory:") as store:
            assert load(raw[:cut], store).problems, cut
            assert all(whole[id] == session for id, session in contents(store).items())
            assert problems(load(raw, store)) == []
            assert portable(store) == portable(repo)


def test_any_missing_line_is_reported(repo, load):
    fill(repo)
    lines, whole = exported(repo).splitlines(keepends=True), contents(repo)
    for index in range(1, len(lines)):
        with tlstore.open(":memory:") as store:
            assert load(b"".join(lines[:index] + lines[index + 1 :]), store).problems, index
            assert all(whole[id][3] == session[3] for id, session in contents(store).items())


def test_a_newer_format_is_refused(repo, target, load):
    fill(repo)
    header, *rest = lines_of(exported(repo))
    assert "upgrade tlstore" in problems(load(jsonl([header | {"format": 2}, rest[0]])))[0][1]
    assert target.list() == []


def test_an_import_killed_inside_a_session_leaves_none_of_it(repo, tmp_path):
    fill(repo)
    transfer.export(repo, tmp_path / "all.jsonl")
    dies = (
        "import os, tlstore, tlstore.transfer, tlstore.storage.tables.registry as registry\n"
        "add = registry.Table.insert\n"
        "registry.Table.insert = lambda self, *row: os._exit(9) if self.kind == 'usage' else add(self, *row)\n"
        "tlstore.transfer.import_paths(tlstore.open('new.db'), 'all.jsonl')"
    )
    assert subprocess.run([sys.executable, "-c", dies], cwd=tmp_path).returncode == 9
    with tlstore.open(tmp_path / "new.db") as store:
        assert store.list() == []
        transfer.import_paths(store, tmp_path / "all.jsonl")
        assert portable(store) == portable(repo)


def test_the_targets_policy_applies_to_everything(repo, tmp_path, load):
    repo.create("a", metadata={"password": "hunter22", "note": SECRET})
    chat = repo.durable("a")
    turn = [user(SECRET), {"type": "reasoning", "summary": []}, call("c"), result("c", "private result")]
    chat.commit_turn("t", turn)
    chat.append_draft("d", SECRET[:20])
    chat.append_draft("d", SECRET[20:])
    repo.rename("a", SECRET)
    repo.inbox.deliver("a", user(SECRET), message_id="m")
    repo.questions.ask("a", "q", SECRET)
    repo.usage.append("a", {"key": SECRET})
    repo.state.set("app", "key", SECRET)
    repo.create("opaque")
    repo.records.put("opaque", "framework", {"k": SECRET.encode()})
    with tlstore.open(tmp_path / "strict.db", policy=PersistencePolicy(True, False, False)) as strict:
        assert "opaque records" in problems(load(exported(repo), strict))[0][1]
        assert load(exported(repo), strict).existing == 1
        assert [one.id for one in strict.list()] == ["a"]
        assert not strict.durable("a").commit_turn("t", turn).newly_committed
        assert strict.inbox.deliver("a", user(SECRET), message_id="m").sequence == 1
        assert strict.check() == []
    stored = (tmp_path / "strict.db").read_bytes()
    assert [
        text for text in (SECRET[20:], "hunter22", "private result", '"reasoning"') if text.encode() in stored
    ] == []


def test_a_slow_reader_pins_nothing_and_gets_a_consistent_session(repo, path):
    chat = repo.durable("a")
    chat.append([user(f"{number} " + "x" * 100_000) for number in range(60)])
    blocked = []

    class Slow(io.BytesIO):
        def write(self, data):
            if self.getvalue().count(b"\n") in (1, 30):
                chat.pop()
                with closing(sqlite3.connect(path, timeout=0)) as other:
                    blocked.append(other.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0])
            return super().write(data)

    assert transfer.export(repo, Slow()).messages == 60
    assert blocked == [0, 0]


def test_a_write_during_a_dump_is_not_half_seen(repo, target, load, monkeypatch):
    chat = repo.durable("a")
    chat.commit_turn("t1", [user("One")])
    rows = dump.SessionDump.rows

    def disturbed(session):
        for number, row in enumerate(rows(session)):
            if number == 0:
                chat.commit_turn("t2", [user("Two")])
            yield row

    with monkeypatch.context() as patch:
        patch.setattr(dump.SessionDump, "rows", disturbed)
        raw = exported(repo)
    assert chat.get_turn("t2") is not None
    assert [entry["type"] for entry in lines_of(raw)[2:-2]] == ["message", "turn"]


def test_more_rows_than_a_page_all_come_out(repo, target, load, monkeypatch):
    monkeypatch.setattr(registry, "_KEYS_PAGE", 1)
    fill(repo)
    paged = exported(repo)
    monkeypatch.undo()
    assert paged == exported(repo)


def test_a_damaged_row_is_named_and_the_rest_is_rescued(repo, path, target, load):
    ids = repo.durable("a").commit_turn("t", [user("Good"), user("Bad")]).entry_ids
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE messages SET body = '{\"torn' WHERE id = ?", [ids[1]])
    out = io.BytesIO()
    [damage] = transfer.export(repo, out).damaged
    assert ids[1] in damage
    assert load(out.getvalue()) == (1, 1, 0, 0, [])
    assert target.check() == []


def test_a_file_is_private_and_appears_only_when_whole(repo, path, tmp_path):
    fill(repo)
    file = tmp_path / "out" / "all.jsonl"
    file.parent.mkdir()
    file.write_text("earlier")

    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        transfer.export(repo, file, progress=interrupt)
    assert (os.listdir(file.parent), file.read_text()) == (["all.jsonl"], "earlier")
    transfer.export(repo, file)
    assert file.read_bytes() == exported(repo)
    assert is_private(file)
    with pytest.raises(tlstore.InvalidInput, match="own file"):
        transfer.export(repo, path)


def test_an_export_never_replaces_another_database(repo, tmp_path):
    with tlstore.open(tmp_path / "other.db") as other:
        other.create("kept")
    with pytest.raises(tlstore.InvalidInput, match="is a database"):
        transfer.export(repo, tmp_path / "other.db")
    with tlstore.open(tmp_path / "other.db") as other:
        assert [one.id for one in other.list()] == ["kept"]


def test_markdown_shows_markup_as_text_and_masks_credentials(repo):
    hostile = f"<script>x</script> \x1b[2J [a](b) ![i](u)\n# Heading\n```\n{SECRET}"
    repo.durable("<b>id</b>").append([user(hostile), call("c", "<i>"), result("c", f"```\n<hr>\x07 {SECRET}")])
    repo.rename("<b>id</b>", hostile)
    text = exported(repo, format="markdown").decode()
    outside, fenced, _ = text.split("````")
    assert fenced == "text\n```\n<hr>\\x07 [REDACTED]\n"
    assert [found for found in ("<", "\x1b", "[a]", "\n# Heading", SECRET) if found in outside] == []
    assert "&lt;script&gt;x&lt;/script&gt;" in outside
    assert "&lt;b&gt;id" in outside


def test_a_family_whose_parents_form_a_cycle_is_exported_once(repo, path):
    repo.create("first")
    repo.create("second", parent_id="first")
    repo.close()
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE sessions SET parent_id = 'second' WHERE id = 'first'")
    with tlstore.open(path) as damaged:
        lines = lines_of(exported(damaged, ["first"]))
    assert sorted(line["id"] for line in lines if line["type"] == "session") == ["first", "second"]


@pytest.mark.parametrize("to", [None, io.StringIO()], ids=["None", "text stream"])
def test_export_refuses_what_is_neither_a_path_nor_a_binary_stream(repo, to):
    with pytest.raises(tlstore.InvalidInput, match="binary stream"):
        transfer.export(repo, to)
