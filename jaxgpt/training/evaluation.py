"""The loss over every token of a split, for one model or for a cohort."""

import math
import operator
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from jaxgpt.config import Model
from jaxgpt.data.batches import PORTION_TOKENS, every_token, pad, portions, row_width
from jaxgpt.data.dataset import Split
from jaxgpt.data.packing import Batch
from jaxgpt.model.backends import platform
from jaxgpt.model.programs import is_large, program
from jaxgpt.model.specs import Params
from jaxgpt.training.loss import total_loss
from jaxgpt.training.placement import Layout

BLOCK_PASSES = 64


@program(static_argnames=("model", "layout"))
def block_losses(
    params: Params, block: Batch, passes: Array, model: Model, layout: Layout
) -> Array:
    """The summed loss of each of the first `passes` passes of [passes, rows, T]."""

    def share(block: Batch, device: Array, params: Params, passes: Array) -> Array:
        def one_pass(i: Array, losses: Array) -> Array:
            batch = jax.tree.map(lambda pool: pool[i], block)
            return losses.at[i].set(total_loss(params, batch, model))

        return lax.fori_loop(0, passes, one_pass, jnp.zeros(len(block.inputs), jnp.float32))

    def member(params: Params) -> Array:
        return layout.sum_over_devices(share, block, params, passes)

    return member(params) if params["token"].ndim == 2 else lax.map(member, params)


def pass_tokens(model: Model) -> int:
    """Enough to fill an accelerator. On a CPU, a small model's logits should fit the cache."""
    if platform() != "cpu":
        return 16384
    return 1024 if is_large(model) else int(np.clip(2**19 // model.vocab_size, 128, 1024))


class Evaluator:
    """Scores any number of models on one split."""

    def __init__(self, split: Split, model: Model, layout: Layout | None = None) -> None:
        self.split, self.model, self.layout = split, model, layout or Layout()
        self.targets = split.targets
        self.laid_out = list(self.blocks()) if 0 < split.targets <= PORTION_TOKENS else []

    def blocks(self) -> Iterator[tuple[Batch, int]]:
        """Arrays [BLOCK_PASSES, rows, T], and how many of their passes are filled."""
        width = row_width(self.split, self.model.context)
        enough = 1 << (self.targets // width).bit_length()
        rows = min(-(-pass_tokens(self.model) // width), enough) * self.layout.devices
        size = rows * BLOCK_PASSES
        for portion in portions(self.split, self.model.context):
            batch = every_token(portion, self.model.context)
            for first in range(0, len(batch.inputs), size):
                part = jax.tree.map(operator.itemgetter(slice(first, first + size)), batch)
                block = jax.tree.map(lambda x: x.reshape(-1, rows, width), pad(part, size))
                yield self.layout.put_rows(block), -(-len(part.inputs) // rows)

    def __call__(self, params: Params) -> NDArray[np.float64]:
        """The mean loss in nats, of each member if `params` are a cohort's; NaN with no tokens."""
        if not self.targets:
            return np.full(params["token"].shape[:-2], np.nan)
        total = np.zeros(params["token"].shape[:-2])
        for block, passes in self.laid_out or self.blocks():
            tuning = self.layout.tuning(
                self.model, math.prod(block.inputs.shape[1:]), total.ndim > 0
            )
            losses = block_losses(tuning)(params, block, passes, self.model, self.layout)
            total += np.asarray(losses).sum(axis=-1, dtype=np.float64)
        return total / self.targets
