"""The tokens that a constraint allowed at each step, rebuilt with xgrammar."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.alignment.plan import spans
from rollout.alignment.reference import Reference, load_tokenizer
from rollout.errors import InputError, one_line
from rollout.sampling import Sampling
from rollout.types import Trajectory, Turn

_CACHE_BYTES = 256 << 20


class BadGrammar(InputError):
    """A constraint that does not compile."""


class Grammars:
    """Compiles constraints as an engine does. Nothing is loaded until one is needed."""

    def __init__(self, tokenizer: Any, fallbacks: Sequence[str]) -> None:
        self._tokenizer, self._fallbacks = tokenizer, fallbacks
        self._compilers: dict[tuple[int, bool], Any] = {}
        self._problems: dict[tuple[Any, ...], str | None] = {}

    def problem(self, reference: Reference, sample: Trajectory, sampling: Sampling) -> str | None:
        """Why the constraint does not compile, if it does not."""
        if (key := (sampling.constraint, sample.strict_json, reference.vocab)) not in self._problems:
            try:
                self._matcher(reference, sampling, sample)
            except BadGrammar as error:
                self._problems[key] = str(error)
        return self._problems.setdefault(key, None)

    def masks(
        self, reference: Reference, sample: Trajectory, start: int, end: int
    ) -> Iterator[np.ndarray | None]:
        """One packed mask for each sampled token in `start:end`, or None where any token is allowed."""
        for turn in spans(sample):
            if (first := max(turn.start, start)) < (last := min(turn.end, end)):
                yield from self.turn_masks(reference, sample, turn, first, last)

    def turn_masks(
        self, reference: Reference, sample: Trajectory, turn: Turn, first: int, last: int
    ) -> Iterator[np.ndarray | None]:
        """The same for `first:last`, which lie within `turn`."""
        if turn.sampling.constraint is None:
            yield from [None] * (last - first)
            return
        matcher = self._matcher(reference, turn.sampling, sample)
        alive = True
        for index in range(turn.start, last):
            alive = alive and not matcher.is_terminated()
            if index >= first:
                yield _next_mask(matcher, reference.vocab) if alive else None
            # The mask already exposes a refused token. The grammar's state after it is unknown.
            alive = alive and _accept(matcher, sample.token_ids[index], reference.vocab)

    def _matcher(self, reference: Reference, sampling: Sampling, sample: Trajectory) -> Any:
        import xgrammar

        from scheduler_ext.grammar.schemas import StrictCompiler

        assert sampling.constraint is not None
        kind, text = sampling.constraint
        lark = kind == "grammar" and "::=" not in re.sub(r"(#|//).*", "", text)
        compiler = self._compiler(reference, special_tokens=lark or kind == "structural_tag")
        compiler = StrictCompiler(compiler) if sample.strict_json else compiler
        try:
            if kind == "json_schema":
                compiled = compiler.compile_json_schema(text, any_whitespace=True)
            elif kind == "structural_tag":
                compiled = compiler.compile_structural_tag(*_tag_arguments(text))
            elif kind == "regex":
                compiled = compiler.compile_regex(text)
            elif kind == "choice":
                literals = (json.dumps(option, ensure_ascii=False) for option in sampling.choice or ())
                compiled = compiler.compile_grammar("root ::= " + " | ".join(literals))
            else:
                compiled = compiler.compile_lark(text) if lark else compiler.compile_grammar(text)
        except (RuntimeError, ValueError, KeyError, TypeError) as error:
            raise BadGrammar(f"its {kind} does not compile: {one_line(error)}") from error
        stops = {*(sample.eos_token_ids or self._default_eos(reference)), *sampling.stop_token_ids}
        return xgrammar.GrammarMatcher(compiled, override_stop_tokens=sorted(stops) or None)

    def _default_eos(self, reference: Reference) -> list[int]:
        listed = getattr(getattr(reference.model, "generation_config", None), "eos_token_id", None)
        found = [*(listed if isinstance(listed, list) else [listed]), self._tokenizer.eos_token_id]
        return [token for token in found if token is not None]

    def _compiler(self, reference: Reference, special_tokens: bool) -> Any:
        import xgrammar

        key = (reference.vocab, special_tokens)
        if key not in self._compilers:
            tokenizer = self._find_tokenizer(reference)
            info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=reference.vocab)
            if not special_tokens:  # hide them, or the grammar would allow one inside a JSON string
                special = {i for i, added in tokenizer.added_tokens_decoder.items() if added.special}
                by_id = {i: piece for piece, i in tokenizer.get_vocab().items() if i not in special}
                pieces = [by_id.get(i, "") for i in range(reference.vocab)]
                info = xgrammar.TokenizerInfo.from_vocab_and_metadata(pieces, info.dump_metadata())
            self._compilers[key] = xgrammar.GrammarCompiler(info, cache_limit_bytes=_CACHE_BYTES)
        return self._compilers[key]

    def _find_tokenizer(self, reference: Reference) -> Any:
        if isinstance(self._tokenizer, str | os.PathLike):
            self._tokenizer = load_tokenizer(os.fspath(self._tokenizer))
        causes = []
        for name in dict.fromkeys([getattr(reference.model, "name_or_path", ""), *self._fallbacks]):
            if self._tokenizer is None and name:
                try:
                    self._tokenizer = load_tokenizer(name)
                except InputError as error:
                    causes.append(f" ({error})")
        if self._tokenizer is None:
            raise InputError(
                f"replaying a grammar needs the tokenizer: give `tokenizer`{''.join(causes[:1])}"
            )
        return self._tokenizer


def _tag_arguments(text: str) -> tuple[Any, ...]:
    """vLLM also takes an older form, with `structures` and `triggers`."""
    import xgrammar

    if "structures" not in (tag := json.loads(text)):
        return (text,)
    items = [each | {"schema": json.dumps(each["schema"])} for each in tag["structures"]]
    return [xgrammar.StructuralTagItem(**item) for item in items], tag["triggers"]


def unpack(masks: Sequence[np.ndarray | None], vocab: int, device: torch.device) -> Tensor | None:
    """Packed masks as rows of booleans, or None if nothing is masked. They cross to a GPU packed."""
    if all(mask is None for mask in masks):
        return None
    anything = np.full((vocab + 31) // 32, -1, np.int32)
    packed = np.stack([anything if mask is None else mask for mask in masks]).view(np.uint8)
    # For each value of a byte, its eight booleans as one word.
    words = np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little").view(np.int64)
    table, places = torch.from_numpy(words).to(device), torch.from_numpy(packed).to(device).int()
    return table.index_select(0, places.flatten()).view(torch.bool).view(len(masks), -1)[:, :vocab]


def _next_mask(matcher: Any, vocab: int) -> np.ndarray:
    import xgrammar

    mask = xgrammar.allocate_token_bitmask(1, vocab)
    matcher.fill_next_token_bitmask(mask)
    return mask[0].numpy()


def _accept(matcher: Any, token: int, vocab: int) -> bool:
    return token < vocab and matcher.accept_token(token)
