"""A run and an inspection, as a notebook shows them."""

from jaxgpt.reports.attention import rendered
from jaxgpt.reports.canvas import style
from jaxgpt.reports.display import MAX_ROWS, Image, display, first_image
from jaxgpt.reports.page import Table
from jaxgpt.reports.records import read_run
from jaxgpt.reports.runs_page import runs_page
from jaxgpt.runs.inspection import Inspection, label
from jaxgpt.runs.run import Run
from jaxgpt.studies.results import CURVE_POINTS

# Of layers and of heads. More maps would be too small to read.
MAX_MAPS = 4


def display_run(run: Run) -> str:
    """The figures are this object's, though its directory may have trained further."""
    record = read_run(run.path, CURVE_POINTS)
    record = record._replace(steps=run.step, progress=run.progress, status=run.status)
    with style():
        page = runs_page([record])
    curves, results, *_ = page.sections
    table = results.tables[0]._replace(caption="")
    return display(page.findings, table, first_image(curves.pictures), page.notes)


def display_inspection(inspection: Inspection) -> str:
    rows = [[label(token), str(id), f"{p:.2%}"] for token, id, p in inspection.next(MAX_ROWS // 2)]
    table = Table("The likeliest next tokens.", ["token", "id", "probability"], rows)
    L, H = inspection.attention.shape[:2]
    layers, heads = range(min(L, MAX_MAPS)), range(min(H, MAX_MAPS))
    caption = "The prompt's losses and the next token" + ", and each head's attention" * bool(H)
    notes = []
    if H and len(layers) * len(heads) < L * H:
        notes.append(f"These are {len(layers) * len(heads)} of {L * H} heads; attention has all.")
    if inspection.dropped:
        notes.append(
            f"The context holds only the last {len(inspection.tokens)} tokens of the prompt."
        )
    return display(
        [], table, Image(f"{caption}.", rendered(inspection, layers, heads), "png"), notes
    )
