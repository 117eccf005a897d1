"""The part in verl's agent workers: each is a client of the service, with no actor in between."""

from __future__ import annotations

import asyncio
import functools
import uuid
from pathlib import Path
from typing import Any

from ray.util.queue import Queue
from verl.utils import normalize_token_ids
from verl.utils.rollout_trace import rollout_trace_op
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.replica import TokenOutput

from rollout import RolloutClient, Sampling, Trajectory, TrajectoryWriter
from rollout.client.client import service_info
from rollout.client.episode import Episode
from rollout.client.failed_groups import MOST_IN_A_ROW
from rollout.controller.actor import Controller
from rollout.errors import InputError, RolloutError, ServiceError, one_line
from trainer_bridge.verl.options import NAME, VerlOptions

_MEDIA = ("image_data", "video_data", "audio_data")


class ServiceClient(LLMServerClient):
    """Takes the place of verl's client, load balancer and servers. An agent's turns are one episode.

    verl logs a failed request, and goes on to the next prompt. So a cause that would fail them all is also put in
    `faults`, where the trainer finds it.
    """

    def __init__(self, config: Any, client: RolloutClient, faults: Queue) -> None:
        super().__init__(config)
        self._client, self._faults, self._rollout = client, faults, config.actor_rollout_ref.rollout
        self._has_turns = (
            self._rollout.multi_turn.enable or self._rollout.agent.default_agent_loop != "single_turn_agent"
        )
        self._episodes: dict[tuple[Any, str], tuple[Episode, list[int]]] = {}
        """By task and request id, each with its context."""
        self._steps: dict[int, int] = {}
        self._failed_in_a_row = 0

    @rollout_trace_op
    async def generate(
        self, request_id: str, *, prompt_ids: list[int], sampling_params: dict[str, Any], **inputs: Any
    ) -> TokenOutput:
        try:
            if media := next((name for name in _MEDIA if inputs.get(name)), None):
                raise InputError(f"{NAME} takes only token ids from verl, and a request has {media}")
            ids = normalize_token_ids(prompt_ids)
            turn = await self._sample(request_id, ids, self._sampling(sampling_params, len(ids)))
            if turn.error is None and turn.token_ids:
                self._failed_in_a_row = 0
                return await self._output(turn, sampling_params.get("logprobs"))
            await self._ask(Controller.ready)  # it raises if the service is gone, or cannot recover
        except RolloutError as error:
            await self._faults.put_async(one_line(error))
            raise
        cause, self._failed_in_a_row = turn.error or "the context has no room", self._failed_in_a_row + 1
        if self._failed_in_a_row >= MOST_IN_A_ROW * self._rollout.n:
            await self._faults.put_async(
                f"{self._failed_in_a_row} requests in a row failed; the last: {cause}"
            )
        raise ServiceError(cause)

    def _sampling(self, given: dict[str, Any], prompt_length: int) -> Sampling:
        """With the defaults of verl's own vLLM server."""
        rollout = self._rollout
        left = min(rollout.response_length, rollout.prompt_length + rollout.response_length - prompt_length)
        values = {
            "max_tokens": max(given.get("max_new_tokens", left), 1),
            "repetition_penalty": rollout.get("repetition_penalty", 1.0),
            "ignore_eos": rollout.ignore_eos,
        }
        return Sampling(**values | {key: given[key] for key in given.keys() - {"logprobs", "max_new_tokens"}})

    async def _sample(self, request_id: str, ids: list[int], sampling: Sampling) -> Trajectory:
        if not self._has_turns:
            [sample] = await self._client.agenerate([ids], sampling)
            self._keep(sample)
            return sample
        # verl says nothing when a run ends, but it gives each a task of its own.
        key = (task := asyncio.current_task()), request_id
        assert task is not None
        if key not in self._episodes:
            task.add_done_callback(lambda _: self._end(key))
        episode, context = self._episodes.get(key, (None, []))
        if episode is None or ids[: len(context)] != context:
            self._end(key)
            episode = await asyncio.to_thread(self._client.episode, ids)
        elif len(ids) > len(context):
            episode.observe(ids[len(context) :])
        self._episodes[key] = episode, ids
        turn = await episode.agenerate(sampling)
        self._episodes[key] = episode, ids + turn.token_ids
        return turn

    def _end(self, key: tuple[Any, str]) -> None:
        if ended := self._episodes.pop(key, None):
            try:
                self._keep(ended[0].trajectory())
            except RolloutError as error:
                self._faults.put(one_line(error))

    def _keep(self, trajectory: Trajectory) -> None:
        if self._writer is not None:
            self._writer.write(trajectory)

    @functools.cached_property
    def _writer(self) -> TrajectoryWriter | None:
        folder = VerlOptions.of(self._rollout).trajectories
        return None if folder is None else TrajectoryWriter(Path(folder, f"{uuid.uuid4().hex}.parquet"))

    async def _output(self, turn: Trajectory, has_logprobs: object) -> TokenOutput:
        first, last = await self._step(turn.versions[0]), await self._step(turn.versions[-1])
        return TokenOutput(
            token_ids=turn.token_ids,
            log_probs=turn.logprobs if has_logprobs else None,
            stop_reason="completed",
            num_preempted=sum(resume.cause == "preemption" for resume in turn.resumes),
            extra_fields={"global_steps": last, "min_global_steps": first, "max_global_steps": last},
        )

    async def _step(self, version: int) -> int:
        """verl's step that made a version's weights."""
        if version not in self._steps:
            if (step := await self._ask(Controller.step_of, version)) is None:
                raise ServiceError(
                    f"version {version} has no step, so a trainer other than verl has pushed it"
                )
            self._steps[version] = step
        return self._steps[version]

    async def _ask(self, method: Any, *args: Any) -> Any:
        return await asyncio.to_thread(service_info(self._client).controller.call, method, *args)
