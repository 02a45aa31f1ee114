"""Fills the disk cache on all cores. Needs no GPU."""

import contextlib
import multiprocessing
import os
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed

from gemmladder.progress import track
from gemmladder.runtime import cache
from gemmladder.runtime.variant import Variant

_KERNELS_PER_WORKER = 2  # starting a worker takes about as long as two compiles
_MOST_WORKERS = 32  # each holds torch and the compiler in memory


def store_all(variants: Iterable[Variant]) -> list[str]:
    """Compile what the cache lacks, and return a line on each kernel that could not be stored.

    Raises an `OSError` at once if the cache's folder cannot be used.
    """
    missing = list({it.key: it for it in variants if not cache.is_stored(it)}.values())
    workers = min(len(os.sched_getaffinity(0)), len(missing) // _KERNELS_PER_WORKER, _MOST_WORKERS)
    if workers <= 1 or multiprocessing.current_process().daemon:  # which may have no children
        return [line for variant in track(missing, "Compiling") if (line := _store(variant))]
    spawn = multiprocessing.get_context("spawn")  # a fork would inherit this process's CUDA state
    pool = ProcessPoolExecutor(workers, spawn, initializer=_start_worker)
    try:
        with _main_script_hidden():  # the first jobs start the workers
            jobs = [pool.submit(_store, variant) for variant in missing]
        done = track(as_completed(jobs), "Compiling", total=len(jobs))
        lines = ("a compiling process died" if job.exception() else job.result() for job in done)
        return [line for line in lines if line]
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the whole queue


@contextlib.contextmanager
def _main_script_hidden() -> Iterator[None]:
    """A spawned process would run the caller's script again, and load its model with it."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _start_worker() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A parent that is killed tells nobody, and its workers would wait for jobs for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _store(variant: Variant) -> str | None:
    try:
        cache.store(variant)
    except Exception as error:
        return f"{variant.source.name}: {str(error).strip() or type(error).__name__}"
    return None
