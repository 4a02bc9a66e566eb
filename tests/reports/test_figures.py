import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from jaxgpt import load_study
from jaxgpt.reports import canvas, records
from jaxgpt.reports.canvas import style
from jaxgpt.reports.curves import band, limits
from jaxgpt.reports.labels import display_width, setting, shorten
from jaxgpt.reports.runs_page import runs_page
from jaxgpt.reports.scales import Scale, ceiling
from jaxgpt.runs import history
from jaxgpt.studies.curves import block_means

STEPS = np.arange(1.0, 5)


@pytest.mark.parametrize(
    "values, kind",
    [
        ([0.001, 0.003, 0.01], "log"),
        ([16, 32, 64, 128], "log"),
        ([1, 2, 3, 4, 5], "linear"),
        ([0.0, 0.1, 0.2], "linear"),
        ([0.0, 0.001, 0.01, 0.1], "categories"),
        ([True, False], "categories"),
        ([100, "epoch"], "categories"),
        ([0.1], "categories"),
    ],
)
def test_the_scale_suits_the_values(values, kind):
    assert Scale(values).kind == kind


@given(st.lists(st.floats(0, 2.0**100, width=32) | st.integers(0, 2**31), min_size=1, max_size=40))
def test_a_scale_keeps_order_and_holds_its_values(values):
    scale = Scale(values)
    low, high = scale.limits
    places, ticks = scale(sorted(values)), scale.ticks(6)[0]
    assert (np.diff(places) >= 0).all()
    assert ticks
    assert all(low < place < high for place in [*places, *ticks])


def test_a_loss_that_blew_up_sets_no_limit():
    assert ceiling([2.3, 2.4, 2.5, 40, 1e9]) == 2.5
    low, high = limits([band([(STEPS, loss)]) for loss in (4 - STEPS / 2, STEPS * 1e6)])
    assert 1.5 < low < 2 and 3.5 < high < 4


def test_a_band_is_the_quartiles_and_ends_with_its_first_seed():
    lines = [(STEPS, np.full(4, float(seed))) for seed in range(5)]
    lines[4][1][3] = np.nan
    assert np.array(band(lines)).T.tolist() == [[step, 1, 2, 3] for step in (1, 2, 3)]
    assert band([*lines, (STEPS[:2], STEPS[:2])]).steps.tolist() == [1, 2]


@given(st.integers(1, 300), st.integers(1, 50))
def test_block_means_cover_every_value_once(length, most):
    weights = block_means(np.eye(length), most)
    assert weights.shape == (length, min(length, most))
    assert ((weights > 0).sum(1) == 1).all()
    np.testing.assert_allclose(weights.sum(0), 1)


def test_metrics_are_read_across_chunks_and_up_to_a_half_line(make_run, monkeypatch):
    monkeypatch.setattr(history, "CHUNK_BYTES", 100)
    path = make_run("run") / "metrics.jsonl"
    path.write_bytes(path.read_bytes() + b'{"step":101,"lo')
    metrics = history.MetricsFile(path.parent).columns()
    steps, valid = metrics["step"], metrics["valid_loss"]
    assert steps.tolist() == list(range(1, 101))
    assert steps[~np.isnan(valid)].tolist() == [50, 100]


def test_a_typed_value_is_never_rounded():
    values = [0.99995, 1e-8, 0.0031622776, True, 100_000]
    assert [setting(v, 4) for v in values] == ["0.99995", "1e-8", "0.003162", "true", "100000"]


@given(st.text(), st.integers(10, 40))
def test_a_label_is_one_short_line(text, most):
    label = shorten(text, most)
    assert display_width(label) <= most
    assert "\n" not in label


def test_the_marks_are_the_studys_numbers(make_study, pictures):
    rates = [0.001, 0.01, 0.1]
    study = load_study(make_study([{"optim.lr": r} for r in rates], arms=["a", "new"], confirm=3))
    drawn = pictures("study")

    def has(name, x, y=None):
        lines = [line.get_xydata().T for line in drawn[name].figure.axes[0].lines]
        lines = [line for line in lines if line.shape[1] == len(x)]
        return any(
            np.allclose(xs, x)
            if y is None
            else np.allclose(xs, x, atol=0.02) and np.allclose(ys, y)
            for xs, ys in lines
        )

    [row], (baseline, new) = study.comparison.differences, study.comparison.arms
    assert has("differences", [row.low, row.high])
    assert has("differences", np.subtract(new.values, baseline.values))
    means = {(point.arm, point.point["optim.lr"]): point.valid_loss for point in study.points}
    for arm in ("a", "new"):
        assert has("loss-optim.lr", np.log10(rates), [means[arm, rate] for rate in rates])


@pytest.mark.parametrize("width", [canvas.WIDE, canvas.NARROW])
def test_no_text_overlaps_or_leaves_the_figure(make_study, make_run, pictures, monkeypatch, width):
    monkeypatch.setitem(canvas.STYLE, "figure.figsize", (width, 1))
    rates, names = np.logspace(-5, 0, 11).tolist(), ["gelu_tanh", "relu", "swiglu", "geglu", "silu"]
    grid = [{"optim.lr": lr, "model.activation": name} for lr in rates for name in names]
    make_study(grid, seeds=2, arms=["the baseline with a long name", "another " * 20], confirm=3)
    run = make_run("run", log=lambda t: {"long_" * 20: -1.2345e-5 - t * 1e-10, "wide": 2.0**-t})
    with style():
        page = runs_page([records.read_run(run, 100)])
    metrics = [picture for section in page.sections[1:] for picture in section.pictures]
    assert len(metrics) == 3
    for picture in [*pictures("study").values(), *metrics]:
        figure, boxes = picture.figure, {}
        renderer = FigureCanvasAgg(figure).get_renderer()
        with style(), pytest.MonkeyPatch.context() as patch:
            # Only the text that is drawn counts: an axis keeps spare tick labels.
            patch.setattr(
                Text, "draw", lambda t, r, to=boxes: to.update({t: t.get_window_extent(r)})
            )
            figure.draw(renderer)
        shown = {text: box for text, box in boxes.items() if text.get_visible() and text.get_text()}
        assert len(shown) > 5
        for text, box in shown.items():
            assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max), text
        for (one, box), (other, second) in itertools.combinations(shown.items(), 2):
            assert not box.overlaps(second), (picture.name, one, other)


def test_block_means_pass_over_what_is_not_finite():
    values = np.array([1, np.nan, -np.inf, 3, np.nan, np.nan])
    np.testing.assert_array_equal(block_means(values, 3), [1, 3, np.nan])


def test_an_arm_without_the_option_is_a_level_line(make_study, pictures):
    study = load_study(make_study([{"options.cap": cap} for cap in (None, 1.0, 10.0, 100.0)]))
    [axes] = pictures("study")["loss-options.cap"].figure.axes
    assert axes.get_xlabel() == "options.cap (log scale)"
    [level] = [point.valid_loss for point in study.points if point.point["options.cap"] is None]
    assert [line.get_ydata()[0] for line in axes.lines if line.get_ls() == "--"] == [level]


def test_a_metric_is_drawn_at_its_values_and_in_its_runs_colour(make_run):
    plain, wild = make_run("a"), make_run("c", log=lambda t: {"m": 1e30}, diverged=True)
    logged = make_run("b", steps=30, log=lambda t: {"m": -t})
    with style():
        page = runs_page([records.read_run(run, 100) for run in (plain, logged, wild)])
    drawn = {p.name: p.figure.axes[0] for section in page.sections for p in section.pictures}
    line = drawn["metric-m"].lines[1]
    np.testing.assert_allclose(line.get_ydata(), -line.get_xdata())
    assert line.get_color() == drawn["curves"].lines[1].get_color()
    low, high = drawn["metric-m"].get_ylim()
    assert -33 < low < line.get_ydata().min() and line.get_ydata().max() < high < 2
