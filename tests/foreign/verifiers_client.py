"""verifiers' training client, which samples after each folder of weights has been announced as prime-rl does it.

python -m tests.foreign.verifiers_client URL MODEL FOLDER WEIGHTS...
"""

import asyncio
import json
import sys
from pathlib import Path

import httpx
from verifiers.v1.clients.train import TrainClient
from verifiers.v1.configs.client import TrainClientConfig
from verifiers.v1.dialects import ChatDialect
from verifiers.v1.types import SamplingConfig


async def sample(client, model, word, step):
    body = {"model": model, "messages": [{"role": "user", "content": word}]}
    sampling = SamplingConfig(max_tokens=12, temperature=0.8, top_k=16, cache_salt=str(step))
    tokens = (await client.get_response(ChatDialect(), body, sampling, session_id=f"{word}-{step}")).tokens
    assert tokens.sampling_mask is not None
    return tokens.completion_ids, tokens.completion_logprobs


async def main(url, model, weights):
    client, samples = TrainClient(TrainClientConfig(base_url=f"{url}/v1", api_key_var="NO_KEY")), []
    async with httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as admin:
        for step, path in enumerate(weights):
            (await admin.post("/pause", params={"mode": "keep", "clear_cache": "false"})).raise_for_status()
            (await admin.post("/update_weights", json={"weight_dir": path})).raise_for_status()
            (await admin.post("/resume")).raise_for_status()
            samples += await asyncio.gather(*(sample(client, model, word, step) for word in "abcd"))
    await client.close()
    return samples


if __name__ == "__main__":
    url, model, folder, *weights = sys.argv[1:]
    Path(folder, "samples.json").write_text(json.dumps(asyncio.run(main(url, model, weights))))
