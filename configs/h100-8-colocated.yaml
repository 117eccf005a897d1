# One node of eight H100s, on all of which the trainer and four TP=2 engines take turns. Not run on a GPU.
# NCCL refuses two ranks on one GPU, so weights travel by CUDA IPC.
model: Qwen/Qwen3-8B
engines: 4
tensor_parallel: 2
colocate: true
device: cuda
dtype: bfloat16
max_model_len: 8192
sync:
  bucket_mb: 256
  delta: false # within a node, sending everything is quicker than looking for what changed
  keep_dir: /dev/shm
engine_args:
  # While the engines are awake. The rest holds the trainer's FSDP2 shards and Adam's state, 16 GB on each GPU.
  gpu_memory_utilization: 0.6
