"""From a launch and a checkpoint to the `VllmConfig` that an engine starts with. No worker or kernel runs here."""

from __future__ import annotations

import copy
import dataclasses
from pathlib import Path
from typing import Any

from vllm import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.usage.usage_lib import UsageContext

from rollout.common.strict import unknown_key
from rollout.engine import gpu, loader, support
from rollout.engine.args import staging_request, vllm_args
from rollout.errors import ConfigError
from rollout.models.headers import read_draft_layout, read_layout
from rollout.models.layout import DRAFT_PREFIX, Layout
from rollout.models.vision import Vision, find_vision
from rollout.protocol.messages import Launch


@dataclasses.dataclass(frozen=True)
class EngineSetup:
    """What an engine starts from."""

    args: dict[str, Any]
    """The keywords of `AsyncEngineArgs` that give `config`."""
    config: Any
    layout: Layout
    draft_layout: Layout | None
    vision: Vision | str
    """Or else why it takes no images."""


def configure(launch: Launch, folder: Path, draft_folder: Path | None = None) -> EngineSetup:
    """Raises `ConfigError` for unknown arguments, and for a model that the service does not take."""
    vision = find_vision(folder, launch.config.engine_args)
    images = isinstance(vision, Vision)
    args: dict[str, Any] = vllm_args(launch, None, images) | {"model": str(folder)}
    known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
    if strangers := [unknown_key(key, known) for key in args if key not in known]:
        raise ConfigError(f"engine_args: {'; '.join(strangers)}")
    model = _engine_args(args).create_model_config()
    support.check_model(model)
    context = support.agreed_context(model, chosen=launch.config.max_model_len is not None)

    dtype = str(model.dtype).removeprefix("torch.")
    if launch.config.lora and launch.device == "cuda" and dtype == "float32":
        raise ConfigError(
            "vLLM's LoRA kernels for GPUs take only bfloat16 and float16: set `dtype` to one of them"
        )
    layout = read_layout(str(folder), dtype)
    support.check_layout(layout)
    draft_layout = read_draft_layout(str(draft_folder), dtype) if draft_folder else None
    drafts = [s._replace(name=DRAFT_PREFIX + s.name) for s in draft_layout.tensors] if draft_layout else []
    everything = dataclasses.replace(layout, tensors=(*layout.tensors, *drafts))
    receiver = loader.engine_args(
        staging_request(launch), launch.config.sync.bucket_bytes, everything, images
    )
    args = vllm_args(launch, receiver, images) | {"model": str(folder), "dtype": dtype}
    if context is not None:
        args["max_model_len"] = context
    tokenizer = cached_tokenizer_from_config(model_config=model)
    if not all(tokenizer.encode(text, add_special_tokens=False) for text in launch.config.thinking_markers):
        del args["reasoning_config"]  # only a request with a thinking budget needs them
    if draft_folder and "model" in args["speculative_config"]:
        args["speculative_config"]["model"] = str(draft_folder)

    if layout.fp8 and launch.config.expert_parallel and launch.device == "cuda":
        # vLLM's own choice raises the least scales in place, so the model would not hold what was sent.
        args.setdefault("moe_backend", "triton")
    config = _build_for_gpu(args, everything) if launch.device == "cuda" else _build(args)
    if config.scheduler_config.async_scheduling != launch.async_scheduling:
        raise ConfigError("vLLM turned async scheduling off for this model or these engine_args")
    spec = launch.config.speculative
    by_batch_size = spec is not None and spec.num_speculative_tokens_per_batch_size is not None
    if by_batch_size and not config.speculative_config.uses_dynamic_speculative_decoding():
        raise ConfigError(
            "vLLM turned speculative.num_speculative_tokens_per_batch_size off, as it does for a mixture of "
            "experts under its own data parallelism: remove that from engine_env and engine_args, and use `engines`"
        )
    # Several engine_args lead vLLM to set these up.
    if config.kv_transfer_config is not None:
        raise ConfigError("these engine_args keep KV outside the engine, where it would outlive a sync")
    if config.model_share_config is not None:
        raise ConfigError(
            "engine_args.model_share_config is refused: an engine's weights come from syncs alone"
        )
    return EngineSetup(args, config, layout, draft_layout, vision)


def _build_for_gpu(args: dict[str, Any], layout: Layout) -> Any:
    """Adds the GPU's defaults to `args`. Some follow from what vLLM makes of the rest, so it may build again."""
    total_bytes = current_platform.get_device_total_memory()
    args |= gpu.memory_args(args, layout, total_bytes)
    config = _build(args)
    if fewer := gpu.batch_args(args, config, total_bytes):
        args |= fewer
        config = _build(args)
    if wider := gpu.graph_args(args, config):
        args |= wider
        config = _build(args)
    return config


def _build(args: dict[str, Any]) -> Any:
    # vLLM picks its batch sizes by use, and has the largest for offline batches, which rollouts are.
    return _engine_args(args).create_engine_config(
        UsageContext.LLM_CLASS, headless=bool(args.get("node_rank"))
    )


def _engine_args(args: dict[str, Any]) -> AsyncEngineArgs:
    return AsyncEngineArgs(**copy.deepcopy(args))  # vLLM writes into the sections that it is given
