"""What users stored with an earlier release must still open. Never regenerate the files in `stored/`."""

import hashlib

import numpy as np
import pytest
from conftest import ROOT

import firenb
from firenb.train.runs import Run

FORMAT_1 = ROOT / "tests/stored/format-1"
WEIGHT_LAYOUTS = {
    "yolov5s": "a6bfc7fbb0dd",
    "yolov5s-ghost": "5b7475010386",
    "yolov5s-ghost-cbam": "3a03821dc934",
    "yolov5s-lightweight": "2cedd11e9c1e",
    "shufflenet-onfire": "048552d21e20",
}


def test_a_format_1_model_runs():
    """The network is sigmoid(2 × (red − blue)), with a threshold of 0.7."""
    result = firenb.load(FORMAT_1 / "model.onnx")(np.full((9, 9, 3), (255, 0, 0), np.uint8))
    assert result.fire == pytest.approx(1 / (1 + np.exp(-2)), abs=1e-5) and result.has_fire


def test_a_format_1_run_opens_under_its_old_name():
    run = Run(FORMAT_1 / "shufflenet-onfire-0a98d8a3-17bdd39a")
    assert run.folder.name.startswith(run.recipe.key) and len(run.history) == run.recipe.epochs == 40
    assert run.scores("photos")["scores"]["fire/balanced"]["value"] == pytest.approx(0.962, abs=1e-3)


@pytest.mark.parametrize("name", WEIGHT_LAYOUTS)
def test_stored_pytorch_weights_still_fit(name):
    layout = [(key, tuple(value.shape)) for key, value in firenb.build(name).state_dict().items()]
    assert hashlib.sha256(repr(layout).encode()).hexdigest()[:12] == WEIGHT_LAYOUTS[name]
