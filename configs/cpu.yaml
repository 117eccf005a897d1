# No GPU: two real vLLM engines on the CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
engines: 2
device: cpu
dtype: float32
max_model_len: 1024
engine_args:
  max_num_seqs: 64
