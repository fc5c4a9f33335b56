import csv
import signal
import subprocess
import sys

import pytest
from conftest import records, run_firenb, write_video
from PIL import Image

import firenb
from firenb.media.frames import read_frames


@pytest.fixture
def folder(tmp_path, pixels):
    for name in ("north/a.jpg", "south/a.jpg", "=1+1.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / name)
    return tmp_path


def test_json_is_what_python_gives(folder):
    ran = run_firenb("detect", folder / "north/a.jpg", "--json", "--confidence", 0.001)
    (record,) = records(ran.stdout)
    assert (ran.returncode, ran.stderr) == (0, "")
    assert " ".join(record) == "source frame time width height fire has_fire smoke has_smoke boxes"
    assert record == firenb.load()(folder / "north/a.jpg", confidence=0.001).to_dict()
    assert record["boxes"][0].keys() == {"label", "score", "xyxy"}


def test_a_classifier_says_null_for_what_it_cannot_tell(folder):
    (record,) = records(run_firenb("detect", folder / "north", "--json", "--model", "shufflenet-onfire").stdout)
    assert [record[key] for key in ("smoke", "has_smoke", "boxes")] == [None] * 3 and record["has_fire"] is not None


def test_unreadable_files_are_named_and_the_rest_processed(folder):
    (folder / "cut.jpg").write_bytes((folder / "north/a.jpg").read_bytes()[:1500])
    (folder / "empty.jpg").touch()
    (folder / "page.jpg").write_text("<html></html>")
    (folder / "void").mkdir()
    ran = run_firenb("detect", "missing.jpg", "void", "*.gif", ".", "--json", cwd=folder)
    errors = {each["source"]: each["error"] for each in records(ran.stdout) if "error" in each}
    causes = {
        "missing.jpg": "No such file",
        "void": "no pictures",
        "*.gif": "No such file",
        "cut.jpg": "truncated",
        "empty.jpg": "empty",
        "page.jpg": "not a picture",
    }
    assert ran.returncode == 1 and errors.keys() == causes.keys() and len(records(ran.stdout)) == len(causes) + 3
    for source, cause in causes.items():
        assert cause in errors[source] and f"{source}: {errors[source]}" in ran.stderr


def test_out_keeps_inputs_and_tells_namesakes_apart(folder, pixels):
    write_video(folder / "clip.mp4", [pixels] * 3)
    before = {file: file.read_bytes() for file in folder.rglob("*.*")}
    assert run_firenb("detect", ".", "--out", "north", cwd=folder).returncode == 0
    assert before == {file: file.read_bytes() for file in before}
    with (folder / "north/results.csv").open(encoding="utf-8-sig") as file:
        outputs = {row["source"]: row["output"] for row in csv.DictReader(file)}
    assert outputs == {
        "./=1+1.png": "./=1+1.jpg",
        "clip.mp4": "clip.mp4",
        "north/a.jpg": "a-2.jpg",
        "south/a.jpg": "a-3.jpg",
    }
    assert len(list(read_frames(folder / "north/clip.mp4"))) == 3


def test_odd_names_stay_on_one_line(folder):
    for name in ("two\nlines\x1b[31m.jpg", "latin-\udce9.jpg"):
        (folder / "north" / name).write_bytes((folder / "south/a.jpg").read_bytes())
    ran = run_firenb("detect", folder / "north", "--out", folder / "out")
    assert ran.returncode == 0 and len(ran.stdout.splitlines()) == 3 and "\x1b" not in ran.stdout


@pytest.mark.parametrize(
    "arguments",
    [
        "detect",
        "detect a.jpg --model nothing",
        "detect a.jpg --threads 0",
        "study --profile nothing",
        "study nothing",
        "data fetch nothing",
        "bench --model nothing",
    ],
)
def test_wrong_usage_exits_with_2(arguments, tmp_path):
    ran = run_firenb(*arguments.split(), cwd=tmp_path)
    assert (ran.returncode, ran.stdout) == (2, "") and "Traceback" not in ran.stderr


def test_a_second_run_does_not_judge_its_own_copies(folder):
    first, second = (run_firenb("detect", ".", "--out", "north", cwd=folder) for _ in range(2))
    assert first.stdout == second.stdout and "skipped 6 annotated copies and masks" in second.stderr


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_a_stopped_run_leaves_a_video_that_plays_and_copies_that_are_known(folder, pixels, stop):
    write_video(folder / "clip.mp4", [pixels[::4, ::4]] * 1000)  # more JSON than a pipe holds, so it cannot end early
    command = [sys.executable, "-m", "firenb.cli", "detect", ".", "--out", "out", "--json"]
    heed = None if stop == signal.SIGKILL else lambda: signal.signal(stop, signal.SIG_DFL)  # even under nohup
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True, preexec_fn=heed) as process:
        next(line for line in process.stdout if '"frame": 5' in line)
        process.send_signal(stop)
        process.stdout.read()
    if stop != signal.SIGKILL:
        with (folder / "out/results.csv").open(encoding="utf-8-sig") as file:
            *rows, last = (row for row in csv.DictReader(file) if row["source"] == "clip.mp4")
        assert process.returncode == 128 + stop and f"stopped here by {stop.name}" in last["error"]
        assert 5 < len(rows) == len(list(read_frames(folder / "out/clip.mp4"))) < 1000
    (folder / "clip.mp4").unlink()
    again = run_firenb("detect", ".", "--out", "out", cwd=folder)
    assert again.returncode == 0 and len(again.stdout.splitlines()) == 3


def test_a_name_outside_the_terminals_encoding_is_escaped(folder):
    (folder / "north/a.jpg").rename(folder / "north/火.jpg")
    ran = run_firenb("detect", folder / "north", env={"PYTHONIOENCODING": "cp1252"})
    assert ran.returncode == 0 and "\\u706b.jpg" in ran.stdout


@pytest.mark.parametrize("options", [["--fp16"], ["--int8", "pictures"]], ids=["fp16", "int8"])
def test_export_in_lower_precision(tmp_path, pixels, options):
    (tmp_path / "pictures").mkdir()
    Image.fromarray(pixels).save(tmp_path / "pictures/a.png")
    ran = run_firenb("export", "shufflenet-onfire", "small.onnx", *options, cwd=tmp_path)
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, "", "")
    small, full = firenb.load(tmp_path / "small.onnx"), firenb.load("shufflenet-onfire")
    assert small.path.stat().st_size < full.path.stat().st_size
    assert small(pixels).fire == pytest.approx(full(pixels).fire, abs=0.1)
