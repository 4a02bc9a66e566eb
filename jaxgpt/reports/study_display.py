"""A study as a notebook shows it: the answer, a table and a figure."""

from jaxgpt.reports.arms import draw_arms, draw_differences
from jaxgpt.reports.canvas import Picture, style
from jaxgpt.reports.display import display, first_image
from jaxgpt.reports.study_page import against_each, best_point, verdicts
from jaxgpt.reports.study_tables import arm_tables, points_table
from jaxgpt.reports.study_view import StudyView
from jaxgpt.studies.results import Study


def pictures(view: StudyView) -> list[Picture]:
    study, goals = view.study, view.goals
    if study.comparison:
        return draw_differences(study.comparison, study.goal)
    if not goals:
        return []
    if drawn := against_each(view, goals[0]):
        return drawn
    # With nothing varied, there are still the seeds.
    return [draw_arms(study.points, view.scores(study.points, goals[0]), goals[0])]


def display_study(study: Study) -> str:
    view, comparison = StudyView(study), study.comparison
    with style():
        image = first_image(pictures(view))
    findings = verdicts(comparison, study.goal) if comparison else [best_point(view)]
    table = arm_tables(study, comparison)[0] if comparison else points_table(view)
    return display(findings, table, image, study.notes)
