"""Swaps names in vLLM and Triton that have no extension point, and fails clearly when one has moved."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import Any

from rollout.errors import ServiceError


def replace(replacements: dict[str, Any]) -> None:
    """Each key is `module.name`, or `module:object.name`."""
    for path, replacement in replacements.items():
        place, _, name = path.rpartition(".")
        try:
            owner = resolve_name(place if ":" in place else f"{place}:")
            getattr(owner, name)
        except (ImportError, AttributeError) as error:
            raise ServiceError(f"the CPU engine needs {path}, which the installed version lacks") from error
        setattr(owner, name, replacement)
