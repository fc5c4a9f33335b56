"""`detect` and `watch` on the oldest libraries that `pyproject.toml` allows."""

import os
import subprocess
import sys
import tomllib

import pytest
from conftest import ROOT

RUNTIME = {"numpy", "onnxruntime", "opencv-python-headless", "pillow", "av", "typer", "requests", "urllib3", "m3u8"}


@pytest.mark.slow
def test_watching_works_on_the_stated_minimum_versions(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    stated = [each.partition(">=") for each in project["dependencies"]]
    oldest = [f"{name}=={version}{'.*' * ('opencv' in name)}" for name, _, version in stated if name in RUNTIME]
    assert len(oldest) == len(RUNTIME)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", tmp_path, *oldest]
    ran = subprocess.run(install, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    tests = ["tests/test_looking.py", "tests/test_streams.py", "tests/test_faults.py"]
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", *tests], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stdout
