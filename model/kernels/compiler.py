"""Numba's compiler, less the work that a kernel has no use for.

Numba optimises each function that a kernel calls, its own `min` and `np.empty` included, and makes machine code of it.
Then it links the function into the kernel, and does both again. Here only the kernel gets that.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from llvmlite import binding as llvm
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import cpu_target
from numba.core.typed_passes import NopythonRewrites
from numba.core.untyped_passes import InlineClosureLikes

_ENVIRONMENT = "_ZN08NumbaEnv"  # how the name of each function's one variable starts
_FOR_NEW_ARRAYS = InlineClosureLikes, NopythonRewrites  # passes that a part can do without, as it makes none


class KernelCompiler(Compiler):
    def compile_extra(self, function: Any) -> Any:
        """Numba compiles under one lock, so the process's other functions meet none of these changes."""
        with (
            _replaced(self.state.targetctx.codegen(), "_library_class", _LibraryOnDemand),
            _replaced(self.state.typingctx, "resolve_function_type", _type_call),
            _no_collections(),
        ):
            return super().compile_extra(function)

    def define_pipelines(self) -> Any:
        [pipeline] = super().define_pipelines()
        if not self.state.flags.nrt:
            pipeline.passes = [each for each in pipeline.passes if each[0] not in _FOR_NEW_ARRAYS]
            pipeline.finalize()
        return [pipeline]


def with_room(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it with room on Python's stack, for the compiler's deep recursions.

    CPython maps that stack in pieces of 16 KiB, and unmaps one each time that a call returns from it. For this frame it
    maps a piece of twice the frame's size.
    """
    return function(*arguments)


with_room.__code__ = with_room.__code__.replace(co_stacksize=1 << 16)


class _LibraryOnDemand(JITCodeLibrary):
    """Is optimised and made into machine code only once the address of one of its functions is asked for."""

    _is_put_off = False  # one that is loaded from the cache never is

    def add_ir_module(self, module: Any) -> None:
        if module.name != "cfunc_wrapper":  # which Numba gives its own helpers, though nothing calls them from C
            super().add_ir_module(module)

    def finalize(self) -> None:
        self._is_put_off = True
        super().finalize()

    def _optimize_final_module(self) -> None:
        if not self._is_put_off:
            super()._optimize_final_module()

    def _finalize_final_module(self) -> None:
        if self._is_put_off:
            self._finalized = True
        else:
            super()._finalize_final_module()

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        if self._is_put_off and any(function.name == name for function in self.get_defined_functions()):
            self._is_put_off = False
            self._optimize_final_module()
            self._finalize_final_module()
        if self._is_put_off:  # Numba asks each function for its entry from Python, and then writes to its environment
            self._define_environments()
        return super().get_pointer_to_function(name)

    def _define_environments(self) -> None:
        names = (each.name for each in self._final_module.global_variables if each.name.startswith(_ENVIRONMENT))
        new = (name for name in names if not self._codegen._engine.is_symbol_defined(name))
        self._codegen._add_module(llvm.parse_assembly("".join(f'@"{name}" = common global i8* null\n' for name in new)))


def _type_call(function: Any, arguments: Any, keywords: Any) -> Any:
    """Inference goes over a function several times, and each time tries every known `+` on each sum."""
    if getattr(getattr(function, "typing_key", None), "__module__", None) == "_operator" and not keywords:
        return _type_operation(function, tuple(arguments))
    return _numbas_typing(function, arguments, keywords)


_numbas_typing: Callable[[Any, Any, Any], Any] = cpu_target.typing_context.resolve_function_type


@cache
def _type_operation(operator: Any, operands: tuple[Any, ...]) -> Any:
    return _numbas_typing(operator, operands, {})


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def _no_collections() -> Iterator[None]:
    """The compiler makes millions of objects, and each full collection would walk those of torch too."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
