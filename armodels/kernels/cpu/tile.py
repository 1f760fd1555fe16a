"""The one inner loop: a few rows of inputs times one panel of a matrix, with every sum held in a register.

A panel is PANEL outputs wide and is stored input by input, so it is read once, in order, for all the rows:

    y[row, :] (+)= scale * sum over k of x[row, k] * panel[k, :] + bias

The loop is written as LLVM vectors of no particular instruction set, which LLVM maps to the CPU that it finds. Each
sum runs over k in order whatever the tile's shape, so a row's result doesn't depend on the rows beside it.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

PANEL = 64
TILE_ROWS = 6
CACHE_LINE = 64

FLOAT, INDEX, INT32 = ir.FloatType(), ir.IntType(64), ir.IntType(32)
STORED = {32: FLOAT, 16: ir.IntType(16), 8: ir.IntType(8)}


class Operands(NamedTuple):
    """Addresses, and strides in bytes."""

    panel: Any
    depth: Any
    affine: Any
    """PANEL scales, then PANEL biases."""
    x: Any
    x_stride: Any
    y: Any
    y_stride: Any
    accumulate: Any
    ahead: Any
    """Where to prefetch from."""
    pace: Any
    """How far `ahead` moves for each input."""


def span(rows: int, triple: str, features: str) -> int:
    """How many of a panel's outputs fit in the vector registers, for `rows` rows at once."""
    registers, lanes = (32, 4) if triple.startswith(("aarch64", "arm64")) else (16, 4)
    if "+avx" in features.split(","):
        registers, lanes = (32, 16) if "+avx512f" in features else (16, 8)
    vectors = PANEL // lanes
    while rows * vectors + (vectors if rows > 1 else 1) + 1 > registers:
        vectors //= 2
    return vectors * lanes


class Emitter:
    def __init__(self, builder: Any, operands: Operands, bits: int, lanes: int) -> None:
        self.builder, self.operands, self.bits, self.lanes = builder, operands, bits, lanes
        self.vector = ir.VectorType(FLOAT, lanes)

    def pointer(self, kind: Any, base: Any, offset: int, index: Any = None, stride: Any = None) -> Any:
        """To the `kind` at base + offset + index x stride bytes."""
        builder = self.builder
        distance = INDEX(offset) if index is None else builder.add(INDEX(offset), builder.mul(index, stride))
        start = builder.inttoptr(base, ir.IntType(8).as_pointer())
        return builder.bitcast(builder.gep(start, [distance]), kind.as_pointer())

    def load(self, kind: Any, *place: Any) -> Any:
        return self.builder.load(self.pointer(kind, *place), align=1)

    def multiply_add(self, first: Any, second: Any, onto: Any) -> Any:
        kind = ir.FunctionType(self.vector, [self.vector] * 3)
        function = cgutils.get_or_insert_function(self.builder.module, kind, f"llvm.fmuladd.v{self.lanes}f32")
        return self.builder.call(function, [first, second, onto])

    def broadcast(self, number: Any) -> Any:
        single = self.builder.insert_element(self.vector(None), number, INT32(0))
        return self.builder.shuffle_vector(single, single, ir.VectorType(INT32, self.lanes)(None))

    def prefetch(self, k: Any) -> None:
        for offset in range(0, PANEL * self.bits // 8, CACHE_LINE):
            line = self.pointer(ir.IntType(8), self.operands.ahead, offset, k, self.operands.pace)
            kind = ir.FunctionType(ir.VoidType(), [line.type, INT32, INT32, INT32])
            function = cgutils.get_or_insert_function(self.builder.module, kind, "llvm.prefetch.p0")
            self.builder.call(function, [line, INT32(0), INT32(3), INT32(1)])  # to read, to keep, data

    def tile(self, rows: int, first: int) -> None:
        """Outputs `first` to `first + lanes` of the panel."""
        builder, operands, size = self.builder, self.operands, self.bits // 8
        before, loop, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
        builder.branch(loop)
        builder.position_at_end(loop)
        k, sums = builder.phi(INDEX), [builder.phi(self.vector) for _ in range(rows)]
        if first == 0:
            self.prefetch(k)
        stored = ir.VectorType(STORED[self.bits], self.lanes)
        weights = self.load(stored, operands.panel, first * size, k, INDEX(PANEL * size))
        if self.bits != 32:
            weights = builder.sitofp(weights, self.vector)
        results = []
        for row, running in enumerate(sums):
            inputs = builder.add(operands.x, builder.mul(INDEX(row), operands.x_stride))
            x = self.broadcast(self.load(FLOAT, inputs, 0, k, INDEX(4)))
            results.append(self.multiply_add(x, weights, running))
            running.add_incoming(self.vector(None), before)
            running.add_incoming(results[-1], loop)
        following = builder.add(k, INDEX(1))
        k.add_incoming(INDEX(0), before)
        k.add_incoming(following, loop)
        repeat = builder.cbranch(builder.icmp_signed("<", following, operands.depth), loop, after)
        repeat.set_metadata("llvm.loop", _never_unroll(builder.module))
        builder.position_at_end(after)
        self.store(results, first)

    def store(self, sums: list[Any], first: int) -> None:
        builder, operands = self.builder, self.operands
        scale, bias = (self.load(self.vector, operands.affine, 4 * (start + first)) for start in (0, PANEL))
        accumulate = builder.icmp_signed("!=", operands.accumulate, INDEX(0))
        for row, value in enumerate(sums):
            y = self.pointer(self.vector, operands.y, 4 * first, INDEX(row), operands.y_stride)
            value = self.multiply_add(value, scale, bias)
            builder.store(builder.select(accumulate, builder.fadd(builder.load(y, align=1), value), value), y, align=1)


def _never_unroll(module: Any) -> Any:
    """Unrolling these loops gains nothing, and takes seconds to compile. LLVM wants a node that names itself."""
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    node = module.add_metadata([ir.MetaDataString(module, f"loop {len(module.metadata)}")])
    node.operands = (node, hint)
    return node


@intrinsic
def _tile(typing: Any, bits: Any, rows: Any, operands: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits, rows, packed = arguments
        operands = Operands(*cgutils.unpack_tuple(builder, packed))
        triple, _, features = context.codegen().magic_tuple()
        end = builder.append_basic_block()
        cases = builder.switch(builder.add(bits, rows), end)
        for width in STORED:
            for count in range(1, TILE_ROWS + 1):
                block = builder.append_basic_block()
                cases.add_case(INDEX(width + count), block)
                builder.position_at_end(block)
                emitter = Emitter(builder, operands, width, span(count, triple, features))
                for first in range(0, PANEL, emitter.lanes):
                    emitter.tile(count, first)
                builder.branch(end)
        builder.position_at_end(end)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.UniTuple(types.int64, len(Operands._fields))), emit


tile: Any = _tile
"""tile(bits, rows, operands): `operands` is a tuple in the order of `Operands`, and depth is at least 1."""
