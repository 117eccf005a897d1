# One H100, shared by the trainer and one engine. Not run on a GPU.
# NCCL refuses two ranks on one GPU, so weights travel over gloo.
model: Qwen/Qwen3-0.6B
engines: 1
device: cuda
dtype: bfloat16
max_model_len: 4096
sync:
  staging: device
engine_args:
  gpu_memory_utilization: 0.4 # the rest is the trainer's
  max_num_seqs: 256
