"""Replaces a module's method for a while, on that one instance."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn


@contextmanager
def overriding(module: nn.Module, name: str, method: Callable[..., Any]) -> Iterator[None]:
    earlier = vars(module).get(name)
    vars(module)[name] = method
    try:
        yield
    finally:
        del vars(module)[name]
        if earlier is not None:
            vars(module)[name] = earlier


@contextmanager
def memoized(modules: Iterable[nn.Module], name: str, results: dict[nn.Module, Any]) -> Iterator[None]:
    """Each module's method runs only if `results` has nothing for it. The caller vouches for equal arguments."""

    def call(module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if module not in results:
            results[module] = method(*args, **kwargs)
        return results[module]

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(overriding(module, name, partial(call, module, getattr(module, name))))
        yield
