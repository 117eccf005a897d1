"""The client: what a training loop calls."""

from __future__ import annotations

import contextlib
import functools
import os
import random
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import ray

from rollout import cluster
from rollout.client import scoring
from rollout.client.agent_run import Reward
from rollout.client.agents import Agent, Agents, Sessions
from rollout.client.episode import Episode
from rollout.client.group import Group
from rollout.client.job import Job, await_job, wait
from rollout.client.loop import ClientLoop, ServiceInfo, get_loop
from rollout.client.pacing import Stragglers
from rollout.client.stream import Stream
from rollout.common.plain import plain, unwrap
from rollout.controller.actor import Controller
from rollout.controller.coordinator import SyncCoordinator
from rollout.controller.handle import ControllerHandle
from rollout.controller.liveness import this_process
from rollout.errors import InputError, RolloutError, ServiceError
from rollout.prompts.batch import prepare_in_parts
from rollout.prompts.codec import PromptRequest
from rollout.prompts.history import History
from rollout.prompts.rows import Options, as_batch
from rollout.sampling import Sampling
from rollout.types import Prompt, ServiceStatus, Trajectory

Samplings = Sampling | Sequence[Sampling] | None


class RolloutClient:
    """Safe from threads and from asyncio. It can be pickled, and so handed to Ray tasks."""

    def __init__(self, name: str, address: str | None = None, service_id: str | None = None) -> None:
        """Use `connect` or `RolloutService.client`.

        This calls nobody, since it also runs while Ray unpickles a task's arguments, when no reply could be read.
        """
        self._name, self._address, self._service_id = name, address, service_id

    @classmethod
    def connect(cls, name: str = "rollout", address: str | None = None) -> RolloutClient:
        """Find a running service by its name, on the current Ray cluster or the one at `address`."""
        client = cls(name, address)
        client._service_id = service_info(client).launch.service_id
        client._address = ray.get_runtime_context().gcs_address
        return client

    def __reduce__(self) -> tuple[Any, ...]:
        return RolloutClient, (self._name, self._address, self._service_id)

    @functools.cached_property
    def _loop(self) -> ClientLoop:
        address = self._address
        if not ray.is_initialized():
            address = address or os.environ.get("RAY_ADDRESS") or cluster.recall(self._name)
        elif address and (cause := cluster.why_out_of_reach(address)):
            raise ServiceError(f"service {self._name!r} is out of reach: {cause}")
        try:
            cluster.acquire(address, start=False, hold=False)
        except ServiceError as error:
            raise ServiceError(f"no service named {self._name!r} was found: {error}") from None
        return get_loop(self._name, self._service_id)

    @property
    def _controller(self) -> ControllerHandle:
        return self._loop.service.controller

    def submit(
        self,
        prompts: Iterable[Prompt],
        sampling: Samplings = None,
        *,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> Job:
        """Start sampling, and return once the prompts are tokenised and `limits.max_pending` has room for them.

        `sampling` is one `Sampling`, or one for each prompt. `tools` and `chat_template_kwargs` go to the chat
        template. A higher `priority` goes first, across clients. A bad prompt does not raise: its samples come
        back with `finish_reason == "error"`.
        """
        return self._submit(prompts, sampling, Options.of(tools, chat_template_kwargs, priority))

    def _submit(
        self,
        prompts: Iterable[Prompt],
        sampling: Samplings,
        options: Options,
        given_up: threading.Event | None = None,
    ) -> Job:
        """It returns once every prompt has been read. The first are with the engines by then."""
        batch = as_batch(prompts)
        samplings = _one_each(sampling, len(batch))
        self._loop.check_size(sum(each.n for each in samplings))
        codec, seed = self._loop.service.codec, random.SystemRandom().getrandbits(63)
        items = enumerate(zip(batch, samplings, strict=True))
        rows = [codec.begin(index, item, each, seed, options) for index, (item, each) in items]

        def wanted() -> Iterator[tuple[PromptRequest, Any]]:
            for row in rows:
                if given_up and given_up.is_set():
                    raise ServiceError("the call was cancelled")
                yield row

        parts = prepare_in_parts(codec, wanted(), options)
        return self._loop.submit([request for request, _ in rows], parts=parts)

    def generate(
        self,
        prompts: Iterable[Prompt],
        sampling: Samplings = None,
        *,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> list[Trajectory]:
        """`n` trajectories for each prompt, in prompt order."""
        return wait(self._submit(prompts, sampling, Options.of(tools, chat_template_kwargs, priority)))

    async def agenerate(
        self,
        prompts: Iterable[Prompt],
        sampling: Samplings = None,
        *,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> list[Trajectory]:
        """`generate` for asyncio. Cancelling the task cancels the samples."""
        options, given_up = Options.of(tools, chat_template_kwargs, priority), threading.Event()
        try:
            return await await_job(self._submit, prompts, sampling, options, given_up)
        finally:
            given_up.set()

    def score(
        self, items: Iterable[Any], *, top_logprobs: int = 0, priority: int = 0, adapter: str | None = None
    ) -> list[scoring.Score]:
        """The logprobs of each trajectory or list of ids, under `adapter` or else the base, whatever sampled it.

        A bad item comes back with an `error`.
        """
        return scoring.score(
            self._loop, items, top_logprobs, Options.of(None, None, priority).priority, adapter
        )

    def pin_version(self) -> contextlib.AbstractContextManager[int]:
        """Until the `with` block ends or this process dies, engines go on under one version, which it gives.

        A sync, a pause and a sleep wait for it, and it waits for them.
        """
        return pinned(self._loop)

    def stream(
        self,
        prompts: Iterable[Any],
        sampling: Sampling | None = None,
        *,
        max_staleness: int | None = 1,
        batch_size: int | None = None,
        max_in_flight: int | None = None,
        stragglers: Stragglers = "wait",
        keep: Callable[[Group], object] | None = None,
        record: str | os.PathLike[str] | None = None,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
        agent: Agent | None = None,
        gateway: Sessions | str | None = None,
        gateway_key: str | None = None,
        agent_timeout_s: float = 3600.0,
        timeout_reward: Reward | None = None,
        history: History | None = None,
    ) -> Stream:
        """Whole groups as they finish, none more than `max_staleness` versions old. 0 is on-policy.

        An item is a prompt or a row. A group for which `keep` is false is left out, and others make up
        for it. `batch_size` is the groups that the trainer takes between two syncs; without it the
        stream learns it, and is slow for the first batch. `max_in_flight` caps the groups held at once.

        A group that would get too old holds the trainer if `stragglers` is "wait". With "keep" it comes late, and
        with "drop" it is cancelled and sampled again. `record` is a folder, which gets every group with its fate.

        With `agent`, a group is `n` runs of `agent(episode, item)`, or of `agent(session, item)` on a `gateway`.
        That is a `Gateway`, or the URL of a `rollout gateway`, whose key is `gateway_key` or `$ROLLOUT_GATEWAY_KEY`.
        A run that passes `agent_timeout_s` fails, unless there is a `timeout_reward` for it.
        """
        options, limits = (
            Options.of(tools, chat_template_kwargs, priority),
            (max_staleness, batch_size, max_in_flight),
        )
        if agent is None and (gateway, history, timeout_reward) != (None, None, None):
            raise InputError("gateway, history and timeout_reward are for a stream that has an agent")
        if gateway_key is not None and not isinstance(gateway, str):
            raise InputError("gateway_key is for a gateway that is given as a URL")
        if gateway is not None and options.template:
            raise InputError("on a gateway, the agent's requests have the tools and chat_template_kwargs")
        agents = None
        if agent is not None:
            timeout_s = plain(agent_timeout_s)
            agents = Agents(self._loop, agent, gateway, gateway_key, timeout_s, history, timeout_reward)
        sampling = sampling or Sampling()
        return Stream(
            self._loop,
            prompts,
            sampling,
            *plain(limits),
            keep=keep,
            record=record,
            options=options,
            agents=agents,
            stragglers=stragglers,
        )

    def episode(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        tools: Sequence[Any] | None = None,
        prompt_index: int = 0,
        sample_index: int = 0,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
        history: History | None = None,
    ) -> Episode:
        """A multi-turn sample of at most `max_tokens` after the prompt. `tools` go to the chat template.

        The indices label the trajectory and, as in `submit`, set its seed apart from its group's. Where the
        template rewrites earlier replies, `history` keeps what was `sampled`, or follows the `template`.
        """
        options, (most, *indices) = (
            Options.of(tools, chat_template_kwargs, priority),
            plain([max_tokens, prompt_index, sample_index]),
        )
        return Episode(self._loop, prompt, most, indices[0], indices[1], options, history)

    def pause(self) -> None:
        """Stop generating, for every client, and keep the requests. A sync leaves the pause in place.

        It first waits for other threads' and processes' pins. It ends with `resume`, or when this process does.
        """
        self._set_stopped(SyncCoordinator.set_paused, True)

    def resume(self) -> None:
        self._set_stopped(SyncCoordinator.set_paused, False)

    def sleep(self) -> None:
        """Like `pause`, and also frees the engines' memory for the trainer.

        A sync works meanwhile, and takes the weights' part of the memory back. Another `sleep` frees that again.
        """
        self._set_stopped(SyncCoordinator.set_asleep, True)

    def wake(self) -> None:
        """Take the memory back, and carry the same requests on.

        If there is too little, it raises a `ServiceError`, and the engines sleep on with every request.
        """
        self._set_stopped(SyncCoordinator.set_asleep, False)

    def _set_stopped(self, method: Callable[..., Any], stop: bool) -> None:
        cluster.refuse_if_forked()
        loop = self._loop
        while not self._controller.coordinator.call(method, stop, this_process(), _holds_pin(loop)):
            pass
        if stop:
            loop.stops[method.__name__] = threading.get_ident()
        else:
            loop.stops.pop(method.__name__, None)

    def remove_adapter(self, name: str) -> None:
        """Free an adapter on every engine, and its kept copy. Its unfinished samples end as errors that say so."""
        if not isinstance(name, str) or name not in self._loop.adapters():
            names = ", ".join(map(repr, self._loop.adapters())) or "none"
            raise InputError(f"there is no adapter {name!r:.80}: the service has {names:.200}")
        self._controller.coordinator.call(SyncCoordinator.remove_adapter, name)
        self._loop.adapters()  # so that this process's next sample of it is refused at once

    def status(self) -> ServiceStatus:
        return self._controller.call(Controller.status, True)

    @property
    def version(self) -> int:
        """The version of the last push, whether of the base or of an adapter."""
        return self._controller.call(Controller.version)

    def trainer_gpus(self) -> list[int]:
        """This process's CUDA device indices for the GPUs that the config's `trainer_gpus` keeps from the engines.

        With `colocate` they are the engines' own. The list is empty if it can see none of them.
        For example, `model.to(client.trainer_gpus()[0])`.
        """
        ids, visible = self._controller.trainer_gpus_here(), cluster.visible_gpus()
        if visible is None:
            return sorted(int(gpu) for gpu in ids if gpu.isdigit())
        return [index for index, gpu in enumerate(cluster.gpu_numbers(visible)) if gpu in ids]

    def scale(self, engines: int, *, wait: bool = True) -> None:
        """Grow or shrink the fleet. Requests on an engine that goes carry on elsewhere."""
        if not isinstance(engines, int) or engines < 1:
            raise InputError(f"a service needs at least 1 engine, not {engines!r}")
        before = self._controller.call(Controller.status).last_failure
        self._controller.call(Controller.scale, engines)
        while wait and not self._controller.call(Controller.ready):
            if (failure := self._controller.call(Controller.status).last_failure) != before:
                raise ServiceError(f"while scaling to {engines}, the service lost {failure}")


def service_info(client: RolloutClient) -> ServiceInfo:
    """The controller, settings and model behind a client. For the bridge and the commands, and not public."""
    return client._loop.service


def refuse_sync_under_own_pin(client: RolloutClient) -> None:
    """For the bridge."""
    if _holds_pin(client._loop):
        raise InputError(
            "this thread is inside `pin_version`, so its sync would wait for ever: leave the block first"
        )


def _holds_pin(loop: ClientLoop) -> bool:
    return threading.get_ident() in list(loop.pins.values())


def _one_each(sampling: Samplings, count: int) -> list[Sampling]:
    if sampling is None or isinstance(sampling, Sampling):
        return [sampling or Sampling()] * count
    if not isinstance(sampling := unwrap(sampling), Sequence) or not all(
        isinstance(each, Sampling) for each in sampling
    ):
        raise InputError("sampling must be a Sampling, or a list with one for each prompt")
    if len(sampling) != count:
        raise InputError(f"there are {count} prompts but {len(sampling)} Sampling objects")
    return list(sampling)


@contextlib.contextmanager
def pinned(loop: ClientLoop) -> Iterator[int]:
    coordinator, pin, ended = loop.service.controller.coordinator, uuid.uuid4().hex, threading.Event()
    lease_s = loop.service.launch.config.recovery.client_timeout_s

    def renew() -> None:
        while not ended.wait(lease_s / 4):
            with contextlib.suppress(RolloutError):  # the end of the block finds out whether it held
                coordinator.call(SyncCoordinator.renew_pin, pin)

    at_once = _holds_pin(loop) or threading.get_ident() in list(loop.stops.values())
    while (version := coordinator.call(SyncCoordinator.pin, pin, at_once)) is None:
        pass
    loop.pins[pin] = threading.get_ident()
    loop.min_version = max(loop.min_version, version)  # an engine that missed the last sync gets no request
    threading.Thread(target=renew, name="rollout-pin", daemon=True).start()
    try:
        yield version
    finally:
        ended.set()
        del loop.pins[pin]
        now = version
        with contextlib.suppress(ServiceError):  # a service that has stopped moves no version
            now = coordinator.call(SyncCoordinator.unpin, pin)
    if now != version:
        raise ServiceError(
            f"version {version} was pinned, and the service is at {now}: the controller did not hear from this "
            f"process for recovery.client_timeout_s ({lease_s:g} s), and let a sync through"
        )
