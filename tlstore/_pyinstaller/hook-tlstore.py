"""PyInstaller sees no import that is made by name, or by a native module."""

from PyInstaller.utils.hooks import collect_submodules

# These bring other libraries with them, so they are frozen only if the app imports them.
_OPTIONAL = "tlstore.adapters", "tlstore.cli", "tlstore.ui", "tlstore.__main__", "tlstore._pyinstaller"

hiddenimports = collect_submodules("tlstore", lambda name: not name.startswith(_OPTIONAL))
