"""Speed and size beside the real peers. Run with `make bench`."""
