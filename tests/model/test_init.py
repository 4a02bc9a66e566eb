import jax
import numpy as np
import pytest

import jaxgpt


def init(seed=0, **changes):
    model = jaxgpt.preset(model=changes).model
    return jax.device_get(jaxgpt.gpt_init(jax.random.key(seed), model))


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("microgpt", 4_192),
        ("makemore", 204_544),
        ("nanogpt-cpu", 804_096),
        ("nanogpt", 10_745_088),
        ("gpt2", 124_439_808),
    ],
)
def test_presets_have_the_published_sizes(name, count):
    assert jaxgpt.count_parameters(jaxgpt.preset(name).model) == count


def test_the_seed_chooses_float32_weights():
    assert {leaf.dtype.name for leaf in jax.tree.leaves(init())} == {"float32"}
    np.testing.assert_array_equal(init(0)["token"], init(0)["token"])
    assert not np.allclose(init(0)["token"], init(1)["token"])


def test_other_parameters_leave_a_weight_as_it_was():
    plain, more = init(), init(norm_gain=True, attention_bias=True, position="rope")
    np.testing.assert_array_equal(plain["output"]["weight"], more["output"]["weight"])
    np.testing.assert_array_equal(plain["blocks"]["qkv"]["weight"], more["blocks"]["qkv"]["weight"])
    assert (more["blocks"]["mlp_norm"]["gain"] == 1).all()
    assert (more["blocks"]["qkv"]["bias"] == 0).all()


@pytest.mark.parametrize(
    ("name", "up", "down"),
    [
        ("normal", 0.08, 0.08),
        ("gpt2", 0.08, 0.08 / 2**0.5),
        ("fan_in", 16**-0.5, 64**-0.5),
        ("torch", 48**-0.5, 192**-0.5),
        ("zero", 16**-0.5, 0),
    ],
)
def test_spreads(name, up, down):
    mlp = init(init=name)["blocks"]["mlp"]
    assert [mlp["up"]["weight"].std(), mlp["down"]["weight"].std()] == pytest.approx(
        [up, down], rel=0.1
    )
