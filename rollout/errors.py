"""Every error that the service raises on purpose."""

from __future__ import annotations

SENDER = "the trainer"
"""How an error names the sending end of a sync."""


class RolloutError(Exception):
    """Base of all errors from this project."""


class ConfigError(RolloutError, ValueError):
    """A config or a `Sampling` that cannot be used."""


class InputError(RolloutError, ValueError):
    """An argument or a file that cannot be used. A bad prompt is not raised: it fails as a trajectory."""


class ServiceError(RolloutError):
    """The service could not start, could not be found, or is gone."""


class MissingDependency(ServiceError, ImportError):
    """A feature needs a package that this environment lacks."""


class WaitTimeout(RolloutError, TimeoutError):
    """A caller's own timeout ran out. The work goes on."""


class SyncError(RolloutError):
    """A weight sync failed in `phase`, because of `peer`."""

    def __init__(self, cause: str, phase: str, peer: str) -> None:
        super().__init__(cause, phase, peer)
        self.cause, self.phase, self.peer = cause, phase, peer

    def __str__(self) -> str:
        return f"weight sync failed in phase '{self.phase}' at {self.peer}: {self.cause}"


class WeightsError(SyncError):
    """The trainer's tensors were refused. No engine was touched."""

    def __init__(self, cause: str, phase: str = "check", peer: str = SENDER) -> None:
        super().__init__(cause, phase, peer)


def one_line(error: BaseException) -> str:
    """An error's cause on one line, without the traceback that Ray wraps around a remote one."""
    while isinstance(inner := getattr(error, "cause", None), BaseException):
        error = inner
    text = " ".join(str(error).split())
    return text if isinstance(error, RolloutError) else f"{type(error).__name__}: {text}".rstrip(": ")
