import ast
import json
import re

import pytest
from conftest import ROOT

from firenb.infer.predictor import load, shipped_models
from firenb.train.runs import Run

LAYERS = ["media", "infer", "outputs", "data", "blocks", "models", "measure", "train", "report", "commands", "cli"]


def test_imports_point_up_the_layers():
    for module in ROOT.glob("firenb/*/*.py"):
        imports = [node for node in ast.walk(ast.parse(module.read_bytes())) if isinstance(node, ast.ImportFrom)]
        used = {node.module.split(".")[0] for node in imports if node.level == 2}
        used |= {node.module.split(".")[1] for node in imports if (node.module or "").startswith("firenb.")}
        assert used <= set(LAYERS[: LAYERS.index(module.parent.name) + 1]), module


def test_notebooks_are_small_and_show_no_local_paths():
    for notebook in ROOT.glob("nbs/**/[!.]*.ipynb"):
        if ".ipynb_checkpoints" not in notebook.parts:
            outputs = json.dumps([cell.get("outputs") for cell in json.loads(notebook.read_bytes())["cells"]])
            assert len(outputs) < 200_000 and not re.search(r"/tmp/|/home/|site-packages", outputs), notebook


@pytest.mark.parametrize("name", shipped_models())
def test_a_shipped_model_comes_from_a_committed_run(name):
    spec = load(name).spec
    (folder,) = ROOT.glob(f"reports/*/runs/{spec.origin['run']}")
    run = Run(folder)
    assert folder.name.startswith(run.recipe.key), "recipes must keep their keys, or stored runs are orphaned"
    assert spec.thresholds == tuple(run.record["thresholds"].values()) and len(run.history) == run.recipe.epochs
