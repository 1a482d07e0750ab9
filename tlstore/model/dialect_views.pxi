# Read-only views of a body. Part of dialects.pyx.

cdef dict LANGCHAIN_ROLES = {
    "human": "user",
    "ai": "assistant",
    "tool": "tool",
    "system": "system",
    "HumanMessageChunk": "user",
    "AIMessageChunk": "assistant",
    "ToolMessageChunk": "tool",
    "SystemMessageChunk": "system",
}
cdef tuple REASONING_FIELDS = (
    "reasoning_content",
    "reasoning",
    "thinking",
    "reasoning_details",
    "thinking_blocks",
)
cdef tuple THOUGHT_FIELDS = ("thinking", "reasoning", "summary", "text", "content")
cdef tuple FAILED_STATES = ("error", "failed", "incomplete")
cdef tuple ARGUMENT_FIELDS = ("arguments", "input", "args", "action", "actions", "operation")
# Where hosted tools and documents keep what a person could read.
cdef tuple HOSTED_FIELDS = (
    *ARGUMENT_FIELDS,
    *("name", "queries", "code", "title", "source", "content"),
    *("output", "outputs", "result", "results", "error"),
    *("executableCode", "executable_code", "codeExecutionResult", "code_execution_result"),
)
cdef tuple SEALED_FIELDS = (
    "signature",
    "thoughtSignature",
    "thought_signature",
    "encrypted_content",
    "encrypted_index",
    "encrypted_stdout",
)
cdef tuple MEDIA_LABELS = ("mimeType", "mime_type", "format", "transcript")
cdef tuple LABEL_FIELDS = ("type", "mimeType", "mime_type", "media_type", "tool_use_id")
# Chat and most Responses results have no error flag, so their text says it.
cdef str ERROR_PREFIX = "Error: "
cdef str BLOB = r"data:[\w/+.;=-]{0,100};base64,[\w+/=-]*|(?<![\w+/-])[\w+/-]{200,}+=*"
cdef object blob_pattern = None


cdef str envelope_field(object body):
    """The field in which a Claude transcript entry or an ADK event holds its provider message."""
    if field(body, "role") is not None:
        return None
    if string(body, "type") in ("user", "assistant") and isinstance(field(body, "message"), dict):
        return "message"
    if isinstance(field(body, "content"), dict) and "author" in body:
        return "content"
    return None


cdef str langchain_role(object body):
    if field(body, "role") is not None or field(body, "content") is None:
        return None
    return LANGCHAIN_ROLES.get(string(body, "type"))


cdef object unwrap(object body):
    """The provider message inside a framework's envelope; any other body as it is."""
    key = envelope_field(body)
    if key is not None:
        return body[key]
    speaker = langchain_role(body)
    return body if speaker is None else {**body, "role": speaker}


cdef list links_of(object message, Kind kind):
    cdef list links = []
    return links if scan(message, links, True) == kind else []


cdef list blocks_of(object message):
    return sequence(message, "content") or sequence(message, "parts")


cdef str joined(list pieces):
    return "\n".join([piece for piece in pieces if piece])


cdef str visible(object content):
    if isinstance(content, str):
        return content
    cdef list pieces = []
    for block in content if isinstance(content, list) else (content,):
        if isinstance(block, str):
            pieces.append(block)
        elif not is_thought(block):
            pieces += [string(block, key) for key in ("text", "refusal", "stdout", "stderr")]
    return joined(pieces)


cdef object as_call(Link call):
    node = call.node
    if call.dialect == GEMINI:
        node = gemini_call(node)
    elif call.dialect == CHAT:
        node = field(node, "function") or field(node, "custom") or node
    name = string(node, "name") or (string(node, "type") or "").removesuffix("_call")
    for key in ARGUMENT_FIELDS:
        arguments = field(node, key)
        if arguments is not None:
            break
    return ToolCall(call.key, name, arguments)


cdef object output_of(Link result):
    if result.dialect == GEMINI:
        return field(gemini_response(result.node), "response")
    return field(result.node, "output" if result.dialect == RESPONSES else "content")


cdef object as_result(Link result):
    node = result.node
    output = output_of(result)
    cdef bint failed = field(node, "is_error") is True or string(node, "status") in FAILED_STATES
    if result.dialect == GEMINI:
        failed = bool(field(output, "error"))
        if isinstance(output, dict) and len(output) == 1:
            output = string(output, "output") or string(output, "result") or string(output, "error") or output
    if isinstance(output, dict) and string(node, "type") != "computer_call_output":
        return ToolResult(result.key, as_json(output), failed)
    words = visible(output)
    if string(node, "type") == "shell_call_output":
        for command in sequence(node, "output"):
            outcome = field(command, "outcome")
            failed |= bool(field(outcome, "exit_code")) or string(outcome, "type") == "timeout"
    elif holder(result.dialect) is None and "status" not in node:
        failed |= words.startswith(ERROR_PREFIX)
    return ToolResult(result.key, words, failed)


cdef str as_json(object value):
    try:
        return json.dumps(value, ensure_ascii=False)
    except ValueError:  # an integer with more digits than Python prints
        return ""


def role(body):
    """system, developer, user, assistant or tool; any other role as it is; None if there is none."""
    message = unwrap(body)
    cdef list links = []
    cdef Kind kind = scan(message, links, True)
    if kind == RESULTS and not has_remainder(message, links):
        return "tool"
    if kind != RESULTS and kind != OTHER:
        return "assistant"
    speaker = string(message, "role")
    return "tool" if speaker == "function" else speaker


def text(body):
    """The visible text. For a tool message, the text of its results."""
    message = unwrap(body)
    if role(body) == "tool":
        return joined([result.text for result in tool_results(body)])
    return own_text(message)


cdef str own_text(object message):
    if is_thought(message):
        return ""
    content = field(message, "content") or field(message, "parts")
    spoken = string(field(message, "audio"), "transcript")
    return joined([visible(content), string(message, "refusal"), spoken])


cdef str thought_text(object value):
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return joined([thought_text(item) for item in value])
    if isinstance(value, dict):
        return joined([thought_text(value.get(key)) for key in THOUGHT_FIELDS])
    return ""


def reasoning(body):
    """The reasoning that a person can read."""
    message = unwrap(body)
    if is_thought(message):
        return thought_text(message)
    if role(body) != "assistant":
        return ""
    cdef list found = [block for block in blocks_of(message) if is_thought(block)]
    for source in (message, field(message, "additional_kwargs")):
        found += [field(source, key) for key in REASONING_FIELDS]
    # Gateways repeat the same reasoning in several fields.
    return joined(list(dict.fromkeys([thought_text(item) for item in found])))


def tool_calls(body):
    """The calls that the client must answer, arguments as stored. One paired by name has that as its id."""
    return [as_call(call) for call in links_of(unwrap(body), CALLS)]


def tool_results(body):
    """The client's answers to calls. Tools that the provider runs itself are in neither list."""
    return [as_result(result) for result in links_of(unwrap(body), RESULTS)]


def is_user_turn(body):
    """Whether this is a real user message, with no tool result in it."""
    message = unwrap(body)
    speaker = string(message, "role")
    if speaker is None and sequence(message, "parts"):
        speaker = "user"  # Gemini's default
    return speaker == "user" and scan(message, [], True) == OTHER


def is_instruction(body):
    """Whether this is a system or developer message."""
    return string(unwrap(body), "role") in ("system", "developer")


def opaque_keys(node):
    """This object's keys that hold signatures, signed or encrypted reasoning, or base64 media."""
    cdef tuple keys = sealed_keys(node)
    if string(node, "signature") or string(node, "thoughtSignature") or string(node, "thought_signature"):
        if is_thought(node) or string(node, "type") == "reasoning.text":
            return (*keys, "thinking", "reasoning", "text")
    return keys


cdef tuple sealed_keys(object node):
    label = string(node, "type")
    if label == "image_generation_call":
        return (*SEALED_FIELDS, "result")
    if label in ("base64", "redacted_thinking", "reasoning.encrypted", "image", "audio"):
        return (*SEALED_FIELDS, "data", "base64")
    data = string(node, "data")
    if data is not None and " " not in data:
        for key in MEDIA_LABELS:
            if key in node:
                return (*SEALED_FIELDS, "data")
    return SEALED_FIELDS


cdef int gather(object value, list pieces, int depth=0) except -1:
    """Append the readable values in a tree, looking inside JSON that is held in a string."""
    if depth > 200:
        return 0
    if isinstance(value, str):
        if (<str>value)[:64].lstrip().startswith(("{", "[")):
            try:
                value = json.loads(value)
            except (ValueError, RecursionError):
                pieces.append(value)
            else:
                gather(value, pieces, depth + 1)
        else:
            pieces.append(value)
    elif isinstance(value, dict):
        sealed = sealed_keys(value)
        for key, item in (<dict>value).items():
            if not (isinstance(item, str) and (key in sealed or (key in LABEL_FIELDS and is_block(value)))):
                gather(item, pieces, depth + 1)
    elif isinstance(value, list):
        for item in <list>value:
            gather(item, pieces, depth + 1)
    elif isinstance(value, (int, float)) and not isinstance(value, bool):
        pieces.append(as_json(value))
    return 0


cdef bint is_block(dict node) except -1:
    """Whether this object's `type` is a provider's label rather than a tool's own data."""
    label = string(node, "type") or ""
    return label in TEXT_BLOCKS or label.endswith(("image", "_result", "_screenshot")) or "data" in node


cdef str without_blobs(str words):
    global blob_pattern
    if len(words) < 200 and ";base64," not in words:
        return words
    if blob_pattern is None:
        import re

        blob_pattern = re.compile(BLOB, re.ASCII)
    return blob_pattern.sub(" ", words)


def searchable(body):
    """Text, readable reasoning, tool names, argument values and results: no keys, base64 or signatures."""
    message = unwrap(body)
    cdef list links = []
    cdef Kind kind = scan(message, links, True)
    cdef list pieces = [reasoning(body)]
    cdef Link link
    if kind != RESULTS or holder((<Link>links[0]).dialect) is not None:
        pieces.append(own_text(message))
        linked = {id(link.node) for link in links}
        hosted = [message] if kind == SPEECH and field(message, "role") is None else blocks_of(message)
        for node in hosted:
            if isinstance(node, dict) and id(node) not in linked and not is_thought(node):
                sealed = sealed_keys(node)
                gather([node.get(key) for key in HOSTED_FIELDS if key not in sealed], pieces)
    for link in links:
        if kind == CALLS:
            call = as_call(link)
            pieces.append(call.name)
            gather(call.arguments, pieces)
        else:
            gather(output_of(link), pieces)
    return without_blobs(joined(pieces)).strip()
