"""The commands `train`, `sample` and `eval`."""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import jaxgpt
from jaxgpt.cli.flags import add_run, add_settings, given_settings
from jaxgpt.cli.hosts import add_host_flags
from jaxgpt.cli.output import Output, listing, number, table
from jaxgpt.config import KEYS, PRESETS, Config, override
from jaxgpt.errors import UserError

if TYPE_CHECKING:
    from jaxgpt.sampling.text import Continuation

log = logging.getLogger("jaxgpt")


def train_flags(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [FILE...] [options]"
    parser.add_argument("file", nargs="*", help="files, folders or URLs; else the bundled names")
    parser.add_argument("--preset", help=f"one of {', '.join(PRESETS)}; else chosen for the file")
    parser.add_argument("--config", metavar="FILE", help="TOML settings, on top of the preset")
    parser.add_argument("--out", metavar="DIR", help="the run directory; the same one resumes")
    parser.add_argument("--init", metavar="RUN", help="fine-tune this run's model")
    parser.add_argument("--from", dest="from_run", metavar="RUN", help="train this run for longer")
    parser.add_argument("--stop-at", type=int, metavar="STEP", help="save and stop at this step")
    parser.add_argument("--profile", action="store_true", help="trace the first steps into the run")
    add_settings(parser, KEYS)
    parser.epilog = "A plugin's option is set with --options.NAME VALUE."
    parser.set_defaults(takes_options=True)
    add_host_flags(parser)


def train(args: Namespace) -> Output:
    """Train, evaluate, save and sample"""
    settings = given_settings(args)
    if "model.vocab_size" in settings:
        raise UserError("model.vocab_size comes from the tokenizer; leave it out")
    config = jaxgpt.configure(
        args.file or None,
        settings,
        preset=args.preset,
        config_file=args.config,
        init=args.init,
        from_run=args.from_run,
        out=args.out,
    )
    run = jaxgpt.train(
        config,
        args.out,
        init=args.init,
        from_run=args.from_run,
        stop_at=args.stop_at,
        profile=args.profile,
    )
    samples = [] if run.status == "diverged" else run.sample()
    progress = run.progress
    fields = {
        "run": str(run.path),
        "status": run.status,
        "step": run.step,
        "parameters": run.parameters,
        "train_loss": run.train_loss,
        "valid_loss": run.valid_loss,
        **run.measured,
        "best_step": progress.best_step,
        "diverged_at": progress.diverged_at,
        "tokens": progress.tokens,
        "train_seconds": progress.seconds,
        "tokens_per_second": run.tokens_per_second,
        "utilisation": progress.utilisation,
        "samples": [sample.text for sample in samples],
        **jaxgpt.novelty(samples),
    }
    kept = f" (the best, at step {progress.best_step})" if progress.best_step else ""
    summary = {
        "run": run.path,
        "step": f"{run.step:,} of {run.config.train.steps:,} ({run.status})",
        "parameters": f"{run.parameters:,}",
        "train loss": number(run.train_loss),
        "valid loss": number(run.valid_loss) + kept,
    }
    for name, value in run.measured.items():
        missed = name == "target_step" and value is None
        form = "," if name == "target_step" else ".4f"
        summary[name.replace("_", " ")] = "not reached" if missed else number(value, form)
    summary["tokens/s"] = number(run.tokens_per_second, ",.0f")
    if progress.utilisation:
        summary["utilisation"] = f"{progress.utilisation:.0%}"
    text = "\n\n".join(filter(None, [show(samples, run.config), tally(samples), listing(summary)]))
    if run.status != "diverged":
        return Output(fields, text)
    cause = f"training diverged at step {progress.diverged_at} and the last finite state is kept"
    if progress.diverged_at == run.step and run.train_loss and progress.first_loss is not None:
        rise = f"{progress.first_loss:.4g} to {run.train_loss:,.6g}"
        cause = f"training diverged: its loss rose from {rise}"
    failure = f"{cause}; lower optim.lr or set optim.clip, with a new --out"
    return Output(fields, text, failure)


def sample_flags(parser: ArgumentParser) -> None:
    add_run(parser)
    keys = [key for key in KEYS if key.startswith("sample.") and key != "sample.prompt"]
    parser.add_argument("--prompt", action="append", metavar="TEXT", help="to continue; repeatable")
    parser.add_argument("--prompts", metavar="FILE", help="a prompt on each line")
    add_settings(parser, keys, short=True)
    parser.add_argument("--seed", type=int, metavar="N", help="of the draws; else the run's seed")


def sample(args: Namespace) -> Output:
    """Generate text from a run"""
    run = jaxgpt.load(args.run, args.step)
    given = given_settings(args).items()
    settings = {key.partition(".")[2]: value for key, value in given if key != "seed"}
    prompts = args.prompt or []
    for prompt in prompts:
        override(run.config, {"sample.prompt": prompt})  # It refuses what is not text.
    if args.prompts is not None:
        settings["prompts"] = prompts + read_prompts(args.prompts)
    elif prompts:
        settings |= {"prompts": prompts} if len(prompts) > 1 else {"prompt": prompts[0]}
    samples = run.sample(seed=args.seed, **settings)
    if not args.json and (note := tally(samples)):
        log.info(note)
    text = "" if args.json else show(samples, run.config)
    return Output({"samples": samples, **jaxgpt.novelty(samples)}, text)


def read_prompts(file: str) -> list[str]:
    try:
        lines = Path(file).read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise UserError(f"cannot read {file} ({error}); name a text file in UTF-8") from None
    if not (prompts := [line for line in lines if line.strip()]):
        raise UserError(f"{file} has no prompts; put one on each line")
    return prompts


def tally(samples: list["Continuation"]) -> str:
    counts = jaxgpt.novelty(samples)
    return "{new} new, {in_training_data} in the training data".format(**counts) if counts else ""


def show(samples: list["Continuation"], config: Config) -> str:
    from jaxgpt.runs.answers import Answer

    separator = "\n" if config.data.mode == "lines" else "\n\n---\n"

    def line(sample: "Continuation") -> str:
        arrow = " → " if config.data.answer_field and sample.prompt[-1:].isalnum() else ""
        text = sample.prompt + arrow + sample.text
        if isinstance(sample, Answer) and not sample.right:
            text += f"  (expected {sample.expected.strip()})"
        return text

    return separator.join(map(line, samples))


def eval_flags(parser: ArgumentParser) -> None:
    add_run(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("file", nargs="?", help="a text file or URL to score")
    source.add_argument("--split", choices=["train", "valid", "test"], help="else valid")
    parser.add_argument("--data.encoding", dest="encoding", metavar="TEXT", help="of the file")
    parser.add_argument("--wrong", type=int, default=0, metavar="N", help="wrong answers to list")
    parser.epilog = "With --options.NAME VALUE, a task makes its examples under other settings."
    parser.set_defaults(takes_options=True)


def evaluate(args: Namespace) -> Output:
    """Measure a run's loss and accuracy on a split or a file"""
    split = args.split or "valid"
    result = jaxgpt.load(args.run, args.step).evaluate(
        args.file,
        split=split,
        encoding=args.encoding,
        options=given_settings(args),
        wrong=args.wrong,
    )
    if not result.tokens:
        log.warning(
            "%s has no tokens to predict, so there is no loss.", args.file or f"The {split} split"
        )
    rows = {
        "loss": number(result.loss),
        "bits per byte": number(result.bits_per_byte),
        "tokens": f"{result.tokens:,}",
        "accuracy": number(result.accuracy),
    }
    fields = result._asdict() | {"accuracy": result.accuracy}
    if result.exact_match is not None:
        fields["exact_match"], rows["exact match"] = result.exact_match, number(result.exact_match)
    if args.wrong:
        fields["wrong"] = [one._asdict() for one in result.wrong]
    wrong = [table(["prompt", "expected", "given"], result.wrong)] if result.wrong else []
    return Output(fields, "\n\n".join([*wrong, listing(rows)]))


COMMANDS = {
    "train": (train_flags, train),
    "sample": (sample_flags, sample),
    "eval": (eval_flags, evaluate),
}
