"""The private names of vLLM, Ray and transformers that the project leans on.

They are looked for in the installed source, which spares these tests an import of vLLM.
"""

from importlib.util import find_spec
from pathlib import Path

import pytest

CORE, CLUSTER = "rollout/engine/core.py", "rollout/cluster"
CRASHES = "rollout/engine/crashes.py"
USES = [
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
    (CORE, "vllm/utils/system_utils.py", "if is_in_ray_actor():"),
    ("rollout/engine/actor.py", "vllm/v1/engine/utils.py", "See root cause above"),
    (CRASHES, "vllm/v1/engine/core.py", "EngineCore failed to start."),
    (CRASHES, "vllm/v1/engine/core.py", "EngineCore encountered a fatal error."),
    (CRASHES, "vllm/v1/executor/multiproc_executor.py", "WorkerProc failed to start."),
    (CRASHES, "vllm/v1/executor/multiproc_executor.py", "WorkerProc hit an exception."),
    (CRASHES, "vllm/v1/executor/multiproc_executor.py", "died unexpectedly (exit code: %s)"),
    ("rollout/engine/gpu.py", "vllm/v1/worker/extensible_kv_cache.py", "WEIGHT_UPDATE_PEAK_LAYER_FACTOR = 3"),
    ("rollout/sync/worker.py", "vllm/v1/worker/extensible_kv_cache.py", "def physical_bytes(self)"),
    ("rollout/sync/worker.py", "vllm/v1/worker/gpu/model_runner.py", "self.extensible_kv_cache = "),
    ("rollout/models/pretrained.py", "transformers/models/auto/auto_factory.py", "def _get_model_class("),
    ("rollout/models/pretrained.py", "transformers/core_model_loading.py", "def apply_renamings("),
    ("trainer_bridge/trl.py", "transformers/training_args.py", "return self._n_gpu"),
    ("rollout/service.py", "ray/_private/runtime_env/constants.py", '"RAY_JOB_CONFIG_JSON_ENV_VAR"'),
    (CLUSTER, "ray/_private/state.py", "def available_resources_per_node():"),
    (CLUSTER, "ray/_private/services.py", "def start_api_server("),
    (CLUSTER, "ray/_private/node.py", "services.start_api_server("),
    (CLUSTER, "ray/_private/services.py", "if not ray_constants.ENABLE_RAY_CLUSTER:"),
    (CLUSTER, "ray/_private/utils.py", "def read_ray_address("),
    (CLUSTER, "ray/_private/accelerators/nvidia_gpu.py", "def get_current_node_num_accelerators("),
    (CLUSTER, "ray/dashboard/modules/usage_stats/usage_stats_head.py", "~/ray_bootstrap_config.yaml"),
]


@pytest.mark.parametrize(("user", "path", "text"), USES)
def test_it_is_where_we_left_it(user, path, text):
    source = Path(find_spec(path.partition("/")[0]).origin).parents[1] / path
    found = source.exists() and text in source.read_text()
    assert found, f"{path} no longer has `{text}`, on which {user} relies"
