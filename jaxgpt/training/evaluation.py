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
from jaxgpt.model.specs import Params
from jaxgpt.training.loss import total_loss
from jaxgpt.training.placement import compile_with

PASS_TOKENS = 1024
BLOCK_PASSES = 64


@compile_with(static_argnames="model")
def block_losses(params: Params, block: Batch, passes: Array, model: Model) -> Array:
    """The summed loss of each of the first `passes` passes of [passes, rows, T]."""

    def member(params: Params) -> Array:
        def one_pass(i: Array, losses: Array) -> Array:
            batch = jax.tree.map(lambda pool: pool[i], block)
            return losses.at[i].set(total_loss(params, batch, model))

        return lax.fori_loop(0, passes, one_pass, jnp.zeros(len(block.inputs), jnp.float32))

    return member(params) if params["token"].ndim == 2 else lax.map(member, params)


class Evaluator:
    """Lays a split out once, to score any number of models on it."""

    def __init__(self, split: Split, model: Model) -> None:
        self.model, self.targets = model, split.targets
        self.blocks: list[tuple[Batch, int]] = []
        if not split.targets:
            return
        batch = every_token(split, model.context)
        total, width = batch.inputs.shape
        rows = min(-(-PASS_TOKENS // width), 1 << (total - 1).bit_length())
        size = rows * BLOCK_PASSES
        for first in range(0, total, size):
            part = pad(jax.tree.map(lambda x, first=first: x[first : first + size], batch), size)
            block = jax.tree.map(lambda x: x.reshape(BLOCK_PASSES, rows, width), part)
            self.blocks.append((block, -(-min(size, total - first) // rows)))

    def __call__(self, params: Params) -> NDArray[np.float64]:
        """The mean loss in nats, of each member if `params` are a cohort's; NaN with no tokens."""
        if not self.blocks:
            return np.full(params["token"].shape[:-2], np.nan)
        losses = [block_losses(params, block, n, self.model) for block, n in self.blocks]
        return np.concatenate(losses, axis=-1).sum(axis=-1, dtype=np.float64) / self.targets
