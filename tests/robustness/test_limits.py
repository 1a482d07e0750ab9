"""Each stated limit, in a process whose memory and processor time are capped on Linux."""

import subprocess
import sys
import tracemalloc

import pytest

import tlstore
from tests.messages import assistant, call, result, user

PROGRAM = """
import sys, tlstore
if sys.platform == "linux":
    import resource
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
MIB = 1 << 20

def nested(depth, width=1):
    value = 0
    for _ in range(depth):
        value = [value] * width
    return value

def fill_inbox(count):
    with repo.transaction():
        for _ in range(count):
            repo.inbox.deliver("chat", {})

def save_keys(*sizes):
    for size in sizes:
        repo.update("chat", lambda session: session.metadata.update({f"k{len(session.metadata)}": "x" * size}))

repo = tlstore.open(sys.argv[1])
chat = repo.durable("chat")
exec(sys.argv[2])
revision = repo.list()[0].revision
try:
    exec(sys.argv[3])
except tlstore.InvalidInput as error:
    assert len(str(error)) < 2000 and repo.list()[0].revision == revision
    print("refused")
"""

# What is just within each limit, and what is just past it.
LIMITS = {
    "message size": ("chat.append([{'k': 'x' * (64 * MIB - 8)}])", "chat.append([{'k': 'x' * (64 * MIB - 7)}])"),
    "message size, escaped": ("chat.append([{'k': chr(0) * 10 * MIB}])", "chat.append([{'k': chr(0) * 11 * MIB}])"),
    "one list shared 2**100 times": ("chat.append([{'k': nested(16, 2)}])", "chat.append([{'k': nested(100, 2)}])"),
    "nesting": ("chat.append([{'k': nested(199)}]); chat.read_messages()", "chat.append([{'k': nested(200)}])"),
    "metadata": ("save_keys(8 * MIB - 64)", "repo.create('new', metadata={'k': 'x' * 8 * MIB})"),
    "metadata, in total": ("save_keys(4 * MIB, 4 * MIB - 64)", "save_keys(128)"),
    "session id": ("repo.durable('é' * 512)", "repo.durable('é' * 512 + 'x')"),
    "turn id": ("chat.commit_turn('x' * 1024, [])", "chat.commit_turn('x' * 1025, [])"),
    "message id": ("chat.append([tlstore.Message({}, id='x' * 1024)])", "tlstore.Message({}, id='x' * 1025)"),
    "title": ("repo.rename('chat', 'x' * 4096)", "repo.rename('chat', 'x' * 4097)"),
    "state key": ("repo.state.set('app', 'x' * 8192, 1)", "repo.state.set('app', 'x' * 8193, 1)"),
    "inbox": ("fill_inbox(1024)", "fill_inbox(1)"),
}


@pytest.mark.parametrize("limit", LIMITS)
def test_input_within_a_limit_is_stored_and_input_past_it_is_refused(path, limit):
    done = subprocess.run([sys.executable, "-c", PROGRAM, path, *LIMITS[limit]], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("refused\n", "")


def history(size):
    return [m for n in range(size) for m in (user(f"q{n}"), call(f"c{n}"), result(f"c{n}"), assistant("a"))]


def edit_everything(repo, size):
    repo.durable("chat").append(history(size))
    session = repo.load("chat")
    session.messages = [m for old in session.messages for m in (user("new"), old.replace(seen=True))]
    repo.save(session)


def archive_and_rewind(repo, size):
    base = repo.load_or_create("chat")
    base.messages += history(size)
    staged = base.copy()
    staged.archive(through=staged.messages[-1].id, summary="all")
    repo.checkpoint_retrieval_window(base, staged)
    repo.rewind("chat", before=base.messages[size].id)


def many_children(repo, size):
    repo.create("chat")
    ids = [repo.create(f"child-{number}", parent_id="chat").id for number in range(size)]
    repo.children.wait("chat", ids)
    for id in reversed(ids):
        repo.children.finish(id, "completed", user("done"))


WORK = {
    "a long turn": lambda repo, size: repo.durable("chat").commit_turn("t", history(size)),
    "unanswered calls": lambda repo, size: (
        (chat := repo.durable("chat")).append([call(f"c{n}") for n in range(size)]),
        chat.read_messages(),
    ),
    "a long draft": lambda repo, size: [repo.durable("chat").append_draft("t", "word ") for _ in range(size)],
    "metadata keys": lambda repo, size: repo.create("chat", metadata={str(n): [n] for n in range(size)}),
    "editing everything": edit_everything,
    "archiving and rewinding": archive_and_rewind,
    "many children": many_children,
}


def cost(work, size):
    """Calls made and peak memory. Unlike time, they do not depend on the machine."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += 1

    with tlstore.open(":memory:") as repo:
        tracemalloc.start()
        sys.setprofile(count)
        try:
            work(repo, size)
        finally:
            sys.setprofile(None)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
    return calls, peak


@pytest.mark.parametrize("name", WORK)
def test_ten_times_the_input_costs_about_ten_times_the_work_and_memory(name):
    cost(WORK[name], 5)
    for usual, tenfold in zip(cost(WORK[name], 40), cost(WORK[name], 400), strict=True):
        assert tenfold < 15 * usual
