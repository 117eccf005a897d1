"""A stream's reader resumes a source by its own `state_dict`, and skips and repeats no row."""

import contextlib
import json
import random
import threading

import datasets
import pytest
import torch

from rollout import InputError
from rollout.client.stream_state import RowReader, SavedState
from tests.stored import V1, V2, V3
from tests.unit.test_json_values import Job, checkpointed
from tests.unit.test_stream_state import rows

ROWS = [f"row {i}" for i in range(12)]


class Counted:
    def __init__(self, rows=ROWS):
        self.rows, self.at, self.given = rows, 0, 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]

    def row(self, at):
        self.given += 1
        return self.rows[at]


class OwnIterator(Counted):
    def __iter__(self):
        return self

    def __next__(self):
        if self.at == len(self.rows):
            raise StopIteration
        self.at += 1
        return self.row(self.at - 1)


class RewindingIterator(OwnIterator):
    def __iter__(self):
        self.at = 0
        return self


class SkipsAtLoad(OwnIterator):
    def load_state_dict(self, state):
        self.at += state["at"]


class CountsBeforeYield(Counted):
    def __iter__(self):
        while self.at < len(self.rows):
            self.at += 1
            yield self.row(self.at - 1)
        self.at = 0  # for the next epoch


class CountsAfterYield(Counted):
    def __iter__(self):
        while self.at < len(self.rows):
            yield self.row(self.at)
            self.at += 1


class IteratorHasTheMethods:
    def __iter__(self):
        return OwnIterator()


class RewindingGenerator(Counted):
    def __iter__(self):
        for self.at, row in enumerate(self.rows, 1):  # noqa: B020
            yield row


class CountsWithoutPosition(Counted):
    def __iter__(self):
        for row in self.rows:
            self.at += 1
            yield row


class SavesOnlyItsRng:
    def __init__(self, rows=ROWS):
        self.rows, self.rng = rows, random.Random(0)

    def __iter__(self):
        for row in self.rows:
            self.rng.random()
            yield row

    def state_dict(self):
        return {"rng": self.rng.getstate()}

    def load_state_dict(self, state):
        self.rng.setstate(state["rng"])


class Cycling(Counted):
    def __iter__(self):
        while self.at < 14:
            self.at += 1
            yield self.row((self.at - 1) % 3)


class Buffered(Counted):
    def __iter__(self):
        while chunk := self.rows[self.at : self.at + 3]:
            self.at += 3
            yield from chunk


class Module(torch.nn.Module):
    def __iter__(self):
        return iter(ROWS)


class Model(Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)


class OnlySaves(OwnIterator):
    load_state_dict = None


class OnlyLoads(OwnIterator):
    state_dict = None


class Loader:
    """Like torchdata's, it has a `dataset`, and its iterator has the two methods too."""

    def __init__(self, dataset):
        self.dataset, self.state_dict, self.load_state_dict = (
            dataset,
            dataset.state_dict,
            dataset.load_state_dict,
        )

    def __iter__(self):
        self.rows = iter(self.dataset)
        return self

    def __next__(self):
        return next(self.rows)


def table():
    return datasets.Dataset.from_dict({"prompt": ROWS}).to_iterable_dataset(num_shards=3)


def generated():
    yield from ({"prompt": row} for row in ROWS)


DATASETS = {
    "plain": table,
    "generator": lambda: datasets.IterableDataset.from_generator(generated),
    "mapped": lambda: table().map(lambda batch: batch, batched=True, batch_size=5).with_format("numpy"),
    "filtered": lambda: table().filter(lambda row: row["prompt"][-1] not in "25"),
    "sliced": lambda: table().skip(2).take(7),
    "repeated": lambda: table().take(5).repeat(2),
    "mixed": lambda: datasets.interleave_datasets([table(), table().skip(6)], [0.5, 0.5], seed=0),
    "shuffled": lambda: table().shuffle(seed=0, buffer_size=6),
    "loader": lambda: Loader(table()),
    "shuffled in a loader": lambda: Loader(table().shuffle(seed=0)),
    "shuffled inside": lambda: datasets.concatenate_datasets([table().take(5), table().shuffle(seed=0)]),
}
WITH_POSITION = [OwnIterator, RewindingIterator, SkipsAtLoad, CountsBeforeYield, CountsAfterYield]
OTHERS = [IteratorHasTheMethods, RewindingGenerator, Buffered, Module, Model, OnlySaves, OnlyLoads]
OTHERS += [CountsWithoutPosition, SavesOnlyItsRng, Cycling]
SOURCES = {kind.__name__: kind for kind in WITH_POSITION + OTHERS} | DATASETS


def take(reader, count=1000):
    taken = {}
    while len(taken) < count and reader.has_more():
        taken.update([reader.take()])
    return taken


def saved(reader, pending=None):
    return SavedState.parse(checkpointed(reader.save(pending or {}, seed=0, dropped=0)))


def assert_resumes(make):
    """From each place, three times running, with rows pending and one read ahead."""
    whole = take(RowReader(make()))
    for first in range(len(whole) + 2):
        rng, reader, pending, done = random.Random(first), RowReader(make()), {}, []
        for count in (first, rng.randrange(3), rng.randrange(6)):
            pending |= take(reader, count)
            done += [(at, pending.pop(at)) for at in list(pending) if rng.random() < 0.6]
            if rng.random() < 0.5:
                reader.has_more()
            state, reader = saved(reader, pending), RowReader(make())
            pending = reader.restore(state)
        assert sorted([*done, *pending.items(), *take(reader).items()]) == list(whole.items()), first


@pytest.mark.parametrize("name", SOURCES)
def test_no_row_is_skipped_or_repeated(name):
    assert_resumes(SOURCES[name])


@pytest.mark.parametrize("kind", WITH_POSITION)
@pytest.mark.parametrize("user_restores", ["never", "before the stream is made", "before its load"])
def test_a_source_with_a_position_is_not_read_again(kind, user_restores):
    reader = RowReader(source := kind())
    state, own = saved(reader, {7: take(reader, 8)[7]}), source.state_dict()
    source = kind([*["changed"] * 7, *ROWS[7:]])
    if user_restores == "before the stream is made":
        source.load_state_dict(own)
    reader = RowReader(source)
    if user_restores == "before its load":
        source.load_state_dict(own)
    assert reader.restore(state) == {7: ROWS[7]} and source.given == 0
    assert list(take(reader).values()) == ROWS[8:]


def test_a_dataset_is_replayed_only_if_it_has_a_shuffle_buffer():
    for name, make in DATASETS.items():
        take(reader := RowReader(make()), 5)
        source = saved(reader).source
        assert source is None if "shuffled" in name else source.has_position, name


class Wrapper:
    """Passes on the state of the dataset that `get` finds in what it holds."""

    def __init__(self, held, get):
        self.held, self.get, self.itself, self.level = held, get, self, 0

    def __iter__(self):
        return iter(self.get(self.held))

    def state_dict(self):
        return {"rows": self.get(self.held).state_dict(), "level": self.level}

    def load_state_dict(self, state):
        self.get(self.held).load_state_dict(state["rows"])
        self.level = state["level"]


HOLDERS = {
    "attribute": lambda rows: Wrapper(rows, lambda held: held),
    "list": lambda rows: Wrapper([(0.5, rows)], lambda held: held[0][1]),
    "dict": lambda rows: Wrapper({"weight": 1, "math": rows}, lambda held: held["math"]),
    "wrapper": lambda rows: Wrapper(Wrapper(rows, lambda held: held), lambda held: held),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_wrapper_of_a_shuffled_dataset_loses_no_row_and_keeps_its_own_state(holder):
    def make():
        many = datasets.Dataset.from_dict({"prompt": [f"row {i}" for i in range(80)]})
        return HOLDERS[holder](many.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=20))

    reader, got = RowReader(source := make()), {}
    source.level = 3
    for count in (7, 1, 30):
        got |= take(reader, count)
        state, reader = saved(reader), RowReader(source := make())
        reader.restore(state)
    assert got | take(reader) == take(RowReader(make())) and source.level == 3
    take(reader := RowReader(HOLDERS[holder](table())), 5)
    assert saved(reader).source.has_position


def test_a_state_that_a_dataset_has_not_applied_yet_is_saved_again():
    take(reader := RowReader(table()), 5)
    state, reader = saved(reader), RowReader(table())
    reader.restore(state)
    assert saved(reader) == state


def test_equal_rows_are_not_taken_for_a_repeat():
    for kind in WITH_POSITION:
        assert_resumes(lambda kind=kind: kind(["same"] * 6))


def test_a_source_that_comes_full_circle_goes_on():
    class Epochs(CountsBeforeYield):
        def __iter__(self):
            while True:
                yield from super().__iter__()

    take(reader := RowReader(Epochs()), 24)
    state, reader = saved(reader), RowReader(Epochs())
    reader.restore(state)
    assert take(reader, 2) == {24: ROWS[0], 25: ROWS[1]}


@pytest.mark.parametrize(("kind", "lost"), [(OwnIterator, [5]), (CountsAfterYield, [])])
def test_a_source_that_raised_goes_on_from_its_own_place(kind, lost):
    class Flaky(kind):
        def row(self, at):
            if at == 5:
                raise OSError("unreadable")
            return super().row(at)

    before = take(reader := RowReader(Flaky()), 5)
    with pytest.raises(OSError, match="unreadable"):
        reader.has_more()
    before |= take(reader, 2)  # a generator has nothing more to give
    state, reader = saved(reader), RowReader(kind())
    reader.restore(state)
    assert list((before | take(reader)).values()) == [row for at, row in enumerate(ROWS) if at not in lost]


class Curriculum:
    """Asks more often for the topics with the lowest rewards."""

    def __init__(self, topics=(0, 1, 2)):
        self.topics, self.rng, self.rewards, self.given = topics, random.Random(0), {}, []

    def __iter__(self):
        while True:
            weights = [1.1 - self.rewards.get(topic, 0) for topic in self.topics]
            (topic,) = self.rng.choices(self.topics, weights)
            self.given.append(len(self.given))
            yield {"prompt": f"topic {topic}", "topic": topic, "id": self.given[-1]}

    def state_dict(self):
        return {"rng": self.rng.getstate(), "rewards": self.rewards, "given": self.given}

    def load_state_dict(self, state):
        self.rng.setstate(state["rng"])
        self.rewards, self.given = state["rewards"], state["given"]


def test_the_state_is_a_copy_and_a_curriculum_goes_on_as_if_it_had_not_stopped():
    pending = take(reader := RowReader(source := Curriculum()), 6)
    source.rewards[1] = 1.0
    state = reader.save(pending, seed=0, dropped=0)
    text, expected = json.dumps(state), take(reader, 30)
    pending[0]["topic"] = source.rewards[2] = "changed"
    for _ in range(2):
        reader = RowReader(Curriculum())
        reader.restore(SavedState.parse(state))[0].clear()
        assert take(reader, 30) == expected and json.dumps(state) == text


@pytest.mark.parametrize("copies", [1, 40])
@pytest.mark.parametrize("kind", [CountsWithoutPosition, SavesOnlyItsRng])
@pytest.mark.parametrize("user_restores", [False, True])
def test_a_state_that_changes_and_is_no_position_does_not_restart_the_rows(kind, copies, user_restores):
    many = [f"row {i // copies}" for i in range(200)]
    reader, got = RowReader(source := kind(many)), {}
    for count in (5, 1, 70, 20):
        got |= take(reader, count)
        state, own = saved(reader), source.state_dict()
        reader = RowReader(source := kind(many))
        if user_restores:
            source.load_state_dict(own)
        reader.restore(state)
    assert got | take(reader) == dict(enumerate(many))
    list(unbroken := kind(many))
    assert source.state_dict() == unbroken.state_dict()


def test_a_source_that_starts_again_and_cannot_be_replayed_is_refused():
    many = [f"row {i}" for i in range(60)]
    take(reader := RowReader(SavesOnlyItsRng(many)), 50)
    state, reader = saved(reader), RowReader(SavesOnlyItsRng([*many[:40], "new", *many[40:]]))
    reader.restore(state)
    with pytest.raises(InputError, match="went back to its start"):
        reader.has_more()


@pytest.mark.parametrize("topics", [(0,), (0, 1), (0, 1, 2)])
def test_a_curriculum_that_draws_its_first_rows_again_by_chance_goes_on(topics):
    class Repetitive(Curriculum):
        def __iter__(self):
            return (row["prompt"] for row in super().__iter__())

    for count in range(2, 40):
        take(reader := RowReader(source := Repetitive(topics)), count // 2)
        source.rewards[0] = 0.7
        take(reader, count - count // 2)
        state, expected = saved(reader), take(reader, 40)
        reader, got = RowReader(Repetitive(topics)), {}
        reader.restore(state)
        reader.has_more()  # what it reads ahead is saved too
        state, reader = saved(reader), RowReader(Repetitive(topics))
        got = reader.restore(state)
        assert got | take(reader, 40 - len(got)) == expected, count


def test_a_state_with_no_position_is_still_restored(caplog):
    class Easiest(Counted):
        def __iter__(self):
            while True:
                yield f"level {self.at}"

    take(reader := RowReader(source := Easiest()), 5)
    source.at = 3
    state, reader = saved(reader, take(reader, 1)), RowReader(Easiest())
    assert reader.restore(state) == {5: "level 3"} and take(reader, 1) == {6: "level 3"}
    assert "state alone" in caplog.text


def test_what_cannot_be_stored_is_refused_at_the_save_and_not_before():
    reader = RowReader(OwnIterator([Job(threading.Lock())] * 3))
    with pytest.raises(InputError, match=r"item 0\['task'\] cannot be stored.*lock"):
        saved(reader, take(reader, 2))
    source = OwnIterator()
    source.state_dict = lambda: {"lock": threading.Lock()}
    reader = RowReader(source)
    assert list(take(reader).values()) == ROWS
    with pytest.raises(InputError, match=r"the source's state_dict\(\)\['lock'\] cannot be stored"):
        saved(reader)


def test_a_failed_load_leaves_a_stream_that_neither_reads_nor_saves():
    take(reader := RowReader(Curriculum()), 5)
    state, reader = saved(reader), RowReader(OwnIterator())
    with contextlib.suppress(KeyError):
        reader.restore(state)
    for call in (reader.has_more, lambda: saved(reader)):
        with pytest.raises(InputError, match="load_state_dict failed"):
            call()


def test_a_source_that_has_lost_its_methods_is_replayed():
    take(reader := RowReader(OwnIterator()), 5)
    state = saved(reader, {3: ROWS[3]})
    assert RowReader(ROWS).restore(state) == {3: ROWS[3]}
    with pytest.raises(InputError, match="The saved source had `state_dict`"):
        RowReader(ROWS[1:]).restore(state)


@pytest.mark.parametrize("file", [V1 / "stream_images.json", V2 / "stream.json"], ids=["1", "2"])
def test_an_earlier_format_is_replayed_and_then_saved_with_the_sources_state(file):
    reader = RowReader(OwnIterator([*rows(), "next"]))
    pending = reader.restore(SavedState.parse(json.loads(file.read_text())))
    assert pending == {2: rows()[2], 4: rows()[4]}
    state, reader = saved(reader, pending), RowReader(OwnIterator([*"other", "next"]))
    assert reader.restore(state) == pending and take(reader) == {5: "next"}


def stored_items():
    return {2: rows()[2], 4: rows()[4] | {"ids": (1, 2**70), "sampling": rows()[1]["sampling"], 7: b"\xff"}}


def test_format_3_loads_by_the_sources_state_or_by_a_replay():
    state = SavedState.parse(json.loads((V3 / "stream.json").read_text()))
    reader = RowReader(OwnIterator([*"other", "next"]))
    assert reader.restore(state) == stored_items() and take(reader) == {5: "next"}
    assert RowReader(rows()).restore(state) == {2: rows()[2], 4: rows()[4]}
