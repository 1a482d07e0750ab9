"""Terminal colour and cursor codes, which sit inside and between the words of a tool's output."""

import re

# Colours, `grep`'s erase-to-end-of-line and `tput`'s character set. None moves the cursor, so none ends a word.
_COLOUR = r"(?:\[[0-9;:]{0,48}+[mK]|\(B)"
_CURSOR = r"\[[0-9;?]{0,16}+[A-HJSTfhlsu]"
# As JSON and Python's repr spell it, at any depth of nesting.
_SPELLED_ESCAPE = r"\\(?<!\\\\)\\{0,15}+(?:u001[bB]|x1[bB])"
SPELLED_CLUES = "u001b", "u001B", "x1b", "x1B"

_CODE = rf"(?:\x1b|{_SPELLED_ESCAPE})(?:{_COLOUR}|({_CURSOR}))"
_UNFINISHED = rf"(?:(?:\x1b|{_SPELLED_ESCAPE})(?:\[[0-9;:?]{{0,48}}+|\()?|\\{{1,16}}+(?:u0?0?|u001|x1?)?)\Z"
_LONGEST_CODE = 72


def has_codes(text: str) -> bool:
    return "\x1b" in text or ("\\" in text and re.search(_SPELLED_ESCAPE, text) is not None)


def may_have_codes(raw: bytes) -> bool:
    """A quick test of JSON or UTF-8."""
    return b"\x1b" in raw or (b"\\" in raw and any(clue.encode() in raw for clue in SPELLED_CLUES))


def without_colours(text: str) -> str:
    """The text as a person should see it. A code that is only spelled out, as in source code, stays."""
    return re.sub(f"\x1b{_COLOUR}", "", text) if "\x1b" in text else text


def without_codes(text: str) -> str:
    """The words of a text: colour codes go, and a cursor movement becomes a space. Spelled-out codes count too."""
    return re.sub(_CODE, lambda code: " " if code[1] else "", text) if has_codes(text) else text


def removed_spans(text: str) -> list[tuple[int, int]]:
    """What `without_codes` takes out. The last character of a cursor movement stands for its space."""
    return [(code.start(), code.end() - bool(code[1])) for code in re.finditer(_CODE, text)]


def unfinished_code_start(text: str) -> int:
    """Where a code may have begun that the text ends inside; the text's length if none has."""
    if "\x1b" not in text and "\\" not in text:
        return len(text)
    match = re.compile(_UNFINISHED).search(text, max(0, len(text) - _LONGEST_CODE))
    return match.start() if match else len(text)
