"""fp32 functions that loops can be vectorised through. The C library's can't be."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from armodels.kernels.cpu.compiler import inlined

f32: Any = np.float32  # a bare Python number would turn a loop into fp64

ZERO, HALF, ONE, TWO = f32(0), f32(0.5), f32(1), f32(2)
LOWEST = f32(np.finfo(np.float32).min)
EXP_RANGE = f32(60)  # far enough from fp32's ends that products don't become denormal, and slow
LOG2_E = f32(math.log2(math.e))
EXP2_SERIES = tuple(f32(math.log(2) ** power / math.factorial(power)) for power in range(6, 0, -1))
ERFC_SERIES = tuple(map(f32, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)))


@intrinsic
def _larger(typing: Any, first: Any, second: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        number = ir.FloatType()
        maximum = builder.module.declare_intrinsic("llvm.maxnum", [number], ir.FunctionType(number, [number] * 2))
        return builder.call(maximum, arguments, fastmath=("nnan", "nsz"))

    return types.float32(types.float32, types.float32), emit


@intrinsic
def _from_bits(typing: Any, bits: Any) -> Any:
    return types.float32(types.int32), lambda context, builder, _, given: builder.bitcast(given[0], ir.FloatType())


larger: Any = _larger
from_bits: Any = _from_bits


@inlined
def exp(x: float) -> float:
    """Good to 2e-7 of the result near 0. Flat beyond EXP_RANGE: zero below, and finite above."""
    power = (x if x < EXP_RANGE else EXP_RANGE) * LOG2_E
    whole = np.floor(power + HALF)
    part = power - whole
    a, b, c, d, e, f = EXP2_SERIES
    series = ONE + part * (f + part * (e + part * (d + part * (c + part * (b + part * a)))))
    return series * from_bits(np.int32(whole) + 127 << 23) if x > -EXP_RANGE else ZERO


@inlined
def sigmoid(x: float) -> float:
    return ONE / (ONE + exp(-x))


@inlined
def gate(signal: float, opening: float) -> float:
    """tanh(signal) x sigmoid(opening), with one division."""
    falling = exp(-TWO * abs(signal))
    size = (ONE - falling) / ((ONE + falling) * (ONE + exp(-opening)))
    return size if signal > ZERO else -size


@inlined
def gelu(x: float) -> float:
    """The error function is Abramowitz and Stegun's 7.1.26, which is good to 1.5e-7."""
    t = ONE / (ONE + f32(0.3275911 / math.sqrt(2)) * abs(x))
    a, b, c, d, e = ERFC_SERIES
    tail = HALF * t * (e + t * (d + t * (c + t * (b + t * a)))) * exp(-HALF * x * x)
    return x * (ONE - tail if x > ZERO else tail)


@inlined
def gelu_tanh(x: float) -> float:
    return x * sigmoid(f32(2 * math.sqrt(2 / math.pi)) * x * (ONE + f32(0.044715) * x * x))


@inlined
def largest(values: np.ndarray) -> float:
    best = LOWEST
    for index in range(len(values)):
        best = larger(best, values[index])
    return best


@inlined
def total(values: np.ndarray) -> float:
    result = ZERO
    for index in range(len(values)):
        result += values[index]
    return result


@inlined
def copy(source: np.ndarray, target: np.ndarray) -> None:
    """As many values as `target` holds."""
    for index in range(len(target)):
        target[index] = source[index]


@inlined
def add(source: np.ndarray, factor: float, target: np.ndarray) -> None:
    for index in range(len(target)):
        target[index] += factor * source[index]


@inlined
def relu(values: np.ndarray) -> None:
    for index in range(len(values)):
        values[index] = larger(values[index], ZERO)
