"""Removing checkpoints, and with them whatever no other checkpoint needs."""

from tlstore.adapters.langgraph import transcripts
from tlstore.adapters.langgraph.frames import (
    ANCESTORS,
    CHECKPOINTS,
    POOL,
    TRANSCRIPTS,
    WRITES,
    Frame,
    key_of,
    split_key,
)
from tlstore.adapters.langgraph.thread import Thread, nodes_of
from tlstore.adapters.langgraph.values import Node, references

# LangGraph's own channels, which are often empty and never replayed.
_SIGNALS = "branch:", "join:", "__start__", "__end__", "__pregel_"


def superseded(thread: Thread) -> set[str]:
    """The keys of all checkpoints but the latest of each namespace."""
    keys = thread.frames.keys(CHECKPOINTS)
    return set(keys) - set({split_key(key)[0]: key for key in reversed(keys)}.values())


def of_runs(thread: Thread, run_ids: set[str]) -> set[str]:
    """The keys of the checkpoints that some runs made."""
    found = {key: thread.metadata(frame).get("run_id") for key, frame in thread.frames.scan(CHECKPOINTS).items()}
    return {key for key, run_id in found.items() if run_id is not None and str(run_id) in run_ids}


def remove(thread: Thread, doomed: set[str]) -> None:
    """Remove checkpoints. Those that a remaining one replays a DeltaChannel from stay, as ancestors only."""
    frames = thread.frames
    live = frames.scan(CHECKPOINTS)
    dead = frames.scan(ANCESTORS) | {key: live.pop(key) for key in doomed}
    needed = {key: dead[key] for key in _replayed_by(thread, live, dead) if key in dead and key not in live}
    frames.remove(CHECKPOINTS, doomed)
    frames.remove(ANCESTORS, dead.keys() - needed.keys())
    for key in doomed & needed.keys():
        frames.put(ANCESTORS, key, needed[key])
    for key in dead.keys() - needed.keys() - live.keys():
        frames.remove(WRITES, frames.keys(WRITES, key_of(*split_key(key), "")))
    if (latest := thread.latest("") or "") != thread.pool.state["latest"]:
        thread.show(latest, live.get(key_of("", latest)))
    _sweep(thread, live | needed)


def _replayed_by(thread: Thread, live: dict[str, Frame], dead: dict[str, Frame]) -> set[str]:
    """The ancestors that the live checkpoints read, for each channel that has a version but no value."""
    every = dead | live
    written = {write[2] for frame in thread.frames.scan(WRITES).values() for write in frame.outline}
    held = {key: thread.channels(frame) for key, frame in every.items()}
    written.update(name for key in every for name in held[key])
    visited: set[tuple[str, str]] = set()
    for key, start in live.items():
        ns = split_key(key)[0]
        for channel in (thread.fields(start)["channel_versions"].keys() - held[key]) & written:
            at = key
            while not channel.startswith(_SIGNALS) and channel not in held[at]:
                parent = key_of(ns, every[at].outline["parent"] or "")
                if parent not in every or (parent, channel) in visited:
                    break
                visited.add((parent, channel))
                at = parent
    return {key for key, _ in visited}


def _sweep(thread: Thread, checkpoints: dict[str, Frame]) -> None:
    """Remove the transcripts and entries that nothing names."""
    pool, frames = thread.pool, thread.frames
    nodes: list[Node] = [write[3] for frame in frames.scan(WRITES).values() for write in frame.outline]
    heads: dict[str, int] = {}
    for key, frame in checkpoints.items():
        nodes += nodes_of(frame)
        for node in frame.outline["values"].values():
            if node[0] == "transcript":
                name = key_of(split_key(key)[0], node[1])
                heads[name] = max(node[2], heads.get(name, 0))
    waiting = [*pool.state["shown"], *(number for node in nodes for number in references(node))]
    for name in frames.keys(TRANSCRIPTS):
        if name in heads and (stored := transcripts.load(pool, *split_key(name))) is not None:
            waiting += transcripts.save(pool, *split_key(name), stored.through(heads[name]))
        else:
            frames.remove(TRANSCRIPTS, [name])
    named = set()
    while waiting:
        if (number := waiting.pop()) not in named:
            named.add(number)
            waiting += pool.members(number) if number < 0 else ()
    pool.unwritten = {number: frame for number, frame in pool.unwritten.items() if number in named}
    frames.remove(POOL, [key for key in frames.keys(POOL) if int(key) not in named])
    # Every process must forget the removed entries, or it would name them again.
    pool.state["generation"] += 1
