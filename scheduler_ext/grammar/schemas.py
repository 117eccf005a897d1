"""Mends the grammars that xgrammar makes of JSON schemas. The engine, its trials and the checker all compile with this.

In a string with `minLength` or `maxLength`, xgrammar allows raw control characters, which are not JSON.
"""

from __future__ import annotations

import functools
from typing import Any

import xgrammar

from scheduler_ext import patches

_LOOSE, _STRICT = r"[^\"\\\r\n]", r"[^\0-\x1f\"\\]"


class StrictCompiler:
    """An `xgrammar.GrammarCompiler` whose JSON always parses."""

    def __init__(self, compiler: Any) -> None:
        self._compiler = compiler

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compiler, name)

    def compile_json_schema(self, schema: str, **options: Any) -> Any:
        if "Length" not in schema:
            return self._compiler.compile_json_schema(schema, **options)
        return self._mended(xgrammar.Grammar.from_json_schema(schema, **options))

    def compile_structural_tag(self, *tag: Any) -> Any:
        if "Length" not in str(tag):
            return self._compiler.compile_structural_tag(*tag)
        return self._mended(xgrammar.Grammar.from_structural_tag(*tag))

    def _mended(self, grammar: Any) -> Any:
        return self._compiler.compile_grammar(str(grammar).replace(_LOOSE, _STRICT))


@functools.cache
def install() -> None:
    """Make vLLM compile with it."""
    create = patches.CREATE_COMPILER.stock()
    patches.CREATE_COMPILER.apply(staticmethod(lambda info: StrictCompiler(create(info))))
