"""The running check that no token is lost, repeated or stamped with a wrong version."""
