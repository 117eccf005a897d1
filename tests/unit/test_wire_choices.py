import pytest

from rollout.errors import ConfigError, SyncError
from rollout.weights.buffers import choose_staging, host_room
from rollout.weights.transports import choose_transport
from rollout.weights.transports.monitor import PeerMonitor, PeerReport

GB = 2**30


def test_nccl_is_chosen_between_distinct_gpus_unless_gloo_is_asked_for():
    assert [choose_transport(asked, ["a"], ["b", "c"]) for asked in ("auto", "nccl", "gloo")] == [
        "nccl",
        "nccl",
        "gloo",
    ]


@pytest.mark.parametrize(
    ("trainer", "engines", "obstacle"),
    [
        (["a", None], ["b"], "the trainer's weights are not on a GPU"),
        (["a"], ["b", None], "an engine is not on a GPU"),
        (["a"], ["b", "a"], "the trainer shares GPU a"),
        (["a"], ["b", "b"], "two engines share a GPU"),
        (["a", "a"], ["b"], "two ranks of the trainer share a GPU"),
    ],
)
def test_otherwise_auto_is_gloo_and_nccl_is_refused(trainer, engines, obstacle):
    assert choose_transport("auto", trainer, engines) == "gloo"
    with pytest.raises(SyncError, match=obstacle):
        choose_transport("nccl", trainer, engines)


@pytest.mark.parametrize(
    ("asked", "staging_buffer", "device", "host", "chosen"),
    [
        ("auto", 16, 56, 1000, "device"),  # 8B on one H100
        ("auto", 64, 40, 1000, "host"),  # 32B on two
        ("auto", 140, 37, 200, "none"),
        ("auto", 1, None, 20, "host"),
        ("auto", 11, None, 20, "none"),
        ("device", 30, 40, 0, "device"),
        ("device", 1, None, 20, "device"),
        ("host", 19, 100, 20, "host"),
        ("none", 1, 100, 100, "none"),
    ],
)
def test_staging_goes_where_it_fits(asked, staging_buffer, device, host, chosen):
    assert choose_staging(asked, staging_buffer * GB, device and device * GB, host * GB) == chosen


@pytest.mark.parametrize("asked", ["device", "host"])
def test_staging_that_cannot_fit_says_what_is_needed(asked):
    with pytest.raises(ConfigError, match=rf"{asked} memory needs 64\.00 GiB, and 40\.00 GiB is available"):
        choose_staging(asked, 64 * GB, 40 * GB, 40 * GB)


@pytest.mark.parametrize(("limit", "room"), [("max", 1024_000), ("9000000", 1024_000), ("5000", 2500)])
def test_host_room_respects_a_containers_limit(tmp_path, limit, room):
    for name, text in {
        "proc/meminfo": "MemTotal: 4000 kB\nMemAvailable: 1000 kB\n",
        "sys/fs/cgroup/memory.max": limit,
        "sys/fs/cgroup/memory.current": "3000",
        "sys/fs/cgroup/memory.stat": "anon 2500\ninactive_file 500\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_room(tmp_path) == room


@pytest.mark.parametrize(
    ("a", "b", "blamed"),
    [
        (
            PeerReport(2, 3, 1),
            PeerReport(1, 5, 4),
            ("b", "it stopped answering"),
        ),  # though a is further behind
        (PeerReport(2, 3, 1, left=True), PeerReport(1, 5, 4), ("b", "it stopped answering")),
        (PeerReport(2, 3, 1), PeerReport(1, 5, 4, left=True), ("b", "it left the group")),
        (
            PeerReport(2, 9, 3),
            PeerReport(2, 5, 4),
            ("b", "it fell behind"),
        ),  # a waits for what b has not posted
        (
            PeerReport(2, 9, 3),
            PeerReport(1, 9, 9),
            ("a", "it fell behind"),
        ),  # b is silent because it has finished
        (PeerReport(2, 0, 0), PeerReport(), ("b", "it never joined")),
    ],
)
def test_the_rank_that_holds_up_the_others_is_blamed(a, b, blamed):
    monitor = PeerMonitor(["a", "b"])
    monitor.update([PeerReport(1), PeerReport(1)], now=0)
    monitor.update([a, b], now=10)
    assert monitor.blame(goal=9, now=10) == blamed


@pytest.mark.parametrize(
    ("trainer", "engines", "chosen"),
    [
        (["a"], ["b"], "nccl"),
        (["a", "b"], ["a", "b"], "ipc"),
        ([None], ["a"], "shm"),
        ([None], [None], "shm"),
    ],
)
def test_ranks_on_one_machine_share_memory_where_nccl_cannot_run(trainer, engines, chosen):
    assert choose_transport("auto", trainer, engines, together=True) == chosen
    assert [choose_transport(asked, trainer, engines, True) for asked in ("shm", "gloo")] == ["shm", "gloo"]
    for asked in ("ipc", "shm"):
        with pytest.raises(SyncError, match=f"transport '{asked}' is impossible"):
            choose_transport(asked, trainer, engines, together=False)
