"""`firenb train` by default: it learns a site's mistakes, and keeps the rest."""

import shutil

import numpy as np
import pytest
from conftest import ROOT, run_firenb
from PIL import Image

import firenb
from firenb.data.scenes import make_blaze
from firenb.finetune import tuning
from firenb.finetune.memory import read_memory


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A run on two datasets that have only false alarms: generated flames, which Ember takes for real ones."""
    folder = tmp_path_factory.mktemp("site")
    for seed, name in ((3, "yard"), (4, "hall")):
        (folder / name / "nofire").mkdir(parents=True)
        Image.fromarray(make_blaze(seed, 160).pixels).save(folder / name / "nofire/a.png")
    ran = run_firenb("train", "yard", "hall", "--epochs", 6, cwd=folder)
    assert ran.returncode == 0, ran.stderr
    return [*folder.glob("*/nofire/a.png")], folder / ran.stdout.strip(), ran.stderr


def test_false_alarms_alone_stop_and_every_label_and_head_stays(site):
    (pictures, run, printed), ember = site, firenb.load()
    tuned = firenb.load(run)
    for picture in pictures:
        before, after = ember(picture), tuned(picture)
        assert before.has_fire and not after.has_fire and after.smoke is not None
        assert np.array_equal(before.flames, after.flames)
    assert tuned.spec.thresholds == ember.spec.thresholds and tuned.spec.origin["precision"] == "int8"
    assert "training pictures: fire false alarms 2 -> 0, of 2" in printed
    assert "smoke threshold: {0:.2f} -> {0:.2f}".format(ember.spec.thresholds[1]) in printed


@pytest.mark.slow
def test_a_copy_in_float16_keeps_what_was_learnt(site, tmp_path):
    pictures, run, _ = site
    run_firenb("export", run, tmp_path / "a.onnx", "--fp16", check=True)
    assert not any(firenb.load(tmp_path / "a.onnx")(picture).has_fire for picture in pictures)


def test_real_fires_that_are_filed_as_false_alarms_are_not_unlearnt(monkeypatch):
    monkeypatch.setattr(tuning, "CAUTIONS", (0.01,))
    memory = read_memory(ember := firenb.load())
    fires = memory.only(memory.present & (memory.label == 0))
    with pytest.raises(ValueError, match="without forgetting"):
        tuning.safe_adapter(fires._replace(present=~fires.present), memory, ember.spec, epochs=2)


def test_missed_smoke_is_learnt_and_fire_is_not_lost():
    memory = read_memory(ember := firenb.load())
    margins = tuning.margins(memory, ember.spec).numpy()
    missed = np.flatnonzero(memory.present & (memory.label == 1) & (margins < 0))[:10]
    site = memory.only(np.isin(np.arange(len(margins)), missed))
    adapter, remembered = tuning.safe_adapter(site, memory, ember.spec, epochs=6)
    assert (tuning.margins(site, ember.spec, adapter(site)) > 0).sum() >= 8
    assert remembered[0]["label"] == "fire" and remembered[0]["after"] >= 0.99 * remembered[0]["before"]


def test_a_memory_is_refused_for_other_weights(tmp_path):
    shutil.copy(ROOT / "tests/stored/format-4/model.onnx", tmp_path / "other.onnx")
    shutil.copy(ROOT / "firenb/weights/ember.memory.npz", tmp_path / "other.memory.npz")
    with pytest.raises(ValueError, match="made for other weights"):
        read_memory(firenb.load(tmp_path / "other.onnx"))
