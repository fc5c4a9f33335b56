import functools
import http.server
import re
import shlex
import shutil
import subprocess
import threading
import tomllib
from importlib.metadata import version
from unittest import mock

import pytest
import yaml
from conftest import ROOT, run_firenb, write_video
from pages import PAGES, blocks, commands
from PIL import Image

from firenb.infer.cameras import Models, make_cameras
from firenb.outputs.settings import open_outputs


@pytest.fixture
def users_folder(tmp_path, monkeypatch, pixels, corpus):
    """The files that the examples mention."""
    monkeypatch.chdir(tmp_path)
    for name in ("yard.jpg", "cameras/a.jpg", "archive/2026/a.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(name)
    write_video("clip.mp4", [pixels] * 40)
    (config,) = blocks("toml", [ROOT / "docs/watching.md"])
    (tmp_path / "cameras.toml").write_text(config)
    for split in ("train", "val"):
        shutil.copytree(corpus.folder / "boxes/val", f"mine/{split}")
    shutil.copytree(ROOT / "tests/stored/format-1/evidence", "evidence")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / link).exists(), link


@pytest.mark.parametrize("page", ["outputs", "deploying"])
def test_the_outputs_in_the_docs_are_settings(page, monkeypatch):
    """Nothing is opened, since the addresses are not ours."""
    (config,) = map(tomllib.loads, blocks("toml", [ROOT / f"docs/{page}.md"]))
    for name in ("settings.Webhook", "settings.Evidence", "notify.Notifier", "mqtt.Mqtt"):
        monkeypatch.setattr(f"firenb.outputs.{name}", mock.Mock())
    assert make_cameras(["clip.mp4"], config, Models()) and len(open_outputs(config, {"yard": ["fire"]}, print)) > 1


def test_every_command_is_of_a_kind_that_a_test_runs():
    assert commands(None) == []


def test_the_citation_and_the_changelog_name_this_version():
    cited = yaml.safe_load((ROOT / "CITATION.cff").read_bytes())["version"]
    assert cited == version("firenb") == re.search(r"## (\S+)", (ROOT / "CHANGELOG.md").read_text("utf-8"))[1]


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(blocks("python"))))
def test_python_examples_run(number, users_folder):
    exec(blocks("python")[number], names := {})
    assert names["change"].event == "alarm" if "alarms" in names else names["detect"]("yard.jpg").width == 240


@pytest.mark.parametrize(
    "command", [*commands("quick"), *(pytest.param(each, marks=pytest.mark.slow) for each in commands("bench"))]
)
def test_commands_run(command, users_folder):
    ran = run_firenb(*shlex.split(command)[1:])
    assert (ran.returncode, ran.stderr) == (0, "")


@pytest.mark.slow
def test_the_commands_for_your_own_data_run_in_turn(users_folder):
    shutil.rmtree("mine/val")
    printed = ""
    for command in commands("own data"):
        ran = run_firenb(*shlex.split(command)[1:])
        assert ran.returncode == 0, ran.stderr
        printed += ran.stdout
    assert "boxes/mAP" in printed


@pytest.mark.slow
@pytest.mark.parametrize("command", commands("fetch"))
def test_fetch_commands_get_as_far_as_their_first_download(command, tmp_path):
    """The mirror is empty. `test_fetch.py` has one that serves pictures."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            ran = run_firenb(*shlex.split(command)[1:], "--mirror", f"http://127.0.0.1:{server.server_port}")
        finally:
            server.shutdown()
    assert ran.returncode == 1 and "Traceback" not in ran.stderr
    assert re.search("404 Client Error" if "onfire-weights" in command else "repository .* not found", ran.stderr)


@pytest.mark.parametrize("command", commands("make"))
def test_make_has_the_targets(command):
    """The slow tests are run by `make`, and run `make study` and `make docs`."""
    assert subprocess.run([*command.split(), "--dry-run"], cwd=ROOT, capture_output=True).returncode == 0


@pytest.mark.slow
def test_the_site_has_a_page_for_each_notebook_and_leaves_the_readme_alone():
    readme = (ROOT / "README.md").read_bytes()
    ran = subprocess.run(["make", "docs"], cwd=ROOT, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    for notebook in [*ROOT.glob("nbs/*.ipynb"), *ROOT.glob("nbs/[!.]*/*.ipynb")]:
        page = (ROOT / "_docs" / notebook.relative_to(ROOT / "nbs").with_suffix(".html")).read_text("utf-8")
        assert not re.search(r"<(script|link)[^>]*=.https?://", page), notebook
    tour = (ROOT / "_docs/index.html").read_text("utf-8")
    assert "three paths" in tour and 'blocks/conv.html"' in tour, "nbdev drops a first cell's text unless told not to"
    assert (ROOT / "README.md").read_bytes() == readme
