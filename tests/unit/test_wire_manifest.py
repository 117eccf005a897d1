import json
import pickle
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout.errors import InputError, WeightsError
from rollout.models.layout import DRAFT_PREFIX, Layout, TensorSpec
from rollout.sync import feeds
from rollout.sync.buckets import seal, unpack, verify
from rollout.sync.checksum import checksums
from rollout.sync.loader import engine_args
from rollout.sync.manifest import ALIGN, WeightManifest, cut, nbytes_of, place, span
from tests.gpu import cases
from tests.gpu.rig import BUCKET, SPECS, masters, sealed

quick = settings(derandomize=True, deadline=None, max_examples=60)
DTYPES = ["float32", "bfloat16", "float16", "float64", "float8_e4m3fn", "int64", "uint8", "bool"]
kinds = st.tuples(st.lists(st.integers(0, 12), max_size=3).map(tuple), st.sampled_from(DTYPES))
sizes = st.integers(1, 4000)


@st.composite
def spec_lists(draw):
    drawn = draw(st.lists(kinds, min_size=1, max_size=12))
    policy = draw(st.integers(0, len(drawn)))
    return [TensorSpec(f"{DRAFT_PREFIX * (i >= policy)}t{i}", *kind) for i, kind in enumerate(drawn)]


class TestSeal(cases.SealCases):
    device = "cpu"


@quick
@given(spec_lists(), sizes)
def test_buckets_hold_each_tensor_once_in_order_and_within_their_size(specs, size):
    buckets, end = cut(place(specs), size), 0
    assert [slot.spec for bucket in buckets for slot in bucket.slots] == specs
    for bucket in buckets:
        assert specs[bucket.first] == bucket.slots[0].spec
        assert bucket.nbytes <= size or len(bucket.slots) == 1
        assert {slot.spec.name.startswith(DRAFT_PREFIX) for slot in bucket.slots} == {bucket.draft}
        for slot in filter(lambda slot: slot.nbytes, bucket.slots):
            assert slot.start % ALIGN == bucket.start % ALIGN == 0
            assert max(end, bucket.start) <= slot.start < end + ALIGN
            end = slot.start + slot.nbytes
            assert end <= bucket.start + bucket.nbytes


@quick
@given(spec_lists(), sizes, st.randoms(use_true_random=False))
def test_an_engine_reserves_enough_for_its_tensors_in_any_order(specs, size, chance):
    reserved = engine_args("auto", size, Layout(tuple(specs)))["additional_config"]["rollout_weights"]
    assert reserved["buffer_bytes"] <= max(size, *map(nbytes_of, specs))
    chance.shuffle(specs)
    assert span(place(specs)) <= reserved["image_bytes"]
    assert max(bucket.nbytes for bucket in cut(place(specs), size)) <= reserved["buffer_bytes"]


@quick
@given(spec_lists(), sizes, sizes)
def test_the_kept_copy_and_digest_do_not_depend_on_the_bucket_size(specs, size, other_size):
    generator = torch.Generator().manual_seed(0)
    tensors = {name: 9 * torch.rand(shape, generator=generator) for name, shape, _ in specs}
    image = torch.zeros(span(place(specs)), dtype=torch.uint8)

    def keep(offset, data):
        image.numpy().data[offset : offset + len(data)] = data

    first = seal(specs, tensors.items(), max(size, 64), keep)
    second = seal(specs, tensors.items(), other_size)
    assert (first.digest, first.file_bytes) == (second.digest, len(image))
    for bucket in second.buckets:
        data = image[bucket.start : bucket.start + bucket.nbytes]
        verify(second, bucket, data)
        for name, view in unpack(bucket, data):
            assert torch.equal(view.double(), tensors[name].to(view.dtype).double())


@quick
@given(st.binary(max_size=80), st.binary(max_size=80))
def test_mix64_tells_different_bytes_apart(one, other):
    first, second = checksums("mix64", [torch.tensor(list(raw), dtype=torch.uint8) for raw in (one, other)])
    assert first == cases.mix64_in_python(one)
    assert (first == second) == (one == other)


def test_the_digest_covers_values_names_shapes_and_dtypes():
    zeros = torch.zeros(4)
    offers = [
        (TensorSpec("a", (4,), "float16"), zeros),
        (TensorSpec("a", (4,), "float16"), zeros + 1),
        (TensorSpec("b", (4,), "float16"), zeros),
        (TensorSpec("a", (2, 2), "float16"), zeros.view(2, 2)),
        (TensorSpec("a", (4,), "bfloat16"), zeros),
    ]
    assert len({seal([spec], [(spec.name, tensor)], BUCKET).digest for spec, tensor in offers}) == len(offers)


def test_a_shipment_travels_as_plain_data_with_its_format():
    manifest = sealed(0)
    plain = json.loads(json.dumps(manifest.to_plain()))
    for copy in (WeightManifest.from_plain(plain), pickle.loads(pickle.dumps(manifest))):
        assert (copy, copy.digest, copy.buckets) == (manifest, manifest.digest, manifest.buckets)
    with pytest.raises(WeightsError, match="format 2"):
        WeightManifest.from_plain(plain | {"format": 2})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda items: items[:-1], "expected draft::fc next, and got nothing"),
        (lambda items: items[1:], "expected embed next, and got odd"),
        (lambda items: [*items, items[0]], "got embed after the last tensor"),
        (lambda items: [("embed", items[0][1].T), *items[1:]], r"embed has shape \[33, 300\]"),
        (lambda items: [("embed", items[0][1].to("meta")), *items[1:]], "embed is on the meta device"),
    ],
)
def test_tensors_that_are_not_as_announced_are_refused(change, cause):
    with pytest.raises(WeightsError, match=cause):
        seal(SPECS, change(list(masters(0).items())), BUCKET)


def test_draft_tensors_amid_the_policys_are_refused():
    specs = [TensorSpec(name, (), "float32") for name in ("a", "draft::b", "c")]
    with pytest.raises(InputError, match="all before or all after"):
        feeds.sections(seal(specs, [(spec.name, torch.ones(())) for spec in specs], BUCKET), iter)


def test_batches_cover_every_tensor_and_pull_lazily():
    pulled = []
    source = (pulled.append(i) or (str(i), torch.zeros(10)) for i in range(7))
    batches = [[(name, len(pulled)) for name, _ in batch] for batch in feeds.in_batches(source, 100)]
    assert batches == [[("0", 1), ("1", 2), ("2", 3)], [("3", 4), ("4", 5), ("5", 6)], [("6", 7)]]


def test_the_wire_imports_without_the_rest_of_the_stack():
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['ray', 'pydantic', 'vllm', 'transformers']));"
        "import rollout.sync.manifest; assert 'torch' not in sys.modules;"
        "import rollout.sync.transports.sender, rollout.sync.feeds"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
