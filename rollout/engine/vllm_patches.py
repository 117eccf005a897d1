"""Every attribute of vLLM that an engine's actor and its weight receivers replace, each with its reason."""

from scheduler_ext.patches import Patch

_MOE = "vllm.model_executor.layers.fused_moe"

# In the actor.

PROCESS_OUTPUTS = Patch(
    "vllm.v1.engine.output_processor:OutputProcessor.process_outputs",
    "engine_core_outputs, engine_core_timestamp, iteration_stats, weight_version, packed_logprobs, first_output_idx",
    "to take each step's outputs with their version, and skip the per-request queues and the detokeniser",
)
IN_RAY_ACTOR = Patch(
    "vllm.utils.system_utils:is_in_ray_actor",
    "",
    "to fork a CPU engine's core, and not import everything a second time",
)

# In the workers.

PREPARE_WEIGHTS = Patch(
    "vllm.model_executor.model_loader.default_loader:DefaultModelLoader._prepare_weights",
    "model_name_or_path, subfolder, revision, fall_back_to_pt, allow_patterns_overrides",
    "to load the files that transformers loads, from a folder that was saved into twice",
)
LORA_CLASSES = Patch(
    "vllm.lora.utils:_all_lora_classes",
    None,
    "to give experts no adapter slots, which would take gigabytes",
)
MOE_CONFIG = Patch(
    f"{_MOE}.layer:FusedMoEConfig",
    "...",
    "to keep the experts' fastest kernel on an engine that takes adapters",
)
APPLY_ADAPTERS = Patch(
    "vllm.lora.worker_manager:LRUCacheWorkerLoRAManager._apply_adapters",
    "lora_requests",
    "to load adapters from memory and read them back, where vLLM would look on disk",
)
PROCESS_EXPERTS = Patch(
    f"{_MOE}.unquantized_fused_moe_method:UnquantizedFusedMoEMethod.process_weights_after_loading",
    "layer",
    "to leave alone the experts that a sync wrote in their kernel's layout",
)
TRUNCATION_GRID = Patch(
    "vllm.v1.sample.ops.topk_topp_triton:capacity",
    "key, args",
    "to let top-k and top-p, whose grid must be resident all at once, run beside a receive that waits for its sender",
)

# Only in drills.

FINISH_UPDATE = Patch("vllm.v1.worker.gpu_worker:Worker.finish_weight_update", "", "to spoil a load")
WAKE_UP = Patch("vllm.v1.worker.gpu_worker:Worker.wake_up", "tags", "to run out of memory at a wake")
