"""From images as people have them to a prompt's ids. The processor is real, and no engine runs."""

import base64
import dataclasses
import gc
import io
import json
import weakref
from collections import UserDict
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.fsdp import fully_shard

from rollout import ConfigError, InputError, Sampling, Trajectory
from rollout.alignment.reference import load_tokenizer
from rollout.common import image_files
from rollout.gateway.images import ImageAccess
from rollout.models import checkpoint
from rollout.models.tokenizer import settings_of
from rollout.models.vision import find_vision
from rollout.prompts.codec import Codec
from rollout.prompts.row_hash import hash_row
from rollout.prompts.rows import as_batch
from scheduler_ext.caches import SharedPixels
from tests import tiny, vlms
from tests.unit.test_tree_batch import assert_like_padded
from tests.vlms import as_file, chat, picture
from trainer_bridge import packed_batch, padded_batch, token_logprobs, tree_batch


def codec_of(folder, **engine_args):
    tokenizer, found = load_tokenizer(folder), find_vision(Path(folder), engine_args)
    model = SimpleNamespace(
        tokenizer_json=tokenizer.backend_tokenizer.to_str(),
        tokenizer_settings=settings_of(tokenizer),
        vocab_size=tiny.VOCAB,
        max_model_len=2048,
        eos_token_ids=(tiny.EOS,),
        files=checkpoint.small_files(Path(folder)),
        vision=None if isinstance(found, str) else found,
        why_no_images=found,
    )
    return Codec(model, 1 << 20)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: vlms.save_vlm(tmp_path_factory.mktemp(kind), 0, kind) for kind in ("idefics3", "qwen3_vl")}


@pytest.fixture(scope="module")
def codecs(folders):
    return {kind: codec_of(folder) for kind, folder in folders.items()}


@pytest.fixture
def codec(codecs):
    return codecs["idefics3"]


def prepare(codec, item):
    return codec.prepare(0, item, Sampling(), 0)


def seen(codec, item):
    request = prepare(codec, item)
    assert request.error is None
    return request.prompt_ids, [(image.start, image.end, image.open().tobytes()) for image in request.images]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    kind=st.sampled_from(["idefics3", "qwen3_vl"]),
    parts=st.lists(
        st.text("ab \n", min_size=1) | st.tuples(st.integers(8, 90), st.integers(8, 90)),
        min_size=1,
        max_size=5,
    ),
)
def test_a_chat_its_text_and_its_ids_all_get_the_processors_ids(codecs, kind, parts):
    parts = [part if isinstance(part, str) else picture(0, part) for part in parts]
    images, processor = [part for part in parts if not isinstance(part, str)], vlms.make_processor(kind)
    text = processor.apply_chat_template(chat(*parts), add_generation_prompt=True)
    ids = list(processor(text=[text], images=images or None, add_special_tokens=False)["input_ids"][0])

    found = seen(codecs[kind], chat(*parts))
    assert found[0] == ids
    assert [pixels for *_, pixels in found[1]] == [image.tobytes() for image in images]
    covered = [
        at for start, end, _ in found[1] for at in range(start, end) if ids[at] == processor.image_token_id
    ]
    assert covered == [at for at, token in enumerate(ids) if token == processor.image_token_id]
    for prompt in (text, ids):
        assert seen(codecs[kind], {"prompt": prompt, "images": images}) == found


def test_every_way_to_give_an_image_gives_the_same_prompt(codec, tmp_path):
    image, asked = picture(), [{"role": "user", "content": "Why?"}]
    (path := tmp_path / "Ünï code.PNG").write_bytes(data := as_file(image))
    url = f"data:image/png;base64,{base64.encodebytes(data).decode().rstrip('=' + chr(10))}"
    sources = [
        image,
        data,
        path,
        str(path),
        f" {path} ",
        f"file://{path}",
        url,
        {"bytes": data, "path": "gone.png"},
    ]
    items = [[{"role": "user", "content": [{"type": "image", "image": each}, "Why?"]}] for each in sources]
    for source in sources:
        items += [
            {"prompt": asked, "image": source},
            {"prompt": chat(None, "Why?"), "images": [source]},
            {"conversations": [{"from": "human", "value": "<image>Why?"}], "images": [source, None]},
        ]
    for part in (
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "image", "path": str(path), "text": None},
    ):
        items.append([{"role": "user", "content": [part, "Why?"]}])
    items += [{"prompt": asked, "images": spelt([str(path)])} for spelt in (json.dumps, str)]  # CSV cells
    items += as_batch(
        pa.Table.from_pylist([{"prompt": chat(None, "Why?"), "images": [{"bytes": data, "path": None}]}])
    )
    assert [seen(codec, item) for item in items] == [seen(codec, items[0])] * len(items)


def test_images_are_found_in_less_usual_places(codec, tmp_path):
    (bare := tmp_path / "ab12").write_bytes(data := as_file(picture()))
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    items = [
        {"prompt": chat("Why?"), "images": [source]}
        for source in (
            bytearray(data),
            {"bytes": None, "path": str(bare)},
            {"type": "image_url", "image_url": {"url": url}},
        )
    ]
    items += [
        {"prompt": chat("<image>Why?"), "image": str(bare)},
        {"prompt": chat("Why?"), "Image": data},
        [{"role": "user", "content": "Why?", "images": [data]}],
    ]
    assert [seen(codec, item) for item in items] == [seen(codec, chat(data, "Why?"))] * len(items)

    example = {"prompt": chat(picture(1), "is a cat. <image> is"), "images": [data]}
    assert seen(codec, example) == seen(codec, chat(picture(1), "is a cat. ", data, " is"))
    assert len(seen(codec, [{"role": "tool", "content": ["Shot:", {"type": "image", "image": url}]}])[1]) == 1


def test_placeholders_without_their_images_are_refused(codec):
    ids = prepare(codec, chat(picture(), "?")).prompt_ids
    for item in (ids, "<image>?", {"prompt": chat("<image>?"), "image_path": "a.png"}):
        assert "<image> and no image" in prepare(codec, item).error
    assert prepare(codec, [5, codec.model.vision.token_id, 6]).error is None  # a model may have sampled it


def sample_of(request):
    return Trajectory(request.prompt_ids, [5, 6], [-1.0] * 2, [0] * 2, images=list(request.images))


def test_a_prompt_that_is_cut_anywhere_before_its_images_end_is_refused_in_a_batch(codec):
    sample = sample_of(prepare(codec, chat("A long question, and then", picture())))
    for cut in range(1, sample.images[0].end):
        with pytest.raises(InputError, match="was its prompt cut"):
            padded_batch([dataclasses.replace(sample, prompt_ids=sample.prompt_ids[cut:])])


def test_a_masked_sample_takes_a_rank_through_the_tower_and_changes_no_logprob(codec):
    text, model = sample_of(prepare(codec, chat("?"))), vlms.make_vlm()
    masked = dataclasses.replace(sample_of(prepare(codec, chat(picture()))), loss_mask=[0, 0])
    logprobs = token_logprobs(model, padded_batch([text, masked]))
    logprobs.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert logprobs.sum().item() == pytest.approx(
        token_logprobs(model, padded_batch([text])).sum().item(), abs=1e-5
    )


def test_a_tree_batch_shares_an_image_only_where_it_is_the_same(codecs):
    chats = [(picture(0), "A"), (picture(1), "A"), (picture(0), "B", picture(2)), ("C",), (picture(1), "A")]
    for kind, codec in codecs.items():
        model, samples = vlms.make_vlm(0, kind), [sample_of(prepare(codec, chat(*each))) for each in chats]
        if "linear_attention" in (getattr(model.config.text_config, "layer_types", None) or ()):
            continue
        assert tree_batch(samples).image_order.tolist() == [0, 1, 0, 2, 1]
        assert_like_padded(model, samples)


def mixed_ranks(rank, rendezvous, samples):
    torch.distributed.init_process_group(
        "gloo", f"file://{rendezvous}", timedelta(seconds=60), rank=rank, world_size=2
    )
    for kind, by_rank in samples.items():
        for make in (padded_batch, packed_batch, tree_batch):
            whole, sharded = vlms.make_vlm(0, kind), vlms.make_vlm(0, kind)
            for module in list(sharded.modules()):
                if type(module).__name__.endswith(("DecoderLayer", "EncoderLayer", "VisionBlock")):
                    fully_shard(module)
            fully_shard(sharded)
            expected = [token_logprobs(whole, make(own)) for own in by_rank]
            (sum(each.sum() for each in expected) / 2).backward()
            logprobs = token_logprobs(sharded, make(by_rank[rank]))
            logprobs.sum().backward()
            torch.testing.assert_close(logprobs, expected[rank], atol=1e-4, rtol=0)
            for ours, theirs in zip(sharded.parameters(), whole.parameters(), strict=True):
                torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad, atol=1e-3, rtol=1e-3)
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_an_fsdp2_rank_with_no_image_stays_in_step_and_has_the_right_gradient(codecs, tmp_path):
    chats = [chat("?"), chat("A longer one?")], [chat(picture(), "?"), chat("?")]
    samples = {
        kind: [[sample_of(prepare(codec, each)) for each in own] for own in chats]
        for kind, codec in codecs.items()
    }
    torch.multiprocessing.spawn(mixed_ranks, (tmp_path / "rendezvous", samples), nprocs=2)


def test_a_streams_state_knows_rows_by_their_images():
    for row in (
        lambda seed: chat(picture(seed), "?"),
        lambda seed: {"prompt": chat("?"), "image": picture(seed)},
    ):
        first, same, other = row(0), row(0), row(1)
        assert hash_row(first) == hash_row(same) != hash_row(other)


@pytest.mark.parametrize("damage", ["cut", "overwritten"])
def test_a_damaged_image_is_refused_however_often_it_is_read(damage):
    data = as_file(picture())
    data = data[: len(data) // 2] if damage == "cut" else data[:41] + bytes(40) + data[81:]
    image = PIL.Image.open(io.BytesIO(data))
    assert hash_row(image) == hash_row(image)
    for _ in range(2):
        with pytest.raises(InputError, match="damaged"):
            image_files.encode(image)


def test_a_dataset_goes_on_past_an_image_that_it_cannot_decode():
    import datasets

    files = [as_file(picture(seed)) for seed in range(4)]
    files[1] = files[1][:100]
    table = datasets.Dataset.from_dict({"prompt": list("abcd"), "image": [{"bytes": each} for each in files]})
    rows = as_batch(table.cast_column("image", datasets.Image()).select([3, 1, 0, 2]))
    assert [row["prompt"] for row in rows] == list("dbac")
    assert [isinstance(row["image"], PIL.Image.Image) for row in rows] == [True, False, True, True]
    assert rows[1]["image"]["bytes"] == files[1]


def test_an_image_is_seen_as_a_viewer_shows_it():
    upright = picture()
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # the camera was turned
    turned = as_file(upright.transpose(PIL.Image.Transpose.ROTATE_90), exif=exif)
    for data in (turned, image_files.encode(PIL.Image.open(io.BytesIO(turned)))):
        assert image_files.decode(data).tobytes() == upright.tobytes()

    grey = PIL.Image.fromarray(np.full((4, 4), 128 * 257, np.uint16))
    shown = {
        as_file(PIL.Image.new("RGBA", (4, 4))): (255, 255, 255),
        as_file(PIL.Image.new("P", (4, 4)), transparency=0): (255, 255, 255),
        as_file(PIL.Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "TIFF"): (255, 0, 0),
        as_file(grey): (128, 128, 128),
    }
    assert {data: image_files.decode(data).getpixel((0, 0)) for data in shown} == shown


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        (chat(as_file(picture())[:200]), "it is damaged"),
        (chat(b""), "it is no PNG"),
        (chat(b"\0" * (image_files.MOST_BYTES + 1)), "more than 32 MiB"),
        (chat(as_file(PIL.Image.new("1", (9000, 9000)))), "9000 by 9000 pixels"),
        (chat(PIL.Image.new("F", (8, 8))), "no stated range"),
        (chat("?", Path("absent.png")), "(absent.png) cannot be used: there is no such file"),
        ({"prompt": chat("?"), "image": "https://example.invalid/a.png"}, "fetches no URL"),
        ({"prompt": chat("?"), "image": "data:image/png,abc"}, "must be in base64"),
        ({"prompt": chat("?"), "image": np.zeros((1, 4, 3))}, "not list"),
        (chat(None), "the part has no image"),
        ({"prompt": chat(None, None), "images": [picture()]}, "1 images, and its chat has places for 2"),
        ({"prompt": "Text.", "images": [picture()]}, "images need a chat"),
        ([{"role": "user", "content": [{"type": "video", "video": "a.mp4"}]}], "only text and images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_named(codec, item, cause):
    assert cause in prepare(codec, item).error


def test_labels_stay_metadata_and_pixels_do_not(codec, tmp_path):
    picture().save(path := tmp_path / "a.png")
    for value, kept, count in (
        ("python:3.11", True, 0),
        (str(path), True, 1),
        (picture(), False, 1),
        ("", True, 0),
    ):
        request = prepare(codec, {"prompt": chat("?"), "image": value, "answer": 4})
        assert (request.error, len(request.images)) == (None, count)
        assert request.metadata == {"answer": 4} | ({"image": value} if kept else {})


def test_a_template_that_drops_an_image_is_refused(codec):
    template = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
    row = {"prompt": chat(picture(), "?"), "chat_template_kwargs": {"chat_template": template}}
    assert "leaves out an image of a user message" in prepare(codec, row).error


def test_the_services_settings_hold(folders, codec, caplog):
    whole = codec_of(folders["idefics3"], mm_processor_kwargs={"do_image_splitting": False})
    assert (
        prepare(whole, chat(picture())).images[0].length
        == 4
        < prepare(codec, chat(picture())).images[0].length
    )
    one = codec_of(folders["idefics3"], limit_mm_per_prompt={"image": 1})
    assert "allows 1" in prepare(one, chat(picture(), picture())).error

    off = codec_of(folders["idefics3"], language_model_only=True)
    assert "takes no images: its engine_args turn them off" in prepare(off, chat(picture())).error
    request = prepare(off, row := {"prompt": chat("?"), "image": "a.png"})
    assert (request.error, request.metadata) == (None, {"image": row["image"]})
    assert "'image' is only metadata" in caplog.text


def test_images_that_have_their_places_must_fit_the_ids(codec):
    first = prepare(codec, chat("a", picture()))
    assert prepare(codec, {"prompt_ids": first.prompt_ids, "images": first.images}).images == first.images
    moved = [dataclasses.replace(first.images[0], start=0)]
    assert (
        "have no image at positions 0"
        in prepare(codec, {"prompt_ids": first.prompt_ids, "images": moved}).error
    )


def test_a_checkpoint_without_its_processor_serves_text(tmp_path):
    vlms.make_vlm(0, "qwen3_5").save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    assert "its processor cannot be loaded" in find_vision(tmp_path, {})


def test_the_gateways_permissions_are_checked(tmp_path):
    for hosts in (["https://example.invalid"], ["*"], [""], "a.invalid,b.invalid"):
        with pytest.raises(ConfigError, match="image_hosts"):
            ImageAccess(hosts)
    for folder in ("", tmp_path / "absent"):
        with pytest.raises(ConfigError, match="no folder"):
            ImageAccess(folder=folder)
    with pytest.raises(InputError, match="stores no files"):
        ImageAccess().read({"type": "input_image", "file_id": "file-1"})


def test_requests_share_an_images_tensors_until_the_last_ends():
    shared = SharedPixels()
    requests = [
        SimpleNamespace(mm_features=[SimpleNamespace(identifier=key, data=UserDict())]) for key in "aab"
    ]
    for request in requests:
        shared.share(request)
    first, second, other = (weakref.ref(request.mm_features[0].data) for request in requests)
    assert first() is second() is not other()
    del requests[:2]
    gc.collect()
    assert first() is None
