import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.model.histories import real_histories, seeded, trees
from tlstore.model.redaction import MASK, redact, redact_text, split_stream, stream_context

RANDOM = "Zq7x" * 10
KEY = "sk-" + "proj-" + RANDOM
BEGIN, END = (f"-----{edge} RSA PRIVATE" + " KEY-----" for edge in ("BEGIN", "END"))
PEM = "\n".join([BEGIN, *["Zq7x+/Ab" * 8] * 3, "Zq7x==", END])

# What comes before the secret, the secret, and what comes after.
CASES = [
    *[("", prefix + RANDOM, "") for prefix in ("sk-", "sk-ant-api03-", "ghp_", "xoxb-", "AIza", "sk_live_")],
    ("", "AKIA" + "ZQ7X" * 4, ""),
    ("", ".".join(["eyJ" + RANDOM, "eyJ" + RANDOM, RANDOM]), ""),
    ("", PEM, ""),
    ("", PEM.replace("\n", "\n    12\t"), ""),
    ("", PEM.replace("\n", "\nProc-Type: 4,ENCRYPTED\n\n", 1), ""),
    ("", BEGIN + "\n" + RANDOM, ""),
    ("line\\n", KEY, ""),
    ("?key%3D", KEY, "&x=1"),
    ("Bearer ", RANDOM, ""),
    ("Authorization: Basic ", "Zq7xZq7x", ""),
    ("postgres://app:", "Zq7x@!:Zq7x", "@db:5432/main"),
    ("DB_PASSWORD=", "Zq7x!", ""),
    ("aws_secret_access_key = ", RANDOM, ""),
    ('{"dbPassword": "', 'Zq7x \\" Zq7x', '"}'),
    ("{'api_key': '", "Zq7x", "'}"),
]
ORDINARY = [
    "task-list disk-usage max_tokens=4096",
    "risk-assessment-for-the-whole-quarter sk-learn-compatible-estimators",
    "export OPENAI_API_KEY=sk-...",
    "commit " + "3ea751c0" * 5,
    "the bearer responsibilities, https://example.com:8080/a@b and git@example.com:me/x.git",
    "password = get_password(); api_key=os.environ['API_KEY']; API_KEY=$OTHER; redis://app:${PASS}@db",
    f"A key begins with {BEGIN} and ends with {END}.",
]


def streamed(chunks):
    stored = tail = context = ""
    for chunk in chunks:
        safe, tail = split_stream(tail + chunk, context)
        stored, context = stored + safe, stream_context(context, safe)
        assert len(tail) < 5000
    return stored + redact_text(tail, context)


@pytest.mark.parametrize(("before", "secret", "after"), CASES)
def test_only_the_credential_is_masked(before, secret, after):
    masked = redact_text(f"use {before}{secret}{after} now")
    assert masked == f"use {before}{MASK}{after} now"
    assert redact_text(masked) is masked


@pytest.mark.parametrize("case", CASES)
def test_json_in_a_string_stays_valid(case):
    text = "".join(case).replace("line\\n", "line\n")
    masked = json.loads(redact_text(json.dumps({"text": "\n" + text, "n": 1})))
    assert masked == {"text": "\n" + redact_text(text), "n": 1}


@pytest.mark.parametrize("case", CASES)
def test_a_credential_is_masked_wherever_the_stream_splits(case):
    text = f"use {''.join(case)} now"
    expected = redact_text(text)
    assert streamed(text) == expected
    for cut in range(len(text)):
        assert streamed([text[:cut], text[cut:]]) == expected


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_text_is_untouched(text):
    assert redact_text(text) is text
    assert streamed(text) == text


def test_a_stream_holds_back_only_what_could_become_a_credential():
    for text in ("Hello wor", "Hello ", "your task", "项目", "see https://example.com/", "the password is"):
        assert split_stream(text) == (text, "")
    assert split_stream("use sk-pr") == ("use ", "sk-pr")


@pytest.mark.parametrize(
    "secret",
    ["sk-" + RANDOM * 500, PEM.replace("Zq7x==", "\\n".join(["Zq7x+/Ab" * 8] * 300))],
    ids=["token", "key"],
)
def test_a_long_credential_keeps_the_tail_short(secret):
    text = f"use {secret} now"
    assert streamed(text[n : n + 97] for n in range(0, len(text), 97)) == f"use {MASK} now"


@pytest.mark.parametrize("unit", ["sk-", "eyJ-", "://a:", BEGIN, "bearer ", "password=", "\\", "AKIA "])
def test_repeated_prefixes_hide_no_credential(unit):
    assert RANDOM not in redact_text(unit * (200_000 // len(unit)) + "; " + KEY)


def test_a_key_listed_line_by_line_is_masked_but_a_following_field_is_not():
    assert json.loads(redact_text(json.dumps(PEM.splitlines()[:-2]))) == [MASK]
    assert json.loads(redact_text(json.dumps({"a": BEGIN, RANDOM: 1}))) == {"a": BEGIN, RANDOM: 1}


def test_trees_are_masked_by_key_and_in_keys():
    tree = {"X-Api-Key": "a", "Authorization": "b", "max_tokens": 5, "password": {"type": "string"}}
    assert redact(tree) == {**tree, "X-Api-Key": MASK, "Authorization": MASK}
    masked = redact({KEY: 1, KEY + "2": 2})
    assert list(masked.values()) == [1, 2]
    assert RANDOM not in repr(masked)


def test_signatures_signed_reasoning_and_media_are_untouched():
    blob = "QUJD/" + "AIza" + RANDOM
    tree = [
        {"type": "thinking", "thinking": f"use {KEY}", "signature": KEY},
        {"type": "redacted_thinking", "data": blob},
        {"type": "reasoning", "encrypted_content": KEY},
        {"text": KEY, "thought": True, "thoughtSignature": blob},
        {"type": "base64", "data": blob},
        {"inline_data": {"mime_type": "image/png", "data": blob}},
        {"url": "data:image/png;base64," + blob},
    ]
    assert redact(tree) is tree
    assert redact({"type": "thinking", "thinking": KEY}) == {"type": "thinking", "thinking": MASK}


def test_real_transcripts_have_no_false_alarm(real_data):
    for history in real_histories(real_data):
        assert redact(history) == history


_fragments = [part for case in CASES for part in case] + list(" \n\"\\:@,'é") + ["password", "://", BEGIN, END]
texts = st.lists(st.sampled_from(_fragments), max_size=6).map("".join)


@seeded
@given(st.dictionaries(texts, texts | st.lists(texts, max_size=3) | trees, max_size=3))
def test_redaction_is_idempotent_and_keeps_json_valid(tree):
    before = json.dumps(tree)
    masked = redact(tree)
    assert redact(masked) is masked
    assert isinstance(json.loads(redact_text(before)), dict)
    assert json.dumps(tree) == before


@seeded
@given(st.lists(st.sampled_from(["".join(case) for case in CASES] + ORDINARY), max_size=4), st.integers(1, 40))
def test_a_stream_leaks_nothing_that_whole_text_hides(pieces, size):
    text = " ; ".join(pieces)
    stored = streamed(text[n : n + size] for n in range(0, len(text), size))
    assert stored.count("Zq7x") <= redact_text(text).count("Zq7x")
