# One H100, shared by the trainer and one engine. Not run on a GPU.
# NCCL refuses two ranks on one GPU, so weights travel by CUDA IPC.
model: Qwen/Qwen3-0.6B
engines: 1
device: cuda
dtype: bfloat16
max_model_len: 4096
sync:
  staging: device
engine_args:
  # A fixed size spares vLLM its memory profile, which a trainer on the same GPU would upset. Weights,
  # staging and buffers add 2.7 GiB, graphs and activations some more, and the rest is the trainer's.
  kv_cache_memory_bytes: 25769803776 # 24 GiB
