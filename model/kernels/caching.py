"""Keeps compiled kernels between starts, where Numba would, but under names that say what each was made from.

Numba numbers a kernel's files in the order of their making, so two processes that compile at once can swap them. It
also watches only the kernel's own source file, though constants and parts of other modules are compiled in.

The image also brings a folder of kernels, which is only read. docker/kernels/ fills it.
"""

import ast
import hashlib
import inspect
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any, Self

import numba
from numba.core.caching import (
    CompileResultCacheImpl,
    FunctionCache,
    IndexDataCacheFile,
    _CacheLocator,
    _SourceFileBackedLocatorMixin,
)
from numba.core.environment import Environment
from numba.core.runtime import rtsys

from onnstream.model.kernels.processors import Processor

log = logging.getLogger(__name__)

PRECOMPILED_VARIABLE = "ONNSTREAM_PRECOMPILED_KERNELS"


class _FilesByContent(IndexDataCacheFile):
    """Needs no index, and a name never changes its meaning."""

    def _name_for(self, key: Any) -> str:
        argument_types, machine, code = key
        origin = numba.__version__, self._source_stamp, [str(each) for each in argument_types], tuple(machine), code
        return self._data_name(int(hashlib.sha256(repr(origin).encode()).hexdigest()[:16], 16))

    def load(self, key: Any) -> Any:
        return self._read(self._name_for(key)) or self._load_precompiled(key)

    def save(self, key: Any, data: Any) -> None:
        self._save_data(self._name_for(key), data)

    def _load_precompiled(self, key: Any) -> Any:
        """The one made for this very processor, or else for the widest level that it can run."""
        if not (folder := os.environ.get(PRECOMPILED_VARIABLE)):
            return None
        argument_types, own, code = key[0], Processor(*key[1]), key[2]
        names = (self._name_for((argument_types, each, code)) for each in (own, *filter(own.runs, own.levels())))
        return next(filter(None, (self._read(Path(folder, name).absolute()) for name in names)), None)

    def _read(self, path: str | Path) -> Any:
        """A relative path starts at the folder that is written."""
        try:
            return self._load_data(path)
        except OSError:
            return None


class _Nowhere(_SourceFileBackedLocatorMixin, _CacheLocator):
    """In place of a folder that can be written: it holds nothing, and saving to it fails."""

    def __init__(self, function: Any, file: str) -> None:
        self._py_file, self._lineno = file, function.__code__.co_firstlineno

    @classmethod
    def from_function(cls, function: Any, file: str) -> Self:
        return cls(function, file)

    def get_cache_path(self) -> str:
        return os.devnull


class _AnywhereOrNowhere(CompileResultCacheImpl):
    _locator_classes = (*CompileResultCacheImpl._locator_classes, _Nowhere)

    def reduce(self, compiled: Any) -> Any:
        *rest, environments = super().reduce(compiled)
        return *rest, tuple(map(_detached, environments))


def _detached(environment: Environment) -> Environment:
    """To load the environment of a function that a kernel calls is to import its module, whose globals go unused.

    Numba's NumPy functions are in modules that bring SciPy with them.
    """
    if not environment.globals["__name__"].startswith("numba.np."):
        return environment
    bare = Environment({"__name__": "builtins"})
    bare.env_name, bare.consts[:] = environment.env_name, environment.consts
    return bare


class KernelCache(FunctionCache):
    """Saves under NUMBA_CACHE_DIR, beside the source or in the user's home: the first of these that can be written.

    A temporary folder is never tried. A cached kernel is code, and another user could leave one there.
    """

    _impl_class = _AnywhereOrNowhere

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file = _FilesByContent(self.cache_path, self._impl.filename_base, _stamp_of(function.__module__))
        self.turn = ExitStack()  # at compiling it, which a miss takes. Whoever then compiles must close it

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba's own would first import all that it needs to compile, which a compilation does for itself."""
        rtsys.initialize(context)
        if compiled := self._load_overload(signature, context):
            return compiled
        self._wait_for_turn()
        return self._load_overload(signature, context)

    def _wait_for_turn(self) -> None:
        """So that of the processes that start together, one compiles the kernel and the others load it."""
        with suppress(OSError):  # no folder, or one without locks
            self._impl.locator.ensure_cache_path()
            lock = os.open(Path(self.cache_path, f"{self._impl.filename_base}.lock"), os.O_CREAT | os.O_WRONLY, 0o600)
            self.turn.callback(os.close, lock)
            os.lockf(lock, os.F_LOCK, 0)  # unlike flock's, a forked process does not inherit it

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError:  # no folder, or a full disk
            _warn_once()


@cache
def _warn_once() -> None:
    log.warning(
        "Compiled kernels cannot be saved, so each start compiles them again, which can take half a minute. "
        "Set NUMBA_CACHE_DIR to a folder that only this user can write"
    )


@cache
def _stamp_of(module: str) -> str:
    """A hash of a module and of all that it imports from its own package, however indirectly."""
    modules = [module]
    for each in modules:
        modules += [imported for imported in _imports_of(each) if imported not in modules]
    return hashlib.sha256(b"".join(map(_source_of, modules))).hexdigest()


@cache
def _imports_of(module: str) -> list[str]:
    package, names = module.partition(".")[0], dict.fromkeys(_imported_names(ast.parse(_source_of(module))))
    return [name for name in names if name.startswith(f"{package}.") and name in sys.modules]


def _source_of(module: str) -> bytes:
    return Path(inspect.getfile(sys.modules[module])).read_bytes()


def _imported_names(module: ast.Module) -> Iterator[str]:
    for statement in module.body:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom) and statement.module:
            yield statement.module
            yield from (f"{statement.module}.{alias.name}" for alias in statement.names)
