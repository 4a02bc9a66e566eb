"""The loss and accuracy over every target of a split, for one model or for a cohort."""

import operator
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from jaxgpt.accel import machine
from jaxgpt.accel.kernels import accelerated, max_logits, members_at_once
from jaxgpt.accel.layers import Layers
from jaxgpt.accel.placement import WHOLE, Layout
from jaxgpt.accel.programs import MAX_INLINED, Length, Program, length_of
from jaxgpt.config import Model
from jaxgpt.data.batches import PORTION_TOKENS, Shape, every_token, pad, portions
from jaxgpt.data.dataset import Split
from jaxgpt.data.packing import Batch
from jaxgpt.model.init import count_parameters, gpt_shapes
from jaxgpt.model.specs import Params
from jaxgpt.parts import pinned
from jaxgpt.training.loss import Objective, total_loss

BLOCK_PASSES = 64


def block_sums(
    params: Params,
    model: Model,
    block: Batch,
    passes: Array,
    *,
    layout: Layout,
    scores: tuple[str, ...],
    dtype: str,
) -> Array:
    """[1 + scores, passes]: the cross-entropy and the counts, of the block's first `passes`."""
    objective = Objective(dtype=dtype, max_logits=max_logits(), scores=scores)

    def share(block: Batch, device: Array, params: Params, model: Model, passes: Array) -> Array:
        def one_pass(i: Array, sums: Array) -> Array:
            loss = total_loss(params, jax.tree.map(lambda pool: pool[i], block), model, objective)
            return sums.at[:, i].set(
                jnp.stack([loss.prediction, *(loss.counts[s] for s in scores)])
            )

        zeros = jnp.zeros((1 + len(scores), len(block.inputs)), jnp.float32)
        return lax.fori_loop(0, passes, one_pass, zeros)

    def member(own: tuple[Params, Model]) -> Array:
        held = (layers.specs, WHOLE, WHOLE)
        return layout.sum_over_devices(share, block, *own, passes, held=held)

    first_member = jax.tree.map(lambda number: number.ravel()[0], model)
    layers, (_, rows, width) = Layers(first_member, layout), block.inputs.shape
    model = layers.gathering(accelerated(model, width, block.segments is not None))
    if not is_cohort(params):
        return member((params, model))
    together = members_at_once(model, len(params["token"]), rows, width)
    return lax.map(member, (params, model), batch_size=together)


def is_cohort(params: Params) -> bool:
    return params["token"].ndim == 3


class Evaluator:
    """Scores any number of models of one structure on one split."""

    def __init__(
        self,
        split: Split,
        model: Model,
        layout: Layout | None = None,
        width: int = 0,
        accuracy: bool = True,
        dtype: str = "float32",
        once: bool = False,
    ) -> None:
        """Answers always get `accuracy` and `exact_match`. One used only `once` compiles less."""
        self.split, self.model, self.layout = split, pinned(model), layout or Layout()
        self.dtype = dtype
        self.targets, self.parameters = split.targets, count_parameters(self.model)
        self.shape = Shape(width) if width else Shape.of(split, model.context)
        self.width = self.shape.width
        self.divisors = {"loss": self.targets} | ({"accuracy": self.targets} if accuracy else {})
        if split.answers is not None:
            self.divisors |= {"accuracy": self.targets, "exact_match": len(split.answers)}
        self.static = {"layout": self.layout, "scores": tuple(self.divisors)[1:], "dtype": dtype}
        read = int(split.lengths.sum())
        self.length: Length = length_of(self.parameters, read) if once else "long"
        # Enough to fill an accelerator. On a CPU, a small model's logits should fit the cache.
        least = 1024 if self.parameters > MAX_INLINED else 128
        tokens = int(np.clip(2**19 // model.vocab_size, least, 1024))
        tokens = tokens if machine.platform() == "cpu" else 16384
        enough = 1 << (read // self.width).bit_length()
        self.rows = min(-(-tokens // self.width), enough) * self.layout.devices
        self.laid_out = list(self.blocks()) if 0 < read <= PORTION_TOKENS else []

    def blocks(self) -> Iterator[tuple[Batch, int]]:
        """Arrays [BLOCK_PASSES, rows, T], and how many of their passes are filled."""
        size = self.rows * BLOCK_PASSES
        for portion in portions(self.split, self.model.context):
            batch = every_token(portion, self.shape)
            for first in range(0, len(batch.inputs), size):
                yield self.block(
                    jax.tree.map(operator.itemgetter(slice(first, first + size)), batch)
                )

    def block(self, rows: Batch) -> tuple[Batch, int]:
        whole = pad(rows, self.rows * BLOCK_PASSES)
        block = jax.tree.map(lambda x: x.reshape(BLOCK_PASSES, self.rows, -1), whole)
        return self.layout.put_rows(block), -(-len(rows.inputs) // self.rows)

    def program(self, params: Params) -> Program:
        tokens, cohort = self.rows * self.width, is_cohort(params)
        tuning = self.layout.tuning(self.model, self.parameters, tokens, cohort)
        return Program(block_sums, tuning.for_length(self.length))

    def compile(self) -> None:
        """For one model, ahead of its first use."""
        params = self.layout.placed(gpt_shapes(self.model))
        model = jax.tree.map(np.float32, self.model)
        for block in self.laid_out[:1]:
            self.program(params).lower(params, model, *block, **self.static).compile()

    def sums(self, params: Params, model: Model | None, block: Batch, passes: int) -> NDArray:
        model = jax.tree.map(np.float32, model or self.model)
        sums = self.program(params)(params, model, block, passes, **self.static)
        return np.asarray(sums).sum(axis=-1, dtype=np.float64)

    def __call__(self, params: Params, model: Model | None = None) -> dict[str, NDArray]:
        """The mean `loss` in nats, and the shares that are right; NaN with nothing to predict.

        A cohort also gives its members' `model`.
        """
        if not self.targets:
            return {name: np.full(params["token"].shape[:-2], np.nan) for name in self.divisors}
        sums = sum(self.sums(params, model, *block) for block in self.laid_out or self.blocks())
        means = np.moveaxis(sums / np.array([*self.divisors.values()]), -1, 0)
        return dict(zip(self.divisors, means, strict=True))
