"""The default model, and fine-tuning it. Generated scenes prove the plumbing, not the accuracy."""

import pickle
from dataclasses import replace

import cv2
import lightning
import numpy as np
import pytest
import torch
from PIL import Image

import firenb
from firenb.data.samples import Splits
from firenb.data.scenes import make_blaze, make_scene
from firenb.infer.boxes import pairwise_iou
from firenb.infer.predictor import shipped_models
from firenb.models.ember import Ember
from firenb.train.fitting import fit
from firenb.train.recipe import Recipe
from firenb.train.runs import train
from firenb.train.transfer import read_weights

SHORT = replace(Recipe("ember", "", **Ember.defaults()), size=96, epochs=1)


@pytest.fixture(scope="module")
def ember():
    return firenb.load()


def test_the_default_is_ember_and_is_small(ember):
    assert ember.spec.name == "ember" and ember.path.stat().st_size <= 6e6
    assert sum(file.stat().st_size for file in shipped_models()["ember"].parent.iterdir()) < 25e6


@pytest.mark.parametrize("size", [(256, 256), (1920, 1080), (300, 900), (97, 61)])
def test_any_shape_gives_the_flame_in_its_place(ember, size):
    scene = make_blaze(3, 512)
    result = ember(cv2.resize(scene.pixels, size))
    truth = cv2.resize(scene.mask.astype(np.uint8), size) > 0
    rows, columns = np.nonzero(truth)
    left, top, right, bottom = result.boxes[result.labels.index("fire")]
    assert result.has_fire and left < columns.mean() < right and top < rows.mean() < bottom
    for each in (result, result.snapped()):
        assert each.mask.shape == truth.shape and (each.mask & truth).sum() / (each.mask | truth).sum() > 0.5


@pytest.mark.parametrize("tiles", [1, 3])
@pytest.mark.parametrize("shape", [(1, 1), (2, 700), (240, 320)])
def test_a_yes_has_a_box_and_a_no_has_none(tiles, shape):
    model = firenb.load(tiles=tiles)
    for seed in range(6):
        pixels = cv2.resize((make_blaze if seed % 2 else make_scene)(seed, 256).pixels, shape[::-1])
        result, lenient = model(pixels), model(pixels, confidence=0.001)
        assert {label for label, yes in result.verdicts.items() if yes} == set(result.labels)
        assert result.has_fire or not result.mask.any()
        assert lenient.probabilities == result.probabilities
        assert all(
            np.isclose(lenient.boxes, box, atol=1e-2).all(1).any() for box in result.boxes[result.scores >= 0.001]
        )


def test_fine_tuning_for_smoke_alone_starts_from_the_smoke_weights(corpus, tmp_path):
    recipe = replace(SHORT, labels=("smoke",), rate=0)
    weights, shipped = fit(recipe, corpus.splits("lookout"), tmp_path).weights, read_weights("ember", tmp_path)
    for name in ("scores.1.weight", "scene.bias", "mix"):
        torch.testing.assert_close(weights[name], shipped[name][1:])


def test_class_folders_give_a_verdict_and_nothing_stale(corpus, pixels, tmp_path):
    photos = corpus.read("photos", "val")
    result = train(replace(SHORT, labels=("fire",), epochs=16), Splits(photos, photos), tmp_path).model()(pixels)
    assert result.has_fire and (result.has_smoke, result.boxes, result.mask) == (None, None, None)


@pytest.mark.parametrize(("size", "seen"), [(160, (96, 160)), (None, (192, 320)), (640, (352, 640))])
def test_size_is_the_longest_side_and_boxes_stay_in_place(size, seen):
    scene, frame = make_blaze(3, 360), np.zeros((360, 640, 3), np.uint8)
    frame[:, 280:] = scene.pixels
    result = firenb.load(size=size)(frame)
    truth = np.multiply(scene.boxes[0][1:], 360) + [280, 0, 280, 0]
    assert pairwise_iou(result.boxes[result.labels.index("fire"), None], truth[None]) > 0.4
    assert result.flames.shape == (seen[0] // 2, seen[1] // 2)


def test_a_size_that_a_model_cannot_take_is_refused():
    with pytest.raises(ValueError, match="from 160 to 640"):
        firenb.load(size=2000)
    with pytest.raises(ValueError, match="takes no other size"):
        firenb.load("shufflenet-onfire", size=320)


def test_a_small_flame_is_shown_beside_a_large_one_and_every_box_reaches_the_threshold(ember):
    frame = np.zeros((320, 640, 3), np.uint8)
    frame[:, :320], frame[200:, 500:620] = make_blaze(3, 320).pixels, make_blaze(5, 120).pixels
    result = ember(frame)
    fires = np.array(result.labels) == "fire"
    assert {True, False} == {*(result.boxes[fires, 0] > 480)}
    assert result.scores[fires].max() == result.fire and result.scores[fires].min() >= ember.spec.thresholds[0]


def test_the_mask_is_made_on_demand_from_the_pixels_as_they_were(ember):
    frame = make_blaze(3).pixels
    expected, result = ember(frame).mask, ember(frame)
    assert "flames" not in vars(result)
    frame[:] = 0  # as a camera loop reuses its buffer
    assert expected.any() and (pickle.loads(pickle.dumps(result)).mask == expected).all()


def test_a_large_still_gets_a_close_up(ember, tmp_path):
    frame = np.zeros((1080, 1920, 3), np.uint8)
    frame[700:828, 1400:1528] = make_blaze(3, 128).pixels
    Image.fromarray(frame).save(tmp_path / "yard.png")
    whole, closer, (streamed,) = (
        ember(frame, 0.001),
        ember(tmp_path / "yard.png", 0.001),
        ember.stream(tmp_path / "yard.png"),
    )
    assert closer.fire > whole.fire and closer.smoke == whole.smoke and streamed.fire == closer.fire
    assert (closer.boxes[0, :2] > (1390, 690)).all() and (closer.boxes[0, 2:] < (1540, 840)).all()


def test_a_run_that_mines_resumes_as_if_unbroken(corpus, tmp_path):
    class Stop(lightning.Callback):
        def on_train_epoch_start(self, trainer, _):
            if trainer.current_epoch == 1:
                raise InterruptedError

    recipe = replace(SHORT, epochs=2, size=64, mining=0.3, augment=replace(SHORT.augment, sides=(64, 96), crop=0.3))
    splits = Splits(corpus.read("fires+calm", "val"), [])
    with pytest.raises(InterruptedError):
        fit(recipe, splits, tmp_path / "broken", callbacks=[Stop()])
    resumed, unbroken = (fit(recipe, splits, tmp_path / name).weights for name in ("broken", "unbroken"))
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)


def test_an_underexposed_fire_is_still_a_fire(ember):
    assert ember(make_blaze(3).pixels // 5).has_fire
    assert not ember(np.random.default_rng(0).integers(0, 12, (240, 320, 3), np.uint8)).has_fire
