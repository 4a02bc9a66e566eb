"""The loss over every token of a split, for one model or for a cohort."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from jaxgpt.config import Model
from jaxgpt.data.batches import every_token, pad
from jaxgpt.data.dataset import Split
from jaxgpt.data.packing import Batch
from jaxgpt.model.backends import platform
from jaxgpt.model.specs import Params
from jaxgpt.training.loss import total_loss
from jaxgpt.training.placement import Layout, compile_with

BLOCK_PASSES = 64


@compile_with(static_argnames=("model", "layout"))
def block_losses(
    params: Params, block: Batch, passes: Array, model: Model, layout: Layout
) -> Array:
    """The summed loss of each of the first `passes` passes of [passes, rows, T]."""

    def member(params: Params) -> Array:
        def one_pass(i: Array, losses: Array) -> Array:
            batch = jax.tree.map(lambda pool: pool[i], block)
            return losses.at[i].set(total_loss(params, batch, model))

        return lax.fori_loop(0, passes, one_pass, jnp.zeros(len(block.inputs), jnp.float32))

    params = layout.whole(params)
    return layout.whole(member(params) if params["token"].ndim == 2 else lax.map(member, params))


class Evaluator:
    """Lays a split out once, to score any number of models on it."""

    def __init__(self, split: Split, model: Model, layout: Layout | None = None) -> None:
        self.model, self.targets, self.layout = model, split.targets, layout or Layout()
        self.blocks: list[tuple[Batch, int]] = []
        if not split.targets:
            return
        batch = every_token(split, model.context)
        total, width = batch.inputs.shape
        pass_tokens = 1024 if platform() == "cpu" else 16384  # Fit the cache, or fill the device.
        rows = min(-(-pass_tokens // width), 1 << (total - 1).bit_length())
        rows *= self.layout.devices
        size = rows * BLOCK_PASSES
        for first in range(0, total, size):
            part = pad(jax.tree.map(lambda x, first=first: x[first : first + size], batch), size)
            block = jax.tree.map(lambda x: x.reshape(BLOCK_PASSES, rows, width), part)
            self.blocks.append((self.layout.put_rows(block), -(-min(size, total - first) // rows)))

    def __call__(self, params: Params) -> NDArray[np.float64]:
        """The mean loss in nats, of each member if `params` are a cohort's; NaN with no tokens."""
        if not self.blocks:
            return np.full(params["token"].shape[:-2], np.nan)
        losses = [
            block_losses(params, block, n, self.model, self.layout) for block, n in self.blocks
        ]
        return np.concatenate(losses, axis=-1).sum(axis=-1, dtype=np.float64) / self.targets
