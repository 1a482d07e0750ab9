"""`tlstore ui`."""

import errno
import threading

import click

from tlstore.cli.terminal import Exit, database, open_store, warn


@click.command()
@database
@click.option("--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="[default: any free one]")
@click.option("--no-open", is_flag=True, help="Only print the address.")
def ui(db: str, port: int, no_open: bool) -> int:
    """Look at a store in the browser, without changing it."""
    import socket
    import webbrowser

    try:
        from tlstore.ui.server import Viewer
    except ModuleNotFoundError as error:
        warn(f'the viewer needs {error.name}, from the ui extra: run `pip install ".[ui]"` in a clone of tlstore')
        return Exit.USAGE
    with open_store(db) as repo:
        try:
            listener = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            why = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be used ({error.strerror})"
            warn(f"port {port} {why}; pass another with --port, or leave that out to get a free one")
            return Exit.BUSY
        with listener:
            viewer = Viewer(repo, listener)
            print(viewer.url, flush=True)
            warn("the viewer is running; Ctrl-C stops it")
            if not no_open:
                # Some browsers do not return until they are closed.
                threading.Thread(target=webbrowser.open, args=[viewer.url], daemon=True).start()
            viewer.serve_forever()
    return Exit.OK
