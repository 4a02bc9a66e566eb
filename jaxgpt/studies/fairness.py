"""Whether the scores of a study's runs measure the same thing."""

from collections.abc import Iterable, Sequence

from jaxgpt.config import Train
from jaxgpt.errors import UserError
from jaxgpt.studies.goal import Goal
from jaxgpt.studies.jobs import Job, text_digest


def goal_of(jobs: Sequence[Job]) -> Goal:
    for key in "metric", "target":
        if len(values := sorted({getattr(job.config.train, key) for job in jobs})) > 1:
            raise UserError(
                f"the runs differ in train.{key} ({', '.join(map(str, values[:4]))}), which says "
                "what is best; give it one value under [set]"
            )
    # A loss per token means something else under each tokenizer.
    first, *others = (dataset.tokenizer.describe() for dataset in {job.dataset for job in jobs})
    same, train = all(other == first for other in others), jobs[0].config.train
    return Goal(train.metric, train.target, "nats per token" if same else "bits per byte")


def same_validation_text(jobs: Iterable[Job]) -> bool:
    datasets = {job.dataset for job in jobs}
    return len(datasets) == 1 or len({text_digest(d, d.valid) for d in datasets}) == 1


def depends_on_tokenizer(goal: Goal) -> bool:
    """Whether the tokenizers differ, and the score is one per token."""
    return goal.loss_unit == "bits per byte" and not goal.is_loss and goal.metric != "exact_match"


def same_evaluations(jobs: Iterable[Job]) -> bool:
    """A run that is evaluated more often is seen to reach its target sooner."""

    def interval(train: Train) -> object:
        return ("epoch", train.batch) if train.eval_every == "epoch" else train.eval_interval

    return len({interval(job.config.train) for job in jobs}) == 1


def check_decidable(jobs: Sequence[Job]) -> None:
    goal = goal_of(jobs)
    if depends_on_tokenizer(goal):
        raise UserError(
            f"{goal.metric} per token means something else under each tokenizer; give the arms "
            "one tokenizer, or go by exact_match, or by the loss with no train.target"
        )
    if goal.target and not same_validation_text(jobs):
        raise UserError(
            "the arms would reach train.target on different validation text; give them the same "
            "data, or set train.target = 0"
        )
    if goal.target and not same_evaluations(jobs):
        raise UserError(
            "steps to train.target favour the run that is evaluated more often; set "
            "train.eval_every to one number under [set]"
        )


def unequal_steps(baseline: Train, arm: Train) -> list[str]:
    """Clauses for a verdict by steps to the target, where unequal tokens are the result itself."""
    return [
        f"its train.{key} is {getattr(arm, key):,} and the baseline's {getattr(baseline, key):,}"
        for key in ("batch", "steps")
        if getattr(arm, key) != getattr(baseline, key)
    ]
