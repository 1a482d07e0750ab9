"""Reading and changing a session's messages: turns, snapshots, saves, rewrites, rewinds and listings."""
