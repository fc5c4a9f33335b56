"""No alarm is lost to a receiver, a disk or a pipe that fails."""

import contextlib
import json
import os
import queue
import shutil
import subprocess
import sys
import threading

import pytest
from cameras import REDNESS, Watcher, answer, jpeg, serving, view
from conftest import ROOT, write_video

from firenb.outputs import outbox as module
from firenb.outputs.outbox import Outbox
from firenb.outputs.webhook import post


def event(name, at=0):
    return {"event": name, "camera": "yard", "at": at}


def down(record):
    raise ConnectionError("down")


@contextlib.contextmanager
def receiver(status=lambda record: 204):
    """A webhook's URL, and a queue of the events that it has taken."""
    taken = queue.SimpleQueue()

    def take(request):
        record = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
        if (code := status(record)) == 204:
            taken.put(record)
        answer(request, status=code)

    with serving(do_POST=take) as address:
        yield f"http://{address}/hunter2", taken


def test_an_alarm_outlasts_any_outage_and_keeps_its_place(tmp_path):
    tries, taken = iter(range(300, -9, -1)), queue.SimpleQueue()
    box = Outbox(tmp_path, lambda record: down(record) if next(tries) > 0 else taken.put(record), [].append, [0])
    box.put(event("alarm")), box.put(event("clear"))
    assert [taken.get(timeout=60)["event"] for _ in range(2)] == ["alarm", "clear"] and not box.lost
    box.close()


def test_an_event_that_always_fails_holds_no_alarm_back(tmp_path):
    taken = queue.SimpleQueue()
    box = Outbox(tmp_path, lambda each: (taken.put if each["event"] == "alarm" else down)(each), [].append, [0.01])
    box.put(event("fault")), box.put(event("alarm"))
    assert taken.get(timeout=60)["event"] == "alarm" and event("fault") in box.close()


def test_a_full_outbox_gives_up_faults_before_alarms(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "MAX_EVENTS", 3)
    box = Outbox(tmp_path, down, (complaints := []).append)
    for at, name in enumerate(["alarm", "fault", "recovered", "clear", "alarm", "fault"]):
        box.put(event(name, at))
    assert [each["at"] for each in box.close()] == [0, 3, 4] and len(list(tmp_path.iterdir())) == 3
    assert box.lost == sum("the outbox is full" in each for each in complaints) == 3


def test_an_outbox_that_cannot_be_written_still_delivers(tmp_path):
    (tmp_path / "file").touch()
    box = Outbox(tmp_path / "file/outbox", (taken := []).append, (complaints := []).append)
    box.put(event("alarm"))
    assert box.flush(60) and not box.close() and taken == [event("alarm")] and "would not outlive" in complaints[0]


def test_a_format_1_outbox_is_delivered_beside_a_damaged_and_a_newer_file(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/format-1/outbox", tmp_path / "outbox")
    (stored,) = [json.loads(path.read_bytes())["event"] for path in folder.iterdir()]
    (folder / f"{1:020}.json").write_text('{"form'), (folder / f"{2:020}.json").write_text('{"format": 99}')
    box = Outbox(folder, (taken := []).append, (complaints := []).append)
    assert box.flush(60) and not box.close() and taken == [stored] and stored["label"] == "fire"
    assert len(complaints) == len(list(folder.iterdir())) == 2 and "upgrade" in complaints[1]


def test_an_alarm_that_is_too_large_goes_without_its_picture():
    with receiver(lambda record: 413 if "snapshot" in record else 204) as (url, taken):
        post(url, event("alarm") | {"snapshot": "..."})
    assert taken.get_nowait() == event("alarm")


def test_sigterm_names_what_a_hung_receiver_missed_and_a_restart_delivers_it(tmp_path):
    up = threading.Event()

    def hang(record):
        return 204 if up.is_set() else up.wait(120) and 503

    with serving(do_GET=lambda request: answer(request, jpeg(view(True)))) as camera, receiver(hang) as (url, taken):
        settings = f"webhook = '{url}'\noutbox = 'kept'\nwindow = 0.5\nheartbeat = 1\n"
        (config := tmp_path / "cameras.toml").write_text(f"{settings}cameras.yard.source = 'http://{camera}'")
        with Watcher("--config", config, status=1) as watcher:
            while (missed := watcher.next("yard"))["event"] != "alarm":
                pass
        assert f"the alarm of yard at {missed['at']} is undelivered" in watcher.text
        (stored,) = tmp_path.glob("kept/*/*")
        assert "hunter2" not in watcher.text + str(stored) + stored.read_text()
        up.set()
        with Watcher("--config", config):
            assert (late := taken.get(timeout=60)).pop("snapshot") and late == missed
            while (beat := taken.get(timeout=60))["event"] != "heartbeat" or not beat["alarms"]:
                pass
    assert beat["alarms"][0]["id"] > missed["id"] and (beat["width"], beat["height"]) == (64, 48)


@pytest.mark.parametrize("trouble", ["closed", "stuck", "full"])
def test_a_failing_standard_output_stops_no_webhook(trouble, tmp_path):
    video = write_video(tmp_path / "a.mp4", [view(number < 30) for number in range(150)])
    with contextlib.ExitStack() as stack:
        reader, out = (stack.enter_context(os.fdopen(*each, 0)) for each in zip(os.pipe(), ("rb", "wb"), strict=True))
        if trouble == "closed":
            reader.close()
        elif trouble == "stuck":
            os.set_blocking(out.fileno(), False)
            while out.write(bytes(4096)):
                pass
            os.set_blocking(out.fileno(), True)
        else:
            out = stack.enter_context(os.fdopen(os.open("/dev/full", os.O_WRONLY), "wb"))
        url, taken = stack.enter_context(receiver())
        command = [sys.executable, "-m", "firenb.cli", "watch", video, "--model", REDNESS, "--webhook", url]
        process = stack.enter_context(subprocess.Popen(command, stdout=out, stderr=subprocess.PIPE, text=True))
        stack.callback(process.kill)
        assert [taken.get(timeout=60)["event"] for _ in range(2)] == ["alarm", "clear"]
        if trouble == "stuck":
            process.terminate()
        assert "standard output missed 2 events" in process.communicate(timeout=60)[1] and process.returncode == 1
