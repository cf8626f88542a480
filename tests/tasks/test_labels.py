"""Users' text stays text in tables, plots and messages."""

import io
import os
import sys
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from commands import fit, read_json, run, table_of, workspace, write_experiment  # noqa: F401


def run_labelled(labels, axis="case"):
    write_experiment(sweep={axis: {label: {} for label in labels}})
    assert run("--steps", "2") == 0
    rows = table_of("runs/e")
    assert all(Path("runs/e", row["folder"], "metrics.json").is_file() for row in rows)
    return rows


def test_formulas_become_text_and_numbers_stay_numbers():
    formulas = ["=1+1", "+A1", "-1+2", "@SUM(A1)", " =1", "\N{FULLWIDTH EQUALS SIGN}1", "-inf"]
    others = ["-1", "-2.5e-05", "+3", "a=b", 'a,"b"', "größe"]
    rows = run_labelled(formulas + others, axis="=axis")
    assert [row["'=axis"] for row in rows] == [f"'{each}" for each in formulas] + others
    assert rows[0]["folder"] == "./=1+1"


def test_control_characters_are_spelt_out(capsys):
    rows = run_labelled(["\x1b[2J", "a\r\n=1", "\0", "\ud800"])
    spelt = [r"\x1b[2J", r"a\r\n=1", r"\x00", r"\ud800"]
    assert [row["case"] for row in rows] == spelt
    for text in capsys.readouterr():
        assert "\x1b[2J" not in text
        assert all(each in text for each in spelt)


def test_any_label_gets_a_folder():
    rows = run_labelled(["sweep.csv", "..", "aux", "NUL.1", "\N{HIRAGANA LETTER A}" * 100])
    assert len({row["folder"] for row in rows}) == 5


def test_a_console_in_another_encoding(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    run_labelled(["größe"])
    assert rb"gr\xf6\xdfe" in sys.stdout.buffer.getvalue()


@pytest.mark.posix
def test_a_file_name_that_is_not_unicode_is_stored_as_valid_json():
    name = os.fsdecode(b"caf\xe9.png")
    Path("photo.png").rename(name)
    assert fit(data=name) == 0
    assert Path(read_json("fit/resolved.json")["data"]["path"]).samefile(name)


@pytest.mark.figures
def test_the_legend_shows_labels_as_they_are(monkeypatch):
    real_save, texts = Figure.savefig, []

    def save(figure, *arguments, **options):
        texts.extend(figure.legends[0].get_texts())
        real_save(figure, *arguments, **options)

    monkeypatch.setattr("fusefield.tasks.run._Run._draw", lambda *_: None)
    monkeypatch.setattr(Figure, "savefig", save)
    labels = ["_first", r"$\unheard{$", r"\$5 to $6"]
    run_labelled([*labels, "long" * 5000])
    assert [text.get_text() for text in texts[:3]] == labels
    assert len(texts[3].get_text()) < 200
