"""The web application: who may ask, its routes, and how a page learns of changes."""

import asyncio
import mimetypes
import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import tlstore
from tlstore import aio
from tlstore.ui import content, conversation, queue, sessions, usage
from tlstore.ui.pages import Query, render

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "media-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
}
_SCREENS = {
    "/": sessions.screen,
    "/session": conversation.screen,
    "/text": content.text,
    "/attachment": content.attachment,
    "/queue": queue.screen,
    "/usage": usage.screen,
}
_ERRORS = (
    (tlstore.NotFound | tlstore.SessionDeleted, 404, "Not in this store"),
    (tlstore.InvalidInput, 400, "That cannot be looked up"),
    (tlstore.Error, 500, "The store could not be read"),
)
# Leases expire and timers fire with no write, so a page that waits is answered this often anyway.
_WAIT_SECONDS = 3.0


class _Guard:
    """Refuses a request without the token or for another host name, as one from a rebound domain is.

    The token is the first segment of the path. A cookie would be sent to every other port of this host too.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        app = self._app
        # Any port will do, since a tunnel may have another.
        name, _, port = Headers(scope=scope).get("host", "").partition(":")
        if name not in ("127.0.0.1", "localhost") or (port and not port.isdigit()):
            app = PlainTextResponse("This viewer answers only as 127.0.0.1 or localhost.", 403)
        elif not secrets.compare_digest(scope["raw_path"][1:].partition(b"/")[0], self._token):
            app = PlainTextResponse("Open the whole address that `tlstore ui` printed. It changes at each start.", 403)
        await app(scope, receive, send_with_headers)


class Viewer(uvicorn.Server):
    """Serves one repository on a loopback socket, at `url`, until interrupted or `should_exit` is set."""

    def __init__(self, repo: tlstore.SessionRepository, listener: socket.socket) -> None:
        self._repo, self._awaited, self._listener = repo, aio.SessionRepository(repo), listener
        # asyncio does not set this on a socket of protocol 0, and a body would wait 40 ms behind its headers.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._closing = asyncio.Event()
        token = secrets.token_hex(16)
        self._root = f"/{token}/"
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}{self._root}"
        # Windows' registry may call these plain text, which a browser would refuse to use.
        mimetypes.add_type("text/javascript", ".js")
        mimetypes.add_type("text/css", ".css")
        routes = [
            *(Route(path, self._endpoint(screen)) for path, screen in _SCREENS.items()),
            Route("/changes", self._changes),
            Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
        ]
        app = Starlette(
            routes=[Mount(f"/{token}", routes=routes)],
            middleware=[Middleware(_Guard, token)],
            exception_handlers={tlstore.Error: self._error_page, 404: self._error_page},
        )
        super().__init__(uvicorn.Config(app, lifespan="off", ws="none", proxy_headers=False, log_level="warning"))

    def serve_forever(self) -> None:
        threading.Thread(target=self._prepare_search, daemon=True).start()
        self.run([self._listener])

    def _prepare_search(self) -> None:
        with suppress(tlstore.Error):  # Closing the repository ends it, and a search reports any other cause.
            self._repo.update_search_index()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._closing.set()
        await super().shutdown(sockets)

    def _query(self, request: Request) -> Query:
        return Query(self._repo, self._root, dict(request.query_params))

    def _endpoint(self, screen: Callable[[Query], Response]) -> Callable[[Request], Response]:
        return lambda request: screen(self._query(request))

    def _error_page(self, request: Request, error: Exception) -> Response:
        query = self._query(request)
        if isinstance(error, HTTPException):
            return render(query, "error", 404, title="No such page", detail="Check the address")
        status, title = next((status, title) for kind, status, title in _ERRORS if isinstance(error, kind))
        return render(query, "error", status, title=title, detail=str(error))

    async def _changes(self, request: Request) -> Response:
        """Wait for a change after a revision, and answer with the revision to wait after next."""
        query = self._query(request)
        after = query.number("after")
        changes = self._awaited.watch(after, id=query.get("id"), timeout=_WAIT_SECONDS)

        async def latest() -> int:
            if (first := await anext(changes, None)) is None:
                return after
            # If a session has changed since, the page that is fetched next will have that too.
            return max([first.revision, *(one.revision for one in await self._awaited.list(limit=1))])

        waiting, closing = asyncio.create_task(latest()), asyncio.create_task(self._closing.wait())
        try:
            await asyncio.wait([waiting, closing], return_when=asyncio.FIRST_COMPLETED)
            return JSONResponse(waiting.result() if waiting.done() else after)
        finally:
            waiting.cancel()
            closing.cancel()
