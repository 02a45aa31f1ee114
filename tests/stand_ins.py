"""Torch in the place of the kernels, so that all that surrounds them is tested with no GPU."""

import contextlib
import ctypes
import functools
from unittest import mock

import torch

from gemmladder.activations import ACTIVATIONS
from gemmladder.harness.cases import torch_dtype
from gemmladder.lesson import Layout
from gemmladder.planning import device, problem
from gemmladder.products import arguments, launching, packing
from gemmladder.products.grouped import GROUPED, Options
from gemmladder.pytorch import enable
from gemmladder.runtime import cache, dispatch, gpu
from gemmladder.runtime.variant import TABLE_ROW
from gemmladder.torch_state import modes, private, usage


def formula(a, b, c=None, alpha=1.0, beta=1.0, activation=None):
    """What `gemm()` means, in float64."""
    result = alpha * (a.double() @ b.double())
    if c is not None and beta:
        result = result + beta * c.double()
    return ACTIVATIONS[activation].forward(result) if activation else result


def replace_product(monkeypatch):
    """Put each product's reference in the place of its launch. It takes float64, for gradcheck."""

    def launch(product, options, tensors, outs=()):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):  # a kernel knows of neither
            exact = product.reference(options, *tensors)
            if tensors[0].dtype == torch.float64:
                return [x.clone() for x in exact]
            blank = product.results(options, tensors, outs)[len(outs) :]
            results = [*outs, *(torch.empty_like(x, device="cpu") for x in blank)]
            return [result.copy_(x) for result, x in zip(results, exact, strict=True)]

    monkeypatch.setattr(launching, "launch", launch)
    _take_cpu_for_gpu(monkeypatch)


def emulate_gpu(monkeypatch):
    """Treat the CPU as an H100. Planning, copies and addresses are real; only the kernels are not.

    Returns a list that gains the variant of each launch.
    """
    launched = []

    def allocate(shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype)

    monkeypatch.setattr(dispatch, "prepared", {})
    monkeypatch.setattr(private, "allocate", allocate)
    monkeypatch.setattr(arguments, "common_gpu", lambda **tensors: 0)
    monkeypatch.setattr(gpu, "need_context", lambda: None)
    monkeypatch.setattr(cache, "load", lambda variant: functools.partial(_run, variant, launched))
    monkeypatch.setattr(private, "current_device", lambda: 0)
    monkeypatch.setattr(private, "current_stream", lambda index: 0)
    _take_cpu_for_gpu(monkeypatch)
    return launched


def plans():
    """Those of the calls that have been prepared, in order."""
    return [it.plan for it in dispatch.prepared.values() if isinstance(it, dispatch.Prepared)]


def _take_cpu_for_gpu(monkeypatch):
    afresh = functools.cache(gpu.why_torch_is_preferred.__wrapped__)
    monkeypatch.setattr(gpu, "describe", lambda index: device.H100)
    monkeypatch.setattr(gpu, "why_torch_is_preferred", afresh)
    monkeypatch.setattr(modes, "is_on_gpu", lambda tensor: tensor.is_cpu)


def emulate_cuda_operators(monkeypatch):
    """`emulate_gpu`, in which `enable()` also replaces the CPU's kernels."""

    def get_kernel(name, backend, real=torch.library.get_kernel):
        with contextlib.suppress(RuntimeError):  # the CPU lacks some
            return real(name, backend)

    monkeypatch.setattr(enable, "BACKEND", "CPU")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.library, "get_kernel", get_kernel)
    return emulate_gpu(monkeypatch)


def _run(variant, launched, table, alpha, beta, stream, *addresses):
    launched.append(variant)
    rows = (ctypes.c_int64 * TABLE_ROW * len(addresses)).from_address(table)
    found = zip(variant.slots, addresses, rows, strict=True)
    tensors = {slot.name: _tensor(slot, address, row) for slot, address, row in found}
    a, b, d = map(tensors.get, "abd")
    if variant.source.name == "quantize":
        settings = table + ctypes.sizeof(rows)
        height, across = (ctypes.c_int64 * 2).from_address(settings)
        _quantize(a, d, tensors["scales"], height, across * variant.source.constants["PER_THREAD"])
        return
    if "MXFP4" in variant.source.constants:
        if b is None:
            d.copy_(_decoded(a, variant, *d.shape[1:], d.dtype))
            return
        for name in tensors.keys() & {"b", "up_weight"}:
            n = d.shape[2] * (2 if "row_ends" in tensors and variant.activation else 1)
            tensors[name] = _decoded(tensors[name], variant, n, a.shape[2], a.dtype)
        b = tensors["b"]
    if b is None:  # the kernel that repacks
        d.copy_(_fitted(a[: len(d)], *d.shape[1:]))
        return
    if "scale_a" in tensors:
        by_block = all(it.layout != Layout.VECTOR for it in variant.slots if it.name == "scale_b")
        a, b = (
            _scaled(a, tensors.pop("scale_a"), 1),
            _scaled(b, tensors.pop("scale_b"), 128**by_block),
        )
    if "row_ends" in tensors or "k_ends" in tensors:
        with mock.patch.object(usage, "counts", usage.Usage()):
            _grouped(variant, **tensors | {"a": a, "b": b})
        return
    a, b = _fitted(a, d.shape[1], a.shape[2]), _fitted(b, d.shape[2], a.shape[2])
    addends = [_repeated(x, d) for name, x in tensors.items() if problem.is_addend(name)]
    with mock.patch.object(usage, "counts", usage.Usage()):  # it is no call of the user's
        if expression := variant.expression:
            start = table + 8 * (TABLE_ROW * len(addresses) + len(variant.run_time))
            constants = (ctypes.c_int64 * len(expression.constants)).from_address(start)
            inputs = dict(zip(expression.operands, (x.double() for x in addends), strict=True))
            inputs[0] = formula(a, b.mT)
            results = expression._replace(constants=constants).in_torch(inputs, inputs[0])
        elif "up_weight" in tensors:
            up_weight = _fitted(tensors["up_weight"], d.shape[2], a.shape[2])
            g, u = formula(a, b.mT), formula(a, up_weight.mT)
            results = [ACTIVATIONS[variant.activation].forward(g) * u, g, u]
            tensors |= {"d2": tensors["gate"], "d3": tensors["up"]} if "up" in tensors else {}
        else:
            c = addends[0] if addends else None
            results = [formula(a, b.mT, c, alpha, beta, it) for it in (variant.activation, None)]
    outs = [d, *(x for name, x in tensors.items() if problem.is_further_result(name))]
    for out, result in zip(outs, results, strict=False):
        out.copy_(result.expand(d.shape)[:, : out.shape[1], : out.shape[2]])


def grouped(a, b, offsets):
    """What `grouped_gemm()` means, in float64."""
    return GROUPED.reference(Options(), a, b, offsets)[0]


def _grouped(variant, a, b, d, counter=None, row_ends=None, k_ends=None, products=None):
    if variant.source.lesson.product != "grouped":  # only lesson 19 rounds before the gate
        a = a.double()
    b, ends = (b.mT, row_ends) if k_ends is None else (b[0].T, k_ends)
    options = Options(None, variant.activation, keep=True)
    results = GROUPED.reference(options, a[0], b, ends.flatten())
    for out, result in zip((d, products), results, strict=False):
        if out is not None:
            out.copy_(_fitted(result.view(len(out), *result.shape[-2:]), *out.shape[1:]))


def _decoded(packed, variant, n, k, dtype):
    group, mxfp4 = (variant.source.constants[name] for name in ("GROUP", "MXFP4"))
    assert packed.stride(2) == 1 and packed.data_ptr() % 16 == 0
    return packing.decode(packed, packing.Packing(n, k, group, mxfp4, dtype))


def _scaled(values, scales, height):
    """A scale stands for `height` rows and 128 of K, or all of K if there is only one."""
    rows = torch.arange(values.shape[1]) // height
    columns = (torch.arange(values.shape[2]) // 128).clamp(max=scales.shape[2] - 1)
    return values.double() * scales[:, rows][:, :, columns]


def _repeated(c, d):
    """A padded result reads an addend's last row and column again."""
    rows, columns = (torch.arange(d.shape[i]).clamp(max=c.shape[i] - 1) for i in (1, 2))
    return c[:, rows][:, :, columns]


def _quantize(x, values, scales, height, width):
    """Tile by tile. Tiles share a scale just where its strides give them the same address."""
    (_, rows, columns), (_, down, across) = x.shape, scales.shape
    tiles = _fitted(x.float(), down * height, across * width).unflatten(2, (-1, width))
    largest = tiles.unflatten(1, (-1, height)).abs().amax((2, 4))
    for mode in range(3):
        if scales.stride(mode) == 0:
            largest, scales = largest.amax(mode, keepdim=True), scales.narrow(mode, 0, 1)
    scales.copy_((largest / 448).clamp(min=2.0**-126))
    divisors = scales.where(scales.isfinite(), torch.nan).expand(-1, down, across)
    divisors = divisors.repeat_interleave(height, 1).repeat_interleave(width, 2)
    values.copy_(x / divisors[:, :rows, :columns])


def _fitted(matrix, rows, columns):
    """A kernel reads zeros past the edges of a matrix, which a padded copy of another may pass."""
    return torch.nn.functional.pad(
        matrix, (0, columns - matrix.shape[2], 0, rows - matrix.shape[1])
    )


def _tensor(slot, address, row):
    """The (L, rows, columns) tensor that a kernel sees, which believes what its layout promises."""
    dtype, (rows, columns, batch, down, across, deep) = torch_dtype(slot.dtype), row
    down, across = {
        Layout.ROW_MAJOR: (down, 1),
        Layout.COLUMN_MAJOR: (1, across),
        Layout.ROW_BIAS: (0, 1),
        Layout.COLUMN_BIAS: (1, 0),
        Layout.VECTOR: (down, 0),
        Layout.SCALAR: (0, 0),
        Layout.STRIDED: (down, across),
    }[slot.layout]
    if slot.layout in (Layout.ROW_MAJOR, Layout.COLUMN_MAJOR):
        pitch = down if slot.layout == Layout.ROW_MAJOR else across
        offsets = (address, pitch * dtype.itemsize, deep * dtype.itemsize)
        assert not any(offset % slot.alignment for offset in offsets), f"{slot} is not aligned"
    matrix = problem.Matrix(slot.dtype, (batch, rows, columns), (deep, down, across))
    if not matrix.span_bytes:
        return torch.empty(matrix.shape, dtype=dtype)
    memory = (ctypes.c_byte * matrix.span_bytes).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(matrix.shape, matrix.strides)
