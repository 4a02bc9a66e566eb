"""The page that overlays plain runs."""

import collections
import math
from pathlib import Path

from jaxgpt.reports.costs import Against
from jaxgpt.reports.curves import MAX_SERIES, Series, along, draw_curves
from jaxgpt.reports.labels import count, differing, duration, number, setting, settings
from jaxgpt.reports.metrics import metrics_section
from jaxgpt.reports.page import Finding, Page, Section, Table
from jaxgpt.reports.records import Record
from jaxgpt.reports.shares import draw_shares
from jaxgpt.studies.goal import SHARES, in_words
from jaxgpt.studies.results import Values

MAX_KEYS = 3


def runs_page(records: list[Record], against: Against | None = None) -> Page:
    rows = [record.settings for record in records]
    keys = differing(rows, dict.fromkeys(key for row in rows for key in row))
    groups = pool(records, keys)
    shown = list(groups)
    caption = ""
    if len(groups) > MAX_SERIES and not on_one_scale(records):
        shown, caption = shown[:MAX_SERIES], f"The first {MAX_SERIES} of {len(groups):,}."
    elif len(groups) > MAX_SERIES:
        leaders = sorted(groups, key=lambda label: mean_loss(groups[label]))[:MAX_SERIES]
        shown = [label for label in groups if label in leaders]
        caption = f"The best {MAX_SERIES} of {len(groups):,}, by validation loss."
    series = [
        Series(
            label,
            [record.curves for record in groups[label]],
            sum(record.status == "diverged" for record in groups[label]),
            [bool(record.progress.target_step) for record in groups[label]],
            [record.cost for record in groups[label]],
        )
        for label in shown
    ]
    series = along(series, against)
    diverged = sum(record.status == "diverged" for record in records)
    facts = [
        "Training run" if len(records) == 1 else "Training runs",
        f"{diverged:,} diverged" if diverged else "none diverged",
        "losses in nats per token",
    ]
    sections = [
        Section("Learning curves", [*draw_shares(series, caption), *draw_curves(series, caption)]),
        Section("Results", tables=[results_table(records, keys)]),
        metrics_section(series),
        Section("Settings", tables=settings_tables(records, keys)),
    ]
    title = records[0].path.resolve().name if len(records) == 1 else count(len(records), "run")
    return Page(title, " · ".join(facts), findings(groups, records), notes(records), sections)


def pool(records: list[Record], keys: list[str]) -> dict[str, list[Record]]:
    """Runs by label. Seeds of one config share a label, unless they are few and all there is."""
    if keys != ["seed"] or len(records) > MAX_SERIES:
        keys = [key for key in keys if key != "seed"]
    groups = collections.defaultdict(list)
    repeats: collections.Counter[object] = collections.Counter()
    for record in records:
        config = tuple(record.settings.get(key) for key in keys)
        repeats[twin := (config, record.settings["seed"])] += 1
        # A seed counts once, and a stopped run must not cut the mean of the others short.
        stop = record.steps if record.status == "stopped" else None
        groups[config, repeats[twin], stop].append(record)
    naming = telling_keys([group[0].settings for group in groups.values()], keys)

    def describe(group: list[Record]) -> str:
        first = group[0]
        label = settings(first.settings | {"data.path": short_path(first, records)}, naming)
        if not label and len(group) > 1:
            label = count(len(group), "seed")
        return label and label + " (stopped)" * (first.status == "stopped")

    labels = [describe(group) for group in groups.values()]
    return {
        label if label and labels.count(label) == 1 else path_label(label, group): group
        for label, group in zip(labels, groups.values(), strict=True)
    }


def path_label(label: str, group: list[Record]) -> str:
    """For runs that their settings do not tell apart."""
    paths = f"{group[0].path}" + f" and {len(group) - 1} more" * (len(group) > 1)
    return f"{label} ({paths})" if label else paths


def short_path(record: Record, records: list[Record]) -> str:
    """The data's file name, if that is enough to tell it from the others'."""
    paths = {str(other.settings["data.path"]) for other in records}
    path = str(record.settings["data.path"])
    if len({Path(other).name for other in paths}) == len(paths):
        path = Path(path).name
    return path or "bundled names"


def telling_keys(rows: list[Values], keys: list[str]) -> list[str]:
    """All of `keys` if they are few, and otherwise enough of them to tell the rows apart."""
    if len(keys) <= MAX_KEYS:
        return keys

    def distinct(chosen: list[str]) -> int:
        return len({tuple(row.get(key) for key in chosen) for row in rows})

    chosen: list[str] = []
    while distinct(chosen) < distinct(keys):
        chosen.append(max(keys, key=lambda key: distinct([*chosen, key])))
    return chosen


def mean_loss(records: list[Record]) -> float:
    losses = [valid_loss(record) for record in records]
    return sum(math.inf if loss is None else loss for loss in losses) / len(losses)


def valid_loss(record: Record) -> float | None:
    return None if record.status == "diverged" else record.progress.valid_loss


def shares(records: list[Record]) -> list[str]:
    return [name for name in SHARES if any(name in record.progress.scores for record in records)]


def on_one_scale(records: list[Record]) -> bool:
    splits = ("data.mode", "data.split", "data.valid", "data.test")
    return len({(r.data_hash, *map(r.settings.get, splits)) for r in records}) == 1


def findings(groups: dict[str, list[Record]], records: list[Record]) -> list[Finding]:
    label = min(groups, key=lambda label: mean_loss(groups[label]))
    loss, seeds = mean_loss(groups[label]), len(groups[label])
    if loss == math.inf or not on_one_scale(records):
        return []
    result = f"Validation loss {number(loss)} nats per token"
    result += f", the mean of {seeds} seeds." if seeds > 1 else "."
    for name in shares(groups[label]):
        if all(name in record.progress.scores for record in groups[label]):
            mean = sum(record.progress.scores[name] for record in groups[label]) / seeds
            result += f" {in_words(name).capitalize()} {number(mean)}."
    if len(groups) == 1:
        return [Finding("result", result)]
    advice = " To tell a real gain from a lucky seed, use jaxgpt compare."
    return [Finding("lowest", label, result + advice)]


def notes(records: list[Record]) -> list[str]:
    found = []
    if not on_one_scale(records):
        found.append(
            "These runs differ in their data, splits or tokenizer, so their losses are not on "
            "one scale. For one that is, use jaxgpt eval on a common file and read bits per byte."
        )
    if idle := [str(record.path) for record in records if not record.steps]:
        found.append(f"There are no training steps to draw for {', '.join(idle)}.")
    return found


def results_table(records: list[Record], keys: list[str]) -> Table:
    keys = keys if len(keys) <= MAX_KEYS else []
    names, targets = shares(records), any(r.settings.get("train.target") for r in records)
    rows = [
        [
            str(record.path),
            *(setting(record.settings.get(key)) for key in keys),
            record.status,
            f"{record.steps:,}",
            number(valid_loss(record)),
            *(
                number(None if record.status == "diverged" else record.progress.scores.get(name))
                for name in names
            ),
            *[number(record.progress.target_step, ",")] * targets,
            number(record.progress.tokens or None, ","),
            duration(record.progress.seconds or None),
        ]
        for record in records
    ]
    scores = ["validation loss", *map(in_words, names), *["target step"] * targets]
    return Table(
        "Validation loss, tokens and time are as of the last checkpoint; the loss is the kept "
        "model's.",
        ["run", *keys, "status", "steps", *scores, "tokens", "time"],
        rows,
        1 + len(keys),
    )


def settings_tables(records: list[Record], keys: list[str]) -> list[Table]:
    shared = [[key, setting(v)] for key, v in records[0].settings.items() if key not in keys]
    caption = "The settings that all runs share." if len(records) > 1 else "The run's settings."
    tables = [Table(caption, ["setting", "value"], shared, 2)]
    if len(keys) > MAX_KEYS:
        header = ["setting", *(str(record.path) for record in records)]
        rows = [[key, *(setting(record.settings.get(key)) for record in records)] for key in keys]
        tables.insert(0, Table("The settings that differ.", header, rows, len(header)))
    return tables
