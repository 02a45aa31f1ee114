"""Keeps compiled kernels, in memory and on disk, and the timings of `tune()`.

An entry on disk is its contents followed by a SHA-256 of its name and those. It is written under
another name and renamed, so a reader sees a whole entry or none, and a damaged one is made again.
Kernels are code that this process runs, so only the user's own files are read.
"""

import hashlib
import os
import stat
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from gemmladder.loader import DSL_LOCK, import_dsl
from gemmladder.runtime import compiler
from gemmladder.runtime.variant import Variant

Function = Callable[..., None]

_SYMBOL = "gemmladder_kernel"
_DIGEST_BYTES = hashlib.sha256().digest_size
_LOCK_SECONDS = 120  # a writer that takes longer has been suspended, so do without the disk

# Never evicted: a captured CUDA graph may launch a kernel long after its last call from Python.
_loaded: dict[str, Function] = {}


def load(variant: Variant) -> Function:
    """The compiled `variant`, from memory, from disk or from the compiler."""
    if function := _loaded.get(variant.key):  # without waiting for another thread's compile
        return function
    with DSL_LOCK:
        if variant.key not in _loaded:
            try:
                code = _fetch(variant)
            except OSError as error:
                warnings.warn(
                    f"gemmladder keeps its kernels in memory only ({error.strerror or error}): "
                    "set GEMMLADDER_CACHE_DIR to a folder of your own",
                    stacklevel=1,
                )
                code = _compile(variant)
            _loaded[variant.key] = _link(code)
        return _loaded[variant.key]


def store(variant: Variant) -> Path:
    """The path of an intact entry for `variant`, compiled now if need be. Needs no GPU."""
    with DSL_LOCK:  # always taken before an entry's lock, or two threads could deadlock
        _fetch(variant)
    return _entry(variant)


def is_stored(variant: Variant) -> bool:
    """Whether `load` would find `variant` on disk: intact, and this user's."""
    return bool(_read(_entry(variant)))


def folder() -> Path:
    """GEMMLADDER_CACHE_DIR, or gemmladder's place in the XDG cache."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    chosen = Path(os.environ.get("GEMMLADDER_CACHE_DIR") or home / "gemmladder")
    try:
        return chosen.expanduser()
    except RuntimeError as error:  # as in a container that runs under an arbitrary user id
        raise FileNotFoundError("this user has no home folder") from error


def has_timings() -> bool:
    try:
        return _subfolder("tuned").is_dir()
    except OSError:
        return False


def read_timings(name: str) -> bytes | None:
    try:
        return _read(_subfolder("tuned") / name)
    except OSError:
        return None


def write_timings(name: str, content: bytes) -> None:
    path = _made(_subfolder("tuned")) / name
    with _lock_of(path):
        _write(path, content)


def _entry(variant: Variant) -> Path:
    return _made(_subfolder("kernels")) / f"{variant.key}.o"


def _subfolder(kind: str) -> Path:
    return folder() / f"{kind}-{os.getuid()}"


def _made(private: Path) -> Path:
    private.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    private.mkdir(mode=0o700, exist_ok=True)
    if not _is_own(private.lstat(), stat.S_IFDIR):
        raise PermissionError(f"other users can write to {private}")
    return private


def _lock_of(path: Path) -> FileLock:
    """The system frees a killed writer's."""
    return FileLock(path.with_suffix(".lock"), timeout=_LOCK_SECONDS, mode=0o600)


def _is_own(status: os.stat_result, kind: int) -> bool:
    """Whether this is a file or folder, and no link, that only this user can change."""
    mode = status.st_mode
    return stat.S_IFMT(mode) == kind and status.st_uid == os.getuid() and not mode & 0o022


def _fetch(variant: Variant) -> bytes:
    path = _entry(variant)
    if code := _read(path):
        return code
    with _lock_of(path):  # one process compiles and the others wait
        if not (code := _read(path)):
            _write(path, code := _compile(variant))
    return code


def _read(path: Path) -> bytes | None:
    """The contents of an entry, unless it is missing, damaged or not this user's."""
    try:
        with path.open("rb") as file:
            entry = file.read() if _is_own(os.fstat(file.fileno()), stat.S_IFREG) else b""
    except (FileNotFoundError, PermissionError):
        return None
    code, digest = entry[:-_DIGEST_BYTES], entry[-_DIGEST_BYTES:]
    return code if digest == _digest(path, code) else None


def _write(path: Path, code: bytes) -> None:
    partial = path.with_suffix(".part")  # guarded by the lock
    partial.unlink(missing_ok=True)  # a killed writer's
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(code + _digest(path, code))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _digest(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _compile(variant: Variant) -> bytes:
    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        compiler.build(variant).function.export_to_c(file.name, function_name=_SYMBOL)
        return Path(file.name).read_bytes()


def _link(code: bytes) -> Function:
    """Load the very bytes that were checked, whatever has happened to their entry since."""
    import_dsl()
    from cutlass import cute

    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        Path(file.name).write_bytes(code)
        module = cute.runtime.load_module(file.name, enable_tvm_ffi=True)
    function: Function = getattr(module, _SYMBOL)  # it keeps the module's code alive
    return function
