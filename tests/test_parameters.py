"""The papers' notebooks with other settings, on a user's data, and with a user's network."""

import json
import shutil
import subprocess
import sys

import pandas as pd
import pytest
from conftest import ROOT, run_firenb

from firenb.experiments.ghost.comparison import table3
from firenb.experiments.ghost.runs import ghost_plan
from firenb.experiments.onfire.runs import onfire_plan
from firenb.experiments.study import Study
from firenb.report.latex import MARK


@pytest.fixture
def boxes_alone(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("FIRENB_DATA", str(tmp_path / "corpus"))
    return shutil.copytree(corpus.folder / "boxes", tmp_path / "corpus/boxes")


def test_sections_that_lack_their_data_are_skipped_by_name(boxes_alone, tmp_path, capsys):
    plan = ghost_plan(Study("ghost-yolo", "standard", out=tmp_path))
    assert "table3" in plan and list(plan.skipped) == ["detector", "lookout"] and not plan.lists_runs
    assert "skipping lookout, which needs the set `lookout`" in capsys.readouterr().err


def test_a_damaged_test_label_is_reported_before_any_training(boxes_alone, tmp_path):
    min(boxes_alone.glob("test/labels/*")).write_text("0 0.5 half 0.1 0.1")
    with pytest.raises(ValueError, match="test/labels"):
        ghost_plan(Study("ghost-yolo", "paper", out=tmp_path))


def test_the_paper_profile_keeps_a_users_splits_and_class_names(boxes_alone, corpus, tmp_path):
    (boxes_alone / "data.yaml").write_text("names: [smoke, fire]")
    study = Study("ghost-yolo", "paper", out=tmp_path, data=boxes_alone)
    theirs = study.corpus.read(study.profile.comparison.data, "test")
    assert [each.present["smoke"] for each in theirs] == [each.present["fire"] for each in corpus.read("boxes", "test")]
    assert list(onfire_plan(study).skipped) == ["figure1", "localiser", "table4", "table6"]


def test_a_row_with_another_recipe_is_marked():
    study = Study("ghost-yolo", "standard", redraw=True, out=ROOT / "reports")
    marks = table3(study, [study.run(study.profile.comparison), study.run(study.profile.powers)])[MARK]
    assert marks.tolist() == ["", "size 192, epochs 8"]


def papermill(notebook, folder, *parameters):
    command = [sys.executable, "-m", "papermill", ROOT / "nbs" / notebook, "executed.ipynb", *map(str, parameters)]
    ran = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert ran.returncode == 0 and "unknown parameter" not in ran.stderr, ran.stderr


@pytest.mark.slow
def test_papermill_trains_one_network_on_a_users_class_folders(corpus, tmp_path):
    shutil.copytree(corpus.folder / "photos/val", tmp_path / "mine")
    given = {
        "profile": "paper",
        "epochs": 1,
        "size": 64,
        "seed": 3,
        "data": "mine",
        "only": "table3,inception-v3-onfire",
    }
    papermill("study/onfire.ipynb", tmp_path, *(each for pair in given.items() for each in ("-p", *pair)))
    records = tmp_path.glob("reports/paper/custom/*/onfire/runs/*/run.json")
    recipes = [json.loads(record.read_bytes())["recipe"] for record in records]
    trained = sorted([recipe[name] for name in ("model", "epochs", "size", "seed")] for recipe in recipes)
    assert trained == [["inception-v3-onfire", 1, 64, seed] for seed in (3, 4, 5)]
    (table,) = tmp_path.glob("reports/paper/custom/*/onfire/table3.csv")
    assert pd.read_csv(table)[MARK].tolist() == ["epochs 1, size 64, seed 3, data mine"]
    assert "InceptionV3-OnFire$^{a}$" in (table.parent / "latex/table3.tex").read_text()
    assert [each.name for each in tmp_path.glob("reports/paper/*")] == ["custom"]


@pytest.mark.slow
def test_only_redraws_a_part_apart_from_the_published_tables(tmp_path):
    shutil.copytree(ROOT / "reports/ghost-yolo/runs", tmp_path / "reports/ghost-yolo/runs")
    ran = run_firenb("study", "ghost-yolo", "--redraw", "--only", "table3", cwd=tmp_path)
    assert ran.returncode == 0, ran.stderr
    folder = tmp_path / "reports/custom/only-table3/ghost-yolo"
    assert ran.stdout.strip() == str(folder) and not list(tmp_path.glob("reports/ghost-yolo/*.csv"))
    assert (folder / "table3.csv").read_bytes() == (ROOT / "reports/ghost-yolo/table3.csv").read_bytes()
    assert sorted(file.name for file in folder.glob("latex/*")) == ["figure8.pdf", "table3.pdf", "table3.tex"]


@pytest.mark.slow
def test_the_how_to_adds_a_variant_in_under_20_lines(tmp_path):
    cells = json.loads((ROOT / "nbs/howto/own_variant.ipynb").read_bytes())["cells"]
    code = [line for cell in cells if cell["cell_type"] == "code" for line in cell["source"]]
    assert len([line for line in code if line.strip() and not line.startswith("#|")]) < 20
    papermill("howto/own_variant.ipynb", tmp_path)
    scores, gaps = (pd.read_csv(*tmp_path.glob(f"reports/**/{name}.csv")) for name in ("table3", "table3-gaps"))
    assert scores["model"][1] == gaps["to"].item() == "lightweight-eca" and gaps["paired"].item()
    assert gaps["seeds"].item() == "3 and 3"
    assert scores["parameters"][1] < scores["parameters"][0]
    assert gaps["gain"].item() == pytest.approx(scores["mAP"][1] - scores["mAP"][0], abs=2e-3)
