"""Products, sums and maxima in the forms that a CPU runs fastest. See `rewrite.py`."""

import functools
import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxgpt.accel import machine
from jaxgpt.accel.rewrite import Axes, Rule, free_axes

Inlined = Literal["nothing", "sums", "products"]
"""What XLA writes out itself on a CPU, rather than call a library for."""


def cpu_rules(inlined: Inlined) -> dict[str, Rule]:
    rules: dict[str, Rule] = {"dot_general": functools.partial(product, inlined)}
    rules["reduce_sum"] = functools.partial(total, inlined)
    if inlined != "nothing":
        rules |= {"reduce_max": maximum, "argmax": first_maximum, "div": quotient}
    if inlined != "products":
        rules["stack"] = stacked
    return rules


def barrier(x: Array) -> Array:
    """Have XLA write `x` out. Without the extra axis it would keep a transposed layout."""
    return lax.reshape(lax.optimization_barrier(lax.reshape(x, (1, *x.shape))), x.shape)


def matmul(x: Array, y: Array) -> Array:
    """`x @ y`. The rules keep to `lax`, which traces several times faster than `jnp`."""
    batch = tuple(range(x.ndim - 2))
    axes = ((x.ndim - 1,), (y.ndim - 2,)), (batch, batch)
    if x.dtype != jnp.bfloat16 or not machine.has_bfloat16():
        return lax.dot_general(x, y, axes)
    # On jax 0.10, only a product with a float32 result gets the CPU's bfloat16 instructions.
    wide = lax.dot_general(barrier(x), barrier(y), axes, preferred_element_type=jnp.float32)
    return lax.convert_element_type(barrier(wide), x.dtype)


def flipped(x: Array) -> Array:
    return lax.transpose(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def product(
    inlined: Inlined,
    a: Array,
    b: Array,
    *,
    dimension_numbers: tuple[tuple[Axes, Axes], tuple[Axes, Axes]],
    preferred_element_type: DTypeLike | None,
    **_: object,
) -> tuple[Array, Array, Array]:
    """Any product as [..., M, K] @ [..., K, N]. A CPU's products are exact at any `precision`."""
    (inner_a, inner_b), (batch_a, batch_b) = dimension_numbers
    free_a, free_b = free_axes(a, inner_a, batch_a), free_axes(b, inner_b, batch_b)
    shape = [*(a.shape[i] for i in (*batch_a, *free_a)), *(b.shape[i] for i in free_b)]
    dtype = preferred_element_type or jnp.result_type(a, b)
    a, b = (through_matrix(x, len(batch_a)) for x in (a, b))
    x = lax.convert_element_type(as_matrices(a, batch_a, free_a, inner_a), dtype)
    y = lax.convert_element_type(as_matrices(b, batch_b, inner_b, free_b), dtype)
    # A gradient has its left factor transposed. The product's transpose may then move less data.
    transposed = precedes(inner_a, free_a)
    cheaper = inlined == "products" or y.shape[-1] < x.shape[-2] or precedes(free_b, inner_b)
    x, y = (flipped(y), flipped(x)) if transposed and cheaper else (x, y)
    if inlined != "nothing" and batch_a and x.shape[-2] == 1:
        result = (x.mT * y).sum(-2, keepdims=True)  # One query per head: several times faster so.
    elif inlined == "products":
        result = written_out(x, y)
    elif transposed and jax.__version_info__ < (0, 11):
        # Its fast kernels need an untransposed left factor, which XLA would transpose again.
        result = barrier(matmul(barrier(x), barrier(y)))
    else:
        result = matmul(x, y)
    return lax.reshape(flipped(result) if transposed and cheaper else result, shape), a, b


def precedes(first: Axes, second: Axes) -> bool:
    return bool(first and second) and first[0] < second[0]


def through_matrix(x: Array, batch: int) -> Array:
    """A product's factor is written out as a matrix, and its other users should read it there.

    XLA would otherwise compute it again for each of them: for a residual stream, from the start.
    """
    if x.ndim <= batch + 2:
        return x
    matrices = (*x.shape[:batch], math.prod(x.shape[batch:-1]), x.shape[-1])
    return lax.reshape(barrier(lax.reshape(x, matrices)), x.shape)


def as_matrices(x: Array, batch: Axes, rows: Axes, columns: Axes) -> Array:
    """Axes are merged before they are swapped: XLA transposes only a matrix quickly."""
    first, second = (columns, rows) if precedes(columns, rows) else (rows, columns)
    groups = [*([i] for i in batch), first, second]
    sizes = [math.prod(x.shape[i] for i in group) for group in groups]
    matrices = lax.reshape(lax.transpose(x, (*batch, *first, *second)), sizes)
    return flipped(matrices) if precedes(columns, rows) else matrices


def written_out(x: Array, y: Array) -> Array:
    """XLA writes a tiny product out only if neither factor is a transpose; the barriers see to it.

    On jax 0.10, LLVM never finishes some of them unless rows are 1, 2, 4, 8 or 16 × n long.
    """
    K, N = y.shape[-2:]
    inner, columns = (-size % min(16, 1 << (size - 1).bit_length()) for size in (K, N))

    def padded(x: Array, *more: int) -> Array:
        sides = [(0, n, 0) for n in (*[0] * (x.ndim - 2), *more)]
        return barrier(lax.pad(x, np.zeros((), x.dtype), sides) if any(more) else x)

    result = barrier(matmul(padded(x, 0, inner), padded(y, inner, columns)))
    return lax.slice_in_dim(result, 0, N, axis=-1) if columns else result


def total(inlined: Inlined, x: Array, *, axes: Axes, **_: object) -> Array | None:
    """XLA's own sums are quick only along the rows of a matrix. Down columns, multiply by ones."""
    if x.dtype == jnp.bfloat16:  # XLA would round after each term, and lose the small ones.
        wide = lax.convert_element_type(x, jnp.float32)
        summed = total(inlined, wide, axes=axes)
        return (lax.reduce_sum(wide, axes) if summed is None else summed).astype(x.dtype)
    adjacent = axes and tuple(axes) == tuple(range(axes[0], axes[-1] + 1))
    if inlined == "nothing" or x.dtype != jnp.float32 or not adjacent:
        return None
    before, after = x.shape[: axes[0]], x.shape[axes[-1] + 1 :]
    rows, length, columns = map(math.prod, (before, [x.shape[i] for i in axes], after))
    if length > 1 and columns == 1 and len(before) > 1:
        summed = lax.reduce_sum(lax.reshape(x, (rows, length)), [1])
        # Fused into a later sum, rows that fill no whole vectors take four times as long.
        return lax.reshape(barrier(summed) if length % 8 else summed, (*before, *after))
    if length < 2 or columns == 1 or rows > 8 * length:
        return None
    # Two rows of them, or XLA would turn the product back into a sum.
    ones = barrier(lax.full((*before, 2, length), 1, x.dtype))
    x = lax.reshape(x, (*before, length, columns))
    summed = written_out(ones, x) if inlined == "products" else barrier(matmul(ones, barrier(x)))
    return lax.reshape(lax.slice_in_dim(summed, 0, 1, axis=-2), (*before, *after))


def maximum(x: Array, *, axes: Axes, **_: object) -> Array | None:
    """XLA's own maximum minds NaN one number at a time; of integers it takes a vector at once."""
    kept = x.shape[: x.ndim - len(axes)]
    if x.dtype != jnp.float32 or not x.size or tuple(axes) != tuple(range(len(kept), x.ndim)):
        return None

    def ordered(bits: Array) -> Array:
        """Between a float's bits and an integer of the same rank, both ways."""
        sign = lax.shift_right_arithmetic(bits, np.int32(31))
        return lax.bitwise_xor(bits, lax.bitwise_and(sign, np.int32(0x7FFFFFFF)))

    rows = lax.reshape(x, (math.prod(kept), x.size // math.prod(kept)))
    largest = ordered(lax.reduce_max(ordered(lax.bitcast_convert_type(rows, jnp.int32)), [1]))
    return lax.reshape(lax.bitcast_convert_type(largest, jnp.float32), kept)


def first_maximum(x: Array, *, axes: Axes, index_dtype: DTypeLike) -> Array | None:
    """XLA's own argmax goes one number at a time. A row with a NaN may give another index."""
    if (largest := maximum(x, axes=axes)) is None:
        return None
    index = lax.broadcasted_iota(index_dtype, x.shape, x.ndim - 1)
    below = lax.lt(x, lax.broadcast_in_dim(largest, x.shape, range(x.ndim - 1)))
    return lax.reduce_min(lax.select(below, lax.full_like(index, x.shape[-1] - 1), index), axes)


def stacked(*layers: Array, axis: int) -> Array | None:
    """The layers' gradients. A transpose inside the stacking would take five times as long."""
    return jnp.stack(list(map(barrier, layers)), axis) if layers[0].ndim > 1 else None


def quotient(x: Array, y: Array) -> Array | None:
    """One division for each row, as in a softmax, rather than one for each number."""
    by_rows = x.dtype == jnp.float32 and y.size < x.size
    return lax.mul(x, lax.div(np.float32(1), y)) if by_rows else None
