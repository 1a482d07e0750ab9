"""The snapshot machine with leases, an inbox, waits, questions and the queue on its main session.

While a run holds the session, every inherited rule goes through that run. Set TLSTORE_EXAMPLES for a longer test.
"""

import contextlib
import os
import random
import time
from dataclasses import dataclass, field
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule, run_state_machine_as_test

import tlstore
from tests.transcript.machine import Abandon, SnapshotMachine, ids, number_of, pick, places, sides, slots
from tests.transcript.oracle import View
from tlstore.scheduling import clock

CHILDREN = ("child 1", "child 2")
POLICIES = ("all", "any", "first_error")
ENDINGS = ("done", "done", "failed", "failed", "handed back", "cancelled")
children = st.sampled_from(CHILDREN)
flags = st.booleans()


@dataclass(eq=False)
class Hold:
    """A question, or with `children` a wait."""

    has_deadline: bool
    holds_call: bool = False
    children: tuple = ()
    policy: str = "all"
    state: str = "pending"
    overdue: bool = False

    def is_spent(self):
        return self.state == "claimed" or (self.state == "pending" and self.overdue)


@dataclass
class Control:
    """What the control plane of one lifetime should hold."""

    receipts: dict = field(default_factory=dict)
    unread: list = field(default_factory=list)  # of [body, wakes]
    delayed: list = field(default_factory=list)  # the bodies of unread input that is not due yet
    questions: dict = field(default_factory=dict)
    wait: Hold | None = None
    outcomes: dict = field(default_factory=lambda: dict.fromkeys(CHILDREN))
    owed_a_run: bool = False
    may_be_woken: bool = False
    deferred: bool = False  # the last run ended with a hold outstanding, so what it saw need not wake another
    attempt: int = 0
    epoch: int = 0
    parked: bool = False
    backing_off: bool = False
    timer: bool = False

    def holds(self):
        return [*self.questions.values(), *filter(None, [self.wait])]

    def satisfies(self, wait):
        outcomes = [self.outcomes[child] for child in wait.children]
        return {"all": all(outcomes), "any": any(outcomes), "first_error": all(outcomes) or "error" in outcomes}[
            wait.policy
        ]

    def due(self):
        return [item for item in self.unread if item[0] not in self.delayed]

    def is_held_back(self):
        return self.parked or self.backing_off

    def awaits_a_time(self):
        deadline = any(hold.state == "pending" and hold.has_deadline for hold in self.holds())
        return deadline or self.timer or any(wakes for body, wakes in self.unread if body in self.delayed)

    def has_work(self):
        return any(wakes for _, wakes in self.due()) or any(hold.state == "answered" for hold in self.holds())

    def is_overdue(self):
        return any(hold.state == "pending" and hold.overdue for hold in self.holds())

    def must_be_ready(self):
        deferred = self.deferred and any(hold.state == "pending" for hold in self.holds())
        return self.owed_a_run or self.is_overdue() or (self.has_work() and not deferred)

    def may_be_ready(self):
        return self.owed_a_run or self.may_be_woken or self.is_overdue() or self.has_work()


class ControlMachine(SnapshotMachine):
    def __init__(self):
        super().__init__()
        self.outside, self.run, self.ended, self.skipped = self.repos, None, [], 0
        start = time.time()
        self.stack.enter_context(mock.patch("time.time", lambda: start + self.skipped))
        self.stack.enter_context(mock.patch.object(clock, "awake", lambda: self.skipped))
        self.new_lifetime()

    @initialize(seed=st.integers(0, 1 << 32))
    def begin_with_a_burst(self, seed):
        self.burst(seed)

    def new_lifetime(self):
        self.control, self.expired = Control(), False
        for child in CHILDREN:
            self.outside[0].create(child, parent_id="main")

    def deadline(self, hold):
        return time.time() + 10_000 if hold.has_deadline else None

    # Leases

    def begin(self, run, serving):
        control = self.control
        self.serving, self.found = serving, (control.owed_a_run or self.run is not None, control.may_be_woken)
        self.was_deferred = control.deferred
        self.was_ready = self.run is not None or control.must_be_ready()
        control.backing_off &= not (self.run and self.expired)
        self.maybe_ready = control.may_be_ready()
        self.drop_run()
        assert (run.id, run.attempt) == ("main", control.attempt + 1)
        assert run.epoch > control.epoch
        assert (run.inherited_child_wait is None) == (control.wait is None)
        control.attempt, control.epoch = run.attempt, run.epoch
        control.owed_a_run = control.may_be_woken = control.deferred = False
        self.lapsed = [hold for hold in control.holds() if hold.is_spent()]
        self.stack.callback(run.release)
        self.run, self.repos, self.expired = run, [run, run], False
        self.stored["main"].saved_by_run = True
        for old in self.ended[-3:]:
            with pytest.raises((tlstore.Fenced, tlstore.SessionDeleted)):
                old.rename("main", "From a run that has ended")
            old.release()

    def drop_run(self):
        self.ended += filter(None, [self.run])
        self.run, self.repos = None, self.outside
        self.stored["main"].saved_by_run = False

    def note_work_taken(self):
        self.was_ready = self.serving = True

    @rule(side=sides, force=flags)
    def acquire(self, side, force):
        if self.run is not None and not self.expired and not force:
            with pytest.raises(tlstore.SessionBusy):
                self.outside[side].acquire("main", "refused")
        else:
            self.begin(self.outside[side].acquire("main", "run", ttl=10_000, force=force), serving=False)

    @rule(side=sides)
    def acquire_next(self, side):
        run = self.outside[side].acquire_next("worker", ttl=10_000)
        self.check_readiness(run is not None)
        if run is not None:
            self.begin(run, serving=True)

    @precondition(lambda self: self.run)
    @rule(ending=st.sampled_from(ENDINGS))
    def release(self, ending):
        control = self.control
        if ending == "cancelled":
            self.run.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)
        else:
            self.run.release(failed=ending == "failed", retry_after=100 if ending == "handed back" else None)
        self.drop_run()
        uncounted = max(control.attempt - 1, 0)
        if ending == "handed back":
            control.attempt, control.owed_a_run, control.backing_off = uncounted, True, True
        elif not self.serving:
            control.owed_a_run |= self.found[0]
            control.may_be_woken |= self.found[1]
            control.attempt, control.deferred = uncounted, self.was_deferred or not self.was_ready
        elif ending != "done":
            # Work that a hold had deferred may or may not count as work that the run was given.
            had_work = self.was_ready or (self.maybe_ready and self.is_retried())
            control.owed_a_run |= had_work
            control.may_be_woken |= self.maybe_ready
            control.backing_off = had_work and ending == "failed" and control.attempt > 1 and not control.parked
            control.attempt = control.attempt if ending == "failed" else uncounted
        else:
            control.backing_off = False
            spent = [hold for hold in control.holds() if hold in self.lapsed or hold.state == "claimed"]
            control.questions = {id: hold for id, hold in control.questions.items() if hold not in spent}
            control.wait = None if control.wait in spent else control.wait
            control.attempt, control.deferred = 0, True

    @rule(worker_dies=flags)
    def time_passes(self, worker_dies):
        self.skipped += 20_000
        self.expired = True
        control = self.control
        control.owed_a_run |= control.timer
        control.deferred &= not any(wakes for body, wakes in control.unread if body in control.delayed)
        control.timer, control.backing_off, control.delayed = False, False, []
        for hold in self.control.holds():
            hold.overdue = hold.has_deadline
        if worker_dies and self.run is not None:
            self.drop_run()
            self.control.owed_a_run = True

    @precondition(lambda self: self.run)
    @rule(side=sides)
    def write_from_outside(self, side):
        chat, body = self.outside[side].durable("main"), self.body()
        if not self.expired:
            with pytest.raises(tlstore.SessionBusy):
                chat.append([body])
            return
        chat.append([body])
        self.stored["main"].add(body)
        assert self.run.interrupted
        self.drop_run()
        self.control.owed_a_run = True

    # The queue

    @rule(side=sides)
    def park(self, side):
        self.outside[side].queue.park("main", "a reason")
        self.control.parked = True

    @rule(side=sides, later=flags)
    def wake(self, side, later):
        control = self.control
        self.outside[side].queue.wake("main", at=time.time() + 10_000 if later else None)
        if not later:
            control.parked, control.backing_off, control.attempt, control.owed_a_run = False, False, 0, True
        control.timer |= later

    # The inbox

    @rule(side=sides, wake=flags)
    def deliver_for_later(self, side, wake):
        body = self.body()
        terms = {"message_id": f"input {body['n']}", "wake": wake, "at": time.time() + 10_000}
        self.control.receipts[self.outside[side].inbox.deliver("main", body, **terms)] = body
        self.control.unread.append([body, wake])
        self.control.delayed.append(body)

    @rule(side=sides, wake=flags)
    def deliver(self, side, wake):
        body = self.body()
        receipt = self.outside[side].inbox.deliver("main", body, message_id=f"input {body['n']}", wake=wake)
        self.control.receipts[receipt] = body
        self.control.unread.append([body, wake])
        if wake:
            self.check_woken()

    @precondition(lambda self: self.control.receipts)
    @rule(side=sides, place=places, cancel=flags)
    def deliver_again_or_cancel(self, side, place, cancel):
        inbox, control = self.outside[side].inbox, self.control
        receipt, body = pick(list(control.receipts.items()), place)
        if cancel:
            remaining = [item for item in control.unread if item[0] != body]
            assert inbox.cancel("main", receipt) == (remaining != control.unread)
            control.unread = remaining
        assert inbox.deliver("main", body, message_id=receipt.message_id) == receipt
        with pytest.raises(tlstore.Conflict):
            inbox.deliver("main", self.body(), message_id=receipt.message_id)

    @rule(slot=slots, side=sides)
    def admit(self, slot, side):
        if self.held[slot].session.id != "main":
            self.load(slot, side, "main")
        held, stored, control = self.held[slot], self.stored["main"], self.control
        ours = View.of(held.session)
        if refusal := stored.refusal(held.base, ours):
            with pytest.raises(refusal):
                self.repos[side].inbox.admit(held.session)
            self.load(slot, side, "main")
            return
        admitted = self.repos[side].inbox.admit(held.session)
        self.serving = True
        assert [message.to_dict() for message in admitted] == [body for body, _ in control.due()]
        forgotten = stored.save(held.base, ours, True).forgotten
        for body, _ in control.due():
            stored.add(body)
            self.note_work_taken()
        control.unread = [item for item in control.unread if item[0] in control.delayed]
        held.base = stored.base(forgotten)
        self.check_snapshot(held)

    # Questions

    @rule(side=sides, has_deadline=flags, holds_call=flags)
    def ask(self, side, has_deadline, holds_call):
        id, hold = f"question {next(self.numbers)}", Hold(has_deadline, holds_call)
        terms = {"call_id": id if holds_call else None, "deadline": self.deadline(hold)}
        assert [self.repos[side].questions.ask("main", id, "May I?", **terms) for _ in range(2)] == [True, False]
        self.control.questions[id] = hold

    @precondition(lambda self: self.control.questions)
    @rule(side=sides, place=places, action=st.sampled_from(["answer", "answer", "claim", "claim", "cancel"]))
    def use_question(self, side, place, action):
        id, hold = pick(list(self.control.questions.items()), place)
        if action == "cancel":
            assert self.outside[side].questions.cancel("main", id)
            del self.control.questions[id]
        elif action == "claim":
            assert self.repos[side].questions.claim("main", id) == ("yes" if hold.state == "answered" else None)
            if hold.state == "answered":
                hold.state = "claimed"
                self.note_work_taken()
                if not hold.holds_call:
                    del self.control.questions[id]
        elif hold.state != "pending":
            assert not self.outside[side].questions.answer("main", id, "too late")
        elif hold.overdue:
            with pytest.raises(tlstore.Conflict):
                self.outside[side].questions.answer("main", id, "too late")
        else:
            assert self.outside[side].questions.answer("main", id, "yes")
            hold.state = "answered"
            self.check_woken()

    # Children

    @rule(
        side=sides,
        awaited=st.lists(children, min_size=1, unique=True),
        policy=st.sampled_from(POLICIES),
        has_deadline=flags,
        holds_call=flags,
    )
    def wait(self, side, awaited, policy, has_deadline, holds_call):
        hold = Hold(has_deadline, holds_call, tuple(awaited), policy)
        terms = {"call_id": "wait" if holds_call else None, "deadline": self.deadline(hold)}
        armed = self.repos[side].children.wait("main", awaited, policy, **terms)
        assert armed != self.control.satisfies(hold)
        if armed:
            self.control.wait = hold

    @rule(side=sides, child=children, status=st.sampled_from(["completed", "error"]), reports=flags)
    def finish(self, side, child, status, reports):
        control, repo, report = self.control, self.outside[side], self.body() if reports else None
        if control.outcomes[child] is not None:
            assert not repo.children.finish(child, control.outcomes[child], report)
            return
        assert repo.children.finish(child, status, report)
        control.outcomes[child] = status
        awaited = control.wait is not None and child in control.wait.children
        ends = awaited and control.satisfies(control.wait)
        if reports:
            control.unread.append([report, ends or not awaited])
        if ends:
            control.wait = None
            control.owed_a_run |= not reports
            self.check_woken()

    @rule(side=sides, child=children)
    def reopen(self, side, child):
        inbox = self.outside[side].inbox
        inbox.cancel(child, inbox.deliver(child, self.body()))
        self.control.outcomes[child] = None

    @rule(seed=st.integers(0, 1 << 32))
    def burst(self, seed):
        """Many control-plane steps in a row, since the inherited rules would otherwise crowd their sequences out."""
        choose = random.Random(seed).choice

        def flag():
            return choose([False, True])

        for _ in range(40):
            side, child = choose([0, 1]), choose(CHILDREN)
            steps = [
                (self.acquire, side, flag()),
                (self.acquire_next, side),
                (self.deliver, side, flag()),
                (self.admit, 0, side),
                (self.wait, side, choose([[child], CHILDREN]), choose(POLICIES), flag(), flag()),
                (self.finish, side, child, choose(["completed", "error"]), flag()),
                (self.reopen, side, child),
                (self.time_passes, flag()),
                choose([(self.park, side), (self.wake, side, False), (self.wake, side, True)]),
                (self.deliver_for_later, side, flag()),
            ]
            if self.run is not None:
                steps += [(self.release, choose(ENDINGS))] * 3
            if self.control.questions:
                steps += [(self.use_question, side, 0, action) for action in ("answer", "claim", "cancel")]
            else:
                steps.append((self.ask, side, flag(), flag()))
            step, *arguments = choose(steps)
            step(*arguments)
            self.the_control_plane_matches_the_oracle()
            self.delivered_work_is_never_nowhere()
        assert self.outside[0].check() == []

    # Inherited rules that reach the control plane

    @rule(side=sides, id=ids, place=places)
    def rewind(self, side, id, place):
        super().rewind(side, id, place)
        # The oracle does not know where each hold was made, so a rewind may drop any but must add none.
        control, session = self.control, self.outside[0].load_control_plane("main")
        if id == "main":
            control.questions = {question.id: control.questions[question.id] for question in session.questions}
            control.wait = session.child_wait and control.wait

    @rule(side=sides, id=st.sampled_from(("other", "other", "main")))
    def recreate(self, side, id):
        if id == "main" and self.run is not None:
            self.release("done")
        super().recreate(side, id)
        if id == "main":
            self.new_lifetime()

    # Checks

    def is_ready(self):
        with contextlib.suppress(Abandon), self.outside[0].transaction():
            if run := self.outside[0].acquire_next("probe"):
                run.release()
            raise Abandon
        return run is not None

    def is_retried(self):
        entries = self.outside[0].queue.list(state="waiting")
        return any(entry.due_at < time.time() + 1000 for entry in entries)

    def check_woken(self):
        assert self.run is not None or self.control.is_held_back() or self.is_ready()

    @invariant()
    def delivered_work_is_never_nowhere(self):
        control, repo = self.control, self.outside[1]
        state = {entry.id: entry.state for entry in repo.queue.list()}.get("main")
        if self.run is not None and not self.expired:
            assert state == "running"
        elif control.parked:
            assert state == "parked"
        elif self.is_ready():
            assert state == "ready"
        elif control.backing_off or control.awaits_a_time():
            assert state == "waiting"
        else:
            held = any(hold.state == "pending" for hold in control.holds())
            assert state is None
            assert not control.owed_a_run and (held or not control.has_work())

    def check_readiness(self, ready):
        if self.run is not None:
            assert ready == (self.expired and not self.control.parked)
        elif self.control.is_held_back():
            assert not ready
        else:
            assert self.control.must_be_ready() <= ready <= self.control.may_be_ready()

    @invariant()
    def the_control_plane_matches_the_oracle(self):
        control, repo = self.control, self.outside[1]
        session = repo.load_control_plane("main")
        unread = [[number_of(item.message), item.wake] for item in repo.inbox.pending("main")]
        assert unread == [[body["n"], wakes] for body, wakes in control.unread]
        assert [(each.id, each.state) for each in session.questions] == [
            (id, hold.state) for id, hold in control.questions.items()
        ]
        stored, expected = session.child_wait, control.wait
        assert (stored and (tuple(stored.child_ids), stored.policy)) == (
            expected and (expected.children, expected.policy)
        )
        assert repo.children.outcomes("main") == control.outcomes
        self.check_readiness(self.is_ready())


def test_leases_input_waits_and_questions_agree_with_the_oracle():
    examples = int(os.environ.get("TLSTORE_EXAMPLES", 25))
    run_state_machine_as_test(ControlMachine, settings=settings(max_examples=examples, stateful_step_count=50))
