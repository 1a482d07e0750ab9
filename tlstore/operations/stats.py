"""Measuring a store."""

from tlstore.operations.access import Access
from tlstore.operations.results import Stats
from tlstore.storage import inventory, schema, search


def measure(access: Access) -> Stats:
    cache = access.database.cache
    return access.read(
        lambda tx: Stats._make(
            (*inventory.counts(tx), cache.size, cache.capacity, search.exists(tx), schema.version_of(tx, tx.path))
        )
    )
