"""Refusing an adapter's mistakes before they reach a table. The layers below trust their callers."""

from collections.abc import Mapping

from tlstore.errors import InvalidInput
from tlstore.model.message import Encoded
from tlstore.storage.engine.connection import Tx
from tlstore.transaction.access import Access


class Scope:
    """One call of a body. Its connection goes on to serve other transactions, so nothing may use it afterwards."""

    __slots__ = ("access", "framework", "tx", "writes")

    def __init__(self, access: Access, tx: Tx, writes: bool, framework: str | None) -> None:
        self.access, self.writes, self.framework = access, writes, framework
        self.tx: Tx | None = tx

    def reading(self, id: str | None = None) -> Tx:
        if self.tx is None:
            raise InvalidInput(
                f"{_subject(id)} was used after its transaction ended; return plain values from a body, "
                "and find the session again in the next one"
            )
        return self.tx

    def writing(self, id: str | None = None) -> Tx:
        tx = self.tx or self.reading(id)
        if not self.writes:
            raise InvalidInput(f"{_subject(id)} cannot be created or changed in a read; use `write` or `awrite`")
        return tx


class EncodedValues(dict[str, bytes]):
    """What `encode_values` returns. Other bytes may not be JSON, and have not been through the policy."""


def check_values(values: Mapping[str, bytes], id: str | None = None) -> None:
    if not isinstance(values, EncodedValues):
        raise InvalidInput(f"{_subject(id)}: the values are not encoded; pass the result of `encode_values`")


def check_entries(entries: object, id: str) -> None:
    if not isinstance(entries, list):
        raise InvalidInput(f"session {id!r}: entries must be a list, not {type(entries).__name__}")
    for entry in entries:
        if type(entry) is not Encoded:
            raise InvalidInput(
                f"session {id!r}: an entry must come from `encode` or `encode_all`, not be a {type(entry).__name__}"
            )


def _subject(id: str | None) -> str:
    return "the store" if id is None else f"session {id!r}"
