"""Rows are checked and stored a page at a time. One bad row among many is still found."""

import io
import json

import pytest

import tlstore
from tests.maintenance.files import sql
from tests.messages import user
from tlstore import transfer
from tlstore.storage._checksum import of_message


@pytest.fixture
def lines(repo):
    with repo.transaction():
        for number in range(500):
            repo.durable("a").commit_turn(f"t{number}", [user("hi"), user("ho"), tlstore.Message(user("mine"))])
    transfer.export(repo, out := io.BytesIO())
    return [json.loads(line) for line in out.getvalue().splitlines()]


def joined(lines):
    return "".join(f"{json.dumps(line)}\n" for line in lines).encode()


@pytest.mark.parametrize(("copied", "to"), [(0, 1), (1, 0), (2, 5), (0, 1499), (1498, 0), (2, 1499), (1499, 0)])
def test_a_repeated_message_id_is_refused_wherever_it_is(lines, load, target, copied, to):
    messages = [line for line in lines if line["type"] == "message"]
    messages[to]["id"] = messages[copied]["id"]
    assert f"{messages[to]['id']!r} is repeated" in load(joined(lines)).left_out[0].reason
    assert target.list() == []


def test_a_turn_forgets_only_the_message_that_an_export_left_out(lines, load, target):
    turn = next(line for line in lines if line.get("id") == "t250")
    kept = turn["entries"][:]
    turn["entries"].insert(1, "lost")
    assert load(joined(lines)).problems == 0
    transfer.export(target, out := io.BytesIO())
    assert [line["entries"] for line in map(json.loads, out.getvalue().splitlines()) if line.get("id") == "t250"] == [
        kept
    ]
    assert target.check() == []


@pytest.mark.parametrize("body", [b'{"a":', b"[]", b'{"a":"\xff"}', b'{"a":"\\x"}', b"{}{}"])
def test_a_bad_body_is_found_though_an_upgrade_gave_it_a_checksum(lines, repo, path, body):
    row = lines[700]
    at = (1 << 32) + row["position"]
    checksum = of_message(at, row["id"], row["created_at"], row["turn_id"], 0, 0, body)
    sql(path, f"UPDATE messages SET body = CAST(x'{body.hex()}' AS TEXT), checksum = {checksum} WHERE at = {at}")
    assert [row["id"] in problem.detail for problem in repo.check() if problem.kind == "json"] == [True]
    exported = transfer.export(repo, io.BytesIO())
    assert (exported.messages, len(exported.damaged)) == (1499, 1)
