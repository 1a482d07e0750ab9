import asyncio
import base64

import pytest

import tlstore
from tests.messages import user
from tlstore import Attachment

RAW = bytes(range(256)) + b"x"
DATA = base64.b64encode(RAW).decode()
URL = f"data:image/png;base64,{DATA}"
PNG = Attachment("image", "image/png", None, len(RAW), None)
PDF = Attachment("document", "application/pdf", "a.pdf", len(RAW), None)


def image(data=DATA):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def holding(block):
    return {"role": "user", "content": [block]}


BODIES = {
    "chat": (holding({"type": "image_url", "image_url": {"url": URL}}), PNG),
    "chat audio": (
        holding({"type": "input_audio", "input_audio": {"format": "wav", "data": DATA}}),
        PNG._replace(kind="audio", media_type="audio/wav"),
    ),
    "chat file": (
        holding({"type": "file", "file": {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{DATA}"}}),
        PDF,
    ),
    "chat video": (
        holding({"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{DATA}"}}),
        PNG._replace(kind="video", media_type="video/mp4"),
    ),
    "mcp": (holding({"type": "image", "data": DATA, "mimeType": "image/png"}), PNG),
    "langchain block": (holding({"type": "image", "base64": DATA, "mime_type": "image/png"}), PNG),
    "responses": (holding({"type": "input_image", "image_url": URL}), PNG),
    "responses bare file": (
        holding({"type": "input_file", "filename": "a.pdf", "file_data": DATA}),
        PDF._replace(media_type=None),
    ),
    "responses result": (
        {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_image", "image_url": URL}]},
        PNG,
    ),
    "anthropic": (holding(image()), PNG),
    "anthropic result": (holding({"type": "tool_result", "tool_use_id": "c", "content": [image()]}), PNG),
    "wrapped lines": (holding(image(base64.encodebytes(RAW).decode())), PNG),
    "no padding": (holding(image(DATA.rstrip("="))), PNG),
    "gemini": (
        {
            "role": "user",
            "parts": [{"inline_data": {"mime_type": "image/png", "data": base64.urlsafe_b64encode(RAW).decode()}}],
        },
        PNG,
    ),
    "bedrock": (holding({"document": {"format": "pdf", "name": "a.pdf", "source": {"bytes": DATA}}}), PDF),
    "langchain": ({"type": "human", "content": [{"type": "image", "base64": DATA, "mime_type": "image/png"}]}, PNG),
}


@pytest.mark.parametrize("name", BODIES)
def test_an_attachment_is_described_and_its_bytes_come_back(chat, name):
    body, expected = BODIES[name]
    chat.append([body])
    (entry,) = chat.transcript()
    assert (entry.attachments, chat.attachment(entry.entry_id, 0)) == ([expected], RAW)


def test_a_plain_text_document_is_an_attachment(chat):
    chat.append([holding({"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "né"}})])
    (entry,) = chat.transcript()
    assert (entry.attachments[0].size, chat.attachment(entry.entry_id, 0)) == (3, "né".encode())


def test_an_index_into_an_entry_finds_the_right_bytes_among_parallel_results(chat):
    contents = ["no image", [image("QQ==")], [image("Qg==")]]
    results = [{"type": "tool_result", "tool_use_id": f"c{n}", "content": one} for n, one in enumerate(contents)]
    chat.append([{"role": "user", "content": [*results, image("Qw==")]}])
    found = [[chat.attachment(one.entry_id, n) for n in range(len(one.attachments))] for one in chat.transcript()]
    assert found == [[], [b"A", b"B", b"C"], [], []]


def test_a_link_has_no_bytes_and_its_credentials_are_masked(chat):
    url = "https://ann:hunter2hunter2@example.com/a.png"
    chat.append([holding({"type": "image_url", "image_url": {"url": url}})])
    (entry,) = chat.transcript()
    assert "hunter2" not in entry.attachments[0].url
    assert chat.transcript(reveal=True)[0].attachments == [Attachment("image", None, None, None, url)]
    with pytest.raises(tlstore.NotFound, match="link"):
        chat.attachment(entry.entry_id, 0)


@pytest.mark.parametrize(
    ("index", "error"),
    [(1, tlstore.NotFound), (-1, tlstore.NotFound), ("0", tlstore.InvalidInput), (0, tlstore.InvalidInput)],
)
def test_a_wrong_index_or_broken_base64_gets_a_named_error(chat, index, error):
    chat.append([holding(image("A"))])
    with pytest.raises(error):
        chat.attachment(chat.transcript()[0].entry_id, index)


def test_a_set_aside_attachment_is_awaited(repo, path, chat):
    _, id = chat.commit_turn("t", [user("Hi"), holding(image())]).entry_ids
    repo.branch("s", before=id)

    async def fetch():
        async with await tlstore.aio.open(path) as awaited:
            return await (await awaited.durable("s")).attachment(id, 0)

    assert asyncio.run(fetch()) == RAW


@pytest.mark.parametrize(
    "url",
    [
        "data:image/svg+xml;utf8,<svg/>?",
        "data:image/svg+xml,%3Csvg%2F%3E%3F",
        "data:image/svg+xml;base64,PHN2Zy8%2BPw%3D%3D",
        "data:image/svg+xml;base64,PHN2\tZy8-\r\nPw",
        "DATA:IMAGE/SVG+XML;BASE64,PHN2Zy8+Pw==",
    ],
)
def test_every_form_of_data_url_gives_its_bytes(chat, url):
    (id,) = chat.append([holding({"type": "image_url", "image_url": {"url": url}})]).entry_ids
    assert chat.transcript()[0].attachments == [Attachment("image", "image/svg+xml", None, 7, None)]
    assert chat.attachment(id, 0) == b"<svg/>?"


@pytest.mark.parametrize("data", ["!!!!", "aGk=aGk=", "[omitted]", "aGké"])
def test_broken_base64_is_refused_and_not_decoded_in_part(chat, data):
    (id,) = chat.append([holding(image(data))]).entry_ids
    with pytest.raises(tlstore.InvalidInput, match="base64"):
        chat.attachment(id, 0)
