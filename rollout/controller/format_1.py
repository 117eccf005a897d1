"""Reads the controller's records of format 1, which were pickles of classes that have since moved."""

from __future__ import annotations

import io
import pickle
from typing import Any

_RENAMED_FIELDS = {"shipment": "manifest"}


class _Fields(dict[str, Any]):
    """Stands in for any dataclass."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update({_RENAMED_FIELDS.get(name, name): value for name, value in state.items()})
        if "paused" in self:
            self["pause"] = 0, self.pop("paused")


class _Unpickler(pickle.Unpickler):
    """Builds plain data, and imports nothing."""

    def find_class(self, module: str, name: str) -> Any:
        if not module.startswith("rollout."):
            raise pickle.UnpicklingError(f"format 1 has no {module}.{name}")
        return {"Shipment": _manifest, "TensorSpec": _Tuple}.get(name, _Fields)


class _Tuple(tuple[Any, ...]):
    """Stands in for a named tuple."""

    def __new__(cls, *values: Any) -> _Tuple:
        return super().__new__(cls, values)


def _manifest(*values: Any) -> dict[str, Any]:
    return dict(zip(("specs", "checksums", "algorithm", "bucket_bytes", "format"), values, strict=True))


def read(data: bytes) -> Any:
    """The record as plain data, with today's field names."""
    _, record = _Unpickler(io.BytesIO(data)).load()
    return record
