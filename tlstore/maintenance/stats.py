"""Measuring a store."""

import time

from tlstore.results import Stats
from tlstore.scheduling import entries
from tlstore.storage import inventory, schema
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import search_index
from tlstore.transaction.access import Access


def measure(access: Access) -> Stats:
    cache = access.database.cache

    def body(tx: Tx) -> Stats:
        counts = inventory.counts(tx, *entries.count_leased_and_ready(tx, time.time()))
        return Stats._make(
            (*counts, cache.size, cache.capacity, search_index.exists(tx), schema.version_of(tx.original(), tx.path))
        )

    return access.read(body)
