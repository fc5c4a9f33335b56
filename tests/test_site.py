"""`firenb watch` at a site: evidence, webhooks and phones, and systemd."""

import base64
import json
import os
import re
import socket
import subprocess
import sys

import pytest
from cameras import REDNESS, Watcher, answer, jpeg, serving, view
from conftest import ROOT, records, run_firenb, write_video

from firenb.media.frames import read_frames
from firenb.media.images import read_image
from firenb.outputs.evidence import drop_oldest
from firenb.outputs.marks import saved_alarms


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """Calm for 4 s, burning for 4 s, and calm for 12 s."""
    path = tmp_path_factory.mktemp("clip") / "yard.mp4"
    return write_video(path, [view(40 <= number < 80) for number in range(200)])


def watch(folder, clip, config, *arguments):
    (folder / "site.toml").write_text(f'{config}\n[cameras."../yard #1"]\nsource = "{clip}"')
    return run_firenb("watch", "--json", "--model", REDNESS, "--config", folder / "site.toml", *arguments)


def test_an_alarm_keeps_its_frames_and_a_clip_around_it(clip, tmp_path):
    ran = watch(tmp_path, clip, 'out = "kept"\nclip_before = 4\nclip_after = 3')
    (log,), (alarm,) = tmp_path.glob("kept/events/*.jsonl"), saved_alarms(tmp_path / "kept")
    assert ran.returncode == 0 and records(log.read_text()) == [{"format": 1} | each for each in records(ran.stdout)]
    assert alarm.event == records(ran.stdout)[0] and alarm.event["event"] == "alarm"
    raw, annotated = (read_image(alarm.folder / name).pixels for name in ("frame.jpg", "annotated.jpg"))
    assert raw.shape == annotated.shape == (48, 64, 3) and raw[40:, :, 1].mean() < 40 < annotated[40:, :, 1].mean()
    frames = list(read_frames(alarm.folder / "clip.mp4"))
    assert frames[-1].time == pytest.approx(7, abs=0.25)
    assert [frames[each].picture.pixels[..., 0].mean() > 128 for each in (0, 20, -1)] == [False, True, False]
    assert (tmp_path / "kept").stat().st_mode & 0o077 == 0 and len([*tmp_path.glob("kept/views/*.jpg")]) == 1


def test_the_limit_drops_the_oldest_and_nothing_of_the_users(tmp_path):
    names = ["alarms/2027-01-01T090000.000-yard-1/clip.mp4", "events/2027-01-01.jsonl"]
    names += ["alarms/2027-01-02T090000.000-hall-2/clip.mp4", "events/2027-01-02.jsonl"]
    names += ["alarms/2026 holiday/clip.mp4", "events/notes.jsonl", "marks/fire/a.jpg"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"x" * 100)
    for limit, dropped in ((400, 0), (399, 1), (1, 2)):
        drop_oldest(tmp_path, limit)
        assert [name for name in names if (tmp_path / name).exists()] == names[dropped:]


def test_a_full_disk_stops_no_alarm(clip, tmp_path):
    """No file may grow, which fails a write as a full disk does."""
    command = ["prlimit", "--fsize=0", sys.executable, "-m", "firenb.cli", "watch", clip, "--model", REDNESS]
    ran = subprocess.run([*command, "--json", "--out", tmp_path], capture_output=True, text=True)
    assert [each["event"] for each in records(ran.stdout)] == ["alarm", "clear"]
    assert ran.returncode == 1 and ran.stderr.count("evidence is not being kept") == 1
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size]


def test_a_kill_leaves_the_first_part_of_the_clip_and_the_next_run_goes_on(clip, tmp_path):
    (tmp_path / "site.toml").write_text("clip_after = 300\nwindow = 1")
    with (
        serving(do_GET=lambda request: answer(request, jpeg(view(True)), Content_Type="image/jpeg")) as address,
        Watcher(f"http://{address}", "--config", tmp_path / "site.toml", "--out", tmp_path, status=-9) as watcher,
    ):
        while not [path for path in tmp_path.glob("events/*") if b'"alarm"' in path.read_bytes()]:
            with pytest.raises(subprocess.TimeoutExpired):
                watcher.process.wait(0.1)
        watcher.process.kill()
    (alarm,), (log,) = saved_alarms(tmp_path), tmp_path.glob("events/*")
    assert len(list(read_frames(alarm.folder / "clip.mp4"))) >= 3
    log.write_bytes(log.read_bytes() + b'{"cut o')
    assert watch(tmp_path, clip, "", "--out", tmp_path).returncode == 0 and len(saved_alarms(tmp_path)) == 2
    assert [json.loads(line)["event"] for line in log.read_text().splitlines()[-2:]] == ["alarm", "clear"]


def test_stored_evidence_opens():
    (alarm,) = saved_alarms(ROOT / "tests/stored/format-1/evidence")
    assert (alarm.event["label"], alarm.mark) == ("fire", False) and list(read_frames(alarm.folder / "clip.mp4"))


def test_each_receiver_gets_its_events_with_its_headers(clip, tmp_path):
    posts = {"/all": [], "/alarms": [], "/phone": []}

    def take(request):
        body = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
        posts[request.path].append((request.headers["Authorization"], body))
        answer(request, status=503 if request.path == "/phone" and len(posts["/phone"]) <= 2 else 200)

    with serving(do_POST=take) as address:
        chosen = f'{{url = "http://{address}/alarms", events = ["alarm"], headers.Authorization = "Bearer hunter2"}}'
        ran = watch(
            tmp_path, clip, f'webhook = ["http://{address}/all", {chosen}]', "--notify", f"json://{address}/phone"
        )
    assert ran.returncode == 0 and "is not delivered yet: json://..." in ran.stderr and address not in ran.stderr
    assert [(login, body["event"]) for login, body in posts["/all"]] == [(None, "alarm"), (None, "clear")]
    assert [(login, body["event"]) for login, body in posts["/alarms"]] == [("Bearer hunter2", "alarm")]
    refused, refused_without_picture, alarm, clear = (body for _, body in posts["/phone"])
    assert refused == alarm and not refused_without_picture["attachments"]
    assert (alarm["title"], clear["title"]) == ("Fire alarm: ../yard #1", "Fire alarm ended: ../yard #1")
    assert base64.b64decode(alarm["attachments"][0]["base64"]).startswith(b"\xff\xd8")


def test_systemd_hears_from_a_watcher_whose_camera_is_down(tmp_path, monkeypatch):
    (tmp_path / "site.toml").write_text("heartbeat = 0.3\ndead_after = 0.3")
    monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "notify"))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(os.environ["NOTIFY_SOCKET"])
        systemd.settimeout(60)
        with (
            serving(do_GET=lambda request: answer(request, status=503)) as address,
            Watcher(f"http://{address}", "--config", tmp_path / "site.toml"),
        ):
            assert [systemd.recv(99) for _ in range(4)] == [b"READY=1", *[b"WATCHDOG=1"] * 3]


def test_systemd_takes_the_unit(tmp_path):
    unit = (ROOT / "docs/firenb.service").read_text("utf-8")
    (tmp_path / "firenb.service").write_text(unit.replace("/opt/firenb", sys.prefix))
    ran = subprocess.run(["systemd-analyze", "verify", tmp_path / "firenb.service"], capture_output=True, text=True)
    assert ran.returncode == 0 and "firenb.service" not in ran.stderr, ran.stderr
    assert re.search(r"Type=notify\n.*WatchdogSec=", unit, re.DOTALL)
