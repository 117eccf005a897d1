"""Rescoring replays the grammar's mask."""

import functools
from dataclasses import replace

import pytest
import xgrammar

from rollout.alignment import audit
from rollout.errors import InputError
from rollout.sampling import Sampling
from rollout.types import Trajectory, Turn
from tests import tiny
from tests.plant import corrupt
from tests.unit.test_alignment_support import found, generate, model, prompts

MODELS = {0: model(0), 1: model(1)}
STAMPS = [0] * 4 + [1] * 8
TOKENIZER = tiny.make_tokenizer()
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}


@functools.cache
def compiler():
    pieces = TOKENIZER.convert_ids_to_tokens(range(len(tiny.SPECIAL), len(TOKENIZER)))
    vocab = [""] * len(tiny.SPECIAL) + pieces
    info = xgrammar.TokenizerInfo(
        vocab, xgrammar.VocabType.BYTE_LEVEL, vocab_size=tiny.VOCAB, stop_token_ids=[2]
    )
    return xgrammar.GrammarCompiler(info)


def constrained(compiled, batch, stamps=STAMPS, **settings):
    stops = [tiny.EOS, *settings.get("stop_token_ids", ())]
    matchers = [xgrammar.GrammarMatcher(compiled, override_stop_tokens=stops) for _ in batch]
    return generate(MODELS, stamps, batch, matchers=matchers, **settings)


def letters(count=1, batch=None, **settings):
    regex = "[a-m]{3}[0-9]+[n-z]{30}"
    return constrained(compiler().compile_regex(regex), batch or prompts(count), regex=regex, **settings)


def test_every_kind_of_constraint_passes_beside_free_samples():
    compile_ = compiler()
    choices = 'root ::= "say \\"hi\\"" | "a\\\\b\\n" | "né"'
    ebnf, lark = 'root ::= "x" [a-z]+', 'start: "x" /[a-z]+/'
    samples = [
        *letters(2, temperature=0.8, top_k=6, top_p=0.9),
        *letters(2, temperature=0),
        *letters(1, keep_kv=True),
        *constrained(compile_.compile_json_schema(SCHEMA), prompts(3), json_schema=SCHEMA),
        *constrained(
            compile_.compile_regex('[^"]*'), prompts(2), regex='[^"]*'
        ),  # could spell a special token
        *constrained(compile_.compile_grammar(choices), prompts(4), choice=('say "hi"', "a\\b\n", "né")),
        *constrained(compile_.compile_grammar(ebnf), prompts(1), grammar=ebnf, stop_token_ids=(tiny.TURN,)),
        *constrained(compile_.compile_lark(lark), prompts(1), grammar=lark),
        *generate(MODELS, STAMPS, prompts(2)),
    ]
    report = audit(samples, MODELS, tokenizer=TOKENIZER)
    assert report.ok, report.summary()
    assert report.checked_tokens == len(samples) * len(STAMPS)


def test_faults_under_a_grammar():
    first, second = letters(2)
    (free,) = generate(MODELS, STAMPS, prompts(1))
    samples = [
        corrupt(first, "dropped", 4),
        corrupt(second, "replaced", 1, token=TOKENIZER.convert_tokens_to_ids("!")),
        replace(free, sampling=first.sampling),  # the engine ignored the grammar
        replace(free, sampling=Sampling(regex="(")),
    ]
    assert found(audit(samples, MODELS, tokenizer=TOKENIZER)) == [
        (0, 4, "lost"),
        (1, 1, "diverged"),
        (2, 0, "diverged"),
        (3, 0, "bad_grammar"),
    ]


def test_the_grammar_restarts_at_each_turn():
    (first,) = letters(stamps=[0] * 5)
    (second,) = letters(batch=[[*first.prompt_ids, *first.token_ids, 9]], stamps=[1] * 5)
    episode = Trajectory(
        first.prompt_ids,
        [*first.token_ids, 9, *second.token_ids],
        [*first.logprobs, 0.0, *second.logprobs],
        [*first.versions, -1, *second.versions],
        turns=[Turn(0, 5, first.sampling), Turn(6, 11, second.sampling)],
    )
    assert audit([episode], MODELS, tokenizer=TOKENIZER).ok


def test_the_tokenizer_comes_from_any_checkpoint(tmp_path):
    with pytest.raises(InputError, match="needs the tokenizer"):
        audit(letters(), MODELS)
    assert audit(letters(), {0: model(0), 1: tiny.save_model(tmp_path, 1)}).ok
