"""The commands `train`, `sample` and `eval`."""

import logging
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

import jaxgpt
from jaxgpt.cli.flags import add_run, add_settings, given_settings
from jaxgpt.cli.hosts import add_host_flags
from jaxgpt.cli.output import Output, listing, number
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
        out=args.out,
    )
    run = jaxgpt.train(config, args.out, init=args.init, stop_at=args.stop_at, profile=args.profile)
    samples = [] if run.status == "diverged" else run.sample()
    progress = run.progress
    fields = {
        "run": str(run.path),
        "status": run.status,
        "step": run.step,
        "parameters": run.parameters,
        "train_loss": run.train_loss,
        "valid_loss": run.valid_loss,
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
        "tokens/s": number(run.tokens_per_second, ",.0f"),
    }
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
    add_settings(parser, [key for key in KEYS if key.startswith("sample.")], short=True)
    parser.add_argument("--seed", type=int, metavar="N", help="of the draws; else the run's seed")


def sample(args: Namespace) -> Output:
    """Generate text from a run"""
    run = jaxgpt.load(args.run, args.step)
    settings = {key: value for key, value in given_settings(args).items() if key != "seed"}
    samples = run.sample(
        seed=args.seed, **{key.partition(".")[2]: settings[key] for key in settings}
    )
    if not args.json and (note := tally(samples)):
        log.info(note)
    text = "" if args.json else show(samples, override(run.config, settings))
    return Output({"samples": samples, **jaxgpt.novelty(samples)}, text)


def tally(samples: list["Continuation"]) -> str:
    counts = jaxgpt.novelty(samples)
    return "{new} new, {in_training_data} in the training data".format(**counts) if counts else ""


def show(samples: list["Continuation"], config: Config) -> str:
    separator = "\n" if config.data.mode == "lines" else "\n\n---\n"
    return separator.join(config.sample.prompt + sample.text for sample in samples)


def eval_flags(parser: ArgumentParser) -> None:
    add_run(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("file", nargs="?", help="a text file or URL to score")
    source.add_argument("--split", choices=["train", "valid", "test"], help="else valid")
    parser.add_argument("--data.encoding", dest="encoding", metavar="TEXT", help="of the file")


def evaluate(args: Namespace) -> Output:
    """Measure a run's loss on a split or a file"""
    split = args.split or "valid"
    result = jaxgpt.load(args.run, args.step).evaluate(
        args.file, split=split, encoding=args.encoding
    )
    if not result.tokens:
        log.warning(
            "%s has no tokens to predict, so there is no loss.", args.file or f"The {split} split"
        )
    rows = {
        "loss": number(result.loss),
        "bits per byte": number(result.bits_per_byte),
        "tokens": f"{result.tokens:,}",
    }
    return Output(result._asdict(), listing(rows))


COMMANDS = {
    "train": (train_flags, train),
    "sample": (sample_flags, sample),
    "eval": (eval_flags, evaluate),
}
