import json
import os
import subprocess
from dataclasses import replace

import pytest
from conftest import run_firenb
from PIL import Image

import firenb
from firenb.bench.inference import bench
from firenb.bench.peers import peers_python
from firenb.bench.sweep import DEMO_JOBS, time_job
from firenb.data.scenes import make_blaze
from firenb.experiments.ember.peer import peer_file, peer_record
from firenb.experiments.ghost.runtimes import contenders
from firenb.experiments.profiles import DEMO
from firenb.experiments.study import Study

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["yolov5s", "yolov5s-lightweight"])
def test_mnn_computes_what_onnx_runtime_does(name):
    with contenders(name, 128, peers_python()) as calls:
        assert [calls["MNN"](), calls["MNN"]()] == pytest.approx([calls["ONNX Runtime"]()] * 2, rel=1e-2)


def test_ember_is_timed_beside_yolo26n_at_its_own_size():
    row = next(bench("ember", seconds=0.1))
    assert row["peer"] == "yolo26n, fp32" and row["peer_ms"] > 0 and row["peer_int8_ms"] > 0
    assert row["input"] == row["peer_input"]


def test_ultralytics_finds_in_the_yolo_layout_what_firenb_does(tmp_path):
    Image.fromarray(make_blaze(3, 320).pixels).save(tmp_path / "a.png")
    run_firenb("export", "ember", "yolo.onnx", "--layout", "yolo", cwd=tmp_path, check=True)
    program = "import ultralytics; print(ultralytics.YOLO('yolo.onnx')('a.png', conf=0.5, verbose=False)[0].to_json())"
    offline = os.environ | {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(tmp_path)}
    printed = subprocess.check_output(
        [peers_python(), "-c", program], cwd=tmp_path, env=offline | {"YOLO_VERBOSE": "false"}, text=True
    )
    theirs, ours = json.loads(printed[printed.index("[") :]), firenb.load()(tmp_path / "a.png")
    assert {each["name"] for each in theirs} == set(ours.labels)
    best = next(each for each in theirs if each["name"] == "fire")
    assert list(best["box"].values()) == pytest.approx(ours.boxes[ours.labels.index("fire")], abs=1)


def test_the_sweep_runs_ultralytics_in_both_ways():
    rows = list(time_job(DEMO_JOBS[0], ["yolo26n"]))
    assert [row["interface"] for row in rows] == ["Python", "command line"] and all(row["s"] > 0 for row in rows)


def test_yolo11n_trains_once_and_is_scored_as_our_models_are(corpus, tmp_path):
    study = Study("ember", out=tmp_path)
    study.corpus, study.profile = corpus, replace(DEMO, peer_size=64, peer_epochs=2)
    record = peer_record(study)
    assert len(record["history"]["val mAP"]) == 2 and record["sets"]["boxes"]["pictures"] == 24
    labels = sorted(peer_file(study).parent.glob("train/*.txt"))
    assert len(labels) == len(corpus.read("boxes+skies", "train")) and peer_record(study) == record
