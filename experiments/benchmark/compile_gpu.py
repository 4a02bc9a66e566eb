"""What XLA's GPU compiler makes of jaxgpt's programs, for H100s. It needs no GPU.

    pip install "jax[cuda13]"
    python experiments/benchmark/compile_gpu.py [NAME ...] [--dump DIR]

Nothing runs, so the figures are the compiler's account and not speeds. The same programs are
lowered for a TPU, which needs no TPU runtime.
"""

import argparse
import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
# Choosing kernels by their speed needs a card.
os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}"

import hlo
import jax
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import topologies
from jax.sharding import Mesh, SingleDeviceSharding
from workloads import GPT2, LARGE, random_text, random_words

import jaxgpt
from jaxgpt.accel import attention, machine, memory
from jaxgpt.accel.placement import Layout
from jaxgpt.accel.programs import Program, Tuning, _jitted
from jaxgpt.engine.members import start
from jaxgpt.engine.trainer import Trainer
from jaxgpt.sampling.decode import Request, by_layer, prefill, write_cached
from jaxgpt.sampling.generate import CHUNK
from jaxgpt.sampling.pick import Picking

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}
"""
SAMPLES = 16
HALF = {"train.dtype": "bfloat16"}


class Case(NamedTuple):
    preset: str
    settings: dict[str, Any]
    members: int = 1
    devices: int = 1


def cases(folder: Path) -> dict[str, Case]:
    gpt2, text = GPT2 | random_words(folder), random_text(folder)
    return {
        "gpt2": Case("gpt2", gpt2),
        "gpt2-8": Case("gpt2", gpt2 | {"train.batch": 256}, devices=8),
        "sharded-8": Case("gpt2", gpt2 | LARGE, devices=8),
        "text-large": Case("text-large", text),
        "makemore": Case("makemore", HALF),
        "makemore-cohort": Case("makemore", HALF, members=4),
        "microgpt-cohort": Case("microgpt", {}, members=4096),
        "adder": Case("adder", {}),
    }


class Unplaced(Layout):
    """The compiler's devices hold no arrays, so this gives their shapes and places."""

    def put(self, tree: Any, sharding_of: Any) -> Any:
        def leaf(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.mesh and sharding_of(x))

        return jax.tree.map(leaf, tree)


@contextlib.contextmanager
def pretending(platform: str) -> Iterator[None]:
    """Answer the questions that jaxgpt and JAX would ask the card."""
    answers = [
        (machine, "platform", lambda: platform),
        (memory, "available_bytes", lambda: 2**60),
        (attention, "compiles", lambda *_: True),
        (attention, "has_cudnn", lambda: platform == "gpu"),
        (cudnn, "check_cudnn_version", lambda: 91200),
        (cudnn, "check_compute_capability", lambda wanted: float(wanted) <= 9),
    ]
    jax.clear_caches()
    _jitted.cache_clear()  # A program keeps the options of the platform that it was made for.
    with contextlib.ExitStack() as stack:
        for module, name, answer in answers:
            stack.enter_context(mock.patch.object(module, name, answer))
        yield


def programs(case: Case, devices: list[Any]) -> Iterator[tuple[str, Program, tuple, dict]]:
    """The programs that `train` or `sweep` would run, each with its arguments."""
    config = jaxgpt.configure(settings=case.settings, preset=case.preset)
    dataset = jaxgpt.load_dataset(config)
    config = jaxgpt.for_dataset(config, dataset)
    layout = Unplaced(*Layout.of(config.train, config.model, dataset.train))
    layout = layout._replace(mesh=Mesh(devices, ("data",))) if case.devices > 1 else Unplaced()
    configs = [jaxgpt.override(config, seed=seed) for seed in range(case.members)]
    trainer = Trainer(configs, dataset, layout)
    state, static = layout.placed(trainer.shapes()), {"layout": layout}
    yield "", trainer.program, (state, trainer.feed(trainer.seeds, 0, 1)), static
    scorer, model = trainer.validate, trainer.recipe.model
    block = next(scorer.blocks())
    yield "-scoring", scorer.program(state.params), (state.params, model, *block), scorer.static
    if layout.sharded:
        yield "-init", Program(start), (state.recipe, None), static
    if case.members == case.devices == 1:
        tuning = Tuning.of(trainer.model, trainer.parameters, SAMPLES)
        yield "-sampling", Program(write_cached, tuning, (2,)), sampling(trainer), {}


def sampling(trainer: Trainer) -> tuple:
    model, rows, one = trainer.model, SAMPLES, np.int32(1)
    params = jax.eval_shape(functools.partial(by_layer, layers=model.layers), trainer.shapes()[0])
    span = model.context
    caches = jax.eval_shape(lambda p: prefill(p, model, None, rows=rows, span=span), params)
    picking = Picking.of(trainer.config.sample, model.vocab_size)
    last, done = np.zeros(rows, np.int32), np.zeros(rows, bool)
    request = Request(last, done, np.zeros((CHUNK, rows), np.float32), one, last[:1], picking)
    return params, model, caches, one, request


def lowered(program: Program, arguments: tuple, static: dict, device: Any, target: str) -> Any:
    def shape(x: Any) -> jax.ShapeDtypeStruct:
        own = jax.eval_shape(lambda x: x, x)
        return jax.ShapeDtypeStruct(own.shape, own.dtype, sharding=SingleDeviceSharding(device))

    if not static.get("layout", Layout()).mesh:
        arguments = jax.tree.map(shape, arguments)
    traced = program.jitted(*arguments, **static).trace(*arguments)
    return traced.lower(lowering_platforms=(target,))


def report(name: str, case: Case, gpus: list[Any], dump: Path | None) -> None:
    cpus = jax.devices()
    with pretending("tpu"):
        for _, *program in programs(case, cpus):
            lowered(*program, cpus[0], "tpu")
    with pretending("gpu"):
        for part, *program in programs(case, gpus):
            with tempfile.TemporaryDirectory() as folder:
                compiled = lowered(*program, gpus[0], "cuda").compile({"xla_dump_to": folder})
                # A second file follows the first if XLA has made CUDA graphs.
                thunks = max(Path(folder).glob("*.thunk_sequence*.txt"))
                waits = {"loops run by the host": hlo.waits(thunks.read_text())}
            text, held = compiled.as_text(), memory.program_bytes(compiled) / 1e9
            figures = {"GB held": held} | hlo.account(text) | waits
            print(name + part, ", ".join(f"{key} {x:.4g}" for key, x in figures.items()), sep=": ")
            if dump:
                (dump / f"{name}{part}.hlo").write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these cases")
    parser.add_argument("--dump", type=Path, metavar="DIR", help="write each program's text here")
    args = parser.parse_args()
    if args.dump:
        args.dump.mkdir(parents=True, exist_ok=True)
    host = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x8")
    with tempfile.TemporaryDirectory() as folder:
        known = cases(Path(folder))
        if unknown := set(args.names) - set(known):
            parser.error(f"there is no case {unknown.pop()!r}; choose from {', '.join(known)}")
        for name in args.names or known:
            report(name, known[name], host.devices, args.dump)


if __name__ == "__main__":
    main()
