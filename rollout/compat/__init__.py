"""Uses of other libraries' private names. `tests/unit/test_private_names.py` says when one has moved."""
