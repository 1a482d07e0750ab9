"""What calls do with a damaged file, and that nothing else is taken for damage."""

import contextlib
import io
import shutil
import subprocess
import sys
from pathlib import Path

import apsw
import pytest

import tlstore
from tests.format.sample import FOLDER
from tests.maintenance.files import sql
from tests.messages import user
from tests.stress import damage
from tlstore import transfer
from tlstore.adapters.interface import Backend
from tlstore.transcript import turns


def test_seeded_damage_breaks_no_promise():
    command = [sys.executable, "-m", "tests.stress.damage", "8"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stdout + done.stderr
    assert "files: 8\n" in done.stdout


def test_check_reports_garbled_text_in_any_column(path, tmp_path):
    damage.build(sound := tmp_path / "sound.db")
    tables = "SELECT t.name, c.name FROM pragma_table_list t, pragma_table_info(t.name) c WHERE t.type = 'table'"
    missed, tried = [], 0
    for table, column in sql(sound, f"{tables} AND t.name NOT LIKE 'sqlite%'"):
        shutil.copy(sound, path)
        garble = f"UPDATE {table} SET {column} = {column} || x'ad' WHERE typeof({column}) = 'text' RETURNING 1"
        if sql(path, garble):
            tried += 1
            with tlstore.open(path) as repo:
                missed += [] if repo.check() else [f"{table}.{column}"]
    assert missed == []
    assert tried > 30


@pytest.fixture
def misshapen(path):
    """A store where a counter has lost its type, and a bit has changed the name of a question's field."""
    with tlstore.open(path) as repo:
        repo.create("a")
        repo.create("b")
        repo.create("c")
        repo.questions.ask("a", "q", "ok?")
    sql(path, "UPDATE fields SET value = CAST(replace(value, 'deadline', 'deadlind') AS BLOB)")
    sql(path, "UPDATE sessions SET last_position = NULL WHERE id = 'c'")
    with tlstore.open(path) as repo:
        yield repo


def test_an_error_that_a_damaged_row_causes_is_a_storage_error(misshapen):
    with pytest.raises(tlstore.StorageError, match="of session 'a' is damaged"):
        misshapen.questions.pending("a")
    chat = misshapen.durable("c")
    with pytest.raises(tlstore.StorageError, match=r"damaged .*session 'c'.*tlstore recover") as raised:
        chat.append([user("one")])
    assert isinstance(raised.value.__cause__, TypeError)
    with misshapen.transaction(), pytest.raises(tlstore.StorageError, match="damaged"):
        chat.append([user("one")])


def test_a_garbled_loop_command_or_outcome_is_a_storage_error(repo, path):
    repo.create("parent")
    repo.create("child", parent_id="parent")
    with repo.acquire("child", "run") as run:
        repo.loops.start("child", "settled", {"steps": 3}, by="parent")
        run.loops.checkpoint(run.load("child"), run.loops.claim()[0])
        repo.loops.stop("child", "waiting", by="parent")
        sql(path, "UPDATE inbox SET body = CAST(replace(body, 'bounds', 'bounes') AS BLOB)")
        assert [problem.kind for problem in repo.check()] == ["inbox", "inbox"]
        for call in (run.loops.claim, lambda: repo.loops.outcome("child", "settled")):
            with pytest.raises(tlstore.StorageError, match="damaged"):
                call()


def test_a_flipped_bit_is_not_taken_for_an_unfinished_rewind(chat, repo, path, tmp_path):
    chat.append([user("one"), user("two")])
    sql(path, "UPDATE sessions SET rewinding = 1")
    with pytest.raises(tlstore.StorageError, match="damaged"):
        repo.load("s")
    assert [problem.kind for problem in repo.check()] == ["header"]
    assert transfer.recover(path, tmp_path / "new.db").messages == 2


def test_text_that_is_not_utf8_is_a_storage_error_and_check_goes_on(repo, path):
    for id in "ab":
        repo.durable(id).append([user("walrus")])
    sql(path, "UPDATE sessions SET title = CAST(x'ef77' AS TEXT) WHERE id = 'a'")
    sql(path, "UPDATE messages SET body = replace(body, 'walrus', 'walnus')")
    with pytest.raises(tlstore.StorageError, match="UTF-8"):
        repo.list()
    assert [(problem.kind, problem.session_id) for problem in repo.check()] == [("integrity", None), ("checksum", "b")]


@pytest.mark.parametrize(
    ("mutate", "error"),
    [
        (lambda session: session.metadata["absent"], KeyError),
        (lambda session: b"\xff".decode(), UnicodeDecodeError),
        (lambda session: apsw.Connection(":memory:").execute("SELECT nothing"), apsw.SQLError),
    ],
)
def test_a_callbacks_own_error_passes_through_a_damaged_store(misshapen, mutate, error):
    with pytest.raises(error):
        misshapen.update("b", mutate)


def test_an_adapters_refusal_passes_through_a_damaged_store(misshapen):
    def refuse(store):
        raise ValueError("stale")

    with pytest.raises(ValueError, match="stale"):
        Backend(misshapen).write(refuse)


def test_a_programming_error_in_a_sound_store_stays_what_it_is(chat, monkeypatch):
    monkeypatch.setattr(turns.turns, "put", None)
    with pytest.raises(TypeError, match="not callable"):
        chat.commit_turn("t", [user("one")])


def test_a_changed_record_is_never_given_to_its_reader(repo, path):
    repo.create("a")
    repo.records.put("a", "space", {"key": b"value"})
    sql(path, "UPDATE records SET value = CAST('valve' AS BLOB)")
    with pytest.raises(tlstore.StorageError, match="record 'key' of session 'a'"):
        repo.records.get("a", "space", ["key"])
    with pytest.raises(tlstore.StorageError, match="record 'key' of session 'a'"):
        repo.records.scan("a", "space")


def test_backup_refuses_a_changed_message_and_export_leaves_it_out(repo, path, tmp_path):
    ids = repo.durable("a").append([user("fine"), user("walrus")]).entry_ids
    sql(path, "UPDATE messages SET body = replace(body, 'walrus', 'walnus')")
    with pytest.raises(tlstore.StorageError, match=f"{ids[1]}.*tlstore recover"):
        repo.backup(tmp_path / "backup.db")
    assert [file.name for file in tmp_path.iterdir() if not file.name.startswith(path.name)] == []
    out = io.BytesIO()
    assert transfer.export(repo, out) == (1, 1, [f"session 'a': message {ids[1]!r} does not match its checksum"])
    assert b"walnus" not in out.getvalue()


def varint(key):
    """How SQLite stores a rowid of 29 to 35 bits."""
    return bytes(0x80 * (shift > 0) | key >> shift & 0x7F for shift in range(28, -1, -7))


def test_a_key_that_goes_backwards_ends_every_scan(path):
    with tlstore.open(path) as repo:
        repo.durable("a").append([user(f"m{number}") for number in range(900)])
    sound = path.read_bytes()
    # The last key of a batch is where the next one starts. Each of these is the last of some reader's batch.
    for number in (64, 128, 400, 800, 900):
        path.write_bytes(sound.replace(varint((1 << 32) + 64 * number), varint(1 << 32 | 1)))
        with tlstore.open(path) as repo:
            assert "integrity" in {problem.kind for problem in repo.check()}
            for call in (repo.durable("a").read_messages, lambda: repo.search("m5"), lambda: repo.scrub("absent")):
                with contextlib.suppress(tlstore.StorageError):
                    call()


@pytest.mark.timeout(30)
@pytest.mark.parametrize(
    "row",
    ["fields (rowid, sid, space, key, revision, value) VALUES (?1, 1, 'metadata', ?1, 1, x'31')",
     "records (rowid, sid, space, key, value) VALUES (?1, 1, 'app', ?1, x'31')"],
    ids=["metadata", "records"],
)  # fmt: skip
def test_a_key_that_goes_backwards_ends_the_upgrade_from_format_1(path, row):
    shutil.copy(FOLDER / "format-1.db", path)
    keys = [(1 << 33) + number for number in range(100, 108)]
    for key in keys:
        sql(path, f"INSERT INTO {row}".replace("?1", str(key)))
    path.write_bytes(path.read_bytes().replace(varint(keys[-1]), varint(1 << 33)))
    with tlstore.open(path) as repo:
        assert "integrity" in {problem.kind for problem in repo.check()}


@pytest.mark.parametrize("sid", [1, (1 << 32) + 1], ids=["its number", "a number that wraps around to it"])
def test_a_damaged_record_of_a_deletion_does_not_empty_a_live_session(chat, repo, path, sid):
    chat.append([user("one")])
    sql(path, f"INSERT INTO detached (sid) VALUES ({sid})")
    assert "wrong session number" in repo.delete("absent").residue
    assert repo.load("s").messages[0].text == "one"
    assert repo.check() != []


def test_a_sweep_ends_when_a_flipped_bit_hides_a_row_from_its_key(path):
    tlstore.open(path).close()
    sql(path, "INSERT INTO detached (sid, source_id) VALUES (5, 'zqmark'), (6, NULL), (7, NULL)")
    data = bytearray(path.read_bytes())
    key = data.index(b"zqmark") - 8  # The row's key, then its header of seven bytes.
    assert data[key] == 5
    data[key] ^= 64
    path.write_bytes(data)
    with tlstore.open(path) as repo:
        assert "wrong session number" in repo.delete("absent").residue


def test_a_line_that_its_index_cuts_short_is_neither_read_nor_switched_to(path):
    with tlstore.open(path) as repo:
        ids = repo.durable("chat").append([user(text) for text in "abcd"]).entry_ids
        repo.branch("chat", before=ids[1])
    with contextlib.closing(apsw.Connection(str(path))) as connection:
        connection.execute("""
            DROP INDEX set_aside_by_line;
            CREATE INDEX set_aside_by_line ON set_aside (sid, line) WHERE at & 4294967295 < 3;
            PRAGMA writable_schema = ON;
            UPDATE sqlite_schema SET sql = substr(sql, 1, instr(sql, ' WHERE')) WHERE name = 'set_aside_by_line'
        """)
    with tlstore.open(path) as repo:
        with pytest.raises(tlstore.StorageError, match="incomplete"):
            repo.switch("chat", to=ids[3])
        with pytest.raises(tlstore.StorageError, match="incomplete"):
            Backend(repo).read(lambda store: store.find("chat").line(ids[3]))
        assert [message.text for message in repo.load("chat").messages] == ["a"]
