"""The bookkeeping of one engine step: which tokens go in, where their KV goes, what came out.

Each function stands in for the compiled op of its name, and works in place on NumPy views, which cost
a fraction of a torch call at these sizes. A batch has one row for each request. `slots[row]` is the
request's place in the runner's tables, and `starts[row]:starts[row + 1]` are its tokens in the step.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor


def _tokens(slots: Tensor, starts: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """For each token of the step: its request's slot, and its offset among that request's tokens."""
    edges = starts.numpy()[: len(slots) + 1]
    counts = edges[1:] - edges[:-1]
    return slots.numpy().repeat(counts), np.arange(edges[-1]) - edges[:-1].repeat(counts)


def gather_block_table_cpu(table: Tensor, out: Tensor, slots: Tensor, used: Tensor, rows: int) -> None:
    """Copy each request's blocks. Entries left over from a slot's last owner become the null block."""
    index = slots.numpy()
    counts = used.numpy()[index]
    width = counts.max(initial=0)
    out.numpy()[: len(index), :width] = table.numpy()[index, :width] * (np.arange(width) < counts[:, None])


def compute_slot_mapping_cpu(
    table: Tensor,
    out: Tensor,
    slots: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    padding: int,
) -> None:
    """Each token's place in the KV cache."""
    places = out.numpy()
    places[:] = padding
    if enabled:
        owner, _ = _tokens(slots, starts)
        block, offset = np.divmod(positions.numpy()[: len(owner)], block_size)
        places[: len(owner)] = table.numpy()[owner, block].astype(np.int64) * block_size + offset


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    next_tokens: Tensor,
    slots: Tensor,
    starts: Tensor,
    history: Tensor,
    prefill_len: Tensor,
    computed: Tensor,
) -> None:
    """Feed the next piece of each unfinished prompt. Only a drafter would read `next_tokens`."""
    owner, offset = _tokens(slots, starts)
    position = computed.numpy()[owner] + offset
    (prefilling,) = np.nonzero(position < prefill_len.numpy()[owner])
    input_ids.numpy()[prefilling] = history.numpy()[owner[prefilling], position[prefilling]]


def prepare_pos_seq_lens_cpu(
    slots: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, seq_lens: Tensor
) -> None:
    """Each token's position, and each request's length once this step has run."""
    owner, offset = _tokens(slots, starts)
    done, edges, rows = computed.numpy(), starts.numpy(), len(slots)
    positions.numpy()[: len(owner)] = done[owner] + offset
    lengths = seq_lens.numpy()
    lengths[:rows] = done[slots.numpy()] + edges[1 : rows + 1] - edges[:rows]
    lengths[rows:] = 0


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    slots: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    *_drafts: object,
) -> Tensor:
    """Feed each decoding request its last token, and return the token at which each row is sampled."""
    index = slots.numpy()
    last = starts.numpy()[1 : len(index) + 1].astype(np.int64) - 1
    decoding = seq_lens.numpy()[: len(index)] > prefill_len.numpy()[index]
    input_ids.numpy()[last[decoding]] = last_sampled.numpy()[index[decoding], 0]
    return torch.from_numpy(last)


def post_update_cpu(
    slots: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    starts: Tensor | None,
    history: Tensor,
    total_len: Tensor,
) -> None:
    """Record the step. A row in the middle of its prompt has sampled nothing.

    An earlier stage of a pipeline learns the tokens late. It has counted its own, and a row that has gone is -1.
    """
    index, lengths = slots.numpy(), total_len.numpy()
    if starts is not None:
        computed.numpy()[index] += np.diff(starts.numpy()[: len(index) + 1]) - num_rejected.numpy()
    emitted = (num_sampled.numpy() > 0) & (index >= 0)
    index, tokens = index[emitted], sampled.numpy()[emitted, 0]
    last_sampled.numpy()[index, 0] = tokens
    # Under async scheduling a request can run one step past the end of its context.
    fits = lengths[index] < history.shape[1]
    history.numpy()[index[fits], lengths[index[fits]]] = tokens[fits]
    lengths[index] += 1
    if token_counts is not None:
        token_counts.numpy()[index, tokens] += 1


def get_prompt_logprobs_token_ids_cpu(
    num_tokens: int, starts: Tensor, slots: Tensor, computed: Tensor, history: Tensor
) -> Tensor:
    """The token that follows each token of the step."""
    owner, offset = _tokens(slots, starts)
    following = np.minimum(computed.numpy()[owner] + offset + 1, history.shape[1] - 1)
    out = np.zeros(num_tokens, dtype=np.int64)
    out[: len(owner)] = history.numpy()[owner, following]
    return torch.from_numpy(out)


def prepare_mrope_positions_cpu(
    positions: Tensor,
    prefill_positions: Tensor,
    prefill_delta: Tensor,
    slots: Tensor,
    starts: Tensor,
    prefill_lens: Tensor,
    computed: Tensor,
) -> None:
    """A position on each axis. A prompt's were worked out on its arrival, and later ones count on from them."""
    axes, lengths = len(positions), starts[: len(slots) + 1].diff()
    owners = slots.long().repeat_interleave(lengths)
    places = computed[owners] + torch.arange(len(owners)) - starts[: len(slots)].repeat_interleave(lengths)
    given = prefill_positions[
        owners * axes + torch.arange(axes)[:, None], places.clamp(max=prefill_positions.shape[1] - 1)
    ]
    positions[:, : len(owners)] = given.where(places < prefill_lens[owners], places + prefill_delta[owners])


OPS = (
    prepare_mrope_positions_cpu,
    gather_block_table_cpu,
    compute_slot_mapping_cpu,
    prepare_prefill_inputs_cpu,
    prepare_pos_seq_lens_cpu,
    combine_sampled_and_draft_tokens_cpu,
    post_update_cpu,
    get_prompt_logprobs_token_ids_cpu,
)
