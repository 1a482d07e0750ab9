"""The figures of docs/masking.md: `python -m tests.model.masking_report [--rounds N] [PATH...]`.

With no path it counts the generated credentials that are masked whole. With paths it prints every mask in those
files, for someone to judge.
"""

import argparse
import json
import random
from collections import Counter
from pathlib import Path

from tests.model.credentials import ENCODINGS, cases
from tlstore.model.redaction import MASK, credential_spans, redact, redact_text

TEXT_FILES = {".py", ".pyi", ".js", ".ts", ".md", ".rst", ".txt", ".toml", ".yaml", ".yml", ".cfg", ".ini", ".sh"}


def count_generated(rounds):
    tried, missed = Counter(), Counter()
    for group, text, expected in cases(random.Random(101), rounds):
        for encode, decode in ENCODINGS.values():
            tried[group] += 1
            if (masked := decode(redact_text(encode(text)))) != expected:
                missed[group] += 1
                print(f"{text!r} -> {masked!r}")
    for group, count in tried.items():
        print(f"{group}: {count - missed[group]:,} of {count:,} masked whole")


def masks_in(value, masked, key=""):
    """Each masked piece of a JSON tree, with a little of what precedes it."""
    if isinstance(value, dict):
        for (name, item), (new_name, new) in zip(value.items(), masked.items(), strict=True):
            yield from masks_in(name, new_name)
            yield from masks_in(item, new, name)
    elif isinstance(value, list):
        for item, new in zip(value, masked, strict=True):
            yield from masks_in(item, new, key)
    elif isinstance(value, str) and value != masked:
        if masked == MASK:
            yield f"{key}: ", value
        else:
            for start, end in sorted(set(credential_spans(value))):
                yield value[max(0, start - 40) : start], value[start:end]


def list_masks(paths):
    files = size = count = 0
    for file in sorted(file for path in paths for file in ([path] if path.is_file() else path.rglob("*"))):
        if not file.is_file() or file.suffix not in TEXT_FILES | {".json", ".jsonl"}:
            continue
        text = file.read_bytes().decode(errors="replace")
        files, size = files + 1, size + file.stat().st_size
        trees = [json.loads(line) for line in text.split("\n") if line] if file.suffix == ".jsonl" else [text]
        for before, secret in masks_in(trees, redact(trees)):
            count += 1
            print(f"{file.name}: {before!r} {secret[:80]!r}")
    print(f"{count:,} masks in {files:,} files of {size / 1e6:,.1f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path)
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    list_masks(arguments.paths) if arguments.paths else count_generated(arguments.rounds)
