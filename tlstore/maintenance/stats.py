"""Measuring a store."""

from tlstore.results import Stats
from tlstore.storage import inventory, schema, search
from tlstore.transaction.access import Access


def measure(access: Access) -> Stats:
    cache = access.database.cache
    return access.read(
        lambda tx: Stats._make(
            (*inventory.counts(tx), cache.size, cache.capacity, search.exists(tx), schema.version_of(tx, tx.path))
        )
    )
