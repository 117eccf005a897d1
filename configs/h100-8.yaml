# One node of eight H100s: four for the trainer, beside two TP=2 engines. Not run on a GPU.
model: Qwen/Qwen3-8B
engines: 2
tensor_parallel: 2
trainer_gpus: 4
device: cuda
dtype: bfloat16
max_model_len: 8192
sync:
  transport: nccl
  staging: device
  bucket_mb: 256
  keep_dir: /dev/shm
