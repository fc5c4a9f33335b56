import ast
import json
import re
from collections import Counter

import pytest
from conftest import ROOT

from firenb.infer.predictor import load, shipped_models
from firenb.measure.records import read_probe
from firenb.models.registry import NETWORKS
from firenb.train.runs import Run

LAYERS = ["media", "infer", "outputs", "data", "corpus", "blocks", "models", "losses", "measure", "export", "train"]
LAYERS += ["finetune", "report", "bench", "experiments", "commands"]


def imported(module):
    """The full names of all that a module imports, also inside its functions."""
    package = module.relative_to(ROOT).parent.parts
    for node in ast.walk(ast.parse(module.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else ()
            yield from ([*start, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names)


def test_imports_point_up_the_layers():
    for module in ROOT.glob("firenb/*/**/*.py"):
        layer = module.relative_to(ROOT).parts[1]
        used = {name[1] for name in imported(module) if name[0] == "firenb" and len(name) > 1}
        assert used <= set(LAYERS[: LAYERS.index(layer) + 1]), module


def test_training_names_no_network():
    for module in ROOT.glob("firenb/train/*.py"):
        assert {name[2] for name in imported(module) if name[:2] == ["firenb", "models"]} <= {"network", "registry"}
        constants = [node.value for node in ast.walk(ast.parse(module.read_bytes())) if isinstance(node, ast.Constant)]
        assert not NETWORKS.keys() & set(constants), module


def test_no_folder_has_more_than_16_notebooks():
    counts = Counter(
        notebook.parent for notebook in ROOT.glob("nbs/**/[!.]*.ipynb") if "-checkpoint" not in notebook.name
    )
    assert max(counts.values()) <= 16, counts.most_common(1)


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


@pytest.mark.parametrize("study", ["ghost-yolo", "onfire"])
def test_the_papers_committed_results_have_probes(study):
    """Without one, an edit would not be noticed. `firenb study --accept` adds them."""
    runs = ROOT / "reports" / study / "runs"
    records = [*runs.glob("*.json"), *runs.glob("*/scores/*.json")]
    records += [each.with_name("probe.json") for each in runs.glob("*/run.json")]
    assert records and [path for path in records if not read_probe(path)] == []
