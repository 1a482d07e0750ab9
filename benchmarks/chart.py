"""Draws the README's chart: `python -m benchmarks.chart RATIOS.json > docs/speed.svg`."""

import json
import math
import sys

# The start of a row's name, and its label.
BARS = {
    "commit_turn / OpenAI": "Commit a turn",
    "read_messages, 10,000, first": "Read 10,000 messages, first time",
    "read_messages, 10,000, again": "Read them again",
    "eight processes, time per turn": "8 writer processes: throughput",
    "eight processes, worst wait": "8 writer processes: worst wait",
    "eight processes of 16 threads": "8 processes of 16 threads, on a slow disk",
    "adapter step at 1,000": "OpenAI adapter: a step at 1,000 messages",
    "adapter, 64 tasks": "OpenAI adapter: 64 tasks",
    "OpenAI clear_session": "OpenAI adapter: clear_session",
    "3,000 sessions": "Create a session, then commit a turn",
    "LangGraph, a late turn, sync": "LangGraph: turn 200, whole graph",
    "ADK append_event": "ADK: append_event",
    "Pydantic AI load, run and save": "Pydantic AI: load, run and save",
}
PARITY, PER_DOUBLING, ROW = 350, 62, 24


def draw(rows):
    height = ROW * len(BARS) + 70
    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{height}">'
    yield "<style>text { font: 13px sans-serif }</style>"
    yield '<rect width="100%" height="100%" fill="#fff"/>'
    yield '<text x="12" y="22">Times faster than each framework’s own SQLite store (log scale)</text>'
    for power in range(6):
        x, colour = PARITY + power * PER_DOUBLING, "#e3e3e3" if power else "#555"
        yield f'<path d="M{x} 36V{height - 28}" stroke="{colour}"/>'
        yield f'<text x="{x}" y="{height - 12}" text-anchor="middle" fill="#555">{2**power}×</text>'
    for number, (start, label) in enumerate(BARS.items()):
        ratio = next(row["ratio"] for row in rows if row["name"].startswith(start))
        y, end = 42 + number * ROW, PARITY + math.log2(ratio) * PER_DOUBLING
        colour = "#2a6fb0" if ratio >= 1 else "#c4502f"
        yield f'<text x="12" y="{y + 12}">{label}</text>'
        yield f'<path d="M{PARITY} {y}H{end:.0f}v16H{PARITY}z" fill="{colour}"/>'
        yield f'<text x="{max(end, PARITY) + 6:.0f}" y="{y + 12}">{ratio:.{1 if ratio < 10 else 0}f}×</text>'
    yield "</svg>"


if __name__ == "__main__":
    with open(sys.argv[1]) as ratios:
        print(*draw(json.load(ratios)), sep="\n")
