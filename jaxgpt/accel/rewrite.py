"""Replacing operations in a traced program, wherever they came from: the model or a plugin."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core

Rule = Callable[..., jax.Array | tuple[jax.Array, ...] | None]
"""From a primitive's inputs and parameters to the same result by other means; None to keep it.

After the result, a rule may give the inputs back, in the form that later operations should use.
"""
Axes = Sequence[int]


def free_axes(x: jax.Array, inner: Axes, batch: Axes) -> list[int]:
    """Those of a product's factor that the other factor lacks."""
    return [i for i in range(x.ndim) if i not in (*inner, *batch)]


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
                self.programs[value] = value.replace(eqns=list(self.equations(value)))
            return self.programs[value]
        if isinstance(value, core.ClosedJaxpr):  # The same class from jax 0.12 on.
            return value.replace(jaxpr=self.inside(value.jaxpr))
        return tuple(map(self.inside, value)) if type(value) is tuple else value

    def equations(self, jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
        renamed: dict[Any, core.Var] = {}
        for eqn in jaxpr.eqns:
            inputs = [renamed.get(v, v) if isinstance(v, core.Var) else v for v in eqn.invars]
            if eqn.primitive.name in self.rules and (call := self.replacement(eqn)):
                again = [core.Var(var.aval) for var in call.outvars[1:]]
                pairs = zip(eqn.invars, again, strict=False)
                renamed |= {old: new for old, new in pairs if isinstance(old, core.Var)}
                outputs = [*eqn.outvars, *again]
                yield eqn.replace(inputs, outputs, call.primitive, call.params)
            elif any(True for _ in core.jaxprs_in_params(eqn.params)):
                params = {name: self.inside(value) for name, value in eqn.params.items()}
                yield eqn.replace(inputs, params=params)
            else:
                yield eqn.replace(inputs)

    def replacement(self, eqn: core.JaxprEqn) -> core.JaxprEqn | None:
        """A call of the rule, with the inputs of `eqn`."""

        def rule(*inputs: jax.Array) -> Any:
            return self.rules[eqn.primitive.name](*inputs, **eqn.params)

        shapes = [var.aval for var in eqn.invars]
        if (key := (eqn.primitive, *shapes, *eqn.params.items())) not in self.replacements:
            with eqn.ctx.manager:
                traced = jax.make_jaxpr(jax.jit(rule))(*shapes)
            self.replacements[key] = traced.eqns[0] if traced.out_avals else None
        return self.replacements[key]
