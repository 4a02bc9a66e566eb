"""Many calls of `train_step` in one program, for one run or for a cohort of runs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgpt.accel.flat import Flat
from jaxgpt.accel.kernels import accelerated, max_logits
from jaxgpt.accel.layers import Layers
from jaxgpt.accel.placement import WHOLE, Layout
from jaxgpt.data.packing import Batch
from jaxgpt.engine.feed import MAX_STRETCH, Feed
from jaxgpt.model.specs import Params
from jaxgpt.training.metrics import Metrics
from jaxgpt.training.step import State, Totals, gradient, train_step


def run_stretch(state: State, feed: Feed, *, layout: Layout) -> tuple[State, Metrics]:
    """Take `feed.steps` steps. Each metric is [MAX_STRETCH], or [members, MAX_STRETCH]."""

    def member(state: State, batch: Batch) -> tuple[State, Metrics]:
        flat = Flat(state.recipe, bool(layout.sharded))
        run = functools.partial(run_steps, feed._replace(batch=batch), layout, flat)
        return flat.around(run, state)

    state, metrics = (jax.vmap(member) if state.step.ndim else member)(state, feed.batch)
    return layout.keep_weights(state), layout.whole(metrics)


def run_steps(feed: Feed, layout: Layout, flat: Flat, state: State) -> tuple[State, Metrics]:
    layers = Layers.for_training(state.recipe, layout)
    specs: Any = WHOLE if flat.on else layers.specs

    def share(rows: Batch, device: Any, params: Params, others: tuple) -> Totals:
        state, rest, i = others
        state, own = state._replace(params=params), rest._replace(batch=rows)
        totals = add_passes(state, own, i, flat, layers, device, layout.devices)
        return totals._replace(maxima=layout.max_over_devices(totals.maxima))

    def accumulate(state: State, i: Array) -> Totals:
        others = state._replace(params={}, optimizer=()), feed._replace(batch=Batch(None, None)), i
        places = {"held": (specs, WHOLE), "summed": Totals._make((specs, WHOLE, WHOLE))}
        totals = layout.sum_over_devices(share, feed.batch, state.params, others, **places)
        return totals._replace(grads=layout.keep_weights(totals.grads))

    @jax.jit  # Traced once, for the names of its metrics and for the loop.
    def step(state: State, i: Array) -> tuple[State, Metrics]:
        state, metrics = train_step(state, i, accumulate, flat.roles)
        return layout.keep_weights(state), metrics

    def take_step(i: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        state, metrics = step(carry[0], i)
        row = jnp.stack(list(metrics.values()))
        return state, lax.dynamic_update_index_in_dim(carry[1], row, i, 0)

    names = list(step.eval_shape(state, feed.steps)[1])
    log = jnp.zeros((MAX_STRETCH, len(names)), jnp.float32)
    state, log = lax.fori_loop(jnp.int32(0), feed.steps, take_step, (state, log))
    return state, Metrics(zip(names, log.T, strict=True))


def add_passes(
    state: State, feed: Feed, i: Array, flat: Flat, layers: Layers, device: Any, devices: int
) -> Totals:
    """The totals over the passes of step `i`, of the rows that this `device` holds."""
    objective = state.recipe.objective._replace(max_logits=max_logits())

    @jax.jit
    def one_pass(index: Array, done: Array) -> Totals:
        recipe, part = state.recipe, done * devices + device
        if feed.fresh:
            batch = feed.fresh.part(recipe.seed, state.step, recipe.steps, part)
        else:
            batch = jax.tree.map(lambda pool: pool[index].astype(jnp.int32), feed.batch)
        rows, width = batch.inputs.shape
        model = accelerated(recipe.model, width, batch.segments is not None, recipe.dropout)
        recipe = dataclasses.replace(recipe, model=layers.gathering(model), objective=objective)

        def over(columns: int) -> Callable[[], Totals]:
            def run() -> Totals:
                cut = jax.tree.map(lambda ids: ids[:, :columns], batch)
                params = layers.split(flat.unravel(state.params), model.layers)
                totals = gradient(state._replace(params=params, recipe=recipe), cut, part * rows)
                return totals._replace(grads=flat.ravel(layers.stack(totals.grads)))

            return run

        if feed.short is None:
            return over(width)()
        return lax.cond(feed.short[index], over(width // 2), over(width))

    def add_pass(index: Array, so_far: Totals) -> Totals:
        new = one_pass(index, index - feed.edges[i])
        grads, sums = jax.tree.map(jnp.add, so_far[:2], new[:2])
        return Totals(grads, sums, jax.tree.map(jnp.maximum, so_far.maxima, new.maxima))

    if feed.edges is None:
        return one_pass(i, jnp.int32(0))
    zero = jax.tree.map(jnp.zeros_like, one_pass.eval_shape(i, i))
    zero = zero._replace(maxima=jax.tree.map(lambda x: x - jnp.inf, zero.maxima))
    return lax.fori_loop(feed.edges[i], feed.edges[i + 1], add_pass, zero)
