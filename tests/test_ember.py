"""The default model, and fine-tuning it. Generated scenes prove the plumbing, not the accuracy."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

import firenb
from firenb.data.samples import Splits
from firenb.data.scenes import make_blaze, make_scene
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
    result = train(replace(SHORT, labels=("fire",), epochs=4), Splits(photos, photos), tmp_path).model()(pixels)
    assert result.has_fire and (result.has_smoke, result.boxes, result.mask) == (None, None, None)


def test_an_underexposed_fire_is_still_a_fire(ember):
    assert ember(make_blaze(3).pixels // 5).has_fire
    assert not ember(np.random.default_rng(0).integers(0, 12, (240, 320, 3), np.uint8)).has_fire
