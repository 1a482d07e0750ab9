"""The search index's entry in the registry. It is derived from the messages, and follows them by itself."""

from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables.registry import Table, register

TABLES = (
    "search",
    "search_terms",  # up to version 4
    "search_marks",
    "search_rows",
    "search_words",
    "search_filters",
    "search_data",
    "search_idx",
    "search_content",  # up to version 4
    "search_docsize",
    "search_config",
)
# 0.1.0 leaves `search_state` behind when it drops an index, so that table alone is no sign of one.
# Every search asks this. The index's tables are the newest, and `IN` would first build a table of their names.
_EXISTS = (
    f"SELECT 1 FROM {{}}.sqlite_schema WHERE instr(' {' '.join(TABLES)} ', ' ' || name || ' ') ORDER BY rowid DESC"
)

register(Table("search", owner="store", fork=None, parts=(*TABLES, "search_state")))


def exists(tx: Tx, schema: str = "main") -> bool:
    """Whether there is an index, of any version and in any state."""
    return tx.value(f"{_EXISTS.format(schema)} LIMIT 1") is not None
