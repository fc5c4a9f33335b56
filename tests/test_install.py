import shutil
import subprocess
import sys
import venv

import pytest
from conftest import ROOT, records
from PIL import Image

from firenb.infer.predictor import shipped_models

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by way of a source distribution, from a copy that holds only what git would."""
    source = tmp_path_factory.mktemp("source")
    listed = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard", "-z"], cwd=ROOT, text=True)
    for name in filter(None, listed.split("\0")):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    subprocess.run([sys.executable, "-m", "build", source], check=True, capture_output=True)
    return next(source.glob("dist/*.whl"))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """Runs a program of a new environment that holds only the wheel and its requirements."""
    home = tmp_path_factory.mktemp("installed")
    venv.create(home / "env", with_pip=True)

    def run(program, *arguments):
        return subprocess.run([home / "env/bin" / program, *arguments], cwd=home, capture_output=True, text=True)

    ran = run("pip", "install", "--quiet", "--no-compile", wheel)
    assert ran.returncode == 0, ran.stderr
    yield run
    shutil.rmtree(home)  # several gigabytes


def test_the_wheel_is_small(wheel):
    assert wheel.stat().st_size < 25e6


@pytest.mark.parametrize("name", shipped_models())
def test_shipped_models_load_by_name(installed, name, pixels, tmp_path):
    Image.fromarray(pixels).save(tmp_path / "a.jpg")
    ran = installed("firenb", "detect", tmp_path, "--model", name, "--json")
    assert ran.returncode == 0 and 0 <= records(ran.stdout)[0]["fire"] <= 1


def test_every_module_imports_and_the_lists_and_notebooks_came_along(installed):
    program = """
import importlib, pkgutil, firenb
from firenb.data.places import resource
for module in pkgutil.walk_packages(firenb.__path__, "firenb."):
    if module.name != "firenb.report.explorer":  # a widget, for the study extra
        importlib.import_module(module.name)
print(resource("data/index.csv").exists(), resource("nbs/study/onfire.ipynb").exists(), firenb.build("yolov5s").task)
"""
    ran = installed("python", "-c", program)
    assert ran.stdout.split() == ["True", "True", "detect"], ran.stderr


def test_the_study_asks_for_its_extra(installed):
    ran = installed("firenb", "study")
    assert ran.returncode == 1 and "[study]" in ran.stderr
