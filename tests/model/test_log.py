"""A log of several chunks behaves as a plain list does, and a snapshot of one saves as a short one does."""

import pickle
import random

import pytest

import tlstore
from tests.messages import user
from tlstore import InvalidInput, Message
from tlstore._fastmerge import Log, diff
from tlstore.model.merge import Content, carry_messages, changes
from tlstore.model.transcript import Transcript

STORED = [Message({}, id=f"m{n}")._with(position=4 * n) for n in range(1, 1100)]


def objects(messages):
    return list(map(id, messages))


def somewhere(rng, length):
    """Mostly beside the edge of a chunk or of the list."""
    return max(0, min(length - 1, rng.choice([0, 256, 512, length, rng.randrange(length)]) + rng.randint(-2, 1)))


def altered(rng, messages):
    live = messages[:]
    for _ in range(rng.randrange(4)):
        at = somewhere(rng, len(live))
        match rng.randrange(6):
            case 0:
                live[at] = live[at].replace(edited=True)
            case 1:
                del live[at : at + rng.choice([1, 256])]
            case 2:
                live[at:at] = [Message({}) for _ in range(rng.choice([1, 600]))]
            case 3:
                live.insert(somewhere(rng, len(live)), live.pop(at))
            case _:
                live.append(Message({}))
    return live


def outcome(compare, *arguments):
    try:
        return compare(*arguments)
    except InvalidInput as error:
        return str(error)


def test_changing_positions_gives_what_a_dict_of_them_would():
    rng, log, model = random.Random(1), Log(), {}
    for _ in range(200):
        start, size, removes = rng.randrange(1, 3000), rng.choice([1, 3, 700]), rng.random()
        positions = rng.sample(range(start, start + size + 50), size)
        delta = {at: None if rng.random() < removes else STORED[0]._with(position=at) for at in positions}
        earlier, before = log, log.to_list()
        log, model = log.changed(delta), {at: one for at, one in (model | delta).items() if one is not None}
        expected = [model[at] for at in sorted(model)]
        assert objects(log) == objects(expected) == objects(reversed(log))[::-1] and len(log) == len(expected)
        assert objects(earlier) == objects(before) and objects(log.to_list(start)) == objects(expected[start:])
        assert log.at(start) is model.get(start) and log.locate(start) == sum(at < start for at in model)
    assert log[300] is expected[300] and log[-1] is expected[-1]
    assert [one.position for one in pickle.loads(pickle.dumps(log))] == sorted(model)


def test_comparing_and_carrying_by_chunks_agree_with_whole_lists():
    rng, base = random.Random(2), Log(STORED)
    for _ in range(500):
        live = altered(rng, STORED)
        seen = base.capture(live)[0]
        assert objects(seen) == objects(live)
        assert outcome(changes, base, seen) == outcome(diff, STORED, len(STORED), live)
        stored = base.capture(altered(rng, STORED))[0]
        for _ in range(2):  # A hook that Ctrl-C interrupts runs again.
            carry_messages(live, Content((), {}, seen), Transcript(stored, len(stored), 0, 0))
            assert [one.id for one in live] == [one.id for one in stored]


@pytest.mark.parametrize("stored_copy", [True, False])
def test_a_repeat_of_an_id_from_far_away_is_refused(repo, stored_copy):
    repo.durable("chat").append([user(str(n)) for n in range(1000)])
    session = repo.load("chat")
    first = session.messages[0]
    session.messages.insert(900, first if stored_copy else Message(user("other"), id=first.id))
    with pytest.raises(InvalidInput, match=r"messages\[900\].*repeated"):
        repo.save(session)
    assert len(repo.load("chat").messages) == 1000


def test_a_long_snapshot_merges_and_archives_under_a_policy(path):
    secret = "sk-ant-api03-" + "a1B2" * 24
    with tlstore.open(path, policy=tlstore.PersistencePolicy(redact_secrets=True)) as repo:
        session = repo.create("chat")
        session.messages += [user(f"{n} {secret}") for n in range(1500)]
        repo.save(session)
        other = repo.load("chat")
        del other.messages[1000]
        repo.save(other)
        session.messages[1400] = session.messages[1400].replace(content="edited")
        repo.save(session)
        session.messages.insert(300, user("unsaved"))
        staged = session.copy()
        staged.archive(through=staged.messages[600].id, summary="Earlier.")
        repo.checkpoint_retrieval_window(session, staged)
        stored = repo.load("chat", cached=False).messages
        assert [(one.id, one.archived) for one in session.messages] == [(one.id, one.archived) for one in stored]
        assert staged == session and sum(one.archived for one in stored) == 601 and stored[601].is_summary
        assert [one.text for one in session.messages if secret not in one.text] == ["unsaved", "Earlier.", "edited"]
        assert not any(secret in one.text for one in stored)
