"""An edit must never publish old numbers, and a harmless one must cost no training."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from unittest import mock

import lightning
import numpy as np
import pytest
import torch
from conftest import ROOT
from torch import nn

from firenb.blocks.cbam import ChannelAttention
from firenb.data.augment.settings import Augment
from firenb.data.regions import Regions
from firenb.experiments.gaps import compare
from firenb.experiments.study import Study
from firenb.measure.probes import StaleError, changed_parts
from firenb.measure.verdicts import verdict_scores
from firenb.models.network import Chain, PooledLinear
from firenb.models.registry import NETWORKS
from firenb.train.probes import probe_training
from firenb.train.recipe import Recipe
from firenb.train.runs import train

DETECTOR = Recipe("yolov5s-lightweight", "boxes", augment=Augment(mosaic=0.7))
CLASSIFIER = Recipe("shufflenet-v08", "boxes", ("fire",), optimiser="sgd", start="shufflenet-v07-01234567-89abcdef")
REGIONS = replace(CLASSIFIER, start=None, regions=Regions(window=64))
TINY = Recipe("tiny", "boxes", ("fire",), size=32, epochs=1, batch=48)

EDITS = {  # what is edited, its new value, the recipe that it touches, and a part that must notice
    "attention": ("firenb.blocks.cbam.ChannelAttention.forward", lambda self, x: x / 2, DETECTOR, "network"),
    "assignment": ("firenb.losses.tasks.CLASS_WEIGHT", 0.55, DETECTOR, "loss"),
    "blur": ("firenb.data.augment.batches.cv2.GaussianBlur", lambda pixels, *_: pixels, DETECTOR, "pictures"),
    "resizing": ("firenb.data.cache.resize", lambda pixels, *size: np.resize(pixels, (*size, 3)), DETECTOR, "pictures"),
    "mAP": ("firenb.measure.detections.RECALLS", np.linspace(0, 1, 11), DETECTOR, "validation"),
    "schedule": ("firenb.train.optimisers.math.cos", lambda angle: 1 - angle / 2, DETECTOR, "schedule"),
    "superpixels": ("firenb.data.regions.segment", lambda *_: np.indices((96, 96))[0] // 8, REGIONS, "pictures"),
    "pruning": (
        "firenb.blocks.pruning.filter_norms",
        lambda conv: conv.weight.abs().sum((1, 2, 3)),
        CLASSIFIER,
        "transfer",
    ),
}


@pytest.fixture(scope="module")
def probes():
    return {recipe: probe_training(recipe) for recipe in (DETECTOR, CLASSIFIER, REGIONS)}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_shows_in_the_probe(probes, edit):
    target, value, recipe, part = EDITS[edit]
    with mock.patch(target, value):
        assert part in changed_parts(probes[recipe], probe_training(recipe))


@pytest.mark.parametrize("edit", ["attention", "assignment", "mAP", "superpixels"])
def test_an_edit_leaves_other_runs_alone(probes, edit):
    with mock.patch(*EDITS[edit][:2]):
        assert changed_parts(probes[CLASSIFIER], probe_training(CLASSIFIER)) == []


def test_a_rewrite_that_only_rounds_otherwise_is_no_change(probes):
    def forward(self, x):
        return x / (1 + torch.exp(-self.mlp(self.peak(x)) - self.mlp(x.mean((2, 3), keepdim=True))))

    with mock.patch.object(ChannelAttention, "forward", forward):
        assert changed_parts(probes[DETECTOR], probe_training(DETECTOR)) == []


@pytest.mark.slow
def test_a_probe_holds_on_a_processor_without_vector_instructions(probes, tmp_path):
    program = "from test_stale import *; print(json.dumps([*map(probe_training, (DETECTOR, CLASSIFIER, REGIONS))]))"
    plain = {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41", "JSIMD_FORCENONE": "1"}
    plain |= {"OPENCV_CPU_DISABLE": "AVX2,AVX512-SKX", "FIRENB_CACHE": str(tmp_path)}
    theirs = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT / "tests", env=os.environ | plain)
    assert [*map(changed_parts, probes.values(), json.loads(theirs), strict=True)] == [[], [], []]


def tiny(activation, classes=1):
    return Chain({"conv": nn.Conv2d(3, 4, 3), "activation": activation(), "fc": PooledLinear(4, classes)})


def use(monkeypatch, activation):
    monkeypatch.setitem(NETWORKS, "tiny", partial(tiny, activation))


@pytest.fixture(scope="module")
def studied(corpus, tmp_path_factory):
    """A report folder with two tested seeds."""
    with pytest.MonkeyPatch.context() as patch:
        use(patch, nn.ReLU)
        study = Study("example", "standard", out=(out := tmp_path_factory.mktemp("out")))
        study.corpus = corpus
        for seed in (0, 1):
            study.test(study.run(replace(TINY, seed=seed)))
    return out


@pytest.fixture
def study(studied, corpus, tmp_path, monkeypatch):
    """Opens a study on a copy of that folder."""
    use(monkeypatch, nn.ReLU)
    out = shutil.copytree(studied, tmp_path / "out")

    def opened(**mode):
        study = Study("example", "standard", out=out, **mode)
        study.corpus = corpus
        return study

    return opened


def test_an_edited_network_is_refused_then_trained_again_and_the_earlier_run_is_kept(study, monkeypatch):
    first = study().run(TINY)
    use(monkeypatch, nn.Tanh)
    with pytest.raises(StaleError, match=rf"{first.folder.name} in .*\(network"):
        study(redraw=True).run(TINY)
    assert study().run(TINY).folder.name == study(redraw=True).run(TINY).folder.name == f"{first.folder.name}.2"

    use(monkeypatch, type("Renamed", (nn.ReLU,), {}))
    assert study().run(TINY).record == study(redraw=True).run(TINY).record == first.record


def test_force_trains_again_once_and_what_was_measured_on_the_earlier_run_is_not_used(study):
    def name_of(study):
        name = study.run(TINY).folder.name
        return study.measure("name", name, lambda: {"name": name})["name"]

    first, forced = name_of(study()), study(force=True)
    assert forced.run(TINY).folder.name == forced.run(TINY).folder.name == f"{first}.2"
    with pytest.raises(FileNotFoundError, match="nothing to redraw from"):
        name_of(study(redraw=True))
    assert name_of(study()) == f"{first}.2"


def test_an_edited_score_is_made_again_without_training(study):
    run = study().run(TINY)
    accuracy = study().test(run)["boxes"]["scores"]["fire/A"]["value"]

    def in_percent(*arguments):
        return (scores := verdict_scores(*arguments)) | {"A": 100 * scores["A"]}

    with mock.patch("firenb.measure.evaluation.verdict_scores", in_percent):
        with pytest.raises(StaleError, match=rf"{run.folder.name}/scores/boxes.json .*\(fire/A\)"):
            study(redraw=True).test(run)
        assert study().run(TINY).folder == run.folder
        assert study().test(run)["boxes"]["scores"]["fire/A"]["value"] == pytest.approx(100 * accuracy)


def test_other_thresholds_need_a_new_export_and_new_scores_but_no_training(study):
    first = study().run(TINY)
    with mock.patch("firenb.train.calibration.best_threshold", return_value=1e-9):
        with pytest.raises(StaleError, match=r"\(tuning\)"):
            study(redraw=True).run(TINY)
        run = study().run(TINY)
        assert (run.folder, run.record["finished"]) == (first.folder, first.record["finished"])
        assert run.model().spec.thresholds == (1e-9,) == tuple(run.record["thresholds"].values())
        with pytest.raises(StaleError, match="boxes.json"):
            study(redraw=True).test(run)
        assert study().test(run)["boxes"]["scores"]["fire/FPR"]["value"] == 1


def test_a_run_from_before_probes_is_reused_and_then_guarded(study, monkeypatch):
    ((run := study().run(TINY)).folder / "probe.json").unlink()
    assert study(redraw=True).run(TINY).folder == study().run(TINY).folder == run.folder
    use(monkeypatch, nn.Tanh)
    with pytest.raises(StaleError):
        study(redraw=True).run(TINY)
    assert study(accept=True).run(TINY).record == study(redraw=True).run(TINY).record == run.record


class Interrupt(lightning.Callback):
    def on_train_epoch_start(self, trainer, _):
        if trainer.current_epoch == 1:
            raise InterruptedError


def test_a_checkpoint_is_continued_by_the_same_code_and_by_no_other(corpus, tmp_path, monkeypatch):
    recipe, splits = replace(TINY, epochs=2), corpus.splits("boxes")
    for activation in (nn.ReLU, nn.Tanh):
        use(monkeypatch, activation)
        with pytest.raises(InterruptedError):
            train(recipe, splits, tmp_path, callbacks=[Interrupt()])
    _, second = sorted(tmp_path.iterdir())
    (first_epoch,) = torch.load(second / "weights/checkpoint.ckpt")["progress"][0]
    (second / "probe.json").unlink()  # as an earlier release left it
    run = train(recipe, splits, tmp_path)
    assert run.folder == second and run.history["epoch_s"][1] == pytest.approx(first_epoch["epoch_s"], rel=1e-4)


def test_a_paired_test_needs_no_weights_and_says_when_it_has_no_predictions(study):
    runs = {str(seed): study().run(replace(TINY, seed=seed)) for seed in (0, 1)}
    for run in runs.values():
        shutil.rmtree(run.folder / "weights")
    old, new = (run.scores("boxes")["scores"]["fire/A"]["value"] for run in runs.values())
    seeded = {name: [run] for name, run in runs.items()}
    (paired,) = compare(study(), seeded, "fire/A").to_dict("records")
    (runs["0"].folder / "scores/boxes.npz").unlink()
    (unpaired,) = compare(study(force=True), seeded, "fire/A").to_dict("records")
    assert paired["gain"] == unpaired["gain"] == round(new - old, 4)
    assert paired["paired"] and not unpaired["paired"] and "one seed" in paired["obstacles"]
    assert paired["high"] - paired["low"] < unpaired["high"] - unpaired["low"]
