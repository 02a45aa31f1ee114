"""Keeps compiled kernels, in memory and on disk.

An entry on disk is an object file followed by its SHA-256. It is written under another name and
renamed, so a reader sees a whole entry or none, and a damaged one is compiled again.
"""

import hashlib
import os
import warnings
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from gemmladder.catalog import DSL_LOCK
from gemmladder.runtime import compiler
from gemmladder.runtime.variant import Variant

Function = Callable[..., None]

_SYMBOL = "gemmladder_kernel"
_DIGEST_BYTES = hashlib.sha256().digest_size

# Never evicted: a captured CUDA graph may launch a kernel long after its last call from Python.
_loaded: dict[str, tuple[Function, object]] = {}


def load(variant: Variant) -> Function:
    """The compiled `variant`, from memory, from disk or from the compiler."""
    with DSL_LOCK:
        if variant.key not in _loaded:
            try:
                _loaded[variant.key] = _open(store(variant))
            except OSError as error:
                warnings.warn(
                    f"gemmladder keeps its kernels in memory only ({error.strerror or error}): "
                    "set GEMMLADDER_CACHE_DIR to a folder of your own",
                    stacklevel=2,
                )
                _loaded[variant.key] = compiler.build(variant).function, None
        return _loaded[variant.key][0]


def store(variant: Variant) -> Path:
    """The path of an intact entry for `variant`, compiled now if need be. Needs no GPU."""
    path = _private_folder() / f"{variant.key}.o"
    if not _intact(path):
        with FileLock(path.with_suffix(".lock"), mode=0o600):  # one process compiles, others wait
            if not _intact(path):
                _write(path, variant)
    return path


def folder() -> Path:
    """GEMMLADDER_CACHE_DIR, or gemmladder's place in the XDG cache."""
    if chosen := os.environ.get("GEMMLADDER_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "gemmladder"


def _private_folder() -> Path:
    """Entries are code that this process will run, so nobody else may be able to write them."""
    folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    private = folder() / f"kernels-{os.getuid()}"
    private.mkdir(mode=0o700, exist_ok=True)
    status = private.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"other users can write to {private}")
    return private


def _intact(path: Path) -> bool:
    try:
        entry = path.read_bytes()
    except FileNotFoundError:
        return False
    return hashlib.sha256(entry[:-_DIGEST_BYTES]).digest() == entry[-_DIGEST_BYTES:]


def _write(path: Path, variant: Variant) -> None:
    partial = path.with_suffix(".part")  # guarded by the lock; a killed writer's is overwritten
    partial.touch(mode=0o600)
    try:
        with DSL_LOCK:
            compiler.build(variant).function.export_to_c(str(partial), function_name=_SYMBOL)
        code = partial.read_bytes()
        partial.write_bytes(code + hashlib.sha256(code).digest())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _open(path: Path) -> tuple[Function, object]:
    """The entry's function, and the module that must outlive it."""
    from cutlass import cute

    module = cute.runtime.load_module(str(path), enable_tvm_ffi=True)
    return getattr(module, _SYMBOL), module
