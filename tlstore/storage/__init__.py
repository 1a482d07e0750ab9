"""Connections, locks, schema, tables and the cache: the only code that knows apsw or SQL."""
