"""The book's paths and links, and the check of stored outputs. `make test` runs that check on every notebook."""

import base64
import io
import itertools
import re
import subprocess
import sys

import nbformat
import pytest
import yaml
from conftest import ROOT
from PIL import Image
from run_notebooks import difference, same_text

NBS = ROOT / "nbs"
SIDEBAR = yaml.safe_load((NBS / "_quarto.yml").read_bytes())["website"]["sidebar"]["contents"]
PATHS = {part["section"]: part["contents"] for part in SIDEBAR if isinstance(part.get("contents"), list)}


def prose(notebook):
    return [cell.source for cell in nbformat.read(notebook, 4).cells if cell.cell_type == "markdown"]


def links(text, notebook):
    return [(notebook.parent / link).resolve() for link in re.findall(r"\]\((?!http)([^)#\s]+)", text)]


@pytest.mark.parametrize("name", PATHS)
def test_the_tour_and_the_next_links_follow_the_sites_paths(name):
    *lessons, study = PATHS[name]
    chapters, tour = [(NBS / chapter).resolve() for chapter in (*lessons, study["href"])], NBS / "index.ipynb"
    assert chapters in [links(line, tour) for line in prose(tour)[0].splitlines()]
    for chapter, following in itertools.pairwise(chapters):
        assert links(prose(chapter)[-1].partition("**Next:**")[2], chapter) == [following], chapter


def test_links_in_notebooks_lead_somewhere():
    for notebook in NBS.rglob("*.ipynb"):
        if ".ipynb_checkpoints" not in notebook.parts:
            assert [link for link in links("\n".join(prose(notebook)), notebook) if not link.exists()] == [], notebook


def test_rounding_is_no_difference():
    assert same_text("fire (0.97) at [ 99., 120.], 1.2e-05", "fire (0.98) at [100., 120.], 1.3e-05")
    for fresh in ("fire (0.90) in 155617", "no fire (0.97) in 155617", "fire (0.97) in 155618", "fire (nan) in 155617"):
        assert not same_text("fire (0.97) in 155617", fresh)


def test_a_picture_may_be_resized_but_not_changed(pixels):
    def displayed(image):
        image.save(buffer := io.BytesIO(), "PNG")
        return [{"data": {"image/png": base64.b64encode(buffer.getvalue()).decode(), "text/plain": str(image)}}]

    stored = displayed(image := Image.fromarray(pixels))
    assert difference(stored, displayed(image.resize((264, 176)))) is None
    image.paste("magenta", (20, 20, 35, 35))
    assert difference(stored, displayed(image)) == "gives another picture"
    assert difference(stored, displayed(image), varies=True) is None and difference(stored, [], varies=True)


def test_a_changed_library_makes_a_notebook_stale_until_it_is_refreshed(tmp_path):
    def run(*options):
        command = [sys.executable, ROOT / "tests/run_notebooks.py", notebook, "--workers", "1", *options]
        return subprocess.run(command, capture_output=True, text=True)

    cell = nbformat.v4.new_code_cell("import library\n\nlibrary.score")
    cell.outputs = [nbformat.v4.new_output("execute_result", {"text/plain": "0.9"})]
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), notebook := tmp_path / "chapter.ipynb")
    (tmp_path / "library.py").write_text("score = 0.5")
    assert (stale := run()).returncode == 1 and "-0.9\n+0.5" in stale.stdout
    assert run("--store").returncode == run().returncode == 0

    (tmp_path / "library.py").write_text("")
    assert (broken := run("--store")).returncode == 1 and "AttributeError" in broken.stdout
    assert nbformat.read(notebook, 4).cells[0].outputs[0].data["text/plain"] == "0.5"
