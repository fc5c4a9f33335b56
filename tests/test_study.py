import os
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from conftest import copy_checkout, run_firenb
from pages import commands

from firenb.experiments.execute import study_notebooks
from firenb.experiments.study import DEMO_MARK

pytestmark = pytest.mark.slow


def contents(folder, pattern):
    return {file.relative_to(folder): file.read_bytes() for file in folder.glob(pattern) if file.is_file()}


def in_shell(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        command, shell=True, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A fresh clone, with no corpus, that borrows this environment."""
    folder = copy_checkout(tmp_path_factory.mktemp("clone"))
    (folder / ".venv").symlink_to(sys.prefix)
    return folder


@pytest.fixture(scope="module")
def demo(clone):
    committed = contents(clone, "reports/**/*")
    ran = in_shell("make --assume-old=.venv/.installed study", clone)
    assert ran.returncode == 0, ran.stderr
    assert "epoch=" in ran.stderr, "training shows no progress"
    assert {
        name: data for name, data in contents(clone, "reports/**/*").items() if name.parts[1] != "demo"
    } == committed
    return clone / "reports"


def test_the_demo_runs_every_notebook_and_marks_its_output(demo):
    assert set(pd.read_csv(demo / "demo/claims.csv")["note"]) == {DEMO_MARK}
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


@pytest.mark.parametrize("command", [each for each in commands("study") if "--redraw" not in each])
def test_the_docs_commands_run(command, clone, demo):
    ran = in_shell(command, clone)
    assert ran.returncode == 0, ran.stderr


def test_redraw_rebuilds_the_committed_reports_from_metrics_alone(tmp_path):
    reports = copy_checkout(tmp_path) / "reports"
    texts, figures = ("*/*.csv", "claims.csv", "README.md"), contents(reports, "*/*.png").keys()
    committed = [contents(reports, pattern) for pattern in texts]
    for file in [file for pattern in (*texts, "*/*.png") for file in reports.glob(pattern)]:
        file.unlink()
    (command,) = [each for each in commands("study") if "--redraw" in each]
    ran = in_shell(command, tmp_path)
    assert ran.returncode == 0, ran.stderr
    assert [contents(reports, pattern) for pattern in texts] == committed
    assert contents(reports, "*/*.png").keys() == figures


@pytest.mark.parametrize("command", commands("corpus"))
def test_the_standard_profile_says_how_to_get_the_corpus(command, tmp_path):
    ran = run_firenb(*shlex.split(command)[1:], cwd=tmp_path)
    assert ran.returncode == 1 and "firenb data fetch" in ran.stderr and "Traceback (most" not in ran.stderr
