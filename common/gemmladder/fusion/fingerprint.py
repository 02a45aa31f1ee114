"""Tells, without calling it, whether a function would still be traced to the same expression.

A fingerprint is the function's code, and the present value of all that the code reads from outside:
its defaults, its closure and its globals, with any attributes of those. A function among them is
followed in turn. If something cannot be summed up in this way, there is no fingerprint.
"""

import dis
import functools
import types
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import nn

from gemmladder.pytorch import private

_PLAIN = {int, bool, str, type(None), torch.dtype, torch.device, torch.Size, range}
_LIBRARIES = {"torch", "math", "operator", "_operator"}  # their functions depend on no hidden state
_BUILTINS = {abs, min, max, pow, round, sum, len, float, int, bool, range, zip, enumerate, tuple}
_ROUTINES = (
    type, types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType,
    type(torch.ops.aten.add), type(torch.ops.aten.add.Tensor),
)  # fmt: skip
_DEEPEST = 16


class _OpaqueError(Exception):
    pass


class _Read(NamedTuple):
    """A name and the attributes that follow it, as in `self.config.scale`."""

    place: str  # "global", "closure" or "self"
    name: str
    attributes: tuple[str, ...]


def fingerprint(fn: object) -> Hashable | None:
    try:
        return _of(fn, _DEEPEST)
    except (_OpaqueError, AttributeError, KeyError, ValueError):  # or a name is not yet bound
        return None


def _of(x: Any, depth: int) -> Hashable:
    kind: Any = type(x)
    if kind is float:
        return float.hex(x)  # 0.0 equals -0.0, and a NaN nothing
    if kind in _PLAIN:
        return kind, x
    if not (depth := depth - 1):
        raise _OpaqueError
    if kind is types.FunctionType and not _is_from_a_library(x):
        return _of_function(x, None, depth)
    if kind is types.MethodType:
        return _of_function(x.__func__, x.__self__, depth)
    if kind is functools.partial:
        return kind, _of((x.func, x.args, x.keywords), depth)
    if kind in (list, dict) or isinstance(x, tuple):
        return kind, *[_of(item, depth) for item in (x.items() if kind is dict else x)]
    if isinstance(x, nn.Module) and not (private.has_hooks(x) or private.has_global_hooks()):
        public = [value for name, value in vars(x).items() if not name.startswith("_")]
        return _of((x.forward, public, *x.children()), depth)
    if kind is types.BuiltinMethodType and type(x.__self__) in (list, dict):
        return x.__name__, _of(x.__self__, depth)
    if isinstance(x, _ROUTINES) and (x in _BUILTINS or _is_from_a_library(x)):
        return x
    raise _OpaqueError


def _is_from_a_library(x: Any) -> bool:
    if isinstance(x, types.FunctionType):  # its `__module__` may be that of a function it wraps
        module = x.__globals__.get("__name__")
    else:  # a method of Tensor has no module of its own
        module = getattr(getattr(x, "__objclass__", x), "__module__", None)
    return (module or "").partition(".")[0] in _LIBRARIES


def _of_function(fn: Any, owner: object, depth: int) -> Hashable:
    code = fn.__code__
    found: list[Hashable] = [code]
    if fn.__defaults__ or fn.__kwdefaults__:
        found.append(_of((fn.__defaults__, fn.__kwdefaults__), depth))
    for place, name, attributes in _reads(code, is_method=owner is not None):
        if place == "closure":
            value = fn.__closure__[code.co_freevars.index(name)].cell_contents
        elif place == "global":
            value = fn.__globals__[name] if name in fn.__globals__ else fn.__builtins__[name]
        else:
            value = owner
        for attribute in attributes:
            value = getattr(value, attribute)
        found.append(_of(value, depth))
    return tuple(found)


@functools.lru_cache(maxsize=1024)
def _reads(code: types.CodeType, is_method: bool) -> tuple[_Read, ...]:
    places = dict.fromkeys(code.co_freevars, "closure")
    if is_method:
        if not code.co_argcount or "__class__" in places:  # super() reads `self` unseen
            raise _OpaqueError
        places[code.co_varnames[0]] = "self"
    return tuple(dict.fromkeys(_scan(code, places)))


def _scan(code: types.CodeType, places: dict[str, str]) -> list[_Read]:
    """What `code` reads, and any lambda or comprehension within it."""
    reads: list[_Read] = []
    continues = False  # whether the instruction before loaded the last of `reads`
    for instruction in dis.get_instructions(code):
        kind, argument = instruction.opname, instruction.argval
        count = len(reads)
        if kind == "IMPORT_NAME":
            raise _OpaqueError
        if kind in ("LOAD_ATTR", "LOAD_METHOD") and continues and not instruction.is_jump_target:
            reads[-1] = reads[-1]._replace(attributes=(*reads[-1].attributes, argument))
            continue
        if kind == "LOAD_GLOBAL":
            reads.append(_Read("global", argument, ()))
        elif "LOAD_DEREF" in kind or "LOAD_FAST" in kind:  # which may load two names at once
            names = argument if isinstance(argument, tuple) else (argument,)
            reads += [_Read(places[name], name, ()) for name in names if name in places]
            count = count if names[-1] in places else len(reads)
        continues = len(reads) > count
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            reads += _scan(inner, {k: v for k, v in places.items() if k in inner.co_freevars})
    return reads
