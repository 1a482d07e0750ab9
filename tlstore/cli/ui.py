"""`tlstore ui`."""

import errno
import threading
from contextlib import ExitStack
from pathlib import Path

import click

from tlstore.cli.terminal import Exit, database, open_store, warn


@click.command()
@database
@click.option("--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="[default: any free one]")
@click.option("--no-open", is_flag=True, help="Only print the address.")
def ui(db: str, port: int, no_open: bool) -> int:
    """Look at a store in the browser, without changing it."""
    import socket

    try:
        from tlstore.ui.server import Viewer
    except ModuleNotFoundError as error:
        warn(f'the viewer needs {error.name}, from the ui extra: run `pip install "tlstore[ui]"`')
        return Exit.USAGE
    with open_store(db) as repo:
        try:
            listener = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            why = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be used ({error.strerror})"
            warn(f"port {port} {why}; pass another with --port, or leave that out to get a free one")
            return Exit.BUSY
        with listener, ExitStack() as until_exit:
            viewer = Viewer(repo, listener)
            print(viewer.url, flush=True)
            warn("the viewer is running at this address; Ctrl-C stops it")
            if not no_open:
                try:
                    _open_browser(viewer.url, until_exit)
                except OSError as error:
                    warn(f"cannot open a browser ({error}); paste the address into one")
            viewer.serve_forever()
    return Exit.OK


def _open_browser(url: str, until_exit: ExitStack) -> None:
    """Any user can read a browser's command line, so it gets the name of a private page that leads to the address."""
    import tempfile
    import webbrowser

    folder = until_exit.enter_context(tempfile.TemporaryDirectory(prefix="tlstore-", ignore_cleanup_errors=True))
    page = Path(folder, "open.html")
    page.write_text(
        f'<!doctype html><meta http-equiv="refresh" content="0; url={url}"><a href="{url}">Open tlstore</a>',
        encoding="utf-8",
    )
    # Some browsers do not return until they are closed.
    threading.Thread(target=webbrowser.open, args=[page.as_uri()], daemon=True).start()
