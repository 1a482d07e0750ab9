"""The modules that everyday calls import where they first need them, which keeps `import tlstore` quick.

This is imported before a fork. A child would wait for ever for a module that another thread had begun to import.
"""

# ruff: noqa: F401
import hashlib
import json
import random

from tlstore import execution, port
from tlstore.control import children, inbox, loops, permissions, questions, queue, records, state, tasks, usage
from tlstore.maintenance import leftovers
from tlstore.model import serial
from tlstore.scheduling import entries
from tlstore.transcript import branches, feed, forking, listing, reading, rewrites, viewing
