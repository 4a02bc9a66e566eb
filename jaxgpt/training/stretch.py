"""Many steps in one compiled call, for one run or for a cohort of runs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgpt.data.packing import Batch
from jaxgpt.model.programs import program
from jaxgpt.training.feed import MOST_STEPS, Feed
from jaxgpt.training.optimizers import hold, release
from jaxgpt.training.placement import Layout
from jaxgpt.training.step import State, Totals, differentiate, update


def step_totals(state: State, feed: Feed, i: Array, device: Any, devices: int) -> Totals:
    """The sums over the passes of step `i`, of the rows that this `device` holds."""

    def one_pass(index: Array, done: Array | int) -> Totals:
        batch = jax.tree.map(lambda pool: pool[index], feed.batch)
        rows, width = batch.inputs.shape

        def over(columns: int) -> Callable[[], Totals]:
            part = jax.tree.map(lambda ids: ids[:, :columns], batch)
            return lambda: differentiate(state, part, (done * devices + device) * rows)

        if feed.short is None:
            return over(width)()
        return lax.cond(feed.short[index], over(width // 2), over(width))

    def add_pass(index: Array, totals: Totals) -> Totals:
        return jax.tree.map(jnp.add, totals, one_pass(index, index - feed.edges[i]))

    if feed.edges is None:
        return one_pass(i, 0)
    zero = jax.tree.map(jnp.zeros_like, Totals(jnp.float32(0), state.params, jnp.float32(0)))
    return lax.fori_loop(feed.edges[i], feed.edges[i + 1], add_pass, zero)


def run_member(state: State, feed: Feed, layout: Layout) -> tuple[State, Array]:
    """Take `feed.steps` steps. Also gives their `Metrics`, as rows of [MOST_STEPS, 3]."""

    def share(rows: Batch, device: Any, state: State, plan: tuple, i: Array) -> Totals:
        return step_totals(state, Feed(rows, *plan), i, device, layout.devices)

    def take_step(i: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        state, log = carry
        whole = state._replace(params=layout.whole(state.params), optimizer=None)
        totals = layout.sum_over_devices(share, feed.batch, whole, feed[1:], i)
        state, metrics = update(state, totals._replace(grads=layout.keep_weights(totals.grads)))
        state = layout.keep_weights(state)
        return state, lax.dynamic_update_index_in_dim(log, jnp.stack(metrics), i, 0)

    log = jnp.zeros((MOST_STEPS, 3), jnp.float32)
    state, log = lax.fori_loop(0, feed.steps, take_step, (state.converted(hold), log))
    return state.converted(release), log


@program(static_argnames="layout", donate_argnames="state")
def run_stretch(state: State, feed: Feed, layout: Layout) -> tuple[State, Array]:
    def member(state: State, batch: Batch) -> tuple[State, Array]:
        return run_member(state, feed._replace(batch=batch), layout)

    state, log = (jax.vmap(member) if state.step.ndim else member)(state, feed.batch)
    return layout.keep_weights(state), layout.whole(log)
