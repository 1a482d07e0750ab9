"""Running the viewer. As a script, this checks that an installed tlstore serves each screen of a demo's store."""

import contextlib
import socket
import subprocess
import sys
import threading
import urllib.request

import tlstore
from tlstore.ui.server import Viewer

COMMAND = [sys.executable, "-m", "tlstore", "ui"]


@contextlib.contextmanager
def in_thread(path):
    """The address of a viewer in this process."""
    with tlstore.open(path, readonly=True) as repo, socket.create_server(("127.0.0.1", 0)) as listener:
        viewer = Viewer(repo, listener)
        thread = threading.Thread(target=viewer.serve_forever)
        thread.start()
        try:
            yield viewer.url
        finally:
            viewer.should_exit = True
            thread.join()


@contextlib.contextmanager
def in_process(path):
    """The address that `tlstore ui` prints, and its process."""
    with subprocess.Popen([*COMMAND, str(path), "--no-open"], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip(), process
        finally:
            process.kill()


if __name__ == "__main__":
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with in_process(sys.argv[1]) as (url, _):
        for screen in ("", "session?id=sales", "queue", "usage", "static/style.css", "static/viewer.js"):
            assert opener.open(url + screen).read(), screen
