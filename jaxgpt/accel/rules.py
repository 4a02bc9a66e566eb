"""Products, sums and maxima in the forms that each backend runs fastest. See `rewrite.py`."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgpt.accel.rewrite import Rule

Inlined = Literal["nothing", "sums", "products"]
"""What XLA writes out itself on a CPU, rather than call a library for."""

Axes = Sequence[int]

MAX_ONE_HOT = 1024


def barrier(x: Array) -> Array:
    """Have XLA write `x` out. Without the extra axis it would keep a transposed layout."""
    return lax.optimization_barrier(x[None])[0]


def cpu_rules(inlined: Inlined) -> dict[str, Rule]:
    rules: dict[str, Rule] = {"dot_general": functools.partial(product, inlined)}
    if inlined != "nothing":
        rules |= {"reduce_sum": functools.partial(total, inlined), "reduce_max": maximum}
        rules |= {"div": quotient}
    if inlined != "products":
        rules |= {"stack": stacked}
    return rules


def product(
    inlined: Inlined,
    a: Array,
    b: Array,
    *,
    dimension_numbers: Any,
    preferred_element_type: Any,
    **_: Any,
) -> tuple[Array, Array, Array]:
    """Any product as [..., M, K] @ [..., K, N]. A CPU's products are exact at any `precision`."""
    (inner_a, inner_b), (batch_a, batch_b) = dimension_numbers
    free_a = [i for i in range(a.ndim) if i not in (*inner_a, *batch_a)]
    free_b = [i for i in range(b.ndim) if i not in (*inner_b, *batch_b)]
    batch, rows = ([a.shape[i] for i in axes] for axes in (batch_a, free_a))
    columns = [b.shape[i] for i in free_b]
    M, N = math.prod(rows), math.prod(columns)
    dtype = preferred_element_type or jnp.result_type(a, b)
    a, b = (through_matrix(x, len(batch)) for x in (a, b))
    x = as_matrices(a, batch_a, free_a, inner_a).astype(dtype)
    y = as_matrices(b, batch_b, inner_b, free_b).astype(dtype)
    # A gradient has its left factor transposed. The product's transpose may then move less data.
    transposed = bool(free_a and inner_a) and inner_a[0] < free_a[0]
    swap = transposed and (
        inlined == "products" or N < M or (bool(free_b) and inner_b[0] > free_b[0])
    )
    x, y = (y.mT, x.mT) if swap else (x, y)
    if inlined != "nothing" and batch and x.shape[-2] == 1:
        result = (x.mT * y).sum(-2, keepdims=True)  # One query per head: several times faster so.
    elif inlined == "products":
        result = written_out(x, y)
    elif transposed and jax.__version_info__ < (0, 11):
        # Its fast kernels need an upright left factor, and XLA would fold the transpose back in.
        result = barrier(barrier(x) @ barrier(y))
    else:
        result = x @ y
    return (result.mT if swap else result).reshape(*batch, *rows, *columns), a, b


def through_matrix(x: Array, batch: int) -> Array:
    """A product's factor is written out as a matrix, and its other users should read it there.

    XLA would otherwise compute it again for each of them: for a residual stream, from the start.
    """
    if x.ndim <= batch + 2:
        return x
    return barrier(x.reshape(*x.shape[:batch], -1, x.shape[-1])).reshape(x.shape)


def as_matrices(x: Array, batch: Axes, rows: Axes, columns: Axes) -> Array:
    """Axes are merged before they are swapped: XLA transposes only a matrix quickly."""
    swapped = bool(rows and columns) and columns[0] < rows[0]
    groups = (columns, rows) if swapped else (rows, columns)
    sizes = (math.prod(x.shape[i] for i in group) for group in groups)
    matrices = x.transpose(*batch, *groups[0], *groups[1]).reshape(
        *(x.shape[i] for i in batch), *sizes
    )
    return matrices.mT if swapped else matrices


def written_out(x: Array, y: Array) -> Array:
    """XLA writes a tiny product out only if neither factor is a transpose; the barriers see to it.

    On jax 0.10, LLVM never finishes some of them unless rows are 1, 2, 4, 8 or 16 × n long.
    """
    K, N = y.shape[-2:]
    inner, columns = (-size % min(16, 1 << (size - 1).bit_length()) for size in (K, N))
    leading = [(0, 0)] * (x.ndim - 2)
    x = jnp.pad(x, [*leading, (0, 0), (0, inner)]) if inner else x
    y = jnp.pad(y, [*leading, (0, inner), (0, columns)]) if inner or columns else y
    return barrier(barrier(x) @ barrier(y))[..., :N]


def total(inlined: Inlined, x: Array, *, axes: tuple[int, ...], **_: Any) -> Array | None:
    """XLA's own sums are quick only along the rows of a matrix. Down columns, multiply by ones."""
    if x.dtype != jnp.float32 or not axes or axes != tuple(range(axes[0], axes[-1] + 1)):
        return None
    before, along, after = (
        x.shape[: axes[0]],
        x.shape[axes[0] : axes[-1] + 1],
        x.shape[axes[-1] + 1 :],
    )
    length, columns = math.prod(along), math.prod(after)
    if length > 1 and columns == 1 and len(before) > 1:
        return x.reshape(-1, length).sum(-1).reshape(*before, *after)
    if length < 2 or columns == 1 or math.prod(before) > 8 * length:
        return None
    # Two rows of them, or XLA would turn the product back into a sum.
    ones, x = barrier(jnp.ones((*before, 2, length), x.dtype)), x.reshape(*before, length, columns)
    summed = written_out(ones, x) if inlined == "products" else barrier(ones @ barrier(x))
    return summed[..., 0, :].reshape(*before, *after)


def maximum(x: Array, *, axes: tuple[int, ...], **_: Any) -> Array | None:
    """XLA's own maximum minds NaN one number at a time; of integers it takes a vector at once."""
    kept = x.ndim - len(axes)
    if x.dtype != jnp.float32 or not x.size or axes != tuple(range(kept, x.ndim)):
        return None

    def ordered(bits: Array) -> Array:
        """Between a float's bits and an integer of the same rank, both ways."""
        return bits ^ (bits >> 31 & 0x7FFFFFFF)

    rows = lax.bitcast_convert_type(x.reshape(math.prod(x.shape[:kept]), -1), jnp.int32)
    largest = lax.bitcast_convert_type(ordered(ordered(rows).max(-1)), jnp.float32)
    return largest.reshape(x.shape[:kept])


def stacked(*layers: Array, axis: int) -> Array | None:
    """The layers' gradients. A transpose inside the stacking would take five times as long."""
    return jnp.stack(list(map(barrier, layers)), axis) if layers[0].ndim > 1 else None


def quotient(x: Array, y: Array) -> Array | None:
    """One division for each row, as in a softmax, rather than one for each number."""
    by_rows = x.dtype == jnp.float32 and y.size < x.size
    return x * (1 / y) if by_rows else None


def add_rows(
    table: Array, ids: Array, rows: Array, *, dimension_numbers: Any, **_: Any
) -> Array | None:
    """The gradient of `table[ids]` as a product. On an accelerator, colliding scatters crawl."""
    numbers, leading = dimension_numbers, tuple(range(table.ndim - 2))
    plain = (
        numbers.update_window_dims == (rows.ndim - 1,)
        and numbers.inserted_window_dims == numbers.scatter_dims_to_operand_dims == (len(leading),)
        and numbers.operand_batching_dims == numbers.scatter_indices_batching_dims == leading
    )
    if not plain or table.shape[-2] > MAX_ONE_HOT or rows.shape[-1] != table.shape[-1]:
        return None
    *members, size, width = table.shape
    chosen = jax.nn.one_hot(ids.reshape(*members, -1), size, dtype=table.dtype)
    return table + jnp.matmul(chosen.mT, rows.reshape(*members, -1, width), precision="highest")


ACCELERATOR_RULES: dict[str, Rule] = {"scatter-add": add_rows}
