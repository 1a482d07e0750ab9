"""The control plane: the inbox, questions, child waits, loops, permissions, tasks, usage, state and records."""
