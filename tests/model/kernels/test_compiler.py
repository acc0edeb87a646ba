import gc

import numba
import numpy as np
import pytest
from numba.core.registry import cpu_target

from onnstream.model.kernels.compiler import KernelCompiler
from onnstream.model.kernels.compiling import part, summing_part

uncached_kernel = numba.njit(pipeline_class=KernelCompiler)


def has_machine_code(function):
    [compiled] = function.overloads.values()
    return compiled.library.codegen._engine.is_symbol_defined(compiled.fndesc.mangled_name)


def test_a_part_is_compiled_once_for_all_constants_and_gets_no_machine_code_of_its_own():
    @part
    def after(number, step, is_wanted):
        return number + step if is_wanted else number

    @uncached_kernel
    def count(times):
        total = 0
        for _ in range(times):
            total = after(after(total, 1, True), 10, False)
        return total

    assert count(3) == 3
    assert after.signatures == [(numba.int64, numba.int64, numba.boolean)]
    assert has_machine_code(count) and not has_machine_code(after)


def test_a_parts_loop_is_still_made_of_vectors():
    @summing_part
    def total_of(numbers):
        total = np.float32(0)
        for at in range(len(numbers)):
            total += numbers[at]
        return total

    total = uncached_kernel(lambda numbers: total_of(numbers))
    assert total(np.ones(100, np.float32)) == 100
    assert "llvm.vector.reduce.fadd" in total.inspect_llvm(total.signatures[0])


def test_a_part_can_raise_and_print(capsys):
    @part
    def require_positive(number):
        print(number)  # which needs the part's environment
        if number <= 0:
            raise ValueError("not positive")

    with pytest.raises(ValueError, match="not positive"):
        uncached_kernel(lambda number: require_positive(number))(-1)
    assert capsys.readouterr().out == "-1\n"


def test_a_users_own_function_is_compiled_as_ever_even_after_a_kernel_has_failed():
    with pytest.raises(numba.TypingError):
        uncached_kernel(lambda number: min(number, np.int16(1)) + None)(np.int16(1))
    assert gc.isenabled()
    own = numba.cfunc("int16(int16)")(lambda number: min(number, np.int16(1)))
    assert own.ctypes(5) == 1
    assert type(own._library) is type(cpu_target.target_context.codegen())._library_class
