"""The time that a constraint may take from the engine's steps, which every request on the engine waits for."""

from __future__ import annotations

from collections.abc import Hashable
from weakref import WeakValueDictionary

from cachetools import TTLCache

_GRACE_TOKENS = 20
"""A constraint may run ahead of its budget by this many tokens' worth, in one call or over many."""

BAN_S = 600.0
"""How long a constraint stays refused for its slowness. A busy moment may have been the cause, so not for ever."""

_STEP_TOKENS = 10
"""All constraints together may take this many tokens' worth from each step, on average."""
_GRACE_STEPS = 10


def longest_call_s(seconds_per_token: float, drafts: int = 0) -> float:
    """When to stop waiting for one request's masks. This goes by the clock, so it leaves room for a busy machine."""
    return max((_GRACE_TOKENS + drafts) * seconds_per_token, 1.0)


def too_slow(seconds_per_token: float) -> str:
    """The error of a constraint that is past its budget."""
    token, step = f"{seconds_per_token * 1e3:g} ms a token", f"{_STEP_TOKENS * seconds_per_token:g} s a step"
    return (
        f"the constraint is too slow: following it takes over {token} (limits.constraint_ms_per_token), or over "
        f"{step} for all samples, which holds up every request on the engine; simplify it, for example by "
        "removing a repetition inside another"
    )


class StepBudget:
    """The account of all constraints together, since many samples that are each within budget can stall a step."""

    def __init__(self, seconds_per_token: float) -> None:
        self._allowance_s = _STEP_TOKENS * seconds_per_token
        self._limit_s = _GRACE_STEPS * self._allowance_s
        self._debt, self._threads, self._fair_s = 0.0, 1, self._allowance_s

    def begin(self, masks: int, threads: int) -> None:
        """Start a step, in which `threads` share the work of `masks`."""
        self._debt = max(min(self._debt, self._limit_s) - self._allowance_s, 0.0)
        self._threads, self._fair_s = threads, self._allowance_s * threads / max(masks, 1)

    def charge(self, seconds: float) -> bool:
        """Count one call. Returns True if the steps are too slow, and this call took more than its share."""
        self._debt += seconds / self._threads
        return self._debt > self._limit_s and seconds > self._fair_s


class Budget:
    """One constraint's account. Its requests share it, so that a slow one is found out once, not by each of them."""

    def __init__(self, seconds_per_token: float, step: StepBudget | None = None) -> None:
        self.seconds_per_token = seconds_per_token
        self.spent = False
        self._debt, self._step = 0.0, step

    def charge(self, seconds: float, tokens: int = 1) -> None:
        """Count the time spent on `tokens`. Quick ones pay off debt, and save nothing up."""
        self._debt = max(self._debt + seconds - tokens * self.seconds_per_token, 0.0)
        # Replaying the tokens from before a failover happens once, and says nothing of later steps.
        crowds_out = self._step is not None and tokens <= 1 and self._step.charge(seconds)
        if crowds_out or self._debt > _GRACE_TOKENS * self.seconds_per_token:
            self.spent = True


class Budgets:
    """The accounts of one engine. Each lasts while a request uses it, and a spent one for ten minutes more."""

    def __init__(self, seconds_per_token: float) -> None:
        self.seconds_per_token, self.step = seconds_per_token, StepBudget(seconds_per_token)
        self._accounts: WeakValueDictionary[Hashable, Budget] = WeakValueDictionary()
        self._banned: TTLCache[Budget, None] = TTLCache(1024, BAN_S)

    def of(self, constraint: Hashable) -> Budget:
        self._banned.expire()
        return self._accounts.setdefault(constraint, Budget(self.seconds_per_token, self.step))

    def ban(self, budget: Budget) -> None:
        """Remember a spent account, so that the rest of its job does not stall the engine again."""
        self._banned.setdefault(budget)
