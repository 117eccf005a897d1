"""What clients, engines and trial processes share about checking a constraint."""

from __future__ import annotations

import msgspec
import xxhash

from rollout.sampling import ConstraintKind

Constraint = tuple[ConstraintKind, str]
"""As `Sampling.constraint` gives it."""

TRIALS_AT_ONCE = 4
"""On one engine. With more than one, a constraint that takes long to compile does not hold up the others."""


def constraint_key(constraint: Constraint) -> bytes:
    """Names a constraint in a cache of verdicts, which should not hold its text."""
    return xxhash.xxh3_128_digest(":".join(constraint).encode(errors="surrogatepass"))


class TrialNews(msgspec.Struct):
    """One line from a trial process. Without an error, it says that the trial's next stage has begun."""

    pid: int
    error: str | None = None
