"""The base of records that are made for each of many messages."""

from msgspec import Struct


class Untracked(Struct, gc=False, eq=False):
    """Quick to make, and unknown to the garbage collector, which would walk them all under the write lock."""
