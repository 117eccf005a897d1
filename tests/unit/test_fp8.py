"""The FP8 quantiser, whole and in shards."""

import itertools
import random
from unittest import mock

import pytest
import torch

from rollout import ConfigError, InputError
from rollout.engine import support
from rollout.models.fp8 import SCALE, Fp8
from rollout.models.layout import Layout, TensorSpec
from rollout.sources import WeightSource
from rollout.sources.quantised import QuantisingSource
from rollout.weights.sharding import slices, tiles

NAME = "model.layers.0.mlp.experts.down_proj"


def bits(tensor):
    return tensor.contiguous().view(torch.uint8)


@pytest.mark.parametrize("scheme", [Fp8(), Fp8(powers_of_two=True)], ids=str)
def test_each_block_is_scaled_to_the_range_of_e4m3(scheme):
    weight = torch.randn(200, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    weight[:128, 128:] *= 1000
    weight[128:, :128] = 0
    values, scales = scheme.quantise(weight)
    assert scales.shape == scheme.grid(weight.shape) == (2, 2) and Fp8.parse(str(scheme)) == scheme
    for row, col in ((0, 0), (0, 1), (1, 1)):
        block = slice(128 * row, 128 * row + 128), slice(128 * col, 128 * col + 128)
        peak = weight[block].abs().max().item() / scales[row, col].item()
        assert 224 < peak <= 448 if scheme.powers_of_two else peak == pytest.approx(448)
    torch.testing.assert_close(scheme.dequantise(values, scales), weight.float(), rtol=1 / 16, atol=0.02)
    assert not values[128:, :128].float().any() and (scales > 0).all()
    assert scales.log2().frac().eq(0).all() == scheme.powers_of_two
    # A trainer that loaded it as bfloat16 gives the same values back.
    loaded = scheme.dequantise(values, scales).bfloat16()
    assert scheme.dequantise(*scheme.quantise(loaded)).bfloat16().equal(loaded)


@pytest.mark.parametrize("scheme", [Fp8(), Fp8(powers_of_two=True)], ids=str)
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_weight_that_is_not_finite_stays_so(scheme, bad):
    assert not scheme.quantise(torch.full((4, 4), bad))[1].isfinite().any()


@pytest.mark.parametrize("seed", range(40))
def test_ranks_that_cut_blocks_give_the_bits_of_the_whole(seed):
    rng, scheme = random.Random(seed), Fp8((4, 8), bool(seed % 2))
    shape = (3, rng.randint(1, 17), rng.randint(1, 30))
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    specs = TensorSpec(NAME, shape, "float8_e4m3fn"), TensorSpec(NAME + SCALE, scheme.grid(shape), "float32")
    cuts = [
        itertools.pairwise(sorted({0, size, *rng.choices(range(size), k=rng.randrange(4))})) for size in shape
    ]
    ranks = {
        QuantisingSource({NAME: weight}, Layout(specs, fp8=scheme)): box for box in itertools.product(*cuts)
    }
    whole, sent = dict(zip((NAME, NAME + SCALE), scheme.quantise(weight), strict=True)), []
    with (
        mock.patch.object(WeightSource, "find_shards", lambda self, *_: [(NAME, ranks[self])]),
        mock.patch.object(
            WeightSource, "shards", lambda self: [(NAME, ranks[self], weight[slices(ranks[self])])]
        ),
    ):
        found = []
        for rank in ranks:
            rank.confer(lambda measure: found.append(measure()) or [])
        for rank in ranks:
            rank.confer(lambda _: found)
            sent += (own := list(rank.shards()))
            assert [each[:2] for each in own] == rank.find_shards(True)
    assert all(bits(part).equal(bits(whole[name][slices(box)])) for name, box, part in sent)
    assert all(tiles([box for name, box, _ in sent if name == spec.name], spec.shape) for spec in specs)


def test_a_layer_is_quantised_whole_or_not_at_all_and_routers_never():
    shapes = {"self_attn.q_proj": (256, 128), "self_attn.k_proj": (64, 128), "mlp.gate": (128, 128)}
    shapes |= {"mlp.experts.0.up_proj": (128, 128), "mlp.shared_expert.down_proj": (128, 256)}
    chosen = Fp8().choose({f"model.layers.3.{name}.weight": shape for name, shape in shapes.items()})
    assert chosen == {f"model.layers.3.{name}.weight" for name in list(shapes)[3:]}


def test_other_schemes_are_refused():
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    support.check_config_file({"quantization_config": scheme})
    specs = TensorSpec("w", (256, 128), "float8_e4m3fn"), TensorSpec("w" + SCALE, (1, 1), "float32")
    with pytest.raises(ConfigError, match="w does not have one scale for each block"):
        support.check_layout(Layout(specs, fp8=Fp8()))
    with pytest.raises(InputError, match="unknown quantization 'int4'"):
        Fp8.parse("int4")
