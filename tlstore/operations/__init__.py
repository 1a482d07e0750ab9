"""What each call does inside its transaction, a module a subject."""
