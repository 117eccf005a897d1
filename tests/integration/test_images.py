"""Images through the real service: prompts, episodes, the gateway, syncs, failover, batches and the checker."""

import base64
import copy
import dataclasses
import functools
import http.server
import os
import signal
import threading

import anthropic
import openai
import PIL.Image
import PIL.ImageDraw
import pytest
import requests
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText
from typer.testing import CliRunner

from rollout import InputError, Sampling, load_trajectories, save_trajectories
from rollout.alignment import audit
from rollout.cli import build
from rollout.gateway import Gateway
from rollout.models import checkpoint, vision
from rollout.sources.snapshot import Label, read_label
from tests import hybrids, vlms
from tests.integration.test_large_engines import PATIENT
from tests.rig import Rig, _seeds
from tests.vlms import as_file, chat, picture
from trainer_bridge import MismatchProbe, TrainerBridge, packed_batch, padded_batch, token_logprobs

pytestmark = pytest.mark.xdist_group("images")

SAMPLING = Sampling(max_tokens=24, ignore_eos=True)
SHORT = Sampling(max_tokens=6, ignore_eos=True)
OWN_PIXELS = {
    "max_num_seqs": 8,
    "mm_processor_kwargs": {"size": {"longest_edge": 1024}, "image_std": [0.3] * 3},
}
CHUNKS = {"max_num_seqs": 16, "max_num_batched_tokens": 16, "kv_cache_memory_bytes": 1 << 26}
"""Fewer tokens in a step than an image has."""


def fresh(kind="idefics3"):
    return vlms.make_vlm(next(_seeds), kind)


def chats():
    return [
        chat(picture(1), "What is it?"),
        chat("First", picture(2, (32, 64)), "and then", picture(3, (64, 64)), "differ how?"),
        chat("No image."),
    ]


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(as_file(image)).decode()}"


@pytest.fixture(scope="module")
def service(ray_cluster, tmp_path_factory):
    folder = vlms.save_vlm(tmp_path_factory.mktemp("vlm"))
    with Rig(folder, name="images", engine_args=CHUNKS, **PATIENT) as rig:
        yield rig


@pytest.fixture
def rig(service):
    yield from service.for_one_test()


def assert_exact(rig, samples):
    report = rig.assert_sound(samples)
    assert report.max_error < hybrids.rounding(rig.config.model)
    assert set(report.stamps.values()) == {"digests"}
    return report


def assert_trainable(model, samples, make=padded_batch):
    """Gradients must reach the tower, too."""
    batch = make(samples)
    logprobs = token_logprobs(model, batch)
    assert (logprobs - batch.logprobs)[batch.loss_mask].abs().max() < 1e-4
    logprobs.sum().backward()
    assert all(p.grad.any() for name, p in model.named_parameters() if "patch_embed" in name)
    model.zero_grad()


def across_a_sync_and_a_failover(rig, model, **options):
    job = rig.hold(chats(), SAMPLING.model_copy(update={"max_tokens": 48}))
    rig.sync(model, **options)
    rig.step()
    os.kill(rig.client.status().engines[0].pid, signal.SIGKILL)
    rig.client.resume()
    samples = job.result()
    assert all(len(t.digests) == 2 and "failover" in [r.cause for r in t.resumes] for t in samples)
    assert [len(t.images) for t in samples] == [1, 2, 0]
    assert_exact(rig, samples)
    return samples


def test_a_prompt_has_the_processors_ids_and_a_trainer_gets_the_engines_logprobs(rig):
    rig.sync(model := fresh())
    samples = rig.client.generate(chats(), SAMPLING.model_copy(update={"n": 2}))
    processor = vlms.make_processor("idefics3")
    for sample, messages in zip(samples[::2], chats(), strict=True):
        theirs = processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True
        )
        assert sample.prompt_ids == list(theirs["input_ids"][0])
    assert_exact(rig, samples)
    assert_trainable(model, samples)
    assert_trainable(model, samples, packed_batch)
    for sample, score in zip(samples, rig.client.score(samples), strict=True):
        assert score.logprobs == pytest.approx(sample.logprobs, abs=1e-4)


def test_images_outlive_a_sync_a_failover_and_a_file(rig, tmp_path):
    samples = across_a_sync_and_a_failover(rig, fresh())
    save_trajectories(tmp_path / "run.parquet", samples)
    assert (stored := load_trajectories(tmp_path / "run.parquet")) == samples
    assert stored[1].images[0].open().tobytes() == picture(2, (32, 64)).tobytes()

    other = dataclasses.replace(samples[0].images[0], data=as_file(picture(9)))
    for images in ([other], []):
        assert not audit([dataclasses.replace(samples[0], images=images)], rig.weights).ok


def test_a_list_of_weights_is_matched_with_its_towers_and_a_probe_has_its_images(rig, tmp_path):
    with TrainerBridge(rig.client, model := fresh()) as bridge:
        version = bridge.sync(7).version
        bridge.snapshot(tmp_path / "snapshot")
    rig.weights[version] = rig.base = model
    samples = rig.client.generate(chats(), SHORT)
    digests = [samples[i].digests[version] for i in (2, 0)]
    assert read_label(tmp_path / "snapshot") == Label(version, 7, *digests)

    other_tower = copy.deepcopy(model)
    next(p for name, p in other_tower.named_parameters() if "patch_embed" in name).data.mul_(-1)
    for right in (model, model.state_dict(), tmp_path / "snapshot"):
        report = audit(samples, [other_tower, right])
        assert report.ok and report.checked_tokens == 18, report.summary()
    assert audit(samples, [other_tower], partial=True).checked_tokens == 6

    probe = MismatchProbe(rig.client, samples[:2], tokens=6)
    assert (found := probe.check(model)).tokens == 12 and found.max_abs_error < 1e-4
    assert probe.check(other_tower).max_abs_error > 1e-3


def test_the_prefix_cache_tells_images_of_one_size_apart(rig):
    tail = "A question that fills some blocks of the cache. " * 2
    samples = [rig.client.generate(chat(picture(seed), tail), SHORT)[0] for seed in (4, 5, 4)]
    assert samples[0].prompt_ids == samples[1].prompt_ids
    assert_exact(rig, samples)


@pytest.mark.parametrize("clear_cache", [True, False])
def test_a_sync_of_the_tower_alone_leaves_no_old_embedding(rig, clear_cache):
    rig.sync(before := fresh())
    after = fresh()
    after.load_state_dict({n: t for n, t in before.state_dict().items() if "vision" not in n}, strict=False)
    (old,), (old_text,) = (rig.client.generate(each, SHORT) for each in chats()[::2])
    rig.sync(after, clear_cache=clear_cache)
    (new,), (new_text,) = (rig.client.generate(each, SHORT) for each in chats()[::2])
    assert not new.stale_kv
    assert_exact(rig, [old, new, old_text, new_text])
    assert [*old.digests.values()] != [*new.digests.values()]
    assert [*old_text.digests.values()] == [*new_text.digests.values()]


def test_a_sync_that_keeps_kv_may_land_within_an_image(rig):
    rig.sync(model := fresh())
    rig.wait_until_serving()
    job = rig.hold([chat(*(picture(seed, (64, 64)) for seed in range(10, 18)))], SHORT, tokens=0)
    while not job.done():  # the same weights, so that the KV is right wherever it lands
        rig.step()
        rig.sync(model, clear_cache=False)
    (sample,) = job.result()
    assert sample.error is None
    assert sample.stale_kv
    assert_trainable(model, [sample])


def test_a_push_without_the_tower_gives_it_the_checkpoints_weights(rig, tmp_path):
    rig.sync(fresh())
    text = {name: t for name, t in fresh().state_dict().items() if "text_model" in name or "lm_head" in name}
    with TrainerBridge(rig.client, text) as bridge:
        rig.weights[bridge.sync().version] = tmp_path
        bridge.snapshot(tmp_path)
    assert_exact(rig, rig.client.generate(chats(), SHORT))


def test_an_episode_sees_images_in_its_observations(rig, tmp_path):
    rig.sync(fresh())
    episode, screen = rig.client.episode(chat("Look.")), tmp_path / "screen.png"
    placeholder = rig.client._loop.service.model.vision.token_id
    for turn, allowed in enumerate((None, (placeholder, 50), (placeholder,))):
        # A model may sample its own placeholder.
        episode.generate(SHORT.model_copy(update={"allowed_token_ids": allowed}))
        picture(turn, (32 + 16 * turn, 32)).save(screen)
        episode.observe(chat(screen, "Now?"))
        picture(99).save(screen)
    assert episode.trajectory().images[-1].end > len(episode.trajectory().token_ids) - 20
    episode.generate(SHORT)
    whole = episode.trajectory()
    assert [image.open().tobytes() for image in whole.images] == [
        picture(turn, (32 + 16 * turn, 32)).tobytes() for turn in range(3)
    ]
    assert any(
        token == placeholder and mask for token, mask in zip(whole.token_ids, whole.loss_mask, strict=True)
    )
    assert_exact(rig, [whole])
    assert token_logprobs(rig.weights[rig.client.version], padded_batch([whole]))[
        0, -6:
    ].tolist() == pytest.approx(whole.logprobs[-6:], abs=1e-4)


def test_a_bad_image_fails_alone(rig):
    rows = [chat(b"no image", "?"), chat(picture(), "<image>"), chat(picture(), "?")]
    bad, doubled, good = rig.client.generate(rows, SHORT)
    assert "the image of chat message 0 cannot be used: it is no PNG" in bad.error
    assert "1 images, and 2 times their placeholder <image>" in doubled.error
    assert_exact(rig, [good])

    larger = dataclasses.replace(good.images[0], data=as_file(picture(0, (64, 16))))
    (sample,) = rig.client.generate({"prompt_ids": good.prompt_ids, "images": [larger]}, SHORT)
    assert "this engine's processor gives it" in sample.error
    with pytest.raises(InputError, match="was its prompt cut"):
        padded_batch([dataclasses.replace(good, prompt_ids=good.prompt_ids[1:])])


@pytest.fixture
def host(tmp_path):
    """A web server of our own over a folder with one image. It lists the paths that it was asked for."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    asked = []
    (folder := tmp_path / "shown").mkdir()
    (folder / "moved").mkdir()  # asked for without its slash, it redirects
    picture(6).save(folder / "a b.png")
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", folder, asked
        server.shutdown()


def shown(url, **more):
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url, **more}}]}


def test_agents_send_images_in_each_api_and_their_sessions_stay_one_branch(rig):
    rig.sync(fresh())
    urls, asked = [data_url(picture(seed)) for seed in (7, 8)], {"model": "vlm"}
    letters = Sampling(max_tokens=5, allowed_token_ids=rig.tokenizer.convert_tokens_to_ids(list("abcdef")))
    with Gateway(rig.client, aliases="vlm") as gateway:
        sessions = [gateway.session(sampling=letters) for _ in range(3)]
        chatting, responding = (openai.OpenAI(base_url=s.base_url, api_key=s.api_key) for s in sessions[:2])
        messaging = anthropic.Anthropic(base_url=sessions[2].base_url, api_key=sessions[2].api_key)
        history, previous, blocks = [], None, []
        for url in urls:
            history.append(shown(url, detail="high"))
            history.append(chatting.chat.completions.create(messages=history, **asked).choices[0].message)

            item = {"role": "user", "content": [{"type": "input_image", "image_url": url, "detail": "auto"}]}
            previous = responding.responses.create(input=[item], previous_response_id=previous, **asked).id

            source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
            blocks.append({"role": "user", "content": [{"type": "image", "source": source}]})
            reply = messaging.messages.create(messages=blocks, max_tokens=5, **asked)
            blocks.append({"role": "assistant", "content": reply.content})
            rig.sync(fresh())

        samples = [sample for session in sessions for sample in session.trajectories()]
        assert [[i.data for i in t.images] for t in samples] == [
            [as_file(picture(7)), as_file(picture(8))]
        ] * 3
        assert_exact(rig, samples)

        chatting.chat.completions.create(messages=[shown(urls[1]), *history[1:3]], **asked)
        assert len(sessions[0].trajectories()) == 2  # another first image is another chat
        exported = requests.get(
            f"{gateway.url}/sessions/{sessions[1].id}/trajectories",
            headers={"Authorization": f"Bearer {gateway.api_key}"},
            timeout=60,
        ).json()
        assert base64.b64decode(exported["trajectories"][0]["images"][1]["data"]) == as_file(picture(8))


def test_a_tools_result_may_be_an_image_in_each_api(rig):
    url = data_url(picture())
    block = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]},
    }
    output = [{"type": "input_text", "text": "See"}, {"type": "input_image", "image_url": url}]
    bodies = {
        "chat/completions": {"messages": [shown(url) | {"role": "tool", "tool_call_id": "1"}]},
        "responses": {"input": [{"type": "function_call_output", "call_id": "1", "output": output}]},
        "messages": {
            "max_tokens": 4,
            "messages": [
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [block]}]}
            ],
        },
    }
    with Gateway(rig.client) as gateway, gateway.session(sampling=SHORT) as session:
        for route, body in bodies.items():
            headers = {"Authorization": f"Bearer {session.api_key}"}
            reply = requests.post(
                f"{session.base_url}/{route}",
                json=body | {"model": gateway.model},
                headers=headers,
                timeout=60,
            )
            assert reply.ok, reply.text
    assert [[image.data for image in t.images] for t in session.trajectories()] == [[as_file(picture())]] * 3
    assert_exact(rig, session.trajectories())


def test_a_stream_and_a_file_of_prompts_take_rows_with_images(rig, tmp_path):
    picture().save(tmp_path / "a.png")
    with rig.client.stream([{"prompt": chat("Why?"), "image": picture()}], SHORT) as stream:
        ((streamed,),) = list(stream)
    (tmp_path / "rows.csv").write_text("prompt,image\nWhy?,a.png\n")
    files = [str(tmp_path / "rows.csv"), "-o", str(tmp_path / "out.parquet")]
    options = ["--chat", "--max-tokens", "4", "--name", "images", "--address", rig.client._address]
    assert CliRunner().invoke(build(), ["generate", *files, *options]).exit_code == 0
    (stored,) = load_trajectories(tmp_path / "out.parquet")
    assert (stored.prompt_ids, stored.metadata) == (streamed.prompt_ids, {"image": "a.png"})
    assert [t.images[0].open().tobytes() for t in (streamed, stored)] == [picture().tobytes()] * 2
    assert_exact(rig, [streamed, stored])


def test_the_gateway_fetches_and_reads_only_where_it_may(rig, host, tmp_path):
    name, folder, asked = host
    picture().save(tmp_path / "outside.png")
    (folder / "link.png").symlink_to(tmp_path / "outside.png")

    def ask(gateway, url, **more):
        with gateway.session(sampling=SHORT) as session:
            client = openai.OpenAI(base_url=session.base_url, api_key=session.api_key)
            try:
                client.chat.completions.create(model=gateway.model, messages=[shown(url, **more)])
            except openai.BadRequestError as error:
                return error.message
        return session.trajectories()[0].images[0].data

    web, file = f"http://{name}/a%20b.png", (folder / "a b.png").as_uri()
    with Gateway(rig.client) as gateway:
        assert "fetches no URL unless" in ask(gateway, web)
        assert "reads no file unless" in ask(gateway, file)
        assert "no data, http, https or file URL" in ask(gateway, str(folder / "a b.png"))
        assert "`detail`" in ask(gateway, data_url(picture()), detail="low")
    with Gateway(rig.client, image_hosts=["127.0.0.1"]) as gateway:
        assert "fetches no URL unless" in ask(gateway, web)  # its port is another
    assert asked == []

    with Gateway(rig.client, image_hosts=[name], image_folder=folder) as gateway:
        assert ask(gateway, web) == ask(gateway, file) == as_file(picture(6))
        assert "answered 301" in ask(gateway, f"http://{name}/moved")
        for escape in ("../outside.png", "%2e%2e/outside.png", "link.png"):
            assert "leads out of" in ask(gateway, f"{folder.as_uri()}/{escape}")
    assert asked == ["/a%20b.png", "/moved"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [(kind, {}) for kind in vision.FAMILIES if kind != "idefics3"]
    + [
        ("qwen3_vl", {"tensor_parallel": 2, "engine_args": OWN_PIXELS}),
        ("qwen3_vl", {"pipeline_parallel": 2}),
    ],
    ids=str,
)
def test_each_family_agrees_with_transformers(ray_cluster, tmp_path, kind, settings):
    with Rig(vlms.save_vlm(tmp_path, 0, kind), name=kind, **settings, **PATIENT) as rig:
        across_a_sync_and_a_failover(rig, fresh(kind))

        job = rig.hold(chats(), SAMPLING)
        rig.sync(model := fresh(kind), clear_cache=False)
        rig.client.resume()
        assert_exact(rig, job.result())

        episode = rig.client.episode(chats()[0])
        episode.generate(SHORT.model_copy(update={"allowed_token_ids": (model.config.image_token_id,)}))
        episode.observe(chats()[1])
        episode.generate(SHORT)
        assert_exact(rig, [episode.trajectory()])
        samples = rig.client.generate(chats(), SAMPLING)
        assert_trainable(model, samples)
        if kind.startswith("qwen3_vl"):  # the others would let samples see each other, and are refused
            assert_trainable(model, samples, packed_batch)


@pytest.mark.slow
def test_mtp_and_a_bfloat16_engine_take_images(ray_cluster, tmp_path):
    vlms.save_vlm(tmp_path, 0, "qwen3_5")
    stored = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    save_file(stored | hybrids.mtp_head(stored), tmp_path / "model.safetensors", {"format": "pt"})
    settings = {
        "speculative": {"method": "mtp", "num_speculative_tokens": 2},
        "engine_args": {"max_num_seqs": 4},
    }
    with Rig(tmp_path, name="mtp-images", dtype="bfloat16", **settings, **PATIENT) as rig:
        job = rig.hold(chats(), Sampling(max_tokens=16, ignore_eos=True), tokens=2)
        rig.sync(fresh("qwen3_5"))
        rig.client.resume()
        assert rig.assert_sound(job.result()).stamps == {0: "digests", 1: "digests"}
        assert rig.total("drafts_proposed")


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_smolvlm_names_what_it_sees_across_a_sync_and_a_failover(ray_cluster):
    folder = str(checkpoint.locate("HuggingFaceTB/SmolVLM-256M-Instruct"))
    colours, greedy = ("red", "blue"), Sampling(max_tokens=24, min_tokens=24, temperature=0)
    rows = [{"prompt": [{"role": "user", "content": "What color is the circle?"}]} for _ in colours]
    for row, colour in zip(rows, colours, strict=True):
        row["image"] = PIL.Image.new("RGB", (400, 300), "white")
        PIL.ImageDraw.Draw(row["image"]).ellipse((100, 50, 300, 250), fill=colour)
    args = {
        "max_num_seqs": 4,
        "kv_cache_memory_bytes": 1 << 28,
        "mm_processor_kwargs": {"size": {"longest_edge": 1024}},
    }
    settings = PATIENT | {"sync": {"timeout_s": 300}, "recovery": {"stall_timeout_s": 600}}
    with Rig(folder, name="smolvlm", max_model_len=1024, engine_args=args, **settings) as rig:
        model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(
                    1 + 0.01 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0))
                )
        job = rig.hold(rows, greedy)
        rig.sync(model)
        rig.step()
        os.kill(rig.client.status().engines[0].pid, signal.SIGKILL)
        rig.client.resume()
        samples = job.result()
    assert all(colour in t.text.lower() for colour, t in zip(colours, samples, strict=True))
    assert all(set(t.versions) == {0, 1} and "failover" in [r.cause for r in t.resumes] for t in samples)
    print([t.text for t in samples], rig.assert_sound(samples).summary())
    assert_exact(rig, samples)
