"""Python values as plain JSON data, and back. A stream's saved state holds these, so a change needs a new format of it.

What JSON has stays as it is. Any other value becomes `{"$kind": content}`. Objects are taken apart by pickle's
protocol, but `decode` calls only the constructors of data types, where `pickle.loads` would call any function.
"""

from __future__ import annotations

import base64
import copyreg
import enum
import inspect
import math
import pkgutil
import re
import sys
import zlib
from typing import Any

import msgspec
import PIL.Image

from rollout.common import image_files
from rollout.errors import InputError, one_line
from rollout.sampling import Sampling

_CONSTRUCTORS = re.compile(
    r"builtins:(set|frozenset|bytearray|range|complex)|copyreg:__newobj(_ex)?__|re:_compile|array:_array_reconstructor"
    r"|collections:(OrderedDict|defaultdict|Counter|deque)|datetime:(date|time|datetime|timedelta|timezone)"
    r"|decimal:Decimal|fractions:Fraction|pathlib[\w.]*:\w*Path|random:Random|zoneinfo:ZoneInfo\._unpickle"
    r"|numpy:dtype|numpy\._?core\.multiarray:(_reconstruct|scalar)|numpy\.random\.[\w.]+:(__\w+_ctor|__pyx_unpickle_\w+)"
    r"|pandas\._libs\.tslibs\.\w+:\w+_unpickle|pandas\._libs\.tslibs\.\w+:_unpickle_\w+|torch(\._C)?:(Size|device|Generator)"
)


def encode(value: Any, name: str) -> Any:
    """A copy that shares nothing with `value`. `name` says what it is, in an error."""
    try:
        return _encode(value, ())
    except Exception as error:  # noqa: BLE001 - an object's own methods may raise anything
        path = "".join(reversed(getattr(error, "__notes__", ())))
        raise InputError(f"{name}{path} cannot be stored: {one_line(error)}") from None


def decode(data: Any, name: str) -> Any:
    try:
        return _decode(data)
    except Exception as error:  # noqa: BLE001 - such as a class that has been renamed since
        raise InputError(f"{name} cannot be restored: {one_line(error)}") from None


def _is_json(value: Any) -> bool:
    kind = type(value)
    if kind is int:
        return value.bit_length() < 64
    return kind is str or kind is bool or value is None or (kind is float and math.isfinite(value))


def _encode(value: Any, parents: tuple[int, ...]) -> Any:
    if _is_json(value):
        return value
    if id(value) in parents:
        raise ValueError("it contains itself")
    kind, parents = type(value), (*parents, id(value))

    def part(each: Any, key: Any = None) -> Any:
        try:
            return _encode(each, parents)
        except Exception as error:
            if key is not None:
                error.add_note(f"[{key!r}]")
            raise

    if kind is list:
        return [each if _is_json(each) else part(each) for each in value]
    if kind is dict:
        if all(type(key) is str and not key.startswith("$") for key in value):
            return {key: part(each, key) for key, each in value.items()}
        return {"$dict": [[part(key), part(each, key)] for key, each in value.items()]}
    if kind is tuple:
        return {"$tuple": part(list(value))}
    if kind is int:
        return {"$int": hex(value)}
    if kind is float:
        return {"$float": repr(value)}
    if kind in (bytes, memoryview):
        return {"$bytes": base64.b64encode(zlib.compress(bytes(value), 1)).decode()}
    if kind is Sampling:  # a later release may add fields
        return {"$sampling": part(value.model_dump(exclude_unset=True))}
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        flat = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        content = flat.view(torch.uint8).numpy().tobytes()
        return {"$tensor": part([content, value.dtype, list(value.shape), str(value.device)])}
    if isinstance(value, PIL.Image.Image):
        try:
            image_files.load(value)
        except Exception:  # noqa: BLE001 - a damaged image must fail its own row, and not the checkpoint
            return part(b"")
    if isinstance(value, type) or inspect.isfunction(value) or inspect.isbuiltin(value):
        return {"$name": _name_of(value)}
    if isinstance(value, enum.Enum):
        return {"$object": part([kind, [value.value], None, [], []])}
    reducer = copyreg.dispatch_table.get(kind)
    if isinstance(reduced := reducer(value) if reducer else value.__reduce_ex__(4), str):
        return {"$name": _name_of(value, reduced)}
    make, arguments, *rest = reduced
    state, items, pairs = [*rest, None, None, None][:3]
    if not _is_constructor(make):
        raise TypeError(f"a {kind.__name__} is not plain data")
    return {"$object": part([make, list(arguments), state, list(items or ()), list(map(list, pairs or ()))])}


def _full_name(value: Any, name: str | None = None) -> str:
    module = getattr(value, "__module__", None) or getattr(value, "__self__", type(value)).__module__
    return f"{module}:{name or value.__qualname__}"


def _name_of(value: Any, name: str | None = None) -> str:
    name = _full_name(value, name)
    try:
        if (found := pkgutil.resolve_name(name)) is value or found == value:
            return name
    except (ImportError, AttributeError, ValueError):
        pass
    raise TypeError(f"{name} cannot be imported by name; define it at the top level of a module")


def _is_constructor(make: Any) -> bool:
    if isinstance(make, type) and issubclass(make, enum.Enum | msgspec.Struct):
        return True
    return bool(_CONSTRUCTORS.fullmatch(_full_name(make)))


def _decode(data: Any) -> Any:
    if isinstance(data, list):
        return list(map(_decode, data))
    if not isinstance(data, dict):
        return data
    if not (tag := next(iter(data), "")).startswith("$"):
        return {key: _decode(each) for key, each in data.items()}
    return _DECODERS[tag](_decode(data[tag]))


def _tensor(content: bytes, dtype: Any, shape: list[int], device: str) -> Any:
    import torch

    flat = torch.frombuffer(bytearray(content), dtype=dtype) if content else torch.empty(0, dtype=dtype)
    return flat.reshape(shape).to(device)


def _object(make: Any, arguments: list[Any], state: Any, items: list[Any], pairs: list[Any]) -> Any:
    if not _is_constructor(make):
        raise TypeError(f"{_full_name(make)} is not the constructor of a data type")
    value = make(*arguments)
    if state is not None and hasattr(value, "__setstate__"):
        value.__setstate__(state)
    elif state is not None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        if attributes:
            vars(value).update(attributes)
        for name, each in slots.items():
            object.__setattr__(value, name, each)
    for each in items:
        value.append(each)
    for key, each in pairs:
        value[key] = each
    return value


_DECODERS: dict[str, Any] = {
    "$dict": dict,
    "$tuple": tuple,
    "$int": lambda text: int(text, 16),
    "$float": float,
    "$bytes": lambda text: zlib.decompress(base64.b64decode(text)),
    "$sampling": lambda fields: Sampling(**fields),
    "$name": pkgutil.resolve_name,
    "$tensor": lambda parts: _tensor(*parts),
    "$object": lambda parts: _object(*parts),
}
