import jax
import jax.numpy as jnp
import pytest

import jaxgpt
from jaxgpt.engine.leaks import check_for_leaks
from jaxgpt.engine.trainer import Trainer


def unmasked(q, k, v, mask):
    return jax.nn.softmax(q @ k.mT) @ v


def peek(x, peek):
    return x + peek * jnp.roll(x, -1, axis=1)


@pytest.fixture(scope="module", autouse=True)
def registered():
    jaxgpt.register_attention("unmasked", unmasked)
    jaxgpt.register_block("running", lambda model: {}, lambda p, x, view, model: x.cumsum(1))
    jaxgpt.register_mlp("pooled", lambda model: {}, lambda p, x, model: x - x.mean(1)[:, None])
    jaxgpt.register_norm("peeking", peek, options={"peek": 1.0})


@pytest.mark.parametrize(
    ("key", "name", "what"),
    [
        ("model.attention", "unmasked", "later tokens"),
        ("model.block", "running", "other documents"),
        ("model.mlp", "pooled", "later tokens"),
        ("model.norm", "peeking", "later tokens"),
    ],
)
def test_a_plugin_that_sees_too_much_is_refused(key, name, what, tiny):
    with pytest.raises(jaxgpt.UserError, match=f"{key} '{name}' lets a token see {what}"):
        jaxgpt.train(tiny({key: name}), "run", stop_at=0)


def test_a_leak_that_only_some_values_open_is_refused(tiny):
    closed, leaking = (tiny(model={"norm": "peeking"}, options={"peek": x}) for x in (0.0, 1.0))
    dataset = jaxgpt.load_dataset(closed.data)
    check_for_leaks(Trainer([closed], dataset))
    with pytest.raises(jaxgpt.UserError, match="later tokens"):
        check_for_leaks(Trainer([leaking], dataset))


def test_a_study_refuses_one_too(tiny, sweep_together):
    with pytest.raises(jaxgpt.UserError, match="other documents"):
        sweep_together(tiny(model={"block": "running"}), "study", seeds=2)
