"""More than one machine, stood in for by two local processes."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from conftest import records, run_firenb, write_video
from distributed import LocalCluster
from safetensors.torch import save_file

import firenb
from firenb.experiments.profiles import PAPER
from firenb.train.runs import Run, train

pytestmark = pytest.mark.slow

TRAIN = """
import sys
from firenb.data.augment.settings import Augment
from firenb.data.corpus import Corpus
from firenb.train.recipe import Recipe
from firenb.train.runs import train

print(train(eval(sys.argv[1]), Corpus(sys.argv[2]).splits("boxes"), sys.argv[3], precision="32-true").folder)
"""


def torchrun(*arguments):
    """What two processes print. Each ends with the run's folder."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ran = subprocess.run(
        [*command, "--nproc-per-node", "2", *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | loopback,
        timeout=600,
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stdout.splitlines()


def test_two_processes_train_the_same_weights_as_one(corpus, tmp_path):
    """The thawed layers have no batch norm, which is the one thing that sees how a batch is shared out."""
    torch.manual_seed(0)
    network = firenb.build("shufflenet-onfire")
    torch.optim.swa_utils.update_bn([torch.rand(8, 3, 64, 64)], network)
    save_file(network.state_dict(), start := tmp_path / "start.safetensors")
    thaw = (("body.fc",), ("body.conv5.0", "body.fc"))
    recipe = replace(PAPER.classifier, size=64, epochs=2, rate=0.01, trunk=None, start=str(start), thaw=thaw)
    (script := tmp_path / "train.py").write_text(TRAIN)
    first, second = torchrun(script, repr(recipe), corpus.folder, tmp_path / "two")
    two, one = Run(first), train(recipe, corpus.splits("boxes"), tmp_path / "one", precision="32-true")
    assert first == second and (two.record["processes"], one.record["processes"]) == (2, 1)
    torch.testing.assert_close(two.network().state_dict(), one.network().state_dict(), atol=1e-5, rtol=1e-4)
    assert two.history["loss"].tolist() == pytest.approx(one.history["loss"].tolist(), rel=1e-3)
    assert not torch.allclose(two.network().body.fc.weight, network.body.fc.weight, atol=1e-3), "nothing was learnt"


def test_the_train_command_runs_under_torchrun(corpus, tmp_path):
    options = ["--all-layers", "--names", "fire,smoke", "--size", "96", "--epochs", "6", "--batch", "16"]
    two = Run(torchrun("-m", "firenb.cli", "train", corpus.folder / "boxes", *options, "--out", tmp_path / "two")[0])
    one = Run(run_firenb("train", corpus.folder / "boxes", *options, "--out", tmp_path / "one").stdout.strip())
    assert two.folder.name == one.folder.name and firenb.load(two.folder).spec.name == "ember"
    assert 0.5 < two.history["val/score"].max() == pytest.approx(one.history["val/score"].max(), abs=0.1)


def test_a_dask_cluster_scans_as_one_process_does(corpus, pixels, tmp_path):
    shutil.copytree(corpus.folder / "boxes/train/images", tmp_path / "archive")
    write_video(tmp_path / "archive/clip.mp4", [pixels] * 5)
    (tmp_path / "archive/broken.jpg").write_bytes(b"\xff\xd8\xff")
    command = ["detect", "archive", "missing.jpg", "--json", "--tiles", "2"]
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        spread = run_firenb(*command, "--cluster", cluster.scheduler_address, cwd=tmp_path)
    alone = run_firenb(*command, cwd=tmp_path)
    assert (spread.returncode, spread.stdout, spread.stderr) == (alone.returncode, alone.stdout, alone.stderr)
    assert alone.returncode == 1 and len(records(alone.stdout)) == 96 + 5 + 2
