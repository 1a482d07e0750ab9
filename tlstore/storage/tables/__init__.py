"""The SQL of each table, and the registry that describes them all."""

# Importing a module registers its tables. A plain import is what a freezer such as PyInstaller can follow.
from tlstore.storage.tables import (  # noqa: F401
    blobs,
    detached,
    drafts,
    fields,
    holders,
    inbox,
    message_rows,
    metadata_index,
    notes,
    records,
    search_index,
    sessions,
    set_aside,
    state,
    turns,
    usage,
)
