from pathlib import Path

import jax.numpy as jnp
import pytest

import jaxgpt
from jaxgpt.accel.placement import Capacity

NAMES = Path(jaxgpt.__file__).parent / "data/names.txt"
DIAGNOSTICS = ["grad_norm", "weight_norm", "update_ratio", "activation_rms", "max_attention_logit"]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A config with changes. Names are packed, and all tests have one shape."""
    path = tmp_path_factory.mktemp("plugins") / "names.txt"
    path.write_text("\n".join(NAMES.read_text().split()[::100]))
    base = jaxgpt.preset(
        data={"path": path}, model={"width": 8, "heads": 2}, train={"steps": 3, "batch": 8}
    )
    return lambda *args, **more: jaxgpt.override(base, *args, **more)


@pytest.fixture(scope="session")
def sweep_together():
    """Sweep as on an accelerator: a CPU would share the runs out between its cores."""

    def sweep(config, out, **design):
        capacity = Capacity.here()._replace(workers_per_device=1, max_members=64)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Capacity, "here", lambda: capacity)
            return jaxgpt.sweep(out=out, preset="microgpt", set=config, report=False, **design)

    return sweep


@pytest.fixture(scope="session")
def instrumented(tiny):
    """A config with a loss, an extra term, a logged value and metrics of its own."""

    def mlp(p, x, model, scored, penalty):
        y = jaxgpt.dense(p, x, model)
        logged = {"branch": y, "branch_mean": y.mean(where=scored[..., None])}
        return y, penalty * jnp.square(y).mean(-1), logged

    def peak(step):
        seen = step.activations
        return jnp.where(seen["scored"][..., None], seen["residual"], -jnp.inf).max()

    jaxgpt.register_mlp("penalised", jaxgpt.dense_specs, mlp, options={"penalty": 0.5})
    jaxgpt.register_loss(
        "pulled",
        lambda logits, targets, pull: jaxgpt.cross_entropy(logits, targets) + pull * logits[..., 0],
        options={"pull": 0.25},
    )
    jaxgpt.register_metric("token_grad", lambda step: jnp.abs(step.grads["token"]).sum())
    jaxgpt.register_metric("peak", peak, over_passes="max")
    return tiny(
        model={"layers": 2, "mlp": "penalised", "init_std": 0.3},
        optim={"name": "sgd", "b1": 0.0, "lr": 0.1, "clip": 0.5, "schedule": "constant"},
        train={"loss": "pulled", "log": [*DIAGNOSTICS, "token_grad", "peak"]},
    )
