"""Calls the plug-in's client as verl's agent loops do. It runs in verl's environment, with verl's overrides."""

import asyncio
import sys
import tempfile
from pathlib import Path
from unittest import TestCase

import hydra
import ray
import verl
from omegaconf import OmegaConf
from ray.util.queue import Queue
from verl.workers.rollout.llm_server import LLMServerManager

from rollout import ConfigError, InputError, RolloutClient, ServiceError, load_trajectories
from rollout.models.pretrained import load_language_model
from trainer_bridge import TrainerBridge
from trainer_bridge.verl.client import ServiceClient

raises = TestCase().assertRaisesRegex
PARAMS = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "logprobs": True, "ignore_eos": True}
REFUSED = {
    "trainer.v1.trainer_mode=separate_async": "checkpoint_engine.backend=naive: set it to rollout_service",
    "data.max_response_length=200": "264 tokens, which a context of 256 would cut short",
    "actor_rollout_ref.model.lora_rank=8": "lora.merge=True",
    "actor_rollout_ref.rollout.logprobs_mode=raw_logprobs": "processed_logprobs",
    "actor_rollout_ref.rollout.quantization=fp8": "quantization",
    "actor_rollout_ref.rollout.full_determinism=True": "full_determinism",
    "actor_rollout_ref.rollout.enable_rollout_routing_replay=True": "routing_replay",
    "+actor_rollout_ref.rollout.engine_kwargs.rollout_service.nmae=x": "did you mean 'name'",
}


def compose(*more):
    with hydra.initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
        config = hydra.compose("ppo_trainer", [*sys.argv[2:], "actor_rollout_ref.rollout.nnodes=1", *more])
    OmegaConf.resolve(config)
    return config


async def labels_are_the_steps_of_the_first_and_the_last_token(client, bridge, served):
    bridge.sync(70)
    client.pause()
    request = asyncio.create_task(served.generate("a", prompt_ids=[5, 6], sampling_params=PARAMS))
    bridge.sync(80)
    client.resume()
    assert (await request).extra_fields == dict.fromkeys(
        ["global_steps", "min_global_steps", "max_global_steps"], 80
    )
    for step in range(81, 120):  # until a sync falls within a request
        request = asyncio.create_task(served.generate("a", prompt_ids=[5, 6], sampling_params=PARAMS))
        await asyncio.to_thread(bridge.sync, step)
        labels = (output := await request).extra_fields
        assert len(output.token_ids) == len(output.log_probs) == 160
        if labels["min_global_steps"] != labels["max_global_steps"]:
            assert (labels["min_global_steps"], labels["max_global_steps"]) == (step - 1, step)
            return
    raise AssertionError("no request crossed a sync")


async def a_rewritten_history_begins_another_episode(client, faults):
    with tempfile.TemporaryDirectory() as folder:
        kept = f"++actor_rollout_ref.rollout.engine_kwargs.rollout_service.trajectories={folder}"
        served = ServiceClient(
            compose("actor_rollout_ref.rollout.multi_turn.enable=True", kept), client, faults
        )

        async def agent():
            contexts, ids = [], [5, 6]
            for observed in ([7], [], None, [9]):
                output = await served.generate(
                    "b", prompt_ids=ids, sampling_params=PARAMS | {"max_tokens": 3}
                )
                contexts.append(ids + output.token_ids)
                ids = [8, 8] if observed is None else contexts[-1] + observed
            return contexts

        contexts = (await asyncio.gather(agent()))[0]  # which returns after the task's other callbacks
        served._writer.close()
        episodes = load_trajectories(served._writer.path)
    assert [each.prompt_ids + each.token_ids for each in episodes] == contexts[2:]
    assert [len(each.turns) for each in episodes] == [3, 1] and not served._episodes


async def what_would_fail_every_request_reaches_the_trainer(bridge, served, faults):
    async def fails(error, cause, **request):
        with raises(error, cause):
            await served.generate("c", **{"prompt_ids": [5], "sampling_params": PARAMS} | request)

    await fails(InputError, "image_data", image_data=[object()])
    assert "image_data" in faults.get_nowait()
    await fails(ConfigError, "bad_words", sampling_params={"bad_words": ["x"]})
    assert "bad_words" in faults.get_nowait()
    for _ in range(32):
        assert faults.empty()
        await fails(ServiceError, "1000000", prompt_ids=[1_000_000])
    assert "32 requests in a row failed" in faults.get_nowait()
    bridge.sync()
    await fails(ServiceError, "a trainer other than verl")
    assert "has no step" in faults.get_nowait()


async def main(client, bridge):
    faults = Queue()
    served = ServiceClient(compose(), client, faults)
    await labels_are_the_steps_of_the_first_and_the_last_token(client, bridge, served)
    await a_rewritten_history_begins_another_episode(client, faults)
    await what_would_fail_every_request_reaches_the_trainer(bridge, served, faults)


if __name__ == "__main__":
    ray.init()
    for override, cause in REFUSED.items():
        with raises(ConfigError, cause):
            LLMServerManager.create(config=compose(override))
    with TrainerBridge(client := RolloutClient.connect(), load_language_model(sys.argv[1])) as bridge:
        asyncio.run(main(client, bridge))
