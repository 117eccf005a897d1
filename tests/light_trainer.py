"""What a trainer with the light install does. Tests run these functions in a process that has no vLLM."""

import contextlib
import copy
import importlib
import pickle
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from unittest import TestCase

import psutil
import ray
import torch
import transformers
from safetensors.torch import load_file

from rollout import (
    RolloutClient,
    RolloutService,
    Sampling,
    ServiceConfig,
    ServiceError,
    cli,
    cluster,
    load_trajectories,
    save_trajectories,
)
from rollout.alignment import audit
from rollout.client.client import service_info
from rollout.models.pretrained import load_language_model
from rollout.sources import WeightSource
from tests import tiny
from tests.families import FAMILIES
from tests.trainers import export_of
from tests.waiting import until
from trainer_bridge import TrainerBridge, packed_batch, token_logprobs

CHAT = [{"role": "user", "content": "Name a colour."}]
SHORT = Sampling(n=2, max_tokens=8, ignore_eos=True)


def train(name, address, kind):
    """Use each part of the client and the bridge, and audit every sample."""
    assert find_spec("vllm") is None
    client, tokenizer = RolloutClient.connect(name, address), tiny.make_tokenizer()
    with tempfile.TemporaryDirectory() as scratch:
        folder, weights = Path(scratch), {}
        tiny.save_model(folder / "trained", seed=11, kind=kind)
        model = load_language_model(folder / "trained")
        with TrainerBridge(client, model) as bridge:
            whole = bridge.sync(mode="staged")
            bridge.snapshot(weights.setdefault(whole.version, str(folder / "snapshot")))
            samples = client.generate(["Once upon a time", CHAT], SHORT)
            assert samples[-1].prompt_ids == tokenizer.apply_chat_template(
                CHAT, add_generation_prompt=True, return_dict=False
            )
            samples += client.generate(["Pick"], Sampling(choice=["red", "green"]))

            for parameter in model.parameters():
                parameter.data.view(-1)[::500] += 0.05
            delta = bridge.sync()
        assert whole.mode == "staged" and 0 < delta.sent_bytes < whole.sent_bytes / 10

        with TrainerBridge(client, export_of(model, seed=1)) as bridge:
            assert bridge.sync().digest == delta.digest
            model.model.norm.weight.data[0] += 0.5
            exported = bridge.sync()
        weights[exported.version] = model
        assert exported.digest != delta.digest and exported.sent_bytes < whole.sent_bytes / 10

        with client.stream([[5, 6, 7], "a text"], SHORT) as stream:
            fresh = [sample for group in stream for sample in group]
        episode = client.episode(CHAT, max_tokens=128)
        episode.generate(Sampling(max_tokens=4, ignore_eos=True))
        episode.observe({"role": "user", "content": "Another."})
        episode.generate(Sampling(max_tokens=4, ignore_eos=True))
        fresh.append(episode.trajectory())
        assert len(fresh) == 5 and len(fresh[-1].turns) == 2
        batch = packed_batch(fresh)
        logprobs = token_logprobs(model, batch)
        torch.testing.assert_close(logprobs.detach(), batch.untruncated_logprobs, atol=1e-3, rtol=0)
        logprobs.sum().backward()

        bridged = tiny.with_lora(copy.deepcopy(model), target_modules=["q_proj", "v_proj"])
        with TrainerBridge(client, bridged, adapter="light") as bridge:
            weights[bridge.sync().version] = bridged
        samples += fresh + client.generate([CHAT], Sampling(max_tokens=8, adapter="light"))
        client.remove_adapter("light")

        save_trajectories(folder / "samples.parquet", samples)
        loaded = load_trajectories(folder / "samples.parquet")
        assert [each.token_ids for each in loaded] == [each.token_ids for each in samples]
        assert [each.error for each in loaded] == [None] * 11
        assert {version for each in loaded for version in each.versions} - {-1} == weights.keys()
        report = audit(loaded, weights, tokenizer=tokenizer)
        assert report.ok, report.summary()


def lack_vllm(config):
    """Whatever needs vLLM says so, and says what to do."""
    raises = TestCase().assertRaisesRegex  # a trainer's environment has no pytest
    cure = r"needs vLLM, and the environment at .* has none\. Run it in an environment with the full install"
    with raises(ServiceError, f"starting a service {cure}"):
        RolloutService.start(ServiceConfig.load(config))
    with raises(ImportError, f"the gateway {cure}"):
        importlib.import_module("rollout.gateway")
    for command in (["up", config], ["doctor"], ["verify", config], ["report", config], ["demo"]):
        with raises(ServiceError, f"`rollout {command[0]}` {cure}"):
            cli.build()(command, standalone_mode=False)
    print("transformers", transformers.__version__)


@contextlib.contextmanager
def joined_by(service_command, config):
    """A cluster of this environment, which the service joins from its own. It gives the options that name it."""
    cluster.start_private(num_cpus=4)
    try:
        there = ["--address", cluster.address()]
        subprocess.run([service_command, "up", config, *there], check=True)
        yield there
        subprocess.run([Path(sys.executable).with_name("rollout"), "down", *there], check=True)
    finally:
        cluster.stop_private()


class Worker:
    """A trainer's Ray actor, which syncs from an export as verl's do."""

    def __init__(self, name):
        self.client, self.model = RolloutClient.connect(name), tiny.make_model(12)
        self.bridge = TrainerBridge(self.client, export_of(self.model))

    async def step(self):
        assert find_spec("vllm") is None
        self.model.model.norm.weight.data[0] += 0.5
        version = self.bridge.sync().version
        samples = await self.client.agenerate([CHAT], SHORT)
        report = audit(samples, {version: self.model})
        assert report.ok, report.summary()
        return version

    def lose_the_engines_core(self):
        """vLLM then raises errors of its own classes, which this process could not unpickle."""
        version, (engine,) = self.client.version, self.client.status().engines
        job = self.client.submit([CHAT], Sampling(n=16, max_tokens=400, ignore_eos=True))
        until(lambda: self.client.status().engines[0].active_requests)
        assert not job.done()
        cluster.kill(psutil.Process(engine.pid).children(recursive=True))
        samples = job.result()
        assert {(each.error, len(each.token_ids)) for each in samples} == {(None, 400)}
        assert self.client.status().engines[0].pid != engine.pid
        report = audit(samples, {version: self.model})
        assert report.ok, report.summary()


def train_in_an_actor(service_command, config, name):
    with joined_by(service_command, config):
        worker = ray.remote(Worker).remote(name)
        print("versions", [ray.get(worker.step.remote()) for _ in range(2)])


def recover_beside_verl(service_command, config, name):
    """The processes that replace the service's first ones need its environment too."""
    importlib.import_module("verl")
    with joined_by(service_command, config) as there:
        worker = ray.remote(Worker).remote(name)
        ray.get(worker.step.remote())
        ray.kill(service_info(RolloutClient.connect(name)).controller.actor, no_restart=False)
        ray.get(worker.lose_the_engines_core.remote())
        print("version", ray.get(worker.step.remote()))
        subprocess.run([service_command, "doctor", *there], check=True)


def save_configs(root):
    """This transformers cannot read every config that a later one writes."""
    for name, family in FAMILIES.items():
        config = getattr(transformers, family.architecture).config_class(**copy.deepcopy(family.settings))
        config.save_pretrained(Path(root, name))


def convert(folders):
    """Each folder has a checkpoint, and the layout that a service's transformers found in it."""
    for folder in map(Path, folders):
        layout = pickle.loads((folder / "layout").read_bytes())
        stored = load_file(folder / "model.safetensors")
        model = load_language_model(folder, towers=True, dtype=torch.bfloat16)
        sent = dict(WeightSource(model, layout).tensors())
        wanted = {spec.name: stored[spec.name] for spec in layout.tensors}
        torch.testing.assert_close(sent, wanted, atol=0, rtol=0, check_dtype=False, msg=folder.name)
        print(folder.name)
