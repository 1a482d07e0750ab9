"""Messages of every kind, and an agent that runs offline."""

from pydantic_ai import Agent, Conversation, DeferredToolRequests
from pydantic_ai import messages as m
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage

IMAGE = b"\x89PNG\r\n\x1a\n\xfb\xff\xfe" * 3


def ask(text):
    return m.ModelRequest([m.UserPromptPart(text)])


def say(text):
    return m.ModelResponse([m.TextPart(text)])


def texts(conversation):
    return [getattr(message.parts[-1], "content", None) for message in conversation.messages]


async def start(store, id, *words, **options):
    messages = [(say if index % 2 else ask)(text) for index, text in enumerate(words)]
    return await store.save(Conversation(conversation_id=id, messages=messages), **options)


def rich(text):
    """A history with each kind of part that holds a user's text or a file."""
    image, link = m.BinaryImage(IMAGE, media_type="image/png"), m.ImageUrl("https://example.com/man.png")
    uploaded, openai = m.UploadedFile("file-1", "openai"), {"provider_name": "openai"}
    invalid = [{"type": "missing", "loc": ("city",), "msg": text, "input": {text: text}}]
    discovered = {"discovered_tools": [{"name": "map"}], "message": text}
    state = [m.StatePart(key="mood", content=text)] if hasattr(m, "StatePart") else []  # which 2.81 lacks
    citation = m.Citation(sources=[m.WebCitationSource(url="https://example.com", title=text)])
    prompt = [text, image, link, uploaded, m.TextContent(text), m.StructuredContent({"who": text}, tag="seen")]
    return [
        m.ModelRequest([m.SystemPromptPart(text), m.UserPromptPart([*prompt, m.CachePoint()])], instructions=text),
        m.ModelResponse(
            [
                m.ThinkingPart(text, id="rs_1", signature="SEALED", **openai),
                m.NativeToolCallPart("web_search", {"query": text}, "n1", **openai),
                m.NativeToolReturnPart("web_search", {"found": text}, "n1", **openai),
                m.ToolCallPart("weather", {"city": text}, "c1", id="fc_1", **openai),
                m.ToolCallPart("weather", '{"city": 1}', "c2"),
                m.ToolSearchCallPart(args={"queries": [text]}, tool_call_id="c3"),
            ],
            usage=RequestUsage(input_tokens=3, details={"extra": 1}),
            finish_reason="tool_call",
            model_name="model-1",
        ),
        m.ModelRequest(
            [
                m.ToolReturnPart("weather", [{"sky": text}, link, image], "c1", metadata={"raw": text}),
                m.ToolReturnPart("weather", text, "c2", outcome="retried", retry=m.RetryInfo(cause="model_retry")),
                m.ToolSearchReturnPart(content=discovered, tool_call_id="c3"),
            ]
        ),
        m.ModelResponse([m.ThinkingPart(text, signature="SEALED", **openai)], state="incomplete"),
        m.ModelRequest([m.RetryFeedbackPart(invalid, retry=m.RetryInfo(cause="validation_error"))]),
        m.ModelResponse([m.FilePart(image), m.SpeechPart(speaker="assistant", transcript=text)]),
        m.ModelRequest([m.CompactionPart(text), *state, m.UserPromptPart(text)]),
        m.ModelResponse([m.TextPart(text, id="msg_1", citations=[citation], **openai)]),
    ]  # fmt: skip


def agent(output="rain"):
    """It calls the tool that a prompt starts with, and otherwise says how many messages it was sent."""

    async def reply(messages, info):
        last = messages[-1].parts[-1]
        tool, _, rest = str(getattr(last, "content", "")).partition(" ")
        if isinstance(last, m.UserPromptPart) and tool in ("weather", "book"):
            return m.ModelResponse([m.ToolCallPart(tool, {"city": rest})])
        return say(f"seen {len(messages)}")

    made = Agent(FunctionModel(reply), output_type=[str, DeferredToolRequests], system_prompt="Be brief")

    @made.tool_plain
    async def weather(city: str) -> str:
        return output

    @made.tool_plain(requires_approval=True)
    async def book(city: str) -> str:
        return f"booked {city}"

    return made


async def turn(store, id, prompt=None, **options):
    conversation = await store.load(id) or Conversation(conversation_id=id)
    result = await agent().run(prompt, conversation=conversation, **options)
    await store.save(result)
    return result.output


async def approve(store, id):
    (call,) = (await store.load(id)).deferred_tool_requests.approvals
    results = (await store.load(id)).deferred_tool_requests.build_results(approvals={call.tool_call_id: True})
    return await turn(store, id, deferred_tool_results=results)
