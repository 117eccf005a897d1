"""The fleet as one vLLM server, for a trainer that was written for `vllm serve`.

trainer ── HTTP ──▶ app ──▶ admission ──▶ apis, engine ──▶ the client ──▶ engines
        ── NCCL ──▶ broadcast ──▶ update ──▶ relay ──▶ a bridge ────────▶ engines
"""
