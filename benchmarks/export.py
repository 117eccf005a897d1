"""A sync from an export, against one from the Module whose tensors it yields."""

from __future__ import annotations

import functools
from typing import Any

from benchmarks.common import change, interleave, ratio, spread, trainer_model, until
from rollout import RolloutService, ServiceConfig
from trainer_bridge import TrainerBridge

_CHANGED = {"full": 1.0, "delta": 0.01}


def run(config: ServiceConfig, rounds: int) -> dict[str, Any]:
    """A new bridge fences out the last, so each turn has its own, and times its first sync and two later ones."""
    with RolloutService.start(config) as service:
        model = trainer_model(client := service.client())

        def turn(source: Any) -> dict[str, float]:
            with TrainerBridge(client, source) as bridge:
                waits = {"first": bridge.sync().total_s}
                for kind, share in _CHANGED.items():
                    change(model.parameters(), share)
                    until(lambda: client.status().kept)
                    waits[kind] = bridge.sync().total_s
            return waits

        sources = {
            "module": model,
            "export": lambda: iter(model.state_dict().items()),
            "reversed": lambda: reversed(model.state_dict().items()),
        }
        turns = interleave(
            {name: functools.partial(turn, each) for name, each in sources.items()}, 3 * rounds
        )
    result: dict[str, Any] = {}
    for kind in ("first", *_CHANGED):
        module, *others = ([waits[kind] for waits in turns[name]] for name in sources)
        target = {} if kind == "first" else {"at_most": 1.2}
        result[kind] = {"module_s": spread(module)} | {
            f"{name}_over_module": ratio(waits, module, **target)
            for name, waits in zip(list(sources)[1:], others, strict=True)
        }
    return result
