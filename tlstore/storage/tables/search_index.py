"""The search index's entry in the registry. It is derived from the messages, and follows them by itself."""

from tlstore.storage.tables.registry import Table, register

TABLES = "search", "search_marks", "search_data", "search_idx", "search_content", "search_docsize", "search_config"

register(Table("search", owner="store", fork=None, parts=(*TABLES, "search_state")))
