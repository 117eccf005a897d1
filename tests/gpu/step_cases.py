"""What we add to a decoding step, on any device and without vLLM: untruncated logprobs, and an adapter's load."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rollout.engine.worker.adapter_plan import CopyPlan
from rollout.weights import adapter_format
from scheduler_ext.protocol import TOP_LOGPROBS, UNTRUNCATED
from scheduler_ext.worker import details


class Calls(TorchDispatchMode):
    """Notes torch's calls, other than views, with the largest tensor that each is given."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view:
            self.sizes.append(max((each.numel() for each in args if torch.is_tensor(each)), default=0))
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def no_host_sync(device):
    if device == "cpu":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def read_step(logits, wanted, tokens):
    """`wanted` has a temperature and a number of top logprobs for some of the rows."""
    rows = np.arange(len(logits))
    batch = SimpleNamespace(
        cu_num_logits_np=np.arange(len(logits) + 1), idx_mapping_np=rows, req_ids=rows.tolist()
    )
    reading = details._Reading(batch, {row: details._Wanted(*each, False) for row, each in wanted.items()})
    reading.read_raw(logits)
    return reading.finish(tokens)


class LogprobCases:
    device: str
    dtypes = (torch.float32, torch.bfloat16)

    @pytest.mark.parametrize("width", [7, 20_001])
    def test_untruncated_logprobs_are_those_of_a_softmax_and_need_no_host_sync(self, width):
        scores = 5 * torch.randn(5, width + 9, generator=torch.Generator().manual_seed(width))
        scores[3, : width - 2] = -torch.inf
        wanted, tokens = {0: (1.0, 0), 2: (0.7, 3), 3: (2.0, 0), 4: (0.05, 2)}, torch.full((5,), width - 1)
        for dtype in self.dtypes:
            logits, on_device = scores.to(self.device, dtype)[:, :width], tokens.to(self.device)
            read_step(logits, wanted, on_device)  # compiles the kernel
            with no_host_sync(self.device):
                found = read_step(logits, wanted, on_device)
            exact = logits.cpu().double()  # and waits for the copies
            for row, (temperature, top) in wanted.items():
                expected, note = (exact[row] / temperature).log_softmax(-1), found.note(row, 1)
                assert note[UNTRUNCATED] == pytest.approx([expected[-1].item()], rel=1e-5, abs=1e-4)
                if top:
                    (ids,), (logprobs,) = note[TOP_LOGPROBS]
                    assert logprobs == pytest.approx(expected.topk(top).values.tolist(), rel=1e-5, abs=1e-4)
                    assert logprobs == pytest.approx(expected[ids].tolist(), rel=1e-5, abs=1e-4)


class SecondRank:
    """`LoraLayers` on the second of two ranks, with two slots. It takes half of each up factor."""

    def __init__(self, header, device):
        self.device = torch.empty(0, device=device).device
        zeros = {"dtype": torch.bfloat16, "device": device}
        self.slots = {
            layer.name: (torch.zeros(2, 1, 16, 48, **zeros), torch.zeros(2, 1, 40, 16, **zeros))
            for layer in header.layers
        }

    def find(self, layer):
        return layer, 0

    def set_first_slot(self, module, factors):
        (down, up), (downs, ups) = factors[0], self.slots[module]
        downs[0, 0, : len(down)].copy_(down)
        ups[0, 0, :, : len(down)].copy_(up[40:])


class AdapterCases:
    device: str

    def test_a_slot_is_loaded_and_read_back_in_a_few_calls_whatever_the_number_of_layers(self):
        header = adapter_format.Header(
            "bfloat16", tuple(adapter_format.Layer(f"layer.{i}", 5, 48, 80) for i in range(200))
        )
        values = torch.randn(200, 5 * (48 + 80), generator=torch.Generator().manual_seed(0)).bfloat16()
        head = torch.frombuffer(bytearray(header.encode()), dtype=torch.uint8)
        adapter, layers = (
            torch.cat([head, values.view(torch.uint8).flatten()]),
            SecondRank(header, self.device),
        )
        plan = CopyPlan(header.encode(), layers)
        sums = plan.checksums(adapter)
        assert plan.load(adapter, sums, 1) is None
        for (downs, ups), own in zip(layers.slots.values(), values, strict=True):
            assert downs[1, 0, :5].cpu().equal(own[:240].view(5, 48))
            assert ups[1, 0, :, :5].cpu().equal(own[240:].view(80, 5)[40:])
            assert not any(each.any() for each in (downs[0], ups[0], downs[1, 0, 5:], ups[1, 0, :, 5:]))
        adapter[-1] ^= 1
        with Calls() as calls:
            assert plan.load(adapter, sums, 1) == "layer.199"
        assert len(calls.sizes) <= 3
