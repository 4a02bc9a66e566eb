"""The manual's examples run, and its table of settings is complete."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from jaxgpt.config import KEYS, PRESETS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Examples that need a download, a cluster or a server that never ends are marked `console`.
BLOCK = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, cli):
    for language, title, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        if title:
            Path(title).write_text(text)
        elif language == "python":
            exec(text, {})
        elif language == "sh":
            for line in text.replace("\\\n", "").splitlines():
                program, *arguments = shlex.split(line, comments=True)
                if program == "jaxgpt":
                    outcome = cli(*arguments)
                    assert outcome.status == 0, (line, outcome.err)
                else:
                    assert program == "python", line
                    subprocess.run([sys.executable, *arguments], check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_setting_and_preset_is_described():
    text = (ROOT / "docs/config.md").read_text(encoding="utf-8")
    assert [name for name in [*KEYS, *PRESETS] if f"`{name}`" not in text] == []
