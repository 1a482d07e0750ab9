"""The `tlstore` logger. A record names sessions, runs and exception types, and never holds users' text."""

import sys
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from logging import Logger

DEBUG, INFO, WARNING = 10, 20, 30


@cache
def _logger() -> "Logger":
    """Each look-up takes the lock that all loggers share, which Ctrl-C can leave held on Python 3.14."""
    import logging

    return logging.getLogger("tlstore")


def log(level: int, message: str, *values: object) -> None:
    # Importing logging would slow start-up, and a program that has not imported it shows only warnings.
    if level >= WARNING or "logging" in sys.modules:
        _logger().log(level, message, *values)
