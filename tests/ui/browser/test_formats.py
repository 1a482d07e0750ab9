"""Every screen, on a session of each dialect and each adapter."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

import tlstore
from tests.maintenance import every_format
from tests.ui import serving

DIALECTS = [name for name, _ in every_format.histories()]


@pytest.fixture(scope="module")
def viewed(tmp_path_factory):
    path = tmp_path_factory.mktemp("formats") / "store.db"
    with ThreadPoolExecutor() as pool:  # Playwright has this thread's event loop.
        pool.submit(asyncio.run, every_format.fill(path)).result()
    with tlstore.open(path) as repo, serving.in_process(path) as (url, _):
        yield repo, url


@pytest.mark.parametrize("name", DIALECTS)
def test_a_dialects_call_is_folded_with_its_result(page, viewed, name):
    page.goto(viewed[1])
    page.locator(".row", has=page.get_by_text(name, exact=True)).click()
    call = page.locator(".call")
    expect(call.locator("summary")).to_have_text("weathercity: Oslo")
    expect(call.get_by_text("Bob the human")).to_be_hidden()
    call.locator("summary").click()
    expect(call.get_by_text("Bob the human")).to_be_visible()
    expect(page.locator(".message").last).to_contain_text('Bob the human said "hi"')
    expect(page.locator(".user .attachments")).to_be_visible()


def test_every_adapters_session_is_listed_shown_and_found(page, viewed):
    repo, url = viewed
    sessions = [one for one in repo.list() if one.id not in DIALECTS and one.id != "rich"]  # that graph has no messages
    assert len(sessions) >= 8
    for session in sessions:
        page.goto(f"{url}?{urlencode({'prefix': session.id})}")
        page.locator(f"#session-{session.uuid} > .row").click()
        expect(page.locator(".user", has_text='Bob the human said "hi"').first).to_be_visible()
        calls = [call.name for entry in repo.durable(session.id).transcript() for call in entry.tool_calls]
        expect(page.locator(".call summary b")).to_have_text(calls)
        page.get_by_label("Search this session").fill("bob hum")
        page.keyboard.press("Enter")
        page.locator(".row").first.click()
        expect(page.locator(".hit").first).to_contain_text("Bob the human")


def test_every_session_shows_in_the_queue_and_in_usage(page, viewed):
    repo, url = viewed
    for session in (sessions := repo.list()):
        repo.queue.wake(session.id)
        repo.usage.append(session.id, {"model": "any", "requests": 1})
    page.goto(f"{url}queue?state=ready")
    expect(page.locator("#ready .row")).to_have_count(len(sessions))
    page.goto(f"{url}usage?field=requests")
    expect(page.locator("rect title").last).to_contain_text(f": {len(sessions)}")
