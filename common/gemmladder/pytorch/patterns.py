"""Recognises a gated MLP by what its forward computes, whatever its class and its names."""

import copy
import itertools
import operator
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from gemmladder.activations import ACTIVATIONS

_CONTAINERS = (list, dict, set, deque)


class Recipe(NamedTuple):
    """The forward is down(activation(gate(x)) * up(x)). The projections are named by attribute."""

    gate: str
    up: str  # the same as `gate`, if the gate is the first half of that layer and up the second
    down: str
    activation: str | None  # None if the kernels do not have it
    activation_layer: str | None  # None if it is a plain function

    @property
    def projections(self) -> tuple[str, str, str]:
        return self.gate, self.up, self.down

    @property
    def layers(self) -> tuple[str, ...]:
        """Those whose calls `gated_mlp` would replace."""
        return self.projections + ((self.activation_layer,) if self.activation_layer else ())


def looks_gated(module: nn.Module) -> bool:
    """Whether its layers have the sizes of a gated MLP's. Nothing else is worth tracing."""
    sizes: list[tuple[Any, Any]] = [
        (child.in_features, child.out_features)
        for child in module.children()
        if hasattr(child, "in_features") and hasattr(child, "out_features")
    ]
    return any(
        sorted(sizes) in (sorted([(k, n), (k, n), (n, k)]), sorted([(k, 2 * n), (n, k)]))
        for n, k in sizes
    )


def recipe_of(module: nn.Module) -> Recipe | None:
    """None unless the forward is a gated MLP's and no more, in training and in eval alike."""
    try:
        in_training, in_eval = (_traced(module, training) for training in (True, False))
    except Exception:  # it takes other arguments, or branches on its input
        return None
    match in_eval if in_training == in_eval else None:
        case (str(down), (operator.mul | torch.mul, left, right)):
            return _match(module, left, right, down) or _match(module, right, left, down)
    return None


def _match(module: nn.Module, opened: Any, up: Any, down: str) -> Recipe | None:
    match opened, up:
        case (function, (str(gate_name), "x"), *options), (str(up_name), "x"):
            if gate_name == up_name:
                return None
        case (function, (operator.getitem, halves, 0), *options), (operator.getitem, same, 1):
            match halves:
                case (Tensor.chunk | torch.chunk, (str(gate_name), "x"), 2, -1 | ("dim", -1)) if (
                    halves == same
                ):
                    up_name = gate_name
                case _:
                    return None
        case _:
            return None
    if not isinstance(function, str):
        activation = _name_of(lambda x: function(x, **dict(options)))
        return Recipe(gate_name, up_name, down, activation, None)
    activation = None if options else _name_of_layer(getattr(module, function))
    return Recipe(gate_name, up_name, down, activation, function)


def _traced(module: nn.Module, training: bool) -> Any:
    """The forward as nested tuples of (function, *arguments), in which a layer is its name.

    It runs on a copy of the module, whose layers only note that they were called.
    """
    graph, twin = fx.Graph(), _twin_of(module, training)
    tracer = fx.proxy.GraphAppendingTracer(graph)

    def stand_in(name: str) -> Callable[..., fx.Proxy]:
        return lambda *args, **kwargs: tracer.create_proxy("call_module", name, args, kwargs)

    vars(twin).update({name: stand_in(name) for name, _ in module.named_children()})
    before = _contents(twin)
    result = type(module).forward(twin, fx.Proxy(graph.placeholder("x"), tracer)).node
    stores = any(x is not y for x, y in itertools.zip_longest(before, _contents(twin)))
    if stores or any(not node.users for node in graph.nodes if node is not result):
        raise ValueError("the forward does more than compute its result")
    return _as_tuples(result)


def _twin_of(module: nn.Module, training: bool) -> nn.Module:
    """A copy that may be run, and add to a list of its own, without changing `module`."""
    if [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
        raise ValueError("the module has tensors of its own, which its forward may change")
    twin = copy.copy(module)
    containers = {k: copy.copy(x) for k, x in vars(twin).items() if isinstance(x, _CONTAINERS)}
    vars(twin).update(containers, training=training)
    return twin


def _contents(module: nn.Module) -> list[Any]:
    """Its attributes, and the items of those."""
    found = list(vars(module).values())
    for x in vars(module).values():
        if isinstance(x, _CONTAINERS):
            found += x.values() if isinstance(x, dict) else x
    return found


def _as_tuples(node: Any) -> Any:
    if not isinstance(node, fx.Node):
        return node
    if node.op == "placeholder":
        return node.target
    function = getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target
    return function, *map(_as_tuples, node.args), *node.kwargs.items()


def _name_of_layer(layer: nn.Module) -> str | None:
    """None for one with layers or tensors inside, or that acts otherwise in training."""
    if [*layer.children(), *layer.parameters(), *layer.buffers()]:
        return None
    in_training, in_eval = (_name_of(_twin_of(layer, it).forward) for it in (True, False))
    return in_eval if in_training == in_eval else None


def _name_of(function: Callable[[Tensor], Tensor]) -> str | None:
    """Which of our activations `function` is. Each library has classes of its own for them."""
    near, far = torch.linspace(-8, 8, 1001, device="cpu"), torch.logspace(1, 6, 11, device="cpu")
    x = torch.cat([near, far, -far]).double()
    try:
        y = function(x.clone())
        matches = (
            k for k, it in ACTIVATIONS.items() if torch.allclose(y, it.forward(x), 1e-7, 1e-7)
        )
        return next(matches, None)
    except Exception:  # it is no function of one tensor
        return None
