"""Whatever the input, an import raises nothing and leaves a store that works."""

import copy
import io
import json
import tempfile
from functools import cache
from pathlib import Path
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

import tlstore
from tests.messages import user
from tests.transfer import programs, samples
from tlstore import transfer
from tlstore.transfer.scanning import Scanner

scalars = st.sampled_from([None, True, 0, -1, 64, 1 << 70, 1e300, float("nan"), "", "main", "\ud800", "x" * 2000])
values = st.recursive(
    scalars | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@cache
def entries_by_kind():
    with tlstore.open(":memory:") as store:
        samples.fill(store)
        return [samples.lines_of(samples.exported(store)), samples.CLAUDE, samples.CODEX, samples.CHATS, samples.PLAIN]


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def import_and_use(raw):
    with tempfile.TemporaryDirectory() as folder, tlstore.open(":memory:") as store:
        Path(folder, "in.jsonl").write_bytes(raw)
        imported = transfer.import_paths(store, Path(folder, "in.jsonl"))
        assert imported.sessions == len(store.list())
        assert imported.sessions or imported.left_out or b"tlstore-export" in raw or raw.strip() == b"[]"
        assert store.check() == []
        assert transfer.export(store, io.BytesIO()).damaged == []
        transfer.export(store, io.BytesIO(), format="markdown")
        for one in store.list():
            chat = store.durable(one.id)
            chat.session().to_dict()
            chat.read_messages()
            chat.append([user("More")])
        store.usage.totals()


@settings(max_examples=300)
@given(st.data())
def test_an_export_with_any_value_changed_imports_soundly_or_is_reported(data):
    entries = copy.deepcopy(data.draw(st.sampled_from([0, 0, 0, 1, 2, 3, 4]).map(lambda kind: entries_by_kind()[kind])))
    spots = list(places(entries))
    node, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    if data.draw(st.integers(0, 4)):
        node[key] = data.draw(values)
    else:
        del node[key]
    import_and_use("".join(json.dumps(entry) + "\n" for entry in entries).encode())


@settings(max_examples=150)
@given(st.sampled_from([programs.ClaudeCode, programs.Codex, programs.ChatGPT]), st.integers(0, 20), st.data())
def test_a_tree_with_any_value_changed_imports_soundly_or_is_reported(program, seed, data):
    source, random = program(), Random(seed)
    for _ in range(4):
        source.step(random)
    entries = samples.lines_of(next(iter(source.files().values())))
    spots = list(places(entries))
    node, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    node[key] = data.draw(values | st.sampled_from([other[name] for other, name in spots if type(other[name]) is str]))
    import_and_use("".join(json.dumps(entry) + "\n" for entry in entries).encode())


def test_contradictory_export_rows_import_soundly_or_are_reported():
    entries = copy.deepcopy(entries_by_kind()[0])
    for node, key in places(entries):
        if type(stored := node[key]) is int or key in ("turn_id", "state"):
            for node[key] in (stored + 1, stored - 1) if type(stored) is int else ("t1", "applied"):
                import_and_use("".join(json.dumps(entry) + "\n" for entry in entries).encode())
            node[key] = stored


@settings(max_examples=150)
@given(
    st.integers(0, 4),
    st.booleans(),
    st.floats(0, 1),
    st.integers(0, 40),
    st.binary(max_size=4) | st.sampled_from([b'"', b"]", b"{", b"\n", b"\\"]),
)
def test_a_file_with_any_bytes_changed_imports_soundly_or_is_reported(kind, as_list, where, removed, added):
    entries = entries_by_kind()[kind]
    raw = (json.dumps(entries, indent=1) if as_list else "\n".join(map(json.dumps, entries))).encode()
    start = int(len(raw) * where)
    import_and_use(raw[:start] + added + raw[start + removed :])


@given(st.lists(values | st.text('"\\[]{},: \n')), st.sampled_from([None, 1]), st.integers(0, 60))
def test_the_scanner_finds_the_same_values_wherever_its_buffer_ends(items, indent, cut):
    raw = json.dumps(items, indent=indent).encode()
    scanner = Scanner(io.BytesIO(raw[cut:]).read, raw[:cut], 1)
    assert scanner.peek() == b"["
    assert json.dumps([json.loads(scanner.value()) for _ in scanner.elements()]) == json.dumps(items)
    assert (scanner.peek(), scanner.line) == (b"", raw.count(b"\n") + 1)
