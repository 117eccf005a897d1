"""The routes that sample for a trainer: the gateway's two kinds of completions, and vLLM's token route."""

from __future__ import annotations

import functools
import time
from collections.abc import AsyncIterator, Collection

import xxhash
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest

from rollout.client.run_claims import new_run_id
from rollout.gateway.apis import Api, Apis
from rollout.gateway.call import Call
from rollout.gateway.errors import HttpError
from rollout.gateway.handlers import Handlers
from rollout.gateway.trainer.adapters import AdapterLoader
from rollout.gateway.trainer.admission import Admission
from rollout.gateway.trainer.generate import generate
from rollout.storage.parts import RecordedGroup, RecordWriter
from rollout.storage.record import Entry, length_of
from rollout.types import Trajectory


class TrainerApis(Apis):
    """The keys of `routes` are whole paths. In a `record`, a request's samples of one prompt are a group."""

    def __init__(
        self,
        handlers: Handlers,
        admission: Admission,
        adapters: AdapterLoader,
        record: RecordWriter | None,
    ) -> None:
        super().__init__(handlers)
        self._admission, self._adapters, self._record = admission, adapters, record
        self.routes = {f"/v1/{name}": self.routes[name] for name in ("completions", "chat/completions")}
        self.routes["/inference/v1/generate"] = Api(
            "generate", GenerateRequest, functools.partial(generate, handlers), {}
        )

    async def answer(self, route: str, call: Call) -> str | AsyncIterator[str]:
        # Trainers salt by version, and no request reuses another version's KV anyway.
        call.body.pop("cache_salt", None)
        if isinstance(name := call.body.get("model"), str) and name in self._adapters.unloaded:
            raise HttpError(404, f"the adapter {name!r:.80} has been unloaded", "model", "model_not_found")
        if self._record is not None:
            call.on_sample = functools.partial(_add, self._record, new_run_id())
        await self._admission.admit(call)
        return await super().answer(route, call)

    async def _listed_adapters(self) -> Collection[str]:
        return {*await super()._listed_adapters()} - {*self._adapters.unloaded}


def _add(record: RecordWriter, request_id: str, sample: Trajectory) -> None:
    prompt = xxhash.xxh3_64_hexdigest(sample.as_array("prompt_ids").tobytes())
    entry = Entry(f"{request_id}-{prompt}", "taken", time.time())
    record.add(RecordedGroup(entry, [sample].copy, length_of(sample)))
