"""The SQLite files of other programs, which are only read."""
