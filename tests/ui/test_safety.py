"""Who is answered, and what leaves the store. `browser/test_stored_markup.py` has what a browser makes of it."""

import re

import pytest

from tests.messages import assistant, call, result, user
from tests.ui.samples import KEY, PNG, everywhere, media

SCREENS = ["", "session?id=s", "queue", "usage", "changes?after=0", "static/viewer.js"]


def test_a_request_without_the_token_is_refused(client, url, chat):
    origin, token, _ = url.rsplit("/", 2)
    for screen in SCREENS:
        assert client.get(screen).status_code == 200
        for wrong in ("", f"{token[:-1]}/", f"{token}0/", "é/", f"x/{token}/"):
            response = client.get(f"{origin}/{wrong}{screen}")
            assert (response.status_code, token in response.text) == (403, False)


def test_a_foreign_host_is_refused(client, chat):
    port = client.base_url.port
    for screen in SCREENS:
        assert client.get(screen, headers={"Host": f"localhost:{port}"}).status_code == 200
        for host in ("other.invalid", f"other.invalid:{port}", "127.0.0.1.invalid", "localhost:1@other.invalid", ""):
            assert client.get(screen, headers={"Host": host}).status_code == 403


def test_every_answer_forbids_other_sources_and_referrers(client, chat):
    for screen in [*SCREENS, "session?id=missing", "missing"]:
        headers = client.get(screen).headers
        assert headers["Content-Security-Policy"].startswith("default-src 'none'; script-src 'self';")
        assert (headers["Referrer-Policy"], headers["Cache-Control"]) == ("no-referrer", "no-store")


def test_credentials_are_masked_on_every_screen(client, repo):
    for screen in everywhere(repo, f"key {KEY} here", "s"):
        assert KEY[4:12] not in client.get(screen).text
    assert client.get("session?id=s").text.count("[REDACTED]") > 15


def test_a_credential_in_a_name_is_not_shown(client, repo):
    for screen in everywhere(repo, "text", KEY):
        assert KEY[4:12] not in re.sub("<[^>]*>", "", client.get(screen).text)


def test_a_credential_that_is_cut_escaped_or_half_written_is_masked(client, repo, chat):
    repo.rename("s", "x" * 140 + f" {KEY}")
    arguments = '{"password": "x9!kQ2vL"}'
    chat.append(
        [call("c", arguments=arguments), result("c", "x" * 3980 + f" {KEY}"), assistant(KEY.replace("_", r"\_"))]
    )
    chat.append_draft("t", f"Use {KEY[:-1]}")
    page = client.get("session?id=s").text
    assert (KEY[4:12] in page, "x9!kQ2vL" in page) == (False, False)


@pytest.mark.parametrize("media_type", ["image/svg+xml", "text/html", "application/pdf", "image/png\r\nX: y"])
def test_an_attachment_that_could_run_is_only_a_download(client, chat, media_type):
    (id,) = chat.append([user([media(media_type, f"<svg>{KEY}</svg>".encode()), media("image/png", PNG)])]).entry_ids
    active, image = (client.get("attachment", params={"id": "s", "entry": id, "index": n}) for n in (0, 1))
    assert (active.headers["Content-Type"], active.content) == ("application/octet-stream", b"<svg>[REDACTED]</svg>")
    assert active.headers["Content-Disposition"].startswith("attachment;")
    assert (image.headers["Content-Type"], image.content) == ("image/png", PNG)
