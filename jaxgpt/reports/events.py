"""Stored curves as TensorBoard event files."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxgpt.errors import require
from jaxgpt.reports.labels import settings
from jaxgpt.reports.records import Record
from jaxgpt.storage.files import PARTIAL, writing
from jaxgpt.studies.curves import Curves
from jaxgpt.studies.goal import SHARES
from jaxgpt.studies.results import Study

# One name, so that a second report replaces the first and does not draw each curve twice.
FILE = "events.out.tfevents.0.jaxgpt"
# So that TensorBoard puts training and validation side by side.
TAGS = {name: f"{name}/train" for name in ("loss", *SHARES)}
TAGS |= {f"valid_{name}": f"{name}/valid" for name in TAGS}


def logs(source: Study | list[Record]) -> Iterator[tuple[list[str], Curves]]:
    """Each run's folder names and curves."""
    if isinstance(source, Study):
        for result, curves in zip(source.results, source.curves(), strict=True):
            point = settings(result.point, source.varied)
            yield [result.phase, result.arm, point, f"seed {result.seed}"], curves
    else:
        for record in source:
            yield [record.path.resolve().name], record.curves


def write_events(source: Study | list[Record], logdir: Path) -> None:
    # tensorboardX's SummaryWriter would start a thread and a queue for each of thousands of runs.
    event = require("tensorboardX.proto.event_pb2", "tensorboard").Event
    records = require("tensorboardX.record_writer", "tensorboard")
    taken: dict[str, int] = {}
    for names, curves in logs(source):
        safe = "/".join(re.sub(r"^\.|[^\w.,+-]+", "_", name)[-60:] for name in names if name)
        taken[safe.lower()] = repeat = taken.get(safe.lower(), 0) + 1
        folder = logdir.resolve() / (safe if repeat == 1 else f"{safe}~{repeat}")
        with writing(logdir):
            folder.mkdir(parents=True, exist_ok=True)
            writer = records.RecordWriter(str(folder / PARTIAL))
            writer.write(event(file_version="brain.Event:2").SerializeToString())
            for metric in curves.metrics:
                tag = TAGS.get(metric, metric + "_" * (metric in TAGS.values()))
                steps, values = curves.line(metric)
                for step, value in zip(np.ceil(steps).tolist(), values.tolist(), strict=True):
                    summary = {"value": [{"tag": tag, "simple_value": value}]}
                    writer.write(event(step=int(step), summary=summary).SerializeToString())
            writer.close()
            (folder / PARTIAL).replace(folder / FILE)
