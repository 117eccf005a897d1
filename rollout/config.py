"""The service's settings, and their YAML form."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import yaml
from pydantic import BeforeValidator, Field, field_validator, model_validator

from rollout.common.strict import StrictModel, YamlLoader
from rollout.errors import ConfigError
from rollout.sampling import MAX_TOP_LOGPROBS

SyncMode = Literal["auto", "direct", "staged"]


def _as_in_a_shell(path: Any) -> Any:
    """Expands `~` and `$NAME`. A variable that is not set is refused, unless there is such a file."""
    if not isinstance(path, str | os.PathLike):
        return path
    expanded = os.path.expanduser(os.path.expandvars(path))
    if (unset := re.search(r"\$\{?([A-Za-z_]\w*)", expanded)) and not os.path.exists(expanded):
        raise ValueError(f"the environment variable {unset[1]} is not set")
    return expanded


Marker = Annotated[str, Field(min_length=1)]
ShellPath = Annotated[str, BeforeValidator(_as_in_a_shell)]

_SCALAR = re.compile(r"true|false|-?\d[\d_]*(\.\d*)?(e[-+]?\d+)?", re.IGNORECASE)
_TEXT_KEYS = ("revision", "name", "dir")
_OWN_KEY = {
    "model": "model",
    "dtype": "dtype",
    "max_model_len": "max_model_len",
    "tensor_parallel_size": "tensor_parallel",
    "pipeline_parallel_size": "pipeline_parallel",
    "nnodes": "nodes_per_engine",
    "data_parallel_size": "engines",
    "quantization": "quantization",
    "device_ids": "device",
    **dict.fromkeys(["speculative_config", "spec_method", "spec_model", "spec_tokens"], "speculative"),
}
_MAY_BE_NULL = ("pipeline_parallel_size", "nnodes", "quantization")
_LORA_TUNING = ("lora_target_modules", "specialize_active_lora", "lora_split_k_reduction")
_DEFEATS = {
    "the ledger runs in the service's own scheduler": ["scheduler_cls"],
    "the service sets up its own workers and weight receiver": [
        *("worker_cls", "worker_extension_cls", "weight_transfer_config", "distributed_executor_backend"),
        *("runner", "convert", "enable_eplb"),
    ],
    "adapters are set up by `lora` at the top level": ["enable_lora", "enable_tower_connector_lora"],
    "version 0 must be the checkpoint in `model`": ["model_weights", "hf_config_path"],
    "logprobs must be those of the policy under the request's own sampling": [
        *("logits_processors", "override_generation_config", "watermark_config", "masked_token_ids"),
        *("quantization_config", "reasoning_parser", "reasoning_config"),
    ],
    "KV kept outside the engine would outlive a sync": ["kv_transfer_config", "kv_offloading_size"],
    "the checker replays xgrammar with its default settings": ["structured_outputs_config"],
    "the client needs the checkpoint's own tokenizer": ["skip_tokenizer_init", "tokens_only", "tokenizer"],
}
_FIXED: dict[str, tuple[tuple[Any, ...], str]] = {
    "async_scheduling": ((True,), "engines always schedule asynchronously"),
    "logprobs_mode": (("processed_logprobs",), "logprobs must be those really sampled from"),
    "max_logprobs": ((MAX_TOP_LOGPROBS,), f"a sample may ask for up to {MAX_TOP_LOGPROBS} top logprobs"),
    "enable_batch_sharded_sampling": ((False,), "untruncated logprobs need all the logits on one rank"),
    "scheduling_policy": (("priority",), "samples have priorities, and equal ones are served in order"),
    "generation_config": (("vllm",), "sampling defaults are neutral"),
    "load_format": (("auto", "hf", "safetensors"), "version 0 must be the checkpoint in `model`"),
}


class SyncConfig(StrictModel):
    """The `sync` section: how weights travel from the trainer to the engines.

    Example:
        ServiceConfig(model="./policy", sync={"mode": "staged", "rolling": True})
    """

    mode: SyncMode = "auto"
    """`staged` transfers while engines decode; `direct` pauses first; `auto` stages if there is space."""
    clear_cache: bool = True
    """Recompute running requests' KV under the new weights. Otherwise they are marked `stale_kv`."""
    rolling: bool = False
    """Commit a staged sync engine by engine, so that the fleet never stops as a whole."""
    delta: bool = True
    """Send only what changed since the last sync, when that is little. It is lossless."""
    transport: Literal["auto", "nccl", "ipc", "shm", "gloo"] = "auto"
    bucket_mb: float = Field(default=256, gt=0, le=16_384)
    timeout_s: float = Field(default=120, gt=0)
    """The longest that a step of a sync may go without progress."""
    staging: Literal["auto", "device", "host", "none"] = "auto"
    """Where engines reserve the staging copy at start. With `mode: direct`, `auto` reserves none on a GPU."""
    keep: bool = True
    """Keep the committed weights, so that a new or half-written engine becomes whole without the trainer."""
    keep_dir: ShellPath | None = None
    """Where, on the head node. The temporary folder by default; `/dev/shm` keeps them in memory."""
    hold_timeout_s: float = Field(default=600, gt=0)
    """If no engine and no kept copy has the weights, how long requests wait for a sync to bring them."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.rolling and self.mode == "direct":
            raise ValueError("a rolling sync is staged, so it cannot have mode 'direct'")
        if self.staging == "none" and (self.rolling or self.mode == "staged"):
            raise ValueError("a staged or rolling sync needs staging space, but staging is 'none'")
        return self

    @property
    def bucket_bytes(self) -> int:
        return max(1, int(self.bucket_mb * 2**20))


class SpeculativeConfig(StrictModel):
    """The `speculative` section, which turns on speculative decoding.

    Example:
        ServiceConfig(model="./policy", speculative={"method": "ngram", "num_speculative_tokens": 4})
    """

    unsupported: ClassVar[Mapping[str, str]] = {
        "suffix_decoding_max_cached_requests": "set suffix_decoding_corpus_tokens, which may be 0",
        "suffix_decoding_max_spec_factor": "vLLM ignores it, so leave it out",
        "suffix_decoding_min_token_prob": "vLLM ignores it, so leave it out",
    }

    method: Literal["ngram", "suffix", "draft_model", "eagle", "eagle3", "mtp"]
    model: ShellPath | None = None
    """The draft model or EAGLE head: a hub id or a folder. MTP layers come from the policy's checkpoint."""
    num_speculative_tokens: int = Field(default=3, ge=1, le=32)
    num_speculative_tokens_per_batch_size: list[tuple[int, int, int]] | None = None
    """Ranges of `[first, last, count]`: a step of `first` to `last` requests drafts `count` tokens for each."""
    prompt_lookup_min: int = Field(default=2, ge=1)
    """For ngram, the shortest match."""
    prompt_lookup_max: int = Field(default=4, ge=1)
    """For ngram, the longest match."""
    suffix_decoding_max_tree_depth: int = Field(default=24, ge=2, le=1024)
    """For suffix, the longest match."""
    suffix_decoding_corpus_tokens: int = Field(default=1 << 20, ge=0, lt=1 << 31)
    """For suffix, how many tokens of finished responses an engine keeps to draft from."""

    @field_validator("num_speculative_tokens_per_batch_size")
    @classmethod
    def _check_ranges(cls, given: list[tuple[int, int, int]] | None) -> list[tuple[int, int, int]] | None:
        """vLLM's own rules, which it applies only once the model has loaded."""
        if given is None:
            return None
        ranges = sorted(given)
        if not ranges or ranges[0][0] != 1:
            raise ValueError(
                "the first range must start at a batch size of 1, as in [[1, 32, 3], [33, 64, 0]]"
            )
        for first, last, count in ranges:
            if last < first:
                raise ValueError(f"{[first, last, count]} ends before it starts: write [first, last, count]")
            if count < 0:
                raise ValueError(f"{[first, last, count]} has a negative count")
        for earlier, later in pairwise(ranges):
            if later[0] <= earlier[1]:
                raise ValueError(f"{list(earlier)} and {list(later)} overlap: a range includes both its ends")
        return ranges

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.model is None) != (self.method in ("ngram", "suffix", "mtp")):
            raise ValueError(
                f"method {self.method!r} {'takes no' if self.model else 'needs a'} draft `model`"
            )
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise ValueError("prompt_lookup_min is above prompt_lookup_max")
        for _, _, count in self.num_speculative_tokens_per_batch_size or ():
            if count > self.num_speculative_tokens:  # vLLM would lower it, and say nothing
                raise ValueError(
                    f"num_speculative_tokens_per_batch_size has a count of {count}, above "
                    f"num_speculative_tokens={self.num_speculative_tokens}: raise that to the largest count"
                )
        return self

    @property
    def has_weights(self) -> bool:
        """Whether the drafter is a model or a head. The others look their drafts up in earlier tokens."""
        return self.method not in ("ngram", "suffix")


class LoraConfig(StrictModel):
    """The `lora` section, which lets trainers push adapters.

    Example:
        ServiceConfig(model="./policy", lora={"max_rank": 32})
    """

    max_rank: int = Field(default=16, ge=1, le=512)
    max_adapters: int = Field(default=4, ge=1, le=256)
    """How many an engine runs at once. The service may have more, which then take turns."""


class RecoveryConfig(StrictModel):
    """The `recovery` section: when an engine or a client counts as failed, and how often to retry.

    Example:
        ServiceConfig(model="./policy", recovery={"stall_timeout_s": 120})
    """

    start_timeout_s: float = Field(default=1800, gt=0)
    """For an engine to download, load and warm up."""
    wait_for_nodes_s: float = Field(default=0, ge=0)
    """How long a cluster that is too small may take to grow. Set it under an autoscaler."""
    stall_timeout_s: float = Field(default=60, gt=0)
    """An engine that has work and makes no progress for this long is replaced."""
    client_timeout_s: float = Field(default=20, gt=0)
    """A client that is silent for this long loses its requests. If it wakes, it resubmits them."""
    max_failovers: int = Field(default=2, ge=0)
    """A request that loses more engines than this ends as an error."""
    max_restarts: int = Field(default=32, ge=0)
    """Replacement engines allowed in any hour."""


class LimitsConfig(StrictModel):
    """The `limits` section: how much a client may submit.

    Example:
        ServiceConfig(model="./policy", limits={"max_pending": 10_000})
    """

    max_pending: int = Field(default=1_000_000, ge=1)
    """Unfinished samples in one client process. `submit` waits for room, and refuses a larger job."""
    submit_timeout_s: float = Field(default=600, gt=0)
    """How long `submit` waits for that room while no sample finishes."""
    max_constraint_bytes: int = Field(default=1 << 20, ge=1)
    """The largest JSON schema, regex, grammar or list of choices."""
    constraint_ms_per_token: float = Field(default=100, gt=0)
    """The time that a constraint may take, on average, for each token. Past it, it fails."""


class ServiceConfig(StrictModel):
    """The settings of one service. It is immutable, and a bad key or value raises `ConfigError`.

    Example:
        config = ServiceConfig(model="HuggingFaceTB/SmolLM2-135M", engines=2)
        config = ServiceConfig.load("configs/h100-8.yaml").replace(engines=4)
    """

    model: ShellPath = Field(min_length=1)
    """A hub id or a checkpoint folder that every engine's node can read. It is version 0."""
    name: str = Field(default="rollout", pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")
    """What `RolloutClient.connect` finds the service by."""
    engines: int = Field(default=1, ge=1)
    tensor_parallel: int = Field(default=1, ge=1)
    pipeline_parallel: int = Field(default=1, ge=1)
    nodes_per_engine: int = Field(default=1, ge=1)
    """How many nodes an engine's ranks are spread over, evenly."""
    expert_parallel: bool = False
    """Give each tensor-parallel rank whole experts, in place of a slice of every expert."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """`auto` is `cuda` if any node of the cluster has a GPU."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is the checkpoint's on a GPU, and float32 on a CPU."""
    head_dtype: Literal["auto", "float32"] = "auto"
    """`float32` computes the logits in float32, as trainers do, whatever the model's dtype."""
    quantization: Literal["auto", "fp8"] = "auto"
    """`fp8` quantises the checkpoint and every sync. `auto` does so only for a checkpoint that is published in FP8."""
    max_model_len: int | None = Field(default=None, ge=2)
    trainer_gpus: int = Field(default=0, ge=0)
    """GPUs that no engine may take. `client.trainer_gpus()` says which they are."""
    colocate: bool = False
    """Engines and trainer take turns on the same GPUs, with `client.sleep()` and `client.wake()`."""
    cpu_runner: Literal["auto", "torch", "triton"] = "auto"
    """`triton` is vLLM's GPU runner, interpreted, which `auto` picks for speculation."""
    cpu_threads: int | None = Field(default=None, ge=1)
    """Threads for each CPU rank. By default the cores are shared out evenly."""
    thinking_markers: tuple[Marker, Marker] = ("<think>", "</think>")
    """What opens and closes the model's thinking, for a `thinking_budget`."""
    routed_experts: bool = True
    """A mixture of experts puts its routing on each trajectory."""
    sync: SyncConfig = SyncConfig()
    speculative: SpeculativeConfig | None = None
    lora: LoraConfig | None = None
    recovery: RecoveryConfig = RecoveryConfig()
    limits: LimitsConfig = LimitsConfig()
    engine_args: dict[str, Any] = Field(default_factory=dict)
    """Passed to vLLM's `AsyncEngineArgs`. One that would defeat a promise is refused."""
    engine_env: dict[str, str] = Field(default_factory=dict)
    """Environment variables for the engines alone."""

    @field_validator("engine_env", mode="before")
    @classmethod
    def _as_variables(cls, given: Any) -> Any:
        """YAML reads `1` as a number. What it reads as true or false could have been written in several ways."""
        if not isinstance(given, dict):
            return given
        for name, value in given.items():
            if not re.fullmatch(r"[A-Za-z_]\w*", str(name), re.ASCII) or "\0" in str(value):
                raise ValueError(f"{name!r} cannot be set in an environment")
            if name == "CUDA_VISIBLE_DEVICES":
                raise ValueError(f"{name} is refused: the service chooses each engine's GPUs")
            if not isinstance(value, str) and type(value) is not int:
                raise ValueError(f"the value of {name} was read as {value!r}: put it in quotes")
        return {name: str(value) for name, value in given.items()}

    @field_validator("engine_args")
    @classmethod
    def _keep_promises(cls, given: dict[str, Any]) -> dict[str, Any]:
        args = {key.lstrip("-").replace("-", "_"): value for key, value in given.items()}
        for key, value in args.items():
            # vLLM would take "false" for true. A revision or a name may well look like a number.
            if isinstance(value, str) and _SCALAR.fullmatch(value) and not key.endswith(_TEXT_KEYS):
                raise ValueError(f"{key} is the text {value!r}: write it as a plain number, true or false")
            if key.endswith(("_dir", "_path")):
                args[key] = _as_in_a_shell(value)
            elif isinstance(value, float) and value.is_integer() and value > 1:  # such as 2e9 bytes
                args[key] = int(value)
            if key in _OWN_KEY and (value or key not in _MAY_BE_NULL):
                raise ValueError(f"set {_OWN_KEY[key]!r} at the top level, not {key!r}")
            if key in _FIXED and value not in _FIXED[key][0]:
                raise ValueError(f"{key}={value!r} is refused: {_FIXED[key][1]}")
            for reason, keys in _DEFEATS.items():
                if key in keys and value:
                    raise ValueError(f"{key!r} is refused: {reason}")
        extra = args.get("additional_config") or {}
        if not isinstance(extra, dict) or any(str(key).startswith("rollout") for key in extra):
            raise ValueError("additional_config must be a mapping, and its `rollout*` keys are the service's")
        return args

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.ranks % self.nodes_per_engine:
            raise ValueError(
                f"an engine's {self.ranks} rank(s), which is tensor_parallel times pipeline_parallel, "
                f"cannot be spread evenly over nodes_per_engine={self.nodes_per_engine}"
            )
        if self.speculative and self.speculative.has_weights and self.pipeline_parallel > 1:
            # The last stage's head has its own copy of the embeddings, which a sync does not bring.
            raise ValueError("a draft model or head cannot be synced with pipeline_parallel above 1")
        if self.colocate and self.trainer_gpus:
            raise ValueError("with colocate the trainer has the engines' GPUs, so leave trainer_gpus out")
        if self.lora:
            for key, value in self.engine_args.items():
                if "lora" in key and value and key not in _LORA_TUNING:
                    raise ValueError(
                        f"engine_args.{key} is refused: adapters are set up by `lora` at the top level"
                    )
        if self.speculative and self.cpu_runner == "torch":
            raise ValueError("speculation needs cpu_runner 'triton' or 'auto'")
        overrides = self.engine_args.get("hf_overrides") or {}
        if self.head_dtype != "auto" and (not isinstance(overrides, dict) or "head_dtype" in overrides):
            raise ValueError(
                "with head_dtype set, engine_args.hf_overrides must be a mapping without that key"
            )
        return self

    @property
    def ranks(self) -> int:
        """Of one engine. On GPUs each has its own."""
        return self.tensor_parallel * self.pipeline_parallel

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a YAML (or JSON) file."""
        try:
            values = yaml.load(Path(path).expanduser().read_bytes(), YamlLoader)
        except OSError as error:
            raise ConfigError(f"cannot read config {path}: {error.strerror}") from None
        except yaml.YAMLError as error:
            mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
            where = f"{path}, line {mark.line + 1}" if mark else str(path)
            raise ConfigError(f"{where}: not valid YAML: {problem or str(error).splitlines()[0]}") from None
        if not isinstance(values, dict):
            raise ConfigError(f"{path}: expected keys and values, such as `model: NAME`")
        try:
            # A section whose lines are all commented out reads as null, and means the defaults.
            return cls(**{str(key): value for key, value in values.items() if value is not None})
        except ConfigError as error:
            raise ConfigError(f"{path}: {str(error).removeprefix(f'{cls.__name__}: ')}") from None

    def replace(self, **changes: Any) -> Self:
        """A checked copy with some keys changed. A mapping given for a section is merged into it."""
        values = self.model_dump()
        for key, value in changes.items():
            merge = isinstance(value, dict) and isinstance(values.get(key), dict)
            values[key] = values[key] | value if merge else value
        return type(self)(**values)
