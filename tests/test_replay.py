"""The figures that microgpt and its Motoko port publish."""

import json
import sys
from pathlib import Path

import pytest

from experiments import replay

MOTOKO_NAMES = """
ahyana aran ralen amon anni amanga radan aanana tanari karian
erinai enalin alide ein rale rian kala aorly alidin aman
"""


@pytest.fixture
def script(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["replay.py", *map(str, arguments)])
        replay.main()
        return capsys.readouterr().out

    return run


def test_microgpt(script, test_data):
    result = json.loads(script("microgpt", test_data / "names.txt", "--json"))
    assert len(result["losses"]) == 1000
    assert result["losses"][-1] == pytest.approx(2.6497, abs=6e-5)
    assert len(result["samples"]) == 20
    assert [*result["samples"][:3], result["samples"][-1]] == ["kamon", "ann", "karai", "anton"]


def test_motoko(script, test_data):
    result = json.loads(script("motoko", test_data / "names.txt", "--json"))
    assert result["losses"][99::900] == pytest.approx([2.8319, 2.2349], abs=6e-5)
    assert result["samples"] == MOTOKO_NAMES.split()


def test_xorshift_from_state_42():
    generator = replay.Xorshift(42)
    assert [generator.bits(), generator.bits()] == [6255019084209693600, 14430073426741505498]


def test_each_program_reads_a_list_in_its_own_way():
    path = Path("list.txt")
    path.write_bytes(b" oak\r\n\nash")
    assert replay.read_list("microgpt", path) == ["oak", "ash"]
    assert replay.read_list("motoko", path) == [" oak\r", "ash"]


def test_any_list_is_replayed_with_its_long_lines_cut(script):
    Path("list.txt").write_text("abcdefghijklmnopqrstuvwxyz\n")
    lines = script("motoko", "list.txt").splitlines()
    assert lines[9].startswith("step 1000")
    assert lines[-20:] == ["abcdefghijklmnop"] * 20


@pytest.mark.parametrize(("content", "cause"), [(b"\n", "empty"), (b"\xff", "UTF-8")])
def test_bad_lists_are_named(script, content, cause):
    Path("list.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=cause):
        script("microgpt", "list.txt")
