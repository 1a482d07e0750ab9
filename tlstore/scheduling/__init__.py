"""Who owns a session, and when it needs a run: leases, the ready queue, and the questions and waits that hold it."""
