"""What runs inside vLLM's scheduler: the ledger, the guards and the fault drills.

`scheduler_ext.protocol` is all that a caller needs. Neither it nor this module imports vLLM.
"""
