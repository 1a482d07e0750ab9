import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import pytest

import tlstore
from tests.maintenance.files import KEY
from tests.messages import call, result, user
from tests.systems import WINDOWS, needs_signals, needs_terminal
from tests.transfer.samples import CHATS, CLAUDE, SECRET, exported, jsonl, portable
from tlstore import cli
from tlstore.cli import demo_cast, maintain

COMMAND = [sys.executable, "-m", "tlstore"]
READING = [["ls"], ["show", "trip"], ["search", "milk"], ["usage"], ["stats"], ["check"], ["export"]]
DESTRUCTIVE = [["rm", "trip"], ["prune", "--keep-last", "1"], ["scrub", "--text", "flights"]]
HOSTILE = "\x1b]0;owned\x07\x1b[2J\x9b1m\r[bold]x[/nope] :smile: <b>y</b> \u202e\ud800"


def ids(repo):
    return [one.id for one in repo.list()]


def test_ls_lists_newest_first_and_filters(run, db):
    assert [line.split()[0] for line in run("ls", db).out.splitlines()] == ["ID", "notes", "scout", "trip"]
    for options, expected in [
        (["--roots"], ["notes", "trip"]),
        (["--parent", "trip"], ["scout"]),
        (["--prefix", "tr"], ["trip"]),
        (["-n", 1], ["notes"]),
        (["--pinned"], []),
    ]:
        assert [one["id"] for one in run("ls", db, "--json", *options).json] == expected


def test_ls_filters_by_metadata_status_and_title_and_orders_by_last_message(run, db, repo):
    repo.update("notes", lambda session: session.metadata.update(user=7))
    repo.update("trip", lambda session: session.metadata.update(user="7"))
    for options, expected in [
        (["--where", "user=7"], ["trip"]),
        (["--where", "user:=7"], ["notes"]),
        (["--where", "user:=null"], ["scout"]),
        (["--title", "LÍS"], ["trip"]),
        (["--status", "error"], []),
        ([], ["trip", "notes", "scout"]),
        (["--order", "message"], ["notes", "scout", "trip"]),
    ]:
        assert [one["id"] for one in run("ls", db, "--json", *options).json] == expected
    assert [run("ls", db, *bad).code for bad in (["--where", "user"], ["--where", "k:=[]"], ["--order", "x"])] == [
        2
    ] * 3


def test_ls_shows_previews_and_metadata_masked_and_harmless(run, db, repo):
    repo.update("notes", lambda session: session.metadata.update(folder="home", password="hunter2-hunter2"))
    repo.durable("notes").append([user(f"use {KEY} \x07now")])
    arguments = ["ls", db, "--metadata", "folder", "--metadata", "password"]
    table, as_json = run(*arguments).out, run(*arguments, "--json").out
    assert "Lisbon · Found" in table and "\x07" not in table
    for text in (table, as_json):
        assert "use [REDACTED]" in text and "home" in text and "hunter2" not in text


def test_usage_filters_by_prefix_and_time_and_totals_by_day(run, db, repo):
    ((day, total),) = repo.usage.totals(by="day").items()
    assert run("usage", db, "--by", "day", "--since", day, "--prefix", "tr", "--json").json == {day: total}
    assert run("usage", db, "--until", day, "--json").json == run("usage", db, "--prefix", "n", "--json").json == {}
    assert run("usage", db, "--since", "yesterday").code == 2


@pytest.mark.parametrize("command", ["show", "usage", "export", "ls --parent", "search flights --session"])
def test_a_command_that_only_reads_takes_a_unique_prefix_of_an_id(run, db, repo, command):
    name, *rest = command.split()
    whole = run(name, db, *rest, "trip")
    assert whole.code == 0 and whole.out and run(name, db, *rest, "tr") == whole
    repo.create("trip-2")
    assert run(name, db, *rest, "trip") == whole
    code, out, err = run(name, db, *rest, "tr")
    assert (code, out) == (2, "") and "'trip-2', 'trip'" in err
    assert [run(name, db, *rest, start).code for start in ("zz", "")] == [3, 2]


def test_rm_takes_no_prefix_of_an_id(run, db, repo):
    run("rm", db, "tr", "--yes")
    assert "trip" in ids(repo)


def test_ls_into_a_pipe_lists_every_session(run, repo, path):
    with repo.transaction():
        for number in range(620):
            repo.create(f"s{number}")
    assert len(run("ls", path).out.splitlines()) == 621


def test_show_pairs_calls_with_results_and_folds_long_output(run, db):
    out = run("show", db, "trip").out
    assert re.search(r"(?s)Lisbon.*user.*Find flights.*→ lookup #1.*← lookup #1.*row 7\n.*22 more lines.*Found", out)
    assert "row 29" not in out
    assert "row 29" in run("show", db, "trip", "--full").out
    assert [entry["content"] for entry in run("show", db, "trip", "--json", "-n", 1).json] == ["Found"]


def test_show_marks_archived_ranges(run, repo, db):
    repo.durable("trip").append([user("Later")])
    base = repo.load("trip")
    staged = base.copy()
    staged.archive(through=base.messages[3].id, summary="In short")
    repo.checkpoint_retrieval_window(base, staged)
    assert re.search(
        r"(?s)── archived.*Found.*end of 4 archived.*summary.*In short.*Later", run("show", db, "trip").out
    )


def test_reports_come_as_text_and_as_json(run, db):
    assert [hit["session_id"] for hit in run("search", db, "FLIGHTS", "find", "--json").json] == ["trip"]
    assert "Buy milk" in run("search", db, "milk").out
    assert run("search", db, "milk", "--session", "trip", "--json")[:2] == (0, "[]\n")
    assert run("usage", db, "--by", "model", "--json").json == {"m": {"tokens": 1200}}
    assert "1,200" in run("usage", db, "trip").out
    assert "1,200" in run("usage", db, "--by", "session").out
    assert run("stats", db, "--json").json["messages"] == 5
    assert re.search(r"sessions +3", run("stats", db).out)
    assert run("check", db) == (0, "No problems.\n", "")


def test_damage_fails_check_and_export(run, db):
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.execute("UPDATE messages SET body = '{' WHERE body LIKE '%milk%'")
    checked = run("check", db, "--json")
    assert (checked.code, checked.json[0]["session_id"]) == (1, "notes")
    assert run("export", db).code == 1
    assert run("show", db, "notes").code == 5


@pytest.mark.parametrize("command", [*READING, *DESTRUCTIVE, ["backup", "copy.db"]], ids=lambda command: command[0])
def test_no_command_but_import_creates_a_store(run, tmp_path, command):
    code, out, err = run(command[0], tmp_path / "missing.db", *command[1:])
    assert (code, out, err.count("\n")) == (3, "", 1)
    (tmp_path / "empty.db").touch()
    assert run(command[0], tmp_path / "empty.db", *command[1:]).code == 5
    assert [(file.name, file.stat().st_size) for file in tmp_path.iterdir()] == [("empty.db", 0)]


def test_reading_changes_no_session(run, repo, db):
    before = exported(repo)
    assert [run(name, db, *rest).code for name, *rest in READING] == [0] * len(READING)
    assert run("show", db, "missing").code == 3
    assert exported(repo) == before


def test_each_kind_of_failure_has_its_code_and_one_line(run, repo, db, tmp_path):
    (tmp_path / "text").write_text("not a database, though long enough to be looked at as one " * 9)
    with repo.acquire("notes", "run"):
        for code, arguments in [
            (2, ["nonsense"]),
            (2, ["show", db]),
            (2, ["show", db, ""]),
            (2, ["prune", db]),
            (2, ["prune", db, "--older-than", "30"]),
            (2, ["export", db, "-o", db]),
            (2, ["demo", db]),
            (3, ["show", db, "two\nlines"]),
            (3, ["export", db, "missing"]),
            (3, ["rm", db, "trip", "missing", "--yes"]),
            (3, ["import", tmp_path / "new.db", tmp_path / "missing"]),
            (4, ["rm", db, "notes", "--yes"]),
            (5, ["ls", tmp_path / "text"]),
            (5, ["export", db, "-o", tmp_path / "no" / "folder"]),
        ]:
            outcome = run(*arguments)
            assert (outcome.code, outcome.out) == (code, ""), arguments
            assert re.fullmatch(r"tlstore: .+\n", outcome.err), arguments
    assert len(ids(repo)) == 3
    assert not (tmp_path / "new.db").exists()


@pytest.mark.parametrize("command", DESTRUCTIVE, ids=lambda command: command[0])
def test_destructive_commands_say_what_goes_and_ask(run, repo, db, command):
    arguments, before = [command[0], db, *command[1:]], exported(repo)
    for answer in ("", "\n", "no\n"):
        refused = run(*arguments, input=answer)
        assert (refused.code, "  trip\n" in refused.err, "[y/N]" in refused.err) == (1, True, True)
    assert "  trip\n" in run(*arguments, "--dry-run").out
    assert "trip" in run(*arguments, "--dry-run", "--json").json["ids"]
    assert exported(repo) == before
    assert run(*arguments, input="y\n").code == 0
    assert b"flights" not in exported(repo)
    assert "notes" in ids(repo)


def test_rm_counts_a_named_descendant_once(run, repo, db):
    assert run("rm", db, "scout", "trip", "trip", "--yes", "--json").json["ids"] == ["trip", "scout"]
    assert ids(repo) == ["notes"]


def test_prune_deletes_only_what_it_named(run, repo, db, monkeypatch):
    assert run("prune", db, "--older-than", "1d").out == "Nothing to delete.\n"
    monkeypatch.setattr(maintain, "confirm", lambda question: bool(repo.create("newer")))
    assert run("prune", db, "--keep-last", 1).code == 4
    assert len(ids(repo)) == 4


@pytest.mark.parametrize("line", ["milk\n", "\ufeffmilk\r\n"], ids=["plain", "BOM and CRLF"])
def test_scrub_removes_credentials_or_text_from_standard_input(run, repo, db, line):
    repo.durable("notes").append([user(SECRET)])
    assert run("scrub", db, "--yes", "--json").json["ids"] == ["notes"]
    assert run("scrub", db, "--text", "-", "--yes", input=line).code == 0
    assert repo.durable("notes").read_messages() == [user("Buy [REDACTED]"), user("[REDACTED]")]


def test_backup_and_a_piped_export_give_the_same_store(run, repo, db, tmp_path):
    assert run("backup", db, tmp_path / "copy.db", "--json").json["bytes"] > 0
    assert run("import", tmp_path / "piped.db", "-", input=run("export", db).out).code == 0
    for name in ("copy.db", "piped.db"):
        with tlstore.open(tmp_path / name) as copy:
            assert portable(copy) == portable(repo)
    assert run("import", tmp_path / "piped.db", "-").code == 1


def test_import_reports_by_line_what_it_left_out(run, path, tmp_path):
    (tmp_path / "s.jsonl").write_bytes(jsonl(CLAUDE)[:-9])
    code, out, err = run("import", path, tmp_path / "s.jsonl")
    assert (code, out) == (1, "Imported 2 new sessions and 4 new messages; 1 problem.\n")
    assert "s.jsonl:7: torn" in err
    assert "queue-operation entry (line 2)" in err
    assert {item["line"] for item in run("import", path, tmp_path / "s.jsonl", "--json").json["left_out"]} == {1, 2, 7}
    assert run("import", path, "-", "--redact", input=jsonl([CHATS[1] | {"title": SECRET}]).decode()).code == 0
    assert SECRET not in run("export", path).out


def views(repo, text):
    """Commands that print a session with some text in each of its parts."""
    id = f"id {text}".replace("\ud800", "")
    repo.create(id, model=text)
    repo.durable(id).append([user(f"needle {text}"), call("c", text, json.dumps({text: text})), result("c", text)])
    repo.rename(id, text)
    repo.usage.append(id, {text: 1})
    simple = [["ls"], ["show", id], ["search", "needle"], ["usage", "--by", "model"], ["rm", id, "--dry-run"]]
    return [[name, repo.path, *rest] for name, *rest in [*simple, ["export", "--format", "markdown"]]]


def test_escapes_and_markup_are_shown_as_text(run, repo):
    for arguments in views(repo, HOSTILE):
        code, out, _ = run(*arguments)
        assert code == 0
        assert not re.search("[\x1b\x07\x9b\r\u202e]", out), arguments
        assert arguments[0] == "export" or "[bold]x[/nope] :smile: <b>y</b>" in out, arguments
    assert "\x1b" not in run("show", repo.path, "\x1b[2J").err


def in_terminal(*arguments):
    ours, theirs = os.openpty()
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": ""}
    with subprocess.Popen([*COMMAND, *map(str, arguments)], stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        output = b""
        with suppress(OSError):
            while chunk := os.read(ours, 65536):
                output += chunk
    os.close(ours)
    assert process.returncode == 0, output
    return output.decode()


@needs_terminal
def test_a_terminal_gets_colours_but_none_of_the_users_escapes(repo):
    for arguments in views(repo, HOSTILE)[:3]:
        out = in_terminal(*arguments)
        assert "\x1b[1m" in out
        assert not re.search("\x1b]|\x1b\\[2J|[\x07\x9b\u202e]", out)
        assert "[bold]x[/nope]" in out


@needs_terminal
def test_a_terminal_gets_a_progress_bar(path, tmp_path):
    (tmp_path / "chats.jsonl").write_bytes(jsonl(CHATS))
    assert re.search("Importing.*100%", in_terminal("import", path, tmp_path / "chats.jsonl"))


def test_credentials_are_masked_unless_revealed(run, repo):
    for arguments in views(repo, SECRET):
        assert SECRET[13:40] not in run(*arguments).out, arguments
    for options in ([], ["--json"]):
        assert SECRET in run("show", repo.path, f"id {SECRET}", "--reveal", *options).out.split("needle")[1]
    assert SECRET not in run("ls", repo.path, "--json").json[0]["title"]


@pytest.mark.parametrize("command", [["show", "long"], ["show", "long", "--json"], ["export"]], ids=" ".join)
def test_a_closed_pipe_ends_quietly(repo, path, command):
    repo.durable("long").append([user(f"{number} " + "x" * 500) for number in range(1000)])
    arguments = [*COMMAND, command[0], path, *command[1:]]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.mark.parametrize("ending", ["deleted", pytest.param("interrupted", marks=needs_signals)])
def test_follow_prints_changes_as_they_happen(repo, db, ending):
    arguments = [*COMMAND, "show", db, "notes", "--follow"]
    restore = None if WINDOWS else partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8", preexec_fn=restore
    ) as process:

        def wait_for(text):
            assert any(text in line for line in process.stdout)

        try:
            wait_for("Buy milk")
            [added] = repo.durable("notes").append([user("Second")]).entry_ids
            wait_for("Second")
            repo.rewind("notes", before=added)
            wait_for("rewound")
            repo.durable("notes").append([user("Third")])
            wait_for("Third")
            if ending == "deleted":
                repo.delete("notes")
            else:
                process.send_signal(signal.SIGINT)
            assert process.stdout.read() == ""
            assert (process.wait(), process.stderr.read().count("\n")) == ((3, 1) if ending == "deleted" else (130, 0))
        finally:
            process.kill()


def test_the_demo_passes_its_check_with_real_processes(run, path):
    code, out, _ = run("demo", path)
    assert (code, out.count("is killed"), len(set(re.findall(r"pid (\d+)", out)))) == (0, 2, 5)
    assert "seat 14A" in out
    assert run("ls", path, "--json").json[0]["message_count"] == 10


def test_the_demo_fails_if_a_message_is_lost(run, monkeypatch):
    monkeypatch.setattr(demo_cast, "THANKS", [*demo_cast.THANKS, user("Never stored")])
    code, out, _ = run("demo")
    assert (code, "FAILED no message was lost" in out) == (1, True)


def test_start_up_loads_only_what_it_needs():
    probe = (
        "import sys, tlstore; print({'click', 'rich'} & set(sys.modules));"
        "import tlstore.cli; print({'rich', 'tlstore.transfer', 'asyncio'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", probe], text=True).split() == ["set()", "set()"]


@pytest.mark.parametrize("name", cli.commands.commands)
def test_every_command_and_option_is_documented(name):
    page = (Path(__file__).parents[2] / "docs" / "cli.md").read_text(encoding="utf-8")
    row = re.search(rf"(?m)^\| `tlstore {name}\b.*", page)
    assert row is not None
    options = [max(option.opts, key=len) for option in cli.commands.commands[name].params]
    assert [option for option in options if option.startswith("--") and option not in row[0]] == []


def test_listing_the_children_of_an_unknown_session_is_an_error(run, db):
    assert run("ls", db, "--parent", "nope") == (3, "", "tlstore: there is no session 'nope'\n")


def test_a_long_id_keeps_the_columns_aligned_in_a_terminal(run, repo, db, monkeypatch):
    repo.create("x" * 70)
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr(os, "get_terminal_size", lambda *_: os.terminal_size((80, 24)))
    heading, id, *rows = run("ls", db).out.splitlines()
    assert id == "x" * 70
    assert {re.search(r"\d{4}-", row).start() for row in rows} == {heading.index("UPDATED")}


def test_bookkeeping_entries_in_a_row_share_one_heading(run, repo, db):
    repo.durable("log").append([{"type": "queue-operation"}, {"type": "progress"}])
    assert run("show", db, "log").out.endswith("  [queue-operation]\n  [progress]\n")
