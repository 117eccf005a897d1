"""Checks of a whole deployment, which drive the service as a trainer would: `verify` and `doctor`."""
