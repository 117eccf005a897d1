"""SkyRL's own client and sender, called in the order of its trainer. The weights move by noise, with no loss.

python -m tests.foreign.skyrl_client URL MODEL FOLDER [ADAPTER...]
"""

import asyncio
import json
import sys
from pathlib import Path

import torch
from skyrl.backends.skyrl_train.inference_servers.engine_utils import get_vllm_sampling_params
from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import RemoteInferenceClient
from skyrl.backends.skyrl_train.weight_sync import weight_senders
from skyrl.backends.skyrl_train.weight_sync.sources import FsdpWeightSource
from skyrl.train.config.config import InferenceEngineConfig, SamplingParams
from transformers import AutoModelForCausalLM

from tests.foreign import stand_ins

# SkyRL's chunks are at least 1 GiB. A model in one chunk is packed alike by every vLLM.
weight_senders.DEFAULT_PACKED_BUFFER_SIZE_BYTES = 20_000


async def sample(client, model=None):
    prompts = await client.tokenize(["one", "the other", "a third", "the last"])
    params = get_vllm_sampling_params(SamplingParams(max_generate_length=12, temperature=0.8))
    batch = {"prompt_token_ids": prompts, "sampling_params": params, "session_ids": list("abcd")}
    output = await client.generate(batch | {"cache_salt": str(client.weight_version)}, model)
    await client.finish_session("a")
    return list(zip(output["response_ids"], output["response_logprobs"], strict=True))


async def main(url, name, folder, *adapters):
    model, samples = AutoModelForCausalLM.from_pretrained(name), []
    async with RemoteInferenceClient(url, [url], 1, model_name=name) as client:
        sender = weight_senders.build_trainer_engine(
            ie_cfg=InferenceEngineConfig(model_dtype="float32", weight_transfer_threshold_cuda_ipc_GB=0),
            colocate_all=False,
            rank=0,
            inference_world_size=(await client.get_world_size())[0],
            source_factory=lambda dtype, _: FsdpWeightSource(model, dtype),
            draft_source_factory=None,
            server_urls=[url],
            data_parallel_size=1,
        )
        for step in range(3):
            for weight in model.parameters():
                weight.data += 0.02 * torch.randn_like(weight)
            model.save_pretrained(Path(folder, str(step)))
            await client.pause_generation()
            await asyncio.gather(client.reset_prefix_cache(True), asyncio.to_thread(sender.send_weights))
            await client.resume_generation()
            client.increment_weight_version()
            samples += await sample(client)
        weight_senders.teardown_engine(sender)
        for adapter in adapters:
            await client.load_lora_adapter("skyrl-lora", adapter)
            samples += await sample(client, "skyrl-lora")
        await client.unload_lora_adapter("skyrl-lora")
    return samples


if __name__ == "__main__":
    with stand_ins.for_vllm():
        Path(sys.argv[3], "samples.json").write_text(json.dumps(asyncio.run(main(*sys.argv[1:]))))
    assert stand_ins.mismatches == []
