import base64
import contextlib
import gc
import io
import json
import sys
import time
from itertools import islice
from unittest import mock

import pytest
from cameras import REDNESS, Watcher, jpeg, serving, view
from conftest import records, run_firenb, write_video
from PIL import Image

import firenb
from firenb.infer.alarms import Rules
from firenb.infer.cameras import Camera
from firenb.infer.monitor import Monitor
from firenb.infer.watching import watch

QUICK = Rules(window=0.5, clear_after=0.5)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """At 10 frames a second: a fire from 2 s to 6 s, and a blip followed by a dead picture."""
    folder = tmp_path_factory.mktemp("clips")
    write_video(folder / "fire.mp4", [view(20 <= number < 60) for number in range(180)])
    write_video(folder / "blip.mp4", [view(number == 10) * (number < 40) for number in range(80)])
    return folder


def test_files_give_repeatable_events_in_their_own_time(clips):
    ran = run_firenb("watch", "fire.mp4", "blip.mp4", "--json", "--model", REDNESS, cwd=clips)
    events = records(ran.stdout)
    assert (ran.returncode, ran.stderr) == (0, "")
    assert [(each["camera"], each["event"]) for each in events] == [
        ("fire.mp4", "alarm"),
        ("blip.mp4", "fault"),
        ("fire.mp4", "clear"),
    ]
    assert [each["time"] for each in events] == pytest.approx([3.8, 7, 15.9], abs=0.21)
    assert events[0].keys() >= {"source", "camera", "time", "at", "event", "label", "score", "xyxy"}
    with contextlib.chdir(clips):
        again = [event.to_dict() for event in watch(["fire.mp4", "blip.mp4"], firenb.load(REDNESS))]
    assert [each | {"at": ""} for each in again] == [each | {"at": ""} for each in events]


def test_a_file_that_cannot_be_watched_is_a_fault_and_stops_no_other(clips, tmp_path):
    (tmp_path / "still.jpg").write_bytes(jpeg(view(True)))
    ran = run_firenb("watch", "gone.mp4", "still.jpg", clips / "fire.mp4", "--model", REDNESS, cwd=tmp_path)
    gone, still, alarm, _ = ran.stdout.splitlines()
    assert ran.returncode == 1 and "No such file" in gone and "use detect" in still and "alarm fire" in alarm


def test_a_config_as_windows_saves_it_silences_a_zone(clips, tmp_path):
    text = f"[cameras.yard]\r\nsource = '{clips / 'fire.mp4'}'\r\nignore = [[0, 0, 1, 1]]\r\n"
    (tmp_path / "cameras.toml").write_text(text, "utf-8-sig")
    ran = run_firenb("watch", clips / "fire.mp4", "--config", tmp_path / "cameras.toml", "--model", REDNESS)
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, "", "")


def test_a_webhook_gets_each_event_once_and_a_snapshot(clips):
    posts = []

    def post(request):
        posts.append(json.loads(request.rfile.read(int(request.headers["Content-Length"]))))
        request.send_response(503 if len(posts) == 1 else 204)
        request.end_headers()

    with serving(do_POST=post) as address:
        ran = run_firenb("watch", clips / "fire.mp4", "--model", REDNESS, "--webhook", f"http://{address}/hook")
    assert ran.returncode == 0 and [each["event"] for each in posts] == ["alarm", "alarm", "clear"]
    assert Image.open(io.BytesIO(base64.b64decode(posts[1]["snapshot"]))).size == (64, 48)


@pytest.mark.parametrize("arguments", [["detect"], ["watch"], ["watch", "a.mp4", "--webhook"]])
def test_a_refused_url_is_shown_without_its_password(arguments):
    ran = run_firenb(*arguments, "ftp://admin:hunter2@127.0.0.1/a")
    assert ran.returncode and ran.stderr and "hunter2" not in ran.stdout + ran.stderr


def test_a_stream_survives_a_new_size_and_a_break_beside_a_refusing_camera(tmp_path):
    camera = {"up": True, "burning": True, "width": 64}

    def get(request):
        if request.headers["Authorization"] != "Basic " + base64.b64encode(b"admin:hunter2").decode():
            request.send_response(401)
            request.send_header("WWW-Authenticate", 'Basic realm="camera"')
            return request.end_headers()
        request.send_response(200)
        request.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        request.end_headers()
        with contextlib.suppress(ConnectionError):
            while camera["up"]:
                body = jpeg(view(camera["burning"], camera["width"]))
                head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(body)
                request.wfile.write(head + body + b"\r\n")
                time.sleep(0.04)
        return None

    with serving(do_GET=get) as address:
        (tmp_path / "cameras.toml").write_text(
            "window = 0.5\nclear_after = 0.5\ndead_after = 4\n"
            f"cameras.yard.source = 'http://admin:hunter2@{address}/video'\n"
            f"cameras.gate.source = 'http://admin:hunter3@{address}/video'\n"
        )
        with Watcher("--config", tmp_path / "cameras.toml") as watcher:
            assert watcher.next("yard")["event"] == "alarm"
            camera.update(burning=False, width=96)
            assert watcher.next("yard")["event"] == "clear"
            camera.update(up=False)
            assert watcher.next("yard")["event"] == "fault" and "401" in watcher.next("gate")["reason"]
            camera.update(up=True)
            assert watcher.next("yard")["event"] == "recovered"
    assert "hunter" not in watcher.text


def test_a_url_that_gives_one_picture_is_polled():
    def get(request):
        request.send_response(200)
        request.send_header("Content-Length", str(len(body := jpeg(view(True)))))
        request.end_headers()
        request.wfile.write(body)

    with serving(do_GET=get) as address:
        camera = Camera("door", f"http://{address}/snapshot.cgi", QUICK)
        with contextlib.closing(watch([camera], firenb.load(REDNESS))) as events:
            assert next(events).event == "alarm"


def test_a_webcam_is_read_as_bgr_and_released():
    with mock.patch("cv2.VideoCapture") as capture:
        capture.return_value.read.side_effect = lambda: time.sleep(0.02) or (True, view(True)[..., ::-1].copy())
        with contextlib.closing(watch([Camera("desk", "0", QUICK, heartbeat=2)], firenb.load(REDNESS))) as events:
            assert {event.event for event in islice(events, 2)} == {"alarm", "heartbeat"}
    capture.assert_called_once_with(0)
    capture.return_value.release.assert_called_once()


@pytest.mark.slow
def test_memory_stays_flat_over_100_000_frames():
    monitor, blocks, alarms = Monitor(Camera("yard", "yard.mp4"), firenb.load(REDNESS)), [], 0
    for number in range(100_000):
        alarms += sum(event.event == "alarm" for event in monitor.see(number / 5, view(number % 1000 < 50, 16, 16)))
        if number in (9_999, 99_999):
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert alarms == 100 and blocks[1] - blocks[0] < 500


def test_evaluate_scores_a_list_of_clips_and_refuses_one_that_it_cannot_read(clips, tmp_path):
    rows = ["name,fire,onset_s", f"{clips / 'fire.mp4'},1,2", f"{clips / 'blip.mp4'},1,0", f"{clips / 'fire.mp4'},0,"]
    (tmp_path / "clips.csv").write_text("\n".join(rows))
    ran = run_firenb("evaluate", "clips.csv", "--json", "--model", REDNESS, cwd=tmp_path)
    scores = {each["score"]: each["value"] for each in records(ran.stdout)}
    assert scores["calm clips with an alarm"] == 1 and scores["burning clips missed"] == 0.5
    assert scores["false alarms an hour"] == pytest.approx(3600 / (17.8 + 1.8))
    assert scores["median seconds to alarm"] == 1.8
    assert "fire at 3.8 s" in (tmp_path / "evaluation/clips.csv").read_text("utf-8-sig")
    (tmp_path / "clips.csv").write_text("name,fire\ngone.mp4,0")
    ran = run_firenb("evaluate", "clips.csv", "--model", REDNESS, cwd=tmp_path)
    assert (ran.returncode, ran.stdout) == (1, "") and "gone.mp4: No such file" in ran.stderr
