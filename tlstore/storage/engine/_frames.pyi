from typing import final

from tlstore.storage.engine.connection import Tx

@final
class Committer:
    def __init__(self, tx: Tx) -> None: ...
    def commit(self) -> None: ...
