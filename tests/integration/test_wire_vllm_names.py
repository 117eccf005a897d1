"""The parts of vLLM that the weight receiver leans on. A failure here means that an upgrade moved one."""

import importlib
import inspect

import pytest

WORKER = "vllm.v1.worker.gpu_worker"
RELOAD = "vllm.model_executor.model_loader.reload"
NAMES = {
    f"{RELOAD}:start_reload": ["model"],
    f"{RELOAD}:finish_reload": ["model", "model_config", "device"],
    f"{RELOAD}:plan_loads": ["model", "metadata"],
    f"{RELOAD}:LoadPlan.get_dest": ["self", "name"],
    f"{RELOAD}.direct:mark_loaded": ["model", "name"],
    f"{RELOAD}.direct:reloads_directly": ["model"],
    "vllm.model_executor.model_loader.utils:get_draft_load_config": ["vllm_config"],
    "vllm.model_executor.model_loader:DefaultModelLoader.get_all_weights": ["self", "model_config", "model"],
    "vllm.distributed.weight_transfer.base:ParamMeta": ["name", "dtype", "shape"],
    "vllm.distributed:get_world_group": [],
    "vllm.config:CacheConfig.resolved_gpu_memory_utilization.fget": ["self"],
    "vllm.utils.nccl:unpinned_nccl_env": [],
    f"{WORKER}:Worker.init_weight_transfer_engine": ["self", "init_info"],
    f"{WORKER}:Worker.start_weight_update": ["self"],
    f"{WORKER}:Worker.start_draft_weight_update": ["self"],
    f"{WORKER}:Worker.supports_draft_weight_updates": ["self"],
    f"{WORKER}:Worker.get_draft_model": ["self"],
    f"{WORKER}:Worker.update_weights": ["self", "update_info"],
    f"{WORKER}:Worker.finish_weight_update": ["self"],
}


def find(path):
    module, _, name = path.partition(":")
    try:
        found = importlib.import_module(module)
        for part in name.split("."):
            found = getattr(found, part)
    except (ImportError, AttributeError) as error:
        pytest.fail(f"vLLM no longer has {path}, which a sync uses: {error}")
    return found


@pytest.mark.parametrize(("path", "parameters"), NAMES.items())
def test_the_name_is_still_there(path, parameters):
    found = list(inspect.signature(find(path)).parameters)
    assert found[: len(parameters)] == parameters, f"vLLM changed the parameters of {path}"


def test_the_receiver_is_built_with_the_model_and_so_before_the_kv_cache_is_sized():
    source = inspect.getsource(find(f"{WORKER}:Worker.load_model"))
    assert "WeightTransferEngineFactory.create_engine" in source, "staging may now be reserved too late"
