"""How kernels are compiled: once for this CPU and this source, then kept on disk."""

import hashlib
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import numba
from numba.core import caching, event

from armodels.files.places import cache_folder

# Kernels allocate nothing, so they can do without reference counts, which threads would fight over.
OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "nsz"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "_nrt": False,
}
njit: Any = numba.njit
_compiling = threading.Lock()


def routine[Function: Callable[..., Any]](function: Function) -> Function:
    """A part of a kernel. It can't be called from Python."""
    return cast(Function, njit(no_cpython_wrapper=True, forceinline=False, **OPTIONS)(function))


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """A routine small enough, or with arguments large enough, that a call would cost more than a copy."""
    return cast(Function, njit(no_cpython_wrapper=True, forceinline=True, **OPTIONS)(function))


def kernel_folder() -> Path:
    """Named after all the kernels' source, because Numba itself notices edits to a function's own file alone."""
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return cache_folder() / "kernels" / hashlib.sha256(source).hexdigest()[:16]


class DiskCache(caching.FunctionCache):
    """A cache that is damaged, full or read-only costs a compilation, and nothing else."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            # Numba's own method first imports its whole compiler, which takes longer than most samples.
            return self._load_overload(signature, context)
        except Exception:
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, compiled)


class Announcer(event.Listener):
    def __init__(self, line: str) -> None:
        self.line = line

    def on_start(self, _: event.Event) -> None:
        if self.line:
            print(self.line, file=sys.stderr, flush=True)
        self.line = ""

    def on_end(self, _: event.Event) -> None:
        pass


class Kernel:
    """A routine that Python calls, always with the same types. It runs without the interpreter's lock."""

    def __init__(self, name: str, function: Callable[..., None]) -> None:
        self.name = name
        self.dispatcher: Any = njit(nogil=True, **OPTIONS)(function)
        self.run: Callable[..., None] | None = None

    def __call__(self, *arguments: Any) -> None:
        if self.run is None:
            with _compiling:
                self.run = self.run or self._build(arguments)
        self.run(*arguments)

    def _build(self, arguments: tuple[Any, ...]) -> Callable[..., None]:
        when = "This happens once." if self._keep_on_disk() else "Set ARMODELS_CACHE to a writable folder to keep it."
        with event.install_listener(
            "numba:compile", Announcer(f"Compiling the {self.name} kernel for this CPU. {when}")
        ):
            self.dispatcher.compile(tuple(map(numba.typeof, arguments)))
        self.dispatcher.disable_compile()
        return self.dispatcher

    def _keep_on_disk(self) -> bool:
        folder, setting = kernel_folder(), numba.config.CACHE_DIR  # type: ignore[attr-defined]
        numba.config.CACHE_DIR = str(folder)  # type: ignore[attr-defined]
        try:
            cache = DiskCache(self.dispatcher.py_func)
        except RuntimeError:
            return False
        finally:
            numba.config.CACHE_DIR = setting  # type: ignore[attr-defined]
        if not Path(cache.cache_path).is_relative_to(folder):  # Numba's second choice could go stale
            return False
        self.dispatcher._cache = cache
        return True


def kernel[Function: Callable[..., Any]](name: str) -> Callable[[Function], Function]:
    return cast(Any, partial(Kernel, name))
