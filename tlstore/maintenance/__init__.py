"""Calls on the whole store: check, scrub, delete, backup and stats."""
