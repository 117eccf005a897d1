"""Takes logprobs inside a model's head, so that the model never makes whole logits.

The model is called as usual, through DDP, FSDP or PEFT, and only its head's `forward` is replaced. So the head's
weights are gathered when they are needed. It returns a probe in place of logits, whose values at the model's output
show what the model does to its logits, such as a scale or a softcap.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rollout.models.logprobs import LogitTransform, Targets, linear_logprobs, logits_logprobs
from rollout.models.overrides import overriding

_MOST_LOGITS = 1 << 25
_SMALL, _LARGE = 2.0**-10, 2.0**14
_PROBE = (_SMALL, _LARGE, 0.0, -0.5, 3.0, -12.0, 48.0, -160.0)
"""Any dtype holds these exactly."""
_TRANSFORMS: WeakKeyDictionary[nn.Module, LogitTransform | None] = WeakKeyDictionary()


def logprobs_in_head(
    model: nn.Module, run: Callable[[], Tensor], rows: Tensor, targets: Targets
) -> Tensor | None:
    """`run` calls the model and returns its logits. `rows` are the flat positions that predict the targets.

    None if the model has no head of transformers' kind, or does more to its logits than a `LogitTransform`. A model
    that transforms them runs twice the first time.
    """
    owner: Any = next(
        (each for each in model.modules() if hasattr(type(each), "get_output_embeddings")), None
    )
    if not isinstance(head := owner and owner.get_output_embeddings(), nn.Module):
        return None
    for _ in range(2):
        if (transform := _TRANSFORMS.get(head, LogitTransform())) is None:
            return None
        with _replaced(head, rows, targets, transform) as calls:
            output = run()
        if len(calls) != 1 or output.shape != calls[0][1].shape:
            break
        (logprobs, probe), seen = calls[0], output.detach().to("cpu", torch.float64)
        if _explains(transform, probe, seen):
            # The backward pass must come through the model's output, where a sharded trainer has its hooks.
            return logprobs.to(output.device) + output[..., :0].sum().float()
        _TRANSFORMS[head] = _fit(probe, seen)
        del output, logprobs, calls
    _TRANSFORMS[head] = None
    return None


def chunked_logprobs(
    inputs: Tensor, to_logits: Callable[[Tensor], Tensor], targets: Targets, vocab: int
) -> Tensor:
    """For any head: a few rows at a time, whose logits the backward pass computes again."""
    kept, size = targets.kept_sets(vocab, inputs.device), max(_MOST_LOGITS // vocab, 1)

    def score(some: Tensor, first: int) -> Tensor:
        return logits_logprobs(to_logits(some), targets, kept, range(first, first + len(some)))

    parts = enumerate(inputs.split(size))
    return torch.cat([checkpoint(score, some, number * size, use_reentrant=False) for number, some in parts])


@contextlib.contextmanager
def _replaced(
    head: Any, rows: Tensor, targets: Targets, transform: LogitTransform
) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Yields the logprobs and the probe of each call of the head."""
    calls, own, is_patched = list[tuple[Tensor, Tensor]](), head.forward, "forward" in vars(head)

    @torch.compiler.disable
    def forward(hidden: Tensor) -> Tensor:
        states = hidden.flatten(0, -2).index_select(0, rows.to(hidden.device))
        is_linear = type(head).forward is nn.Linear.forward and not is_patched
        if is_linear and type(head.weight.data) is Tensor:
            vocab, logprobs = (
                len(head.weight),
                linear_logprobs(states, head.weight, head.bias, targets, transform),
            )
        elif any(each._forward_pre_hooks for each in head.modules() if each is not head):
            # Its parts gather their weights at each call, so every rank must make the same number of calls.
            vocab = (logits := own(states)).shape[-1]
            logprobs = chunked_logprobs(logits, transform, targets, vocab)
        else:
            vocab = own(states[:0]).shape[-1]
            logprobs = chunked_logprobs(states, lambda some: transform(own(some)), targets, vocab)
        calls.append((logprobs, probe := _probe(vocab).view(*[1] * (hidden.dim() - 1), vocab)))
        return probe.to(logprobs.device) + logprobs[:0].sum()

    with overriding(head, "forward", forward):
        yield calls


@functools.cache
def _probe(vocab: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(_PROBE, dtype=torch.float64, device="cpu").repeat(vocab // len(_PROBE) + 1)[
            :vocab
        ]


def _explains(transform: LogitTransform, probe: Tensor, seen: Tensor) -> bool:
    return torch.allclose(transform(probe), seen, rtol=1e-6, atol=0)


def _fit(probe: Tensor, seen: Tensor) -> LogitTransform | None:
    small, large = seen.flatten()[:2].tolist()
    fits = LogitTransform(large / _LARGE), LogitTransform(small / _SMALL, large or None)
    return next((each for each in fits if _explains(each, probe, seen)), None)
