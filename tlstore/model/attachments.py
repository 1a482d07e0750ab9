"""A message's images, documents and sounds."""

from base64 import b64decode, b64encode

from tlstore.errors import InvalidInput, NotFound
from tlstore.model.dialects.base import Media, media_kind
from tlstore.model.dialects.parsing import parse
from tlstore.model.dialects.views import media_in
from tlstore.model.entries import Attachment
from tlstore.model.message import Message

_BLANKS = " \t\r\n"


def describe(media: Media) -> Attachment:
    """Reads no more of the media than it takes to count."""
    media = _unpacked(media)
    if (kind := media_kind(media.kind)) == "document":
        kind = media_kind(media.media_type)
    size = None if media.text is None else len(_encoded(media.text))
    if media.data is not None:
        size = (len(media.data) - sum(map(media.data.count, "=" + _BLANKS))) * 3 // 4
    return Attachment(kind, media.media_type, media.name, size, media.url)


def content(message: Message, index: int) -> bytes:
    if type(index) is not int:
        raise InvalidInput(f"index must be an int, not {type(index).__name__}")
    found, name = media_in(parse(message._body)), f"attachment {index} of message {message.id!r}"
    if not 0 <= index < len(found):
        raise NotFound(f"there is no {name}, which has {len(found)}")
    media = _unpacked(found[index])
    if media.text is not None:
        return _encoded(media.text)
    if media.data is None:
        raise NotFound(f"{name} is a link or a provider's file, so its bytes are not in the store; see its `url`")
    try:
        # Both alphabets are taken, padded or not. Skipping any other character would return the wrong bytes.
        digits = media.data.encode("ascii").translate(None, _BLANKS.encode()).rstrip(b"=")
        return b64decode(digits + b"=" * (-len(digits) % 4), b"-_", validate=True)
    except ValueError as error:
        raise InvalidInput(f"{name} was not stored as valid base64: {error}") from error


def _unpacked(media: Media) -> Media:
    """A data URL holds its bytes in any of its forms, such as the percent-encoded one that is usual for SVG."""
    from urllib.parse import unquote, unquote_to_bytes

    if media.data is not None:
        return media._replace(data=unquote(media.data))
    head, comma, payload = (media.url or "").partition(",")
    if not (comma and head[:5].lower() == "data:"):
        return media
    media_type, *parameters = head[5:].lower().split(";")
    data = unquote(payload) if "base64" in parameters else b64encode(unquote_to_bytes(_encoded(payload))).decode()
    return media._replace(media_type=media_type or None, data=data, url=None)


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
