"""Arguments and output pass unchanged between a real process and its pipes, on Windows too."""

import os
import subprocess
import sys

from tests.messages import user

TEXT = "Привет 世界 🦭"


def printed(*arguments, cwd=None, stdout=subprocess.PIPE):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONIOENCODING", "PYTHONUTF8")}
    command = [sys.executable, "-m", "tlstore", *map(str, arguments)]
    done = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, cwd=cwd, env=environment | {"WHO": "other"})
    return done.returncode, (done.stdout or done.stderr).decode()


def test_piped_output_and_errors_keep_all_of_unicode(chat, path):
    chat.append([user(TEXT)])
    assert TEXT in printed("show", path, "s")[1]
    assert printed("show", path, TEXT) == (3, f"tlstore: there is no session '{TEXT}'{os.linesep}")


def test_an_id_is_not_expanded_as_a_pattern_or_a_variable(repo, path):
    ids = ["*.db", "%WHO%", "$WHO", "~"]
    for id in (*ids, "other", path.name):
        repo.create(id)
    assert printed("rm", path, *ids, "--yes", cwd=path.parent)[0] == 0
    assert {summary.id for summary in repo.list()} == {"other", path.name}


def test_a_table_can_be_sent_to_the_null_device(db):
    """Windows calls it a terminal, though it has no size."""
    assert printed("ls", db, stdout=subprocess.DEVNULL) == (0, "")
