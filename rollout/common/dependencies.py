"""Refuses what needs a package that the light install leaves out."""

from __future__ import annotations

import sys
from importlib import metadata, util

from rollout.errors import MissingDependency


def require_vllm(what: str) -> None:
    """`what` begins the message. A trainer may have a vLLM of its own, which is not the one that we need."""
    if util.find_spec("vllm") is None:
        cause = "has none"
    elif _is_installed("rollout-service-light") and not _is_installed("rollout-service"):
        cause = "has only the light install, which does not bring the right one"
    else:
        return
    raise MissingDependency(
        f"{what} needs vLLM, and the environment at {sys.prefix} {cause}. Run it in an environment with the full "
        "install (`pip install .` in the checkout). A trainer here can use what `rollout up` and `rollout gateway` "
        "start there, through RolloutClient.connect and the gateway's URL"
    )


def require_torchvision() -> None:
    """Without it, transformers would resize images with Pillow, and get other pixels than the engines do."""
    if util.find_spec("torchvision") is None:
        raise MissingDependency(
            f"images need torchvision, and the environment at {sys.prefix} has none: install the release that "
            "goes with its torch"
        )


def _is_installed(distribution: str) -> bool:
    return any(metadata.distributions(name=distribution))
