"""Finds an MTP head among a trainer's own tensors."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable

from rollout.errors import WeightsError
from rollout.models.headers import is_mtp
from rollout.models.layout import Layout
from rollout.sources.unwrap import Model, list_weights


def held_head(model: Model, policy: Layout) -> Callable[[str], bool] | None:
    """If the model has a head beside the policy, a test of whether a tensor's name is the head's."""
    config = json.loads(policy.config or "{}")
    with contextlib.suppress(WeightsError):  # its first sync says what is wrong
        if not isinstance(model, str | os.PathLike) and any(
            is_mtp(each.name, config) for each in list_weights(model)
        ):
            return lambda name: is_mtp(name, config)
    return None
