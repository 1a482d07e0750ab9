"""OpenAI's Responses API: each call, result and piece of reasoning is an item of its own."""

from typing import Any

from tlstore.model.dialects._scan import ID, MORE_CALLS, PROMPT, REASONING, RESULTS, SPEECH, TEXT
from tlstore.model.dialects.base import (
    ERROR_PREFIX,
    Block,
    Dialect,
    Media,
    Node,
    ToolResult,
    field,
    omit,
    pick,
    sequence,
    string,
)

_CLIENT_TOOLS = ("function", "custom_tool", "computer", "apply_patch", "shell", "local_shell")
# Each kind of call, and the type of its answer.
_OUTPUT_TYPES = {
    **{f"{tool}_call": f"{tool}_call_output" for tool in (*_CLIENT_TOOLS, "video_metadata", "video_read")},
    "tool_search_call": "tool_search_output",
}
_RESULT_TYPES = frozenset(_OUTPUT_TYPES.values())
# The client runs these only if their `execution` says so.
_EITHER_SIDE = ("tool_search", "video_")
# Hosted items that must come in pairs.
_PAIRED = ("program", "video_")
# The field in which each hosted item holds what its tool returned.
_HOSTED_OUTPUTS = {
    **dict.fromkeys(("file_search_call", "web_search_call"), "results"),
    **dict.fromkeys(("image_generation_call", "program_output"), "result"),
    **dict.fromkeys(("mcp_call", "clock_call_output", "multi_agent_call_output"), "output"),
    **dict.fromkeys(("video_metadata_call_output", "video_read_call_output"), "output"),
    "code_interpreter_call": "outputs",
    "tool_search_output": "tools",
}
_HOSTED_CALLS = ("mcp_list_tools", "mcp_approval_request", "program", "clock_call", "multi_agent_call")
# Items that no model's response needs to follow or precede.
_OTHER = (
    "additional_tools", "agent_message", "compaction", "compaction_trigger", "configuration_update",
    "current_time_reminder", "item_reference", "mcp_approval_response", "message", "reasoning_deadline",
)  # fmt: skip
_ITEMS = frozenset((*_OUTPUT_TYPES, *_RESULT_TYPES, *_HOSTED_OUTPUTS, *_HOSTED_CALLS, *_OTHER, "reasoning"))
# The provider ties these to their reasoning by their id, and takes them without one.
_TIED = frozenset(
    (
        "message",
        "web_search_call",
        "tool_search_call",
        *(f"{tool}_call" for tool in _CLIENT_TOOLS if tool != "computer"),
    )
)
_ARGUMENTS = ("arguments", "input", "action", "actions", "operation", "queries", "code")
_PARTS = ("input_text", "output_text", "input_image", "input_file")
# A computer call can only be answered with an image. This is one transparent pixel.
_BLANK_SCREEN = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAAC0lEQVR4nGNgAAIAAAUAAXpeqz8AAAAASUVORK5CYII="
)
_INPUT = [({"type": "input_text"}, {"type": "input_image"}, {"type": "input_file"})]


class Responses(Dialect):
    spans_messages = refuses_lone_reasoning = compacts_after_prompts = True
    opaque_fields = ("encrypted_content", "result")
    shapes = (
        (PROMPT, {"role": "user", "content": _INPUT}),
        (SPEECH, {"role": "assistant", "content": [{"type": "output_text", "text": TEXT}], "tool_calls": None}),
        (REASONING, {"type": "reasoning"}),
        (MORE_CALLS, {"type": "function_call", "call_id": ID, "async": None, "caller": None}),
        (RESULTS, {"type": "function_call_output", "call_id": ID}),
    )

    def claims(self, message: Node) -> bool:
        role, content = message.get("role"), message.get("content")
        if role is None:
            label = string(message, "type") or ""
            is_reference = message.keys() == {"id"} and "_" in (string(message, "id") or "")
            return is_reference or label in _ITEMS or label.endswith(("_call", "_call_output"))
        if role not in ("user", "assistant", "system", "developer") or message.get("tool_calls"):
            return False
        if isinstance(content, list) and any(string(part, "type") in _PARTS for part in content):
            return True
        # Anthropic's responses have this type too.
        return message.get("type") in ("message", "additional_tools") and (not content or isinstance(content, str))

    def role(self, message: Node) -> str | None:
        return string(message, "role") or (None if message.get("type") in (None, *_OTHER) else "assistant")

    def blocks(self, message: Node) -> list[Block]:
        label, id = message.get("type", "item_reference"), string(message, "call_id")
        if message.get("role") is not None or label == "message":
            return self.content_blocks(message.get("content"))
        if label == "reasoning":
            return [Block("reasoning", message, message)]
        if label in ("compaction", "item_reference"):
            return [Block("compaction" if label == "compaction" else "reference", message)]
        if label in _OTHER:
            return [Block("other", message, message.get("content"))]
        if label not in _ITEMS:
            return [Block("unknown", message)]
        client = not label.startswith(_EITHER_SIDE) or message.get("execution") == "client"
        if label in _RESULT_TYPES and (client or (label.startswith("video_") and "execution" not in message)):
            if id is None and label == "local_shell_call_output":
                id = string(message, "id")
            return [Block("result", message, message.get("output"), id)]
        name = string(message, "name") or label.removesuffix("_call")
        arguments = pick(message, *_ARGUMENTS)
        if client and label in _OUTPUT_TYPES:
            status = message.get("status")
            is_async = message.get("async") is True and status in (None, "completed")
            is_running = label == "shell_call" and status in (None, "in_progress") and self.caller(message) is not None
            value = arguments[0] if arguments else None
            return [Block("call", message, value, id, name, open_ended=is_async or is_running)]
        id = id if label.startswith(_PAIRED) else None
        output = message.get(_HOSTED_OUTPUTS.get(label, "")) or field(message.get("error"), "content")
        if label.endswith("_output"):
            return [Block("hosted_result", message, output, id)]
        call = Block("hosted_call", message, [*arguments, string(message, "error")], id, name)
        if output and label == "image_generation_call":
            image = Media("image", f"image/{message.get('output_format') or 'png'}", data=string(message, "result"))
            return [call, Block("media", message, image), Block("hosted_result", message)]
        return [call, Block("hosted_result", message, output)] if output else [call]

    def block(self, node: Any) -> Block | None:
        match string(node, "type"):
            case "input_image" | "computer_screenshot":
                return Block("media", node, Media.at("image", string(node, "image_url")))
            case "input_file":
                url = string(node, "file_data") or string(node, "file_url")
                return Block("media", node, Media.at("file", url, string(node, "filename")))
            case "input_text" | "output_text" | "text" | "refusal":
                return Block("text", node, string(node, "text") or string(node, "refusal") or "")
        return None

    def output_blocks(self, result: Block) -> list[Block]:
        if result.node["type"] == "computer_call_output":
            return self.content_blocks([result.value])
        return super().output_blocks(result)

    def caller(self, node: Node) -> str | None:
        return string(node.get("caller"), "caller_id")

    def with_empty_arguments(self, node: Node) -> Node:
        return {**node, "arguments": "{}"} if node["type"] == "function_call" else node

    def result(self, block: Block) -> ToolResult:
        result, label = super().result(block), block.node["type"]
        if label.startswith("video_"):  # always "completed"
            return result._replace(is_error=result.text.startswith(ERROR_PREFIX))
        if label == "shell_call_output":
            outcomes = [field(command, "outcome") for command in sequence(block.node, "output")]
            if any(field(outcome, "exit_code") or field(outcome, "type") == "timeout" for outcome in outcomes):
                return result._replace(is_error=True)
        return result._replace(text="") if label == "computer_call_output" else result

    def result_for(self, call: Block) -> Node:
        node = {"type": _OUTPUT_TYPES[call.node["type"]], "call_id": call.id}
        if call.node["type"] == "local_shell_call":
            node["id"] = call.id
        return node if call.node.get("caller") is None else {**node, "caller": call.node["caller"]}

    def with_output(self, node: Node, text: str, failed: bool) -> Node:
        match node["type"]:
            case "shell_call_output":
                streams = {"stdout": "", "stderr": text} if failed else {"stdout": text, "stderr": ""}
                return {**node, "output": [{**streams, "outcome": {"type": "exit", "exit_code": int(failed)}}]}
            case "apply_patch_call_output":
                return {**node, "output": text, "status": "failed"} if failed else {**node, "output": text}
            case "computer_call_output":
                node = {**node, "output": {"type": "computer_screenshot", "image_url": _BLANK_SCREEN}}
            case "tool_search_output":
                node = {**node, "execution": "client", "tools": []}
            case "video_metadata_call_output" | "video_read_call_output" as label:
                status = {"status": "completed"} if label == "video_read_call_output" else {}
                return {**node, **status, "execution": "client", "output": ERROR_PREFIX + text if failed else text}
            case _:
                return {**node, "output": ERROR_PREFIX + text if failed else text}
        return {**node, "status": "incomplete"} if failed else node

    def without_hosted_output(self, node: Node, placeholder: str) -> Node:
        label, key = node["type"], _HOSTED_OUTPUTS.get(node["type"], "")
        if field(node.get("error"), "content"):
            node = {**node, "error": {**node["error"], "content": placeholder}}
        if not node.get(key):
            return node
        if label in ("multi_agent_call_output", "tool_search_output"):
            return {**node, key: [{"type": "output_text", "text": placeholder}] if key == "output" else []}
        return {**node, key: placeholder if key == "output" or label == "program_output" else None}

    def without_reasoning_ids(self, message: Node) -> Node:
        is_tied = "id" in message and string(message, "type") in _TIED and self.role(message) == "assistant"
        return omit(message, "id") if is_tied else message

    def needs_empty(self, previous: Node, message: Node) -> bool:
        return previous.get("type") == "reasoning" and message.get("type") == "message"

    def opaque_keys(self, node: Node) -> tuple[str, ...]:
        return ("result",) if node.get("type") == "image_generation_call" else ("encrypted_content",)
