"""One version's weights as a plain transformers model, which shares no code with the engine."""

from __future__ import annotations

import copy
import inspect
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rollout.alignment.encoder_cache import EncoderCache
from rollout.alignment.served import as_served
from rollout.errors import InputError, one_line
from rollout.models import checkpoint
from rollout.models.float32 import restore_float32
from rollout.models.fp8 import Fp8
from rollout.models.image_inputs import (
    image_mask,
    rotary_owner,
    rotary_positions,
    sparing_text,
    tower_owner,
)
from rollout.models.layout import Layout
from rollout.models.overrides import memoized
from rollout.models.pretrained import load_language_model
from rollout.models.rotary import exact_frequencies
from rollout.models.routers import replaying
from rollout.models.wrappers import unwrap
from rollout.types import Image, Trajectory

WeightSource = nn.Module | str | Path | Mapping[str, Tensor] | Callable[[], Any]
"""A model, its state dict, a checkpoint folder or hub id, an adapter's folder, or a function that loads a model."""

_NEXT_POSITION = "rollout_next_position"
"""Kept on a cache, for models in which an image takes fewer positions than tokens."""


class Reference:
    """One version's model, with what the scorer needs to know about it."""

    def __init__(self, model: Any, version: int) -> None:
        self.model, self.version = model, version
        self.config = model.config.get_text_config()
        self.vocab: int = self.config.vocab_size
        self.device: torch.device = model.get_input_embeddings().weight.device
        self.parameters: int = sum(parameter.numel() for parameter in model.parameters())
        # Accelerate wraps `forward` in autocast, which would only add noise.
        self._forward = getattr(model, "_original_forward", model)
        arguments = inspect.signature(type(model).forward).parameters
        self._tower, self._rotary = tower_owner(model), rotary_owner(model)
        self._encoder_cache = EncoderCache(model, self.device)
        self._head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        self._bodies = [
            each
            for each in model.modules()
            if embedding in each.modules() and self._head not in each.modules()
        ]
        self._body_outputs: dict[nn.Module, Any] = {}
        self._calls_head = True
        self._replayable: dict[tuple[int, ...], bool] = {}
        self._cache_name = next(
            (name for name in ("cache", "cache_params") if name in arguments), "past_key_values"
        )

    @cached_property
    def dtype(self) -> str:
        """The coarsest precision that the model computes in."""
        found = {parameter.dtype for parameter in self.model.parameters() if parameter.is_floating_point()}
        coarsest = max(found, key=lambda dtype: torch.finfo(dtype).eps)
        on_tf32 = self.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return "tf32" if on_tf32 and coarsest == torch.float32 else str(coarsest)

    @cached_property
    def routed(self) -> bool:
        names = ("num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok")
        return any(getattr(self.config, name, None) for name in names)

    def replays(self, sample: Trajectory) -> bool:
        """Whether the sample has its routing, and this model can be made to follow it."""
        if (experts := sample.routed_experts) is None or not self.routed or experts.ndim != 3:
            return False
        if (shape := experts.shape[1:]) not in self._replayable:
            try:
                with replaying(self.model, torch.full((1, *shape), -1)):
                    self.read(torch.zeros(1, 1, dtype=torch.long), 0, None, keep=False)
            except InputError:
                self._replayable[shape] = False
        return self._replayable.setdefault(shape, True)

    @cached_property
    def positions(self) -> int | None:
        """The most tokens that the model can read, if it has a table of position embeddings."""
        rotary = getattr(self.config, "rope_parameters", None)
        return None if rotary else getattr(self.config, "max_position_embeddings", None)

    @cached_property
    def kv_bytes(self) -> int:
        """An upper estimate of one token's KV."""
        heads = getattr(self.config, "num_attention_heads", 1)
        width = getattr(self.config, "head_dim", None) or self.config.hidden_size // heads
        return (
            8
            * self.config.num_hidden_layers
            * (getattr(self.config, "num_key_value_heads", 0) or heads)
            * width
        )

    @cached_property
    def fuses_attention(self) -> bool:
        """Whether its attention holds no matrix of scores."""
        return (getattr(self.config, "_attn_implementation", None) or "eager") != "eager"

    @cached_property
    def needs_no_mask(self) -> bool:
        """Whether a pass with no cache runs on a causal kernel alone. A GPU may lack one for float32."""
        kinds = set(getattr(self.config, "layer_types", None) or ["full_attention"])
        is_full = kinds == {"full_attention"} and not getattr(self.config, "sliding_window", None)
        has_kernel = self.device.type == "cpu" or self.model.dtype.itemsize == 2
        return self.fuses_attention and is_full and has_kernel

    @cached_property
    def reads_in_parts(self) -> bool:
        """Whether it reads several tokens rightly on top of its cache. Some of transformers' Mamba layers do not."""
        ids = torch.arange(10, 18)[None] % self.vocab
        _, cache = self.read(ids[:, :4], 0, None, keep=True)
        parted, whole = self.read(ids[:, 4:], 4, cache, keep=False)[0], self.read(ids, 0, None, keep=False)[0]
        room = 0.06 if self.dtype == str(torch.bfloat16) else 0.005
        return bool((parted - whole[:, 4:]).float().norm() <= room * parted.float().norm())

    def read(
        self, ids: Tensor, seen: int, cache: Any, keep: bool, images: Sequence[Image] = ()
    ) -> tuple[Tensor, Any]:
        """Return the state at each of `ids`, which `logits` takes, and the new cache if `keep` is true.

        `ids` follow the `seen` tokens that `cache` holds. With `images` they are one row, within which at most
        one of those lies.
        """
        ids = ids.to(self.device)
        use_cache = keep or cache is not None
        options = {self._cache_name: cache, "use_cache": use_cache, "return_dict": True}
        if self._cache_name != "cache_params" and hasattr(self.config, "num_attention_heads"):
            options["attention_mask"] = ids.new_ones(len(ids), seen + ids.shape[1])
        inside = [image for image in images if seen <= image.start and image.end <= seen + ids.shape[1]]
        states: list[Tensor] = []

        def divert(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            states.append(inputs[0])
            return inputs[0][:1, :1]

        with ExitStack() as stack:
            if inside and self._tower is None:
                raise InputError(
                    f"version {self.version}: a sample has images, and the model no vision tower; "
                    "give the whole model, or a `bridge.snapshot(path)`"
                )
            positions = torch.arange(ids.shape[1], device=self.device).expand(3, len(ids), -1)
            if inside:
                mask = image_mask(ids[0], inside, seen)[None]
                options |= (pixels := stack.enter_context(self._encoder_cache.showing(*inside)))
                positions = rotary_positions(self._rotary, ids, mask, pixels) if self._rotary else positions
                ids = stack.enter_context(sparing_text(self._tower, ids, mask))
            if self._rotary:
                options["position_ids"] = positions = positions + getattr(cache, _NEXT_POSITION, 0)
            stack.enter_context(self._head.register_forward_pre_hook(divert, prepend=True))
            output = self._forward(input_ids=ids, **options)
        if keep and self._rotary:
            setattr(getattr(output, self._cache_name), _NEXT_POSITION, int(positions.max()) + 1)
        self._calls_head = bool(states)  # or else it reads the head's weight, and its logits are the states
        return torch.cat(states, 1) if states else output.logits, (
            getattr(output, self._cache_name) if keep else None
        )

    def branches(self, cache: Any, count: int) -> Any:
        """A cache whose `count` rows are each a copy of the one row of `cache`."""
        branches = copy.deepcopy(cache)
        if count > 1:
            branches.reorder_cache(torch.zeros(count, dtype=torch.long, device=self.device))
        return branches

    def logits(self, states: Tensor) -> Tensor:
        """New float32 logits, with a row for each of `states`.

        The model itself is called, so that whatever it does to its head's output is done, such as a softcap. Its
        head is given these states, and its layers do not run again.
        """
        logits = states
        if self._calls_head:
            with (
                memoized(self._bodies, "forward", self._body_outputs),
                self._head.register_forward_pre_hook(lambda *_: states[None], prepend=True),
            ):
                token = torch.zeros(1, 1, dtype=torch.long, device=self.device)
                logits = self._forward(input_ids=token, use_cache=False, return_dict=True).logits[0]
        if logits.amax().isnan():
            raise InputError(f"the weights given for version {self.version} produce NaN logits")
        return logits.float()


def loaded(source: object) -> Any:
    """A model or a name, for a source that may be a function."""
    return source() if callable(source) and not isinstance(source, nn.Module) else source


@contextmanager
def open_reference(
    source: WeightSource,
    version: int,
    device: str | None,
    dtype: str,
    served_as: str | None = None,
    on_open: Callable[[int, Any, Any], None] = lambda *_: None,
    fp8_layout: Callable[[Any], Layout | None] = lambda _: None,
    towers: bool = False,
) -> Iterator[Reference]:
    """Load `source` for scoring. A caller's own model stays on its device, and is left as it was found.

    It computes with its weights rounded to `served_as`, and quantised as in `fp8_layout`. Before that, `on_open` gets
    the version, the checkpoint's name or the caller's model, and the transformers model.
    """
    model = loaded(source)
    given = os.fspath(model) if isinstance(model, os.PathLike) else model
    if isinstance(given, str):
        model = load_checkpoint(given, f"version {version}", device, dtype, towers)
    model = unwrap(model)  # DDP's forward may wait for the other ranks
    check_scorable(model, f"version {version}")
    modes = [(module, module.training) for module in model.modules()]
    reference = Reference(model, version)
    try:
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.autocast(reference.device.type, enabled=False))
            if "torch._dynamo" in sys.modules:  # compiled layers would recompile for each shape
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for module, _ in modes:
                module.training = False
            stack.enter_context(exact_frequencies(model))
            on_open(version, given, model)
            folder = checkpoint.find_local(given) if isinstance(given, str) else None
            if folder is None or not Fp8.of_config(json.loads((folder / "config.json").read_bytes())):
                stack.enter_context(
                    as_served(model, served_as, not isinstance(given, str), fp8_layout(model))
                )
            yield reference
    finally:
        for module, training in modes:
            module.training = training
        vars(reference).clear()  # the caller's variable must not keep this version alive


def load_tokenizer(name: str | Path) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(os.fspath(name))
    except Exception as error:
        raise InputError(f"cannot load a tokenizer from {os.fspath(name)!r}: {one_line(error)}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what a folder with only a config gives
        raise InputError(f"{os.fspath(name)!r} holds no tokenizer")
    return tokenizer


def check_scorable(model: Any, label: str) -> None:
    if not isinstance(model, nn.Module) or getattr(model, "get_output_embeddings", lambda: None)() is None:
        raise InputError(
            f"{label}: expected a transformers language model, a checkpoint or a function that "
            f"loads one, got {type(model).__name__}"
        )
    if any(hasattr(p, "device_mesh") or hasattr(p, "_is_flat_param") for p in model.parameters()):
        raise InputError(f"{label}: the model is sharded; audit a `bridge.snapshot(path)` of it")


def load_checkpoint(name: str, label: str, device: str | None, dtype: str, towers: bool) -> nn.Module:
    if name.startswith((".", os.sep)) and not os.path.isdir(name):
        raise InputError(f"{label}: there is no checkpoint folder at {name!r}")
    try:
        with no_progress_bars():
            model, loading = load_language_model(name, towers=towers, dtype=dtype, output_loading_info=True)
        if model.dtype.itemsize < 4:
            restore_float32(model, name)
        model.to(device or roomy_device(model))
    except Exception as error:
        raise InputError(f"{label}: cannot load {name!r}: {one_line(error)}") from error
    if missing := sorted(loading["missing_keys"]):  # they would be random, so every token would fail
        raise InputError(f"{label}: {name!r} lacks {len(missing)} tensors, such as {missing[0]}")
    return model


@contextmanager
def no_progress_bars() -> Iterator[None]:
    from transformers.utils import logging

    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if had_bars:
            logging.enable_progress_bar()


def roomy_device(model: nn.Module) -> str:
    """Choose the GPU, unless an engine or a trainer has filled it."""
    needed = sum(parameter.nbytes for parameter in model.parameters()) + (8 << 30)
    return "cuda" if torch.cuda.is_available() and free_gpu_bytes() > needed else "cpu"


def free_gpu_bytes(device: torch.device | None = None) -> int:
    """With what torch's allocator holds unused, such as the memory of the version before."""
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused
