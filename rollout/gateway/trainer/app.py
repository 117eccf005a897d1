"""The endpoint's HTTP routes. There are no others than those in `TrainerApp.__init__`."""

from __future__ import annotations

import asyncio
import functools
import hmac
import logging
from collections.abc import Awaitable, Callable
from http import HTTPMethod
from typing import Any, Literal, TypeVar

import pydantic
import vllm
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp
from vllm.entrypoints.serve.lora.protocol import LoadLoRAAdapterRequest, UnloadLoRAAdapterRequest
from vllm.entrypoints.serve.tokenize.protocol import DetokenizeRequest, TokenizeCompletionRequest

from rollout.client.client import RolloutClient, service_info
from rollout.errors import RolloutError, SyncError, WeightsError
from rollout.gateway.apis import invalid_field
from rollout.gateway.base_app import BaseApp, decode_body, json_response
from rollout.gateway.errors import HttpError
from rollout.gateway.handlers import Handlers
from rollout.gateway.metrics import GatewayMetrics
from rollout.gateway.prompts import encode_prompt
from rollout.gateway.reply import JSON
from rollout.gateway.trainer import server_info
from rollout.gateway.trainer.adapters import AdapterLoader
from rollout.gateway.trainer.admission import Admission
from rollout.gateway.trainer.apis import TrainerApis
from rollout.gateway.trainer.blocking import on_thread
from rollout.gateway.trainer.bridges import is_fenced_out
from rollout.gateway.trainer.engine import TrainerEngine
from rollout.gateway.trainer.relay import WeightRelay
from rollout.storage.parts import RecordWriter
from rollout.types import SyncReport

log = logging.getLogger(__name__)
T = TypeVar("T")
Handler = Callable[[Request], Awaitable[Any]]

_COLOCATED = "a trainer's GPUs cannot be the engines' here"
_NOT_SERVED = {
    "/collective_rpc": "it would run any method of an engine",
    "/init_broadcaster": "prime-rl's own broadcast is pickled, so have it write its weights to a folder",
    "/start_draft_weight_update": "a draft model keeps the weights that it has",
    "/abort_requests": "close a request's connection to abort it",
    "/v1/chat/completions/render": "images go to /v1/chat/completions",
    "/skyrl/v1/generate": "SkyRL's routed experts and sample support are in no reply, so turn them off",
    "/fetch_weights": "SkyRL's deltas are in a format of its own, so use its nccl backend",
    "/weight_checker": "engines read back every load, and `audit` compares its digest",
    "/sleep": _COLOCATED,
    "/wake_up": _COLOCATED,
}


class _PauseQuery(pydantic.BaseModel):
    """The query of `/pause`."""

    mode: Literal["abort", "wait", "keep"] = "keep"
    clear_cache: bool | None = None


class _StartBody(pydantic.BaseModel):
    """The body of `/start_weight_update`."""

    is_checkpoint_format: Literal[True] = True


class _FinishBody(pydantic.BaseModel):
    """The body of `/finish_weight_update`."""

    weight_version: str | None = None
    baseline: None = None


class _LabelBody(pydantic.BaseModel):
    """The body of `/update_weight_version`."""

    new_version: str


class _FolderBody(pydantic.BaseModel):
    """The body of prime-rl's `/update_weights`."""

    weight_dir: str = pydantic.Field(min_length=1)


class TrainerApp(BaseApp):
    """The endpoint's ASGI application. Each path begins with `secret`."""

    def __init__(
        self,
        client: RolloutClient,
        secret: str,
        handlers: Handlers,
        relay: WeightRelay,
        record: RecordWriter | None,
        max_body_bytes: int,
        metrics: GatewayMetrics,
    ) -> None:
        assert isinstance(handlers.engine, TrainerEngine)
        self._secret, self._relay, self._labels = secret, relay, handlers.engine.labels
        self._service = service_info(client)
        self._admission = Admission(self._service.launch.config.sync.hold_timeout_s)
        self._adapters = AdapterLoader(client, handlers, relay.bridges, self._admission)
        apis = TrainerApis(handlers, self._admission, self._adapters, record)
        self._table: dict[str, tuple[str, Handler]] = {
            **{path: ("POST", functools.partial(self._begin, path)) for path in apis.routes},
            "/tokenize": ("POST", self._tokenize),
            "/detokenize": ("POST", self._detokenize),
            "/v1/models": ("GET", self._models),
            "/version": ("GET", _always({"version": vllm.__version__})),
            "/server_info": ("GET", _always({"vllm_config": server_info.vllm_config(self._service)})),
            "/metrics": ("GET", self._vllm_metrics),
            "/pause": ("POST", self._pause),
            "/resume": ("POST", self._resume),
            "/is_paused": ("GET", self._is_paused),
            "/get_world_size": ("GET", self._world_size),
            "/init_weight_transfer_engine": ("POST", self._join),
            "/start_weight_update": ("POST", self._start),
            "/update_weights": ("POST", self._update),
            "/finish_weight_update": ("POST", self._finish),
            "/shutdown_weight_transfer_engine": ("POST", self._leave),
            "/update_weight_version": ("POST", self._label),
            "/weight_info": ("GET", self._weight_info),
            "/v1/load_lora_adapter": ("POST", self._load_adapter),
            "/load_lora_adapter": ("POST", self._load_adapter),
            "/skyrl/v1/load_lora_adapter": ("POST", self._load_adapter),
            "/v1/unload_lora_adapter": ("POST", self._unload_adapter),
            # After a sync, no request reuses what older weights computed.
            "/reset_prefix_cache": ("POST", _always({"success": True})),
            "/reset_encoder_cache": ("POST", _always({"success": True})),
            "/finish_session": ("POST", _always({})),
        }
        routes = [
            # TRL asks for ever until this one answers, so it would never show that its secret is wrong.
            *(Route(path, self._health) for path in ("/health", "/{secret}/health")),
            Route("/{path:path}", self._route, methods=list(HTTPMethod)),
        ]
        super().__init__(client, apis, routes, max_body_bytes, metrics)

    async def _route(self, request: Request) -> ASGIApp:
        secret, _, rest = request.path_params["path"].partition("/")
        if not hmac.compare_digest(secret.encode(), self._secret.encode()):
            raise HttpError(403, "the path must begin with the endpoint's secret, as its `url` does")
        if (path := f"/{rest}") in _NOT_SERVED:
            raise HttpError(404, f"the endpoint does not serve {path}: {_NOT_SERVED[path]}")
        if path not in self._table:
            raise HttpError(404, f"the endpoint has no route {path!r:.200}")
        method, handler = self._table[path]
        if request.method != method:
            raise HttpError(405, f"{path} takes only {method}")
        try:
            reply = await handler(request)
        except RolloutError as error:
            if method == "POST" and "unload" not in path:  # vLLM's sender shows only the status of a refusal
                log.warning("%s failed: %s", path, error)
            if isinstance(error, SyncError):
                raise HttpError(_status(error, may_retry=False), str(error)) from None
            raise
        return json_response(reply) if isinstance(reply, dict) else reply

    # What it serves.

    async def _models(self, _: Request) -> Response:
        return Response(await self._apis.models(), media_type=JSON)

    async def _vllm_metrics(self, _: Request) -> Response:
        status = await asyncio.to_thread(self._client.status)
        waiting = self._admission.held + self._client._loop._dispatcher.backlog
        return PlainTextResponse(server_info.metrics(self._service, status, waiting))

    async def _tokenize(self, request: Request) -> dict[str, Any]:
        asked = await self._body(request, TokenizeCompletionRequest)
        encode = functools.partial(encode_prompt, self._service.codec, asked.prompt, asked.add_special_tokens)
        ids = (await asyncio.to_thread(encode)).ids
        reply = {"tokens": ids, "count": len(ids), "max_model_len": self._service.model.max_model_len}
        if asked.return_token_strs:
            reply["token_strs"] = list(map(self._service.codec.backend.id_to_token, ids))
        return reply

    async def _detokenize(self, request: Request) -> dict[str, Any]:
        ids, codec = (await self._body(request, DetokenizeRequest)).tokens, self._service.codec
        if ids:
            codec.check_ids(ids, "`tokens`")
        return {"prompt": codec.backend.decode(ids, skip_special_tokens=False)}

    # Pausing.

    async def _pause(self, request: Request) -> dict[str, Any]:
        asked = _validate(_PauseQuery, dict(request.query_params))
        self._admission.pause(asked.clear_cache)
        if asked.mode == "wait":
            await self._admission.until_idle()
        return {"status": "paused"}

    async def _resume(self, _: Request) -> dict[str, Any]:
        self._admission.resume()
        return {"status": "resumed"}

    async def _is_paused(self, _: Request) -> dict[str, Any]:
        return {"is_paused": self._admission.is_paused}

    # Weights.

    async def _world_size(self, _: Request) -> dict[str, Any]:
        """A trainer asks this before it waits in NCCL's rendezvous, so it can still be refused."""
        if self._service.launch.device == "cuda" and self._relay.device.type != "cuda":
            raise HttpError(409, "the endpoint's process sees no GPU, and needs one to receive a broadcast")
        return {"world_size": 1}

    async def _join(self, request: Request) -> dict[str, Any]:
        await on_thread(self._relay.join, decode_body(await self._read(request)).get("init_info"))
        return {"message": "Weight transfer initialized"}

    async def _start(self, request: Request) -> dict[str, Any]:
        await self._body(request, _StartBody)
        self._relay.start(self._admission.clear_cache)
        return {"message": "Weight update started"}

    async def _update(self, request: Request) -> dict[str, Any]:
        body = decode_body(await self._read(request))
        if "weight_dir" in body:
            folder, sync = _validate(_FolderBody, body).weight_dir, self._relay.bridges.sync_folder
            return await _repeatable(on_thread(sync, folder, None, self._admission.clear_cache))
        await on_thread(self._relay.receive, body.get("update_info"))
        return {"message": "Weights updated"}

    async def _finish(self, request: Request) -> dict[str, Any]:
        asked = await self._body(request, _FinishBody)
        report = await on_thread(self._relay.finish)
        if asked.weight_version is not None:
            self._labels[str(report.version)] = asked.weight_version
        return _committed(report)

    async def _leave(self, _: Request) -> dict[str, Any]:
        self._relay.leave("the trainer shut it down")
        return {"message": "Weight transfer shut down"}

    async def _label(self, request: Request) -> dict[str, Any]:
        label = (await self._body(request, _LabelBody)).new_version
        self._labels[await self._version()] = label
        return {"success": True, "new_version": label}

    async def _weight_info(self, _: Request) -> dict[str, Any]:
        version = await self._version()
        return {"weight_version": self._labels.get(version, version)}

    async def _version(self) -> str:
        return str(await asyncio.to_thread(lambda: self._client.version))

    async def _load_adapter(self, request: Request) -> dict[str, Any]:
        asked = await self._body(request, LoadLoRAAdapterRequest)
        return await _repeatable(self._adapters.load(asked.lora_name, asked.lora_path))

    async def _unload_adapter(self, request: Request) -> dict[str, Any]:
        await self._adapters.unload((await self._body(request, UnloadLoRAAdapterRequest)).lora_name)
        return {"message": "Adapter unloaded"}

    async def _body(self, request: Request, kind: type[T]) -> T:
        return _validate(kind, decode_body(await self._read(request)))


def _always(reply: dict[str, Any]) -> Handler:
    async def handler(_: Request) -> dict[str, Any]:
        return reply

    return handler


def _validate(kind: Any, values: dict[str, Any]) -> Any:
    try:
        return kind.model_validate(values)
    except pydantic.ValidationError as error:
        raise invalid_field(error) from None


def _committed(report: SyncReport) -> dict[str, Any]:
    return {"message": "Weights committed", "version": report.version, "digest": report.digest}


async def _repeatable(sync: Awaitable[SyncReport]) -> dict[str, Any]:
    try:
        return _committed(await sync)
    except SyncError as error:
        raise HttpError(_status(error, may_retry=not is_fenced_out(error)), str(error)) from None


def _status(error: SyncError, may_retry: bool) -> int:
    """Clients repeat a request that gets a 5xx. That can mend a folder's sync, and not a broadcast that has gone."""
    return 400 if isinstance(error, WeightsError) else 503 if may_retry else 409
