"""Whether the value under a name such as `password` is a secret, or only code, a placeholder, a label or a status.

Where a value could be either, it counts as a secret.
"""

from tlstore.model.redaction.rule import LOOKAHEAD, MASK, compiled

# How much of a value decides whether it is readable.
_JUDGED = 100


def _words(listed: str) -> frozenset[str]:
    return frozenset(listed.split())


_SECRET_WORDS = _words(
    "password passwords passwd passphrase pass pwd pw key keys apikey token tokens secret secrets credential "
    "credentials cred creds auth authorization"
)
# A value made only of these is a status, a type or a label.
_LABEL_WORDS = (_SECRET_WORDS - {"secret"}) | _words(
    "none null nil true false yes no not ok on off n a na undefined unknown empty blank set unset present absent found "
    "valid changed unchanged updated reset revoked rotated saved stored enabled disabled configured available "
    "unavailable needed pending denied failed error ask prompt default auto todo tbd fixme too short long weak "
    "str string bytes int integer number bool boolean text any object dict list varchar char value input field "
    "new old current user username api access refresh session client private id bearer basic oauth jwt x header env "
    "test option options flag argument"
)
# One of these makes a value a message or a sample, whatever its other words are.
_TELLING_WORDS = _words(
    "your yours example placeholder dummy fake insert replace redacted masked hidden omitted removed filtered scrubbed "
    "required optional missing invalid incorrect expired enter please confirm forgot must should cannot provided"
)
_FUNCTION_WORDS = "the|a|an|to|for|of|is|are|was|be|if|or|and|else|with|in|on|as|by|from|when|that|this|not|it|will"
FUNCTION_WORD = rf"(?i:{_FUNCTION_WORDS})\b"
_PASSWORD_IN_OTHER_LANGUAGES = "(?i:密码|密碼|密钥|パスワード|비밀번호|[Пп]ароль|contraseña|passwort|mot de passe)"

_WORD = r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])"
# A run of letters and digits that a person might have written: words in any usual case, and a short number.
_READABLE_RUN = (
    r"[A-Za-z0-9]{1,3}|\d{1,8}|[A-Z]{1,24}\d{0,4}"
    r"|[a-z]{0,24}+(?:[A-Z]{1,5}+[a-z]{2,16}+|Id|In|To|Of|On|By|At|Is|Db|Ed)*+[A-Z]{0,4}\d{0,4}"
)
_READABLE = rf"(?:[^A-Za-z0-9]++|(?:{_READABLE_RUN})(?![A-Za-z0-9]))*+"
_UNPRONOUNCEABLE = "[B-DF-HJ-NP-TV-XZb-df-hj-np-tv-xz][b-df-hj-np-tv-xz]{5}|[B-DF-HJ-NP-TV-XZ]{6}(?![a-z])"
_SHORT_MIXED_RUN = (
    r"(?<![A-Za-z0-9])(?=[A-Za-z]{1,2}\d|\d{1,2}[A-Za-z]|[A-Za-z]?[a-z][A-Z])[A-Za-z0-9]{2,3}+(?![A-Za-z0-9])"
)
_NUMBER_IN_A_NAME = (
    r"(?=[\dV])"
    r"(?:(?<=[Bb]ase)64|(?<=[Ss]ha)256|25519|509|(?<=uth)2|(?<=Sig)V4|\d{1,3}(?=Private|Ed25519|[de][en]code))"
)

_TEMPLATE = (
    r"\$\{|\$\([a-z]|\{\{|\{%|<%|ENC[\[(]|(?:%(?:\(\w+\))?[-+#\d.]{0,4}[srdvq]|\$\d|\{\d?\}|\?)\Z"
    # The next option of a command.
    r"|--[a-z]+(?:-[a-z]+)*(?:=|\Z)|-[a-z]{1,10}\Z"
    # Already hidden, or cut short for display.
    r"|[\w-]{0,16}?(?:\*{3}|\.{3}|…|•{3}|xxxx|XXXX)[*.•xX-]*+[\w-]{0,6}\Z"
)
# These are references only if their words are readable: a generated password may start with any symbol.
_REFERENCE = (
    r"\$(?:[A-Z_][A-Z\d_]*|[a-z_]+(?:[A-Z][a-z]+)*|[A-Z][a-z]+(?:[A-Z][a-z]+)*)(?:(?:->|[./:\[])[\w./\[\]'-]*)?\Z"
    r"|[#%]?\{.*\}\Z|<.*>\Z|\[.*\]\Z|\(.*\)\Z|%\w+%\Z|@\w+@\Z|__\w+__\Z"
    r"|(?:os\.environ|process\.env|env|file|vault|secrets?|ref\+\w+|arn|projects)[:/.]|[a-z]{2,8}://|[\w.-]+\.(?:pem|key|json)\Z"
    r"|/[a-z0-9._-]+/"
)
_PATH = r"(?:~|\.\.?|/(?:home|Users|root|etc|var|run|tmp|opt|usr|mnt|srv))/|[A-Z]:\\"
_QUANTITY = r"-?\d{1,7}(?:\.\d+)?"
_SCHEME = r"(?i:bearer|basic|token) +"

# Nobody would choose one of these as a password.
_UNMISTAKABLE = (
    r"\$\{.+\}|\$\([a-z].*\)|\{\{.+\}\}|\{%.+%\}|<%.+%>|ENC[\[(].+|%(?:\(\w+\))?s|\{\d?\}"
    r"|[*•]+|\.{3}|…|[xX]{3,}|(?:[A-Za-z]{2,8}[_-]){1,3}(?:\*{3,}|\.{3}|…|[xX]{4,})\w{0,4}"
    r"|REDACTED|[\[<(*_]++(?i:redacted|masked|hidden|filtered|omitted|removed)[\]>)*_]+"
)
# Nor one of these, as long as its words are readable.
_UNMISTAKABLE_IF_READABLE = (
    r"(?:<[A-Za-z][A-Za-z _.-]*>:?)+|#?\{[A-Za-z_][A-Za-z_.]*(?:![rs])?\}|%[A-Z_]+%"
    r"|(?:os\.environ/|process\.env\.|env:)\w+"
    r"|\$(?:(?:[A-Z][A-Z\d]*_)+[A-Z\d]+|[A-Z]*(?:PASSWORD|TOKEN|KEY|SECRET))|(?:[A-Z]+_)+API_KEY"
    r"|(?i:(?:[a-z]+[ _-])?your[ _-](?:[a-z]+[ _-]){0,3}(?:password|key|token|secret)(?:[ _-](?:goes[ _-])?here)?)"
)
# A key or a token is issued, so it is never one of these. A password may be anything.
_STATUS = r"(?i:true|false|none|null|(?:not |un)?(?:set|configured)|missing|present|expired|revoked|(?:in)?valid)"


def is_readable(text: str) -> bool:
    """Whether a text is words, short numbers and punctuation, with nothing that looks generated."""
    text = compiled(_NUMBER_IN_A_NAME).sub("_", text[:_JUDGED])
    if not compiled(_READABLE).fullmatch(text) or compiled(_UNPRONOUNCEABLE).search(text):
        return False
    return 2 * len(compiled(_SHORT_MIXED_RUN).findall(text)) <= len(compiled("[A-Za-z0-9]+").findall(text))


def _words_in(text: str) -> list[str]:
    return [word.lower() for word in compiled(_WORD).findall(text[:_JUDGED])]


def _has_digit(text: str) -> bool:
    return compiled(r"\d").search(compiled(_NUMBER_IN_A_NAME).sub("_", text[:_JUDGED])) is not None


def is_placeholder(value: str, name: str = "") -> bool:
    """Whether a value stands for a secret, or describes one, without being it."""
    value = compiled(r"\\+u([0-9a-f]{4})").sub(lambda escape: chr(int(escape[1], 16)), value).strip()
    if scheme := compiled(_SCHEME).match(value):
        value = value[scheme.end() :]
    if not value or value.startswith(MASK) or compiled(f"{_TEMPLATE}|{_PATH}").match(value):
        return True
    if not is_readable(value):
        return False
    if compiled(_REFERENCE).match(value):
        return True
    words = _words_in(value)
    if compiled(r"[A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+").fullmatch(value) and words[-1] in _SECRET_WORDS:
        return True  # The name of an environment variable.
    if len(words) >= 4 and value[0].isupper() and compiled(f" {FUNCTION_WORD} ").search(value):
        # A sentence about the secret.
        return "my" not in words and not (_SECRET_WORDS | _TELLING_WORDS).isdisjoint(words)
    if _has_digit(value):
        return " " in value and not _TELLING_WORDS.isdisjoint(words)
    if compiled(_PASSWORD_IN_OTHER_LANGUAGES).search(value):
        return True
    if not words:
        return len(set(value)) == 1 and not value.isalnum()
    if words[-2:] in (["api", "key"], ["access", "key"], ["access", "token"], ["auth", "token"]):
        return True
    is_label = len(value) > 1 and value.isascii() and set(words) <= _LABEL_WORDS | set(_words_in(name))
    return is_label or not _TELLING_WORDS.isdisjoint(words)


def is_secret(name: str, value: str) -> bool:
    """Whether a literal value is secret, under a name that nothing but a secret goes by."""
    is_quantity = "pass" not in name.lower() and compiled(_QUANTITY).fullmatch(value)
    return not is_quantity and not is_placeholder(value[:LOOKAHEAD], name)


def is_secret_data(name: str, value: str) -> bool:
    """`is_secret` for a value that is data, as under a JSON key. There a word such as `password` is the password."""
    value = value[:LOOKAHEAD]
    if scheme := compiled(_SCHEME).match(value):
        value = value[scheme.end() :]
    value = value.strip()
    if not value or value.startswith(MASK) or compiled(_UNMISTAKABLE).fullmatch(value):
        return False
    if compiled(_UNMISTAKABLE_IF_READABLE).fullmatch(value) and is_readable(value):
        return False
    if "pass" in name.lower():
        return True
    is_count = name.lower().endswith("token") and compiled(_QUANTITY).fullmatch(value)
    return not (is_count or compiled(_STATUS).fullmatch(value) or compiled(_PATH).match(value))


def is_secret_setting(name: str, value: str) -> bool:
    """`is_secret_data` for an environment variable or a URL, where a shell or a template may expand the value."""
    return is_secret(name, value) if value[0] in "$%<{[(" else is_secret_data(name, value)


def looks_generated(name: str, value: str) -> bool:
    """Whether a literal value is secret, under a name such as `token` that has other uses too."""
    value = value[:LOOKAHEAD]
    is_one_token = compiled(r"(?!.*://)[\w+/=.~%|:!@#$^&*?\\-]{12,}").fullmatch(value)
    return bool(is_one_token) and not is_readable(value) and is_secret(name, value)


def is_code_or_prose(name: str, separator: str, value: str, after: str) -> bool:
    """Whether an unquoted value is an expression, a type or the start of a sentence. `after` ends its line."""
    if callee := compiled(r"[&*!(\[{]{0,2}([A-Za-z_][\w.?:>$-]*)(?:[(\[<]|!\(|\)\.)").match(value):
        return is_readable(callee[1]) and (len(callee[1]) > 5 or is_readable(value))
    if compiled(r"""[fbru]{1,2}\\*["']""").match(value):
        return True
    if not is_readable(value):
        return False
    if value[0] in "=>" and separator.endswith("="):
        return True  # The rest of an operator.
    if value[0] in "{[(<" and is_placeholder(value + after[:1]):
        return True
    if compiled(r"""(?:[<\[{(]|[&*:@]|![a-z]|%[(s])[A-Za-z_ .,:()\[\]{}<>/'"=-]*\Z""").match(value):
        return True
    if not compiled(r"[A-Za-z_][\w.?:>$-]*[!,]?(?: [\w-]+)*").fullmatch(value):
        return False
    if compiled(r"(?:self|this|cls|args|config|settings|options|opts|var|req|request|process|os)(?:\??\.|->)").match(
        value
    ):
        return True
    words, is_argument = _words_in(value), bool(compiled(r"[,)]| *[}\]]").match(after))
    if name.isupper() and separator == "=":  # An environment variable.
        return is_argument and not _SECRET_WORDS.isdisjoint(words)
    if _has_digit(value):
        return len(words) > 1 and not compiled(r"\d\d").search(value) and words[-1] in _SECRET_WORDS
    if len(words) > 1 and not _SECRET_WORDS.isdisjoint(words):
        return True
    if compiled(r"[A-Z]{2}[a-z]|[a-z][A-Z](?![A-Za-z])").search(value):
        return False  # Few words or variables mix their capitals like this.
    if is_argument:
        return True
    if separator == "=":
        return False
    if "=" in separator and compiled("[._]").search(value):
        return True
    # A statement's end, an operator, or more words.
    return bool(compiled(r"[;`]| +[^\s#]").match(after)) or value.count(" ") == 1 or value[-1] in ".:"
