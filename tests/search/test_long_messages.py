"""A message that is too long to be indexed whole."""

import pytest

import tlstore
from tests.maintenance.files import KEY, found, sql, stored_bytes
from tests.messages import user
from tlstore.search import long_text

FILLER = "filler " * (long_text.INDEXED_CHARACTERS // 7 + 1)


@pytest.mark.parametrize(
    ("query", "matches"),
    [
        *[(query, True) for query in ("opening", "ending", "opening ENDING", "creme", "项目", "50%", "=>", "a/b.py")],
        *[(query, False) for query in ("end", "ending absent", "目项", "b/a.py", "ending%", "<=", KEY, "\0")],
    ],
)
def test_the_end_of_a_long_message_is_searched_like_its_start(repo, path, query, matches):
    repo.durable("a").append([user(f"opening {FILLER} ending Crème 这个项目 50% => a/b.py {KEY}")])
    with tlstore.open(path, readonly=True) as reader:
        for store in (reader, repo, reader):
            assert found(store, query) == found(store, query, id="a") == ["a"] * matches
    assert repo.check() == []


@pytest.mark.parametrize(
    "edge", [long_text.INDEXED_CHARACTERS, long_text._WINDOW, long_text._WINDOW - long_text._OVERLAP]
)
def test_a_word_across_a_cut_is_found_whole_and_never_in_part(repo, edge):
    repo.durable("a").append([user(" " * (edge - 3) + "catalog " + FILLER * 2)])
    assert (found(repo, "catalog"), found(repo, "cat"), found(repo, "alog")) == (["a"], [], [])


def test_the_index_holds_a_bounded_part_and_a_search_reads_only_likely_messages(repo, path, monkeypatch):
    for id in ("a", "b"):
        repo.durable(id).append([user(" ".join(f"{id}{number}" for number in range(40_000)))])
    repo.durable("short").append([user("a39999")])
    repo.search("anything")
    assert sql(path, "SELECT max(size) FROM search_rows")[0][0] <= long_text.INDEXED_CHARACTERS
    has_phrases, read = long_text.has_phrases, []
    monkeypatch.setattr(long_text, "has_phrases", lambda *arguments: read.append(1) or has_phrases(*arguments))
    assert (found(repo, "a39999", limit=1), len(read)) == (["short"], 0)
    assert (found(repo, "a39999"), len(read)) == (["short", "a"], 1)
    assert "a39999" in repo.search("a39999", id="a")[0].snippet


def test_an_edit_to_the_end_of_a_long_message_is_followed_and_a_delete_leaves_nothing(repo, path):
    repo.durable("a").append([user(f"zqcanary {FILLER} before")])
    assert found(repo, "before") == ["a"]
    session = repo.load("a")
    session.messages[0] = session.messages[0].replace(content=f"zqcanary {FILLER} after")
    repo.save(session)
    assert (found(repo, "before"), found(repo, "after"), repo.check()) == ([], ["a"], [])
    repo.delete("a")
    assert (b"zqcanary" in stored_bytes(path), sql(path, "SELECT * FROM search_filters")) == (False, [])
