"""Replacing operations in a traced program, wherever they came from: the model or a plugin."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.extend import core

Rule = Callable[..., jax.Array | None]
"""From a primitive's inputs and parameters to the same result by other means; None to keep it."""


def rewritten(function: Callable[..., Any], rules: Mapping[str, Rule]) -> Callable[..., Any]:
    """`function`, with `rules` applied by the primitive's name. It is not to be differentiated."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        outputs = core.jaxpr_as_fun(Rewriter(rules).inside(closed))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return call if rules else function


class Rewriter:
    def __init__(self, rules: Mapping[str, Rule]) -> None:
        self.rules = rules
        # Layers share one traced block, and many operations have the same shapes.
        self.programs: dict[core.Jaxpr, core.Jaxpr] = {}
        self.replacements: dict[Any, core.JaxprEqn | None] = {}

    def inside(self, value: Any) -> Any:
        """A program, or a primitive's parameter that may hold some: loop bodies, branches."""
        if isinstance(value, core.Jaxpr):
            if value not in self.programs:
                self.programs[value] = value.replace(eqns=list(map(self.equation, value.eqns)))
            return self.programs[value]
        if isinstance(value, core.ClosedJaxpr):  # The same class from jax 0.12 on.
            return value.replace(jaxpr=self.inside(value.jaxpr))
        return tuple(map(self.inside, value)) if type(value) is tuple else value

    def equation(self, eqn: core.JaxprEqn) -> core.JaxprEqn:
        if eqn.primitive.name not in self.rules:
            holds = any(True for _ in core.jaxprs_in_params(eqn.params))
            params = {name: self.inside(value) for name, value in eqn.params.items() if holds}
            return eqn.replace(params=params) if holds else eqn
        key = (eqn.primitive, *(var.aval for var in eqn.invars), *eqn.params.items())
        if key not in self.replacements:
            self.replacements[key] = self.replacement(eqn)
        call = self.replacements[key]
        return eqn.replace(primitive=call.primitive, params=call.params) if call else eqn

    def replacement(self, eqn: core.JaxprEqn) -> core.JaxprEqn | None:
        """A call of the rule, with the inputs and the output of `eqn`."""

        def rule(*inputs: jax.Array) -> jax.Array | None:
            return self.rules[eqn.primitive.name](*inputs, **eqn.params)

        with eqn.ctx.manager:
            traced = jax.make_jaxpr(jax.jit(rule))(*(var.aval for var in eqn.invars))
        return traced.eqns[0] if traced.out_avals else None
