"""Marks for the tests that cannot apply on some system, and checks that differ by system."""

import ctypes
import os
import re

import pytest

WINDOWS = os.name == "nt"
WINE = WINDOWS and hasattr(ctypes.windll.ntdll, "wine_get_version")

needs_fork = pytest.mark.skipif(WINDOWS, reason="Windows has no fork")
patches_children = pytest.mark.skipif(WINDOWS, reason="only a forked child inherits the fault that the test patches in")
needs_signals = pytest.mark.skipif(WINDOWS, reason="Windows cannot send a process a signal that it can catch")
needs_modes = pytest.mark.skipif(WINDOWS, reason="Windows has no Unix modes and owners")
needs_terminal = pytest.mark.skipif(WINDOWS, reason="Windows has no pty")
needs_limits = pytest.mark.skipif(WINDOWS, reason="Windows has no resource limits")
needs_symlinks = pytest.mark.skipif(WINE, reason="Wine makes no symbolic links")
needs_trio = pytest.mark.skipif(WINE, reason="trio does not run under Wine")
removes_open_files = pytest.mark.skipif(WINDOWS, reason="Windows cannot delete, rename or empty a file that is open")

BACKENDS = ["asyncio", pytest.param("trio", marks=needs_trio)]


def readable(files):
    """Those whose bytes can be read. On Windows, the `-shm` of an open store has locked ones. It holds no text."""
    return [file for file in files if file.is_file() and not (WINDOWS and file.name.endswith("-shm"))]


def is_private(path):
    """Whether no other user, but for an administrator, may open the file."""
    if not WINDOWS:
        return os.stat(path).st_mode & 0o777 == 0o600
    security, descriptor, rules = ctypes.windll.advapi32, ctypes.create_string_buffer(4096), ctypes.c_wchar_p()
    assert security.GetFileSecurityW(str(path), 4, descriptor, 4096, ctypes.byref(ctypes.c_ulong()))
    assert security.ConvertSecurityDescriptorToStringSecurityDescriptorW(descriptor, 1, 4, ctypes.byref(rules), None)
    # One account may be left besides the system and the administrators, and it must be no group.
    others = set(re.findall(r";([^;]+)\)", rules.value)) - {"SY", "BA"}
    return len(others) == 1 and others.pop().startswith(("S-1-5-21-", "S-1-12-1-", "LA"))
