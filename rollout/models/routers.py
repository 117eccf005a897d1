"""Makes a transformers mixture of experts use given experts, whatever its family's rule for weighting them.

Every router picks its experts with one `topk` over them all. While a router runs, that call gives the recorded experts
and their scores. The family's own code then makes the weights, so gradients reach the router as usual.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rollout.errors import InputError

_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def routers_of(model: nn.Module) -> list[nn.Module]:
    """One for each layer that has experts, in order. Where a block has no router of its own, it is the block."""
    blocks = [module for module in model.modules() if isinstance(getattr(module, "experts", None), nn.Module)]
    blocks = [block for block in blocks if "experts" in block._modules]  # not a wrapper that passes names on
    return [next((child for child in block.children() if hasattr(child, "top_k")), block) for block in blocks]


class _Replay(TorchFunctionMode):
    """One layer's. `experts` is [tokens, k], with -1 for a token that is left to the router."""

    def __init__(self, experts: Tensor, count: int, strays: Tensor | None) -> None:
        super().__init__()
        self._experts, self._count, self._strays = experts, count, strays
        self._used = False

    def begin(self, *_: Any) -> None:
        self._used = False
        self.__enter__()

    def end(self, router: nn.Module, _: Any, output: Any) -> None:
        self.__exit__(None, None, None)
        if output is not None and not self._used:  # None if the router raised
            raise InputError(
                f"routing cannot be replayed: {type(router).__name__} does not pick "
                f"{self._experts.shape[1]} of {self._count} experts with `topk`"
            )

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk) or args[0].shape[-1] != self._count:
            return result
        own = result.indices
        if own.shape[-1] != self._experts.shape[1]:
            return result
        if own.numel() != self._experts.numel():
            raise InputError(
                f"the routing to replay is for {len(self._experts)} tokens, and the model was given "
                f"{own.numel() // own.shape[-1]}"
            )
        self._used, given = True, self._experts.to(own.device).long().view(own.shape)
        chosen = given.where(given >= 0, own)
        if self._strays is not None:
            stray = (chosen[..., None] != own[..., None, :]).all(-1)
            self._strays += stray.sum(-1).flatten().to(self._strays.device)
        return torch.return_types.topk((args[0].gather(-1, chosen), chosen))


@contextlib.contextmanager
def replaying(model: nn.Module, experts: Tensor, strays: Tensor | None = None) -> Iterator[None]:
    """`experts` is [tokens, layers, k]. `strays` counts, for each token, those that its routers would not pick."""
    routers = routers_of(model)
    if len(routers) != experts.shape[1]:
        raise InputError(
            f"the routing to replay has {experts.shape[1]} layers of experts, and the model has {len(routers)}"
        )
    configs = (getattr(module, "config", None) for module in model.modules())
    count = next((n for config in configs for name in _COUNTS if (n := getattr(config, name, None))), 0)
    if experts.numel() and (highest := int(experts.max())) >= count:
        raise InputError(f"the routing to replay names expert {highest}, and the model has {count}")
    with contextlib.ExitStack() as hooks:
        for router, own in zip(routers, experts.unbind(1), strict=True):
            replay = _Replay(own, count, strays)
            hooks.enter_context(router.register_forward_pre_hook(replay.begin))
            hooks.enter_context(router.register_forward_hook(replay.end, always_call=True))
        yield
