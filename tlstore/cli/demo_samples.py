"""Made-up sessions that give each screen of the viewer something to show. `tlstore demo DB` adds them."""

import base64
import json
import random
import struct
import time
import zlib
from typing import Any

import tlstore
from tlstore.storage.tables import usage
from tlstore.transaction.session import SessionTx

_DAY = 86400
_FIX = """The test fails whenever a retry runs **past midnight**: the key is built from today's date on every attempt.

```python
key = f"{order.id}:{order.created_at:%Y-%m-%d}"  # was date.today()
```

| Runs | Before | After |
|---|--:|--:|
| Passed | 187 | 200 |
| Failed | 13 | 0 |"""


def _user(content: Any) -> dict[str, Any]:
    return {"role": "user", "content": content}


def _assistant(content: Any) -> dict[str, Any]:
    return {"role": "assistant", "content": content}


def _tool(id: str, name: str, arguments: dict[str, Any], result: Any, failed: bool = False) -> list[dict[str, Any]]:
    return [
        _assistant([{"type": "tool_use", "id": id, "name": name, "input": arguments}]),
        _user([{"type": "tool_result", "tool_use_id": id, "content": result, "is_error": failed}]),
    ]


def _bar_chart(heights: list[int]) -> dict[str, Any]:
    """A PNG, as an image block."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    columns = [height * (x >= 12) for height in heights for x in range(40)] + [0] * 12
    rows = b"".join(bytes([0, *(12 < y <= height for height in columns)]) for y in range(170, 0, -1))
    png = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">2I5B", len(columns), 170, 8, 3, 0, 0, 0))
    png += chunk(b"PLTE", bytes.fromhex("ffffff5b84e0")) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(png).decode()}
    return {"type": "image", "source": source}


def _start(
    repo: tlstore.SessionRepository, id: str, title: str, prompt: str, parent: str | None = None
) -> tlstore.DurableSession:
    repo.create(id, model="small-model" if parent else "large-model", parent_id=parent, metadata={"team": "shop"})
    repo.rename(id, title)
    chat = repo.durable(id)
    chat.append([_user(prompt)])
    return chat


def _coding(repo: tlstore.SessionRepository) -> None:
    """Calls, children, two alternatives, and an approval."""
    chat = _start(repo, "checkout", "Fix the flaky checkout test", "`test_retry` fails about once a night. Why?")
    run = _tool("c1", "run_tests", {"path": "tests/test_checkout.py", "repeat": 200}, "13 failed, 187 passed", True)
    chat.commit_turn("look", [*run, *_tool("c2", "read_file", {"path": "shop/retry.py"}, "key = date.today()")])
    (guess,) = chat.commit_turn("guess", [_assistant("It may be a slow network. Try a longer timeout.")]).entry_ids
    repo.branch(chat.id, before=guess)
    chat.commit_turn("fix", [_assistant(_FIX)])
    push = _tool("c3", "git_push", {"branch": "fix-retry-key"}, None)[0]
    chat.commit_turn("push", [_user("Good catch. Push it."), push])
    repo.questions.ask(chat.id, "approve-push", "Push 1 commit to fix-retry-key?", call_id="c3")
    for id, title, prompt, answer in (
        ("logs", "Read the nightly logs", "When did it fail?", "All 13 failures were within a second of 00:00."),
        ("callers", "Find other callers", "Who else builds this key?", "Only `refunds.py`, which is not affected."),
    ):
        _start(repo, f"checkout/{id}", title, prompt, chat.id).append([_assistant(answer)])


def _analysis(repo: tlstore.SessionRepository) -> None:
    """An archive, an image, notes, a failed turn, a draft and unread input."""
    chat = _start(repo, "sales", "Weekly sales report", "Which tables have the orders?")
    (through,) = chat.append([_assistant("`orders`, and `order_lines` for each item.")]).entry_ids
    chart = _tool("c1", "plot", {"query": "orders by weekday"}, [_bar_chart([70, 84, 78, 96, 132, 154, 108])])
    answer = _assistant("Saturday is the busiest day, with more than twice Monday's orders.")
    chat.annotate(chat.commit_turn("plot", [_user("Plot last week."), *chart, answer]).entry_ids[-1], {"rating": 1})
    base = chat.session()
    staged = base.copy()
    staged.archive(through, "The orders are in `orders` and `order_lines`.")
    repo.checkpoint_retrieval_window(base, staged)
    chat.finalize_turn("compare", [_user("Compare it with last year.")], outcome=tlstore.TurnOutcome.ERROR)
    chat.append_draft("compare-again", "Against the same week last year, orders are up 12%. Most of that")
    repo.inbox.deliver(chat.id, _user("Add refunds as well."))
    repo.update(chat.id, lambda session: setattr(session, "pinned", True))


def _jobs(repo: tlstore.SessionRepository) -> None:
    _start(repo, "digest", "Morning digest", "Sum up the new support tickets every morning.")
    repo.queue.wake("digest", at=time.time() + _DAY)
    _start(repo, "invoices", "Import supplier invoices", "Import the invoices in the shared folder.")
    repo.queue.assign("invoices", queue="batch")
    repo.queue.park("invoices", "The supplier's API refused our credentials")


def _past_usage(session: SessionTx) -> None:
    """`usage.append` would date every record today."""
    rng = random.Random(0)
    for days_ago in range(29, -1, -1):
        for model, price in (("large-model", 6e-6), ("small-model", 8e-7)):
            tokens = rng.randint(20_000, 60_000) * (60 - days_ago) // (90 if days_ago % 7 in (2, 3) else 30)
            record = {"input_tokens": tokens, "output_tokens": tokens // 9, "cost": round(tokens * price, 2)}
            at = session.tx.now - days_ago * _DAY
            usage.add(session.tx, session.header, None, model, json.dumps(record).encode(), at)
    session.touch()


def add_to(repo: tlstore.SessionRepository) -> None:
    _jobs(repo)
    _analysis(repo)
    _coding(repo)
    repo._access.write_session("sales", _past_usage)
