"""The transcript diff and the metadata merge in plain Python: an oracle for tests and a baseline for benchmarks."""

import math

from tlstore import InvalidInput

ABSENT = ...


def same(a, b):
    """Type-exact equality in any key order, with NaN equal to itself."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(value, b[key]) for key, value in a.items())
    if isinstance(a, list):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, float):
        return (math.isnan(a) and math.isnan(b)) or (a == b and math.copysign(1, a) == math.copysign(1, b))
    return a == b


def diff(log, count, current):
    """Return (edited, removed, inserted, appended) between the stored messages log[:count] and a list."""
    start = 0
    for old, message in zip(log[:count], current, strict=False):
        if old is not message:
            break
        start += 1
    places = {log[place].id: place for place in range(count)} if start < len(current) else {}
    edited, removed, inserted, run = [], [], [], []
    new_ids, following = set(), start
    for message in current[start:]:
        place = places.get(message.id)
        if message.id in new_ids or (place is not None and place < following):
            raise InvalidInput(f"message {message.id!r} is repeated or out of its stored order")
        if place is None:
            new_ids.add(message.id)
            run.append(message)
            continue
        old = log[place]
        removed += log[following:place]
        if run:
            inserted.append((old, run))
            run = []
        if old is not message:
            edited.append((old, message))
        following = place + 1
    return edited, removed + log[following:count], inserted, run


def merge(base, ours, theirs, path=()):
    """Return two descendants of one dict merged, and a (path, winner, loser) for each conflict. Ours wins."""
    merged, conflicts = dict(theirs), []
    for key, mine in ours.items():
        old, other = base.get(key, ABSENT), theirs.get(key, ABSENT)
        if same(old, mine):
            continue
        if isinstance(mine, dict) and isinstance(other, dict):
            merged[key], nested = merge(old if isinstance(old, dict) else {}, mine, other, (*path, key))
            conflicts += nested
        else:
            merged[key] = mine
            if not same(other, old) and not same(other, mine):
                conflicts.append(((*path, key), mine, other))
    for key, old in base.items():
        if key not in ours and key in theirs:
            if not same(old, theirs[key]):
                conflicts.append(((*path, key), ABSENT, theirs[key]))
            del merged[key]
    return merged, conflicts
