"""Every attribute of vLLM, Triton and torch that the CPU plugin replaces, each with its reason.

The compiled ops that the CUDA wheel lacks are not replaced but added, in `platform.import_kernels`.
"""

from scheduler_ext.patches import Patch

_LAYERS, _SAMPLING = "vllm.model_executor.layers", "vllm.v1.sample.ops"
_CPU_BUILD = "to do without a kernel that only vLLM's CPU build has"

# Under both runners.

INSPECT_MODEL = Patch(
    "vllm.model_executor.models.registry:_run_in_subprocess",
    "fn",
    "to inspect an architecture in this process, which has no CUDA to protect",
)
HAS_AMX = Patch("torch.cpu:_is_amx_tile_supported", "", "to keep vLLM from packing weights for its CPU build")
LINEAR = Patch(f"{_LAYERS}.utils:cpu_unquantized_gemm", "layer, x, weight, bias", _CPU_BUILD)
EXPERTS = Patch(
    f"{_LAYERS}.fused_moe.experts.cpu_moe:CPUUnquantizedExperts.apply",
    "output, hidden_states, w1, w2, topk_weights, topk_ids, activation, global_num_experts, expert_map, ...",
    "to number a rank's own experts under expert parallelism",
)
TOP_K_TOP_P = Patch(
    f"{_SAMPLING}.topk_topp_sampler:apply_top_k_top_p_pytorch",
    "logits, k, p, allow_cpu_sync",
    "to truncate quickly, and let a row of NaN fail alone",
)
LOGPROBS = Patch("vllm.v1.worker.cpu.logprob:compute_token_logprobs", "logits, token_ids", "to skip a copy")
RANKS = Patch("vllm.v1.worker.cpu.logprob:_compute_token_ranks", "logits, token_ids", "to count in NumPy")
CALL_WORKER = Patch(
    "vllm.v1.executor.uniproc_executor:UniProcExecutor.collective_rpc",
    "method, timeout, args, kwargs, non_block, ...",
    "to queue a step, as a GPU does",
)
POST_STEP = Patch("vllm.v1.engine.core:EngineCore.post_step", "model_executed", "to run the queued step")

# Under Triton's interpreter.

PATCH_LANGUAGE = Patch(
    "triton.runtime.interpreter:_patch_lang", "fn", "to patch Triton's builtins once, and not at every call"
)
INTERPRETER_OPTIONS = Patch(
    "triton.runtime.interpreter:interpreter_builder.options",
    None,
    "to skip overflow checks, which are slow and are reported only in debug mode",
)
POSITION_EMBEDDING = Patch(
    "vllm.model_executor.models.qwen3_vl:triton_pos_embed_interpolate",
    "embed_weight, t, h, w, num_grid_per_side, m_size, dtype",
    "since the interpreter has no arithmetic in bfloat16",
)
TRITON_TOP_K_TOP_P = Patch(
    f"{_SAMPLING}.topk_topp_triton:apply_top_k_top_p_triton",
    "logits, k, p, ...",
    "since the interpreter cannot run this kernel",
)
TRITON_LOGPROBS = Patch(
    "vllm.v1.worker.gpu.sample.logprob:compute_token_logprobs", "logits, token_ids", "to skip the interpreter"
)
TRITON_RANKS = Patch("vllm.v1.worker.gpu.sample.logprob:_ranks_kernel", None, "to skip the interpreter")

# For hybrid models.

GATED_DELTA = Patch(
    f"{_LAYERS}.mamba.ops.cpu.gdn_attention:cpu_gdn_attention_core",
    "mixed_qkv, b, a, core_attn_out, layer_name",
    _CPU_BUILD,
)
STATE_INDICES = Patch(
    "vllm.v1.worker.mamba_utils:MambaSpecDecodeGPUContext.compute_aligned_state_indices",
    "seq_lens, num_reqs",
    "to pass its check that a tensor is on a GPU",
)
HAS_BFLOAT16 = Patch(
    "torch.cpu:_is_avx512_bf16_supported", "", "to keep vLLM from packing a convolution for its CPU build"
)

# For FP8.

FP8_DTYPES = Patch(
    f"{_LAYERS}.quantization.fp8:Fp8Config.get_supported_act_dtypes", "", "to allow float32 activations"
)
FP8_EXPERTS = Patch(
    f"{_LAYERS}.fused_moe.experts.cpu_moe:CPUExpertsFp8", "moe_config, quant_config", _CPU_BUILD
)
