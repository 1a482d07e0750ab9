"""Moving sessions into and out of a store."""

from tlstore.transfer.exporting import Exported, export
from tlstore.transfer.importing import import_paths
from tlstore.transfer.job import Imported, LeftOut
from tlstore.transfer.recovering import Recovered, recover

__all__ = ["Exported", "Imported", "LeftOut", "Recovered", "export", "import_paths", "recover"]
