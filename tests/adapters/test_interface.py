"""An adapter's mistakes get a clear error, and leave the store as it was."""

import pytest

from tlstore import InvalidInput, NotFound
from tlstore.adapters.interface import Backend

HELLO = {"role": "user", "content": "Hello"}


@pytest.fixture
def backend(repo):
    """Two sessions, which must be whole and unchanged after the test."""
    backend = Backend(repo)
    for id in ("chat", "other"):
        entries = [backend.encode(HELLO, f"{id}-1"), backend.encode(HELLO, f"{id}-2")]
        backend.write(lambda store, id=id, entries=entries: store.open(id).append(entries))

    def contents():
        return [repo.load(each.id).to_dict() for each in repo.list()], repo.records.scan("chat", "space")

    before = contents()
    yield backend
    assert contents() == before
    assert backend.read(lambda store: store.state("app")) == {}
    assert repo.check() == []


def cases(**named):
    return pytest.mark.parametrize("use", named.values(), ids=named)


CHANGES = {
    "open": lambda backend, store, session: store.open("new"),
    "set_state": lambda backend, store, session: store.set_state("app", backend.encode_values({"a": 1})),
    "append": lambda backend, store, session: session.append(backend.encode_all([HELLO])),
    "clear": lambda backend, store, session: session.clear(),
    "supersede": lambda backend, store, session: session.supersede([], backend.encode_all([HELLO])),
    "end_at": lambda backend, store, session: session.end_at(None),
    "remove_metadata": lambda backend, store, session: session.remove_metadata(["a"]),
    "rename": lambda backend, store, session: session.rename("Title", generated=False),
    "set_metadata": lambda backend, store, session: session.set_metadata(backend.encode_values({"a": 1})),
    "child": lambda backend, store, session: session.child("new"),
    "put": lambda backend, store, session: session.records.put("space", [("key", b"value")]),
}


@cases(
    **CHANGES,
    find=lambda backend, store, session: store.find("chat"),
    bodies=lambda backend, store, session: session.bodies(),
    metadata=lambda backend, store, session: session.metadata(),
    get=lambda backend, store, session: session.records.get("space", "key"),
)
def test_a_session_kept_past_its_transaction_is_refused(backend, use):
    store, session, _ = backend.write(lambda store: (store, found := store.find("chat"), found.records))
    with pytest.raises(InvalidInput, match="after its transaction ended"):
        use(backend, store, session)
    with pytest.raises(InvalidInput, match="after its transaction ended"):
        backend.write(lambda _: use(backend, store, session))


@cases(**CHANGES)
def test_a_change_in_a_read_is_refused(backend, use):
    with pytest.raises(InvalidInput, match="in a read"):
        backend.read(lambda store: use(backend, store, store.find("chat")))


@cases(
    plain_message=lambda backend, store, session: session.append([HELLO]),
    one_entry=lambda backend, store, session: session.append(backend.encode(HELLO)),
    plain_unseen=lambda backend, store, session: session.unseen([HELLO]),
    stored_id=lambda backend, store, session: session.append([backend.encode(HELLO, "chat-1")]),
    repeated_id=lambda backend, store, session: session.append(session.unseen([backend.encode(HELLO, "new")]) * 2),
    plain_metadata=lambda backend, store, session: session.set_metadata({"a": "text"}),
    bytes_metadata=lambda backend, store, session: session.set_metadata({"a": b"{"}),
    plain_state=lambda backend, store, session: store.set_state("app", {"a": "text"}),
    list_of_values=lambda backend, store, session: backend.encode_values([1]),
    text_record=lambda backend, store, session: session.records.put("space", [("key", "text")]),
    dict_of_records=lambda backend, store, session: session.records.put("space", {"ab": b"value"}),
    empty_space=lambda backend, store, session: session.records.put("", [("key", b"value")]),
    one_key=lambda backend, store, session: session.records.remove("space", "key"),
    remove_a_body=lambda backend, store, session: session.remove([HELLO]),
    supersede_the_start=lambda backend, store, session: session.supersede(session.messages()[:1], []),
    edit_without_with=lambda backend, store, session: session.edit().append(backend.encode_all([HELLO])),
    negative_tail=lambda backend, store, session: session.tail(-1),
    text_limit=lambda backend, store, session: session.bodies("2"),
    text_time=lambda backend, store, session: store.open("new", created_at="now"),
    generator=lambda backend, store, session: (session.clear() for _ in range(1)),
)
def test_a_wrong_argument_is_refused(backend, use):
    with pytest.raises(InvalidInput):
        backend.write(lambda store: use(backend, store, store.find("chat")))


def test_an_async_body_is_refused(backend):
    async def body(store):
        store.open("new")

    with pytest.raises(InvalidInput, match="cannot be async"):
        backend.write(body)


def test_another_sessions_message_removes_nothing(backend):
    with pytest.raises(NotFound, match="'chat' has no message 'other-1'"):
        backend.write(lambda store: store.find("chat").remove(store.find("other").messages()))
