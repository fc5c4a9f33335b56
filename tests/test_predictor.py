import copy
import subprocess
import sys

import cv2
import numpy as np
import onnx
import pytest
from conftest import write_video
from PIL import Image

import firenb
from firenb.data.scenes import make_blaze
from firenb.infer.predictor import shipped_models
from firenb.media.frames import read_frames


@pytest.fixture(scope="module", params=list(shipped_models()))
def detect(request):
    return firenb.load(request.param)


def test_both_papers_ship_a_model():
    assert {"shufflenet-onfire", "yolov5s-lightweight"} <= shipped_models().keys()


def test_paths_images_and_arrays_agree(detect, pixels, tmp_path):
    Image.fromarray(pixels).save(path := tmp_path / "a.png")
    flipped_twice = pixels[:, ::-1, ::-1].copy()[:, ::-1, ::-1]  # as from `bgr[..., ::-1]`
    inputs = [path, str(path), Image.fromarray(pixels), flipped_twice, np.asfortranarray(pixels)]
    expected = detect(pixels).to_dict()
    assert [detect(each).to_dict() | {"source": None} for each in inputs] == [expected] * len(inputs)


@pytest.mark.parametrize("shape", [(1, 1), (3, 2000), (2000, 3), (1500, 2000)])
def test_any_shape_has_a_result(detect, shape):
    result = detect(np.full((*shape, 3), 128, np.uint8), confidence=0)
    assert (result.height, result.width) == shape and 0 <= result.fire <= 1
    assert result.boxes is None or ((result.boxes >= 0) & (result.boxes <= shape[::-1] * 2)).all()
    assert result._repr_jpeg_().startswith(b"\xff\xd8")


def test_boxes_of_a_large_jpeg_are_in_its_own_pixels(pixels, tmp_path):
    detect, large = firenb.load("yolov5s-lightweight"), Image.fromarray(pixels).resize((3000, 2000), Image.BICUBIC)
    large.save(path := tmp_path / "large.jpg", quality=95)
    shrunk, whole = detect(path, confidence=0.001), detect(large, confidence=0.001)
    assert shrunk.picture.pixels.shape[1] < shrunk.width == 3000
    assert np.abs(shrunk.boxes[:5] - whole.boxes[0]).max(1).min() < 60


def test_inference_needs_no_torch_and_reports_nothing():
    program = """
import os, sys, numpy, firenb, firenb.cli
from firenb.infer.predictor import shipped_models
for name in shipped_models():
    firenb.load(name)(numpy.zeros((9, 9, 3), "uint8"))
print(os.environ["ORT_DISABLE_TELEMETRY"], {"torch", "nbdev", "fastcore", "pandas", "matplotlib"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], env={}, text=True).strip() == "1 set()"


def test_bad_models_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="shufflenet-onfire"):
        firenb.load("shuffle")
    (path := tmp_path / "model.onnx").write_text("not a model")
    with pytest.raises(ValueError, match="model.onnx is not an ONNX model"):
        firenb.load(path)
    foreign = onnx.load(shipped_models()["shufflenet-onfire"])
    del foreign.metadata_props[:]
    onnx.save(foreign, path)
    with pytest.raises(ValueError, match="not exported by firenb"):
        firenb.load(path)
    with pytest.raises(ValueError, match="lacks the provider Abacus"):
        firenb.load(providers=["Abacus"])


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize("provider", ["CANNExecutionProvider", ("CANNExecutionProvider", {})], ids=["name", "options"])
def test_a_provider_that_is_listed_but_does_not_load_is_an_error(monkeypatch, provider):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CANNExecutionProvider"])
    with pytest.raises(ValueError, match="could not start CANN"):
        firenb.load(providers=[provider])


@pytest.mark.parametrize("rotation", [0, 90])
def test_a_large_video_is_scaled_in_the_decoder_and_still_drawn_whole(rotation, tmp_path):
    upright, model = cv2.resize(make_blaze(3, 512).pixels, (1080, 1920) if rotation else (1920, 1080)), firenb.load()
    path = write_video(tmp_path / "clip.mp4", [np.rot90(upright, -rotation // 90)] * 2, rotation=rotation)
    result, whole = next(model.stream(path)), model(next(read_frames(path)).picture.pixels)
    assert result.picture.pixels.size < upright.size / 4 and result.draw().shape == upright.shape
    assert (result.height, result.width) == result.mask.shape == upright.shape[:2]
    assert result.fire == pytest.approx(whole.fire, abs=0.02) and result.has_fire
    np.testing.assert_allclose(result.boxes[0], whole.boxes[0], atol=20)
    assert (copy.deepcopy(result).draw() == result.draw()).all()
