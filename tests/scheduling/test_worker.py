"""`Worker`, inside this process."""

import asyncio
import contextlib
import functools
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tlstore
from tests.messages import assistant, call, contents, user


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


@contextlib.contextmanager
def running(store, handler, **options):
    worker = tlstore.Worker(store, handler, **options)
    thread = threading.Thread(target=worker.run, daemon=True)
    thread.start()
    try:
        yield worker
    finally:
        worker.stop()
        thread.join(60)
    assert not thread.is_alive()


def answer(run):
    session = run.load(run.id)
    run.inbox.admit(session)
    session.messages.append(assistant("done"))
    run.finalize(session)


def as_async(handler):
    async def awaited(run):
        await asyncio.to_thread(handler, run.sync)

    return awaited


def states(repo):
    return {entry.id: entry.state for entry in repo.queue.list()}


@pytest.fixture(params=["plain", "async"])
def kind(request):
    return as_async if request.param == "async" else lambda handler: handler


@pytest.mark.parametrize("store_as", ["path", "repository"])
def test_a_worker_answers_its_own_queues_and_runs_no_more_than_its_concurrency(repo, path, kind, store_as):
    ids = [repo.create(f"s{number}").id for number in range(10)]
    repo.queue.assign("s9", queue="other")
    together, active, most = threading.Barrier(3, timeout=30), set(), []

    def handler(run):
        active.add(run.id)
        together.wait()
        most.append(len(active))
        answer(run)
        active.discard(run.id)

    with running(path if store_as == "path" else repo, kind(handler), concurrency=3):
        for id in ids:
            repo.inbox.deliver(id, user("Hi"))
        until(lambda: states(repo) == {"s9": "ready"})
    assert [contents(repo.load(id).messages) for id in ids] == [["Hi", "done"]] * 9 + [[]]
    assert max(most) == 3


@pytest.mark.parametrize("error", [ValueError("private"), SystemExit("private"), asyncio.CancelledError("private")])
@pytest.mark.parametrize("awaited", [False, True])
def test_a_handler_that_always_raises_is_parked_and_logged_without_its_text(store, caplog, awaited, error):
    attempts = []

    def plain(run):
        attempts.append(run.attempt)
        raise error

    async def handler(run):
        plain(run)

    store.inbox.deliver("s", user("job"))
    with running(store, handler if awaited else plain, max_attempts=2):
        until(lambda: states(store) == {"s": "parked"})
    (entry,) = store.queue.list()
    assert (attempts, entry.attempt, entry.error) == ([1, 2], 2, f"{type(error).__name__}: private")
    assert f"raised {type(error).__name__}, at {__file__}" in caplog.text and "is parked after 2" in caplog.text
    assert "private" not in caplog.text


@pytest.mark.parametrize("work", ["input", "answer"])
def test_a_handler_that_ignores_what_woke_it_is_parked(store, work):
    if work == "input":
        store.inbox.deliver("s", user("job"))
    else:
        store.questions.ask("s", "q", "May I?")
        store.questions.answer("s", "q", "yes")
    with running(store, lambda run: run.load(run.id), max_attempts=2):
        until(lambda: states(store) == {"s": "parked"})
    assert store.queue.list()[0].error.startswith("NoProgress")


def test_a_handler_with_nothing_that_it_can_do_is_not_parked(store):
    store.queue.wake("b")
    for id in "sa":
        store.durable(id).append([user("Go"), call("c1")])
        store.inbox.deliver(id, user("Hello?"))
    store.questions.ask("s", "q", "May I?", call_id="c1")
    with running(store, lambda run: run.inbox.admit(run.load(run.id)), max_attempts=1):
        until(lambda: not {"ready", "running"} & set(states(store).values()))
    assert (states(store), store.inbox.pending("a")) == ({}, [])


def test_concurrent_plain_handlers_keep_their_transactions_errors_and_callbacks_on_their_own_thread(store):
    checked = []

    def handler(run):
        threads = []
        run.update(run.id, lambda _: threads.append(threading.current_thread()))
        with contextlib.suppress(KeyError), run.transaction():
            run.rename(run.id, "Undone")
            raise KeyError
        with pytest.raises(tlstore.NotFound):
            run.inbox.deliver("nobody", user("Hi"))
        answer(run)
        checked.append(threads == [threading.current_thread()] and run.load(run.id).title is None)

    for id in "sab":
        store.inbox.deliver(id, user("job"))
    with running(store, handler, concurrency=3, max_attempts=1):
        until(lambda: not {"ready", "running"} & set(states(store).values()))
    assert checked == [True] * 3


def test_a_handler_may_hand_its_work_back_more_often_than_max_attempts(store, kind):
    attempts = []

    def handler(run):
        attempts.append(run.attempt)
        answer(run) if len(attempts) > 3 else run.release(retry_after=0.01)

    store.inbox.deliver("s", user("job"))
    with running(store, kind(handler), max_attempts=1):
        until(lambda: not states(store))
    assert attempts == [1] * 4


def test_stop_lets_a_run_finish_within_the_grace_and_takes_no_more(store, kind):
    def handler(run):
        worker.stop()
        time.sleep(0.1)
        answer(run)

    for id in "sa":
        store.inbox.deliver(id, user("job"))
    worker = tlstore.Worker(store, kind(handler))
    worker.run()
    assert (contents(store.load("s").messages), states(store)) == (["job", "done"], {"a": "ready"})


def test_after_the_grace_a_plain_handler_is_fenced_and_its_work_handed_back(store):
    resume, outcome = threading.Event(), []

    def handler(run):
        run.inbox.admit(run.load("s"))
        worker.stop()
        resume.wait(60)
        with pytest.raises(tlstore.Fenced):
            answer(run)
        outcome.append("fenced")

    store.inbox.deliver("s", user("job"))
    worker = tlstore.Worker(store, handler, grace=0.05)
    worker.run()
    resume.set()
    until(lambda: outcome)
    assert [(entry.state, entry.attempt) for entry in store.queue.list()] == [("ready", 0)]


@pytest.mark.parametrize("how", ["grace", "cancelled", "loop ends"])
def test_an_async_handler_that_is_cut_short_is_cancelled_and_its_work_handed_back(store, path, how):
    events = []

    async def handler(label, run):
        await run.inbox.admit(await run.load("s"))
        events.append(label)
        try:
            await asyncio.sleep(60)
        finally:
            events.append("cancelled")

    async def main():
        worker = tlstore.Worker(path, functools.partial(handler, "began"), grace=0.05 if how == "grace" else 60)
        serving = asyncio.create_task(worker.serve())
        await asyncio.to_thread(until, lambda: events)
        if how != "loop ends":
            worker.stop() if how == "grace" else serving.cancel()
            await asyncio.wait([serving])

    store.inbox.deliver("s", user("job"))
    asyncio.run(main())
    assert events == ["began", "cancelled"]
    assert [(entry.state, entry.attempt) for entry in store.queue.list()] == [("ready", 0)]


def test_an_async_handler_that_blocks_the_loop_has_its_work_handed_back_after_the_grace(store):
    resume = threading.Event()

    async def handler(run):
        worker.stop()
        resume.wait(120)

    store.inbox.deliver("s", user("job"))
    worker = tlstore.Worker(store, handler, grace=0)
    thread = threading.Thread(target=worker.run, daemon=True)
    thread.start()
    until(lambda: worker._stopped and states(store) == {"s": "ready"})
    resume.set()
    thread.join(60)
    assert [(entry.state, entry.attempt, entry.error) for entry in store.queue.list()] == [("ready", 0, None)]


def test_serve_returns_while_cancelled_handlers_still_fill_the_loops_executor(store, path):
    resume = threading.Event()

    async def handler(run):
        worker.stop()
        await asyncio.to_thread(resume.wait, 20)

    async def main():
        asyncio.get_running_loop().set_default_executor(pool := ThreadPoolExecutor(1))
        await worker.serve()
        behind_the_handler = pool.submit(int)
        await asyncio.sleep(0.05)
        assert not behind_the_handler.done()
        resume.set()

    store.queue.wake("s")
    worker = tlstore.Worker(path, handler, grace=0.05)
    asyncio.run(main())


def test_a_third_ctrl_c_interrupts_a_handler_that_will_not_end(store, request):
    # A shell starts a background job with Ctrl-C ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    async def handler(run):
        for _ in range(3):
            signal.raise_signal(signal.SIGINT)

    store.queue.wake("s")
    with pytest.raises(KeyboardInterrupt):
        tlstore.Worker(store, handler).run()
    assert [(entry.state, entry.attempt) for entry in store.queue.list()] == [("ready", 0)]


def test_a_second_ctrl_c_ends_the_grace_and_run_puts_the_signal_handlers_back(store):
    async def handler(run):
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
        await asyncio.sleep(600)

    store.queue.wake("s")
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    tlstore.Worker(store, handler, grace=600).run()
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before
    assert states(store) == {"s": "ready"}


def test_a_worker_outlasts_a_write_lock_that_stays_taken_past_its_timeout(store, path):
    locked = threading.Event()

    def handler(run):
        answer(run)
        locked.wait(30)

    store.inbox.deliver("s", user("job"))
    with tlstore.open(path, timeout=0.2) as impatient, running(impatient, handler):
        until(lambda: len(store.load("s").messages) == 2)
        with store.transaction():
            locked.set()
            time.sleep(0.6)
        until(lambda: not states(store))
    assert contents(store.load("s").messages) == ["job", "done"]


def test_a_plain_function_that_returns_a_coroutine_is_parked_with_advice(store):
    store.queue.wake("s")
    with running(store, lambda run: as_async(answer)(run), max_attempts=1):
        until(lambda: states(store) == {"s": "parked"})
    assert "async def" in store.queue.list()[0].error


@pytest.mark.parametrize(
    "options", [{"store": 7}, {"handler": "name"}, {"queues": "q"}, {"concurrency": 0}, {"max_attempts": 0}, {"ttl": 0}]
)
def test_a_worker_refuses_a_bad_argument(path, options):
    with pytest.raises(tlstore.InvalidInput):
        tlstore.Worker(**{"store": path, "handler": answer} | options)


def generator(run):
    yield


async def async_generator(run):
    yield


@pytest.mark.parametrize("handler", [lambda: None, lambda run, client: None, generator, async_generator])
def test_a_worker_refuses_a_handler_that_could_never_run(path, handler):
    with pytest.raises(tlstore.InvalidInput, match="handler must"):
        tlstore.Worker(path, handler)


def test_a_handler_may_be_a_decorated_partial_of_an_async_callable_object(store):
    class Agent:
        async def __call__(self, client, run):
            await as_async(answer)(run)

    handler = functools.update_wrapper(functools.partial(Agent(), "client"), Agent.__call__)
    store.inbox.deliver("s", user("job"))
    with running(store, handler, max_attempts=1):
        until(lambda: states(store) in ({}, {"s": "parked"}))
    assert contents(store.load("s").messages) == ["job", "done"]


def test_run_inside_an_event_loop_points_to_serve(store):
    async def main():
        tlstore.Worker(store, answer).run()

    with pytest.raises(tlstore.InvalidInput, match=r"await worker\.serve"):
        asyncio.run(main())


def test_a_failure_deep_inside_a_task_group_is_reported_by_its_cause_and_the_handlers_line(store, caplog):
    library = {}
    exec(compile("async def get(n): await get(n - 1) if n else {}['absent']", "client.py", "exec"), library)

    async def handler(run):
        async with asyncio.TaskGroup() as group:
            group.create_task(library["get"](30))

    store.queue.wake("s")
    with running(store, handler, max_attempts=1):
        until(lambda: states(store) == {"s": "parked"})
    assert store.queue.list()[0].error == "KeyError: 'absent'"
    assert f"raised KeyError, at {__file__}" in caplog.text and "... > client.py:1" in caplog.text
