"""Made-up agents' runs, with forks from the real tree, and records of them from the real writer."""

import functools
import random

from rollout.client.tree import Node, Tree
from rollout.storage.parts import RecordedGroup, RecordWriter
from rollout.storage.record import Entry, Interval, RecordedSync
from rollout.types import Timing, Trajectory

T0 = 1_800_000_000.0
HOSTILE = (
    '</script><script>alert(1)</script><img src=x onerror=alert(2)><a href="x">y</a> [bold]\x1b[2J\u202e é€😀'
)
SPELLED = HOSTILE.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")
SYSTEM = 'You count stock. Call a tool like this:\n<tool_call>\n{"name": ..., "arguments": ...}\n</tool_call>'
THOUGHT = "<think>\nI should look it up.\n</think>\n"
CALL = THOUGHT + '<tool_call>\n{"name": "stock", "arguments": {"item": "%s"}}\n</tool_call><|im_end|>'
RESULT = "\n<|im_start|>user\n<tool_response>\n%s\n</tool_response><|im_end|>\n<|im_start|>assistant\n"


@functools.cache
def tokenizer():
    from tests.agents import make_agent_tokenizer

    return make_agent_tokenizer([SYSTEM, CALL, RESULT, "How many bolts are there? There are 7."])


def encode(text):
    return tokenizer().encode(text, add_special_tokens=False)


def chat(question):
    return f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def sample(text="There are 7.", question="How many bolts?", version=0, at=T0, **fields):
    ids, rng = encode(text), random.Random(text)
    timing = Timing(1.0, 0.5, 2.0, engine="engine-0", began_at=at, kv_wait_s=0.25)
    logprobs = [-(rng.expovariate(1) ** 2) for _ in ids]
    fields = {"text": text, "finish_reason": "stop", "timings": [timing]} | fields
    return Trajectory(encode(chat(question)), ids, logprobs, [version] * len(ids), **fields)


def agent_run(
    question="How many bolts?", calls=1, result="7", answers=("It is 9.", "There are 7."), **fields
):
    """It calls a tool, and then answers. Each answer after the first is a retry, which forks."""
    version, at = fields.pop("version", 0), fields.pop("at", T0)
    tree, node, observed, timings = Tree(), Node.root(encode(chat(question))), [], {}
    for number, text in enumerate([*[CALL % "bolts"] * calls, *answers]):
        turn = sample(text, version=version + (number >= calls), at=at + 5 * number)
        child = tree.add(node, observed, turn, number, "retry")
        timings[text, min(number, calls)] = turn.timings[0]._replace(outside_s=1.5 * bool(number))
        if number < calls:
            node, observed = child, encode(RESULT % result)
    leaves = tree.trajectories(Trajectory([], [], [], [], **fields))
    for leaf, answer in zip(leaves, answers, strict=True):
        own = [(CALL % "bolts", number) for number in range(len(leaf.turns) - 1)] + [(answer, calls)]
        leaf.timings = [timings[key] for key in own]
    return leaves


def write(folder, groups, events=(), model="tiny"):
    """One writer. `groups` are pairs of an entry's fields and its trajectories."""
    syncs = [[event for event in events if isinstance(event, RecordedSync)]]
    tokenizer_json = tokenizer().backend_tokenizer.to_str()
    writer = RecordWriter(folder, model, tokenizer_json, syncs=lambda: syncs.pop() if syncs else [])
    for event in events:
        if isinstance(event, Interval):
            writer.note(event)
    for number, (fields, samples) in enumerate(groups):
        entry = Entry(f"{writer.id}-{number}", **{"fate": "taken", "recorded_at": T0 + 10} | fields)
        writer.add(RecordedGroup(entry, lambda samples=samples: samples))
    writer.flush()
    writer.close()
    return folder


def write_day(folder, steps, at=T0, groups=2, **run):
    """A stream that syncs every 20 s. In each step the last group is filtered, and its rewards are 0."""
    made, events = [], []
    for version, step in enumerate(steps):
        began = at + 20 * version
        for index in range(groups):
            is_taken, runs = index < groups - 1, []
            for number in range(3):
                labels = {"prompt_index": version * groups + index, "sample_index": number}
                rewards = {"right": float(is_taken and number <= version % 3), "format": 0.5 * is_taken}
                runs += agent_run(
                    f"How many bolts in bin {version * groups + index}?",
                    answers=["It is 9.", "There are 7."][number > 0 :],
                    version=version,
                    at=began + number,
                    run_id=f"run-{at:.0f}-{version}-{index}-{number}",
                    **labels | {"rewards": rewards} | run,
                )
            fate = "taken" if is_taken else "filtered"
            made.append(
                (dict(fate=fate, recorded_at=began + 20, version=version, step=step, staleness=1), runs)
            )
        trainer, engines = {"trainer": 5.0, "tools": 12.0, "sync": 3.0}, {"decode": 15.0, "tools": 5.0}
        events += [
            Interval(began, began + 20, version, step, trainer, engines),
            RecordedSync(version + 1, began + 17, 3, 1, step),
        ]
    return write(folder, made, events)
