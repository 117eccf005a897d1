"""Each op of the CPU plugin against a plain reference, without vLLM."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from rollout.engine.cpu import (
    RUNNER_VARIABLE,
    attention,
    batch,
    detect,
    engine_args,
    engine_env,
    layers,
    sampling,
)
from rollout.errors import ConfigError

quick = settings(derandomize=True, max_examples=40, deadline=None, database=None)
# For each request: tokens already computed, and tokens in this step.
steps = st.lists(st.tuples(st.integers(0, 20), st.sampled_from([1, 1, 1, 2, 7])), min_size=1, max_size=6)


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def edges(counts):
    return ints([0, *np.cumsum(counts)])


@pytest.mark.parametrize("value", [None, "", "0", "cuda"])
def test_the_plugin_is_inactive_unless_asked_for(monkeypatch, value):
    monkeypatch.delenv(RUNNER_VARIABLE, raising=False)
    if value is not None:
        monkeypatch.setenv(RUNNER_VARIABLE, value)
    assert detect() is None


@pytest.mark.parametrize("runner", ["torch", "triton"])
def test_its_environment_activates_it(monkeypatch, runner):
    for name, value in engine_env(runner).items():
        monkeypatch.setenv(name, value)
    assert detect() == "rollout.engine.cpu.platform.RolloutCpuPlatform"


@pytest.mark.parametrize("function", [engine_env, engine_args])
def test_an_unknown_runner_is_named(function):
    with pytest.raises(ConfigError, match="'jax'"):
        function("jax")


def test_the_entry_point_loads_neither_torch_nor_vllm():
    code = "import sys, rollout.engine.cpu; print(sorted({'torch', 'vllm'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@quick
@given(steps, st.sampled_from([None, 1, 6]), st.sampled_from([1, 500, 1 << 19]), st.booleans())
def test_attention_matches_dense_attention_whatever_else_is_in_the_cache(step, window, budget, bfloat16):
    dtype, tolerance = (torch.bfloat16, 0.05) if bfloat16 else (torch.float32, 1e-5)
    cache = torch.full((43, 2, 4, 16), math.nan, dtype=dtype)
    table = (torch.randperm(42) + 1).view(6, 7).int()
    queries, expected = [], []
    for blocks, (done, new) in zip(table.long(), step, strict=False):
        at = torch.arange(done + new)
        q, k, v = (torch.randn(n, heads, 8).to(dtype) for n, heads in ((new, 6), (len(at), 2), (len(at), 2)))
        attention.write(cache, k, v, blocks[at // 4] * 4 + at % 4)
        queries.append(q)
        for position, row in enumerate(q.float(), done):
            seen = slice(max(0, position + 1 - (window or 99)), position + 1)
            keys, values = (t[seen].float().repeat_interleave(3, dim=1) for t in (k, v))
            weights = (torch.einsum("hd,thd->ht", row, keys) * 0.3).softmax(-1)
            expected.append(torch.einsum("ht,thd->hd", weights, values))
    query = torch.cat(queries)
    out = torch.empty_like(query)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "GROUP_NUMBERS", budget)
        groups = attention.plan(
            cache, edges([n for _, n in step]), ints([sum(s) for s in step]), table, window
        )
        attention.attend(query, cache, groups, 0.3, out)
    torch.testing.assert_close(out.float(), torch.stack(expected), atol=tolerance, rtol=0)


def test_padding_is_not_written_to_the_cache_nor_is_anything_past_its_end():
    cache, key, value = torch.zeros(2, 1, 4, 2), torch.full((3, 1, 1), 1.0), torch.full((3, 1, 1), 2.0)
    attention.write(cache, key, value, torch.tensor([-1, 5, -1]))
    with pytest.raises(IndexError):
        attention.write(cache, key, value, torch.tensor([8]))
    assert cache[1, 0, 1].tolist() == [1, 2]
    assert cache.count_nonzero() == 2


@quick
@given(steps)
def test_a_steps_bookkeeping(step):
    rows, counts = len(step), [new for _, new in step]
    slots, starts, total = torch.randperm(8)[:rows], edges(counts), sum(counts)
    history = torch.arange(8 * 40, dtype=torch.int32).view(8, 40)
    table = torch.randperm(80).view(8, 10).int()
    computed, prefill_len = ints([0] * 8), ints([0] * 8)
    last = torch.arange(1000, 1008).view(8, 1)
    wanted = []
    for slot, (done, new) in zip(slots.tolist(), step, strict=True):
        decoding = new == 1 and done > 0
        computed[slot], prefill_len[slot] = done, done if decoding else done + new + done % 2
        for at in range(done, done + new):
            place = int(table[slot, at // 4]) * 4 + at % 4
            wanted.append((1000 + slot if decoding else slot * 40 + at, at, place, slot * 40 + at + 1))

    ids, lengths = ints([-1] * total), ints([9] * 8)
    positions, places = torch.zeros(total, dtype=torch.int64), torch.zeros(total + 1, dtype=torch.int64)
    batch.prepare_prefill_inputs_cpu(ids, None, slots, starts, history, prefill_len, computed)
    batch.prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths)
    ends = batch.combine_sampled_and_draft_tokens_cpu(ids, slots, last, starts, lengths, prefill_len)
    batch.compute_slot_mapping_cpu(table, places, slots, starts, positions, 4, True, -1)
    following = batch.get_prompt_logprobs_token_ids_cpu(total, starts, slots, computed, history)
    assert list(zip(*(t.tolist() for t in (ids, positions, places[:-1], following)), strict=True)) == wanted
    assert places[-1] == -1
    assert lengths.tolist() == [sum(s) for s in step] + [0] * (8 - rows)
    assert ends.tolist() == (starts[1:] - 1).tolist()

    emitted, sampled = (lengths[:rows] >= prefill_len[slots]).int(), torch.arange(rows).view(-1, 1)
    total_len, seen = prefill_len.clone(), torch.zeros(8, 6, dtype=torch.int32)
    batch.post_update_cpu(
        slots, computed, last, seen, sampled, emitted, 0 * emitted, starts, history, total_len
    )
    for row, slot in enumerate(slots.tolist()):
        end = int(prefill_len[slot])
        assert computed[slot] == lengths[row]
        state = [int(x) for x in (last[slot], history[slot, end], total_len[slot], seen[slot, row])]
        assert state == ([row, row, end + 1, 1] if emitted[row] else [1000 + slot, slot * 40 + end, end, 0])


def test_a_block_table_drops_the_blocks_of_a_slots_last_owner():
    out = torch.zeros(3, 3, dtype=torch.int32)
    batch.gather_block_table_cpu(ints([[1, 2, 3], [4, 5, 6]]), out, torch.tensor([1, 0]), ints([3, 1]), 2)
    assert out.tolist() == [[4, 0, 0], [1, 2, 3], [0, 0, 0]]


@pytest.mark.parametrize("vocab", [1, 2, 16, 23])
@pytest.mark.parametrize("varying", ["seed", "position"])
def test_draws_follow_the_distribution(vocab, varying):
    logits = torch.randn(vocab)
    logits[1::5] = -math.inf
    probs, n = logits.softmax(-1).numpy(), 40_000
    keys = np.arange(n), np.full(n, -3)
    tokens = sampling.draw(np.tile(probs, (n, 1)), *(keys if varying == "seed" else keys[::-1]))
    spread = np.sqrt(probs * (1 - probs) / n)
    assert np.all(np.abs(np.bincount(tokens, minlength=vocab) / n - probs) <= 4.5 * spread)


def test_a_draw_ignores_the_batch_and_rounding():
    logits, slots, positions = torch.randn(300, 5000), torch.randperm(300), torch.randint(99, (300,))
    heat, seeds = torch.tensor([0.0, 0.5, 1.0] * 100), torch.randint(-(2**62), 2**62, (300,))
    tokens = sampling.gumbel_sample_cpu(logits, slots, heat, seeds, positions, True)
    greedy = heat[slots] == 0
    assert tokens[greedy].equal(logits[greedy].argmax(-1))
    assert not tokens[~greedy].equal(logits[~greedy].argmax(-1))
    scaled = logits / heat[slots].masked_fill(greedy, 1)[:, None] + 1e-5 * torch.randn_like(logits)
    for rows in torch.randperm(300).split(7):
        again = sampling.gumbel_sample_cpu(scaled[rows], slots[rows], heat, seeds, positions[rows], False)
        assert again.equal(tokens[rows])


@quick
@given(
    st.lists(st.sampled_from([-math.inf, -30.0, -1.5, 0.0, 0.25, 2.0]), min_size=7, max_size=7),
    st.none() | st.integers(1, 8),
    st.sampled_from([None, 1e-6, 0.31, 0.77, 0.99, 1.0]),
)
def test_top_k_and_top_p(scores, k, p):
    scores = [*scores, 0.25]
    ranked = sorted(range(8), key=lambda t: -scores[t])
    kept = [t for t in ranked if scores[t] >= scores[ranked[(k or 8) - 1]]]
    if p is not None and p < 1:
        before = np.cumsum([0] + [math.exp(scores[t]) for t in kept])
        kept = [t for t, mass in zip(kept, before, strict=False) if mass < p * before[-1]]
    logits = torch.tensor([scores, scores])  # the second row has neither limit
    sampling.top_k_top_p(logits, k and ints([k, 8]), p and torch.tensor([p, 1.0]))
    assert logits.tolist() == [[s if t in kept else -math.inf for t, s in enumerate(scores)], scores]


@pytest.mark.parametrize("broken", [[0, math.nan, 1], [0, math.inf, 1], [-math.inf] * 3])
@pytest.mark.parametrize(("k", "p"), [(2, None), (None, 0.9), (2, 0.9)])
def test_a_row_of_broken_logits_gets_a_nan_logprob_and_spoils_no_other(broken, k, p):
    logits = torch.tensor([broken, [-9.0, 1.0, 2.0]])
    sampling.top_k_top_p(logits, k and ints([k, k]), p and torch.tensor([p, p]))
    assert logits[1].tolist() == [-math.inf, 1, 2]
    tokens = sampling.draw(logits.softmax(-1).numpy(), np.arange(2), np.arange(2))
    assert sampling.token_logprobs(logits, torch.from_numpy(tokens)[:, None])[:, 0].isnan().tolist() == [
        True,
        False,
    ]


def test_logprobs_and_ranks():
    logits = torch.tensor([[0.0, 1.0, 1.0, -math.inf], [3.0, 2.0, 1.0, 0.0]], dtype=torch.bfloat16)
    tokens = torch.tensor([1, 3])
    expected = [1 - math.log(1 + 2 * math.e), -math.log(sum(map(math.exp, range(4))))]
    assert sampling.token_logprobs(logits, tokens[:, None])[:, 0].tolist() == pytest.approx(expected)
    assert sampling.token_ranks(logits, tokens).tolist() == [2, 4]


def test_allowed_tokens_bias_and_minimum_length():
    out = -math.inf
    logits = torch.tensor([[0.0, 0, 0]] * 4 + [[out, out, 0]])
    sampling.apply_logit_bias_cpu(
        logits,
        slots=torch.tensor([0, 1, 2, 2, 2]),
        positions=torch.tensor([0, 0, 3, 4, 3]),
        num_allowed=ints([2, 0, 0]),
        allowed=ints([[0, 2]] * 3),
        num_biased=ints([0, 1, 0]),
        biased=ints([[1, 2]] * 3),
        biases=torch.full((3, 2), 5.0),
        min_lengths=ints([0, 0, 5]),
        num_stops=ints([0, 0, 1]),
        has_grammar=ints([0, 0, 1]),
        stops=ints([[2, 0]] * 3),
        _any_grammar=True,
    )
    assert logits.tolist() == [[0, out, 0], [0, 5, 0], [0, 0, out], [0, 0, 0], [out, out, 0]]


@pytest.mark.parametrize("rows", [1, 8, 64, 65])
@pytest.mark.parametrize("outputs", [7, 4096, 5000])
def test_linear(rows, outputs):
    x, weight, bias = torch.randn(rows, 32), torch.randn(outputs, 32), torch.randn(outputs)
    torch.testing.assert_close(layers.linear(x, weight), x @ weight.T)
    torch.testing.assert_close(layers.linear(x, weight, bias), x @ weight.T + bias)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 9, 64, 70])
def test_a_large_linear_layer_sums_in_float32_and_keeps_nan_to_its_row(rows, dtype, monkeypatch):
    monkeypatch.setattr(layers, "_multiplies_bfloat16", lambda: False)
    torch.manual_seed(rows)
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in [(1, rows, 37), (4099, 37), (4099,)])
    x[0, 1:2, 5] = torch.nan
    exact = x.double() @ weight.double().T + bias.double()
    torch.testing.assert_close(layers.linear(x, weight, bias), exact.to(dtype), equal_nan=True)


def test_experts():
    x, gate_up, down = torch.randn(5, 4), torch.randn(3, 12, 4), torch.randn(3, 4, 6)
    up_bias, down_bias = torch.randn(3, 12), torch.randn(3, 4)
    shares, experts = torch.rand(5, 3).topk(2)
    out, expected = torch.empty_like(x), torch.zeros_like(x)
    layers.cpu_fused_moe(out, x, gate_up, down, up_bias, down_bias, shares, experts, False, "silu", "vec")
    for token, choice in np.ndindex(5, 2):
        e = experts[token, choice]
        hidden = gate_up[e] @ x[token] + up_bias[e]
        y = down[e] @ (functional.silu(hidden[:6]) * hidden[6:]) + down_bias[e]
        expected[token] += shares[token, choice] * y
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize(
    ("op", "name"), [("gelu_new", "gelu_new"), ("gelu_fast", "gelu_fast"), ("gelu_quick", "quick_gelu")]
)
def test_activations(op, name):
    from transformers.activations import ACT2FN

    x, out = torch.linspace(-4, 4, 50), torch.empty(50)
    layers.OPS[op](out, x)
    torch.testing.assert_close(out, ACT2FN[name](x))
