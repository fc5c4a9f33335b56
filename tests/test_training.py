import os
import re
import resource
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import lightning
import pytest
import timm
import torch
from safetensors.torch import save_file
from torchvision.models import shufflenet_v2_x0_5

import firenb
from firenb.data.augment.settings import Augment
from firenb.data.cache import cache_images
from firenb.data.regions import Regions
from firenb.data.samples import Splits
from firenb.experiments.profiles import PAPER
from firenb.losses.iou import register_box_loss
from firenb.train.fitting import fit
from firenb.train.recipe import Recipe
from firenb.train.runs import train

CLASSIFIER = Recipe("shufflenet-onfire", "boxes", ("fire",), size=64, epochs=3, batch=16)
DETECTOR = Recipe("yolov5s-lightweight", "boxes", size=128, epochs=3, batch=16, augment=Augment(mosaic=0.5))
LOGGED = replace(CLASSIFIER, log_steps=True)

KILLED_IN_EPOCH_2 = """
import os, signal, sys, pathlib, lightning
from firenb.data.augment.settings import Augment
from firenb.data.corpus import Corpus
from firenb.train.fitting import fit
from firenb.train.recipe import Recipe

class Kill(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 9:
            os.kill(os.getpid(), signal.SIGKILL)

fit(eval(sys.argv[1]), Corpus(sys.argv[2]).splits("boxes"), pathlib.Path(sys.argv[3]), callbacks=[Kill()])
"""


@pytest.fixture
def few(corpus):
    return Splits(corpus.read("boxes", "train")[:16], [])


def without_times(history):
    return [{name: value for name, value in row.items() if not name.endswith("_s")} for row in history]


@pytest.mark.parametrize("recipe", [LOGGED, DETECTOR], ids=["classifier", "detector"])
def test_a_killed_run_ends_as_an_unbroken_one(corpus, tmp_path, recipe):
    command = [sys.executable, "-c", KILLED_IN_EPOCH_2, repr(recipe), corpus.folder, tmp_path / "broken"]
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    assert subprocess.run(command, capture_output=True, env=os.environ | threads).returncode == -signal.SIGKILL
    (first_epoch,) = torch.load(tmp_path / "broken/checkpoint.ckpt")["progress"][0]

    resumed, unbroken = (fit(recipe, corpus.splits("boxes"), tmp_path / name) for name in ("broken", "unbroken"))
    assert resumed.history[0]["epoch_s"] == first_epoch["epoch_s"], "the first epoch was trained again"
    torch.testing.assert_close(
        without_times(resumed.history), without_times(unbroken.history), equal_nan=True, rtol=0, atol=0
    )
    torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=0, atol=0)
    assert resumed.steps == unbroken.steps and bool(resumed.steps) == bool(recipe.log_steps)


def test_the_logged_steps_make_up_each_epochs_loss(few, tmp_path):
    run = train(replace(LOGGED, batch=8), few, tmp_path)
    means = run.steps.sum(axis=1).to_numpy().reshape(3, 2).mean(1)
    assert means.tolist() == pytest.approx(run.history["loss"].tolist(), rel=1e-3)


def test_a_run_killed_after_its_last_epoch_is_not_trained_again(corpus, tmp_path):
    first, again = (fit(CLASSIFIER, corpus.splits("boxes"), tmp_path) for _ in range(2))
    assert [row["epoch_s"] for row in again.history] == [row["epoch_s"] for row in first.history]


def test_seeds_differ(corpus, tmp_path):
    short = replace(CLASSIFIER, epochs=1)
    runs = [fit(replace(short, seed=seed), corpus.splits("boxes"), tmp_path / str(seed)) for seed in (0, 1)]
    assert runs[0].history[0]["loss"] != runs[1].history[0]["loss"]


def test_a_detector_learns_scenes_and_its_export_scores_alike(corpus, tmp_path):
    run = train(replace(DETECTOR, epochs=20), corpus.splits("boxes"), tmp_path, precision="32-true")
    exported = run.scores("val", corpus.read("boxes", "val"))["scores"]["boxes/mAP"]["value"]
    assert exported > 0.5 and exported == pytest.approx(run.history["val/score"].max(), abs=0.01)
    assert firenb.load(run.folder).spec.thresholds == tuple(run.record["thresholds"].values())
    assert run.network().anchors.max() < 128, "the anchors were not fitted"


def test_other_data_is_another_run(corpus, tmp_path):
    samples, recipe = corpus.read("boxes", "train"), replace(CLASSIFIER, epochs=1)
    runs = [train(recipe, Splits(part, []), tmp_path) for part in (samples[:16], samples[16:32])]
    assert runs[0].folder != runs[1].folder and runs[0].record["thresholds"] == {"fire": 0.5}


def test_the_papers_protocol_trains_only_the_last_layers(corpus, tmp_path):
    trunk = shufflenet_v2_x0_5().state_dict()
    save_file(trunk, tmp_path / "trunk.safetensors")
    recipe = replace(PAPER.classifier, size=64, epochs=2, trunk=str(tmp_path / "trunk.safetensors"))
    weights = fit(recipe, Splits(corpus.read("boxes", "train"), []), tmp_path).weights
    changed = {name.split(".")[0] for name, value in trunk.items() if not torch.equal(value, weights[f"body.{name}"])}
    assert changed == {"conv5", "fc"} and weights["body.conv5.1.running_var"].max() < 1


def test_a_detector_refuses_pictures_without_boxes(corpus, tmp_path):
    with pytest.raises(ValueError, match="has no box labels"):
        fit(DETECTOR, corpus.splits("boxes+masks"), tmp_path)


def test_a_label_that_the_data_never_shows_is_refused(corpus, tmp_path):
    with pytest.raises(ValueError, match="no training picture shows 'fire'"):
        fit(DETECTOR, corpus.splits("lookout"), tmp_path)


def test_cached_features_train_as_the_whole_network_does(corpus, tmp_path):
    recipe, splits = replace(PAPER.classifier, size=64, epochs=2, rate=0.1, trunk=None), corpus.splits("boxes")
    cached = fit(recipe, splits, tmp_path / "cached", precision="32-true")
    with mock.patch("firenb.train.fitting.frozen_stages", return_value=0):
        whole = fit(recipe, splits, tmp_path / "whole", precision="32-true")
    torch.testing.assert_close(cached.weights, whole.weights, atol=1e-4, rtol=1e-3)
    assert [row["loss"] for row in cached.history] == pytest.approx([row["loss"] for row in whole.history], rel=1e-3)


def test_a_distilled_trunk_is_pruned_step_by_step(corpus, tmp_path):
    splits, short = corpus.splits("boxes"), replace(CLASSIFIER, epochs=1, pictures=32)
    with mock.patch("timm.create_model", return_value=timm.create_model("resnet10t")):
        trunk = train(replace(short, model="shufflenet-v07", imitate="resnet10t"), splits, tmp_path)
    assert trunk.record["data"]["train"] == 32
    with pytest.raises(FileNotFoundError):
        firenb.load(trunk.folder)

    def last_filters(**settings):
        recipe = replace(short, thaw=(("body.fc",),), start=trunk.folder.name, **settings)
        return fit(recipe, splits, tmp_path / recipe.key, tmp_path).weights["body.conv5.0.weight"]

    wide = trunk.network().body.conv5[0].weight.flatten(1).norm(dim=1)
    ranked, drawn = (each.flatten(1).norm(dim=1) for each in (last_filters(), last_filters(prune="random")))
    torch.testing.assert_close(ranked.sort().values, wide.sort().values[-64:])
    assert len(drawn) == 64 and drawn.sum() < ranked.sum()


def test_a_superpixel_model_learns_from_masks_and_finds_flames(corpus, tmp_path):
    regions = Regions(samples=600, count=30, window=32, surround=0.4)
    recipe = replace(CLASSIFIER, data="masks", size=96, epochs=5, rate=0.01, regions=regions)
    run = train(recipe, corpus.splits("masks"), tmp_path)
    scores = run.scores("masks", corpus.read("masks", "test"))["scores"]
    assert scores["mask/IoU"]["value"] > 0.5 and scores["regions/balanced"]["value"] > 0.8
    assert run.recipe == recipe and run.model().spec.window == 32


class Terminate(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.current_epoch == 1:
            signal.raise_signal(signal.SIGTERM)


def test_a_terminated_run_exits_as_terminated_and_goes_on_later(few, tmp_path):
    with pytest.raises(SystemExit) as stop:
        fit(recipe := replace(CLASSIFIER, batch=8), few, tmp_path, callbacks=[Terminate()])
    assert stop.value.code == 128 + signal.SIGTERM
    (first_epoch,) = torch.load(tmp_path / "checkpoint.ckpt")["progress"][0]
    assert fit(recipe, few, tmp_path).history[0]["epoch_s"] == first_epoch["epoch_s"]


def test_ctrl_c_stays_an_interrupt(few, tmp_path):
    class Interrupt(lightning.Callback):
        def on_train_batch_end(self, *_):
            raise KeyboardInterrupt

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        fit(CLASSIFIER, few, tmp_path, callbacks=[Interrupt()])
    assert signal.getsignal(signal.SIGINT) == handler


@pytest.mark.slow
def test_firenb_train_exits_with_143_on_sigterm(corpus, tmp_path):
    options = ["--model", "shufflenet-onfire", "--size", "32", "--epochs", "100000", "--out", tmp_path]
    command = [sys.executable, "-m", "firenb.cli", "train", corpus.folder / "boxes", "--names", "fire,smoke", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any("epoch=" in line for line in process.stderr)
        process.terminate()
        process.communicate()
    assert process.returncode == 143 and not list(tmp_path.glob("*/run.json"))


def test_a_failed_write_leaves_the_last_checkpoint(few, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class FillTheDisk(lightning.Callback):
        def on_train_epoch_start(self, trainer, _):
            if trainer.current_epoch == 1:
                resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))

    try:
        with pytest.raises(OSError, match="File too large"):
            fit(CLASSIFIER, few, tmp_path, callbacks=[FillTheDisk()])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.name for file in tmp_path.iterdir()] == ["checkpoint.ckpt"]
    assert len(torch.load(tmp_path / "checkpoint.ckpt")["progress"][0]) == 1


def test_a_damaged_checkpoint_is_named(few, tmp_path):
    (tmp_path / "checkpoint.ckpt").touch()
    with pytest.raises(ValueError, match="checkpoint.ckpt is damaged"):
        fit(CLASSIFIER, few, tmp_path)


def test_a_lone_process_trains_inside_a_slurm_job(few, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    assert len(fit(replace(CLASSIFIER, epochs=1), few, tmp_path).history) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_picture_cache_is_neither_mapped_nor_open_when_it_is_renamed(few):
    rename, held = Path.replace, []

    def spy(source, target):
        files = [str(each.resolve()) for each in Path("/proc/self/fd").iterdir()]
        held.append(source.name in "".join([Path("/proc/self/maps").read_text(), *files]))
        return rename(source, target)

    with mock.patch.object(Path, "replace", spy):
        cache_images(few.train, 17)
    assert held == [False]


@pytest.mark.skipif(sys.platform != "linux", reason="asks GNU's OpenMP")
@pytest.mark.parametrize(("policy", "spins"), [({}, False), ({"OMP_WAIT_POLICY": "ACTIVE"}, True)])
def test_waiting_threads_sleep_unless_the_user_says_otherwise(policy, spins):
    inherited = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    settings = inherited | policy | {"OMP_DISPLAY_ENV": "verbose"}
    ran = subprocess.run([sys.executable, "-c", "import firenb.losses.iou"], env=settings, capture_output=True)
    assert (int(re.search(rb"GOMP_SPINCOUNT = '(\d+)'", ran.stderr)[1]) > 0) == spins


def test_each_box_loss_trains_differently(few, tmp_path):
    register_box_loss("corners", lambda boxes, truth: (boxes - truth).abs().mean(-1))
    recipes = [replace(DETECTOR, size=64, epochs=1, box_loss=kind) for kind in (None, "ciou", "giou", "corners")]
    default, *losses = (fit(each, few, tmp_path / each.key).history[0]["loss/box"] for each in recipes)
    assert default == losses[0] and len(set(losses)) == 3
