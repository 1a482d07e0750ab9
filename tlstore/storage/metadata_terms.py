"""The terms of `metadata_index`: a hash of a key with each scalar that its value matches. The format fixes them."""

from tlstore.model.codec import decode
from tlstore.model.where import Scalar, matching_values

# Past either limit a value gets one term, which every query on its key looks up. That keeps a large save cheap.
LARGE_BYTES, _LARGE_ITEMS = 4096, 64
# As much of `fields.value` as `of_stored` needs.
SQL_VALUE = f"coalesce(substr(CAST(value AS BLOB), 1, {LARGE_BYTES + 1}), x'')"
INSERT = "INSERT OR IGNORE INTO metadata_index VALUES (?, ?, ?)"


def _hash(*parts: Scalar) -> int:
    from hashlib import blake2b

    # `ascii` tells 1, 1.0 and True apart, as the matching rule does, and is the same in every Python version.
    return int.from_bytes(blake2b(ascii(parts).encode(), digest_size=8).digest(), signed=True)


def of_condition(key: str, wanted: Scalar) -> tuple[int, int]:
    """Every session that matches has one of these. `wanted` is not None, since an absent key has no term."""
    return _hash(key, wanted), _hash(key)


def of_stored(key: str, raw: bytes) -> set[int]:
    if raw.startswith(b"{"):
        return set()
    try:
        if len(raw) <= LARGE_BYTES and len(values := matching_values(decode(raw))) <= _LARGE_ITEMS:
            return {_hash(key, value) for value in values if value is not None}
    except (ValueError, RecursionError):
        pass  # The query that reads a damaged value reports it.
    return {_hash(key)}
