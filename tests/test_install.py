import shutil
import subprocess
import sys
import venv

import pytest
from conftest import copy_checkout, records, write_video
from pages import commands
from PIL import Image

from firenb.infer.predictor import shipped_models

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by way of a source distribution, from a copy that holds only what git would."""
    source = copy_checkout(tmp_path_factory.mktemp("source"))
    subprocess.run([sys.executable, "-m", "build", source], check=True, capture_output=True)
    return next(source.glob("dist/*.whl"))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """Runs a program of a new environment that holds only the wheel, with what training and alerts need."""
    home = tmp_path_factory.mktemp("installed")
    venv.create(home / "env", with_pip=True)

    def run(program, *arguments):
        return subprocess.run([home / "env/bin" / program, *arguments], cwd=home, capture_output=True, text=True)

    ran = run("pip", "install", "--quiet", "--no-compile", f"{wheel}[train,alerts]")
    assert ran.returncode == 0, ran.stderr
    run.home = home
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
    if module.name.removeprefix("firenb.report.") not in ("explorer", "upload", "site", "zones"):  # the study extra
        importlib.import_module(module.name)
print(resource("data/index.csv").exists(), resource("nbs/study/onfire.ipynb").exists(), firenb.build("yolov5s").task)
"""
    ran = installed("python", "-c", program)
    assert ran.stdout.split() == ["True", "True", "detect"], ran.stderr


def test_the_study_asks_for_its_extra(installed):
    ran = installed("firenb", "study")
    assert ran.returncode == 1 and "[study]" in ran.stderr


def test_from_a_git_url_with_its_extra_the_study_runs_outside_a_checkout(installed, pixels, tmp_path):
    """This changes the environment, so it comes after the tests of the wheel."""
    source = copy_checkout(tmp_path)
    for arguments in ("init", "add --all", "-c user.name=test -c user.email=test@example.org commit -m all"):
        subprocess.run(["git", *arguments.split()], cwd=source, check=True, capture_output=True)
    Image.fromarray(pixels).save(installed.home / "a.jpg")
    for program, *arguments in (
        ("pip", "uninstall", "--yes", "firenb"),
        ("pip", "install", "--quiet", "--no-compile", f"firenb[study] @ git+file://localhost{source}"),
        ("firenb", "detect", "a.jpg"),
        ("firenb", "study", "ember"),
    ):
        ran = installed(program, *arguments)
        assert ran.returncode == 0, ran.stderr
    assert (installed.home / "reports/demo/ember/test.csv").exists()


def test_the_readme_installs_from_a_clone(installed, tmp_path):
    (command,) = commands("install")
    ran = subprocess.run(f"{installed.home}/env/bin/{command}", shell=True, cwd=copy_checkout(tmp_path))
    assert ran.returncode == 0 and installed("firenb", "--version").returncode == 0


def test_the_small_device_recipe_needs_no_torch(pixels, tmp_path):
    Image.fromarray(pixels).save(copy_checkout(tmp_path) / "yard.jpg")
    write_video(tmp_path / "clip.mp4", [pixels] * 40)
    for command in commands("small device"):
        ran = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stderr
    assert not list(tmp_path.glob("small/lib/*/site-packages/torch*"))
    subprocess.run(
        [tmp_path / "small/bin/python", "-c", "import firenb.outputs.mqtt, firenb.outputs.notify"], check=True
    )
    ran = subprocess.run("small/bin/firenb export ember a.onnx --fp32", shell=True, cwd=tmp_path, capture_output=True)
    assert ran.returncode == 1 and b"pip install '.[train]'" in ran.stderr
