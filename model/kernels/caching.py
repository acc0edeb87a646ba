"""Keeps compiled kernels between starts, where Numba would, but under names that say what each was made from.

Numba numbers a kernel's files in the order of their making, so two processes that compile at once can swap them. It
also watches only the kernel's own source file, though constants and parts of other modules are compiled in.
"""

import ast
import hashlib
import inspect
import logging
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache

log = logging.getLogger(__name__)


def cache_for(function: Any) -> Any:
    """Under NUMBA_CACHE_DIR, beside the source or in the user's home: the first of these that can be written.

    A temporary folder is never tried. A cached kernel is code, and another user could leave one there.
    """
    try:
        return _KernelCache(function)
    except RuntimeError:  # Numba found no such folder
        return _NoCache()


class _FilesByContent(IndexDataCacheFile):
    """Needs no index, and a name never changes its meaning."""

    def _name_for(self, key: Any) -> str:
        argument_types, machine, code = key
        origin = numba.__version__, self._source_stamp, [str(each) for each in argument_types], machine, code
        return self._data_name(int(hashlib.sha256(repr(origin).encode()).hexdigest()[:16], 16))

    def load(self, key: Any) -> Any:
        try:
            return self._load_data(self._name_for(key))
        except OSError:
            return None

    def save(self, key: Any, data: Any) -> None:
        self._save_data(self._name_for(key), data)


class _KernelCache(FunctionCache):
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file = _FilesByContent(self.cache_path, self._impl.filename_base, _stamp_of(function.__module__))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError:  # such as a full disk
            _warn_once()


class _NoCache(NullCache):
    def load_overload(self, signature: Any, context: Any) -> None:
        _warn_once()


@cache
def _warn_once() -> None:
    log.warning(
        "Compiled kernels cannot be saved, so each start compiles them again, which can take a minute. "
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
