"""TRL's `GRPOTrainer`, generating on the rollout service."""

from __future__ import annotations

import contextlib
import copy
import inspect
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import groupby
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from rollout.client.client import service_info
from rollout.client.stream_monitor import StreamMonitor
from rollout.client.time_split import TrainerState
from rollout.client.tree import failed
from rollout.controller.actor import Controller
from rollout.errors import ConfigError, InputError, RolloutError, ServiceError
from rollout.sampling import Sampling, sample_seed
from rollout.sources.lora import has_lora
from rollout.types import Trajectory
from rollout.weights.transports.group import device_uuid
from trainer_bridge.bridge import TrainerBridge
from trainer_bridge.ranks import Ranks
from trainer_bridge.tool_turns import ToolTurns

if TYPE_CHECKING:
    from rollout.client.client import RolloutClient


class MissingExtra(RolloutError, ImportError):
    """TRL is not installed."""


try:
    from trl import GRPOConfig, GRPOTrainer
except ModuleNotFoundError as error:
    raise MissingExtra(
        f"RolloutGRPOTrainer needs TRL: pip install 'rollout-service[trl]' ({error})"
    ) from error

_SAMPLING_MASK = 5
"""Its place in what TRL's `_generate` returns."""
_FAILED_PROMPT_TOKENS = 64
"""A failed sample keeps only the end of its prompt, which may be too long for the trainer as well."""


class RolloutGRPOTrainer(GRPOTrainer):
    """A `GRPOTrainer` that generates on the rollout service.

    It takes `GRPOTrainer`'s arguments, and `client`. With several processes, each passes its own client.
    The loss is the one that TRL has with `use_vllm`, although that stays off.
    With `adapter`, a PEFT model's LoRA is pushed alone under that name. A colocated service sleeps while it trains.

    Example:
        trainer = RolloutGRPOTrainer(model, reward, config, dataset, client=RolloutClient.connect("rollout"))
        trainer.train()
    """

    use_vllm: bool

    def __init__(self, *args: Any, client: RolloutClient, adapter: str | None = None, **kwargs: Any) -> None:
        if not hasattr(client, "generate"):
            raise InputError(f"client must be a RolloutClient on every rank, not {type(client).__name__}")
        given = inspect.signature(GRPOTrainer.__init__).bind(self, *args, **kwargs).arguments
        if refused := list(_refusals(given, adapter)):
            raise ConfigError("RolloutGRPOTrainer refuses " + "; ".join(refused))
        del given["self"]
        self._colocated = service_info(client).launch.config.colocate
        if torch.cuda.is_available() and not self._colocated and client.status().trainer_gpus:
            given["args"] = _off_the_engines(client, given.get("args") or _default_config(given["model"]))
        super().__init__(**given)
        self.client = client
        self.last_trajectories: list[Trajectory] = []
        """This rank's latest samples, in the order of their prompts."""
        self.rollout_func = lambda prompts, _: self._roll_out(prompts)
        self._bridge: TrainerBridge | None = None
        self._monitor: StreamMonitor | None = None
        self._synced_step: int | None = None
        self._rounds = Counter[str]()
        self._tool_turns: ToolTurns | None = None
        self._sampling = Sampling(
            max_tokens=self.args.max_completion_length or service_info(client).model.max_model_len,
            temperature=self.args.temperature,
            top_p=self.args.top_p,
            top_k=self.args.top_k or 0,
            min_p=self.args.min_p or 0.0,
            repetition_penalty=self.args.repetition_penalty or 1.0,
            regex=self.args.vllm_structured_outputs_regex,
            stop_token_ids=tuple(token for token in self.eos_token_ids if token is not None),
            adapter=adapter,
            return_kept_ids=_normalises_over_kept(self.args),
        )

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._own_bridge():
            return super().train(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if self.is_in_train else self._own_bridge():
            return super().evaluation_loop(*args, **kwargs)

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        # TRL applies the importance correction only under this flag, which elsewhere selects its own vLLM.
        self.use_vllm = True
        try:
            return super().compute_loss(*args, **kwargs)
        finally:
            self.use_vllm = False

    @contextlib.contextmanager
    def _own_bridge(self) -> Iterator[None]:
        """Start each run with a sync, and close the bridge at its end.

        Between runs the weights can change while the step does not, as when a checkpoint is loaded.
        """
        self._synced_step = None
        self._set_asleep(True)
        self._monitor = monitor = StreamMonitor(self.client._loop, self._sampling.adapter, None, None)
        try:
            yield
        finally:
            monitor.close()
            self._monitor = None
            bridge, self._bridge, self._synced_step = self._bridge, None, None
            if bridge is not None:
                bridge.close()
            if self._colocated:
                self._leave_awake()

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        """All of a step's sampling, with the turns of its tools."""
        if self._colocated:
            torch.cuda.empty_cache()
            self._sync_if_due()
        self._set_asleep(False)
        sampled = list(super()._generate(*args, **kwargs))
        self._set_asleep(True)
        if self._sampling.return_kept_ids:  # TRL takes no mask from a `rollout_func`
            sampled[_SAMPLING_MASK] = list(map(_candidates, self.last_trajectories, sampled[1]))
        self._log_metrics()
        return tuple(sampled)

    def _enter(self, state: TrainerState) -> None:
        """Say where the time goes from now on. An evaluation counts as the trainer's own work."""
        if self._monitor and self.model.training:
            self._monitor.enter(state)

    def _log_metrics(self) -> None:
        """Those of `stream.metrics()`, over all ranks, since the last batch. No group here is filtered or stale."""
        if not (self._monitor and self.model.training):
            return
        for _, group in groupby(self.last_trajectories, lambda sample: sample.prompt_index):
            self._monitor.ended("taken", list(group), 0)
        ranks = Ranks(self._group).gather(self._monitor.metrics)
        for name in sorted({name for rank in ranks for name in rank}):
            if not name.startswith(("groups/", "staleness/")):
                combine: Any = sum if name.startswith("tokens/") else max if name.endswith("/max") else fmean
                self._metrics["train"][f"rollout/{name}"].append(
                    combine(rank[name] for rank in ranks if name in rank)
                )

    def _logprobs_of(self, sample: Trajectory) -> list[float]:
        """A new list, since TRL appends to it.

        TRL's vLLM gives those of the distribution that was sampled. The correction compares them with the trainer's,
        so without kept sets it needs those of the whole vocabulary, which leave out a penalty and a regex.
        """
        if self.args.vllm_importance_sampling_correction and not self._sampling.return_kept_ids:
            return list(sample.untruncated_logprobs)
        return list(sample.logprobs)

    def _set_asleep(self, asleep: bool) -> None:
        """Once every rank has finished with the memory that is to change hands."""
        if self._colocated:
            ranks = Ranks(self._group)
            ranks.gather(lambda: None if asleep else torch.cuda.empty_cache())
            ranks.decide(self.client.sleep if asleep else self.client.wake)

    def _wait_for_all(self) -> None:
        """On the host. A rank that waited in NCCL would keep its GPU busy, while its engine serves the others."""
        if self._colocated:
            Ranks(self._group).gather(lambda: None)

    def _leave_awake(self) -> None:
        """At a run's end, which may be one rank's error. So no rank waits for another."""
        torch.cuda.empty_cache()
        try:
            if self.accelerator.is_main_process:
                self.client.wake()
        except ServiceError as error:
            warnings.warn(f"the service is still asleep: {error}", stacklevel=1)

    @property
    def _group(self) -> dist.ProcessGroup | None:
        return dist.group.WORLD if self.accelerator.num_processes > 1 else None

    def _sync_if_due(self) -> None:
        if self._synced_step == self.state.global_step:
            return
        if self._bridge is None:  # only now has Accelerate wrapped or sharded the model
            self._bridge = TrainerBridge(
                self.client, self.model, group=self._group, adapter=self._sampling.adapter
            )
        mode = "train" if self.model.training else "eval"
        report = self._bridge.sync(self.state.global_step)
        self._synced_step = self.state.global_step
        self._rounds.clear()
        self._metrics[mode]["rollout/version"] = [report.version]
        self._metrics[mode]["rollout/sync_s"].append(report.total_s)
        for name, value in report.metrics().items():
            if name not in ("sync/version", "sync/step"):  # TRL would log their means
                self._metrics[mode][f"rollout/{name}"].append(value)

    def _roll_out(self, prompts: list[Any]) -> dict[str, Any]:
        """TRL has already repeated each prompt, and wants one completion for each repeat."""
        mode = "train" if self.model.training else "eval"
        prompt_ids, images, *_ = self._tokenize_prompts(prompts)  # TRL 1.20 gives a third value
        if images:
            raise InputError(
                "RolloutGRPOTrainer refuses prompts with images: use the client and `padded_batch`"
            )
        self._sync_if_due()

        self._rounds[mode] += 1
        seed = sample_seed(self.args.seed, self.state.global_step, self._rounds[mode])
        seed = sample_seed(seed, self.accelerator.process_index, int(mode == "eval"))
        runs = [(ids, len(list(repeats))) for ids, repeats in groupby(prompt_ids)]
        if self._monitor:
            self._monitor.expect(len(prompts))
        self._enter("waiting")
        self.last_trajectories = samples = self.client.generate(
            [ids for ids, _ in runs],
            [self._sampling.model_copy(update={"n": n, "seed": seed}) for _, n in runs],
        )
        self._enter("trainer")

        self._wait_for_all()
        rows = [
            _row(sample, self._logprobs_of(sample), self._sampling.stop_token_ids[0]) for sample in samples
        ]
        columns = {key: [row[key] for row in rows] for key in rows[0]}
        if self.tools:  # TRL makes the mask then
            del columns["env_mask"]
        else:
            self._report_failed()
        return columns

    def _tool_call_loop(self, *args: Any, **kwargs: Any) -> Any:
        """TRL parses the calls, runs the tools and adds their results as ids. The service samples each later turn."""
        self._tool_turns = turns = ToolTurns(self.client, self.last_trajectories, self._sampling.max_tokens)
        self._enter("tools")
        try:
            masks, completions, completion_ids, *rest = super()._tool_call_loop(*args, **kwargs)
        finally:
            self._tool_turns = None
            self._enter("trainer")
        self.last_trajectories = turns.joined(completion_ids, masks)
        self._wait_for_all()
        self._report_failed()
        masks = [
            [0] * len(mask) if failed(each) else mask
            for mask, each in zip(masks, self.last_trajectories, strict=True)
        ]
        return masks, completions, completion_ids, *rest

    def _generate_single_turn(self, prompt_ids: list[list[int]], images: Any, *_: Any, **__: Any) -> Any:
        if images and any(images):
            raise InputError("RolloutGRPOTrainer refuses a tool's images: use an episode and `padded_batch`")
        assert self._tool_turns is not None, "first turns come from `rollout_func`"
        self._enter("waiting")
        turns = self._tool_turns.sample(prompt_ids)
        self._enter("tools")
        ids = [[] if failed(turn) else list(turn.token_ids) for turn in turns]
        return (
            ids,
            [self._logprobs_of(turn)[: len(own)] for turn, own in zip(turns, ids, strict=True)],
            None,
        )

    def _report_failed(self) -> None:
        mode, samples = "train" if self.model.training else "eval", self.last_trajectories
        flags = self._gather_failed()
        self._metrics[mode]["rollout/failed"].append(flags.float().mean().item())
        causes = [sample.error or sample.finish_reason for sample in samples if failed(sample)]
        if flags.all():
            raise ServiceError(f"every sample of step {self.state.global_step} failed: {causes[0]}")
        if causes:
            warnings.warn(f"{len(causes)} failed samples are left out of the loss: {causes[0]}", stacklevel=1)

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """TRL leaves a sample whose rewards are all NaN out of its group's mean and spread."""
        rewards = super()._calculate_rewards(*args, **kwargs)
        return rewards.masked_fill(self._gather_failed()[:, None], torch.nan)

    def _gather_failed(self) -> torch.Tensor:
        flags = [int(failed(sample)) for sample in self.last_trajectories]
        return self.accelerator.gather(torch.tensor(flags, device=self.accelerator.device)).bool()


def _default_config(model: Any) -> GRPOConfig:
    name = model if isinstance(model, str) else model.config._name_or_path
    return GRPOConfig(f"{name.split('/')[-1]}-GRPO")


def _off_the_engines(client: RolloutClient, config: GRPOConfig) -> GRPOConfig:
    """A copy of `config` that uses only the trainer's GPUs. TRL's `device_map="auto"` would take the engines' too."""
    if config.device.type != "cuda":
        return config
    taken, own = service_info(client).controller.call(Controller.engine_gpus), client.trainer_gpus()
    first, visible = config.device.index or 0, range(torch.cuda.device_count())
    gpus = own if first in own else [i for i in visible if device_uuid(torch.device("cuda", i)) not in taken]
    if first not in gpus:
        raise ConfigError(
            f"this trainer would run on {config.device}, which is an engine's GPU: start it on a node that "
            "`rollout status` gives the trainer, with CUDA_VISIBLE_DEVICES=$(rollout trainer-gpus)"
        )
    if len(gpus) == len(visible):
        return config
    config = copy.copy(config)
    config._n_gpu = 1  # or transformers would copy a model that is on one GPU to every visible one
    if config.world_size == 1:
        free = {gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in gpus}
        config.model_init_kwargs = {"max_memory": free} | (config.model_init_kwargs or {})
    return config


def _normalises_over_kept(config: GRPOConfig) -> bool:
    """Whether TRL, on its own vLLM, takes each softmax over the tokens that the sampler kept."""
    truncates = config.top_p < 1 or (config.top_k or 0) > 0 or (config.min_p or 0) > 0
    return bool(config.vllm_importance_sampling_correction and truncates)


def _candidates(sample: Trajectory, ids: list[int]) -> list[Any]:
    """The ids that each of a row's tokens was drawn among. A masked token is its own only candidate, as in TRL."""
    if failed(sample):
        return [[token] for token in ids]
    return [kept.ids() if kept.data else [token] for token, kept in zip(ids, sample.kept_ids, strict=True)]


def _row(sample: Trajectory, logprobs: list[float], filler: int) -> dict[str, list[Any]]:
    """TRL needs a row for every sample, so a failed one becomes a single masked token."""
    if failed(sample):
        prompt_ids = sample.prompt_ids[-_FAILED_PROMPT_TOKENS:] or [filler]
        return {"prompt_ids": prompt_ids, "completion_ids": [filler], "logprobs": [0.0], "env_mask": [0]}
    return {
        "prompt_ids": sample.prompt_ids,
        "completion_ids": sample.token_ids,
        "logprobs": logprobs,
        "env_mask": sample.loss_mask,
    }


def _refusals(given: Mapping[str, Any], adapter: str | None = None) -> Iterator[str]:
    """Each setting that would be ignored or would bias the loss, with the reason."""
    if given.get("rollout_func"):
        yield "`rollout_func`: the service does the generating"
    if given.get("quantization_config") and adapter is None:
        yield "`quantization_config` without `adapter`: quantised weights cannot be synced"
    if adapter is not None and not given.get("peft_config") and not has_lora(given["model"]):
        yield "`adapter` without `peft_config` or a PEFT model"
    if (config := given.get("args")) is None:
        return
    for name in ("use_vllm", "use_transformers_continuous_batching"):
        if getattr(config, name):
            yield f"`{name}`: the service does the generating"
    if config.generation_kwargs:
        yield "`generation_kwargs`: the service does not sample with it"
    if config.temperature <= 0:
        yield "`temperature` 0: a group's samples would all be the same"
    if getattr(config.parallelism_config, "tp_enabled", False):
        yield "`parallelism_config.tp_size`: its ranks need the same samples, and each draws its own"

    if _normalises_over_kept(config):  # TRL refuses both on its own vLLM
        instead = "or `vllm_importance_sampling_correction=False`"
        if (config.top_k or 0) < 1:
            name = "top_p" if config.top_p < 1 else "min_p"
            yield f"`{name}` without `top_k`, which bounds the kept tokens: set `top_k=512`, {instead}"
        if config.repetition_penalty not in (None, 1.0):
            yield f"`repetition_penalty` beside `top_k`, since it biases the correction: set it to 1, {instead}"

    corrected = config.vllm_importance_sampling_correction
    if (
        corrected
        and config.loss_type == "vespo"
        and config.vllm_importance_sampling_mode.startswith("sequence")
    ):
        yield "`loss_type='vespo'` unless `vllm_importance_sampling_mode` is 'token_truncate' or 'token_mask'"
