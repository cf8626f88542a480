"""`fusefield doctor --benchmark`."""

import json
from pathlib import Path

import pytest
import torch

import fusefield
from fusefield.cli import main
from fusefield.tasks import doctor, speed_report


@pytest.fixture
def table(monkeypatch, capsys):
    monkeypatch.setattr(speed_report, "_BATCH", {"cpu": 64, "cuda": 4096})
    monkeypatch.setattr(speed_report, "_SECONDS_PER_RUN", 0)
    monkeypatch.setattr(speed_report, "_LAST_START_SECONDS", 1e9)

    def table(status=0):
        monkeypatch.setattr(doctor, "main", lambda: status)
        assert main(["doctor", "--benchmark"]) == status
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
        return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]

    return table


def check_figures(rows):
    assert [row[0] for row in rows] == list(speed_report.WORKLOADS)
    for row in rows:
        for ours, theirs, ratio in (map(float, row[1:4]), map(float, row[4:])):
            assert ratio == pytest.approx(theirs / ours, rel=0.1, abs=0.06)


def test_each_workload_gets_its_figures(table):
    check_figures(table())


def test_on_a_gpu(table, own_gpu):
    check_figures(table())


def test_nothing_is_timed_on_a_broken_machine(table):
    assert table(status=1) == []


def test_what_is_left_out_is_named(table, monkeypatch):
    def fail(*_):
        monkeypatch.setattr(speed_report, "_LAST_START_SECONDS", -1)
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr(speed_report, "model_of", fail)
    assert [row[1] for row in table()] == ["out of memory", *["no time left"] * 4]


@pytest.mark.parametrize("name", speed_report.WORKLOADS)
def test_the_models_are_those_of_the_published_figures(name):
    known = json.loads((Path(__file__).parents[2] / "benchmarks/workloads.json").read_text())[name]
    sections = known["config"]["encoding"], known["config"]["network"]
    with torch.device("meta"):
        widths = known["n_input_dims"], known["n_output_dims"]
        published = fusefield.NetworkWithInputEncoding(*widths, *sections)._spec
        ours = speed_report.model_of(speed_report.WORKLOADS[name])._spec
    assert (ours.encoding, ours.matrices) == (published.encoding, published.matrices)
