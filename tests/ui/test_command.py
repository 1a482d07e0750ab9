"""`tlstore ui` itself."""

import queue
import signal
import socket
import sys
import threading
import webbrowser
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import tlstore
from tests.messages import user
from tests.systems import WINDOWS, needs_signals
from tests.ui import serving
from tests.ui.conftest import connect
from tlstore import cli
from tlstore.ui.server import Viewer


def test_without_the_extra_it_says_what_to_install(repo, path, monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "tlstore.ui.server")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert cli.run(["ui", str(path)]) == 2
    assert 'pip install "tlstore[ui]"' in capsys.readouterr().err


def test_with_the_port_taken_it_says_what_to_do(repo, path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert cli.run(["ui", str(path), "--port", str(port)]) == 4
    assert f"port {port} is in use; pass another with --port" in capsys.readouterr().err


def test_a_missing_store_is_not_created(path):
    assert (cli.run(["ui", str(path)]), path.exists()) == (3, False)


def test_it_listens_on_loopback_with_a_new_token_each_time(repo, path, monkeypatch, capsys):
    opened, bound = [], []
    monkeypatch.setattr(webbrowser, "open", opened.append)
    monkeypatch.setattr(Viewer, "run", lambda _, sockets: bound.extend(one.getsockname()[0] for one in sockets))
    assert [cli.run(["ui", str(path), "--no-open"]) for _ in range(2)] == [0, 0]
    first, second = capsys.readouterr().out.split()
    assert (opened, bound) == ([], ["127.0.0.1"] * 2)
    assert first.split("/")[3] != second.split("/")[3]


def test_the_browser_is_given_a_private_file_and_not_the_token(repo, path, monkeypatch, capsys):
    opened, seen = queue.Queue(), []

    def look(viewer, _):
        address = opened.get(timeout=30)
        seen.append(file := Path(url2pathname(urlsplit(address).path)))
        assert viewer.url.split("/")[3] not in address
        assert viewer.url in file.read_text(encoding="utf-8")
        assert WINDOWS or not file.parent.stat().st_mode & 0o077

    monkeypatch.setattr(webbrowser, "open", opened.put)
    monkeypatch.setattr(Viewer, "run", look)
    assert (cli.run(["ui", str(path)]), seen[0].parent.exists()) == (0, False)


def test_it_indexes_for_itself_at_the_start(repo, chat, path, monkeypatch):
    chat.append([user("a zeppelin")])
    scans = []
    monkeypatch.setattr("tlstore.search.scan.Best.add", scans.append)
    updated, update = threading.Event(), tlstore.SessionRepository.update_search_index
    monkeypatch.setattr(tlstore.SessionRepository, "update_search_index", lambda repo: (update(repo), updated.set()))
    with serving.in_thread(path) as url, connect(url) as client:
        assert updated.wait(30)
        assert ("<mark>zep</mark>" in client.get("?q=zep").text, scans) == (True, [])
    assert not repo.stats().search_indexed


@needs_signals
def test_ctrl_c_stops_it_quietly_while_a_page_waits(repo, path, capfd):
    with serving.in_process(path) as (url, process), ThreadPoolExecutor() as pool, connect(url) as client:
        client.get("")
        waiting = pool.submit(client.get, "changes?after=7")
        wait([waiting], timeout=0.5)
        process.send_signal(signal.SIGINT)
        assert (waiting.result().json(), process.wait(30)) == (7, 130)
    assert "Traceback" not in capfd.readouterr().err


def test_no_screen_changes_a_file_of_the_demos_store(path, tmp_path):
    assert cli.run(["demo", str(path)]) == 0
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with serving.in_thread(path) as url, connect(url) as client:
        for screen, expected in {
            "": "Find other callers",
            "?q=midnig": "<mark>midnig</mark>ht",
            "session?id=sales": '<img src="attachment',
            "queue": "refused our credentials",
            "usage": "small-model",
        }.items():
            assert expected in client.get(screen).text
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
