"""The controller's decisions."""

import asyncio

import pytest

from rollout.controller.kept_store import WeightStore
from rollout.controller.state import Bridge, FleetState
from rollout.protocol.messages import AdapterVersion, Committed
from rollout.weights import kept_copy


def ready(target=2, max_restarts=2):
    state = FleetState(target, max_restarts)
    for member in list(iter(lambda: state.launch(0), None)):
        state.restored(member, True, 0)
    assert state.ready
    return state


def test_a_failure_at_the_first_start_is_final():
    state = FleetState(2, 9)
    state.lose(state.launch(0), "no such model")
    assert state.launch(0) is None
    assert state.fatal(0, 60) == "could not start engine-0: no such model"


def test_a_replacement_serves_only_with_the_committed_weights():
    state = ready()
    state.commit(Committed(3))
    state.lose(state.members["engine-0"], "died")
    new = state.launch(0)
    state.restored(new, False, 10)
    assert (new.id, new.state, state.ready) == ("engine-2", "restoring", False)
    assert (state.overdue(69, 60), state.overdue(71, 60), state.fatal(71, 60)) == ([], [new], None)
    state.restored(new, True, 80)
    assert (new.state, new.version, state.overdue(999, 60)) == ("serving", 3, [])


def test_restarts_are_capped_for_an_hour():
    state = ready(target=1)
    for now in (10, 20):
        state.lose(*state.members.values(), "died")
        assert state.fatal(now, 60) is None
        state.restored(state.launch(now), True, now)
    state.lose(*state.members.values(), "out of memory")
    assert state.launch(30) is None and "out of memory" in state.fatal(30, 60)
    assert state.launch(3611) and state.restarts == 3


@pytest.mark.parametrize("engines", [1, 8])
def test_an_outage_spends_none_of_the_cap_and_the_fleet_is_soon_whole_after_it(engines):
    state, tries = ready(engines, max_restarts=8), []
    for now in range(3100):
        for member in list(state.members.values()):
            if now < 3000:
                state.lose(member, "no such folder", now)
            else:
                state.restored(member, True, now)
        tries += [now for _ in iter(lambda: state.launch(now), None)]  # noqa: B023
        assert state.fatal(now, 60) is None
    assert state.ready and tries[-1] <= 3032 and len(state.recent_restarts) == engines
    assert sum(at < 40 for at in tries) <= engines + 4 and len(tries) < 105 + 2 * engines


def test_a_removed_adapters_version_is_not_used_again():
    state = ready()
    state.commit_adapter(AdapterVersion("a", 1, "key", "digest", 0))
    state.remove_adapter("a")
    assert (state.version, state.adapters) == (1, {}) and "key" not in state.kept_parts


def test_a_removed_adapter_leaves_no_closed_bridge_behind():
    state, live = ready(), Bridge("open", trainer=object())
    state.bridges = {"a": Bridge("closed"), "b": live}
    for version, name in enumerate("ab", 1):
        state.commit_adapter(AdapterVersion(name, version, name, "digest", 0))
        state.remove_adapter(name)
    assert state.bridges == {"b": live}


def test_scaling_is_no_restart_and_sheds_what_does_not_serve():
    state = ready(max_restarts=0)
    state.members["engine-0"].state = "restoring"
    (leaving,) = state.scale(1)
    assert leaving.id == "engine-0"
    state.restored(leaving, True, 0)
    assert leaving.state == "draining"
    state.lose(leaving, "scaled down")
    state.scale(2)
    assert state.launch(0) and (state.restarts, state.last_failure) == (0, None)


def test_a_version_only_goes_up():
    state = ready()
    state.commit(Committed(1))
    with pytest.raises(ValueError, match="does not follow"):
        state.commit(Committed(1))


def test_a_version_has_the_step_of_the_last_push_of_the_base_up_to_it():
    state = ready()
    for version, step in ((1, 0), (3, 20), (4, None)):
        state.commit(Committed(version, step=step))
    assert [state.step_of(version) for version in range(6)] == [None, 0, 0, 20, None, None]


def test_the_store_keeps_only_the_committed_copy_and_knows_whether_it_is_complete(tmp_path):
    store, committed = WeightStore(tmp_path), Committed()
    for version in range(1, 6):
        key = str(version)
        pushed = Committed(version, key, None, store.reserve(key, 2), parts=2)
        for part in range(2):
            for offset, data in kept_copy.writes(memoryview(bytes([version]) * 9), b"schedule", 0, 4):
                assert store.fault(pushed.key) == "it was not written to its end"
                store.write(key, part, offset, data)
        if version != 3:  # that push fails
            committed = pushed
        asyncio.run(store.keep_only({committed.key}))
        assert sorted(map(str, tmp_path.iterdir())) == committed.paths and store.fault(committed.key) is None
        assert (
            store.read(committed.key, 1, kept_copy.DATA_START) == bytes([committed.version]) * 9 + b"schedule"
        )


def test_requests_do_not_wait_for_ever_on_replacements_that_fail_slowly():
    state = ready(target=1, max_restarts=99)
    state.outage_timeout_s = 1800
    for now in (0, 1000):
        state.lose(*state.members.values(), "no node", now)
        replacement = state.launch(now + 10)
    assert state.fatal(1799, 60) is None and "no node" in state.fatal(1801, 60)
    state.restored(replacement, True, 1900)
    assert state.fatal(1901, 60) is None


def test_each_lost_engine_keeps_its_own_cause():
    state = ready()
    first, second = state.members.values()
    state.lose(first, "it ran out of memory")
    state.lose(second, "it was frozen")
    assert (first.why_lost, second.why_lost) == ("it ran out of memory", "it was frozen")
