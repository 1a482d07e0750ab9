"""Hostile values against the value checks and the native code. `make asan` runs these too."""

import collections
import contextlib
import copy
import enum
import inspect
import itertools
import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tlstore
from tlstore import _fastmerge

text = st.text(st.characters() | st.sampled_from('\0\ud83d\ude00\uffff\u2028"\\'), max_size=8)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | text


def trees(leaves, keys=text):
    return st.recursive(leaves, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(keys, inner, max_size=4))


junk = trees(scalars | st.binary(max_size=2) | st.builds(object) | st.sets(st.none()), text | st.integers() | st.none())


def exact(value):
    """A form that compares equal only for the same types, values and key order."""
    if isinstance(value, dict):
        return [("key", key, exact(item)) for key, item in value.items()], "dict"
    if isinstance(value, list):
        return [exact(item) for item in value], "list"
    return type(value), repr(value) if isinstance(value, float) else value


@settings(max_examples=300)
@given(trees(scalars), text.filter(bool))
def test_any_json_value_and_any_name_come_back_exactly(value, name):
    with tlstore.open(":memory:", cache_bytes=0) as repo:
        repo.create(name, metadata={name: value})
        repo.rename(name, name)
        repo.durable(name).commit_turn(name, [{"value": value}, tlstore.Message({name: value}, id=name)])
        session = repo.load(name)
        assert exact([message.to_dict() for message in session.messages]) == exact([{"value": value}, {name: value}])
        assert exact(session.metadata) == exact({name: value})
        assert {session.id, session.title, session.messages[1].id, session.messages[1].turn_id} == {name}
        assert [summary.id for summary in repo.list(prefix=name[:1])] == [name]


@settings(max_examples=300)
@given(junk)
def test_a_value_that_may_not_be_json_is_stored_exactly_or_refused(value):
    with tlstore.open(":memory:") as repo:
        chat, expected = repo.durable("chat"), []
        with contextlib.suppress(tlstore.InvalidInput):
            chat.append([{"good": 1}, {"value": value}])
            expected = [{"good": 1}, {"value": value}]
        assert exact(chat.read_messages(repair=False)) == exact(expected)


def cyclic():
    value = []
    value += [value, value]
    return value


def nested(depth, wrap=lambda inner: [inner]):
    value = None
    for _ in range(depth):
        value = wrap(value)
    return value


class Endless:
    def model_dump(self, **_):
        return {"again": self}


class Broken:
    def model_dump(self, **_):
        raise RuntimeError("no")


HOSTILE = {
    "cyclic": cyclic,
    "deep lists": lambda: nested(50_000),
    "deep dicts": lambda: nested(50_000, lambda inner: {"k": inner}),
    "deep tuples": lambda: nested(5_000, lambda inner: (inner,)),
    "a model that dumps itself": Endless,
    "a model that fails": Broken,
    "a huge integer": lambda: 10**5000,
}


def save_with(field):
    def write(repo, value):
        session = repo.load("chat")
        session.messages.append({"v": value}) if field == "messages" else session.metadata.update(v=value)
        repo.save(session)

    return write


WRITES = {
    "message": lambda repo, value: tlstore.Message({"v": value}),
    "turn": lambda repo, value: repo.durable("chat").commit_turn("t", [{"v": value}]),
    "saved message": save_with("messages"),
    "saved metadata": save_with("metadata"),
    "created metadata": lambda repo, value: repo.create("new", metadata={"v": value}),
    "tasks": lambda repo, value: repo.tasks.set("chat", [value], 1),
    "question": lambda repo, value: repo.questions.ask("chat", "q", value),
    "inbox": lambda repo, value: repo.inbox.deliver("chat", {"v": value}),
    "usage": lambda repo, value: repo.usage.append("chat", {"v": value}),
    "state": lambda repo, value: repo.state.set("app", "key", value),
    "title": lambda repo, value: repo.rename("chat", value),
    "id": lambda repo, value: repo.durable(value),
    "limit": lambda repo, value: repo.list(limit=value),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("shape", HOSTILE)
def test_a_hostile_value_gets_an_error_and_writes_nothing(shape, write):
    with tlstore.open(":memory:", policy=tlstore.PersistencePolicy(redact_secrets=True)) as repo:
        before = repo.create("chat").revision
        with pytest.raises(tlstore.InvalidInput):
            WRITES[write](repo, HOSTILE[shape]())
        assert [summary.revision for summary in repo.list()] == [before]


def test_subclasses_are_stored_as_their_plain_values():
    role = enum.StrEnum("Role", {"USER": "user"}).USER
    body = collections.OrderedDict(role=role, n=enum.IntEnum("Level", "LOW").LOW, pair=(1, math.inf))
    assert exact(tlstore.Message(body).to_dict()) == exact({"role": "user", "n": 1, "pair": [1, math.inf]})


def test_a_model_that_changes_its_container_while_it_is_dumped_cannot_crash():
    class Meddler:
        def model_dump(self, **_):
            items.clear()
            body.clear()
            return {}

    items = [Meddler() for _ in range(100)]
    body = {"items": items, **{str(number): [number] for number in range(100)}}
    assert tlstore.Message(body).to_dict()["items"] == [{}] * 100


def arrays(items):
    return st.lists(items, min_size=1, max_size=2).map(json.dumps)


def message(id, position):
    return tlstore.Message({"id": id}, id=id)._with(position=position)


# Few keys and shared objects, so that arguments overlap as real ones do.
MESSAGES = [message(id, position) for id in "abc" for position in (0, 64, 128)]
logs = st.lists(st.sampled_from(MESSAGES), max_size=5) | st.lists(st.sampled_from([*MESSAGES, None, {}]), max_size=5)
keys = st.sampled_from("ab")
dicts = st.dictionaries(keys, trees(scalars, keys) | junk)
numbers = st.sampled_from([0, 1, 2] * 4 + [-1, 6, 2**62, -(2**63), 2**64])
decoders = st.just(json.loads)
cells = st.sampled_from([b"{}", b'{"a":1}', b"[]", b"{", {}, None])
rows = st.tuples(numbers, cells, numbers) | st.tuples(numbers, cells, numbers, numbers, numbers, text, scalars, text)

ARGUMENTS = {
    "bodies": (logs,),
    "checked": (junk, text, st.integers(-1, 1000)),
    "copy_tree": (junk,),
    "decode_arrays": (
        st.just(tlstore.Message),
        arrays(numbers),
        arrays(st.sampled_from([{}, {"a": 1}, None, []])),
        decoders,
    ),
    "decode_rows": (st.just(tlstore.Message), st.lists(rows | junk, max_size=2), decoders, decoders),
    "diff": (logs, numbers, logs),
    "footprint": (junk,),
    "merge": (dicts, dicts, dicts),
    "patch": (dicts, dicts, dicts),
    "plain_entries": (st.lists(dicts | junk, max_size=2), st.just(tuple), st.just(repr), st.integers(-1, 1000)),
    "same": (junk, junk),
    "swap": (logs, numbers, logs, logs),
    "too_large": (text, numbers),
    "total_size": (logs,),
    "unwrapped": (logs,),
}
CHANGE_THEIR_FIRST_ARGUMENT = {"patch", "swap"}
REFUSALS = (TypeError, ValueError, IndexError, OverflowError, tlstore.InvalidInput)
NATIVE = [name for name, value in vars(_fastmerge).items() if inspect.isroutine(value) and name[0] != "_"]


@pytest.mark.parametrize("name", NATIVE)
def test_a_native_function_runs_on_hostile_arguments_and_changes_only_its_own(name):
    returned = []

    @settings(max_examples=200)
    @given(st.tuples(*ARGUMENTS[name]))
    def run(arguments):
        kept = arguments[name in CHANGE_THEIR_FIRST_ARGUMENT :]
        before = exact(list(kept))
        with contextlib.suppress(*REFUSALS):
            returned.append(getattr(_fastmerge, name)(*arguments))
        assert exact(list(kept)) == before

    run()
    assert len(returned) >= 10


@pytest.mark.parametrize("name", NATIVE)
def test_a_native_function_survives_every_mix_of_wrong_types(name):
    kinds = (None, 1, "a", [], [None], [MESSAGES[1]], {"a": 1}, dict)
    returned = []
    for arguments in itertools.product(kinds, repeat=len(ARGUMENTS[name])):
        with contextlib.suppress(*REFUSALS):
            returned.append(getattr(_fastmerge, name)(*map(copy.copy, arguments)))
    assert returned


@pytest.mark.parametrize("name", ["bodies", "total_size"])
def test_none_is_not_read_as_a_message(name):
    with pytest.raises(TypeError):
        getattr(_fastmerge, name)([None])
