"""Connections, transactions and the cache."""
