"""The `tlstore` logger. A record names sessions, runs and exception types, and never holds users' text."""

import sys

DEBUG, INFO, WARNING = 10, 20, 30


def log(level: int, message: str, *values: object) -> None:
    # Importing logging would slow start-up, and a program that has not imported it shows only warnings.
    if level >= WARNING or "logging" in sys.modules:
        import logging

        logging.getLogger("tlstore").log(level, message, *values)
