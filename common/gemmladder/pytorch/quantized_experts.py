"""Gives a layer of transformers' experts quantised weights. `experts.py` runs it."""

from typing import Any

import torch
from torch import Tensor

from gemmladder.pytorch.quantized_layers import keep_quantized
from gemmladder.pytorch.registration import NAME
from gemmladder.weights import fp8
from gemmladder.weights.quantized import QuantizedWeight
from gemmladder.weights.transposed import TRANSPOSED

_AT_ONCE = 2**24  # weights are rounded so many at a time, which bounds their copies


def format_for(experts: Any, format: type[QuantizedWeight]) -> type[QuantizedWeight]:
    """One scale would have to suit every expert, and one for each row costs the kernel no more."""
    format = fp8.Fp8ByRow if format is fp8.Fp8ByTensor else format
    return TRANSPOSED[format] if experts.is_transposed else format


def rounded(weights: Tensor, format: type[QuantizedWeight]) -> QuantizedWeight:
    step = -(-_AT_ONCE // max(1, weights.shape[1:].numel()))
    pieces = [format.of(some).parts for some in weights.split(step)]
    parts = [torch.cat(it) for it in zip(*pieces, strict=True)]
    return format.from_parts(parts, weights.shape, weights.dtype)


def adopt(experts: Any) -> None:
    """transformers' own implementations would decode the weights at each call."""
    keep_quantized(experts)
    experts.config._experts_implementation = NAME
