"""Many steps in one compiled call, for one run or for a cohort of runs."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgpt.training.feed import MOST_STEPS, Feed
from jaxgpt.training.placement import compile_with
from jaxgpt.training.step import State, Totals, differentiate, update


def run_member(state: State, feed: Feed) -> tuple[State, Array]:
    """Take `feed.steps` steps. Also gives their `Metrics`, as rows of [MOST_STEPS, 3]."""

    def take_step(i: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        state, log = carry

        def one_pass(index: Array, done: Array | int) -> Totals:
            batch = jax.tree.map(lambda pool: pool[index], feed.batch)
            return differentiate(state, batch, done * len(batch.inputs))

        def add_pass(index: Array, totals: Totals) -> Totals:
            return jax.tree.map(jnp.add, totals, one_pass(index, index - feed.edges[i]))

        if feed.edges is None:
            totals = one_pass(i, 0)
        else:
            zero = jax.tree.map(
                jnp.zeros_like, Totals(jnp.float32(0), state.params, jnp.float32(0))
            )
            totals = lax.fori_loop(feed.edges[i], feed.edges[i + 1], add_pass, zero)
        state, metrics = update(state, totals)
        return state, lax.dynamic_update_index_in_dim(log, jnp.stack(metrics), i, 0)

    return lax.fori_loop(0, feed.steps, take_step, (state, jnp.zeros((MOST_STEPS, 3), jnp.float32)))


@compile_with(donate_argnames="state")
def run_stretch(state: State, feed: Feed) -> tuple[State, Array]:
    if state.step.ndim == 0:
        return run_member(state, feed)
    return jax.vmap(run_member, (0, Feed(0, None, None)))(state, feed)  # type: ignore[arg-type]
