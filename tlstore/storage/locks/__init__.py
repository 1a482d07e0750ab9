"""Locking: between threads, the writer queue, the guard on SQLite's locks, and the check for network mounts."""
