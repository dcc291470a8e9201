"""Short vectors for compiled kernels, which the processor holds in its SIMD registers.

A compiler vectorises the innermost loop, but the loops of a finite element or of a sparse row are too short for
that. So a kernel works on several cells or right-hand sides side by side, and is written as if for one, with a
vector in the place of each number. A vector fills a register, with `LANES` doubles or twice as many singles, unless it
comes from `in_lanes`. Vectors take +, - and *, with each other and with numbers. All functions here but `aligned_zeros`
and `lanes_of` are for compiled code only, and check no bounds.
"""

import math
import operator
import platform
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, lower_cast, models, register_model, type_callable
from numba.np.arrayobj import populate_array
from numpy.typing import DTypeLike

_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
LANES = 8 if "+avx512f" in _FEATURES else 4 if "+avx" in _FEATURES else 2
"""The doubles in the widest register of the processor that Numba compiles for."""

_CACHE_LINE = 64
"""The bytes in a cache line."""


def lanes_of(dtype: DTypeLike) -> int:
    """Return how many numbers of this precision fill a register."""
    return LANES * 8 // np.dtype(dtype).itemsize


def aligned_zeros(*shape: int, dtype: DTypeLike = np.float64) -> np.ndarray:
    """Return zeros that start on a cache line, so that no vector among them lies across two lines."""
    size = math.prod(shape)
    spare = np.zeros(size + _CACHE_LINE // np.dtype(dtype).itemsize, dtype)
    start = -spare.ctypes.data % _CACHE_LINE // spare.itemsize
    return spare[start : start + size].reshape(shape)


class _VectorType(types.Type):
    """This is Numba's type for a vector of so many `lanes`, each of which holds a `number`."""

    def __init__(self, number: types.Float, lanes: int) -> None:
        self.number, self.lanes = number, lanes
        super().__init__(f"{number}x{lanes}")

    @property
    def register(self) -> ir.VectorType:
        return ir.VectorType(ir.DoubleType() if self.number == types.float64 else ir.FloatType(), self.lanes)


_VECTOR = _VectorType(types.float64, LANES)
_FULL_VECTORS = {types.float64: _VECTOR, types.float32: _VectorType(types.float32, 2 * LANES)}
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.register))


@lower_cast(types.Float, _VectorType)
def _broadcast(context: Any, builder: Any, source: Any, target: Any, number: Any) -> Any:
    """Emit the code that copies a number to all lanes."""
    lane, number = ir.IntType(32), context.cast(builder, number, source, target.number)
    first = builder.insert_element(target.register(ir.Undefined), number, lane(0))
    return builder.shuffle_vector(first, first, ir.VectorType(lane, target.lanes)([0] * target.lanes))


def _type_of_result(x: Any, y: Any) -> _VectorType | None:
    """Return the one type of vector among two operands, or None if they are not vectors and numbers."""
    others = [each for each in {x, y} if not isinstance(each, types.Float)]
    return others[0] if len(others) == 1 and isinstance(others[0], _VectorType) else None


def _define_arithmetic(operation: Callable[..., Any], instruction: str) -> None:
    """Let the operation act lane by lane. A product and a sum may be fused, but nothing is reordered."""
    pairs = [(_VectorType, _VectorType), (_VectorType, types.Float), (types.Float, _VectorType)]
    type_callable(operation)(lambda context: _type_of_result)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = zip(values, signature.args, strict=True)
        x, y = (context.cast(builder, *each, signature.return_type) for each in operands)
        return getattr(builder, instruction)(x, y, flags=["contract"])

    for pair in pairs:
        lower_builtin(operation, *pair)(emit)


for _name in ("add", "sub", "mul"):
    _define_arithmetic(getattr(operator, _name), f"f{_name}")
    _define_arithmetic(getattr(operator, f"i{_name}"), f"f{_name}")


def _array_at(context: Any, builder: Any, kind: Any, address: Any, shape: list[Any]) -> Any:
    """Emit the code that makes an array of this kind, in C order, from the memory at this address."""
    item = context.get_data_type(kind.dtype)
    size = context.get_constant(types.intp, context.get_abi_sizeof(item))
    strides = [size]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(kind)(context, builder)
    data = builder.bitcast(address, item.as_pointer())
    return populate_array(array, data, shape, strides, size, meminfo=None)._getvalue()


@intrinsic
def as_vectors(typing: Any, array: Any, shape: Any) -> Any:
    """View a contiguous array as an array of vectors of this shape, which has no axis for the lanes.

    Where the shape is a constant, so are the strides of the compiled code.
    """
    item = _FULL_VECTORS.get(array.dtype, array.dtype)
    if not isinstance(item, _VectorType) or array.layout != "C":
        return None
    kind = types.Array(item, len(shape), "C", aligned=False)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = context.make_array(array)(context, builder, values[0]).data
        return _array_at(context, builder, kind, address, cgutils.unpack_tuple(builder, values[1]))

    return kind(array, types.UniTuple(types.intp, len(shape))), emit


@intrinsic(prefer_literal=True)
def in_lanes(typing: Any, array: Any, lanes: Any) -> Any:
    """View a contiguous array, of either precision, as a list of vectors with this constant number of `lanes`."""
    if not isinstance(lanes, types.IntegerLiteral) or array.layout != "C":
        return None
    kind = types.Array(_VectorType(array.dtype, lanes.literal_value), 1, "C", aligned=False)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        source = context.make_array(array)(context, builder, values[0])
        count = builder.udiv(source.nitems, source.nitems.type(lanes.literal_value))
        return _array_at(context, builder, kind, source.data, [count])

    return kind(array, lanes), emit


def _local_array(item: Any, shape: tuple[Any, ...]) -> tuple[Any, Any]:
    """Return the signature and the code of a function that puts an array on the stack."""
    lengths = [each.literal_value for each in shape]
    kind = types.Array(item, len(lengths), "C")

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = cgutils.alloca_once(builder, context.get_data_type(item), math.prod(lengths))
        return _array_at(
            context, builder, kind, address, [context.get_constant(types.intp, n) for n in lengths]
        )

    return kind(types.StarArgTuple.from_types(shape)), emit


@intrinsic(prefer_literal=True)
def local_vectors(typing: Any, *shape: Any) -> Any:
    """Return a small array of vectors, without values, which lasts until the calling function returns.

    Its lengths must be constants. Once the loops over it are unrolled, the compiler keeps it in registers.
    """
    return _local_array(_VECTOR, shape)


@intrinsic(prefer_literal=True)
def local_numbers(typing: Any, *shape: Any) -> Any:
    """Return an array like that of `local_vectors`, with one double in each entry."""
    return _local_array(types.float64, shape)


@intrinsic
def zero_vector(typing: Any) -> Any:
    """Return the vector to start a sum with. It is -0, since the compiler may drop that term, but not +0."""
    return _VECTOR(), lambda *_: _VECTOR.register([-0.0] * LANES)


@intrinsic
def zero_of(typing: Any, vectors: Any) -> Any:
    """Return the `zero_vector` of the type that an array of vectors holds."""
    kind = vectors.dtype
    return kind(vectors), lambda *_: kind.register([-0.0] * kind.lanes)


def _transposed(builder: Any, vectors: list[Any]) -> list[Any]:
    """Emit the shuffles that transpose a small matrix, whose rows are these vectors of any one length."""
    height, width = len(vectors), vectors[0].type.count

    def shuffled(x: Any, y: Any, places: range) -> Any:
        return builder.shuffle_vector(x, y, ir.VectorType(ir.IntType(32), len(places))(list(places)))

    while len(vectors) > 1:  # join them in pairs, until one holds all entries
        pairs = zip_longest(vectors[::2], vectors[1::2], fillvalue=vectors[0].type(ir.Undefined))
        vectors = [shuffled(x, y, range(2 * x.type.count)) for x, y in pairs]
    return [shuffled(vectors[0], vectors[0], range(column, height * width, width)) for column in range(width)]


def _addresses(context: Any, builder: Any, signature: Any, values: Any) -> tuple[list[Any], list[Any]]:
    """Emit the addresses of the rows and of the vectors, for the arguments of `gather` or `scatter_add`."""
    table, rows, vectors = (
        context.make_array(signature.args[k])(context, builder, values[k]).data for k in range(3)
    )
    kind, index = signature.args[2].dtype, ir.IntType(64)
    width, count = (each.literal_value for each in signature.args[3:])
    numbers = (builder.load(builder.gep(rows, [index(lane)])) for lane in range(kind.lanes))
    starts = (builder.gep(table, [builder.mul(builder.zext(each, index), index(width))]) for each in numbers)
    row_pointer = ir.VectorType(kind.register.element, width).as_pointer()
    places = [builder.gep(vectors, [index(i)]) for i in range(count)]
    return [builder.bitcast(each, row_pointer) for each in starts], places


@intrinsic(prefer_literal=True)
def gather(typing: Any, table: Any, rows: Any, vectors: Any, width: Any, count: Any) -> Any:
    """Set the lane k of `vectors[i]` to `table[width * rows[k] + i]`, for each i below `count`.

    The `width` and the `count` are constants. All three arrays must be contiguous, and the `rows` must be of an
    unsigned type.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        sources, targets = _addresses(context, builder, signature, values)
        columns = _transposed(builder, [builder.load(each, align=4) for each in sources])
        for column, target in zip(columns, targets, strict=False):
            builder.store(column, target, align=4)

    return types.none(table, rows, vectors, width, count), emit


@intrinsic(prefer_literal=True)
def scatter_add(typing: Any, table: Any, rows: Any, vectors: Any, width: Any, count: Any) -> Any:
    """Add the lane k of `vectors[i]` to `table[width * rows[k] + i]`, as the transpose of `gather`. Rows may repeat."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        targets, sources = _addresses(context, builder, signature, values)
        columns = [builder.load(each, align=4) for each in sources]
        columns += [columns[0].type(None)] * (width.literal_value - len(columns))
        for term, target in zip(_transposed(builder, columns), targets, strict=True):
            builder.store(builder.fadd(builder.load(target, align=4), term), target, align=4)

    return types.none(table, rows, vectors, width, count), emit


FLUSH_TO_ZERO = 0x9FC0
"""With this control word, an x86 processor takes subnormal numbers as zero. Some need a hundred cycles for each."""


@intrinsic
def swap_control_word(typing: Any, word: Any) -> Any:
    """Set the floating-point control word of an x86 processor, and return the one before. Others are left alone."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if platform.machine() != "x86_64":
            return values[0]
        before, after = (
            cgutils.alloca_once(builder, values[0].type),
            cgutils.alloca_once_value(builder, values[0]),
        )
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
        for name, place in (("stmxcsr", before), ("ldmxcsr", after)):
            function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.sse.{name}")
            builder.call(function, [builder.bitcast(place, cgutils.voidptr_t)])
        return builder.load(before)

    return types.uint32(types.uint32), emit


@intrinsic
def prefetch(typing: Any, array: Any, place: Any) -> Any:
    """Start to fetch this entry of the flattened array into the cache. An entry past its end does no harm."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        data, flag = context.make_array(array)(context, builder, values[0]).data, ir.IntType(32)
        address = builder.bitcast(builder.gep(data, [values[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, flag, flag, flag])
        for_reading, into_second_level, as_data = flag(0), flag(2), flag(1)
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, for_reading, into_second_level, as_data])

    return types.none(array, types.intp), emit


def _vector_address(context: Any, builder: Any, kind: Any, values: Any) -> Any:
    """Emit the address of `LANES` numbers in an array, for the first two arguments of `load` or `store`."""
    address = builder.gep(context.make_array(kind)(context, builder, values[0]).data, [values[1]])
    return builder.bitcast(address, ir.VectorType(context.get_data_type(kind.dtype), LANES).as_pointer())


@intrinsic
def load(typing: Any, storage: Any, index: Any) -> Any:
    """Return the vector that starts at this entry of a contiguous array, of single or double precision."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        numbers = builder.load(_vector_address(context, builder, storage, values), align=4)
        return (
            numbers
            if storage.dtype == types.float64
            else builder.fpext(numbers, context.get_value_type(_VECTOR))
        )

    return _VECTOR(storage, types.intp), emit


@intrinsic
def store(typing: Any, storage: Any, index: Any, vector: Any) -> Any:
    """Write a vector where `load` reads it."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        numbers = values[2]
        if storage.dtype == types.float32:
            numbers = builder.fptrunc(numbers, ir.VectorType(ir.FloatType(), LANES))
        builder.store(numbers, _vector_address(context, builder, storage, values), align=4)

    return types.none(storage, types.intp, vector), emit


@intrinsic
def lane_sum(typing: Any, vector: Any) -> Any:
    """Return the sum of a vector's lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        total, lane = values[0], ir.IntType(32)
        while (half := total.type.count // 2) > 0:
            lanes = (ir.VectorType(lane, half)(list(range(first, first + half))) for first in (0, half))
            total = builder.fadd(*(builder.shuffle_vector(total, total, each) for each in lanes))
        return builder.extract_element(total, lane(0))

    return types.float64(vector), emit


@intrinsic
def transpose(typing: Any, tile: Any) -> Any:
    """Transpose the square matrix whose rows are `LANES` vectors from `local_vectors`, in place."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        first = context.make_array(tile)(context, builder, values[0]).data
        places = [builder.gep(first, [ir.IntType(64)(lane)]) for lane in range(LANES)]
        columns = _transposed(builder, [builder.load(each, align=8) for each in places])
        for column, place in zip(columns, places, strict=True):
            builder.store(column, place, align=8)

    return types.none(tile), emit


@intrinsic(prefer_literal=True)
def local_like(typing: Any, vectors: Any, length: Any) -> Any:
    """Return a list like that of `local_vectors`, of the type of vector or number that an array holds."""
    if not isinstance(length, types.IntegerLiteral):
        return None
    signature, emit = _local_array(vectors.dtype, (length,))
    return signature.return_type(vectors, length), emit


@intrinsic
def opaque(typing: Any, counter: Any) -> Any:
    """Return an integer of which the compiler knows nothing. It cannot unroll a loop that counts with one.

    Unrolled, a loop of a few trips spends most of its time on finding the remainder.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(values[0].type, [values[0].type])
        return builder.asm(kind, "", "=r,0", values, side_effect=False)

    return counter(counter), emit
