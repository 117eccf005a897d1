# Qwen3-235B-A22B on twenty nodes of eight H100s: sixteen for the trainer, beside two engines of two nodes each.
# Not run on a GPU. Each node is a pipeline stage, so only hidden states cross the network. A rank holds 29 GB of
# weights, and stages as much in host memory.
model: Qwen/Qwen3-235B-A22B
engines: 2
tensor_parallel: 8
pipeline_parallel: 2
nodes_per_engine: 2
expert_parallel: true
trainer_gpus: 128
device: cuda
dtype: bfloat16
max_model_len: 32768
sync:
  transport: nccl
  staging: host
  rolling: true
  bucket_mb: 512
  timeout_s: 600
recovery:
  start_timeout_s: 7200
  wait_for_nodes_s: 900
