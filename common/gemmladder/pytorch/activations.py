"""The activations as torch computes them, for when autograd needs their input."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_aten = torch.ops.aten


class Activation(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # of the result's gradient and the input


ACTIVATIONS = {
    "relu": Activation(functional.relu, functools.partial(_aten.threshold_backward, threshold=0)),
    "gelu": Activation(functional.gelu, _aten.gelu_backward),
    "gelu_tanh": Activation(
        functools.partial(functional.gelu, approximate="tanh"),
        functools.partial(_aten.gelu_backward, approximate="tanh"),
    ),
    "silu": Activation(functional.silu, _aten.silu_backward),
}
