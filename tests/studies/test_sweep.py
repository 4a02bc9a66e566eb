import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxgpt
from jaxgpt import UserError
from jaxgpt.accel import programs
from jaxgpt.engine.trainer import Trainer
from jaxgpt.storage.files import FORMAT
from jaxgpt.studies.cohort import CohortFolder
from jaxgpt.studies.design import read_design
from jaxgpt.studies.plan import read_plan

RATES = {"optim.lr": [0.003, 0.01]}


def losses(study):
    return {(r.arm, *r.point.values(), r.seed): r.valid_loss for r in study.results}


def test_a_member_equals_the_same_run_alone(sweep, small):
    study = sweep(grid=RATES, seeds=4)
    assert (study.runs, study.trained) == (8, 8)
    assert len({result.cohort for result in study.results}) < 8
    assert len(set(losses(study).values())) == 8
    result = study.results[-1]
    alone = jaxgpt.train(jaxgpt.preset("microgpt", small["set"] | result.point, seed=3), "alone")
    assert result.valid_loss == pytest.approx(alone.valid_loss, abs=1e-5)
    [curves] = study.curves([result])
    np.testing.assert_allclose(curves.loss, [line["loss"] for line in alone.metrics], atol=1e-4)


def test_packed_members_with_dropout_keep_their_own_best_model(sweep, small):
    more = {"train.batch": 3, "train.keep": "best", "train.eval_every": 5, "model.dropout": 0.1}
    study = sweep(
        set=more | {"optim.schedule": "constant"}, grid={"optim.lr": [0.003, 0.1]}, seeds=2
    )
    for result, curves in zip(study.results, study.curves(study.results), strict=True):
        assert result.valid_loss == pytest.approx(curves.valid_loss.min())
        run = jaxgpt.extract("study", result.run, out=result.run)
        assert run.evaluate().loss == pytest.approx(result.valid_loss, abs=1e-5)
    assert any(c.valid_loss.argmin() < len(c.valid_loss) - 1 for c in study.curves(study.results))
    config = jaxgpt.load(study.results[1].run).config
    assert jaxgpt.train(config, "alone").valid_loss == pytest.approx(
        study.results[1].valid_loss, abs=1e-4
    )


def test_best_is_the_point_with_the_best_mean(sweep):
    study = sweep(grid={"optim.lr": [1e-5, 0.01]}, seeds=4)
    own = [r.valid_loss for r in study.results if r.point["optim.lr"] == 0.01]
    assert study.best.point == {"optim.lr": 0.01}
    assert study.best.valid_loss == pytest.approx(np.mean(own))
    assert jaxgpt.load_study("study") == study


def test_a_diverged_run_stays_and_leaves_its_neighbours_alone(sweep, rows):
    calm = sweep("calm", grid=RATES, seeds=4)
    wild = sweep("wild", grid={"optim.lr": [0.003, 1e30]}, seeds=4)
    assert [row["status"] for row in rows("wild")] == ["ok"] * 4 + ["diverged"] * 4
    assert [r.valid_loss for r in wild.results] == [r.valid_loss for r in calm.results[:4]] + [
        None
    ] * 4
    assert wild.points[-1].diverged == 4
    assert np.isnan(wild.curves(wild.results[-1:])[0].loss[-1])


def test_only_new_runs_train(sweep):
    first = sweep(grid=RATES, seeds=4)
    assert sweep(grid=RATES, seeds=4).trained == 0
    more = sweep(grid={"optim.lr": [0.003, 0.01, 0.03]}, seeds=5)
    assert (more.runs, more.trained) == (15, 7)
    assert losses(first).items() <= losses(more).items()


def test_equal_configs_train_once_across_arms(sweep):
    study = sweep(arms={"a": {}, "b": {"model.activation": "relu"}}, grid=RATES, seeds=4)
    assert (study.runs, study.trained) == (16, 8)


def test_a_result_is_not_reused_after_its_config_or_data_changed(sweep, names):
    sweep(seeds=2)
    assert sweep(seeds=2, set={"optim.b1": 0.8}).trained == 2
    assert sweep(seeds=2, set={"train.steps": 41}).trained == 2
    assert sweep(seeds=2, set={"sample.count": 3}).trained == 0
    names.write_text(names.read_text() + "\nzzz")
    assert sweep(seeds=2).trained == 2


def test_a_result_is_not_reused_after_its_plugin_changed(sweep):
    slope, settings = [0.1], {"model.block": "leaky"}  # A block this small compiles quickly.
    jaxgpt.register_block("leaky", lambda _: {}, lambda p, x, *_: jax.nn.leaky_relu(x, slope[0]))
    first = sweep(set=settings)
    assert sweep(set=settings).trained == 0
    slope[0] = 0.5
    second = sweep(set=settings)
    assert second.trained == 1
    assert second.best.valid_loss != first.best.valid_loss


def test_an_interrupted_cohort_resumes_from_its_checkpoint(sweep, monkeypatch):
    design = {"set": {"train.eval_every": 10}, "grid": RATES, "seeds": 4}
    whole = sweep("whole", **design)
    train, run, firsts = CohortFolder.train, Trainer.run, []

    def stop_early(self, signals, advance, rehearsals):
        train(self, signals, lambda steps: steps and signals.append(signal.SIGTERM), rehearsals)

    def watched(self, until):
        firsts.append(self.step)
        return run(self, until)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CohortFolder, "train", stop_early)
        sweep(**design)
    monkeypatch.setattr(Trainer, "run", watched)
    resumed = sweep(**design)
    assert max(firsts) > 0
    assert losses(resumed) == losses(whole)
    for a, b in zip(resumed.curves(resumed.results), whole.curves(whole.results), strict=True):
        np.testing.assert_equal(a.metrics, b.metrics)


def test_a_killed_sweep_finishes_as_an_unbroken_one(names, cli):
    Path("s.toml").write_text(
        'preset = "microgpt"\nseeds = 96\n[set]\ndata.path = "names.txt"\ntrain.steps = 300\n'
        "train.save_every = 100\n[grid]\noptim.lr = [0.003, 0.01]\n"
    )
    assert cli("sweep", "s.toml", "--out", "whole").status == 0
    process = subprocess.Popen([sys.executable, "-m", "jaxgpt", "sweep", "s.toml", "--out", "cut"])
    while process.poll() is None and not list(Path("cut").glob("cohorts/*/progress.json")):
        time.sleep(0.005)
    process.kill()
    process.wait()
    outcome = cli("sweep", "s.toml", "--out", "cut", "--json").json
    assert 0 < outcome["trained"] < outcome["runs"] == 192
    assert outcome["best"]["optim.lr"] == 0.01
    assert Path("cut/results.csv").read_bytes() == Path("whole/results.csv").read_bytes()
    assert Path(outcome["report"]).is_file()


def test_cohorts_spread_over_devices(names):
    script = (
        "import jaxgpt; from jaxgpt.engine.trainer import Trainer; run = Trainer.run\n"
        "Trainer.run = lambda t, n: print(*t.state.step.devices(), flush=True) or run(t, n)\n"
        "small = {'train.steps': 5, 'data.valid': 0, 'model.block': 'idle'}\n"
        "jaxgpt.register_block('idle', lambda model: {}, lambda p, x, view, model: x)\n"
        "jaxgpt.sweep(preset='microgpt', set=small, seeds=2, report=False)"
    )
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert "0" in printed
    assert "1" in printed


def test_a_dry_run_counts_compilations_and_writes_nothing(names, cli):
    Path("s.toml").write_text(
        'preset = "microgpt"\nseeds = 8\n[set]\ndata.path = "names.txt"\n'
        "[grid]\noptim.lr = [0.003, 0.01]\nmodel.width = [16, 32]\n"
    )
    outcome = cli("sweep", "s.toml", "--dry-run", "--json").json
    assert (outcome["runs"], outcome["to_train"], outcome["compilations"]) == (32, 32, 2)
    assert len(outcome["plan"]) == 32
    assert sorted(path.name for path in Path().iterdir()) == ["names.txt", "s.toml"]


def test_large_models_go_in_turn(small):
    preview = jaxgpt.preview_sweep(small | {"preset": "makemore"}, seeds=6)
    assert (preview.cohorts, preview.compilations) == (6, 1)


def test_random_search_stays_in_range_and_keeps_earlier_draws(small):
    ranges = {"optim.lr": {"log": [1e-4, 1]}, "optim.warmup": {"linear": [0, 30]}}
    few, many = (jaxgpt.preview_sweep(small, random=ranges, samples=n).runs for n in (5, 200))
    assert few == many[:5]
    rates = [run["optim.lr"] for run in many]
    assert 1e-4 <= min(rates) <= max(rates) <= 1
    assert 0.004 < np.median(rates) < 0.025
    assert {run["optim.warmup"] for run in many} <= set(range(31))


def test_any_list_of_points(sweep):
    points = [{"optim.lr": np.float32(0.5) / 128}, {"optim": {"b1": 0.5}}]
    study = sweep(points=points, seeds=[7])
    assert [(r.seed, r.point) for r in study.results] == [
        (7, {"optim.lr": 2**-8, "optim.b1": 0.85}),
        (7, {"optim.lr": 0.01, "optim.b1": 0.5}),
    ]


def test_the_stored_study_file_is_the_same_study(sweep):
    sweep(grid=RATES, seeds=2, arms={"a": {}, "b": {"optim.b1": 0.5, "grid": {"optim.lr": [0.1]}}})
    again = jaxgpt.sweep("study/study.toml", "study", report=False)
    assert (again.runs, again.trained) == (6, 0)


def test_the_best_run_becomes_a_run_directory(sweep, cli):
    study = sweep(grid=RATES, seeds=4)
    assert cli("extract", "study", "--out", "best").status == 0
    run = jaxgpt.load("best")
    assert run.config.optim.lr == study.best.point["optim.lr"]
    assert [line["step"] for line in run.metrics] == list(range(1, 41))
    assert cli("eval", "best", "--json").json["loss"] == pytest.approx(run.valid_loss, abs=1e-5)
    assert len(run.sample(count=3)) == 3
    assert "has no run" in cli("extract", "study", "nonsense", "--out", "other").err


def test_a_study_follows_its_data_to_a_new_place(sweep, names):
    sweep()
    assert sweep(set={"data.path": names.rename("moved.txt")}).trained == 0
    assert jaxgpt.extract("study", out="best").config.data.path.endswith("moved.txt")


def test_data_outside_set_needs_a_preset(names):
    with pytest.raises(UserError, match="name one"):
        jaxgpt.sweep(arms={"a": {"data.path": names}})


def test_text_stays_text_in_the_csv(sweep, rows):
    sweep(arms={"=1+1": {}, 'a,"b"': {}})
    assert [row["arm"] for row in rows()] == ["'=1+1", 'a,"b"']


def test_a_folder_of_other_files_is_left_alone(sweep):
    Path("mine").mkdir()
    Path("mine/results.csv").write_text("precious")
    with pytest.raises(UserError, match="other files"):
        sweep("mine")
    assert Path("mine/results.csv").read_text() == "precious"


def test_a_study_of_a_later_format_is_refused(sweep):
    sweep()
    Path("study/study.json").write_text(json.dumps({"program": "jaxgpt", "format": FORMAT + 1}))
    with pytest.raises(UserError, match="upgrade"):
        sweep()


@pytest.mark.parametrize(
    ("design", "message"),
    [
        ({"gird": {}}, "did you mean 'grid'"),
        ({"grid": {"optim.lrr": [1]}}, "did you mean 'optim.lr'"),
        ({"grid": {"optim.lr": 0.1}}, "list of values"),
        ({"grid": {"optim.lr": []}}, "list of values"),
        ({"grid": {"optim.lr": [-1]}}, "optim.lr cannot be -1"),
        ({"grid": {"seed": [1, 2]}}, "never tuned"),
        ({"grid": {"model.width": [16, 18]}}, "must divide"),
        ({"grid": {"model.activation": ["nonsense"]}}, "--plugin"),
        ({"grid": RATES, "arms": {"a": {"optim.lr": 0.1}}}, "also varied"),
        ({"grid": RATES, "random": {"optim.lr": {"log": [1, 2]}}}, "two places"),
        ({"random": {"optim.lr": [1, 2]}}, "log = "),
        ({"random": {"optim.lr": {"log": [0, 2]}}}, "above 0"),
        ({"arms": {"a": {"preset": ["b"]}}}, "the arm 'a' is not valid"),
        ({"grid": {"optim": [{"lr": 0.1}]}}, "optim lists a table"),
        ({"random": {"optim": {"choice": [{"lr": 0.1}]}}}, "optim lists a table"),
        ({"seeds": 0}, "seeds"),
        ({"arms": {"a": 3}}, "must be a table"),
        ({"grid": RATES, "seeds": 100_000}, "limit"),
        ({"set": {"model.width": 2**17, "model.layers": 64}}, "GB"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(sweep, design, message):
    with pytest.raises(UserError, match=message):
        sweep(**design)
    assert not Path("study").exists()


def test_arguments_merge_into_the_files_tables(names):
    Path("q.toml").write_text(
        '[set]\ndata.path = "names.txt"\ntrain.steps = 40\n'
        "[grid]\noptim.lr = [0.1, 0.2]\noptim.b1 = [0.5]\noptim.clip = [1, 2]\n"
        "[random]\noptim.b2 = {log = [0.9, 0.99]}\noptim.eps = {log = [1e-9, 1e-8]}\n"
        "[arms.a]\n[arms.b]\nmodel.width = 8\ngrid = {optim.warmup = [1]}\n"
    )
    more = {
        "set": {"train": {"steps": 20}, "optim.clip": 3},
        "grid": {"optim.lr": [0.3]},
        "random": {"optim.b2": {"linear": [0.1, 0.2]}},
        "arms": {"c": {}, "b": {"model.heads": 2, "grid": {"optim.final_ratio": [0]}}},
    }
    design = read_design("q.toml", more)
    assert design.set == {"data.path": str(names), "train.steps": 20, "optim.clip": 3}
    assert design.grid == {"optim.lr": [0.3], "optim.b1": [0.5]}
    assert design.random == {"optim.b2.linear": [0.1, 0.2], "optim.eps.log": [1e-9, 1e-8]}
    assert list(design.arms) == ["a", "b", "c"]
    grid = {"optim.warmup": [1], "optim.final_ratio": [0]}
    assert design.arms["b"] == {"model.width": 8, "model.heads": 2, "grid": grid}


def test_losses_on_different_validation_text_have_no_best(sweep):
    assert sweep(grid={"data.valid": [0.05, 0.2]}).best is None
    assert "no point is best" in jaxgpt.report("study").read_text()
    with pytest.raises(UserError, match="no best run"):
        jaxgpt.extract("study", out="best")


@pytest.mark.parametrize("name", ["sources.json", "looks.json", "plan.json", "progress.json"])
def test_json_of_another_shape_is_named(sweep, name):
    sweep()
    next(Path("study").rglob(name)).write_text("[7]")
    with pytest.raises(UserError, match=f"{name} is damaged"):
        sweep()


def test_a_study_is_compiled_for_all_its_work_and_later_runs_follow(sweep, monkeypatch):
    def lengths(seeds):
        sweep(seeds=seeds)
        return [cohort.length for cohort in read_plan(Path("study"))][-1]

    one_run = 40 * 16 * (4192 + programs.TOKEN_WORK)
    monkeypatch.setattr(programs, "SHORT_WORK", 3 * one_run)
    assert [lengths(seeds) for seeds in (2, 10, 11)] == ["short", "long", "long"]
