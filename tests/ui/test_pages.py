"""What the server puts on each screen."""

import html
import re
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tlstore
from tests.messages import assistant, call, result, user
from tests.model.histories import odd_bodies, real_histories


def link(page, label):
    found = re.search(rf'href="([^"]*)"[^>]*>{label}', page)
    return found and html.unescape(found[1])


def pages(client, screen, label):
    while screen:
        yield (page := client.get(screen).raise_for_status().text)
        screen = link(page, label)


def names(page):
    return re.findall(r'<span class="name"><b>(.*?)</b>', page)


def test_paging_reaches_each_session_hit_and_queue_entry_once(client, repo):
    with repo.transaction():
        for number in range(130):
            repo.durable(f"s{number}").append([user("needle")])
            repo.queue.wake(f"s{number}")
    for screen, label in (("./", "Next page"), ("?q=needl", "Next page"), ("queue", "More that")):
        found = list(pages(client, screen, label))
        assert len(found) > 1
        assert sorted(name for page in found for name in names(page)) == sorted(f"s{n}" for n in range(130))


def test_a_link_to_a_page_outlives_the_session_before_it(client, repo):
    for number in range(51):
        repo.create(f"s{number:02}")
    second = link(client.get("").text, "Next page")
    repo.delete("s01")
    assert names(client.get(second).text) == ["s00"]


def test_filters_find_children_too(client, store):
    store.update("a", lambda session: session.metadata.update(user=7, team="x"))
    store.update("b", lambda session: setattr(session, "pinned", True))
    store.rename("s", "Café")
    for query, expected in {
        "where=team=x": ["a"],
        "where=user:=7": ["a"],
        "where=user=7": [],
        "where=user:=tr&prefix=a": ["a"],  # JSON that is still being typed
        "pinned=1": ["b"],
        "title=cafe": ["Café"],
        "prefix=a": ["a"],
        "status=error": [],
        "parent=s": ["b", "a"],
    }.items():
        assert names(client.get(f"?{query}").text) == expected


@pytest.mark.parametrize(("screen", "label"), [("session?id=s", "Earlier"), ("session?id=s&start=1", "Later")])
def test_paging_shows_each_message_once_and_each_call_with_its_result(client, chat, screen, label):
    for n in range(40):
        chat.append(
            [user(f"q{n}q"), call("a"), call("b"), result("a", f"a{n}a"), result("b", f"b{n}b")] + [user("x")] * (n % 3)
        )
    whole = "".join(found := list(pages(client, screen, label)))
    assert len(found) > 3
    assert {whole.count(f"{letter}{n}{letter}<") for letter in "qab" for n in range(40)} == {1}
    assert "<b>Result</b>" not in whole


def test_a_reused_call_id_gets_the_result_that_follows_it(client, chat):
    chat.append([call("c", "first"), user("Go on"), call("c", "second"), result("c", "answer")])
    first, second = re.findall("(?s)<details.*?</details>", client.get("session?id=s").text)
    assert ("no result" in first, "answer" in second) == (True, True)


def test_paging_stays_on_a_line_that_is_set_aside(client, repo, chat):
    ids = chat.append([user(f"<{n}>") for n in range(150)]).entry_ids
    repo.branch("s", before=ids[1])
    found = list(pages(client, f"session?id=s&around={ids[1]}", "Later"))
    assert re.findall(r"<p>&lt;(\d+)", "".join(found)) == [str(n) for n in range(150)]
    assert all("This branch is set aside" in page for page in found)
    assert "This branch is set aside" not in client.get(f"session?id=s&around={ids[0]}").text


def test_a_long_text_is_cut_and_can_be_read_whole(client, chat):
    text = "".join(f"row {n}\n" for n in range(30_000))
    results = [
        {"type": "tool_result", "tool_use_id": id, "content": said} for id, said in (("a", "short"), ("b", text))
    ]
    chat.append([user(results)])
    page = client.get("session?id=s").text
    assert len(page) < 20_000
    pieces = list(pages(client, link(page, "Show all"), "Next"))
    assert "".join(re.search('(?s)<pre class="whole">\n(.*)</pre>', piece)[1] for piece in pieces) == text
    assert client.get(link(pieces[0], "Download")).text == text


@pytest.mark.parametrize(
    "text",
    [
        ("|a" * 200 + "\n" + "|-" * 200 + "\nb" * 200 + "\n\n") * 10,
        "[a]: http://x/" + "y" * 5000 + "\n\n" + "[a] " * 2000,
    ],
    ids=["table", "reference"],
)
def test_markdown_does_not_multiply_a_text(client, chat, text):
    chat.append([assistant(text)])
    assert len(text) < len(client.get("session?id=s").text) < 2 * len(text)


def test_a_question_that_has_lapsed_is_not_shown(client, repo, chat, skip_ahead):
    repo.questions.ask("s", "q", "May I?", deadline=time.time() + 600)
    assert "May I?" in client.get("session?id=s").text
    skip_ahead(601)
    assert "May I?" not in client.get("session?id=s").text


def test_the_queue_says_why(client, repo):
    later = time.time() + 3600
    for id in ("held", "input", "delayed", "timer", "asked", "failed", "parked"):
        repo.create(id)
    repo.queue.wake("failed")
    with pytest.raises(ValueError), repo.acquire_next("run"):
        raise ValueError("no luck")
    repo.inbox.deliver("input", user("Hi"))
    repo.inbox.deliver("delayed", user("Hi"), at=later)
    repo.queue.wake("timer", at=later)
    repo.questions.ask("asked", "q", "May I?", deadline=later)
    repo.queue.park("parked", "Out of credit")
    with repo.acquire("held", "worker-1"):
        page = client.get("queue").text
    reasons = (re.sub("<.*?>", "", why) for why in re.findall(r'(?s)class="snippet">(.*?)\s*</a>', page))
    assert dict(zip(names(page), reasons, strict=True)) == {
        "held": "Held by worker-1 · attempt 1",
        "failed": "Retry · attempt 1 · ValueError: no luck",
        "input": "Unread input",
        "delayed": "For delayed input",
        "timer": "For a timer",
        "asked": "For an answer",
        "parked": "Parked until woken · Out of credit",
    }


def test_usage_has_a_bar_a_day_and_takes_any_number(client, repo, chat, skip_ahead):
    skip_ahead(-40 * 86400)
    repo.usage.append("s", {"model": "m", "input_tokens": 1000, "huge": 10**400, "refund": -1.5})
    assert "in this period" in client.get("usage?days=30").text
    assert "1,000" in client.get("usage").text
    skip_ahead(40 * 86400)
    repo.usage.append("s", {"model": "m", "input_tokens": 250, "huge": 0.5})
    page = client.get("usage?days=90").text
    assert re.findall(r'<rect x="(\d+).*?height="(.*?)"', page) == [("49", "100.0"), ("89", "25.0")]
    assert "1,250" in page
    assert {client.get(f"usage?days=all&field={name}").status_code for name in ("huge", "refund", "none")} == {200}


def test_an_empty_screen_says_what_would_fill_it(client, repo):
    assert "no sessions yet" in client.get("").text
    repo.create("s")
    for screen, text in {
        "?q=x": "No message matches",
        "?title=x": "No session matches",
        "session?id=s": "No messages yet",
        "queue": "Every session is idle",
        "queue?queue=x": "Nothing in the queue matches",
        "usage": "No usage is recorded",
    }.items():
        assert text in client.get(screen).text


def test_a_bad_address_gets_a_page_with_a_way_back(client, chat):
    (id,) = chat.append([user("Hi")]).entry_ids
    for status, screens in {
        400: [
            "session",
            "?status=x",
            "?cursor=[",
            "?cursor=[1,[]]",
            "queue?state=x",
            "usage?days=1",
            "changes?after=-1",
        ],
        404: ["x/y", "session?id=x", "session?id=s&around=x", "usage?id=x", f"attachment?id=s&entry={id}"],
    }.items():
        for screen in screens:
            response = client.get(screen)
            assert (response.status_code, "All sessions" in response.text) == (status, True), screen


def test_any_id_can_be_linked_to(client, repo):
    for id in ("..", "a/b?c=d&e#f", " +%2F ", "会话"):
        repo.durable(id).append([tlstore.Message(user("needle"), id=id)])
    for screen in ("", "?q=needle"):
        links = re.findall(r'class="row" href="(.*?)"', client.get(screen).text)
        assert ["needle" in client.get(html.unescape(one)).text for one in links] == [True] * 4


@settings(max_examples=30)
@given(bodies=st.lists(odd_bodies, min_size=5, max_size=20))
def test_any_messages_can_be_shown(client, repo, bodies):
    repo.durable(id := f"s{repo.count()}").append(bodies)
    assert "<article" in client.get(f"session?id={id}").raise_for_status().text


def test_every_page_of_the_real_transcripts_can_be_shown(client, repo, real_data):
    for number, history in enumerate(filter(None, real_histories(real_data))):
        repo.durable(str(number)).append(history)
        assert all("<article" in page for page in pages(client, f"session?id={number}", "Earlier"))


def test_a_failed_turn_is_marked_once_in_a_row(client, chat):
    chat.commit_turn("fine", [assistant("a")])
    chat.finalize_turn("bad", [assistant("b"), assistant("c")], outcome=tlstore.TurnOutcome.ERROR)
    chat.finalize_turn("empty", [], outcome=tlstore.TurnOutcome.CANCELLED)
    page = client.get("session?id=s").text
    assert (page.count("turn failed"), page.count("turn cancelled")) == (1, 1)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("cafe", "At the <mark>Café</mark> &lt;b&gt; now"),
        ('"café"', "At the <mark>Café</mark> &lt;b&gt; now"),
        ("**café", "At the <mark>**Café</mark>** &lt;b&gt; `now`"),
    ],
)
def test_a_hit_is_marked_in_any_accent_and_has_no_markdown_unless_asked_for(client, chat, query, expected):
    chat.append([user("At the **Café** <b> `now`")])
    assert expected in client.get("", params={"q": query}).text
