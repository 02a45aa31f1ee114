"""Recognises a gated MLP by watching its forward run, whatever its class and its names.

For as long as the forward keeps to down(act(gate(x)) * up(x)), its steps are put off, and it is
handed empty tensors. Before it does anything else, they are computed after all, and each empty
tensor becomes the real one. So the forward runs once, and nothing that it does is skipped.

torch.compile cannot follow that. There the steps are computed as usual, on tagged tensors, and the
compiler drops them if `gated_mlp` takes their place.
"""

import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from gemmladder.torch_state import private
from gemmladder.torch_state.modes import PLAIN_TYPES
from gemmladder.weights.quantized import QuantizedWeight

_ACTIVATIONS = {
    functional.silu: "silu", functional.gelu: "gelu", functional.relu: "relu", torch.relu: "relu",
    Tensor.relu: "relu",
}  # fmt: skip
_PRODUCTS = (Tensor.mul, Tensor.__mul__, torch.mul, operator.mul)
_CHUNKS = (Tensor.chunk, torch.chunk)
_FLAGS = ((), (False,), (True,), ("none",), ("tanh",))  # `inplace` or `approximate`
_EMPTY = (0,), (1,), torch.float32


class Recipe(NamedTuple):
    """down(activation(gate(x)) * up(x)), or a part of that. The layers are named by attribute."""

    gate: str
    up: str = ""  # the same as `gate`, if the gate is the first half of that layer's result
    down: str = ""
    activation: str = ""
    half: int | None = None  # while it is still one half of a layer's result


_Places = tuple[int, ...]
_Recipes = tuple[Recipe, ...]


class RunAgain(BaseException):
    """The forward has used an empty tensor where it could not be made the real one."""


def watching(x: Any) -> "Watch | None":
    """Who is to be told that a linear layer is called on `x`."""
    if torch.compiler.is_dynamo_compiling():
        return x.watch if isinstance(x, Tagged) else None
    mode = private.innermost_function_mode()
    return mode if isinstance(mode, Watch) and mode.is_on else None


class Watch:
    """Follows one call of a forward. Each tensor that it hands out has a `watch` and a `place`."""

    def __init__(self, module: nn.Module) -> None:
        self.is_on, self.children, self._modes = True, module._modules, _modes()
        self.x: Tensor | None = None
        self.weights: dict[str, Tensor] = {}
        self.rounds = False  # whether a layer has a `precision`
        self._recipes: list[Recipe | None] = [None]  # by place; None for `x`, and once used

    def recipe_of(self, result: Any) -> Recipe | None:
        """What the forward has computed, if that is a whole gated MLP."""
        recipe = self._use(result)
        return recipe if self.is_on and recipe is not None and recipe.down else None

    def stop(self) -> None:
        self.is_on = False

    def project(self, layer: Any, run: Callable[..., Tensor], args: tuple[Any, ...]) -> Any:
        """`run(x, weight, bias, activation, ...)`, for a linear layer that is called."""
        x, weight, name = args[0], args[1], None
        for known, child in self.children.items():
            if child is layer:
                name = known
        is_ours = type(weight) in PLAIN_TYPES or isinstance(weight, QuantizedWeight)
        if name and is_ours and args[2] is None and not args[3] and name not in self.weights:
            self.weights[name], self.rounds = weight, self.rounds or layer.precision is not None
            if (it := self._use(x)) is None and (self.x is None or self.x is x):
                self.x = x
                return self._step(run, args, {}, (), (Recipe(name),))
            if it is not None and it.up and not it.down:
                whole = Recipe(it.gate, it.up, name, it.activation)
                return self._step(run, args, {}, (x.place,), (whole,))
        return self._step(run, args, {}, (), ())

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func in _PRODUCTS and len(args) == 2 and not kwargs:
            if recipes := _product(self._use(args[0]), self._use(args[1])):
                return self._step(func, args, kwargs, (args[0].place, args[1].place), recipes)
        elif args and (recipes := _of_one(func, self._use(args[0]), (*args[1:], *kwargs.values()))):
            return self._step(func, args, kwargs, (args[0].place,), recipes)
        return self._step(func, args, kwargs, (), ())

    def _use(self, x: Any) -> Recipe | None:
        """That of a value of ours. It has one use, so that a change in place can spoil no other."""
        if getattr(x, "watch", None) is not self:
            return None
        recipe: Recipe | None = self._recipes[x.place]
        self._recipes[x.place] = None
        return recipe

    def _step(self, func: Any, args: Any, kwargs: Any, places: _Places, recipes: _Recipes) -> Any:
        """`places` are the values that lead `args`. With no `recipes`, the watch ends."""
        raise NotImplementedError


class LazyWatch(Watch, TorchFunctionMode):
    """Puts the steps off."""

    def __init__(self, module: nn.Module) -> None:
        Watch.__init__(self, module)
        self.steps: list[tuple[Any, _Places, Any, Any]] = []
        self._values: list[weakref.ref[Tensor]] = []
        self._has_failed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {}) if self.steps else func(*args, **(kwargs or {}))

    def recipe_of(self, result: Any) -> Recipe | None:
        for value in self._values:
            if (kept := value()) is not None and kept is not result:  # by the forward
                return None
        return Watch.recipe_of(self, result)

    def stop(self) -> None:
        """Compute the steps that were put off."""
        self.is_on = False
        self._has_failed |= bool(self.steps) and _modes() != self._modes  # as in a `Function`
        if self._has_failed:
            raise RunAgain
        steps, self.steps = self.steps, []
        handed = [value() for value in self._values]
        self._values, self._recipes = [], [None] * len(self._recipes)
        values: list[Tensor] = []
        for func, places, others, kwargs in steps:
            result = func(*[values[place - 1] for place in places], *others, **kwargs)
            for x in result if isinstance(result, tuple) else [result]:
                empty = handed[len(values)]
                if empty is not None and empty is not x:
                    try:
                        torch.utils.swap_tensors(empty, x)
                    except RuntimeError:  # something in C++ holds it
                        self.steps, self._has_failed = steps, True
                        raise RunAgain from None
                values.append(x if empty is None else empty)

    def _step(self, func: Any, args: Any, kwargs: Any, places: _Places, recipes: _Recipes) -> Any:
        if not (recipes and self.is_on) or _modes() != self._modes:
            self.stop()
            return func(*args, **kwargs)
        self.steps.append((func, places, args[len(places) :], kwargs))
        results = []
        for recipe in recipes:
            empty = args[0] if kwargs.get("inplace") else private.unseen_empty(*_EMPTY)
            empty.watch, empty.place = self, len(self._recipes)
            self._recipes.append(recipe)
            self._values.append(weakref.ref(empty))
            results.append(empty)
        return tuple(results) if len(results) > 1 else empty


class Tagged(Tensor):
    """A tensor whose uses are reported to a watch."""

    watch: "CompiledWatch | None" = None
    place = 0
    plain: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        watches = [x.watch for x in (*args, *kwargs.values()) if isinstance(x, Tagged) and x.watch]
        with private.without_subclasses():
            return watches[0].call(func, args, kwargs) if watches else func(*args, **kwargs)


class CompiledWatch(Watch):
    """Computes the steps. It is no mode, since torch.compile allows none inside a checkpoint."""

    def tag(self, x: Tensor, place: int = 0) -> Tensor:
        tagged = x.as_subclass(Tagged)
        tagged.watch, tagged.place, tagged.plain = self, place, x
        return tagged

    def project(self, layer: Any, run: Callable[..., Tensor], args: tuple[Any, ...]) -> Any:
        return super().project(layer, lambda x, *rest: run(untagged(x), *rest), args)

    def _step(self, func: Any, args: Any, kwargs: Any, places: _Places, recipes: _Recipes) -> Any:
        if not (recipes and self.is_on) or _modes() != self._modes:
            self.stop()
            return func(*args, **kwargs)
        result, place = func(*map(untagged, args), **kwargs), len(self._recipes)
        self._recipes += list(recipes)
        if len(recipes) == 1:
            return self.tag(result, place)
        return self.tag(result[0], place), self.tag(result[1], place + 1)


def untagged(x: Any) -> Any:
    return x.plain if isinstance(x, Tagged) and x.watch else x


def _of_one(func: Any, it: Recipe | None, options: tuple[Any, ...]) -> _Recipes:
    """The recipes of the results of `func(it, *options)`. Empty if it leads to no gated MLP."""
    if it is None or it.up or it.activation:
        return ()
    if func in _ACTIVATIONS and options in _FLAGS:  # torch 2.11 cannot compile `_replace`
        name = _ACTIVATIONS[func] + ("_tanh" if "tanh" in options else "")
        return (Recipe(it.gate, "", "", name, it.half),)
    if func in _CHUNKS and options == (2, -1) and it.half is None:
        return Recipe(it.gate, half=0), Recipe(it.gate, half=1)
    return ()


def _product(gate: Recipe | None, up: Recipe | None) -> _Recipes:
    """The same for two that are multiplied, in either order."""
    if gate is None or up is None or gate.up or up.up:
        return ()
    if up.activation:
        gate, up = up, gate
    halves = (0, 1) if gate.gate == up.gate else (None, None)
    if gate.activation and not up.activation and (gate.half, up.half) == halves:
        return (Recipe(gate.gate, up.gate, "", gate.activation),)
    return ()


def _modes() -> tuple[Any, ...]:
    """What a step that is computed later must find unchanged."""
    casts = private.is_any_autocast_enabled()
    return torch.is_grad_enabled(), casts and torch.get_autocast_dtype("cuda")
