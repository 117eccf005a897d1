"""A running service, with a record of which weights each version has, so that any sample can be audited."""

import contextlib
import copy
import itertools

import ray

from rollout import RolloutService, Sampling, ServiceConfig
from rollout.alignment import audit
from rollout.client.client import service_info
from rollout.controller.actor import Controller
from rollout.engine.actor import EngineActor
from rollout.models.pretrained import load_language_model
from tests import tiny
from tests.waiting import until
from trainer_bridge import TrainerBridge

LONG = Sampling(max_tokens=96, ignore_eos=True, seed=7)
_seeds = itertools.count(1000)


def prompts(count, length=8):
    return [[4 + (31 * i + 7 * j + i * j) % 250 for j in range(length)] for i in range(count)]


def fresh_model(kind="llama", **overrides):
    """Weights that no engine has seen, so that a sync which does nothing is caught."""
    return tiny.make_model(next(_seeds), kind, **overrides)


def assert_same_draws(samples, expected, weights, **options):
    """Seeded samples repeat, up to a near tie that the rounding of another batch decides the other way.

    A shared service's weights depend on the order of the tests, so any of them can meet such a tie. The audit
    replays each draw, and only at a tie do two different tokens both win theirs.
    """
    for sample, other in zip(samples, expected, strict=True):
        if sample.token_ids != other.token_ids:
            assert (sample.prompt_ids, sample.seed) == (other.prompt_ids, other.seed)
            assert any(a != b for a, b in zip(sample.token_ids, other.token_ids, strict=False))
            same = dict.fromkeys([*sample.versions, *other.versions], weights[other.versions[0]])
            report = audit([sample, other], same, **options)
            missed = {t.detail.split()[0] for t in report.tests if t.name in ("replayed draws", "cut")}
            assert report.ok and missed == {"0"}, report.summary()  # a pass alone allows a few


@contextlib.contextmanager
def diverged(rig):
    """Within the block the weights are finite and the logits overflow, so every sample fails at its first token."""
    model, before = fresh_model(), rig.base
    model.model.norm.weight.data.fill_(3e38)
    rig.sync(model)
    try:
        yield
    finally:
        rig.sync(load_language_model(before) if isinstance(before, str) else before)


class Rig:
    def __init__(self, folder, engine_class=None, **settings):
        self.config = ServiceConfig(
            model=folder,
            max_model_len=512,
            cpu_threads=1,
            sync={"bucket_mb": 0.04, "timeout_s": 8},
            recovery={"stall_timeout_s": 20, "client_timeout_s": 6},
            engine_args={"max_num_seqs": 32, "kv_cache_memory_bytes": 1 << 26},
        ).replace(**settings)
        self.service = RolloutService._start(self.config, drills=True, engine_class=engine_class)
        self.client = self.service.client()
        self.weights, self.base = {0: folder}, folder
        self.tokenizer = tiny.make_tokenizer()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.service.close()

    def sync(self, model=None, reference=None, *, transform=None, draft=None, **options):
        """Push new weights through a new bridge."""
        model = fresh_model() if model is None else model
        with TrainerBridge(self.client, model, transform=transform, draft=draft) as bridge:
            report = bridge.sync(**options)
        self.weights[report.version] = self.base = model if reference is None else reference
        return report

    def adapter(self, **settings):
        """A PEFT model on the served base, whose adapter no engine has seen."""
        base = load_language_model(self.base) if isinstance(self.base, str) else copy.deepcopy(self.base)
        return tiny.with_lora(base, next(_seeds), **settings)

    def push(self, name, model=None, **options):
        """Push an adapter through a new bridge."""
        model = self.adapter() if model is None else model
        with TrainerBridge(self.client, model, adapter=name) as bridge:
            report = bridge.sync(**options)
        self.weights[report.version] = model
        return report

    def hold(self, batch, sampling=LONG, tokens=3):
        """A job paused when each sample has `tokens`, so that what a test does next surely lands inside it."""
        self.client.pause()
        job = self.client.submit(batch, sampling)
        until(lambda: self.active() == len(job))
        samples = [
            s
            for connection in self.client._loop._dispatcher.connections.values()
            for s in connection.samples.values()
        ]
        while min(len(sample.columns) for sample in samples if sample.job is job) < tokens:
            assert not job.done(), [sample.error for sample in job.result()]
            self.step()
        assert not job.done()
        return job

    def step(self):
        """Let paused engines run for a step or two."""

        async def resume_and_pause(updater):
            async with updater.pause._lock:
                await updater._core.resume()
                await updater._core.pause(False)

        controller = service_info(self.client).controller
        ray.get(controller.on_engines(EngineActor.update, resume_and_pause, (), {}))
        self.client.pause()  # it returns once the client has the tokens

    def active(self):
        return sum(engine.active_requests for engine in self.client.status().engines)

    def total(self, counter):
        return service_info(self.client).controller.totals()[counter]

    def handles(self):
        view = service_info(self.client).controller.call(Controller.watch, None)
        return {engine: route.handle for engine, route in view.engines.items()}

    def drill(self, *call):
        return ray.get(service_info(self.client).controller.on_engines(EngineActor.drill, *call))

    def for_one_test(self):
        """A fixture's body for a shared service: whole when the test begins, and not left paused."""
        self.wait_until_serving()
        yield self
        self.client.resume()

    def wait_until_serving(self):
        def serving():
            status = self.client.status()
            wanted = [("serving", status.version)] * status.target_engines
            return [(engine.state, engine.version) for engine in status.engines] == wanted

        until(serving, timeout=300)

    def assert_sound(self, trajectories, **options):
        assert [t.error for t in trajectories] == [None] * len(trajectories)
        report = audit(trajectories, self.weights, tokenizer=self.tokenizer, **options)
        assert report.ok, report.summary()
        return report

    def assert_same_draws(self, samples, expected):
        assert_same_draws(samples, expected, self.weights, tokenizer=self.tokenizer)

    def assert_serves(self, version):
        """Every engine generates, and with exactly the weights of `version`."""
        self.wait_until_serving()
        samples = self.client.generate(prompts(4), Sampling(max_tokens=6, ignore_eos=True))
        assert {v for t in samples for v in t.versions} == {version}
        self.assert_sound(samples)
