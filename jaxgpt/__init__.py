"""Fast, repeatable experiments on small GPTs, in functional JAX.

Names load on first use, so that importing jaxgpt does not import JAX.
"""

import importlib
from typing import Any

_MODULES = {
    "config": "Config override preset",
    "data.batches": "batches",
    "data.dataset": "load_dataset",
    "data.packing": "Batch",
    "errors": "UserError",
    "model.gpt": "gpt_apply",
    "model.init": "count_parameters gpt_init gpt_specs",
    "model.layers": "linear",
    "model.specs": "Spec linear_spec",
    "plugins": "load_plugin register_activation register_attention register_mlp register_norm "
    "register_optimizer",
    "reports.report": "report",
    "reports.studies": "compare sweep",
    "runs.cache": "enable_cache",
    "runs.configure": "configure",
    "runs.exchange": "export_run import_run",
    "runs.inspection": "inspect",
    "runs.prepare": "prepare",
    "runs.run": "Run load",
    "runs.setup": "setup",
    "runs.train": "train",
    "sampling.generate": "generate",
    "sampling.text": "novelty sample_text",
    "server.app": "serve",
    "studies.compare": "preview_compare",
    "studies.extract": "extract",
    "studies.results": "load_study",
    "studies.sweep": "preview_sweep",
    "training.hosts": "connect",
    "training.loss": "gpt_loss",
    "training.step": "init_state train_step",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxgpt' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxgpt.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
