"""`tlstore ui` itself."""

import queue
import signal
import socket
import sys
import webbrowser
from concurrent.futures import ThreadPoolExecutor, wait

from tests.systems import needs_signals
from tests.ui import serving
from tests.ui.conftest import connect
from tlstore import cli
from tlstore.ui.server import Viewer


def test_without_the_extra_it_says_what_to_install(repo, path, monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "tlstore.ui.server")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert cli.run(["ui", str(path)]) == 2
    assert 'pip install ".[ui]"' in capsys.readouterr().err


def test_with_the_port_taken_it_says_what_to_do(repo, path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert cli.run(["ui", str(path), "--port", str(port)]) == 4
    assert f"port {port} is in use; pass another with --port" in capsys.readouterr().err


def test_a_missing_store_is_not_created(path):
    assert (cli.run(["ui", str(path)]), path.exists()) == (3, False)


def test_it_listens_on_loopback_and_opens_what_it_prints(repo, path, monkeypatch, capsys):
    opened, bound = queue.Queue(), []
    monkeypatch.setattr(webbrowser, "open", opened.put)
    monkeypatch.setattr(Viewer, "run", lambda _, sockets: bound.extend(one.getsockname()[0] for one in sockets))
    assert [cli.run(["ui", str(path), *options]) for options in (["--no-open"], [])] == [0, 0]
    first, second = capsys.readouterr().out.split()
    assert (opened.get(timeout=30), opened.empty(), bound) == (second, True, ["127.0.0.1"] * 2)
    assert first.split("/")[3] != second.split("/")[3]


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
