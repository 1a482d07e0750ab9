"""The SQL of each table, and the registry that describes them all."""
