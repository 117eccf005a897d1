# Four nodes of eight H100s: sixteen for the trainer, beside four TP=4 engines. Not run on a GPU.
# It stages in host memory, which leaves 16 GB more for the KV cache on each GPU.
model: Qwen/Qwen3-32B
engines: 4
tensor_parallel: 4
trainer_gpus: 16
device: cuda
dtype: bfloat16
max_model_len: 16384
sync:
  transport: nccl
  staging: host
  rolling: true
  bucket_mb: 512
  timeout_s: 300
recovery:
  wait_for_nodes_s: 900
