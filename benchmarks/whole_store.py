"""Print the seconds that one operation takes on a copy of this folder's store. Every release can run this."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tlstore
from tlstore import transfer


def build(repo, _):
    messages, chat = json.loads(Path("../messages.json").read_text()), repo.durable("chat")
    with repo.transaction():
        for start in range(0, len(messages), 4):
            chat.commit_turn(f"turn-{start // 4}", messages[start : start + 4])
    repo.backup("full.db")
    transfer.export(repo, "export.jsonl", ["chat"])


def import_file(repo, path):
    if transfer.import_paths(repo, path).problems:
        sys.exit("the import failed")


def show(repo, _):
    subprocess.run([sys.executable, "-m", "tlstore", "show", repo.path, "chat"], stdout=subprocess.DEVNULL, check=True)


OPERATIONS = {
    "build": build,
    "first search": lambda repo, _: repo.search("flight"),
    "check": lambda repo, _: repo.check() and sys.exit("the store is damaged"),
    "import": lambda repo, _: import_file(repo, "export.jsonl"),
    "import of Claude Code": lambda repo, _: import_file(repo, "../claude.jsonl"),
    "import of Codex": lambda repo, _: import_file(repo, "../codex.jsonl"),
    "tlstore show": show,
    "export": lambda repo, folder: transfer.export(repo, folder / "out.jsonl"),
    "fork": lambda repo, _: repo.fork("chat", "copy"),
    "backup": lambda repo, folder: repo.backup(folder / "out.db"),
    "scrub": lambda repo, _: repo.scrub("chat"),
    "delete": lambda repo, _: repo.delete("chat"),
}

if __name__ == "__main__":
    name = sys.argv[1]
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as scratch:
        path = Path(scratch, "store.db")
        if not name.startswith(("build", "import")):
            shutil.copy("full.db", path)
        with tlstore.open(path) as store:
            store.durable("other")  # This commit and the close of a first connection write the copy back to the disk.
        with tlstore.open(path) as store:
            start = time.perf_counter()
            OPERATIONS[name](store, Path(scratch))
            print(time.perf_counter() - start)
