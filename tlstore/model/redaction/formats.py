"""The credential formats that redaction knows.

Every pattern is bounded or possessive, so that matching is linear. None takes a string's closing quote or
half of an escape, so that JSON stays valid once the match is masked.
"""

import re
from functools import cache
from typing import NamedTuple

# Names whose value is a credential, however it looks. A longer name may end in one.
SECRET_NAMES = (
    "api_key",
    "api_token",
    "access_token",
    "auth_token",
    "refresh_token",
    "session_token",
    "client_secret",
    "secret_key",
    "secret_access_key",
    "private_key",
    "password",
    "pgpassword",
    "passwd",
    "passphrase",
)


class Format(NamedTuple):
    """A credential that begins with one of `prefixes`."""

    prefixes: tuple[str, ...]
    rest: str  # what follows the prefix; if it has a group, only that is secret
    growing: str  # covers all that may follow the prefix before `rest` can match
    any_case: bool = False
    slack: int = 0  # how far past a match's end more text could still extend it


class Matcher(NamedTuple):
    whole: re.Pattern[str]
    unfinished: re.Pattern[str]


_URL64 = "[A-Za-z0-9_-]"
_ALNUM = "[A-Za-z0-9]"
_BASE64 = "[A-Za-z0-9+/=]"
_SHORT = _URL64 + "{0,100}+"
_TOKEN = "[A-Za-z0-9._~+/=-]"
_URL_USER = r"""[^\s:/?#"\\<>]{0,256}+"""
_URL_PASSWORD = r"""[^\s/?#"\\<>{}]"""
_SEPARATOR = r"""[\\"' :=]{0,16}+"""

_KEY_LABEL = "[A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
# Between the lines of a key: line numbers, diff marks, armour headers, escapes, or quotes in source code.
_KEY_GAP = (
    r'(?:[^"\\-]|\\{1,4}+(?:[nrt/]|u[0-9a-fA-F]{4})|-(?!----)'
    rf'|"[\s+]{{0,40}}+"|",\s{{0,40}}+"(?={_BASE64}{{40,100}}+(?:\\n)?"\s{{0,40}}+[,\]]))'
)
_PRIVATE_KEY = (
    rf"{_KEY_LABEL}(?:(?:{_KEY_GAP}{{0,200}}?{_BASE64}{{32,}}+)++"
    rf"(?:{_KEY_GAP}{{0,200}}+-----END {_KEY_LABEL}|(?:\r?\n|\\n){_BASE64}{{8,}}+)?"
    rf"| ?(?:{_BASE64}|(?:[\r\n]|\\{{1,4}}+[nr])[ \t]{{0,40}}+){{4,300}}+ ?-----END {_KEY_LABEL})"
)

_NAMES = tuple(dict.fromkeys(name.replace("_", joint) for name in SECRET_NAMES for joint in ("_", "-", "")))
_NAMED_VALUE = "|".join(
    (
        r'" {0,4}: {0,4}"((?:[^"\\\n]|\\.)++)',  # JSON
        r'\\" {0,4}: {0,4}\\"((?:[^"\\\n]|\\[^"\\]|\\\\(?:[^"\\]|\\.))++)',  # JSON inside a JSON string
        r"""' {0,4}: {0,4}'([^'"\\\n]++)""",  # a Python dict
    )
)
_ASSIGNED_VALUE = "|".join(
    (
        # An environment variable, unless it is a placeholder such as $NAME or abc...
        r"""(?-i:(?<=[A-Z]))=(?:'|\\?")?(?![\w-]{0,12}+\.\.\.(?![^\s"'\\]))"""
        r"""([^\s"'\\$<{(\[,:\]}][^\s"'\\]{3,}+)""",
        # Elsewhere the value must look random, or `password = password` in source code would be masked.
        r""" {0,4}[=:] {0,4}(?:'|\\?")?(?=[A-Za-z_+/-]{0,40}+\d)([A-Za-z0-9_+/=-]{16,}+)""",
    )
)

FORMATS = (
    # OpenAI, Anthropic, OpenRouter, DeepSeek and others
    Format(
        ("sk-",),
        rf"(?:(?:ant|proj|svcacct|admin|live|test)-{_URL64}{{16}}|(?:[a-z0-9]{{1,12}}-){{0,3}}{_ALNUM}{{20}}){_URL64}*+",
        _SHORT,
    ),
    # GitHub, Hugging Face, Groq, npm, Replicate, xAI, Perplexity, Stripe
    Format(("ghp_", "gho_", "ghu_", "ghs_", "ghr_", "hf_", "gsk_", "npm_", "r8_"), _ALNUM + "{30,}+", _SHORT),
    Format(("xai-", "pplx-", "sk_live_", "sk_test_", "rk_live_", "whsec_"), _ALNUM + "{20,}+", _SHORT),
    # GitHub, GitLab, Slack, PyPI, LangSmith, Google
    Format(
        (
            "github_pat_",
            "glpat-",
            "xoxb-",
            "xoxp-",
            "xoxa-",
            "xapp-",
            "pypi-AgE",
            "lsv2_",
            "GOCSPX-",
            "ya29.",
        ),
        _URL64 + "{20,}+",
        _SHORT,
    ),
    Format(("AIza",), _URL64 + "{35,}+", _SHORT),
    # AWS access key ids
    Format(("AKIA", "ASIA"), f"[A-Z0-9]{{16}}(?!{_ALNUM})", "[A-Z0-9]{0,16}+"),
    # JSON web tokens
    Format(("eyJ",), rf"{_URL64}{{8,512}}+\.eyJ{_URL64}{{8,}}+(?:\.{_URL64}*+)?", "[A-Za-z0-9_.-]{0,530}+"),
    Format(("-----BEGIN ",), _PRIVATE_KEY, r"(?:(?!-----END [^-]{0,40}-----)[\s\S]){0,600}+", slack=600),
    Format(("://",), f"{_URL_USER}:({_URL_PASSWORD}{{1,4096}})@", f"{_URL_USER}(?::{_URL_PASSWORD}{{0,4096}}+)?"),
    Format(
        ("bearer ",),
        rf" {{0,3}}+((?=[A-Za-z._~+/-]{{0,19}}+\d){_TOKEN}{{12,}}+|{_TOKEN}{{20,}}+)",
        f" {{0,3}}+{_TOKEN}{{0,20}}+",
        any_case=True,
    ),
    Format(
        ("authorization",),
        rf"(?:(?<!_authorization)(?:{_NAMED_VALUE})|: {{0,4}}(?:basic|bearer|token) ({_TOKEN}{{6,}}+))",
        f"{_SEPARATOR}(?:[a-z]{{1,6}}+(?: {_TOKEN}{{0,6}}+)?)?",
        any_case=True,
    ),
    Format(
        _NAMES,
        f"(?:{_NAMED_VALUE}|{_ASSIGNED_VALUE})",
        rf"""(?:=['"\\]{{0,2}}\S{{0,16}}|{_SEPARATOR}| {{0,4}}[=:]{_SEPARATOR}[A-Za-z0-9_+/=-]{{0,41}}+)""",
        any_case=True,
    ),
)

# A credential starts a word, and an escape such as \n or %20 ends the word before it.
_WORD_START = r"(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2})|(?<=\\u[0-9a-fA-F]{4})"
_CAMEL_HUMP = "(?-i:(?<=[a-z])(?=[A-Z]))"


@cache
def matcher(form: Format) -> Matcher:
    """Patterns for a whole credential, and for a text's tail that could become one."""
    start = f"(?:{_WORD_START}|{_CAMEL_HUMP})" if form.any_case else f"(?:{_WORD_START})"
    if not form.prefixes[0][0].isalnum():
        start = ""
    initials = re.escape("".join(sorted({prefix[0] for prefix in form.prefixes})))
    start = f"(?=[{initials}]){start}"
    prefixes = "|".join(map(re.escape, form.prefixes))
    stubs = "|".join(sorted({re.escape(prefix[:n]) for prefix in form.prefixes for n in range(1, len(prefix))}))
    flags = re.ASCII | (re.IGNORECASE if form.any_case else re.NOFLAG)
    return Matcher(
        re.compile(f"{start}(?:{prefixes}){form.rest}", flags),
        re.compile(rf"{start}(?:(?:{prefixes}){form.growing}|{stubs})\Z", flags),
    )
