"""Secrets of any form that their context names: a key or variable, a header, a URL, or a command's option."""

import re
from functools import partial
from typing import Any

from tlstore.model.redaction import values
from tlstore.model.redaction.rule import Judge, Rule, compiled

# A longer name may end in any of these. An underscore also stands for a dash, a dot, a space or nothing.
_SECRET_NAMES = (
    "password passwd passphrase api_key api_token api_secret access_token auth_token authorization_token bearer_token "
    "refresh_token session_token bot_token app_secret client_secret jwt_secret secret_key secret_token "
    "secret_access_key private_key"
)
# These also count in the middle of a word, as in PGPASSWORD.
_JOINED_NAMES = ("password", "passwd", "apikey")
# These have other uses, so their value must look generated.
_AMBIGUOUS_NAMES = (
    "token secret pass pwd auth credential credentials access_key account_key app_key auth_key encryption_key "
    "license_key master_key shared_key signing_key subscription_key client_key_data"
)
# What makes a token or a key an ordinary value: a cursor, a piece of a tokenizer, an index or a public key.
# After an AWS account's number, it is a part of an ARN.
_HARMLESS_KINDS = (
    "page|next|prev|previous|continuation|pagination|paging|cursor|sync|resume|change|request|idempotency|cancel|"
    "cancellation|eos|bos|pad|unk|sep|cls|mask|stop|start|end|max|per|first|last|public|pub|publishable|site|gpg|"
    "cache|partition|primary|foreign|sort|row|object|s3|routing|project"
)
_HARMLESS_QUALIFIER = rf"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z])|(?<=\\[nrt]))(?i:{_HARMLESS_KINDS})[_ -]?\Z|:\d{{12}}:\Z"
NAME_SUFFIX = r"(?:[_-]?\d\d?|[_-]?(?i:base|confirmation|value|prod|production|staging|dev|test))?"

# `escapes` is as many backslashes as JSON nested in strings puts before a quote.
_DOUBLE_QUOTED = (
    r'(?P<escapes>\\{7}|\\{3}|\\|)"'
    r'(?P<double>(?:[^"\\\n]|\\(?P=escapes)(?:\\(?P=escapes)|(?P=escapes)")|\\++[^"\\\n])++)'
)
# In JSON, a double quote that anything but punctuation follows does not end a string.
_SINGLE_QUOTED = (
    r"\\{0,4}+(?P<quote>['`])"
    r"""(?P<single>(?:(?!(?P=quote))[^"\\\n]|\\++(?:[^"'`\\\n]|'(?=\w))|\\*+"(?=[^\s,:\]}\\]))++)"""
)
_QUOTED = f"[bru]?(?:{_DOUBLE_QUOTED}|{_SINGLE_QUOTED})"
# Punctuation ends an unquoted value if nothing follows it, or another field does.
_NEXT_FIELD = (
    r"""[.:]?(?:[\s"'`\\]|\Z)|(?<=[,;])[A-Za-z][\w .-]{0,30}+=|(?<=,)\w{1,30}+:"""
    r"|(?(query)(?<=&)[A-Za-z][\w.-]{0,30}+=[\w%.+-]{0,8}+(?![!@$^*?~#])|(?!))"
)
_BARE_PIECE = "|".join(
    (
        r"""[^\s"'`\\)\]}<>,;&\x1b\u2e80-\ud7ff\uff00-\uffef]""",  # CJK text follows a value without a space
        r"""\\++(?!u00[01])[^\s"'\\nrt]""",  # an escape, other than of white space or a control character
        r"""\\*+["'`](?=\w)""",
        "<(?!/)",
        r"&(?=[\s;]|\\+[nr]|\Z)(?<!&&)",
        r"(?(query)&(?=&[A-Za-z][\w.-]{0,30}+=)|(?!))",  # the second one starts the query's next field
        rf"[)\]}}>,;&]{{1,6}}+(?!{_NEXT_FIELD})",
    )
)
# `query` is set where the value may be in a URL's query.
_BARE = rf"""(?:(?P<query>(?<=[a-z]=))|(?<![a-z]=))(?!\\*["'`])(?P<bare>(?:{_BARE_PIECE}){{4,}}+)"""
_LINE_END = r"""[ \t]{0,8}+(?:[\r\n#"]|\\{1,8}+[nr"]|\Z)"""
_PLAIN_WORD = rf"(?!{values.FUNCTION_WORD})[\w!@$%^*-]{{1,24}}+"
# Several words without quotes: to the end of a line of YAML, or to the semicolon in a connection string.
_PHRASE = (
    rf"(?=[A-Za-z]{{1,24}}+ )(?P<phrase>(?<=: ){_PLAIN_WORD}(?: {_PLAIN_WORD}){{1,9}}+(?={_LINE_END})"
    rf"|(?<=\w=){_PLAIN_WORD}(?: {_PLAIN_WORD}){{1,9}}+(?=;))"
)
_ANY_QUOTE = r"""(?:\\{0,7}+["'])"""
_GAP = r"[ \t]{0,40}+"
_LINE_BREAK_GAP = r"(?:\s|\\{1,4}+[nrt]){1,40}+"
# Kubernetes, ECS and .NET put a name and its value in two fields.
_VALUE_FIELD = rf"{_ANY_QUOTE}?,?(?:{_LINE_BREAK_GAP})?{_ANY_QUOTE}?(?<![A-Za-mo-z])[Vv]alue"
_ASSIGNMENT = (
    rf"{NAME_SUFFIX}(?:{_VALUE_FIELD})?(?P<closer>{_ANY_QUOTE}\]?)?(?:`|\*\*)?"
    rf"(?P<separator>{_GAP}(?:: ?[A-Za-z][\w\[\]| ]{{0,24}} = |:=|=>|=|:(?!:)(?:\*\*(?= ))?){_GAP})"
    rf"(?:{_QUOTED}|(?(closer)(?!))(?:{_PHRASE}|{_BARE}))"
)
_NAMED = rf"""{_ASSIGNMENT}|>(?P<element>[^\s<"\\][^<"\\\n]{{0,300}}+)(?=</)"""
_REST_OF_LINE = r"[^\n]{0,400}+"
_NAMED_GROWING = (
    rf"""[\w-]{{0,13}}+(?:[\s\\"'`*,\]]|(?<=\\)[nrt]){{0,240}}+"""
    rf"""(?:[Vv][alue]{{0,4}}+[\\"' \t]{{0,50}}+)?(?:[=:>]{_REST_OF_LINE})?"""
)
# In a command line, or in a list of arguments.
_ARGUMENT = rf"""(?P<separator> {{1,4}}+|(?P<closer>{_ANY_QUOTE}), ?(?=[\\"']))(?:{_QUOTED}|{_BARE})"""
_ARGUMENT_GROWING = rf"""(?:[ \\"']{_REST_OF_LINE})?"""

# What follows the closing quote of a string that ends in a name, as in `input("Password: ")`.
_AFTER_A_STRING = r"""\s|\\+[nrt]|[)\]},;:+.%>"]++(?:[\s\\]|\Z)|[,:\]}][\s,:\[\]{}\d.+\\EINaefilnrstuy-]*\Z"""


def _is_quoted_like_its_name(groups: dict[str, Any]) -> bool:
    """If not, the quote before the value may be one that closes a string."""
    opener = groups["quote"] if groups.get("quote") else f'{groups.get("escapes")}"'
    return bool((groups.get("closer") or "").rstrip("]") == opener)


def _accept(judge: Judge, name: str, match: re.Match[str]) -> bool:
    groups, kind = match.groupdict(), match.lastgroup or ""
    value = groups[kind]
    if kind in ("bare", "phrase"):
        after = compiled(r'[^\r\n\\"]*').match(match.string, match.end(), match.endpos)
        if values.is_code_or_prose(name, groups.get("separator") or " ", value, after[0] if after else ""):
            return False
    elif kind in ("double", "single") and not _is_quoted_like_its_name(groups):
        is_code = compiled(r'[)\]},;:+.%>"][^!@#^*?~]*').fullmatch(value) and values.is_readable(value)
        if is_code or compiled(_AFTER_A_STRING).match(value):
            return False
    if judge is values.is_secret and (separator := groups.get("separator")):
        if kind in ("double", "single") and _is_quoted_like_its_name(groups) and "," not in separator:
            is_input_type = (separator, value) == (" : ", "text")  # as in `hidden ? "password" : "text"`
            return not is_input_type and values.is_secret_data(name, value)
        if name.isupper() and separator == "=":
            return values.is_secret_setting(name, value)
    return judge(name, value)


def _spellings(names: str, joints: tuple[str, ...] = ("_", "-", ".", " ", "")) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.replace("_", joint) for name in names.split() for joint in joints))


def _rule(prefixes: tuple[str, ...], rest: str, growing: str, judge: Judge = values.is_secret) -> Rule:
    return Rule(prefixes, rest, growing, partial(_accept, judge), any_case=True, starts_word=False, slack=48)


def _named(prefixes: tuple[str, ...], judge: Judge, **changes: Any) -> tuple[Rule, Judge]:
    alone = values.is_secret_data if judge is values.is_secret else judge
    return _rule(prefixes, _NAMED, _NAMED_GROWING, judge)._replace(**changes), alone


# The rule for each kind of name, with what decides on a value that stands alone, as in a dict.
NAMES = (
    _named((*_JOINED_NAMES, "_secret", "-secret", ".secret", ";pwd"), values.is_secret),
    _named(
        tuple(name for name in _spellings(_SECRET_NAMES) if name not in _JOINED_NAMES),
        values.is_secret,
        starts_word=True,
    ),
    _named(("_TOKEN", "_PASS", "_PWD", "SSHPASS"), values.is_secret, any_case=False, not_after=_HARMLESS_QUALIFIER),
    _named(("_KEY", "_PAT", "?key", "&key"), values.looks_generated, any_case=False, not_after=_HARMLESS_QUALIFIER),
    _named(_spellings(_AMBIGUOUS_NAMES), values.looks_generated, starts_word=True, not_after=_HARMLESS_QUALIFIER),
    _named(
        ("authorization", "proxy_authorization", "proxyauthorization", "http_authorization"),
        values.is_secret,
        # A header's scheme stays readable, and `prior_authorization` is a status.
        rest=f"(?!: {{0,4}}[A-Za-z-]{{3,12}} ){_ASSIGNMENT}",
        not_after=r"(?:(?<!\\)[A-Za-z]|_|(?i:prior ))\Z",
    ),
)

_TOKEN = r"(?:[A-Za-z0-9._~+/=|:%-]|\\{1,4}+/)"
_URL_USER = r"""[^\s:/?#"\\<>]{0,256}+"""
_URL_PASSWORD = r"""[^\s/?#"\\<>{}]"""


def _is_bearer_token(name: str, value: str) -> bool:
    return values.is_secret(name, value) and (not values.is_readable(value) or bool(compiled(r"\d").search(value)))


def _command(commands: tuple[str, ...], option: str, value: str = f"(?:{_QUOTED}|{_BARE})") -> Rule:
    """A short option whose meaning depends on the command, which may go on over several lines."""
    character = r"(?:[^\n|;]|(?<=\\)\n)"
    # Stopping at the next such command keeps a text that repeats one from being read many times over.
    others = "|".join(map(re.escape, commands))
    rest = rf"(?:(?!{others}|&&){character}){{0,300}}?(?<= )(?:{option}){value}"
    rule = _rule(commands, rest, r"(?:[^\n]|(?<=\\)\n){0,400}+")
    return rule._replace(any_case=False, starts_word=True, accept=_accept_option)


def _accept_option(command: str, match: re.Match[str]) -> bool:
    # A word after such an option is a password, whatever follows it.
    if match.lastgroup == "bare":
        return values.is_secret("password", match["bare"]) and not compiled(r"[<\[{(][A-Za-z]+\Z").match(match["bare"])
    return _accept(values.is_secret, "password", match)


CONTEXTS = (
    *(rule for rule, _ in NAMES),
    _rule(tuple(f"--{name}" for name in _spellings(_SECRET_NAMES, ("-", "_", ""))), _ARGUMENT, _ARGUMENT_GROWING),
    # The end of a longer option, as in `--db-password`, or a setting, as in `aws configure set` and Dockerfiles.
    _rule(
        ("-password", "_password", "-token", "_token", "authtoken", "-secret", "_secret", "-key", "_key"),
        _ARGUMENT,
        _ARGUMENT_GROWING,
        values.looks_generated,
    )._replace(not_after=_HARMLESS_QUALIFIER),
    _rule(("password '", "' identified by '"), r"""(?P<single>(?:[^'"\\\n]|'')++)(?=')""", _REST_OF_LINE)._replace(
        starts_word=True
    ),
    _command(
        ("curl ",),
        "-[uU] ?|--(?:proxy-)?user[ =]",
        rf"""(?:\\{{0,7}}+"[^\s:"\\]{{0,64}}+:(?P<double>[^"\\\n]++)|'[^\s:'"\\]{{0,64}}+:(?P<single>[^'"\\\n]++)"""
        rf"""|[^\s:"'\\]{{0,64}}+:{_BARE})""",
    ),
    _command(("mysql ", "mysqldump ", "mysqladmin ", "mariadb "), r"-p(?!\d{1,5}:\d)"),
    _command(("sshpass ",), "(?<=sshpass )-p ?"),
    _command(("docker login ", "podman login ", "az login ", "oc login ", "mongosh "), "-p "),
    _command(("redis-cli ",), "-a |--pass "),
    _command(("sqlcmd ",), "-P ?"),
    Rule(
        ("://",),
        f"{_URL_USER}:({_URL_PASSWORD}{{1,4096}})@",
        f"{_URL_USER}(?::{_URL_PASSWORD}{{0,4096}}+)?",
        lambda _, match: values.is_secret_setting("password", match[1]),
        starts_word=False,
        lookahead=4400,
    ),
    _rule(("bearer ",), f" {{0,3}}+(?P<token>{_TOKEN}{{12,}}+)", r" {0,3}+\S{0,400}+", _is_bearer_token)._replace(
        starts_word=True
    ),
    _rule(
        ("authorization:",),
        rf" {{0,4}}+(?i:basic|bearer|token|bot|key|api-?key|negotiate|ntlm|ssws) (?P<token>{_TOKEN}{{6,}}+)",
        _REST_OF_LINE,
    ),
)
