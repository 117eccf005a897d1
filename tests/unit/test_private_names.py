"""The private names of vLLM, Ray, torch and transformers that the project leans on.

They are looked for in the installed source, which spares these tests an import of vLLM.
"""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

CORE = "rollout/engine/vllm_internals.py"
CRASHES = "rollout/engine/health.py"
LORA, MEMORY = "rollout/engine/worker/adapter_plan.py", "rollout/engine/worker/sleep.py"
FLAT, FSDP1 = "rollout/sources/flat.py", "torch/distributed/fsdp"
USES = [
    (FLAT, f"{FSDP1}/_init_utils.py", "state._handle = handle"),
    (FLAT, f"{FSDP1}/_flat_param.py", "def uses_sharded_strategy("),
    (FLAT, f"{FSDP1}/_flat_param.py", "flat_param._local_shard = flat_param.data"),
    (FLAT, f"{FSDP1}/_runtime_utils.py", "handle.reshard(free_unsharded_flat_param)"),
    (FLAT, f"{FSDP1}/_runtime_utils.py", "handle.post_reshard()"),
    (FLAT, f"{FSDP1}/_runtime_utils.py", "handle._prefetched = False"),
    (LORA, "vllm/lora/utils.py", "for lora_cls in _all_lora_classes:"),
    (LORA, "vllm/model_executor/layers/fused_moe/layer.py", "is_lora_enabled="),
    (LORA, "vllm/lora/worker_manager.py", "self._apply_adapters(requests)"),
    (LORA, "vllm/lora/worker_manager.py", "self._adapter_manager = "),
    (LORA, "vllm/lora/model_manager.py", "self.lora_index_to_id,"),
    (LORA, "vllm/lora/model_manager.py", "self.packed_modules["),
    (LORA, "vllm/model_executor/models/utils.py", "def _map_name("),
    (LORA, "vllm/model_executor/layers/attention/mla_attention.py", "is_mla_kv_b_proj = True"),
    (LORA, "vllm/lora/punica_wrapper/punica_gpu.py", "prepare_tensors(self.token_lora_indices)"),
    (MEMORY, "vllm/v1/worker/gpu_worker.py", "Memory usage increased after sleeping."),
    (MEMORY, "vllm/v1/worker/extensible_kv_cache.py", "num_blocks = self.num_committed_blocks"),
    (MEMORY, "vllm/v1/worker/gpu/model_runner.py", "def update_pp_decode_requests(self, has_forward"),
    (CORE, "vllm/v1/engine/async_llm.py", "output_processor.process_outputs("),
    (CORE, "vllm/v1/engine/async_llm.py", "weight_version=outputs.weight_version"),
    (CORE, "vllm/v1/engine/async_llm.py", "self.engine_core.pause_generation_async("),
    (CORE, "vllm/v1/engine/async_llm.py", "self.input_processor = InputProcessor("),
    (CORE, "vllm/v1/engine/output_processor.py", "class OutputProcessorOutput:"),
    (CORE, "vllm/v1/engine/input_processor.py", "def process_inputs("),
    (CORE, "vllm/v1/engine/input_processor.py", "self.generation_config_fields"),
    (CORE, "vllm/v1/engine/core_client.py", "async def add_request_async("),
    (CORE, "vllm/v1/engine/core_client.py", "async def call_utility_async("),
    (CORE, "vllm/v1/engine/core_client.py", "resources.engine_manager"),
    (CORE, "vllm/v1/engine/__init__.py", "external_req_id"),
    (CORE, "vllm/v1/outputs.py", "logprob_token_ids: np.ndarray"),
    (CORE, "vllm/v1/structured_output/__init__.py", "request_backend = structured_outputs._backend"),
    (CORE, "vllm/v1/structured_output/request.py", "def get_structured_output_key("),
    (
        CORE,
        "vllm/v1/structured_output/backend_xgrammar.py",
        "elif request_type == StructuredOutputOptions.CHOICE:",
    ),
    (CORE, "vllm/sampling_params.py", "validate_xgrammar_grammar(self)"),
    ("scheduler_ext/scheduler.py", "vllm/v1/core/sched/scheduler.py", "self.hash_block_size = "),
    ("scheduler_ext/scheduler.py", "vllm/v1/core/sched/scheduler.py", "not req.is_prefill_chunk"),
    ("scheduler_ext/caches.py", "vllm/v1/request.py", "self.block_hashes.extend(self._block_hasher(self))"),
    ("scheduler_ext/runs.py", "vllm/v1/request.py", "self._all_token_ids = TokenBuffer("),
    ("scheduler_ext/runs.py", "vllm/v1/core/single_type_kv_cache_manager.py", "params.sliding_window"),
    ("scheduler_ext/runs.py", "vllm/v1/core/single_type_kv_cache_manager.py", "params.attention_chunk_size"),
    (CORE, "vllm/utils/system_utils.py", "if is_in_ray_actor():"),
    ("rollout/engine/actor.py", "vllm/v1/engine/utils.py", "See root cause above"),
    (CRASHES, "vllm/v1/engine/core.py", "EngineCore failed to start."),
    (CRASHES, "vllm/v1/engine/core.py", "EngineCore encountered a fatal error."),
    (CRASHES, "vllm/v1/executor/multiproc_executor.py", "WorkerProc failed to start."),
    (CRASHES, "vllm/v1/executor/multiproc_executor.py", "WorkerProc hit an exception."),
    (CRASHES, "vllm/v1/executor/multiproc_executor.py", "died unexpectedly (exit code: %s)"),
    ("rollout/engine/gpu.py", "vllm/v1/worker/extensible_kv_cache.py", "WEIGHT_UPDATE_PEAK_LAYER_FACTOR = 3"),
    ("rollout/engine/worker/steps.py", "vllm/v1/worker/extensible_kv_cache.py", "def physical_bytes(self)"),
    ("rollout/engine/worker/steps.py", "vllm/v1/worker/gpu/model_runner.py", "self.extensible_kv_cache = "),
    ("rollout/models/pretrained.py", "transformers/models/auto/auto_factory.py", "def _get_model_class("),
    ("rollout/models/pretrained.py", "transformers/core_model_loading.py", "def apply_renamings("),
    ("rollout/models/pretrained.py", "transformers/integrations/finegrained_fp8.py", "def _dequantize_one("),
    (CORE, "vllm/renderers/base.py", "def process_for_engine("),
    (CORE, "vllm/multimodal/processing/dummy_inputs.py", "def get_dummy_text("),
    (CORE, "vllm/v1/executor/multiproc_executor.py", "def start_worker_monitor("),
    (
        "scheduler_ext/core_calls.py",
        "vllm/v1/core/sched/scheduler.py",
        "self.max_num_encoder_input_tokens = ",
    ),
    (
        "rollout/gateway/trainer/handshake.py",
        "vllm/distributed/utils.py",
        "recv_obj = pickle.loads(self.store.get(key))",
    ),
    ("trainer_bridge/trl.py", "transformers/training_args.py", "return self._n_gpu"),
]

ROOT = Path(__file__).parents[2]
RAY_COMPAT = "rollout/cluster/ray_internals.py"
# A name in that module, a file of Ray's, and the text in it on which the name relies.
RAY_USES = [
    (
        "HEAD_RESOURCE",
        "_common/constants.py",
        'HEAD_NODE_RESOURCE_NAME = NODE_ID_PREFIX + "__internal_head__"',
    ),
    ("HEAD_RESOURCE", "_common/constants.py", 'NODE_ID_PREFIX = "node:"'),
    ("free_resources_by_node", "_private/state.py", "def available_resources_per_node():"),
    ("worker_is_alive", "_private/state.py", "def _connect_and_get_accessor("),
    ("worker_is_alive", "_private/state.py", "gcs_pb2.WorkerTableData.FromString("),
    ("worker_was_dismissed", "core/generated/common_pb2.py", "INTENDED_SYSTEM_EXIT"),
    ("job_is_alive", "_private/state.py", "def jobs():"),
    ("in_driver", "_private/worker.py", "WORKER_MODE = "),
    ("machine_gpu_count", "_private/accelerators/nvidia_gpu.py", "def get_current_node_num_accelerators("),
    ("dashboard_address", "_private/worker.py", "global_worker = Worker()"),
    ("dashboard_address", "_private/node.py", "def webui_url("),
    ("is_this_cluster", "_private/node.py", "self.cluster_id = client.cluster_id"),
    ("logs_folder", "_private/node.py", "def get_logs_dir_path("),
    ("join_host_port", "_common/network_utils.py", "build_address"),
    ("read_cluster_address", "_private/utils.py", "def read_ray_address("),
    ("write_cluster_address", "_private/utils.py", "def write_ray_address("),
    ("head_options", "_private/worker.py", '"_temp_dir"'),
    ("head_options", "_private/worker.py", '"_metrics_export_port"'),
    ("loopback_addresses", "_private/services.py", "if not ray_constants.ENABLE_RAY_CLUSTER:"),
    ("any_agent_port", "_private/parameter.py", "dashboard_agent_listen_port:"),
    ("any_agent_port", "_private/worker.py", "ray._private.parameter.RayParams("),
    ("no_cloud_lookup", "_private/services.py", "def start_api_server("),
    ("no_cloud_lookup", "_private/node.py", "services.start_api_server("),
    ("no_cloud_lookup", "dashboard/modules/usage_stats/usage_stats_head.py", "~/ray_bootstrap_config.yaml"),
    ("in_job_driver", "_private/runtime_env/constants.py", '"RAY_JOB_CONFIG_JSON_ENV_VAR"'),
    ("job_client", "dashboard/modules/dashboard_sdk.py", "def _do_request("),
    ("silence_job_client", "dashboard/modules/dashboard_sdk.py", "logging.getLogger(__name__)"),
    ("silence_job_client", "dashboard/modules/job/sdk.py", "logging.getLogger(__name__)"),
    ("silence_job_client", "_private/runtime_env/packaging.py", "logging.getLogger(__name__)"),
    ("put_record", "experimental/internal_kv.py", "def _internal_kv_put("),
    ("get_record", "experimental/internal_kv.py", "def _internal_kv_get("),
    ("delete_records", "experimental/internal_kv.py", "del_by_prefix: bool"),
    ("export_zero", "util/metrics.py", "def _record("),
    ("upload_limit_bytes", "_private/ray_constants.py", "DASHBOARD_CLIENT_MAX_SIZE = "),
    ("walk_working_dir", "_private/ray_constants.py", "def get_runtime_env_default_excludes("),
    ("walk_working_dir", "_private/runtime_env/packaging.py", "def _dir_travel("),
]
USES += [(f"`{name}` in {RAY_COMPAT}", f"ray/{path}", text) for name, path, text in RAY_USES]


@pytest.mark.parametrize(("user", "path", "text"), USES)
def test_it_is_where_we_left_it(user, path, text):
    source = Path(find_spec(path.partition("/")[0]).origin).parents[1] / path
    found = source.exists() and text in source.read_text()
    assert found, f"{path} no longer has `{text}`, on which {user} relies"


def test_each_name_in_the_ray_module_has_an_entry():
    names = re.findall(
        r"^(?:def |class )?([a-zA-Z]\w*)(?:\(| = )", (ROOT / RAY_COMPAT).read_text(), re.MULTILINE
    )
    assert set(names) == {name for name, _, _ in RAY_USES}


def test_no_other_module_uses_a_private_ray_name():
    private = re.compile(r"\bray(\.\w+)*(\.| import )_(?!_)|__internal_head__|RAY_JOB_CONFIG_JSON_ENV_VAR")
    users = {
        str(path.relative_to(ROOT))
        for package in ("rollout", "trainer_bridge")
        for path in (ROOT / package).rglob("*.py")
        if private.search(path.read_text())
    }
    assert users == {RAY_COMPAT}
