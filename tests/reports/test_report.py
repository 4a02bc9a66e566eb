import base64
import re
import struct
import subprocess
import sys
import xml.etree.ElementTree as ET
from html.parser import HTMLParser
from pathlib import Path

import matplotlib
import msgspec
import numpy as np
import pytest

import jaxgpt
from jaxgpt import UserError, load_study, report

RATES = [{"optim.lr": lr} for lr in (0.001, 0.01, 0.1)]


class Parsed(HTMLParser):
    """A page as a browser would take it apart."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.tables, self.text, self.cell = set(), [], [], "", False
        self.feed(Path(path).read_text(encoding="utf-8"))
        self.images = [base64.b64decode(link.split(",")[1]) for link in self.links if "svg" in link]

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        self.cell = tag in ("td", "th")
        if tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif self.cell:
            self.tables[-1][-1].append("")

    def handle_endtag(self, tag):
        self.cell = False

    def handle_data(self, data):
        self.text += data
        if self.cell:
            self.tables[-1][-1][-1] += data


def words(figure):
    return [text.text for text in ET.parse(figure).iter("{http://www.w3.org/2000/svg}text")]


def figures(folder):
    return sorted(path.name for path in Path(folder, "figures").iterdir())


def test_a_sweep_shows_its_best_point_and_every_seed(make_study, cli):
    study = load_study(make_study(RATES))
    assert cli("report", "study", "--json").json == {"path": str(Path("study/report.html"))}
    page = Parsed("study/report.html")
    assert page.text.index("lr 0.01") < page.text.index("A note") < page.text.index("Loss by")
    points, seeds = page.tables
    assert [row[:2] for row in points[1:]] == [
        [str(point.point["optim.lr"]), f"{point.valid_loss:.4f}"] for point in study.points
    ]
    cells = {
        (row[0], name): cell for row in seeds for name, cell in zip(seeds[0], row, strict=True)
    }
    for run in study.results:
        assert cells[f"lr {run.point['optim.lr']}", f"seed {run.seed}"] == f"{run.valid_loss:.4f}"
    assert "optim.lr (log scale)" in words("study/figures/loss-optim.lr.svg")


def test_many_seeds_run_down_the_page(make_study):
    study = load_study(make_study(RATES, seeds=12))
    seeds = Parsed(report("study")).tables[1]
    for run in study.results:
        column = seeds[0].index(f"lr {run.point['optim.lr']}")
        assert seeds[1 + run.seed][column] == f"{run.valid_loss:.4f}"


def test_the_page_stands_alone_and_holds_the_saved_figures(make_study):
    page = Parsed(report(make_study(RATES)))
    assert all(link.startswith("data:") for link in page.links)
    assert sorted(page.images) == sorted(p.read_bytes() for p in Path("study/figures").iterdir())
    assert len(page.images) == 2


def test_a_comparison_leads_with_its_verdict(make_study):
    study = load_study(make_study(RATES, arms=["baseline", "new"], confirm=4))
    [row], arms = study.comparison.differences, study.comparison.arms
    page = Parsed(report("study"))
    lead = page.text[: page.text.index("A note")].replace("−", "-")
    assert f"better\nnew against baseline: {row.difference:+.4f} nats per token" in lead
    assert f"{row.low:+.4f} to {row.high:+.4f}, adjusted p = 0.012. The reason." in lead
    assert page.tables[0][2] == [
        "new",
        "0.01",
        f"{arms[1].mean:.4f}",
        "4,192",
        "7,000",
        "20 ms",
        "9",
    ]
    assert page.tables[1][1:] == [[arm.name, *(f"{v:.4f}" for v in arm.values)] for arm in arms]
    assert {"new", "better"} <= set(words("study/figures/differences.svg"))


def test_bits_per_byte_are_shown_where_they_are_the_unit(make_study):
    study = msgspec.structs.replace(load_study(make_study(RATES[:1])), unit="bits per byte")
    Path("study/results.json").write_bytes(msgspec.json.encode(study))
    seeds = Parsed(report("study")).tables[1]
    assert seeds[1][1:] == [f"{run.valid_bits_per_byte:.4f}" for run in study.results]


@pytest.mark.parametrize("confirm", [0, 3])
def test_names_stay_text(make_study, confirm):
    names = ["<script>alert(1)</script>", r"$\frac$", "_中文", '"><img src=x>']
    make_study(RATES, arms=[*names, "bell\a", "long" * 200], confirm=confirm)
    page = Parsed(report("study"))
    assert "script" not in page.tags
    assert all(link.startswith("data:") for link in page.links)
    assert set(names) <= {row[0] for row in page.tables[0]}
    for name in ("curves", "loss-optim.lr"):
        text = words(f"study/figures/{name}.svg")
        assert all(any(word.startswith(name) for word in text) for name in [*names, r"bell\x07"])
        assert max(map(len, text)) <= 80


def test_diverged_runs_are_counted_and_shown(make_study):
    make_study(RATES, loss=lambda arm, point: None if point["optim.lr"] == 0.1 else 2.0)
    page = Parsed(report("study"))
    assert "9 runs · 1 diverged" in page.text
    assert page.tables[0][-1][:2] == ["0.1", "1 diverged"]
    assert page.tables[1][-1][:2] == ["lr 0.1", "diverged"]
    assert "diverged" in words("study/figures/loss-optim.lr.svg")
    assert "lr 0.1 (1 of 3 diverged)" in words("study/figures/curves.svg")


@pytest.mark.parametrize("confirm, verdict", [(0, "none is best"), (1, "A run diverged")])
def test_a_study_where_everything_diverged(make_study, confirm, verdict):
    make_study(RATES, seeds=1, arms=["a", "b"], loss=lambda arm, point: None, confirm=confirm)
    assert verdict in Parsed(report("study")).text
    assert figures("study") == ["curves.svg"]


def test_a_study_of_one_run(make_study):
    page = Parsed(report(make_study([{}], seeds=1)))
    assert "1 point · 1 run" in page.text
    assert (len(page.tables), len(page.images)) == (1, 1)


def test_a_grid_of_two_keys_gets_a_heat_map(make_study):
    grid = [rate | {"model.tied": tied} for rate in RATES for tied in (False, True)]
    make_study(grid, loss=lambda arm, point: 2 + point["optim.lr"] + point["model.tied"] / 2)
    report("study")
    text = words("study/figures/map-optim.lr-model.tied.svg")
    assert {f"{point.valid_loss:.3f}" for point in load_study("study").points} < set(text)
    assert {"false", "true", "0.001", "model.tied"} < set(text)


def test_a_random_search_stays_small(make_study):
    draws = np.random.default_rng(0).random((500, 2)).tolist()
    make_study([{"optim.lr": 10 ** (-4 * a), "optim.b1": b} for a, b in draws], seeds=1)
    path = report("study")
    assert len(Parsed(path).tables[0]) == 501
    assert path.stat().st_size < 900_000
    assert len(figures("study")) == 4
    assert all(len(words(figure)) < 50 for figure in Path("study/figures").iterdir())


def test_a_report_repeats_whatever_the_users_style(make_study):
    first = report(make_study(RATES)).read_bytes()
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        assert report("study").read_bytes() == first
        assert matplotlib.rcParams["text.usetex"]


def test_runs_are_labelled_by_what_differs_and_seeds_are_pooled(make_run):
    runs = [
        make_run(f"{lr}-{seed}", {"optim.lr": lr, "seed": seed}, final=2 + lr + seed)
        for lr in (0.1, 0.2)
        for seed in (0, 1)
    ]
    runs.append(
        make_run("wild", {"optim.lr": 9.0, "train.steps": 100}, steps=7, final=1, diverged=True)
    )
    assert report(*runs) == Path("report.html")
    page = Parsed("report.html")
    assert "lr 0.1Validation loss 2.6000 nats per token, the mean of 2 seeds" in page.text
    assert page.tables[0][-1][:6] == ["wild", "0", "9", "diverged", "7", "–"]
    labels = [word for word in words("figures/curves.svg") if word.startswith("lr")]
    assert labels == ["lr 0.1", "lr 0.2", "lr 9 (diverged)"]


def test_runs_that_no_setting_tells_apart_go_by_their_paths(make_run):
    report(make_run("first"), make_run("second"), "first")
    assert {"first", "second"} <= set(words("figures/curves.svg"))
    assert len(Parsed("report.html").tables[0]) == 3


def test_runs_on_other_data_are_not_ranked(make_run):
    page = Parsed(report(make_run("a"), make_run("b", {"data.tokenizer": "byte"}, data="other")))
    assert "not on one scale" in page.text
    assert "lowest" not in page.text


def test_a_long_run_makes_a_small_page_without_jax(make_run):
    make_run("run", steps=200_000)
    code = "import sys, jaxgpt; jaxgpt.report('run'); sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert Path("run/report.html").stat().st_size < 100_000
    assert Parsed("run/report.html").tables[0][1][:3] == ["run", "ok", "200,000"]


def test_a_run_without_steps(make_run):
    (make_run("run") / "metrics.jsonl").unlink()
    assert "no training steps" in Parsed(report("run")).text


def test_real_runs_are_read_as_they_are_written():
    config = jaxgpt.preset("microgpt", {"train.steps": 20})
    good = jaxgpt.train(config, "good")
    jaxgpt.train(jaxgpt.override(config, {"optim.lr": 1e30}), "bad")
    rows = Parsed(report("good", "bad")).tables[0]
    assert rows[1][2:6] == ["ok", "20", f"{good.valid_loss:.4f}", f"{good.progress.tokens:,}"]
    assert rows[2][2] == "diverged"


@pytest.mark.parametrize("name", ["report.html", "figures/curves.svg"])
def test_another_file_is_never_overwritten(make_run, name):
    mine = make_run("run") / name
    mine.parent.mkdir(exist_ok=True)
    mine.write_text("mine")
    before = set(Path("run").rglob("*"))
    with pytest.raises(UserError, match="not from jaxgpt report"):
        report("run")
    assert (mine.read_text(), set(Path("run").rglob("*"))) == ("mine", before)


def test_only_our_own_stale_figures_are_removed(make_study):
    report(make_study(RATES), pdf=True)
    assert Path("study/figures/curves.pdf").read_bytes().startswith(b"%PDF")
    Path("study/figures/mine.svg").write_text("mine")
    report(make_study([{}]))
    assert figures("study") == ["curves.pdf", "curves.svg", "mine.svg"]


def test_a_pdf_that_lacks_letters_says_so(make_study, caplog):
    report(make_study([{}], arms=["中文"]), pdf=True)
    assert "curves.pdf lacks some letters" in caplog.text


@pytest.mark.parametrize(
    "out, page, folder",
    [
        ("new/place", "new/place/report.html", "new/place/figures"),
        ("a.html", "a.html", "a-figures"),
    ],
)
def test_out_is_a_folder_or_a_page(make_run, out, page, folder):
    assert report(make_run("run"), out=out) == Path(page)
    assert Parsed(page).images == [Path(folder, "curves.svg").read_bytes()]


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["absent"], "not a directory"),
        (["runs"], "for the runs in it"),
        (["study", "runs/a"], "name it alone"),
        (["runs/a", "--out", "runs/a/config.toml"], "a folder or an .html file"),
        (["runs/a", "--out", "runs/a/config.toml/page.html"], "cannot write"),
        (["runs/damaged"], "metrics.jsonl"),
    ],
)
def test_mistakes_give_one_line(make_study, make_run, cli, arguments, message):
    make_study([{}])
    make_run("runs/a")
    (make_run("runs/damaged") / "metrics.jsonl").write_text("junk\n")
    outcome = cli("report", *arguments)
    assert outcome.status == 1
    assert re.fullmatch(f"jaxgpt: error: .*{message}.*\n", outcome.err)


def scalars(folder):
    from tensorboardX.proto.event_pb2 import Event

    [file] = Path(folder).iterdir()
    data, found = file.read_bytes(), {}
    while data:
        [size] = struct.unpack("<Q", data[:8])
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        for value in event.summary.value:
            found.setdefault(value.tag, []).append((event.step, value.simple_value))
    return found


def test_tensorboard_gets_each_runs_metrics_once(make_run, cli):
    pytest.importorskip("tensorboardX")
    runs = make_run("a/run"), make_run("b/run", final=5)
    for _ in range(2):
        assert cli("report", *runs, "--tensorboard", "logs").status == 0
    first, second = scalars("logs/run"), scalars("logs/run~2")
    np.testing.assert_allclose(first["loss/train"], [(i, 3 - i / 100) for i in range(1, 101)])
    assert second["loss/valid"] == [(50, 5.5), (100, 5)]
    assert len(first["lr"]) == 100


def test_tensorboard_folders_stay_inside_the_log_directory(make_study):
    pytest.importorskip("tensorboardX")
    study = load_study(make_study(RATES[:1], seeds=1, arms=["..", "../../x"]))
    report("study", tensorboard="logs")
    files = sorted(Path().rglob("events.*"))
    assert [file.parts[:2] for file in files] == [("logs", "sweep")] * 2
    [curves] = study.curves(study.results[:1])
    stored = np.transpose([curves.steps, curves.loss])
    np.testing.assert_allclose(scalars(files[0].parent)["loss/train"], stored, rtol=1e-6)


def test_runs_with_other_splits_are_not_ranked(make_run):
    stream = {"data.mode": "stream"}
    content, end = make_run("a", stream), make_run("b", stream | {"data.split": "end"})
    assert "not on one scale" in jaxgpt.report(content, end).read_text()
    # A run from before that setting held out the end of its text.
    config = make_run("c", stream) / "config.toml"
    config.write_text(config.read_text().replace('split = "content"\n', ""))
    assert "not on one scale" in jaxgpt.report(content, "c").read_text()
    assert "not on one scale" not in jaxgpt.report(end, "c").read_text()


def test_an_edited_figure_is_left_alone(make_study, caplog):
    jaxgpt.report(make_study([{"optim.lr": 0.01}, {"optim.lr": 0.1}]))
    edited = {path: path.read_text() + "<!-- mine -->" for path in Path("study").glob("*/*.svg")}
    for path, text in edited.items():
        path.write_text(text)
    for _ in range(2):
        jaxgpt.report(make_study([{"optim.b1": 0.5}, {"optim.b1": 0.9}]))
        assert {path: path.read_text() for path in edited} == edited
    assert "curves.svg was edited" in caplog.text


def test_metric_names_stay_text(make_run):
    names = [r"$\frac$", "../a/b", ".._a_b", "A", "a", "<script>", "loss/train", "é" * 300]
    make_run("run", log=lambda step: {name: i for i, name in enumerate(names)})
    page = Parsed(report("run", tensorboard="logs"))
    assert "script" not in page.tags
    ends = dict(zip(*page.tables[1], strict=True))
    assert [ends[name] for name in names] == list("01234567")
    files = list(Path("run/figures").glob("metric-*.svg"))
    assert len({file.name.lower() for file in files}) == len(names) + 1  # And lr.
    assert set(names[:-1]) < {word for file in files for word in words(file)}
    events = scalars("logs/run")
    assert [events[name][-1] for name in names[:6]] == [(100, i) for i in range(6)]
    assert len(events["loss/train"]) == len(events["loss/train_"]) == 100


def test_runs_may_differ_in_their_metrics_and_options(make_run):
    settings = {"train.log": ["undefined", "size"], "options.cap": 5.0}
    logged = make_run("b", settings, log=lambda step: {"undefined": None, "size": 7})
    for runs in ([make_run("a"), logged], [logged, "a"]):
        results, metrics, _ = Parsed(report(*runs)).tables
        rows = {row[0]: dict(zip(results[0], row, strict=True)) for row in results[1:]}
        assert [(rows[run]["options.cap"], rows[run]["train.log"]) for run in "ab"] == [
            ("–", "[]"),
            ("5", "undefined,size"),
        ]
        assert metrics[0][1:] == ["size", "undefined", "lr"]
        assert sorted(row[1:3] for row in metrics[1:]) == [["7", "not finite"], ["–", "–"]]
        assert figures(".") == ["curves.svg", "metric-lr.svg", "metric-size.svg"]


def test_a_loss_below_zero_is_drawn(make_run):
    report(make_run("run", final=-5))
    assert figures("run") == ["curves.svg"]


@pytest.mark.parametrize("name", ["run/manifest.json", "study/results.json"])
def test_json_of_another_shape_is_named(make_study, make_run, name):
    make_study([{}])
    make_run("run")
    Path(name).write_text("[]")
    with pytest.raises(UserError, match=Path(name).name):
        report(Path(name).parent)
