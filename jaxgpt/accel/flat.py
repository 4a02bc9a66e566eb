"""A small model's parameters as one vector, inside a compiled stretch.

Its step spends its time on launching kernels, and one vector needs fewer: a third, for microgpt.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxgpt.model.init import gpt_roles, gpt_shapes
from jaxgpt.model.specs import ROLES, Params
from jaxgpt.training.optimizers import OPTIMIZERS, optimizer
from jaxgpt.training.recipe import Recipe
from jaxgpt.training.step import State

# Above this size the copy costs more than it saves.
MAX_PARAMETERS = 50_000
ELEMENTWISE = frozenset(
    """abs add and broadcast_in_dim clamp convert_element_type copy div eq exp expm1 ge gt
    integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pow rsqrt select_n
    sign sqrt square sub tanh""".split()  # noqa: SIM905
)


def has_structure(node: Any, tree: Any) -> bool:
    return isinstance(node, dict) and tree == jax.tree.structure(node)


class Flat:
    """Converts between trees like the parameters and vectors, if that is safe and worth it."""

    def __init__(self, recipe: Recipe, sharded: bool = False) -> None:
        self.shapes, self.tree = jax.tree.flatten(gpt_shapes(recipe.model))
        self.sizes = [shape.size for shape in self.shapes]
        small = sum(self.sizes) <= MAX_PARAMETERS and not recipe.log  # Metrics read trees.
        self.on = small and not sharded and treats_all_alike(recipe)
        roles = list(map(ROLES.index, jax.tree.leaves(gpt_roles(recipe.model))))
        self.roles = jnp.asarray(np.repeat(roles, self.sizes), jnp.int32) if self.on else None

    def ravel(self, tree: Params) -> Any:
        return jnp.concatenate(list(map(jnp.ravel, jax.tree.leaves(tree)))) if self.on else tree

    def unravel(self, vector: Any) -> Params:
        if not self.on:
            return vector
        parts = zip(jax.lax.split(vector, self.sizes), self.shapes, strict=True)
        return jax.tree.unflatten(self.tree, [part.reshape(shape.shape) for part, shape in parts])

    def around(self, run: Callable[[State], tuple[State, Any]], state: State) -> tuple[State, Any]:
        """Give `run` a state whose parameters and moments are vectors, and turn its result back."""

        def like_params(node: Any) -> bool:
            return has_structure(node, self.tree)

        def convert(function: Callable[[Any], Any], source: State) -> State:
            def leaf(template: Any, node: Any) -> Any:
                return function(node) if like_params(template) else node

            return jax.tree.map(leaf, state, source, is_leaf=like_params)

        flat, result = run(convert(self.ravel, state))
        return convert(self.unravel, flat), result


class Term(NamedTuple):
    """How a value is computed, from which parameters' arrays; none for a scalar that all share."""

    formula: int
    leaves: frozenset[int] = frozenset()
    summed: bool = False


class Uneven(Exception):
    pass


def treats_all_alike(recipe: Recipe) -> bool:
    """Whether the optimizer gives every number one formula, whichever array it stands in.

    This is read from the traced update, so it holds for a plugin and after an edit too.
    """
    if OPTIMIZERS.takes(recipe.optim.name, "roles"):
        return False
    shapes = gpt_shapes(recipe.model)
    tree, roles = jax.tree.structure(shapes), jax.tree.map(lambda _: "hidden", shapes)

    def groups(nodes: Any) -> list[Any]:
        return jax.tree.leaves(nodes, is_leaf=lambda node: has_structure(node, tree))

    chain = optimizer(recipe.optim, recipe.model, roles)
    inputs = shapes, jax.eval_shape(chain.init, shapes), shapes
    traced, outputs = jax.make_jaxpr(chain.update, return_shape=True)(*inputs)
    terms = [
        Term(hash(("input", index)), frozenset([leaf] if isinstance(group, dict) else []))
        for index, group in enumerate(groups(inputs))
        for leaf in range(len(jax.tree.leaves(group)))
    ]
    try:
        results = iter(follow(traced, terms, len(jax.tree.leaves(shapes))))
    except Uneven:
        return False
    for group in groups(outputs):
        own = [next(results) for _ in jax.tree.leaves(group)]
        expected = [{leaf} for leaf in range(len(own))] if isinstance(group, dict) else [set()]
        if len({t.formula for t in own}) > 1 or [t.leaves for t in own] != expected:
            return False
    return True


def follow(closed: Any, inputs: list[Term], count: int) -> list[Term]:
    """The terms of a program's outputs. Its only sums may be those over all `count` arrays."""
    jaxpr = closed.jaxpr
    if any(var.aval.shape for var in jaxpr.constvars):
        raise Uneven
    terms = {var: Term(hash(var)) for var in jaxpr.constvars}
    terms |= dict(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Any) -> Term:
        return Term(hash(repr(var.val))) if isinstance(var, core.Literal) else terms[var]

    for eqn in jaxpr.eqns:
        name, args = eqn.primitive.name, list(map(read, eqn.invars))
        if name in ("jit", "custom_jvp_call"):
            body = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
            terms |= dict(zip(eqn.outvars, follow(body, args, count), strict=True))
            continue
        leaves = frozenset[int]().union(*(arg.leaves for arg in args))
        params = {k: v for k, v in eqn.params.items() if k not in ("shape", "axes", "sharding")}
        term = Term(hash((name, repr(params), *(arg.formula for arg in args))), leaves)
        if partial := [arg for arg in args if arg.summed]:
            apart = sum(len(arg.leaves) for arg in partial) == len(leaves)
            if name != "add" or not apart or len({arg.formula for arg in partial}) > 1:
                raise Uneven
            term = Term(partial[0].formula, leaves, summed=True)
        elif name == "reduce_sum" and leaves and not eqn.outvars[0].aval.shape:
            term = term._replace(summed=True)
        elif (leaves or any(v.aval.shape for v in eqn.outvars)) and name not in ELEMENTWISE:
            raise Uneven
        shared = term.summed and len(leaves) == count
        terms |= dict.fromkeys(eqn.outvars, Term(term.formula) if shared else term)
    return list(map(read, jaxpr.outvars))
