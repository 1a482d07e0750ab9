"""What every operation stands on: access to a store, and a session inside a transaction."""
