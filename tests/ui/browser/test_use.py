"""Searching, keys, widths, themes and sizes."""

import queue
import webbrowser
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.messages import assistant, call, result, user
from tests.ui.samples import PNG, everywhere, media
from tlstore.cli import demo_samples
from tlstore.cli.ui import _open_browser


def test_the_file_that_the_browser_is_given_leads_to_the_viewer(page, url, monkeypatch):
    monkeypatch.setattr(webbrowser, "open", (opened := queue.Queue()).put)
    with ExitStack() as until_exit:
        _open_browser(url, until_exit)
        page.goto(opened.get(timeout=30))
        expect(page.get_by_label("Search messages")).to_be_visible()
    assert page.url == url


def test_a_search_as_you_type_jumps_to_the_hit(page, url, repo, chat):
    filler = [user(f"filler {n}") for n in range(100)]
    chat.append([*filler, call("c"), result("c", "a zeppelin overhead"), *filler])
    repo.durable("other").append([user("a zebra")])
    page.goto(url)
    page.keyboard.press("/")
    page.keyboard.type("ze")
    expect(page.locator(".snippet")).to_have_count(2)
    page.keyboard.type("pp")
    expect(page.locator(".snippet mark")).to_have_text(["zepp"])
    page.reload()
    expect(page.get_by_label("Search messages")).to_have_value("zepp")
    page.get_by_label("Search messages").press("Enter")
    expect(page.locator(".row")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_text("a zeppelin overhead")).to_be_in_viewport()
    page.get_by_label("Search this session").fill("a ze")
    page.keyboard.press("Enter")
    expect(page.locator(".snippet")).to_have_text(["a zeppelin overhead"])


def test_the_keys_reach_every_screen(page, url, repo, chat):
    chat.append([user("First"), *[user("filler")] * 70, call("c"), result("c", "Inside")])
    repo.create("newer")
    page.goto(url)
    page.keyboard.press("?")
    expect(page.locator("#keys")).to_be_visible()
    page.keyboard.press("Escape")
    page.keyboard.type("jjkj")
    expect(page.locator(".row").last).to_be_focused()
    for key, title in (("Enter", "s"), ("2", "Queue"), ("3", "Usage"), ("/", "Sessions")):
        with page.expect_navigation():
            page.keyboard.press(key)
        expect(page).to_have_title(f"{title} · tlstore")
    expect(page.get_by_label("Search messages")).to_be_focused()
    page.goto(f"{url}session?id=s")
    page.keyboard.type("j" * 12 + "\n")
    expect(page.get_by_text("Inside")).to_be_visible()
    page.keyboard.press("[")
    expect(page.get_by_text("First", exact=True)).to_be_visible()


def test_markdown_images_and_archives_are_drawn(page, url, repo):
    demo_samples.add_to(repo)
    repo.durable("sales").append([user([media("image/png", PNG)])])
    page.goto(f"{url}session?id=checkout")
    expect(page.locator(".prose pre code")).to_contain_text("order.created_at")
    expect(page.get_by_role("cell", name="187")).to_have_css("text-align", "right")
    page.goto(f"{url}session?id=sales")
    expect(page.locator(".archived .message")).to_have_count(2)
    expect(page.locator(".summary")).to_contain_text("The orders are in")
    for image, width in zip(page.locator(".attachments img").all(), (292, 1), strict=True):
        expect(image).to_have_js_property("naturalWidth", width)


def test_pasted_text_keeps_its_lines_and_indents(page, url, chat):
    chat.append([user(text := "if ready:\n    go()\n        on")])
    page.goto(f"{url}session?id=s")
    assert page.locator(".prose p").inner_text() == text


@pytest.mark.parametrize(("width", "scheme"), [(360, "dark"), (1280, "light")])
def test_no_screen_is_wider_than_the_window(page, url, repo, width, scheme):
    page.set_viewport_size({"width": width, "height": 700})
    page.emulate_media(color_scheme=scheme)
    for screen in everywhere(repo, f"{'W' * 500}\n```\n{'W' * 500}\n```\n{'|a' * 50}\n{'|-' * 50}", "W" * 200):
        page.goto(url + screen)
        page.locator("details").evaluate_all("folds => folds.forEach(fold => fold.open = true)")
        assert page.evaluate("document.scrollingElement.scrollWidth") <= width, screen
    expect(page.locator("body")).to_have_css("color", "rgb(228, 230, 234)" if scheme == "dark" else "rgb(29, 32, 37)")


def test_a_20_mb_result_puts_little_in_the_page(page, url, chat):
    chat.append([call("c"), result("c", "a line of the log\n" * 1_120_000 + "the end"), assistant("Done")])
    page.goto(f"{url}session?id=s")
    page.locator(".call summary").click()
    assert len(page.content()) < 20_000
    page.get_by_text("Show all 20,160,007 characters").click()
    page.get_by_role("link", name="End", exact=True).click()
    expect(page.locator("pre")).to_contain_text("the end")
    assert len(page.content()) < 120_000
