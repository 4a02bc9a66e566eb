"""A mixture of experts with the Switch Transformer's top-1 routing and balancing loss."""

import jax
import jax.numpy as jnp

import jaxgpt


def specs(model, experts):
    router = jaxgpt.linear_spec(model, model.width, experts)
    return {"router": router} | {f"expert{i}": jaxgpt.dense_specs(model) for i in range(experts)}


def switch(p, x, model, scored, experts, balance):
    probs = jax.nn.softmax(jaxgpt.linear(p["router"], x).astype(jnp.float32))
    chosen = jax.nn.one_hot(probs.argmax(-1), experts)
    # Every expert computes every token, so none is dropped and no work is saved.
    outputs = jnp.stack([jaxgpt.dense(p[f"expert{i}"], x, model) for i in range(experts)], -1)
    y = (outputs * (chosen * probs)[:, :, None]).sum(-1)
    share = scored[..., None] / scored.sum()
    load, mean_prob = (share * chosen).sum((0, 1)), (share * probs).sum((0, 1))
    return y, balance * experts * (load * mean_prob).sum(), {"max_load": load.max()}


jaxgpt.register_mlp("experts", specs, switch, options={"experts": 4, "balance": 0.01})
