# New and edited bodies, each valid in its dialect. Part of dialects.pyx.

cdef str UNKNOWN_OUTCOME = (
    "The outcome of this tool call is unknown: no result was recorded. It may or may not have taken effect."
)
# A computer call can only be answered with an image. This is one transparent pixel.
cdef str BLANK_SCREEN = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAAC0lEQVR4nGNgAAIAAAUAAXpeqz8AAAAASUVORK5CYII="
)
# The field in which each hosted Responses item holds what its tool returned.
cdef dict HOSTED_OUTPUTS = {
    "mcp_call": "output",
    "file_search_call": "results",
    "web_search_call": "results",
    "code_interpreter_call": "outputs",
    "image_generation_call": "result",
    "program_output": "result",
}


cdef dict omit(dict node, tuple keys):
    return {key: value for key, value in node.items() if key not in keys}


cdef dict with_output(dict node, Dialect dialect, str words, bint failed):
    """A copy of a result node that says `words` and nothing else."""
    if dialect == GEMINI:
        key = spelling(node, "functionResponse", "function_response")
        response = {"error" if failed else "output": words}
        return {**node, key: {**omit(node[key], ("parts",)), "response": response}}
    if dialect == ANTHROPIC:
        return {**node, "content": words, "is_error": True} if failed else {**node, "content": words}
    label = string(node, "type")
    if dialect != RESPONSES:
        if failed and label == "tool":  # LangChain
            return {**node, "content": words, "status": "error"}
        return {**node, "content": ERROR_PREFIX + words if failed else words}
    if label == "shell_call_output":
        outcome = {"type": "exit", "exit_code": int(failed)}
        streams = {"stdout": "", "stderr": words} if failed else {"stdout": words, "stderr": ""}
        return {**node, "output": [{**streams, "outcome": outcome}]}
    if label == "apply_patch_call_output":
        return {**node, "output": words, "status": "failed"} if failed else {**node, "output": words}
    if label == "computer_call_output":
        node = {**node, "output": {"type": "computer_screenshot", "image_url": BLANK_SCREEN}}
    elif label == "tool_search_output":
        node = {**node, "execution": "client", "tools": []}
    else:
        return {**node, "output": ERROR_PREFIX + words if failed else words}
    return {**node, "status": "incomplete"} if failed else node


cdef dict unknown_result(Link call):
    """The result node for a call whose real result was never stored."""
    if call.dialect == CHAT:
        node = {"role": "tool", "tool_call_id": call.key}
    elif call.dialect == LEGACY:
        node = {"role": "function", "name": call.key}
    elif call.dialect == RESPONSES:
        node = {"type": OUTPUT_TYPES[call.node["type"]], "call_id": call.key}
        if field(call.node, "caller") is not None:
            node["caller"] = call.node["caller"]
    elif call.dialect == ANTHROPIC:
        node = {"type": "tool_result", "tool_use_id": call.key}
    else:
        inner = gemini_call(call.node)
        key = "functionResponse" if inner is field(call.node, "functionCall") else "function_response"
        node = {key: {name: inner[name] for name in ("id", "name") if string(inner, name) is not None}}
    return with_output(node, call.dialect, UNKNOWN_OUTCOME, True)


cdef list result_messages(Dialect dialect, list nodes, object carrier):
    """The bodies that deliver these results. A `carrier`, their stored body, keeps its other content."""
    key = holder(dialect)
    if key is None or not nodes:
        return nodes
    if carrier is None:
        return [{"role": "user", key: nodes}]
    return [{**carrier, key: nodes + sequence(remainder(carrier), key)}]


cdef dict with_nodes(dict body, dict edits):
    """`body` with the provider message, or blocks of it, replaced. `edits` is keyed by their `id()`."""
    key = envelope_field(body)
    message = body if key is None else body[key]
    edited = edits.get(id(message), message)
    for name in ("content", "parts"):
        blocks = sequence(edited, name)
        if any([id(block) in edits for block in blocks]):
            edited = {**edited, name: [edits.get(id(block), block) for block in blocks]}
    if edited is message:
        return body
    return edited if key is None else {**body, key: edited}


cdef list stored_results(dict body):
    """The results in `body`, pointing at its own nodes and not at a view of them."""
    cdef list results = links_of(unwrap(body), RESULTS)
    if results and langchain_role(body) == "tool" and (<Link>results[0]).dialect == CHAT:
        (<Link>results[0]).node = body
    return results


def with_error_result(body, call_id, reason):
    """A copy in which the result of `call_id` is an error that gives `reason`."""
    cdef Link result
    edits = {
        id(result.node): with_output(result.node, result.dialect, reason, True)
        for result in stored_results(body)
        if result.key == call_id
    }
    return dict(with_nodes(body, edits))


def summary_message(text, like):
    """A user message in the dialect of the bodies in `like`."""
    for body in like:
        if isinstance(field(body, "parts"), list):
            return {"role": "user", "parts": [{"text": text}]}
    return {"role": "user", "content": text}  # valid in the other three


def without_content(body):
    """The body minus its content or parts."""
    return omit(body, ("content", "parts"))


cdef object without_hosted_output(object node, str placeholder):
    """A hosted tool's item, block or part without what the tool returned; None for any other node."""
    label = string(node, "type") or ""
    key = HOSTED_OUTPUTS.get(label)
    if key is not None and field(node, key):
        return {**node, key: placeholder if label in ("mcp_call", "program_output") else None}
    if label == "mcp_tool_result":
        return {**node, "content": placeholder}
    if label == "server_tool_result":  # LangChain
        return {**node, "output": placeholder}
    if label.endswith("_tool_result"):
        # These have no free-text form, but each has this error form.
        return {**node, "content": {"type": label + "_error", "error_code": "unavailable"}}
    key = spelling(node, "codeExecutionResult", "code_execution_result")
    return None if key is None else {**node, key: {**node[key], "output": placeholder}}


def without_tool_output(body, placeholder):
    """The body with `placeholder` for all that tools returned; the same object if that changes nothing."""
    cdef Link result
    cdef dict edits = {}
    message = unwrap(body)
    for node in (message, *blocks_of(message)):
        edited = without_hosted_output(node, placeholder)
        if edited is not None:
            edits[id(node)] = edited
    for result in stored_results(body):
        failed = as_result(result).is_error
        edits[id(result.node)] = with_output(result.node, result.dialect, placeholder, failed)
    edited = with_nodes(body, edits)
    # Frameworks keep a second, structured copy of the output beside the message.
    if envelope_field(body) == "message":
        edited = omit(edited, ("toolUseResult", "tool_use_result"))
    elif langchain_role(body) == "tool" and field(body, "artifact") is not None:
        edited = {**edited, "artifact": None}
    edited = with_progress(edited, lambda entry: without_tool_output(entry, placeholder))
    return body if edited == body else edited


cdef dict with_progress(dict body, object edit):
    """Apply `edit` to the child agent's entries that a Claude progress entry repeats."""
    data = field(body, "data")
    if string(body, "type") != "progress" or not isinstance(data, dict):
        return body
    data = dict(data)
    if envelope_field(data.get("message")):
        data["message"] = edit(data["message"])
    entries = sequence(data, "normalizedMessages")
    if entries:
        data["normalizedMessages"] = [edit(entry) if envelope_field(entry) else entry for entry in entries]
    return body if data == body["data"] else {**body, "data": data}


cdef dict strip_reasoning(dict message):
    edited = omit(message, REASONING_FIELDS)
    for key in ("content", "parts"):
        if sequence(message, key):
            edited[key] = [block for block in message[key] if not is_thought(block) or gemini_call(block)]
    for key in ("additional_kwargs", "provider_specific_fields"):
        if isinstance(message.get(key), dict):
            edited[key] = omit(message[key], REASONING_FIELDS)
    return message if edited == message else edited


def without_reasoning(body):
    """The body without its reasoning: the same object if it has none, None if it has nothing else.

    An envelope always stays, because its framework links to it. So does the signature on a Gemini call or
    answer, which the provider demands back.
    """
    if string(body, "type") == "reasoning":
        return None
    if role(body) != "assistant":
        return with_progress(body, without_reasoning)
    key = envelope_field(body)
    message = body if key is None else body[key]
    edited = strip_reasoning(message)
    if edited is message:
        return body
    if key is not None:
        return {**body, key: edited}
    return None if scan(edited, []) == EMPTY else edited
