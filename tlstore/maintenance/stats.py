"""Measuring a store."""

from tlstore.results import Stats
from tlstore.search import table
from tlstore.storage import inventory, schema
from tlstore.transaction.access import Access


def measure(access: Access) -> Stats:
    cache = access.database.cache
    return access.read(
        lambda tx: Stats._make(
            (*inventory.counts(tx), cache.size, cache.capacity, table.exists(tx), schema.version_of(tx, tx.path))
        )
    )
