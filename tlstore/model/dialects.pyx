"""What a message means in OpenAI chat, OpenAI Responses, Anthropic and Gemini form.

Every function takes a plain JSON tree of any shape, never changes it and never raises on it.
This file classifies bodies; `dialect_views.pxi` reads them and `dialect_edits.pxi` makes edited copies.
"""

cimport cython
from cpython.dict cimport PyDict_GetItem
from cpython.object cimport PyObject

import json
from collections import namedtuple

ToolCall = namedtuple("ToolCall", ["id", "name", "arguments"], module=__name__)
ToolResult = namedtuple("ToolResult", ["call_id", "text", "is_error"], module=__name__)

# Responses items that the client must answer, and the type of each answer.
cdef dict OUTPUT_TYPES = {
    "function_call": "function_call_output",
    "custom_tool_call": "custom_tool_call_output",
    "computer_call": "computer_call_output",
    "local_shell_call": "local_shell_call_output",
    "shell_call": "shell_call_output",
    "apply_patch_call": "apply_patch_call_output",
    "tool_search_call": "tool_search_output",
}
cdef dict ITEM_KINDS = {
    **dict.fromkeys(OUTPUT_TYPES, CALLS),
    **dict.fromkeys(OUTPUT_TYPES.values(), RESULTS),
    **dict.fromkeys(("mcp_list_tools", "mcp_approval_request", "program", "program_output"), SPEECH),
    "reasoning": REASONING,
}
cdef tuple REASONING_BLOCKS = ("thinking", "redacted_thinking", "reasoning")
cdef tuple TEXT_BLOCKS = ("text", "input_text", "output_text")
# What an assistant message may carry in place of content.
cdef tuple PAYLOAD_FIELDS = ("tool_calls", "function_call", "refusal", "audio", "images", "parts")


@cython.final
@cython.no_gc
cdef class Link:
    """One call or result: its JSON node and the key that pairs it. `repair` fills in the rest."""


cdef inline object field(object node, str key):
    """`node[key]`, or None if there is no such key or `node` is no dict."""
    if not isinstance(node, dict):
        return None
    cdef PyObject* found = PyDict_GetItem(node, key)
    return None if found is NULL else <object>found


cdef inline str string(object node, str key):
    value = field(node, key)
    return <str>value if isinstance(value, str) else None


cdef inline list sequence(object node, str key):
    value = field(node, key)
    return <list>value if isinstance(value, list) else []


cdef inline str spelling(object part, str camel, str snake):
    """Which of Gemini's two spellings holds an object in `part`. SDK dumps may have a null in the other."""
    if isinstance(field(part, camel), dict):
        return camel
    return snake if isinstance(field(part, snake), dict) else None


cdef inline object gemini_call(object part):
    key = spelling(part, "functionCall", "function_call")
    return None if key is None else field(part, key)


cdef inline object gemini_response(object part):
    key = spelling(part, "functionResponse", "function_response")
    return None if key is None else field(part, key)


cdef inline str gemini_key(object inner):
    return string(inner, "id") or string(inner, "name")


cdef inline bint is_thought(object part) except -1:
    return string(part, "type") in REASONING_BLOCKS or field(part, "thought") is True


cdef inline bint add(list links, object node, str key, Dialect dialect, bint lenient) except -1:
    if key is None:
        if not lenient or not isinstance(node, dict):
            return False
        key = ""
    cdef Link link = Link.__new__(Link)
    link.node = <dict>node
    link.key = key
    link.dialect = dialect
    links.append(link)
    return True


cdef Kind scan(object body, list links, bint lenient=False) except *:
    """Classify `body` and append its calls or its results to `links`.

    One without a string id cannot be paired, so it counts only if `lenient`.
    """
    cdef bint found = False
    cdef str speaker = string(body, "role")
    if speaker is None:
        if isinstance(field(body, "parts"), list):
            return scan_parts(body, None, links, lenient)
        return scan_item(body, links, lenient)
    if speaker == "assistant":
        return scan_assistant(body, links, lenient)
    if speaker == "tool":
        key = string(body, "tool_call_id")
        if key is not None or field(body, "parts") is None:
            return RESULTS if add(links, body, key, CHAT, lenient) else OTHER
    elif speaker == "user":
        content = field(body, "content")
        if isinstance(content, list):
            for block in <list>content:
                if string(block, "type") == "tool_result":
                    found |= add(links, block, string(block, "tool_use_id"), ANTHROPIC, lenient)
        if content is not None:
            return RESULTS if found else OTHER
    elif speaker == "function":
        if field(body, "parts") is None:
            return RESULTS if add(links, body, string(body, "name"), LEGACY, lenient) else OTHER
    elif speaker != "model":
        return OTHER
    return scan_parts(body, speaker, links, lenient)


cdef Kind scan_item(object body, list links, bint lenient) except *:
    cdef str label = string(body, "type")
    if label is None:
        return OTHER
    known = field(ITEM_KINDS, label)
    if known is None:
        return SPEECH if label.endswith("_call") else OTHER
    cdef Kind kind = <Kind><int>known
    if kind != CALLS and kind != RESULTS:
        return kind
    if label in ("tool_search_call", "tool_search_output") and string(body, "execution") != "client":
        return SPEECH
    key = string(body, "call_id")
    if key is None and label == "local_shell_call_output":
        key = string(body, "id")
    return kind if add(links, body, key, RESPONSES, lenient) else OTHER


cdef Kind scan_assistant(object body, list links, bint lenient) except *:
    cdef bint found = False, spoke = False, thought = False
    calls = field(body, "tool_calls")
    if isinstance(calls, list):
        for call in <list>calls:
            found |= add(links, call, string(call, "id"), CHAT, lenient)
        if found:
            return CALLS
    call = field(body, "function_call")
    if call is not None and add(links, call, string(call, "name"), LEGACY, lenient):
        return CALLS
    content = field(body, "content")
    if isinstance(content, str):
        spoke = len(<str>content) > 0
    elif isinstance(content, list):
        for block in <list>content:
            label = string(block, "type")
            if label == "tool_use":
                found |= add(links, block, string(block, "id"), ANTHROPIC, lenient)
                spoke = True
            elif label in TEXT_BLOCKS:
                spoke |= string(block, "text") != ""
            elif label in REASONING_BLOCKS:
                thought = True
            else:
                spoke = True
    elif content is not None:
        spoke = True
    elif "content" not in body:
        spoke = has_unknown_payload(body)
    if found:
        return CALLS
    if spoke:
        return SPEECH
    for key in PAYLOAD_FIELDS:
        if field(body, key):
            return SPEECH
    return REASONING if thought else EMPTY


cdef bint has_unknown_payload(object body) except -1:
    for key, value in (<dict>body).items():
        if value and key != "role":
            return True
    return False


cdef Kind scan_parts(object body, str speaker, list links, bint lenient) except *:
    cdef bint found = False, spoke = False, thought = False
    cdef list parts = sequence(body, "parts")
    if speaker is None or speaker == "model":
        for part in parts:
            inner = gemini_call(part)
            if inner is not None:
                found |= add(links, part, gemini_key(inner), GEMINI, lenient)
        if found:
            return CALLS
    if speaker != "model":
        for part in parts:
            inner = gemini_response(part)
            if inner is not None:
                found |= add(links, part, gemini_key(inner), GEMINI, lenient)
        return RESULTS if found else OTHER
    if not parts:
        return SPEECH if has_unknown_payload(body) else EMPTY
    for part in parts:
        if is_thought(part):
            thought = True
        elif not isinstance(part, dict) or any((<dict>part).values()):
            spoke = True
    return SPEECH if spoke else REASONING if thought else EMPTY


cdef tuple call_keys(Link call):
    """Every key under which a result may look for this call. Gemini may omit the id on either side."""
    if call.dialect != GEMINI:
        return ((call.dialect, call.key),)
    inner = gemini_call(call.node)
    name = string(inner, "name")
    return (("name", name), (GEMINI, call.key) if string(inner, "id") else ("no id", name))


cdef tuple result_keys(Link result):
    """Sets of keys that may find this result's call, best first. Within a set, the nearest call wins."""
    if result.dialect != GEMINI:
        return ([(result.dialect, result.key)],)
    inner = gemini_response(result.node)
    name = string(inner, "name")
    if string(inner, "id"):
        return ([(GEMINI, result.key)], [("no id", name)])
    return ([("no id", name), ("name", name)],)


cdef bint spans_messages(Dialect dialect) noexcept:
    """Whether consecutive assistant bodies are one response. In chat, results follow each message at once."""
    return dialect != CHAT and dialect != LEGACY


cdef bint accepts_split(Dialect dialect, Py_ssize_t call_bodies, Py_ssize_t result_bodies) noexcept:
    """Gemini wants the responses to one message's calls in one message."""
    return dialect != GEMINI or result_bodies <= 1 or result_bodies == call_bodies


cdef inline str holder(Dialect dialect):
    """The field that lists a message's results, or None where each result is a body of its own."""
    return "content" if dialect == ANTHROPIC else "parts" if dialect == GEMINI else None


cdef bint results_lead(dict body, list results) except -1:
    """Anthropic wants results ahead of anything else in their message."""
    if (<Link>results[0]).dialect != ANTHROPIC:
        return True
    cdef list blocks = sequence(body, "content")
    cdef Py_ssize_t index
    for index in range(len(results)):
        if blocks[index] is not (<Link>results[index]).node:
            return False
    return True


cdef bint has_remainder(dict body, list results) except -1:
    key = holder((<Link>results[0]).dialect)
    return key is not None and len(sequence(body, key)) > len(results)


cdef object remainder(dict body):
    """A body of results without them, or None if it holds nothing else."""
    cdef list results = []
    scan(body, results)
    if not has_remainder(body, results):
        return None
    key = holder((<Link>results[0]).dialect)
    taken = {id((<Link>result).node) for result in results}
    return {**body, key: [part for part in body[key] if id(part) not in taken]}


cdef bint completes_reasoning(object previous, dict body) except -1:
    """Responses refuses a reasoning item without the item that followed it, even an empty message."""
    return string(previous, "type") == "reasoning" and string(body, "type") == "message"


include "dialect_views.pxi"
include "dialect_edits.pxi"
