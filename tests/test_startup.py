"""What `import tlstore` leaves until it is needed."""

import subprocess
import sys

import tlstore
from tests.systems import needs_fork

DEFERRED = ["asyncio", "dataclasses", "hashlib", "json", "tlstore.model.dialects", "tlstore.model.redaction"]
DEFERRED += ["tlstore.control", "tlstore.execution", "tlstore.port"]


def output(source, path):
    return subprocess.run([sys.executable, "-c", source, path], capture_output=True, text=True, check=True).stdout


def test_opening_and_committing_import_no_dialect_and_no_masking(path):
    source = """
import sys, apsw, msgspec
before = set(sys.modules)
import tlstore
tlstore.open(sys.argv[1]).durable("chat").commit_turn("first", [{"role": "user", "content": "hello"}])
print(*set(sys.modules) - before)
"""
    imported = output(source, path).split()
    assert "tlstore.durable" in imported and set(imported).isdisjoint(DEFERRED)


def test_every_public_name_is_there_at_first_use(path):
    source = "import tlstore as t; print(*(getattr(t, name).__name__ for name in dir(t) if name in t.__all__))"
    assert output(source, path).split() == sorted(tlstore.__all__)


@needs_fork
def test_a_child_can_read_after_a_fork_during_another_threads_first_read(path):
    source = """
import os, signal, sys, threading, time, tlstore
importing = threading.Event()

def stall(event, arguments):
    if event == "import" and arguments[0] == "tlstore.model.repair":
        importing.set()
        time.sleep(0.3)

chat = tlstore.open(sys.argv[1]).durable("chat")
sys.addaudithook(stall)
threading.Thread(target=chat.read_messages).start()
assert importing.wait(20)
if not os.fork():
    signal.alarm(10)
    print(chat.read_messages(), flush=True)
    os._exit(0)
os.wait()
"""
    assert output(source, path) == "[]\n"
