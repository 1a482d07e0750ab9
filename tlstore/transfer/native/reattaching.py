"""Keeping a damaged session's set-aside lines attached, so that one lost message does not cost the session."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from tlstore.storage.tables.registry import Values


def reattached(rows: Iterable[Values], transcript_ids: Collection[str]) -> dict[int, Values]:
    """By number, the columns to change in those sound set-aside rows whose line no longer leads to the transcript.

    Such a line starts at its first row that is left, as an alternative to the session's first message.
    """
    lines: dict[int, list[tuple[int, str, str | None]]] = defaultdict(list)
    for row in rows:
        if row["id"] not in transcript_ids:
            lines[row["line"]].append((row["number"], row["id"], row["after"]))
    followers, line_of = defaultdict(list), {}
    for line, members in lines.items():
        line_of.update({id: line for _, id, _ in members})
        followers[members[0][2]].append(line)

    changes: dict[int, Values] = {}
    rooted: set[int] = set()

    def root(line: int) -> None:
        waiting = [line]
        while waiting:
            if (line := waiting.pop()) not in rooted:
                rooted.add(line)
                waiting += [below for _, id, _ in lines[line] for below in followers[id] if lines[below][0][0] == below]

    for line, ((first, _, after), *_) in lines.items():
        if first == line and (after is None or after in transcript_ids):
            root(line)
    # The lines that have lost their start go first, since others hang from them. What is left then is a cycle.
    for line in sorted(lines, key=lambda line: lines[line][0][2] in line_of):
        if line not in rooted:
            root(line)
            changes |= {number: {"line": lines[line][0][0], "after": None} for number, _, _ in lines[line]}
    return changes
