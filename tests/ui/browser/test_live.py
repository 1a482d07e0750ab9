"""Another process writes while a page is open."""

import pytest
from playwright.sync_api import expect

from tests.messages import assistant, call, result, user
from tests.ui import serving

WRITER = """
import sys, tlstore
repo = tlstore.open(sys.argv[1])
chat = repo.durable("s")
for line in sys.stdin:
    exec(line)
    print("done")
"""


@pytest.fixture
def write(spawn, path, chat):
    """Runs a statement in one other process, which lives as long as the test."""
    writer = spawn(WRITER, path)

    def run(statement):
        print(statement, file=writer.stdin, flush=True)
        assert writer.stdout.readline() == "done\n"

    return run


def test_a_draft_grows_and_becomes_a_message(page, url, chat, write):
    chat.append([call("c"), result("c", "found")])
    page.goto(f"{url}session?id=s")
    page.locator(".call summary").click()
    write("stream = chat.stream('t').__enter__(); stream.write('It is **ra')")
    expect(page.locator(".draft")).to_contain_text("It is **ra")
    write("stream.write('iny** today.')")
    expect(page.locator(".draft strong")).to_have_text("rainy")
    write(f"stream.__exit__(None, None, None); chat.commit_turn('t', [{assistant('It is rainy.')}])")
    expect(page.locator(".draft")).to_have_count(0)
    expect(page.locator(".message").last).to_have_text("It is rainy.")
    expect(page.get_by_text("found")).to_be_visible()
    expect(page.locator(".call summary")).to_be_focused()


def test_the_page_follows_the_end_unless_the_reader_has_left_it(page, url, chat, write):
    chat.append([user(f"old {n}.") for n in range(100)])
    page.goto(f"{url}session?id=s")
    expect(page.get_by_text("old 99.")).to_be_in_viewport()
    write(f"chat.append([{user('filler')}] * 20 + [{user('newer')}])")
    expect(page.get_by_text("newer")).to_be_in_viewport()
    page.get_by_text("old 40.").scroll_into_view_if_needed()
    write(f"chat.append([{user('filler')}] * 20 + [{user('newest')}])")
    expect(page.get_by_text("newest")).to_be_attached()
    expect(page.get_by_text("old 40.")).to_be_in_viewport()


def test_a_rename_a_branch_and_a_deletion_show(page, url, chat, write):
    _, reply = chat.append([user("Capital?"), assistant("Oslo")]).entry_ids
    page.goto(f"{url}session?id=s")
    write("repo.rename('s', 'Capitals')")
    expect(page).to_have_title("Capitals · tlstore")
    expect(page.locator("h1")).to_have_text("Capitals")
    write(f"repo.branch('s', before={reply!r}); chat.append([{assistant('Lima')}])")
    expect(page.locator(".switcher")).to_contain_text("2 / 2")
    expect(page.locator(".prose")).to_have_text(["Capital?", "Lima"])
    page.get_by_label("Previous alternative").click()
    expect(page.locator(".prose")).to_have_text(["Capital?", "Oslo"])
    page.reload()
    expect(page.locator(".notice")).to_contain_text("set aside")
    assert chat.read_messages()[-1] == assistant("Lima")
    write(f"repo.switch('s', to={reply!r})")
    expect(page.locator(".notice")).to_have_count(0)
    write("repo.delete('s')")
    expect(page.locator("main")).to_contain_text("There is no session 's'")
    expect(page.get_by_text("Oslo")).to_have_count(0)


def test_approvals_and_input_come_and_go(page, url, chat, write):
    chat.append([call("c")])
    page.goto(f"{url}session?id=s")
    write(f"repo.questions.ask('s', 'q', 'May I?', call_id='c'); sent = repo.inbox.deliver('s', {user('Hurry')})")
    expect(page.locator(".pending")).to_contain_text("May I?")
    expect(page.locator(".call")).to_contain_text("needs an answer")
    expect(page.locator(".unread")).to_contain_text("Hurry")
    write("repo.questions.answer('s', 'q', True); repo.inbox.cancel('s', sent)")
    expect(page.locator(".pending, .unread")).to_have_count(0)


def test_the_list_follows_the_store_and_keeps_what_is_typed(page, url, write):
    page.goto(url)
    page.get_by_label("Metadata").fill("half")
    write("repo.create('child', parent_id='s'); repo.create('new'); repo.rename('s', 'Renamed')")
    expect(page.locator(".name")).to_have_text(["new", "Renamed", "child"])
    expect(page.locator(".rows .rows .name")).to_have_text("child")
    write("repo.delete('s')")
    expect(page.locator(".name")).to_have_text(["new"])
    expect(page.get_by_label("Metadata")).to_have_value("half")
    expect(page.get_by_label("Metadata")).to_be_focused()


def test_the_queue_follows_writes_and_the_clock(page, url, write):
    page.goto(f"{url}queue")
    write("repo.queue.park('s', 'Out of credit')")
    expect(page.locator("#parked")).to_contain_text("Out of credit")
    write("repo.create('timed'); import time; repo.queue.wake('timed', at=time.time() + 2)")
    expect(page.locator("#ready")).to_contain_text("timed")


def test_usage_follows_the_store(page, url, write):
    page.goto(f"{url}usage")
    write("repo.usage.append('s', {'model': 'm', 'input_tokens': 1200, 'cost': 0.25})")
    expect(page.locator("tbody tr > *")).to_have_text(["m", "1,200", "0.25"])
    page.get_by_label("Field").select_option("cost")
    expect(page.locator("rect title")).to_contain_text(": 0.25")


def test_the_page_says_when_the_viewer_has_stopped(page, repo, path):
    with serving.in_process(path) as (url, _):
        page.goto(url)
        expect(page.locator("#offline")).to_be_hidden()
    expect(page.locator("#offline")).to_be_visible()
