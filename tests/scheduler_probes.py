"""Functions for `Rig.apply`, which look into a running engine or break it."""

from unittest.mock import patch

from tests.scheduler_rig import prompts


def leftovers(rig):
    rig.step()
    scheduler = rig.core.scheduler
    held = {
        "requests": scheduler.requests,
        "ledger": [
            *scheduler._ledger._slots,
            *scheduler._ledger._accounts,
            *scheduler._ledger._prefilling,
        ],
        "notes": scheduler._notes.pending,
        "stale": scheduler._notes._told_stale,
        "grammars": scheduler._grammars.by_request,
        "findings": scheduler._findings,
        "ended": scheduler._ended,
    }
    return {name: list(entries) for name, entries in held.items() if entries}


def alter_token(rig, request_id, position):
    request = rig.core.scheduler.requests[request_id]
    append = request.append_output_token_ids
    request.append_output_token_ids = lambda token: append(token ^ (request.num_output_tokens == position))


def preempt_last(rig):
    """As KV pressure would: the cache is not cleared, and frames in flight are delivered."""
    rig.core.scheduler._preempt_request(rig.core.scheduler.running.pop(), 0.0)


def broken(*args):
    raise RuntimeError("broken")


def break_grammar(rig, request_id, how):
    grammar = rig.core.scheduler._grammars.by_request[request_id].inner
    if how == "accept raises":
        grammar.accept_tokens = broken
    else:
        grammar.fill_bitmask = broken if how == "mask raises" else lambda mask, row: mask[row].fill_(-1)


def add_uncompilable(rig):
    with patch.object(rig.core.structured_output_manager, "_create_grammar") as create:
        create.side_effect = RuntimeError("cannot compile")
        return rig.add(prompts(1), regex="a+", max_tokens=4)


def run_unguarded(rig, ids):
    with patch.object(rig.core.scheduler, "_guard_stale_count"):
        rig.run(ids)


def moved_names(rig):
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCoreProc

    ids = rig.add(prompts(1), regex="[0-9]{8}", max_tokens=6)
    rig.run(ids, until=1)
    request = rig.core.scheduler.requests[ids[0]]
    [runner] = rig.core.collective_rpc(lambda worker: worker.model_runner)
    uses = [
        (Scheduler, "_preempt_request _free_request _update_after_schedule _update_request_with_output"),
        (Scheduler, "_handle_blocked_waiting_request _get_local_prefix_cache_hit make_spec_decoding_stats"),
        (EngineCoreProc, "_send_finish_outputs_to_client set_weight_version"),
        (request, "_output_token_ids num_stale_output_tokens drop_stale_output cache_salt block_hashes"),
        (request.structured_output_request.grammar.inner, "_is_terminated num_processed_tokens matcher"),
        (runner.req_states, "last_sampled_tokens req_id_to_index"),
    ]
    rig.run(ids)
    return [name for owner, names in uses for name in names.split() if not hasattr(owner, name)]
