"""One example of each kind of write, over one prepared store, and a view of everything they can change.

An example takes a repository and returns its call and the snapshots that the call saves. The call takes the
repository too, so that it can be retried on a recovered copy.
"""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import tlstore
from tests.faults.children import wait_until
from tests.messages import assistant, call, result, system, user
from tlstore import Message

EXAMPLES = {}
LARGE = "long tool output " * 600


def prepare(path):
    with tlstore.open(path) as repo:
        chat = repo.durable("chat")
        chat.append([system("Be brief")])
        chat.commit_turn("first", [user("one"), assistant(LARGE), user("two"), assistant("three")])
        chat.commit_turn("second", [call("c1", "archive_context"), result("c1"), assistant("four")])
        repo.create("child", parent_id="chat")
        repo.durable("other").append([user("elsewhere")])
        repo.children.wait("chat", ["child"])
        repo.inbox.deliver("other", user("waiting"), message_id="early")
        for question in ("open", "answered"):
            repo.questions.ask("other", question, {"text": "Proceed?"})
        repo.questions.answer("other", "answered", "yes")


def contents_of(session):
    return {
        "messages": [(message.to_dict(), message.archived, message.turn_id) for message in session.copy().messages],
        "fields": (session.title, session.status, dict(session.metadata), session.context_epoch),
        "tasks": (session.tasks, session.task_version),
        "questions": [(question.id, question.state) for question in session.questions],
        "waits": session.child_wait is not None,
        "requests": session.archive_requests(),
    }


def view(repo):
    """The store without its clocks and random ids, read through the cache and checked against the rows."""
    state = {}
    for summary in repo.list():
        id, session = summary.id, repo.load(summary.id)
        assert session == repo.load(id, cached=False)
        assert summary.message_count == len(session.messages)
        assert repo.durable(id).read_messages(repair=False) == session.read_messages(repair=False)
        inbox = [item.message.to_dict() for item in repo.inbox.pending(id)]
        state[id] = contents_of(session) | {"inbox": inbox, "run": summary.run_id}
    return state


def example(function):
    EXAMPLES[function.__name__] = function
    return function


for name, plain in {
    "turn": lambda repo: repo.durable("chat").commit_turn("third", [user("five"), assistant(LARGE + "!")]),
    "append": lambda repo: repo.durable("chat").append([Message(user("five"), id="a"), Message(user("six"), id="b")]),
    "create": lambda repo: repo.create("new", parent_id="chat", metadata={"key": 1}),
    "rename": lambda repo: repo.rename("chat", "Trip"),
    "tasks_pair": lambda repo: repo.tasks.compare_and_set("chat", 0, [], ["pack"], 1, shared_id="other"),
    "ask": lambda repo: repo.questions.ask("chat", "new", {"text": "Sure?"}),
    "answer": lambda repo: repo.questions.answer("other", "open", "no"),
    "claim": lambda repo: repo.questions.claim("other", "answered"),
    "finish_child": lambda repo: repo.children.finish("child", "completed", user("report")),
    "deliver": lambda repo: repo.inbox.deliver("chat", user("news"), message_id="news"),
    "acquire": lambda repo: repo.acquire("chat", "run", ttl=600),
    "fork": lambda repo: repo.fork("chat", "branch"),
    "delete": lambda repo: repo.delete("chat"),
}.items():
    EXAMPLES[name] = lambda _, plain=plain: (plain, [])


def edited(repo, id="chat"):
    session = repo.load(id)
    session.messages[0] = session.messages[0].replace(content="edited")
    session.messages += [user("five"), assistant(LARGE + "!")]
    session.title, session.metadata["key"] = "Trip", 1
    return session


@example
def save(repo):
    session = edited(repo)
    del session.messages[2]
    return lambda repo: repo.save(session), [session]


@example
def checkpoint(repo):
    session = edited(repo)
    return lambda repo: repo.checkpoint(session), [session]


@example
def admit(repo):
    session = edited(repo, "other")
    return lambda repo: repo.inbox.admit(session), [session]


@example
def update(_):
    def mutate(session):
        if "key" not in session.metadata:
            session.metadata["key"] = 1
            session.messages.append(user("five"))

    return lambda repo: repo.update("chat", mutate), []


@example
def transaction(repo):
    first, second = edited(repo), edited(repo, "other")

    def write(repo):
        with repo.transaction():
            repo.save(first)
            repo.load("chat")
            repo.save(second)
            repo.tasks.set("child", ["pack"], 1)

    return write, [first, second]


@example
def rewind(repo):
    before = repo.load("chat").messages[2].id
    return lambda repo: repo.rewind("chat", before=before), []


@example
def branch(repo):
    before = repo.load("chat").messages[2].id
    return lambda repo: repo.branch("chat", before=before), []


def rewrite(method, stage):
    def staged_call(repo):
        base = repo.load("chat")
        base.messages.append(user("unsaved"))
        staged = base.copy()
        stage(staged)
        return lambda repo: getattr(repo, f"checkpoint_{method}")(base, staged), [base, staged]

    EXAMPLES[method] = staged_call


def reword(staged):
    staged.messages[0] = staged.messages[0].replace(content="Be thorough")


rewrite("retrieval_window", lambda staged: staged.archive(staged.messages[2].id, "summary"))
rewrite("prompt_rewrite", reword)
rewrite("manual_archive_rejection", lambda staged: staged.reject_archive_request("c1", "too early"))
rewrite("manual_archive_consumption", lambda staged: staged.consume_archive_request("c1"))


async def together(repo, *writes):
    """Await writes that are sure to share one commit, and return their results or errors."""
    busy, gathered = threading.Event(), threading.Event()
    # This keeps the writer's thread occupied while the others gather behind it.
    first = asyncio.ensure_future(repo.atomically(lambda _: (busy.set(), gathered.wait(60))))
    await asyncio.to_thread(busy.wait, 60)
    tasks = [asyncio.ensure_future(write) for write in writes]
    await asyncio.sleep(0)
    gathered.set()
    return (await asyncio.gather(first, *tasks, return_exceptions=True))[1:]


@example
def async_group(repo):
    session = edited(repo)

    async def write(repo):
        turn = (await repo.durable("other")).commit_turn("third", [user("five"), assistant("six")])
        _all_or_none(await together(repo, repo.save(session), turn, repo.rename("child", "Scout")))

    return lambda repo: asyncio.run(write(tlstore.aio.SessionRepository(repo))), [session]


def queued(repo):
    """How many writes are waiting to share a commit."""
    return len(repo._access.database.groups._jobs)


def in_one_commit(repo, *calls):
    """Make blocking writes, each on its own thread, that are sure to share a commit. Returns results or errors."""
    with ThreadPoolExecutor(len(calls)) as pool:
        futures = []
        with repo.transaction():
            for write in calls:
                before = queued(repo)
                futures.append(pool.submit(write))
                wait_until(lambda before=before: queued(repo) > before or futures[-1].done())
        return [future.exception() or future.result() for future in futures]


@example
def thread_group(repo):
    session = edited(repo)

    def write(repo):
        turn = partial(repo.durable("other").commit_turn, "third", [user("five"), assistant("six")])
        _all_or_none(in_one_commit(repo, lambda: repo.save(session), turn, lambda: repo.rename("child", "Scout")))

    return write, [session]


def _all_or_none(outcomes):
    errors = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
    assert len(errors) in (0, len(outcomes))
    if errors:
        raise errors[0]
