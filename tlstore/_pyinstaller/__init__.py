"""Hooks for PyInstaller, which finds them through an entry point."""

import os


def hook_folders() -> list[str]:
    return [os.path.dirname(__file__)]
