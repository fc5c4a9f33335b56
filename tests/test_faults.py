"""What `watch` could not see is a fault, and never calm."""

import av
import cv2
import numpy as np
import pytest
from cameras import REDNESS, RedSpots, view
from conftest import ROOT, records, run_firenb, write_video
from hypothesis import given
from hypothesis import strategies as st

import firenb
from firenb.infer.alarms import Rules
from firenb.infer.cameras import Camera
from firenb.infer.watching import watch
from firenb.media.files import redact

RNG = np.random.default_rng(0)
YARD = cv2.resize(RNG.integers(0, 200, (12, 20, 1), np.uint8), (192, 108), interpolation=cv2.INTER_NEAREST)


def told(source, model=None):
    return [(event.event, event.reason) for event in watch(source, model or firenb.load(REDNESS))]


@pytest.mark.parametrize(
    ("level", "noise", "expected"),
    [
        (8, 4, ("fault", "the picture is blank")),
        (120, 4, ("fault", "the picture is blank")),
        (YARD, 0, ("fault", "the picture is frozen")),
        (YARD, 3, ("clear", None)),
        (YARD / 8, 3, ("clear", None)),
    ],
    ids=["covered, dark", "covered, grey", "frozen", "still", "night"],
)
def test_only_a_view_that_can_be_seen_clears_an_alarm_though_a_clock_runs(level, noise, expected, tmp_path):
    frames = [view(True, 192, 108) for _ in range(6)]
    for number in range(44):
        grey = RNG.normal(level, noise, YARD.shape).clip(0, 255).astype(np.uint8)
        frames.append(cv2.putText(np.dstack([grey] * 3), f"12:00:{number // 2:02}", (4, 12), 0, 0.35, (255, 255, 255)))
    with av.open(video := tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", 2, {"g": "4", "qp": "24"}, width=192, height=108)
        for frame in [*map(av.VideoFrame.from_ndarray, frames), None]:
            container.mux(stream.encode(frame))
    camera = Camera("yard", str(video), Rules(hold=0.9))  # to this model, grey is half a fire
    assert told(camera) == [("alarm", None), expected]


@pytest.mark.parametrize("before", [1, 10])
def test_a_gap_in_a_recording_is_a_fault(before, tmp_path):
    times = [number / 5 + 600 * (number >= before) for number in range(20)]
    video = write_video(tmp_path / "a.mkv", [view(False) for _ in times], times)
    events = [each for each in told(video) if each[0] != "heartbeat"]
    assert events == [("fault", "no frames: the recording has a gap of 600 s"), ("recovered", None)]


def test_a_time_lapse_has_no_gaps(tmp_path):
    video = write_video(tmp_path / "a.mkv", [view(number > 1) for number in range(6)], range(0, 360, 60))
    assert [each for each, _ in told(video) if each != "heartbeat"] == ["alarm"]


def test_a_model_that_cannot_see_fire_has_to_be_asked_for(tmp_path):
    video, model = str(write_video(tmp_path / "a.mp4", [view(False) for _ in range(30)])), RedSpots(labels=("smoke",))
    with pytest.raises(ValueError, match=r"cannot see fire; to go on, set labels = \['smoke'\]"):
        told(video, model)
    assert told(Camera("yard", video, labels=["smoke"]), model) == []


def test_any_error_in_one_file_is_its_fault_alone(tmp_path):
    class Fussy(RedSpots):
        def __call__(self, pixels, min_probability=None):
            return super().__call__(pixels, min_probability) if pixels.shape[1] <= 64 else 1 / 0

    videos = [write_video(tmp_path / f"{wide}.mp4", [view(True, wide) for _ in range(30)]) for wide in (96, 64)]
    cameras = [Camera(each.name, str(each), must_change=False) for each in videos]
    assert told(cameras, Fussy()) == [("fault", "cannot be read: division by zero"), ("alarm", None)]


def test_each_camera_has_its_own_model_and_tiles(tmp_path):
    write_video(tmp_path / "a.mp4", [view(False) for _ in range(20)] + [view(True) for _ in range(30)])
    (tmp_path / "red.onnx").write_bytes(REDNESS.read_bytes())
    (tmp_path / "cameras.toml").write_text(
        "model = 'red.onnx'\nmust_change = false\n"
        "cameras.top = {source = 'a.mp4', tiles = 2}\n"
        f"cameras.own = {{source = 'a.mp4', model = '{ROOT / 'tests/stored/format-3/model.onnx'}'}}"
    )
    ran = run_firenb("watch", "--json", "--config", tmp_path / "cameras.toml")
    assert [(each["camera"], each["time"]) for each in records(ran.stdout)] == [("own", 1.8), ("top", 3.8)]


SHAPES = [
    "rtsp://a:{}@cam/1",
    "rtsp:/a:{}@cam",
    "rtsp//a:{}@cam",
    "a:{}@cam",
    "http://cam/v?psw={}",
    "http://cam?jwt={}",
]
SHAPES += ["cam/v?anything={}", "rtsps://cam:7441/{}", "rtsp:/cam/{}", "http://cam/a;x={}", "rtsp://{}@cam"]


@given(st.sampled_from(SHAPES), st.text("@/?#:=&;%[] \na1", max_size=4))
def test_a_secret_is_hidden_wherever_it_stands(shape, middle):
    shown = redact(shape.format(f"hun{middle}ter2"))
    assert "hun" not in shown and "ter2" not in shown


def test_a_mistyped_url_leaks_nothing_from_the_command_line_or_the_config(tmp_path):
    (tmp_path / "cameras.toml").write_text("cameras.yard.source = 'rtsp:/admin:hunter2@127.0.0.1'")
    sources = ["yard", "admin:hunter2@127.0.0.1", "127.0.0.1/video?psw=hunter2"]
    ran = run_firenb("watch", *sources, "--json", "--model", REDNESS, "--config", tmp_path / "cameras.toml")
    assert [each["event"] for each in records(ran.stdout)] == ["fault"] * 3 and "hunter2" not in ran.stdout + ran.stderr
