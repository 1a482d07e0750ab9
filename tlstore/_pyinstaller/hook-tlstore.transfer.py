"""The readers of other programs' databases are imported by name."""

from PyInstaller.utils.hooks import collect_submodules

hiddenimports = collect_submodules("tlstore.transfer")
