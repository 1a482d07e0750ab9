"""The peak memory of `tlstore import` and `tlstore export` on large input. Unix only.

python -m benchmarks.transfer_memory [--megabytes N]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

LIMIT_MEGABYTES = 200
SIZES = (200, 300, 600, 1200, 6000, 30_000)


def messages(megabytes: int) -> Iterator[str]:
    """JSON messages of mixed sizes, all different, up to a total."""
    chance = random.Random(0)
    words = " ".join("".join(chance.choices("etaoinshrdlu", k=chance.randint(2, 9))) for _ in range(20_000))
    left, number = megabytes * 10**6, 0
    while left > 0:
        start, number = chance.randrange(len(words) - max(SIZES)), number + 1
        content = f"{number} {words[start : start + chance.choice(SIZES)]}"
        text = json.dumps({"role": "user" if number % 2 else "assistant", "content": content})
        left -= len(text)
        yield text


def one_list(megabytes: int) -> Iterator[str]:
    yield "["
    for number, text in enumerate(messages(megabytes)):
        yield f",{text}" if number else text
    yield "]"


def one_line(megabytes: int) -> Iterator[str]:
    yield '{"messages": '
    yield from one_list(megabytes)
    yield ', "id": "huge"}\n'


def many_sessions(megabytes: int) -> Iterator[str]:
    texts = messages(megabytes)
    for number, first in enumerate(texts):
        rest = [text for _, text in zip(range(29), texts, strict=False)]
        yield f'{{"id": "chat-{number}", "messages": [{",".join([first, *rest])}]}}\n'


def endless_string(megabytes: int) -> Iterator[str]:
    yield '{"role": "user", "content": "'
    yield from ("x" * 10**6 for _ in range(megabytes))
    yield '"}\n'


def measure(name: str, *arguments: object, code: int = 0) -> bool:
    """Run one command in a process of its own, and return whether it stayed under the limit."""
    command = [sys.executable, "-m", "tlstore", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        errors = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) != code:
        sys.exit(f"{name} did not end with code {code}: {errors}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 10**6
    print(f"{name:<46}{peak:>6.0f} MB{usage.ru_utime + usage.ru_stime:>8.1f} s of CPU", flush=True)
    return peak < LIMIT_MEGABYTES


def run_shape(name: str, pieces: Iterator[str], *, round_trip: bool, code: int = 0) -> list[bool]:
    with tempfile.TemporaryDirectory() as folder:
        source, first, export, second = (Path(folder, each) for each in ("in.json", "a.db", "out.jsonl", "b.db"))
        with source.open("w") as file:
            file.writelines(pieces)
        results = [measure(f"import {name}", "import", first, source, code=code)]
        source.unlink()
        if round_trip:
            results.append(measure("  export it", "export", first, "-o", export))
            first.unlink()
            results.append(measure("  import the export", "import", second, export))
        return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    size = parser.parse_args().megabytes
    print(f"Peak resident memory for {size:,} MB of input; the limit is {LIMIT_MEGABYTES} MB")
    results = [
        *run_shape("one JSON list, as one session", one_list(size), round_trip=True),
        *run_shape("JSON Lines of many sessions", many_sessions(size), round_trip=True),
        *run_shape("one session on one line", one_line(size), round_trip=False),
        *run_shape("a message past the limit (refused)", endless_string(max(size, 70)), round_trip=False, code=1),
    ]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
