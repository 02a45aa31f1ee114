"""Recognises a gated MLP by what its forward computes, whatever its class and its names."""

import copy
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from gemmladder.activations import ACTIVATIONS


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
    if isinstance(function, str):
        layer = getattr(module, function)
        stateless = not (layer.state_dict() or options)
        return Recipe(
            gate_name, up_name, down, _name_of(layer.forward) if stateless else None, function
        )
    return Recipe(gate_name, up_name, down, _name_of(lambda x: function(x, **dict(options))), None)


def _traced(module: nn.Module, training: bool) -> Any:
    """The forward as nested tuples of (function, *arguments), in which a layer is its name.

    It runs on a copy of the module, whose layers only note that they were called.
    """
    graph, twin = fx.Graph(), copy.copy(module)
    tracer = fx.proxy.GraphAppendingTracer(graph)

    def stand_in(name: str) -> Callable[..., fx.Proxy]:
        return lambda *args, **kwargs: tracer.create_proxy("call_module", name, args, kwargs)

    vars(twin).update(
        {name: stand_in(name) for name, _ in module.named_children()}, training=training
    )
    before = dict(vars(twin))
    result = type(module).forward(twin, fx.Proxy(graph.placeholder("x"), tracer)).node
    stores = any(before.get(name) is not value for name, value in vars(twin).items())
    if stores or any(not node.users for node in graph.nodes if node is not result):
        raise ValueError("the forward does more than compute its result")
    return _as_tuples(result)


def _as_tuples(node: Any) -> Any:
    if not isinstance(node, fx.Node):
        return node
    if node.op == "placeholder":
        return node.target
    function = getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target
    return function, *map(_as_tuples, node.args), *node.kwargs.items()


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
