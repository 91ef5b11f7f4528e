"""Raw memory access for the Numba kernels, so that one compiled kernel serves every shape and dtype."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from stepstream_proto.codec import Array

Intrinsic = Callable[..., Any]
"""A function that only a kernel can call."""
F = TypeVar("F", bound=Callable[..., object])
_BYTES = ir.IntType(8).as_pointer()
_I1, _I8, _I32, _I64 = map(ir.IntType, (1, 8, 32, 64))
CACHE_LINE = 64
_STREAM_BYTES = 2048
"""A copy of at least this size goes past the cache."""
AHEAD = 12
"""Rows between a prefetch and its use: enough to cover a miss to main memory."""


def kernel(function: F) -> F:
    """Compiles the function on first use, to run without the GIL.

    The machine code is cached on disk until the function's own file changes. After changing a function that
    it inlines from another file, delete the `*.nbi` files.
    """
    try:
        return cast(F, numba.njit(cache=True, nogil=True, error_model="numpy")(function))
    except RuntimeError:  # no folder to cache in
        return cast(F, numba.njit(nogil=True, error_model="numpy")(function))


def inlined(function: F) -> F:
    """Compiles the function into each kernel that calls it."""
    return cast(F, numba.njit(forceinline=True, error_model="numpy")(function))


def _native(signature: Signature, emit: Callable[..., ir.Value]) -> Intrinsic:
    """An intrinsic whose body is `emit(builder, *arguments)`."""

    def build(
        context: BaseContext, builder: ir.IRBuilder, _: object, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        result = emit(builder, *arguments)
        return context.get_dummy_value() if signature.return_type == types.void else result

    typers: dict[int, Callable[..., object]] = {
        0: lambda context: (signature, build),
        1: lambda context, a: (signature, build),
        2: lambda context, a, b: (signature, build),
        3: lambda context, a, b, c: (signature, build),
    }
    return cast(Intrinsic, intrinsic(typers[len(signature.args)]))


def _loader(kind: types.Type, llvm: ir.Type) -> Intrinsic:
    return _native(kind(types.int64), lambda b, at: b.load(b.inttoptr(at, llvm.as_pointer()), align=1))


def _storer(kind: types.Type, llvm: ir.Type) -> Intrinsic:
    return _native(
        types.void(types.int64, kind), lambda b, at, x: b.store(x, b.inttoptr(at, llvm.as_pointer()), align=1)
    )


@functools.partial(_native, types.void(types.int64))
def prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    kind = ir.FunctionType(ir.VoidType(), [_BYTES, _I32, _I32, _I32])
    function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
    builder.call(function, [builder.inttoptr(address, _BYTES), _I32(0), _I32(3), _I32(1)])


@functools.partial(_native, types.void(types.int64, types.int64, types.int64))
def memcpy(builder: ir.IRBuilder, to: ir.Value, source: ir.Value, n: ir.Value) -> None:
    cgutils.raw_memcpy(builder, builder.inttoptr(to, _BYTES), builder.inttoptr(source, _BYTES), n, 1)


@functools.partial(_native, types.void(types.int64, types.int64))
def zero(builder: ir.IRBuilder, to: ir.Value, n: ir.Value) -> None:
    cgutils.memset(builder, builder.inttoptr(to, _BYTES), n, 0)


load_u32 = _loader(types.uint32, _I32)
load_i64 = _loader(types.int64, _I64)
load_f32 = _loader(types.float32, ir.FloatType())
trailing_zeros = _native(types.int64(types.uint64), lambda b, word: b.cttz(word, _I1(0)))
store_u8 = _storer(types.uint8, _I8)
store_i32 = _storer(types.int32, _I32)
store_i64 = _storer(types.int64, _I64)
store_f32 = _storer(types.float32, ir.FloatType())
fence = _native(types.void(), lambda b: b.fence("acquire"))
"""Keeps the compiler from moving a load across it."""


@functools.partial(_native, types.void(types.int64, types.int64))
def _store_past_cache(builder: ir.IRBuilder, to: ir.Value, source: ir.Value) -> None:
    line = ir.VectorType(_I64, CACHE_LINE // 8).as_pointer()
    store = builder.store(
        builder.load(builder.inttoptr(source, line), align=1), builder.inttoptr(to, line), align=CACHE_LINE
    )
    store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))


drain = _native(types.void(), lambda b: b.fence("seq_cst"))
"""Makes what `stream` wrote visible to other threads."""


@inlined
def address_of(array: Array) -> int:
    """As a signed number, like every address here: Numba adds signed to unsigned as floats."""
    return int(numba.int64(array.ctypes.data))


@inlined
def stream(to: int, source: int, n: int) -> None:
    """A long copy that does not first read the memory that it replaces. Call `drain` after the last."""
    first, last = -to % CACHE_LINE, n - (to + n) % CACHE_LINE
    memcpy(to, source, first)
    for at in range(first, last, CACHE_LINE):
        _store_past_cache(to + at, source + at)
    memcpy(to + last, source + last, n - last)


@inlined
def copy(to: int, source: int, n: int) -> None:
    """Short copies are two overlapping moves of a fixed size, which costs less than a call."""
    if n >= _STREAM_BYTES:
        stream(to, source, n)
    elif n > 32 or n < 4:
        memcpy(to, source, n)
    elif n >= 16:
        memcpy(to, source, 16)
        memcpy(to + n - 16, source + n - 16, 16)
    elif n >= 8:
        memcpy(to, source, 8)
        memcpy(to + n - 8, source + n - 8, 8)
    else:
        memcpy(to, source, 4)
        memcpy(to + n - 4, source + n - 4, 4)
