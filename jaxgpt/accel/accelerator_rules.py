"""Products and scatters in the forms that a GPU or a TPU runs fastest. See `rewrite.py`."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgpt.accel.rewrite import Axes, Rule, free_axes

# Matrix units work in tiles. Only from this length on is a side worth padding to whole ones.
TILE, LONG_SIDE = 128, 4096
# A library's kernel for a product takes longer than multiplying out one with such sides.
TINY_SIDE = 64
MAX_ONE_HOT = 2**22


def product(
    a: Array,
    b: Array,
    *,
    dimension_numbers: tuple[tuple[Axes, Axes], tuple[Axes, Axes]],
    **rest: Any,
) -> Array | None:
    (inner_a, inner_b), (batch_a, batch_b) = dimension_numbers
    free_a, free_b = free_axes(a, inner_a, batch_a), free_axes(b, inner_b, batch_b)
    shape = [*(a.shape[i] for i in (*batch_a, *free_a)), *(b.shape[i] for i in free_b)]
    M, K, N = (
        math.prod(x.shape[i] for i in axes) for x, axes in ((a, free_a), (a, inner_a), (b, free_b))
    )
    if max(M, K, N) <= TINY_SIDE and a.dtype == b.dtype == jnp.float32:
        x = a.transpose(*batch_a, *free_a, *inner_a).reshape(-1, M, 1, K)
        y = b.transpose(*batch_b, *free_b, *inner_b).reshape(-1, 1, N, K)
        return (x * y).sum(-1).reshape(shape)
    x, y = padded(a), padded(b)
    if (x.shape, y.shape) == (a.shape, b.shape):
        return None
    return lax.slice(lax.dot_general(x, y, dimension_numbers, **rest), [0] * len(shape), shape)


def padded(x: Array) -> Array:
    """A vocabulary of 50,257 becomes one of 50,304."""
    more = [(0, -size % TILE if size > LONG_SIDE and size % 8 else 0, 0) for size in x.shape]
    return lax.pad(x, np.zeros((), x.dtype), more)


def add_rows(
    table: Array,
    ids: Array,
    rows: Array,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    **_: object,
) -> Array | None:
    """The gradient of `table[ids]`. To add in a fixed order, XLA would sort every number."""
    if table.ndim < 2:
        return None
    numbers, leading = dimension_numbers, tuple(range(table.ndim - 2))
    # A cohort's members have ids of their own, or share them, as they may share positions.
    own, shared = (leading, ()) if numbers.operand_batching_dims else ((), leading)
    plain = (
        numbers.update_window_dims == (*shared, rows.ndim - 1)
        and numbers.inserted_window_dims == numbers.scatter_dims_to_operand_dims == (len(leading),)
        and numbers.operand_batching_dims == numbers.scatter_indices_batching_dims == own
    )
    *members, size, width = table.shape
    if not plain or (*rows.shape[: len(leading)], rows.shape[-1]) != (*members, width):
        return None
    rows = rows.reshape(*members, -1, width)
    ids = jnp.broadcast_to(ids.reshape(*ids.shape[: len(own)], -1), rows.shape[:-1])
    few = size <= TILE or size * ids.shape[-1] <= MAX_ONE_HOT
    return jnp.vectorize(by_one_hot if few else by_sorting, signature="(v,d),(n),(n,d)->(v,d)")(
        table, ids, rows
    )


def sums_where(chosen: Array, rows: Array) -> Array:
    return jnp.matmul(chosen.astype(rows.dtype), rows, precision="highest")


def by_one_hot(table: Array, ids: Array, rows: Array) -> Array:
    return table + sums_where(jnp.arange(len(table))[:, None] == ids[None], rows)


def by_sorting(table: Array, ids: Array, rows: Array) -> Array:
    """Sort the ids alone, add up equal neighbours in tiles, and write each id's total once."""
    ids = jnp.pad(ids, (0, -len(ids) % TILE), constant_values=len(table))
    ids, order = lax.sort_key_val(ids, jnp.arange(len(ids)))
    tiles = ids.reshape(-1, TILE)
    rows = rows.take(order, axis=0, mode="clip").reshape(*tiles.shape, -1)
    totals = sums_where(tiles[:, :, None] == tiles[:, None], rows)
    # A tile's first id may go on from the ends of earlier tiles.
    carried = sums_where(jnp.tril(tiles[:, :1] == tiles[None, :, -1], -1), totals[:, -1])
    totals += jnp.where((tiles == tiles[:, :1])[..., None], carried[:, None], 0)
    last = jnp.append(ids[1:] != ids[:-1], True)
    places = jnp.where(last, ids, len(table) + jnp.arange(len(ids)))
    return table.at[places].add(totals.reshape(len(ids), -1), unique_indices=True, mode="drop")


ACCELERATOR_RULES: dict[str, Rule] = {"dot_general": product, "scatter-add": add_rows}
