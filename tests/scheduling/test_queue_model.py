"""Several sessions and workers against an exact model of the state table, on a clock that moves only when told to."""

import os
import random
import time
from dataclasses import dataclass, field

import pytest

import tlstore
from tests.messages import user
from tlstore.scheduling import clock, leases

QUEUES = ("default", "slow")
MAX_ATTEMPTS = 3
TTL = 1000


@dataclass
class Model:
    queue: str = "default"
    priority: int = 0
    inputs: list = field(default_factory=list)  # when each unread input is due
    owed: bool = False  # a wake-up, or work that was admitted and not finished
    parked: bool = False
    timer: float | None = None
    retry: float | None = None
    attempt: int = 0
    last: str | None = None  # how the last attempt went wrong
    run: object = None
    expires: float = 0
    arrival: tuple | None = None

    def due_at(self, now):
        """When it is next ready, which is `now` at the latest if it is ready already."""
        if self.run is not None:
            return self.expires
        if self.retry is not None and self.retry > now:
            return self.retry
        return min([*self.inputs, *filter(None, [self.timer, self.owed and now])], default=None)

    def state(self, now):
        if self.run is not None and self.expires > now:
            return "running"
        if self.parked:
            return "parked"
        due_at = self.due_at(now)
        return None if due_at is None else "ready" if due_at <= now else "waiting"


class Simulation:
    def __init__(self, repo, seed):
        self.repo, self.rng, self.now, self.step = repo, random.Random(seed), 1e9, 0
        self.models = {repo.create(f"s{number}").id: Model() for number in range(5)}
        self.delivered = self.admitted = 0
        self.seen = set()

    def soon(self):
        return self.now + self.rng.uniform(1, 2000)

    def deliver(self, id, model):
        at = self.rng.choice([None, self.soon()])
        self.repo.inbox.deliver(id, user("work"), at=at)
        model.inputs.append(at or self.now)
        self.delivered += 1

    def assign(self, id, model):
        model.queue, model.priority = self.rng.choice(QUEUES), self.rng.randint(-1, 1)
        self.repo.queue.assign(id, queue=model.queue, priority=model.priority)

    def park(self, id, model):
        self.repo.queue.park(id, "a reason")
        model.parked = True

    def wake(self, id, model):
        self.repo.queue.wake(id)
        model.parked, model.retry, model.attempt, model.last, model.owed = False, None, 0, None, True

    def set_timer(self, id, model):
        model.timer = self.soon()
        self.repo.queue.wake(id, at=model.timer)

    def pass_time(self, *_):
        later = self.now + self.rng.choice([0.1, 1, 300, 1500])
        for model in self.models.values():
            if model.state(self.now) in ("waiting", "running") and model.state(later) == "ready":
                model.arrival = model.due_at(self.now), 0
        self.now = later

    def look(self, id, model):
        if model.run is None:
            self.repo.acquire(id, "admin").release()
            if model.timer is not None and model.timer <= self.now:
                model.timer, model.owed = None, True

    def take(self, *_):
        """As a worker does, alone in its process."""
        queues = self.rng.choice([QUEUES, QUEUES[:1], QUEUES[1:]])
        terms = leases.check_terms("worker", TTL + self.step)._replace(
            queues=queues, max_attempts=MAX_ATTEMPTS, alone=True
        )
        lease = leases.try_acquire_next(self.repo._access.database, terms)
        for id in self.ready(queues):
            model = self.models[id]
            if model.run is not None:
                model.run, model.owed, model.last = None, True, "died"
            if model.attempt >= MAX_ATTEMPTS and model.last is not None:
                model.parked = True
                self.seen.add("parked for dying")
                continue
            model.run, model.expires = tlstore.Execution(self.repo._access, lease), self.now + terms.ttl
            model.attempt, model.owed, model.retry = model.attempt + 1, False, None
            model.timer = model.timer if model.timer and model.timer > self.now else None
            assert (model.run.id, model.run.attempt) == (id, model.attempt)
            self.admit(model)
            return
        assert lease is None

    def admit(self, model):
        count = len(model.run.inbox.admit(model.run.load(model.run.id)))
        assert count == sum(at <= self.now for at in model.inputs)
        model.inputs = [at for at in model.inputs if at > self.now]
        self.admitted += count

    def release(self, id, model):
        if model.run is None:
            return
        run, ending = model.run, self.rng.choice(["done", "raised", "raised", "raised", "handed back", "cancelled"])
        model.run, model.arrival, model.owed = None, None, model.owed or ending != "done"
        if ending == "done":
            run.release()
            model.attempt, model.last = 0, None
        elif ending == "raised":
            run.__exit__(KeyError, KeyError(), None)
            model.last = "raised"
            if model.attempt >= MAX_ATTEMPTS:
                model.parked = True
                self.seen.add("parked for raising")
            elif model.attempt == 2 and not model.parked:
                model.retry = next(entry.due_at for entry in self.repo.queue.list() if entry.id == id)
                assert 0.375 <= model.retry - self.now <= 0.625
                self.seen.add("backoff")
        else:
            model.attempt, model.retry = max(model.attempt - 1, 0), self.soon() if ending == "handed back" else None
            if model.retry is None:
                run.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)
            else:
                run.release(retry_after=model.retry - self.now)

    def ready(self, queues=QUEUES):
        found = [id for id, model in self.models.items() if model.state(self.now) == "ready" and model.queue in queues]
        return sorted(found, key=lambda id: (-self.models[id].priority, self.models[id].arrival))

    def advance(self):
        self.step += 1
        steps = [self.deliver, self.assign, self.wake, self.set_timer, self.pass_time, self.pass_time, self.look]
        steps += [self.take] * 5 + [self.release] * 6 + [self.park] * (self.step % 3 == 0)
        self.rng.choice(steps)(*self.rng.choice(list(self.models.items())))
        for model in self.models.values():
            if model.run is not None:
                model.arrival = model.expires, 0
            else:
                model.arrival = (model.arrival or (self.now, self.step)) if model.state(self.now) == "ready" else None

    def check(self):
        states = {id: model.state(self.now) for id, model in self.models.items()}
        entries = self.repo.queue.list()
        assert {entry.id: entry.state for entry in entries} == {id: state for id, state in states.items() if state}
        assert [entry.id for entry in entries if entry.state == "ready"] == self.ready()
        for entry in entries:
            model = self.models[entry.id]
            assert (entry.queue, entry.priority, entry.attempt) == (model.queue, model.priority, model.attempt)
            assert entry.due_at == (model.due_at(self.now) if entry.state == "waiting" else None)
        stats = self.repo.stats()
        assert [stats.leased_sessions, stats.ready_sessions] == [
            [*states.values()].count(s) for s in ("running", "ready")
        ]
        # Work is never nowhere: each input has been admitted, or its session is in the queue.
        assert self.delivered - self.admitted == sum(len(self.repo.inbox.pending(entry.id)) for entry in entries)
        paged = self.repo.queue.list(limit=2)
        while len(paged) < len(entries):
            paged += self.repo.queue.list(limit=2, cursor=paged[-1]) or [None] * len(entries)
        assert paged == entries


@pytest.mark.parametrize("seed", range(int(os.environ.get("TLSTORE_EXAMPLES", 4))))
def test_every_transition_of_the_queue_agrees_with_the_model(seed, monkeypatch):
    with tlstore.open(":memory:") as repo:
        simulation = Simulation(repo, seed)
        monkeypatch.setattr(time, "time", lambda: simulation.now)
        monkeypatch.setattr(clock, "awake", lambda: simulation.now)
        for _ in range(1200):
            simulation.advance()
            simulation.check()
        assert repo.check() == []
    assert simulation.seen
