"""tlstore's own export format, out and back in."""
