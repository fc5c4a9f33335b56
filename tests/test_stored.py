"""What users stored with an earlier release must still open. Never regenerate the files in `stored/`."""

import hashlib
import shutil

import numpy as np
import pytest
from conftest import ROOT

import firenb
from firenb.data.datasets import read_dataset
from firenb.measure.probes import changed_parts
from firenb.measure.records import read_probe
from firenb.train.runs import Run

FORMAT_1 = ROOT / "tests/stored/format-1"
WEIGHT_LAYOUTS = {
    "yolov5s": "a6bfc7fbb0dd",
    "yolov5s-ghost": "5b7475010386",
    "yolov5s-ghost-cbam": "3a03821dc934",
    "yolov5s-lightweight": "2cedd11e9c1e",
    "shufflenet-onfire": "048552d21e20",
    "nasnet-onfire": "cc0b13fb7bcf",
    "firenet": "aafcbe0b714f",
    "inception-v1-onfire": "8ed67fdbdde8",
    "inception-v3-onfire": "16f7e75429b5",
    "inception-v4-onfire": "554b6a7cafe2",
    "ember": "71cbc2b9f5e1",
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


def test_a_format_2_model_runs():
    """The same network, on a 32-pixel window around each of four superpixels."""
    frame = np.full((64, 64, 3), (0, 0, 255), np.uint8)
    frame[:, :32] = (255, 0, 0)
    result = firenb.load(ROOT / "tests/stored/format-2/model.onnx")(frame)
    assert result.has_fire and (result.mask == (frame[..., 0] > 0)).all()


def test_a_format_1_split_opens(tmp_path):
    for name in ("fire/a.jpg", "fire/b.jpg", "nofire/c.jpg"):
        (tmp_path / "mine" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "mine" / name).touch()
    train, test = read_dataset(shutil.copy(FORMAT_1 / "split.json", tmp_path)).whole().splits.values()
    assert [each.image.stem for each in train + test] == ["a", "b", "c"]
    assert train[0].scene == train[1].scene != test[0].scene


def test_a_format_3_model_runs():
    """It always gives a verdict, two like boxes that vote, and flames on the left."""
    result = firenb.load(ROOT / "tests/stored/format-3/model.onnx")(np.zeros((100, 100, 3), np.uint8))
    np.testing.assert_allclose(result.boxes, [[5, 0, 55, 50]], atol=1e-4)
    assert result.fire == pytest.approx(0.9) and result.mask[:, :50].all() and not result.mask[:, 50:].any()


def test_a_format_4_model_runs():
    """It takes any shape and always gives three boxes, against a threshold of 0.4. What is bright is flame."""
    frame = np.zeros((90, 160, 3), np.uint8)
    frame[:, :80] = 255
    for size, shape in ((None, (192, 320)), (640, (352, 640))):
        result = firenb.load(ROOT / "tests/stored/format-4/model.onnx", size=size)(frame)
        assert result.scores.tolist() == pytest.approx([0.9, 0.45]) and "flames" not in vars(result)
        assert result.flames.shape == shape and (result.mask == (frame[..., 0] > 0)).all()


def test_a_format_2_run_opens_with_its_probes_and_predictions():
    run = Run(ROOT / "tests/stored/format-2/yolov5s-lightweight-7077e1ee-ad50991a")
    stored = run.scores("boxes")
    assert run.folder.name.startswith(run.recipe.key) and "network" in read_probe(run.folder / "probe.json")
    assert changed_parts(stored["probe"], {"boxes/mAP": "2 +- 1e-05"}) == ["boxes/mAP"]
    assert run.predictions("boxes").scores()["boxes/mAP"] == stored["scores"]["boxes/mAP"]["value"] > 0
