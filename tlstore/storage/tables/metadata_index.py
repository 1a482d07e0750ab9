"""The `metadata_index` table, which finds the candidates for a `where`. `fields` keeps it up to date.

A query still tests each candidate's stored value, so a hash collision or a stray row never gives a wrong match.
"""

from tlstore.storage import metadata_terms
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables.registry import Fork, Table, register


def _fork(_: Table, fork: Fork) -> None:
    if not fork.after:
        sql = "INSERT INTO metadata_index SELECT ?, key, term FROM metadata_index WHERE sid = ?"
        fork.tx.run(sql, fork.target.sid, fork.source.sid)


register(Table("metadata_index", owner="sid", fork=_fork, key="key, term"))


def stored(tx: Tx, sid: int, key: str) -> set[int]:
    return {term for (term,) in tx.rows("SELECT term FROM metadata_index WHERE sid = ? AND key = ?", sid, key)}


def put(tx: Tx, sid: int, key: str, raw: bytes) -> None:
    """Index a key's new value. Only the terms that change are written."""
    old, new = stored(tx, sid, key), metadata_terms.of_stored(key, raw)
    if old != new:
        delete = "DELETE FROM metadata_index WHERE sid = ? AND key = ? AND term = ?"
        tx.run_many(delete, [(sid, key, term) for term in old - new])
        tx.run_many(metadata_terms.INSERT, [(sid, key, term) for term in new - old])


def remove(tx: Tx, sid: int, key: str) -> None:
    tx.run("DELETE FROM metadata_index WHERE sid = ? AND key = ?", sid, key)
