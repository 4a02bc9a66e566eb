"""The commands `sweep`, `compare` and `extract`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

import jaxgpt
from jaxgpt.cli.hosts import add_host_flags
from jaxgpt.cli.output import Output, number, table
from jaxgpt.cli.reports import described
from jaxgpt.reports.labels import setting

if TYPE_CHECKING:
    from jaxgpt.studies.results import Arm, Study
    from jaxgpt.studies.sweep import Preview

SHOWN_POINTS = 20


def study_flags(parser: ArgumentParser) -> None:
    parser.add_argument("study", metavar="STUDY.toml", help="what to train and what to vary")
    parser.add_argument("--out", metavar="DIR", help="the study directory; else studies/STUDY")
    parser.add_argument("--dry-run", action="store_true", help="list the runs and compilations")
    add_host_flags(parser)


def previewed(preview: "Preview") -> Output:
    named = dict.fromkeys(key for run in preview.runs for key in run)
    keys = sorted(named, key=lambda key: key == "done")
    text = table(keys, [[run.get(key) for key in keys] for run in preview.runs])
    text += (
        f"\n\n{len(preview.runs)} runs, {preview.to_train} to train; cohorts: {preview.cohorts}; "
        f"compilations: {preview.compilations}"
    )
    if preview.budget:
        text += f"\nThen more rounds of the search, up to the cost of {preview.budget} full runs."
    elif preview.runs[0]["phase"] == "tune":
        text += "\nThen any extension of the grid."
    if preview.later:
        text += f"\nLast come {preview.later} confirmation runs."
    fields = preview._asdict() | {"runs": len(preview.runs), "trained": 0, "plan": preview.runs}
    return Output(fields, text)


def finished(study: "Study", fields: dict[str, object], *tables: str) -> Output:
    report = str(Path(study.path) / "report.html")
    fields |= {"study": study.path, "report": report, "runs": study.runs, "trained": study.trained}
    ending = f"{study.runs} runs, {study.trained} trained now. Report: {report}"
    text = "\n\n".join([*tables, "\n".join([*study.notes, ending])])
    fields |= {"metric": study.metric, "target": study.target}
    return Output(fields | {"unit": study.unit, "notes": study.notes}, text)


def heading(study: "Study", split: str) -> str:
    return f"{split} ({study.unit})" if study.goal.is_loss else study.goal.name(split)


def sweep(args: Namespace) -> Output:
    """Train every arm × grid point × seed"""
    if args.dry_run:
        return previewed(jaxgpt.preview_sweep(args.study, args.out))
    from jaxgpt.reports import columns
    from jaxgpt.studies.answer import score_of_best

    study = jaxgpt.sweep(args.study, args.out)
    goal = study.goal
    rows = [
        [
            p.arm,
            *p.point.values(),
            columns.point_score(goal, p, number) if goal.target else number(goal.mean(p)),
            number(goal.spread(p), goal.form),
            *columns.further_point_cells(study, p, number),
            p.seeds,
            p.diverged,
        ]
        for p in study.listed[:SHOWN_POINTS]
    ]
    scores = [heading(study, "valid"), "sd", *columns.further_point_header(study)]
    text = table(["arm", *study.varied, *scores, "seeds", "diverged"], rows)
    if len(study.points) > SHOWN_POINTS:
        text += f"\n... and {len(study.points) - SHOWN_POINTS} more points"
    if top := study.best:
        values = (f"{k}={setting(v)}" for k, v in top.point.items() if v is not None)
        name = " ".join([*[top.arm] * (top.arm != "default"), *values]) or top.arm
        text = f"Best: {name}\n{score_of_best(study, top)}\n\n{text}"
    best = study.best and msgspec.structs.asdict(study.best) | study.best.point
    seconds = sum({result.run: result.seconds for result in study.results}.values())
    fields = {"best": best, "confirmation": study.confirmation, "train_seconds": seconds}
    laws = described(jaxgpt.scaling_laws(study))
    return finished(study, {**fields, **laws.fields}, *filter(None, [laws.text, text]))


def compare(args: Namespace) -> Output:
    """Tune each arm, then test it against the first on fresh seeds"""
    if args.dry_run:
        return previewed(jaxgpt.preview_compare(args.study, args.out))
    from jaxgpt.reports import columns
    from jaxgpt.studies.answer import conclusion, ranked_arms, ranked_differences, winner

    study = jaxgpt.compare(args.study, args.out)
    found = study.comparison
    assert found
    goal, (baseline, *others) = study.goal, found.arms

    def settings(arm: "Arm") -> str:
        return " ".join(f"{key}={setting(value)}" for key, value in study.distinctive(arm).items())

    arms = table(
        [
            "arm",
            heading(study, "test"),
            *columns.further_arm_header(study),
            "parameters",
            "tokens",
            "seconds",
            "settings",
        ],
        [
            [
                a.name,
                f"{a.values.count(None)} {goal.failure}"
                if goal.target and a.mean is None
                else columns.seed_score(goal, a.mean, number),
                *columns.further_arm_cells(study, a, number),
                f"{a.parameters:,}",
                f"{a.tokens:,}",
                f"{a.seconds:.3g}",
                settings(a),
            ]
            for a in ranked_arms(found, goal)
        ],
    )
    differences = table(
        ["arm", f"minus {baseline.name}", "95% interval", "p (Holm)", "verdict"],
        [
            [d.name, *columns.difference_cells(goal, d, number), f"{d.verdict}: {d.reason}"]
            for d in ranked_differences(found, goal)
        ],
    )
    as_dict = msgspec.structs.asdict
    fields: dict[str, object] = {
        "baseline": baseline.name,
        "winner": winner(found, goal),
        "margin": found.margin,
        "baseline_arm": baseline,
        "arms": [as_dict(a) | as_dict(d) for a, d in zip(others, found.differences, strict=True)],
        "seeds": found.seeds,
        "exploratory": found.exploratory,
        "test_tokens": found.test_tokens,
        "test_bytes": found.test_bytes,
        "test_documents": found.test_documents,
    }
    differences += f"\nTest set: {found.test_size}."
    return finished(study, fields, conclusion(found, goal), differences, arms)


def extract_flags(parser: ArgumentParser) -> None:
    parser.add_argument("study", metavar="DIR", help="a study directory")
    parser.add_argument("run", nargs="?", help="from the run column of results.csv; else the best")
    parser.add_argument("--out", metavar="RUN", required=True, help="the run directory to make")


def extract(args: Namespace) -> Output:
    """Turn one run of a study into a run directory"""
    run = jaxgpt.extract(args.study, args.run, out=args.out)
    return Output({"run": str(run.path), "valid_loss": run.valid_loss}, str(run.path))


COMMANDS = {
    "sweep": (study_flags, sweep),
    "compare": (study_flags, compare),
    "extract": (extract_flags, extract),
}
