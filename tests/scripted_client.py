"""A stand-in for a client, whose samples are scripted, so that a real gateway runs with no engine."""

import asyncio
import itertools
import tempfile
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

from transformers import LlamaConfig

from rollout import Trajectory
from rollout.client.feed import TokenChunk
from rollout.client.job import Job
from rollout.prompts.codec import Codec
from tests.unit.test_sessions import codec_with_ends
from tests.unit.test_templates import ids_of, text_of


class ScriptedJob(Job):
    """Its feed has just the chunks that the script asks for."""

    def __init__(self, samples, sizes, before_end):
        super().__init__(len(samples), lambda job: None)
        self._sizes, self._before_end = sizes, before_end
        for slot, sample in enumerate(samples):
            self._put(slot, sample)

    async def tokens(self):
        for slot, sample in enumerate(self.result()):
            start, count, sizes = 0, len(sample.token_ids), itertools.cycle(self._sizes)
            while start < count:
                ids = sample.token_ids[start : start + next(sizes)]
                numbers, is_last = [-1.0] * len(ids), start + len(ids) == count
                if is_last and self._before_end:
                    await asyncio.to_thread(self._before_end)
                lists = ids, numbers, [0] * len(ids), numbers, [], []
                yield TokenChunk(0, slot, slot, start, *lists, sample if is_last else None)
                start += len(ids)


class ScriptedClient:
    """Its model has one of TRL's templates, and writes `reply` and then `<eos>`, in chunks of `sizes` tokens."""

    def __init__(self, template):
        model = vars(codec_with_ends(template).model) | {
            "dtype": "float32",
            "quantization": None,
            "sampler": None,
        }
        self.codec = codec = Codec(SimpleNamespace(**model), 1 << 20)
        self.reply, self.sizes, self.before_end = "", [1], None
        with tempfile.TemporaryDirectory() as folder:
            codec.tokenizer.save_pretrained(folder)
            shape = {"vocab_size": codec.model.vocab_size, "max_position_embeddings": 1 << 16}
            LlamaConfig(architectures=["LlamaForCausalLM"], **shape).save_pretrained(folder)
            codec.model.files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        config = SimpleNamespace(model="policy", engine_args={}, thinking_markers=("<think>", "</think>"))
        service = SimpleNamespace(codec=codec, model=codec.model, launch=SimpleNamespace(config=config))
        self._loop = SimpleNamespace(
            service=service,
            submit=self._submit,
            adapters=list,
            end_run=lambda run: None,
            reporting=nullcontext,
        )

    def _submit(self, requests, **_):
        samples = [self._sample(request) for request in requests for _ in range(request.sampling.n)]
        return ScriptedJob(samples, self.sizes, self.before_end)

    def _sample(self, request):
        whole = ids_of(self.codec, self.reply + "<eos>")
        ids, stop = whole[: request.max_tokens], None
        for count in range(1, len(ids) + 1) if request.sampling.stop else ():
            text = text_of(self.codec, ids[:count])
            if stop := next((each for each in request.sampling.stop if each in text), None):
                ids = ids[:count]
                break
        reason, logprobs = "stop" if stop or ids == whole else "length", [-1.0] * len(ids)
        fields = {"sampling": request.sampling, "stop_string": stop, "untruncated_logprobs": logprobs}
        return Trajectory(request.prompt_ids, ids, logprobs, [0] * len(ids), "", reason, **fields)
