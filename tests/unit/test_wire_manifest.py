"""The pure parts of the wire: geometry, routes, checksums and manifests."""

import itertools
import math
import pickle
import random
import subprocess
import sys

import pytest
import torch

from rollout.engine.worker.steps import _in_batches
from rollout.errors import WeightsError
from rollout.models.layout import TensorSpec
from rollout.protocol.manifest import WeightManifest, itemsize
from rollout.weights import buffers
from rollout.weights.plan import ALIGN, Schedule, SourceSlice, buffer_size, plan_transfer
from rollout.weights.sender import whole_blocks
from rollout.weights.sharding import EngineSharding, blocks_of, rects_of, slices, tiles, whole
from rollout.weights.tensors import refuse_unless_finite
from tests.gpu import cases, step_cases
from tests.gpu.rig import SPECS, masters

SEEDS = pytest.mark.parametrize("seed", range(30))
DTYPES = ["float32", "bfloat16", "float8_e4m3fn", "int64", "bool"]


def random_shape(chance):
    return tuple(chance.choice([0, 1, 2, 3, 7, 12, 12, 20]) for _ in range(chance.randint(0, 3)))


class TestChecksums(cases.ChecksumCases):
    device = "cpu"


class TestStep(step_cases.LogprobCases, step_cases.AdapterCases):
    device = "cpu"


class TestTables(cases.TableCases):
    device = "cpu"


@SEEDS
def test_a_boxs_blocks_are_its_rectangles_of_the_tensors_matrix(seed):
    chance = random.Random(seed)
    shape = (*random_shape(chance), chance.randint(1, 5))
    tensor, boxes = torch.arange(math.prod(shape)).view(shape), cases.random_boxes(chance, shape, 5)
    matrix = tensor.view(-1, shape[-1])
    for box in boxes:
        rects, blocks = rects_of(box, shape), blocks_of(tensor[slices(box)], box, shape)
        for (row, rows, col, cols), block in zip(rects, blocks, strict=True):
            assert block.equal(matrix[row : row + rows, col : col + cols])
    assert tiles(boxes, shape)
    for box in filter(lambda box: rects_of(box, shape), boxes):
        assert not tiles([*boxes, box], shape) and not tiles([b for b in boxes if b != box], shape)


@SEEDS
def test_a_route_brings_each_element_once_and_fits_the_reserved_memory(seed):
    chance = random.Random(seed)
    specs = [TensorSpec(f"t{i}", random_shape(chance), chance.choice(DTYPES)) for i in range(8)]
    sharding = EngineSharding.divide(specs, cases.random_layout(chance, specs, chance.randint(1, 4)))
    source_slices = [
        [
            SourceSlice(i, rect)
            for i, s in enumerate(specs)
            for box in own[s.name]
            for rect in rects_of(box, s.shape)
        ]
        for own in cases.random_layout(chance, specs, chance.randint(1, 5))
    ]
    bucket = chance.choice([1, 100, 4000, 1 << 26])
    route = plan_transfer(sharding, source_slices, bucket)
    assert EngineSharding.decode(sharding.encode()) == sharding
    for rank, schedule in enumerate(route.receivers):
        assert Schedule.decode(schedule.encode()) == schedule and schedule.nbytes <= buffers.staging_bytes(
            sharding, rank
        )
        cells = [
            (p.target_slice, *cell)
            for each in schedule.rounds
            for p in each.pieces
            for cell in itertools.product(
                range(p.rect.row, p.rect.row + p.rect.rows), range(p.rect.col, p.rect.col + p.rect.cols)
            )
        ]
        assert (
            len(cells)
            == len(set(cells))
            == sum(sharding.target_slices[i].rect.size for i in sharding.spans[rank])
        )
    for schedule in (*route.senders, *route.receivers):
        assert schedule.largest <= buffer_size(bucket)
        for pieces, sizes in schedule.rounds:
            spans = sorted((p.start, p.start + p.rect.size * itemsize(specs[p.tensor].dtype)) for p in pieces)
            assert all(start % ALIGN == 0 and stop <= sum(sizes) for start, stop in spans)
            assert all(one[1] <= other[0] for one, other in itertools.pairwise(spans))
    for schedule in route.senders:
        order = [piece.source_slice for each in schedule.rounds for piece in each.pieces]
        assert order == sorted(order)


def test_ranks_whose_boxes_do_not_add_up_get_the_whole_tensor_and_one_that_nobody_wants_is_still_kept():
    specs = [TensorSpec("overlapping", (4,), "float32"), TensorSpec("unwanted", (4,), "float32")]
    sharding = EngineSharding.divide(specs, [{"overlapping": [((0, 3),)]}, {"overlapping": [((2, 4),)]}])
    assert sharding.boxes == (((whole((4,)),), ()), ((whole((4,)),), (whole((4,)),)))


def test_the_digest_covers_values_names_shapes_and_dtypes_but_not_their_order():
    one, other = TensorSpec("a", (4,), "float16"), TensorSpec("z", (), "float32")
    variants = [
        (one, 0),
        (one, 1),
        *(
            (one._replace(**change), 0)
            for change in ({"name": "b"}, {"shape": (2, 2)}, {"dtype": "bfloat16"})
        ),
    ]
    manifests = [WeightManifest.of({spec: value, other: 5}) for spec, value in variants]
    assert len({manifest.digest for manifest in manifests}) == len(variants)
    assert pickle.loads(pickle.dumps(manifests[0])).digest == WeightManifest.of({other: 5, one: 0}).digest


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda items: items[:-1], "expected experts next, and got nothing"),
        (lambda items: items[1:], "expected embed next, and got odd"),
        (lambda items: [*items, items[0]], "got embed after the last tensor"),
        (lambda items: [("embed", items[0][1].T), *items[1:]], r"embed has shape \[33, 3000\]"),
        (lambda items: [("embed", items[0][1].to("meta")), *items[1:]], "embed is on the meta device"),
    ],
)
def test_tensors_that_are_not_as_announced_are_refused(change, cause):
    with pytest.raises(WeightsError, match=cause):
        list(whole_blocks(SPECS, change(list(masters(0).items()))))


def test_the_test_ahead_of_a_pause_tells_an_overflow_from_a_nan():
    spec = TensorSpec("w", (100,), "float16")
    refuse_unless_finite([fine := (spec._replace(name="fine"), torch.full((100,), -6e4))])
    for value, cause in ((-7e4, "w holds .* once cast to float16$"), (math.nan, "w holds NaN or infinity$")):
        with pytest.raises(WeightsError, match=cause):
            refuse_unless_finite([fine, (spec, torch.tensor([1, value])), fine])


def test_batches_cover_every_tensor_and_pull_lazily():
    pulled = []
    source = (pulled.append(i) or (str(i), torch.empty(10**8, device="meta")) for i in range(7))
    batches = [[(name, len(pulled)) for name, _ in batch] for batch in _in_batches(source)]
    assert batches == [[("0", 1), ("1", 2), ("2", 3)], [("3", 4), ("4", 5), ("5", 6)], [("6", 7)]]


def test_a_shadow_that_would_crowd_the_host_goes_to_a_file(monkeypatch, caplog):
    monkeypatch.setattr(buffers, "host_room", lambda: 1000)
    for sharers, spilled in ((1, False), (2, True)):
        assert buffers.allocate_on_host(400, sharers).add_(1).sum() == 400
        assert ("temporary file" in caplog.text) == spilled


def test_the_wire_imports_without_the_rest_of_the_stack():
    code = (
        "import sys; sys.modules.update(dict.fromkeys('ray pydantic vllm transformers numba yaml nccl'.split()));"
        "import rollout.protocol.manifest, rollout.weights.kept_copy; assert 'torch' not in sys.modules;"
        "import rollout.weights.sender, rollout.weights.receiver, rollout.weights.kept_writer;"
        "import tests.gpu.test_wire_cuda"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
