"""A plugin that sees the tokens that it predicts gets a wonderful loss, which means nothing."""

import jax
import numpy as np

from jaxgpt.data.packing import PADDING
from jaxgpt.engine.replay import agree, plugins, random_rows, stirred
from jaxgpt.engine.trainer import Trainer
from jaxgpt.errors import UserError
from jaxgpt.model.init import gpt_shapes
from jaxgpt.parts import model_parts


def check_for_leaks(trainer: Trainer) -> None:
    """Change half a row, and see that a plugin's loss on the other half stays as it is."""
    model, evaluator = trainer.model, trainer.validate
    suspects = plugins(model_parts(model))  # Even a norm gets whole rows.
    if not suspects or evaluator.width < 2:
        return
    shapes = gpt_shapes(model)
    zeros = jax.tree.map(lambda x: np.zeros((*trainer.recipe.seed.shape, *x.shape)), shapes)
    params = trainer.layout.put_weights(jax.tree.map(lambda x: 3 * x, stirred(zeros, model)))
    row = random_rows(evaluator, evaluator.width)
    late = np.arange(evaluator.width)[None] >= evaluator.width // 2
    cases = {"later tokens": (row, late)}
    if row.segments is not None:
        cases["other documents in its row"] = (row._replace(segments=late.astype(np.int32)), ~late)
    for what, (batch, changed) in cases.items():
        batch = batch._replace(targets=np.where(changed, PADDING, batch.targets))
        other = np.where(changed, (batch.inputs + 1) % model.vocab_size, batch.inputs)
        losses = [
            evaluator.sums(params, trainer.recipe.model, *evaluator.block(rows))[..., 0]
            for rows in (batch, batch._replace(inputs=other))
        ]
        if not agree(losses[0], losses[1], 1e-5):
            raise UserError(
                f"{' or '.join(suspects)} lets a token see {what}, so its loss would be false; mix "
                "tokens only as the mask allows, or start afresh where view.positions is 0"
            )
