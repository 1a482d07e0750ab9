"""Killing and suspending processes, on every system."""

import ctypes
import os
import signal

# On Windows, `os.kill` and `send_signal` with SIGTERM end a process at once, as SIGKILL does elsewhere.
KILL = getattr(signal, "SIGKILL", signal.SIGTERM)
KILLED = KILL if os.name == "nt" else -KILL  # the exit code after `die`


def die():
    os.kill(os.getpid(), KILL)


def suspend(child):
    if os.name == "nt":
        assert ctypes.windll.ntdll.NtSuspendProcess(ctypes.c_void_p(int(child._handle))) == 0
    else:
        child.send_signal(signal.SIGSTOP)
        os.waitpid(child.pid, os.WUNTRACED)


def resume(child):
    if os.name == "nt":
        assert ctypes.windll.ntdll.NtResumeProcess(ctypes.c_void_p(int(child._handle))) == 0
    else:
        child.send_signal(signal.SIGCONT)
