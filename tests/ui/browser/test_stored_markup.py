"""Stored text neither runs nor loads anything. Its addresses lead to a loopback server that the test starts."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from tests.messages import user
from tests.ui.samples import everywhere, media

RUN = "window.ran=1"
NAME = f"\"'></title><img src=x onerror={RUN}>"
# What the templates never make inside `main`.
ACTIVE = (
    "main :is(script, iframe, style, link, object, img, [onerror], [onmouseover], [href^='javascript' i], [href^=data])"
)


@pytest.fixture
def remote():
    """Another origin's address, and the paths that it has been asked for with their referrers."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.path, self.headers["Referer"]))
            self.send_error(404)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_markup_stays_text_on_every_screen(page, url, repo, remote):
    origin, asked = remote
    text = f"""{NAME}</pre></textarea><script>{RUN}</script><iframe src="{origin}/frame"></iframe>

<link rel=stylesheet href="{origin}/style"> ![picture]({origin}/image) [a](javascript:{RUN}) [b](JaVa&#83;cript:{RUN})
<javascript:{RUN}> [c](data:text/html,x) ![d](data:image/png;base64,AAAA) [e]({origin}/"onmouseover="{RUN})

```"><script>{RUN}</script>
```"""
    for screen in everywhere(repo, text, NAME):
        page.goto(url + screen)
        page.locator("details").evaluate_all("folds => folds.forEach(fold => fold.open = true)")
        expect(page.locator("main")).to_contain_text("<img src=x")
        assert (page.locator(ACTIVE).count(), page.evaluate("window.ran")) == (0, None), screen
    page.goto(url)
    page.get_by_label("Search messages").fill("<script>")
    expect(page.locator("mark").first).to_have_text("<script>")
    assert (page.locator(ACTIVE).count(), page.evaluate("window.ran"), asked) == (0, None, [])


def test_svg_and_remote_attachments_are_not_loaded(page, url, chat, remote):
    origin, asked = remote
    svg = f'<svg xmlns="http://www.w3.org/2000/svg"><script>{RUN}</script><image href="{origin}/svg"/></svg>'.encode()
    links = [{"type": "image", "source": {"type": "url", "url": to}} for to in (f"{origin}/image", f"javascript:{RUN}")]
    chat.append([user([media("image/svg+xml", svg), *links])])
    page.goto(f"{url}session?id=s")
    expect(page.locator(".file")).to_have_count(3)
    with page.expect_download() as download:
        page.get_by_text("image/svg+xml").click()
    assert (download.value.suggested_filename, page.locator(ACTIVE).count()) == ("image.svg", 0)

    chat.append([user([media("image/png", svg)])])
    page.goto(f"{url}session?id=s")
    expect(page.locator("main img")).to_have_js_property("complete", True)
    assert (page.evaluate("window.ran"), asked) == (None, [])

    with page.context.expect_page() as opened:
        page.get_by_text("remote image").click()
    opened.value.wait_for_load_state()
    assert asked[0] == ("/image", None)
