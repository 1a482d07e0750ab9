"""Masking both ways: every listed credential goes whole, and harmless text stays."""

import json
import random
import sys

import pytest

import tlstore
from tests.messages import result, user
from tests.model import credentials
from tests.model.credentials import ENCODINGS, FORMATS, NAMED, QUOTED, TOKEN_ONLY, UNNAMED, generate
from tests.model.test_redaction import streamed
from tests.transcript.disk import all_bytes
from tlstore.model import display
from tlstore.model.redaction import MASK, credential_spans, formats, mask_bytes, redact, redact_text, split_stream
from tlstore.model.redaction.masker import Masker

REDACTING = tlstore.PersistencePolicy(redact_secrets=True)
PLACES = UNNAMED + NAMED + QUOTED + TOKEN_ONLY + credentials.URLS
TOKEN = generate("{a32}", random.Random(1))
KEY = generate("ghp_{a36}", random.Random(1))

HARMLESS = {
    "code": [
        'API_KEY=os.getenv("API_KEY")',
        "password = self.password\n",
        "connect(user=user, password=pw, api_key=api_key)",
        "dict(API_KEY=api_key, DB_PASSWORD=settings.DB_PASSWORD)",
        "const apiKey = process.env.OPENAI_API_KEY;",
        "password: config.db.value,",
        "def login(password: str, api_key: Optional[str] = None, private_key: Ed25519PrivateKey):",
        "password = base64.b64decode(raw)",
        "password = args.pw or ask()",
        "if password == expected_value or api_key==other_value:",
        'input("Password: ").strip() + "x"',
        'url = "?password=" + quote(pw) + "&a=1"',
        '"password="+pw+"&user="+name',
        'print(f"password={password!r}")',
        '{"Authorization": f"Bearer {key}"}',
        "{'Authorization': 'Bearer ' + token}",
        'type={hidden ? "password" : "text"}',
        "we({token:n,factory:n.fac0x1,providedIn:1})",
    ],
    "placeholders": [
        "OPENAI_API_KEY=your_api_key_here",
        "API_KEY=<your key>",
        "DB_PASSWORD=${DB_PASSWORD}",
        "GH_TOKEN=$(gh auth token)",
        "password: {{ vault_db_password }}",
        "GITHUB_TOKEN: ${{ secrets.GITHUB_TOKEN }}",
        'password = "%s"',
        "set API_KEY=%API_KEY%",
        "PASSWORD=********",
        "API_KEY=sk-" + "x" * 32,
        "xoxb-your-bot-token-goes-here",
        "Authorization: Bearer YOUR_ACCESS_TOKEN_HERE",
        "postgres://user:<password>@localhost/db redis://app:$REDIS_PASS@db",
        "curl -u user:$TOKEN https://example.com",
        '{"api_key": "OPENAI_API_KEY"}',
        '{"Authorization": "Basic <user>:<password>", "url": "https://app:REDACTED@db"}',
        "api_key: os.environ/AZURE_API_KEY\n",
        "PRIVATE_KEY=~/.ssh/id_ed25519",
    ],
    "labels and statuses": [
        '{"newPassword": "Enter your new password"}',
        'labels = {password: "Password", newPassword: "must be at least 8 characters"}',
        'password: "请输入密码"',
        '{"api_key": "missing", "access_token": "not set", "refresh_token": "expired"}',
        "OPENAI_API_KEY: not configured\n",
        "password: The password to log in with.\n",
        "api_key: OpenAI API key\n",
        "  --password PASSWORD  what to log in with",
        "USE_AUTH_TOKEN=true",
    ],
    "other meanings": [
        "MAX_TOKEN=4096 COST_PER_TOKEN=0.0002 EOS_TOKEN=endoftext",
        f'{{"next_page_token": "{TOKEN}", "nextPageToken": "{TOKEN}"}}',
        f"PUBLIC_KEY={TOKEN} CACHE_KEY={TOKEN}",
        '{"token": "internationalization", "prior_authorization": "approved"}',
        "secret: my-tls-certificate\n",
        "PWD=/home/me/x7f3k9q2 OLDPWD=/tmp/a8x3k",
        "docker run -u 1000:1000 -p 8080:80 image; mkdir -p build2024",
        "mysql -u root -p shop",
        "task-" + "0a1b" * 8,
    ],
}
ALL_HARMLESS = [text for texts in HARMLESS.values() for text in texts]


@pytest.mark.parametrize("vendor", FORMATS)
def test_generated_keys_of_a_vendor_are_masked_whole(vendor):
    source = random.Random(vendor)
    for shape in FORMATS[vendor] * 200:
        public, _, secret = generate(shape, source).rpartition("|")
        assert redact_text(f"use {public}{secret} now") == f"use {public}{MASK} now"


def test_every_vendor_prefix_has_a_generated_key():
    shapes = " ".join(shape for listed in FORMATS.values() for shape in listed)
    assert [prefix for rule in formats.FORMATS for prefix in rule.prefixes if prefix not in shapes] == []


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_kind_of_secret_is_masked_whole_in_every_context(encoding):
    encode, decode = ENCODINGS[encoding]
    for _, text, expected in credentials.cases(random.Random(2), 1):
        assert decode(redact_text(encode(text))) == expected


@pytest.mark.parametrize(
    ("place", "secret"),
    [
        ("db:\n  password: §\n  host: db", "swordfish"),
        ("db:\n  password: §  # old\n", "correct horse battery staple"),
        ("[db]\npassword = §\n", "swordfish"),
        ("Server=db;Password=§;Encrypt=true", "two words"),
        ("POSTGRES_PASSWORD=§", "secret"),
        ("DB_PASSWORD=§ ./run", "a;b&c,d)e'f\"g\\h"),
        ("DB_PASSWORD=§", "pässwörd-ñ"),
        ("https://example.com/cb?access_token=§&state=1", "x7Kq2mPz&"),
        ("password: § thanks", "hunter2"),
        ("password: §", "123456"),
        ("db.password=§", "=17hVuau_Rqb4=Th"),
        ("password: §\n", "3Ca5t&thm=eL"),
        ('Client(api_key="§")', ".l@AtK3&71P?$ksl"),
        ('{"password": "§"}', "пароль2024"),
        ("PASSWORD='§'", 'say"friend 42'),
        ('password = "§"', 'a \\" b \\\\'),
        ('PASSWORD="§"', "my secret pass phrase"),
        ('PASSWORD="§"', "$2b$12$" + TOKEN),
        ("API_KEY_2=§", TOKEN * 40),
        ("curl https://example.com \\\n  --user admin:§ \\\n  -s", "hunter2"),
    ],
)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_an_awkward_named_value_is_masked_whole(place, secret, encoding):
    encode, decode = ENCODINGS[encoding]
    assert decode(redact_text(encode(place.replace("§", secret)))) == place.replace("§", MASK)


@pytest.mark.parametrize("text", ALL_HARMLESS)
def test_harmless_text_under_a_secret_name_is_not_masked(text):
    for encode, _ in ENCODINGS.values():
        assert redact_text(encode(text)) == encode(text)
    if text.startswith('{"') and 'f"' not in text:
        assert redact(json.loads(text)) == json.loads(text)


WEAK = ["password", "Password!", "test", "default", "user_password", "hidden-dragon", "xxxx1234", "love...", "123456"]


@pytest.mark.parametrize("secret", [*WEAK, "$name", "(summer)", "[abc]", "{{abc", "-secret", "must be long"])
@pytest.mark.parametrize("key", ["password", "api_key", "clientSecret"])
def test_a_value_that_reads_as_a_label_is_masked_under_a_json_key(key, secret):
    assert redact({key: secret}) == {key: MASK}
    assert redact({"name": key, "value": secret}) == {"name": key, "value": MASK}
    for write in (json.dumps, repr, lambda tree: json.dumps(json.dumps(tree))):
        assert redact_text(write({key: secret})) == streamed(write({key: secret})) == write({key: MASK})


@pytest.mark.parametrize("secret", WEAK)
@pytest.mark.parametrize("place", ["DB_PASSWORD=§\n", 'export API_KEY="§"', "postgres://app:§@db/main"])
def test_a_value_that_reads_as_a_label_is_masked_in_a_variable_or_url(place, secret):
    assert redact_text(place.replace("§", secret)) == place.replace("§", MASK)


@pytest.mark.parametrize(
    "value", ["", " ", MASK, "${VAR}", "$DB_PASSWORD", "{{ pw }}", "<your key>", "your_password_here", "****", "sk-..."]
)
def test_an_unmistakable_placeholder_stays_under_a_json_key(value):
    tree = {"password": value, "Authorization": f"Bearer {value}"}
    assert redact(tree) is tree
    assert redact_text(json.dumps(tree)) == json.dumps(tree)


def test_a_tree_is_masked_by_key_by_name_field_and_by_option():
    def tree(secret):
        return {
            "env": {"JWT_SECRET": secret, "CMS_TOKEN": secret, "token": secret, "githubaccesstoken": secret},
            "headers": [{"name": "X-Api-Key", "value": secret}, {"name": "Accept", "value": TOKEN}],
            "args": ["--token", secret, "--id", TOKEN, "--password", "--verbose"],
        }

    assert redact(tree(TOKEN)) == tree(MASK)


@pytest.mark.parametrize("place", PLACES)
def test_a_secret_in_any_context_is_masked_in_bytes(place):
    secret = KEY if place in UNNAMED else TOKEN
    text, stars, masked = (place.replace("§", value) for value in (secret, "*" * len(secret), MASK))
    assert Masker(None).binary(f"log: {text}".encode()) == f"log: {stars}".encode()
    assert Masker(None).binary(mask_bytes.to_msgpack({"log": text})) == mask_bytes.to_msgpack({"log": masked})


@pytest.mark.parametrize("code", ["\x1b[31m", "\x1b[38;2;1;2;3m", "\x1b[m\x1b[K", "\x1b(B", "\\x1b[0m", "\\u001b[1m"])
def test_a_colour_code_at_any_offset_hides_no_secret(code):
    for text, secret in ((f"use {KEY} now", KEY), (f"DB_PASSWORD={TOKEN} now", TOKEN)):
        start = text.index(secret)
        for at in range(len(text)):
            coloured = text[:at] + code + text[at:]
            masked = redact_text(coloured)
            assert masked.replace(code, "") == text.replace(secret, MASK)
            assert (code in masked) == (not start < at < start + len(secret))
            assert streamed(coloured) == masked


def test_a_coloured_word_is_found_and_shown_without_its_codes(repo, chat):
    body = result("c") | {"content": f"test_login \x1b[1m\x1b[31mFAIL\x1b[0mED\x1b[1Gagain \x1b[32m{KEY}\x1b[0m"}
    chat.append([body])
    assert [hit.snippet for hit in repo.search("failed again")] == [f"test_login FAILED again {MASK}"]
    assert repo.search("31mFAIL") == repo.search(KEY) == []
    assert [part.text for part in display.parts_of(body)] == [f"test_login FAILED\\x1b[1Gagain {MASK}"]
    assert chat.transcript()[0].content == f"test_login FAILED\x1b[1Gagain {MASK}"
    assert chat.read_messages(repair=False) == [body]


def test_source_code_that_spells_a_colour_code_is_shown_as_it_is():
    assert display.parts_of(user('print("\\x1b[31mred")'))[0].text == 'print("\\x1b[31mred")'


def test_a_draft_is_masked_like_the_whole_text_in_chunks_of_any_size(path):
    text = f"task-{'0a1b' * 8} next_page_token={KEY[4:]}\n--password \x1b[1m{TOKEN}\x1b[0m\n7012345678:AA{TOKEN}x."
    with tlstore.open(path, policy=REDACTING) as repo:
        chat = repo.durable("s")
        for size in (1, 2, 7):
            with repo.transaction():
                for at in range(0, len(text), size):
                    chat.append_draft(str(size), text[at : at + size])
        assert set(chat.drafts().values()) == {redact_text(text)}
        assert TOKEN.encode() not in all_bytes(path)


FRAGMENTS = [
    *(part for place in PLACES for part in place.split("§")),
    *ALL_HARMLESS,
    *[KEY, TOKEN, "hunter2", "swordfish", "7012345678", f":AA{TOKEN}x", "sk-", "word " * 90, "x7" * 250, MASK] * 6,
    *[*" \n\"'\\:=@,;é1", "\\n", "%20", "\x1b[0m", "\x1b[", "password", "token", "page_", 'apikey":', "_authorization:"]
    * 4,
]


def mixtures(seed, count):
    source = random.Random(seed)
    return (("".join(source.choices(FRAGMENTS, k=source.randint(1, 7))), source) for _ in range(count))


def test_mixed_text_is_masked_once_and_stays_valid_json():
    for text, _ in mixtures(3, 2000):
        masked = redact_text(text)
        assert redact_text(masked) == masked
        document = json.dumps({"a": text, text: [1, text, None], "z": json.dumps([text, {text: 2}])})
        outer = json.loads(redact_text(document))
        assert json.loads(outer["z"])[1].popitem()[1] == 2


def test_mixed_text_is_masked_alike_whole_and_in_any_chunks():
    for text, source in mixtures(4, 1000):
        cuts = sorted(source.choices(range(len(text) + 1), k=source.choice([1, 3, 30])))
        chunks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        assert streamed(chunks) == redact_text(text), chunks


def test_a_stream_of_endless_colour_codes_keeps_a_bounded_tail():
    assert split_stream("use sk-" + "\x1b[0m" * 20_000) == ("use ", "sk-")


@pytest.mark.parametrize(
    "unit", ["password=$", "token=get(", "curl ", "mysql -p", "\x1b[0m", "dapi" + "0a" * 16, "api_key='", "--token "]
)
def test_the_calls_made_on_hostile_text_grow_in_step_with_it(unit):
    def calls(count):
        made = []
        sys.setprofile(lambda *_: made.append(None))
        try:
            assert KEY not in redact_text(unit * count + "\n" + KEY)
        finally:
            sys.setprofile(None)
        return len(made)

    calls(100)
    assert calls(800) < 6 * calls(200)


@pytest.mark.parametrize("unit", ["password=x7q2z", "sk-Zq7x-", "xoxb-1-"])
def test_a_long_match_is_not_read_again_from_each_prefix_inside_it(unit):
    text = unit * 2000
    assert len(text) / 2 < sum(end - start for start, end in credential_spans(text)) < 2 * len(text)
