import shutil
import subprocess
import sys

import pandas as pd
import pytest
from conftest import ROOT, run_firenb

from firenb.report.execute import study_notebooks
from firenb.report.study import DEMO_MARK

pytestmark = pytest.mark.slow


def contents(folder, pattern):
    return {file.relative_to(folder): file.read_bytes() for file in folder.glob(pattern) if file.is_file()}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    out = tmp_path_factory.mktemp("reports")
    ran = run_firenb("study", "--out", out, cwd=ROOT)
    assert ran.returncode == 0, ran.stderr
    assert "epoch=" in ran.stderr, "training shows no progress"
    return out


def test_the_demo_runs_every_notebook_and_marks_its_output(demo):
    assert [each.name for each in demo.iterdir()] == ["demo"]
    for name in study_notebooks():
        tables = list((demo / "demo" / name).glob("*.csv"))
        assert tables and list((demo / "demo" / name).glob("*.png"))
        assert all((pd.read_csv(table)["note"] == DEMO_MARK).all() for table in tables)


def test_plain_papermill_in_the_notebooks_folder_finds_the_runs_done(demo, tmp_path):
    runs, tables = contents(demo, "demo/*/runs/**/*"), contents(demo, "demo/*/*.csv")
    (demo / "demo/onfire/runs.csv").unlink()
    for notebook in study_notebooks().values():
        command = [sys.executable, "-m", "papermill", notebook.name, tmp_path / "out.ipynb", "-p", "out", demo]
        subprocess.run(command, cwd=notebook.parent, check=True, capture_output=True)
    assert contents(demo, "demo/*/runs/**/*") == runs and contents(demo, "demo/*/*.csv") == tables


def test_redraw_rebuilds_the_committed_reports_from_metrics_alone(tmp_path):
    for name in study_notebooks():
        runs = ROOT / "reports" / name / "runs"
        shutil.copytree(runs, tmp_path / name / "runs", ignore=shutil.ignore_patterns("weights"))
    ran = run_firenb("study", "--redraw", "--out", tmp_path, cwd=ROOT)
    assert ran.returncode == 0, ran.stderr
    assert contents(tmp_path, "*/*.csv") == contents(ROOT / "reports", "*/*.csv")
    assert contents(tmp_path, "*/*.png").keys() == contents(ROOT / "reports", "*/*.png").keys()


def test_the_standard_profile_says_how_to_get_the_corpus(tmp_path):
    ran = run_firenb("study", "onfire", "--profile", "standard", "--out", tmp_path)
    assert ran.returncode == 1 and "firenb data fetch" in ran.stderr and "Traceback (most" not in ran.stderr
