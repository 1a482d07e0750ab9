"""Real transcripts import, show, and are found, with nothing lost."""

import json
import re

import tlstore
from tests.transfer.samples import contents, portable
from tlstore.model import dialects
from tlstore.model.repair import open_calls


def source_messages(folder):
    """Every message in the files, found without the importer."""
    for file in folder.rglob("*.jsonl"):
        for entry in map(json.loads, file.read_bytes().splitlines()):
            if entry.get("type") in ("user", "assistant", "response_item"):
                yield entry.get("message") or entry["payload"]
            yield from entry.get("messages", ())
    for file in folder.rglob("*.json"):
        yield from json.loads(file.read_bytes())["items"]


def test_real_transcripts_arrive_whole(run, real_data, repo, path, tmp_path):
    assert run("import", path, real_data).code == 0
    stored = contents(repo)
    bodies = [json.dumps(body) for *_, messages in stored.values() for body in messages]
    assert sorted(bodies) == sorted(map(json.dumps, source_messages(real_data)))
    assert run("import", path, real_data, "--json").json["messages"] == 0
    for id, (*_, messages) in stored.items():
        shown = run("show", path, id, "--full")
        results = [result for body in messages for result in dialects.tool_results(body)]
        assert (shown.code, len(re.findall("(?m)^  ← ", shown.out)) >= len(results)) == (0, True)
        assert "← result" not in shown.out, id
        history = repo.durable(id).read_messages()
        answers = [result for body in history for result in dialects.tool_results(body)]
        assert [result for result in results if result not in answers] == [], id
        assert len(answers) == sum(len(dialects.tool_calls(body)) for body in history), id
        assert open_calls(history) == []
        if messages:
            word = next(word for body in messages for word in re.findall(r"[^\W\d_]{3,}", dialects.text(body)))
            assert repo.search(word, id=id), (id, word)
    assert run("export", path, "-o", tmp_path / "all.jsonl").code == 0
    assert run("import", tmp_path / "copy.db", tmp_path / "all.jsonl").code == 0
    with tlstore.open(tmp_path / "copy.db") as copy:
        assert portable(copy) == portable(repo)
        assert copy.check() == []
