"""The Windows calls behind `system.py`, which the standard library does not offer."""

import ctypes
import os
import sys
from contextlib import ExitStack
from ctypes import byref, wintypes
from functools import cache

assert sys.platform == "win32"

_kernel, _security = ctypes.WinDLL("kernel32", use_last_error=True), ctypes.WinDLL("advapi32", use_last_error=True)
_kernel.CreateFileW.restype = wintypes.HANDLE

_GENERIC_WRITE, _SHARE_ALL, _CREATE_NEW, _OPEN_EXISTING, _BACKUP_SEMANTICS = 0x40000000, 7, 1, 3, 0x02000000
_TOKEN_USER, _ACCESS_LIST, _SDDL_REVISION = 1, 4, 1
_THIS_PROCESS, _TOKEN_QUERY, _NO_FILE = wintypes.HANDLE(-1), 8, wintypes.HANDLE(-1).value
# ERROR_INVALID_FUNCTION, ERROR_ACCESS_DENIED, ERROR_NOT_SUPPORTED and ERROR_INVALID_PARAMETER
_CANNOT_FLUSH_FOLDER = 1, 5, 50, 87


class _Attributes(ctypes.Structure):
    _fields_ = (("size", wintypes.DWORD), ("descriptor", wintypes.LPVOID), ("inherited", wintypes.BOOL))


def _check(succeeded: object, path: str | None = None) -> None:
    if not succeeded:
        code = ctypes.get_last_error()
        raise OSError(0, ctypes.FormatError(code), path, code)


def _open(stack: ExitStack, path: str, creation: int, flags: int, attributes: object = None) -> wintypes.HANDLE:
    handle = wintypes.HANDLE(_kernel.CreateFileW(path, _GENERIC_WRITE, _SHARE_ALL, attributes, creation, flags, None))
    _check(handle.value != _NO_FILE, path)
    stack.callback(_kernel.CloseHandle, handle)
    return handle


@cache
def _private_attributes() -> _Attributes:
    """Access for this user, the system and administrators. "The owner" would not do: elevated, that is a group."""
    token, user, name = wintypes.HANDLE(), (wintypes.LPVOID * 32)(), wintypes.LPWSTR()
    descriptor = wintypes.LPVOID()
    with ExitStack() as stack:
        _check(_security.OpenProcessToken(_THIS_PROCESS, _TOKEN_QUERY, byref(token)))
        stack.callback(_kernel.CloseHandle, token)
        _check(_security.GetTokenInformation(token, _TOKEN_USER, user, ctypes.sizeof(user), byref(wintypes.DWORD())))
        _check(_security.ConvertSidToStringSidW(wintypes.LPVOID(user[0]), byref(name)))
        stack.callback(_kernel.LocalFree, name)
        rules = "D:P" + "".join(f"(A;;FA;;;{who})" for who in (name.value, "SY", "BA"))
    parse = _security.ConvertStringSecurityDescriptorToSecurityDescriptorW
    _check(parse(rules, _SDDL_REVISION, byref(descriptor), None))
    return _Attributes(ctypes.sizeof(_Attributes), descriptor, False)


def create_private(path: str) -> None:
    with ExitStack() as stack:
        _open(stack, path, _CREATE_NEW, 0, byref(_private_attributes()))


def copy_access(model: str, path: str) -> None:
    """It does nothing on a file system without access lists, or to another user's file."""
    descriptor = ctypes.create_string_buffer(1 << 17)
    if _security.GetFileSecurityW(model, _ACCESS_LIST, descriptor, len(descriptor), byref(wintypes.DWORD())):
        _security.SetFileSecurityW(path, _ACCESS_LIST, descriptor)


def flush(path: str) -> None:
    try:
        with ExitStack() as stack:
            _check(_kernel.FlushFileBuffers(_open(stack, path, _OPEN_EXISTING, _BACKUP_SEMANTICS)), path)
    except OSError as error:
        if error.winerror not in _CANNOT_FLUSH_FOLDER or not os.path.isdir(path):
            raise
