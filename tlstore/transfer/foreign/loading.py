"""Writing the present line of a session that is new to the store, before anything can read it.

No message is decoded or moved: each goes straight to its place, archived or not. The ids follow in their own order,
because in that of the messages they are random, and each would dirty a page of their index.
"""

import gc
from itertools import islice, repeat
from typing import Any

from tlstore.errors import InvalidInput
from tlstore.model.control import ARCHIVES
from tlstore.model.transcript import STRIDE
from tlstore.storage.tables import fields, message_rows
from tlstore.storage.tables.keys import MAX_POSITION
from tlstore.transaction.staging import Staged
from tlstore.transfer.foreign.arranging import Arrangement, Steps, batches
from tlstore.transfer.foreign.tree import Tree

_IDS_STEP = 1000
# What an id counts for toward the size of a transaction.
_ID_BYTES = 64
# How many times less a message costs here than in a stored session.
_CHEAPER = 4


class Load:
    """Make it outside the write lock, since it sorts. The arrangement is left with what remains after `steps`."""

    def __init__(self, tree: Tree, arrangement: Arrangement) -> None:
        self._tree, self._line = tree, arrangement.present
        self._end = STRIDE * len(self._line)
        self._positions = range(STRIDE, self._end + 1, STRIDE)
        if self._end >= MAX_POSITION:
            raise InvalidInput("it has too many messages")
        self._ids = tuple([node.id for node in self._line])
        self._by_id = tuple(sorted(range(len(self._ids)), key=self._ids.__getitem__))
        self.marks = arrangement.hand_over_present()
        if len(self._ids) > _IDS_STEP and gc.isenabled():
            gc.collect(0)  # The collector walks a new tuple once, and would do that under the lock.

    def steps(self, staged: Staged) -> Steps:
        tree, header, positions = self._tree, staged.header, iter(self._positions)
        header.last_position, undated = self._end, tree.dated(None)
        for event, _ in self.marks.events:
            fields.put(staged.tx, header, ARCHIVES, str(event["number"]), event)
        for batch, size in batches(self._line):
            ids, saved = [node.id for node in batch], [node.saved for node in batch if node.saved is not None]
            columns: list[list[Any]] = [
                ids,
                [each.at or undated for each in saved],
                [None] * len(ids),
                list(map(self.marks.archived.get, ids, repeat(0))),
                list(map(self.marks.summaries.get, ids, repeat(0))),
                list(map(tree.bodies.read, saved)),
            ]
            message_rows.put_rows(staged.tx, header, list(islice(positions, len(ids))), *columns)
            yield size // _CHEAPER
        for start in range(0, len(self._by_id), _IDS_STEP):
            some = self._by_id[start : start + _IDS_STEP]
            message_rows.list_ids(staged.tx, header, [(self._ids[index], self._positions[index]) for index in some])
            yield _ID_BYTES * len(some)
