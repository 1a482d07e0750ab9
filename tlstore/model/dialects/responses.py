"""OpenAI's Responses API: each call, result and piece of reasoning is an item of its own."""

from typing import Any

from tlstore.model.dialects._scan import ID, MORE_CALLS, PROMPT, REASONING, RESULTS, SPEECH, TEXT
from tlstore.model.dialects.base import ERROR_PREFIX, Block, Dialect, Node, ToolResult, field, pick, sequence, string

# Items that the client must answer, and the type of each answer.
_OUTPUT_TYPES = {
    **{f"{tool}_call": f"{tool}_call_output" for tool in ("function", "custom_tool", "computer", "apply_patch")},
    **{f"{tool}_call": f"{tool}_call_output" for tool in ("shell", "local_shell")},
    "tool_search_call": "tool_search_output",
}
_RESULT_TYPES = frozenset(_OUTPUT_TYPES.values())
# The field in which each hosted item holds what its tool returned.
_HOSTED_OUTPUTS = {
    "mcp_call": "output",
    "file_search_call": "results",
    "web_search_call": "results",
    "code_interpreter_call": "outputs",
    "image_generation_call": "result",
    "program_output": "result",
}
_HOSTED = frozenset((*_HOSTED_OUTPUTS, "mcp_list_tools", "mcp_approval_request", "program", "tool_search_output"))
_OTHER = ("compaction", "item_reference", "message", "mcp_approval_response")
_ARGUMENTS = ("arguments", "input", "action", "actions", "operation", "queries", "code")
_PARTS = {"input_text": None, "output_text": None, "input_image": "image", "input_file": "file"}
# A computer call can only be answered with an image. This is one transparent pixel.
_BLANK_SCREEN = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAAC0lEQVR4nGNgAAIAAAUAAXpeqz8AAAAASUVORK5CYII="
)
_INPUT = [({"type": "input_text"}, {"type": "input_image"}, {"type": "input_file"})]


class Responses(Dialect):
    spans_messages = True
    opaque_fields = ("encrypted_content", "result")
    shapes = (
        (PROMPT, {"role": "user", "content": _INPUT}),
        (SPEECH, {"role": "assistant", "content": [{"type": "output_text", "text": TEXT}], "tool_calls": None}),
        (REASONING, {"type": "reasoning"}),
        (MORE_CALLS, {"type": "function_call", "call_id": ID}),
        (RESULTS, {"type": "function_call_output", "call_id": ID}),
    )

    def claims(self, message: Node) -> bool:
        role, content = message.get("role"), message.get("content")
        if role is None:
            label = string(message, "type") or ""
            return label.endswith(("_call", "_call_output")) or label in _HOSTED or label in ("reasoning", *_OTHER)
        if role not in ("user", "assistant", "system", "developer") or message.get("tool_calls"):
            return False
        if isinstance(content, list) and any(string(part, "type") in _PARTS for part in content):
            return True
        # Anthropic's responses have this type too.
        return message.get("type") == "message" and (not content or isinstance(content, str))

    def role(self, message: Node) -> str | None:
        return string(message, "role") or (None if message["type"] in _OTHER else "assistant")

    def blocks(self, message: Node) -> list[Block]:
        if message.get("role") is not None or message["type"] == "message":
            return self.content_blocks(message.get("content"))
        label, id = message["type"], string(message, "call_id")
        if label == "reasoning":
            return [Block("reasoning", message, message)]
        if label in _OTHER:
            return [Block("other", message)]
        client = not label.startswith("tool_search") or message.get("execution") == "client"
        if client and label in _RESULT_TYPES:
            if id is None and label == "local_shell_call_output":
                id = string(message, "id")
            return [Block("result", message, message.get("output"), id)]
        name, arguments = string(message, "name") or "", pick(message, *_ARGUMENTS)
        if client and label in _OUTPUT_TYPES:
            return [Block("call", message, arguments[0] if arguments else None, id, name or label[: -len("_call")])]
        call = Block("hosted_call", message, [*arguments, message.get("error")], None, name)
        output = message.get(_HOSTED_OUTPUTS.get(label, ""))
        return [call, Block("hosted_result", message, output)] if output else [call]

    def block(self, node: Any) -> Block | None:
        label = string(node, "type")
        if kind := _PARTS.get(label or ""):
            return Block("media", node, kind)
        if label in _PARTS or label in ("text", "refusal"):
            return Block("text", node, string(node, "text") or string(node, "refusal") or "")
        return None

    def result(self, block: Block) -> ToolResult:
        result, label = super().result(block), block.node["type"]
        if label == "shell_call_output":
            outcomes = [field(command, "outcome") for command in sequence(block.node, "output")]
            if any(field(outcome, "exit_code") or field(outcome, "type") == "timeout" for outcome in outcomes):
                return result._replace(is_error=True)
        return result._replace(text="") if label == "computer_call_output" else result

    def result_for(self, call: Block) -> Node:
        node = {"type": _OUTPUT_TYPES[call.node["type"]], "call_id": call.id}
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
            case _:
                return {**node, "output": ERROR_PREFIX + text if failed else text}
        return {**node, "status": "incomplete"} if failed else node

    def without_hosted_output(self, node: Node, placeholder: str) -> Node:
        label = node["type"]
        return {**node, _HOSTED_OUTPUTS[label]: placeholder if label in ("mcp_call", "program_output") else None}

    def without_reasoning(self, message: Node, blocks: list[Block]) -> Node | None:
        return None

    def needs_empty(self, previous: Node, message: Node) -> bool:
        return previous.get("type") == "reasoning" and message.get("type") == "message"

    def opaque_keys(self, node: Node) -> tuple[str, ...]:
        return ("result",) if node.get("type") == "image_generation_call" else ("encrypted_content",)
