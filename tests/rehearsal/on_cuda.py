"""What runs in the process that `pretend` has set up. Each function returns plain facts for a test to judge."""

import contextlib
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from rollout.common.env import environment
from rollout.engine.args import engine_env
from rollout.engine.worker.adapter_plan import leave_experts_alone
from rollout.models.headers import read_tensors
from rollout.protocol.messages import Launch
from rollout.weights import adapter_format
from rollout.weights.adapter_format import factors_in
from rollout.weights.sharding import Corrupt, whole
from tests.gpu.rig import PATIENCE_S, Rank, Rig, Trainer, nudged, until
from tests.rehearsal.pretend import TensorsOnCpu


def configure(config, **switches):
    from rollout.engine import setup

    launch = Launch(config, "rehearsal", "cuda", 1, True, **switches)
    draft = config.speculative and config.speculative.has_weights
    with environment(engine_env(launch)):
        return setup.configure(
            launch, Path(config.model), Path(config.speculative.model or config.model) if draft else None
        )


def _facts(config):
    from vllm.platforms import current_platform

    from scheduler_ext.worker.inputs import counts_drafts

    scheduler, cache, graphs = config.scheduler_config, config.cache_config, config.compilation_config
    parallel, multimodal = config.parallel_config, config.model_config.multimodal_config
    return {
        "platform": current_platform.device_type,
        "tokens": scheduler.max_num_batched_tokens,
        "sequences": scheduler.max_num_seqs,
        "async": scheduler.async_scheduling,
        "chunked_prefill": scheduler.enable_chunked_prefill,
        "prefix_caching": cache.enable_prefix_caching,
        "utilization": cache.resolved_gpu_memory_utilization,
        "extensible": cache.enable_extensible_kv_cache,
        "kv_bytes": cache.kv_cache_memory_bytes,
        "compile": graphs.mode.name,
        "graphs": graphs.cudagraph_mode.name,
        "graph_requests": graphs.max_decode_cudagraph_capture_requests,
        "graph_tokens": graphs.max_cudagraph_capture_size,
        "prefill_graphs": graphs.prefill_cudagraph_capture_token_sizes,
        "passes": dict(vars(graphs.pass_config)),
        "executor": config.parallel_config.distributed_executor_backend,
        "layout": {
            "ranks": parallel.world_size,
            "on_this_node": parallel.local_world_size,
            "node": parallel.node_rank,
            "port": parallel.master_port,
            "experts": parallel.enable_expert_parallel,
        },
        "moe_backend": config.kernel_config.moe_backend,
        "counts_drafts": counts_drafts(config),
        "media": {
            kind: multimodal.get_limit_per_prompt(kind)
            for kind in ("image", "video")
            if multimodal is not None
        },
        "dtype": config.model_config.dtype,
        "head_dtype": config.model_config.head_dtype,
        "sleeps": config.model_config.enable_sleep_mode,
        "slots": config.lora_config and (config.lora_config.max_loras, config.lora_config.max_lora_rank),
    }


def settings(config, **switches):
    """What an engine of this service would start with."""
    return _facts(configure(config, **switches).config)


def speculation(config):
    """vLLM's drafter, and for each draft count the largest batch that has a decode graph."""
    from vllm.config.compilation import decode_cudagraph_capture_max_tokens, decode_cudagraph_capture_shapes

    built = configure(config).config
    spec, graphs = built.speculative_config, built.compilation_config
    shapes = decode_cudagraph_capture_shapes(
        graphs.decode_cudagraph_capture_request_sizes,
        built.get_decode_cudagraph_query_lens(built.uniform_decode_query_len),
        decode_cudagraph_capture_max_tokens(graphs),
    )
    return {
        "method": spec.method,
        "corpus_tokens": spec.suffix_decoding_corpus_tokens,
        "async": built.scheduler_config.async_scheduling,
        "graphs": graphs.cudagraph_mode.name,
        "graph_requests": {length - 1: requests for requests, length in sorted(shapes)},
    }


def settings_of_vllm_serve(config):
    """What `vllm serve` would start with, given only the model and its layout."""
    from vllm import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    args = AsyncEngineArgs(
        config.model,
        max_model_len=config.max_model_len,
        tensor_parallel_size=config.tensor_parallel,
        nnodes=config.nodes_per_engine,
    )
    args.pipeline_parallel_size, args.enable_expert_parallel = (
        config.pipeline_parallel,
        config.expert_parallel,
    )
    return _facts(args.create_engine_config(UsageContext.OPENAI_API_SERVER))


def truncation_grid(programs):
    """The grid of vLLM's top-k and top-p kernel in a worker of ours, if that many programs fill the GPU."""
    from vllm.v1.sample.ops import topk_topp_triton

    import rollout.engine.worker.extension  # noqa: F401

    with mock.patch.dict(topk_topp_triton._CAPACITY, {(0, 1024): programs}):
        return topk_topp_triton.capacity((0, 1024), {})


def head_parameters(config):
    """The parameters of vLLM's MTP class that the tensors which we send to it leave unloaded, and all of them."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model

    setup = configure(config)
    with loaded(config), set_current_vllm_config(setup.config), TensorsOnCpu():
        head = initialize_model(
            setup.config, prefix="draft", model_config=setup.config.speculative_config.draft_model_config
        )
        done = head.load_weights(read_tensors(config.model, setup.draft_layout.tensors))
    names = [name for name, _ in head.named_parameters()]
    return [name for name in names if name not in done], names


def layout_of(config):
    return configure(config).layout


@contextlib.contextmanager
def loaded(config):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    leave_experts_alone()
    vllm_config = configure(config).config
    vllm_config.load_config.device, vllm_config.load_config.use_tqdm_on_load = "cpu", False
    variables = environment(engine_env(Launch(config, "rehearsal", "cuda", 1, True)))
    with variables, set_current_vllm_config(vllm_config), TensorsOnCpu():
        yield vllm_config, get_model(vllm_config=vllm_config)


def _tensors(model):
    """All that a forward pass can read, which includes what vLLM derives from the weights after a load."""
    found = dict(model.named_parameters()) | dict(model.named_buffers())
    for prefix, module in model.named_modules():
        found |= {f"{prefix}.{name}": value for name, value in vars(module).items() if torch.is_tensor(value)}
    return {name: tensor for name, tensor in found.items() if not tensor.is_meta}


def _read_back(steps, version):
    steps.begin_read_back(version)
    return np.frombuffer(until(steps.read_back), np.int64)


def _missed_flips(steps, model):
    """The parameters in which read-back does not see one flipped bit."""
    missed = []
    for name, parameter in model.named_parameters():
        byte = parameter.data[(0,) * parameter.ndim].reshape(1).view(torch.uint8)[:1]
        byte ^= 1
        with contextlib.suppress(Corrupt):
            steps.transfer_engine.read_back.run(steps.transfer_engine.expected_sums(2))
            missed.append(name)
        byte ^= 1
    return missed


def _push(steps, tensors, folder):
    """A full push of weights that are nearly these, and then a delta. Returns the trainer, and its kept copy."""
    sharding = steps.placement.sharding
    boxes = [[(sharding.index[name], whole(tuple(tensor.shape))) for name, tensor in tensors.items()]]
    with Rig() as rig:
        trainer = rig.local(Trainer, sharding, boxes=boxes, bucket=200_000)
        steps.call_senders([trainer.invite()], False, PATIENCE_S)
        assert trainer.connect() == {}
        for version, key, weights in ((1, "full", nudged(tensors, 0)), (2, "delta", tensors)):
            assert trainer.send(key, weights, delta=key == "delta") == {}
            until(lambda key=key: steps.sums(key))
            steps.load(key, version)
            _read_back(steps, version)
        until(steps.leave)
    return trainer, trainer.keep(folder)


def _restores(steps, trainer, kept, tensors, old):
    """Lend the weights, go back to the checkpoint, and load the kept copy. Returns what came out wrong."""
    model, sharding = steps.worker.get_model(), steps.placement.sharding
    with Rig() as rig:
        (peer := rig.local(Rank, sharding, bucket=200_000)).load_from_peer(steps)
        wrong = [] if peer.holds(tensors) else ["the loan"]
    steps.begin_checkpoint()
    until(steps.read)
    steps.complete_checkpoint()
    _read_back(steps, 0)
    wrong += [name for name, parameter in model.named_parameters() if not parameter.equal(old[name][0])]
    steps.begin_kept([kept], trainer.manifest.encode())
    until(steps.read)
    steps.complete(2)
    return wrong


def _with_lora(vllm_config, model):
    """What `AdapterSlots` needs of a runner, around vLLM's own LoRA layers."""
    from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

    manager = LRUCacheWorkerLoRAManager(vllm_config, torch.device("cpu"), model.embedding_modules)
    manager.create_lora_manager(model, vllm_config)
    configs = {"parallel_config": vllm_config.parallel_config, "model_config": vllm_config.model_config}
    return SimpleNamespace(lora_manager=manager, device=torch.device("cpu"), **configs)


def _load_adapter(slots, specs, folder):
    """An adapter on every layer that may have one. Our load must fill a slot just as vLLM's own loader does."""
    from vllm.lora.request import _TensorLoRARequest

    names, shapes = slots.adaptable(specs), {spec.name: spec.shape for spec in specs}
    layers = [adapter_format.Layer(name, 2, *shapes[f"{name}.weight"][::-1]) for name in sorted(names)]
    header = adapter_format.Header("bfloat16", tuple(layers))
    values = torch.randn(header.nbytes // 2).bfloat16()
    (path := folder / "adapter").write_bytes(
        data := header.encode() + values.view(torch.uint8).numpy().tobytes()
    )
    slots.stage("a", "key", adapter_format.digest_of(data), [str(path)])
    slots.switch("key", 1)
    slots._activate({"a": 7})
    keys = [f"base_model.model.{layer.name}.lora_{kind}.weight" for layer in layers for kind in "AB"]
    tensors = dict(zip(keys, factors_in(values, header), strict=True))
    config = {"r": 2, "lora_alpha": 2, "target_modules": names}
    manager = slots._layers._outer
    manager.add_adapter(_TensorLoRARequest("b", 8, "memory", _lora_tensors=tensors, _peft_config=config))
    for name, module in manager._adapter_manager.modules.items():
        for stack in (*module.lora_a_stacked, *module.lora_b_stacked):
            assert stack[0].equal(stack[1]), name
    return names


def update(config, pushed: str, expected: str, restores=False):
    """Load the service's model cold, push the tensors in a file, and hold it against a cold load of `expected`."""
    from rollout.engine.worker.steps import WorkerSteps
    from rollout.engine.worker.transfer_engine import InitInfo, VllmTransferEngine

    with contextlib.ExitStack() as stack, loaded(config) as (vllm_config, model):
        old = {name: (tensor.clone(), tensor.data_ptr()) for name, tensor in _tensors(model).items()}
        runner = _with_lora(vllm_config, model) if config.lora else None
        receiver = VllmTransferEngine(
            vllm_config.weight_transfer_config, vllm_config, torch.device("cpu"), model
        )
        # vLLM's worker needs a device. These are the calls that it passes on to the receiver.
        calls = ("start_weight_update", "update_weights", "finish_weight_update")
        worker = SimpleNamespace(
            rank=0, vllm_config=vllm_config, weight_transfer_engine=receiver, model_runner=runner
        )
        vars(worker).update({call: getattr(receiver, call) for call in calls})
        worker.init_weight_transfer_engine = lambda info: receiver.init_transfer_engine(InitInfo(**info))
        worker.get_model = lambda: model
        steps = WorkerSteps(worker)
        adaptable = steps.adapters and _load_adapter(
            steps.adapters, steps.placement.sharding.specs, Path(pushed).parent
        )
        stack.enter_context(receiver.base_layers.alone())  # as `WorkerSteps.run` does
        _read_back(steps, 0)
        trainer, kept = _push(steps, tensors := torch.load(pushed), Path(pushed).parent)
        wrongly_restored = _restores(steps, trainer, kept, tensors, old) if restores else None
        sharding = steps.placement.sharding
        digest = sharding.manifest(
            _read_back(steps, 2), [sharding.specs[i] for i in receiver.read_back.tensors]
        ).digest
        missed, ours, parameters = (
            _missed_flips(steps, model),
            _tensors(model),
            dict(model.named_parameters()),
        )
    with loaded(config.replace(model=os.fspath(expected))) as (_, cold):
        theirs = _tensors(cold)
    return {
        "class": type(model).__name__,
        "parameters": list(parameters),
        "adaptable": adaptable,
        "unlike_cold": [
            n for n in ours | theirs if n not in ours or n not in theirs or not ours[n].equal(theirs[n])
        ],
        "unchanged": [name for name, parameter in parameters.items() if parameter.equal(old[name][0])],
        # A CUDA graph holds on to addresses. vLLM replaces only its host copies of scales.
        "moved": [n for n, t in ours.items() if t.data_ptr() != old[n][1] and not n.endswith("_scale_cpu")],
        "delta": trainer.was_delta,
        "wrongly_restored": wrongly_restored,
        "refusal": receiver.refusal,
        "routers": receiver.routers is not None,
        "fp8": [name for name, parameter in model.named_parameters() if parameter.element_size() == 1],
        "digest": digest,
        "unread": receiver.read_back.unread,
        "missed_flips": missed,
        "runs_as_loaded": receiver.plan.runs_as_loaded,
        "via_host": [
            sharding.specs[i].name for i in steps.placement.via_host if i in receiver.read_back.tensors
        ],
        "interleaved": list(receiver.plan.interleaved),
        "planned": 1 - len(receiver.plan.unplanned()) / len(receiver.plan._specs),
        "in_place": len(receiver.plan.live) / len(receiver.plan._specs),
    }


def update_deriving(how, *args, **options):
    """`update`, of a model whose norms keep a copy of their weight."""
    from vllm.model_executor.layers.layernorm import RMSNorm

    def derive(norm):
        weight = norm.weight
        norm.kept = weight + 1 if how == "torch" else torch.tensor(weight.data.view(torch.uint8).numpy())

    with mock.patch.object(RMSNorm, "process_weights_after_loading", derive, create=True):
        return update(*args, **options)


def update_interleaved_otherwise(*args, **options):
    """`update`, with a kernel for experts that wants a layout which we do not know."""
    name = "vllm.model_executor.layers.fused_moe.oracle.unquantized.interleave_w13_up_gate_for_flashinfer_cutedsl_sm90"
    with mock.patch(name, lambda weight: weight.flip(1)):
        return update(*args, **options)
