"""Checks the parts of a trainer's forward pass that no sync carries: its config and its rotary frequencies."""

from __future__ import annotations

import functools
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from rollout.client.client import service_info
from rollout.errors import WeightsError
from rollout.models.configs import config_difference, with_overrides
from rollout.models.pretrained import parse_config
from rollout.models.rotary import rotary_frequencies

if TYPE_CHECKING:
    from rollout.client.client import RolloutClient

log = logging.getLogger("rollout.bridge")


class SettingsCheck:
    """Refuses a trainer that would compute something else than the engines do from the same weights.

    It is made on the first rank, and can be sent to the others.
    """

    def __init__(self, client: RolloutClient) -> None:
        service = service_info(client)
        self._stored = service.model.layout.config or "{}"
        self.served = with_overrides(self._stored, service.launch.config.engine_args.get("hf_overrides"))
        """The engines' `config.json`."""
        self.is_overridden = self.served != self._stored
        self._warned = False

    def check(self, model: object) -> None:
        """A mapping of tensors has no settings. It does not communicate."""
        if isinstance(model, nn.Module):
            self._check_config(model)
            self._check_rotary(model)
        elif isinstance(model, str | os.PathLike):
            self._check_folder(Path(model).expanduser())

    def _check_config(self, model: nn.Module) -> None:
        configs = (vars(module).get("config") for module in model.modules())
        config = next((each for each in configs if hasattr(each, "get_text_config")), None)
        if config is not None and (difference := _difference(config, self.served)):
            raise WeightsError(
                f"the trainer's config is not the service's: {difference}. Load the trainer with the service's "
                "value, or give the service the trainer's in engine_args.hf_overrides"
            )

    def _check_folder(self, folder: Path) -> None:
        """The service's overrides apply to a folder as they do to its own checkpoint."""
        try:
            config = parse_config((folder / "config.json").read_text(encoding="utf-8-sig"))
        except (OSError, ValueError):
            return  # a folder need not have one, and reading its weights refuses a damaged one
        if config is None or not _difference(config, self._stored):
            return
        if difference := _difference(config, self.served):
            raise WeightsError(
                f"{folder} holds another model than the service's: {difference}. Serve this folder, or give the "
                "service its value in engine_args.hf_overrides"
            )

    def _check_rotary(self, model: nn.Module) -> None:
        for frequencies in rotary_frequencies(model):
            if frequencies.is_foreign():
                raise WeightsError(
                    f"{frequencies.path} does not hold the rotary frequencies of the trainer's config, which the "
                    "engines use: build the model from its final config, and do not leave this buffer uninitialised"
                )
            if not self._warned and frequencies.is_rounded():
                self._warned = True
                log.warning(
                    "a cast such as .bfloat16() has rounded the trainer's rotary frequencies (%s), and the engines' "
                    "are exact, so their logprobs part as the context grows. Load the trainer with "
                    "from_pretrained(dtype=...) and do not cast it, or call trainer_bridge.restore_float32(model)",
                    frequencies.path,
                )


def _difference(config: Any, served_json: str) -> str | None:
    served = _parsed(served_json)
    return None if served is None else config_difference(config, served)


_parsed = functools.lru_cache(4)(parse_config)
