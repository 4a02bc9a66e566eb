"""Whether today's code computes what a stored run's code did.

Equal hashes settle it at once. If they differ, recorded work is replayed: a change of the
mathematics moves its results, and a change of rounding does not.
"""

import dataclasses
import hashlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import jax
import numpy as np
import optax
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from jaxgpt.accel.placement import Layout
from jaxgpt.config import Config, Model
from jaxgpt.data.dataset import Split
from jaxgpt.data.draws import random_bits, random_uniform
from jaxgpt.data.packing import PADDING, Batch
from jaxgpt.engine.evaluation import Evaluator
from jaxgpt.engine.progress import Fingerprint, Progress, Signature
from jaxgpt.engine.trainer import Trainer
from jaxgpt.model.init import gpt_specs
from jaxgpt.model.specs import MATRICES, Params, Spec, is_spec, map_specs
from jaxgpt.parts import Pinned, model_parts, parts_in_use
from jaxgpt.training.step import State

COMPUTING = ("accel", "config", "data", "engine", "model", "parts", "training")
JAX_OPTIONS = re.compile("prng|threefry|random|x64|precision|softmax|default_dtype")
# The relative differences that rounding explains.
REHEARSAL = {"float32": 5e-5, "bfloat16": 3e-2}
SCORING = {"float32": 1e-4, "bfloat16": 5e-3}
MAX_SIGNATURE = 128

SOURCES = sorted(f for name in COMPUTING for f in (Path(__file__).parents[1] / name).rglob("*.py"))


def source_hash() -> str:
    return hashlib.sha256(
        b"".join(file.read_bytes() for file in SOURCES if file.exists())
    ).hexdigest()


# A file that is edited later may or may not have been reloaded, so both states count.
IMPORTED = source_hash()


def code_hash() -> str:
    options = sorted((k, str(v)) for k, v in jax.config.values.items() if JAX_OPTIONS.search(k))
    facts = IMPORTED, source_hash(), jax.__version__, optax.__version__, options
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


@dataclasses.dataclass
class Rehearsals:
    """What one command has found out, so that a study rehearses once for all seeds and rates."""

    code: str = dataclasses.field(default_factory=code_hash)
    figures: dict[object, NDArray] = dataclasses.field(default_factory=dict)


def plugins(parts: Iterable[tuple[str, str]]) -> dict[str, str]:
    """`model.norm 'mine'`, and so on, each with the hash of its program."""
    named = ((key, *name.partition("@")) for key, name in parts if isinstance(name, Pinned))
    return {f"{key} {name!r}": digest for key, name, _, digest in named}


def is_current(fingerprint: Fingerprint | None, config: Config, code: str) -> bool:
    current = code, plugins(parts_in_use(config))
    return fingerprint is not None and (fingerprint.code, fingerprint.parts) == current


def culprit(fingerprint: Fingerprint | None, parts: Iterable[tuple[str, str]]) -> str:
    """What has most likely changed, for a message."""
    earlier = fingerprint.parts if fingerprint else {}
    changed = [name for name, digest in plugins(parts).items() if earlier.get(name) != digest]
    if changed:
        return f"a plugin's code has changed ({', '.join(changed)})"
    return "jaxgpt's source, a library or a JAX option has changed what is computed"


def agree(first: ArrayLike, second: ArrayLike, tolerance: float) -> bool:
    a, b = (np.nan_to_num(np.array(x, float), nan=0, posinf=0, neginf=0) for x in (first, second))
    return a.shape == b.shape and np.allclose(a, b, tolerance, tolerance)


def stirred(params: Params, model: Model) -> Params:
    """Weights at which every part matters, as many do not at a start from zeros."""
    noise = (2 * random_uniform(0, "stir", np.arange(65_521)) - 1) * 3**0.5

    def stir(spec: Spec, leaf: NDArray) -> NDArray:
        fan_in = spec.shape[-2] if spec.role in ("hidden", "output") else 16 * model.width**0.5
        own = np.resize(np.roll(noise, leaf.shape[-1] * len(spec.role)), spec.shape)
        return np.asarray(leaf, np.float32) + own * np.float32(0.5 * fan_in**-0.5)

    return map_specs(stir, gpt_specs(model), jax.device_get(params))


def at_step(state: State, step: NDArray, layout: Layout) -> State:
    """With the optimizer's own counts of steps set too."""

    def leaf(x: jax.Array) -> jax.Array:
        counts = (x.shape, x.dtype) == (step.shape, step.dtype)
        return layout.put_weights(step.copy()) if counts else x

    return state._replace(step=leaf(state.step), optimizer=jax.tree.map(leaf, state.optimizer))


def rehearse(trainer: Trainer, known: Rehearsals) -> NDArray:
    """Figures [members, N] of two steps, early and late in the schedule, from stirred weights."""
    recipe, layout, members = trainer.recipe, trainer.layout, len(trainer.seeds)

    def each(value: float, dtype: type = np.float32) -> NDArray:
        return np.full(recipe.seed.shape, value, dtype)

    # With its usual epsilon, Adam would blow the rounding of a vanishing gradient up to a step.
    optim = replace(recipe.optim, lr=each(0.003), eps=recipe.optim.eps + np.float32(1e-3))
    recipe = dataclasses.replace(recipe, seed=each(1, np.uint32), optim=optim)
    numbers, structure = jax.tree.flatten(recipe)
    key = (structure, np.array(numbers, float).tobytes(), trainer.config.train, trainer.data)
    if key in known.figures:
        return known.figures[key]
    state, feed = trainer.fresh(recipe), trainer.feed([0] * members, 0, 1)
    before = stirred(layout.fetch(state.params), trainer.model)
    state, figures = state._replace(params=layout.put_weights(jax.tree.map(np.copy, before))), []
    for step in (0, int(0.8 * trainer.config.train.steps)):
        state = at_step(state, each(step, np.int32), layout)
        state, metrics = trainer.advance(state, feed)
        first = {name: np.asarray(x).reshape(members, -1)[:, 0] for name, x in metrics.items()}
        figures += [np.log(first.pop("lr") + 1e-30), *first.values()]
    after = jax.device_get(layout.fetch(state.params))
    specs = jax.tree.leaves(gpt_specs(trainer.model), is_leaf=is_spec)
    for role in (*MATRICES, "gain"):
        sums = np.full((3, members), 1e-30)
        for spec, old, new in zip(specs, *map(jax.tree.leaves, (before, after)), strict=True):
            if spec.role == role:
                old, moved = old.reshape(members, -1), (new - old).reshape(members, -1)
                sums += [x.sum(-1, dtype=float) for x in (old * old, moved * moved, old * moved)]
        # The size of the weights and of the update, and their angle, which shows weight decay.
        figures += [*np.log(sums[:2]) / 20, sums[2] / np.sqrt(sums[0] * sums[1]) / 10]
    known.figures[key] = np.transpose(figures)
    return known.figures[key]


def fingerprints(trainer: Trainer, known: Rehearsals) -> list[Fingerprint]:
    parts = plugins(parts_in_use(trainer.config))
    rows = rehearse(trainer, known).round(7).tolist()
    return [Fingerprint(known.code, parts, row) for row in rows]


def computes_alike(
    trainer: Trainer,
    progress: Sequence[Progress],
    kept: Params,
    first_losses: NDArray,
    known: Rehearsals,
) -> bool:
    """For the members of `progress`. Those with no fingerprint replay their `first_losses`."""
    dtype = trainer.config.train.dtype
    count, tolerance = len(progress), REHEARSAL[dtype]
    earlier, optimizer = (
        progress[0].fingerprint,
        plugins([("optim.name", trainer.config.optim.name)]),
    )
    # An optimizer's state may act at any step, so an edit to it can hide from a short replay.
    if earlier and earlier.code == known.code and optimizer.items() - earlier.parts.items():
        return False
    if recorded := [m.fingerprint.rehearsal for m in progress if m.fingerprint]:
        if not agree(rehearse(trainer, known)[:count], recorded, tolerance):  # type: ignore[arg-type]
            return False
    elif steps := first_losses.shape[1]:
        feed = trainer.feed(trainer.seeds, 0, steps)
        _, metrics = trainer.advance(trainer.fresh(trainer.recipe), feed)
        losses = np.asarray(metrics["loss"]).reshape(len(trainer.seeds), -1)[:count, :steps]
        calm = first_losses[:count] < 2 * first_losses[:count, :1]  # A blow-up is chaotic.
        if not agree(losses[calm], first_losses[:count][calm], max(tolerance, 1e-3)):
            return False
    # Trained weights reach values, such as a cap, that a few steps may not.
    scored = [i for i, m in enumerate(progress) if m.valid_loss and m.diverged_at is None]
    if not scored:
        return True
    now = trainer.scores(trainer.layout.put_weights(kept))["loss"][scored]
    return agree(now, [progress[i].valid_loss or 0 for i in scored], SCORING[dtype])


def random_rows(evaluator: Evaluator, length: int) -> Batch:
    """One row of `length` tokens, laid out as the evaluator's own are, so it needs no compiling."""
    ids = random_bits(0, "signature", np.arange(evaluator.width + 1))[None]
    ids = (ids % np.uint64(evaluator.model.vocab_size)).astype(np.int32)
    targets = np.where(np.arange(evaluator.width) < length, ids[:, 1:], PADDING)
    segments = np.zeros_like(targets) if evaluator.shape.segmented else None
    return Batch(ids[:, :-1], targets, segments)


def score(params: Params, evaluator: Evaluator, first: int, length: int) -> float:
    row = random_rows(evaluator, length)
    row.targets[:, :first] = PADDING
    row = row._replace(targets=row.targets[:, -evaluator.shape.tail :])
    return float(evaluator.sums(params, None, *evaluator.block(row))[0]) / (length - first)


def sign(params: Params, evaluator: Evaluator, progress: Progress) -> Signature | None:
    """Diverged weights get none, since they magnify rounding."""
    if evaluator.dtype != "float32":  # Any machine must be able to find the same figure.
        evaluator = signer(evaluator.model, min(evaluator.width, MAX_SIGNATURE), evaluator.layout)
    first = evaluator.width - (evaluator.shape.tail or evaluator.width)
    length = min(evaluator.width, first + MAX_SIGNATURE)
    loss = score(params, evaluator, first, length) if progress.diverged_at is None else np.nan
    return Signature(length, loss, first) if np.isfinite(loss) else None


def signer(model: Model, length: int, layout: Layout | None = None) -> Evaluator:
    """An evaluator of single rows, for a model that has no data at hand."""
    return Evaluator(Split(np.zeros(0, np.int32), None, 0), model, layout, width=length)


def predicts_alike(params: Params, model: Model, progress: Progress) -> bool:
    """Whether the pinned `model` gives trained weights the meaning that they had."""
    fingerprint, signature = progress.fingerprint, progress.signature
    if fingerprint is None or signature is None:
        return True
    same_parts = plugins(model_parts(model)).items() <= fingerprint.parts.items()
    if same_parts and fingerprint.code == code_hash():
        return True
    loss = score(params, signer(model, signature.length), signature.first, signature.length)
    return agree(loss, signature.loss, SCORING["float32"])
