"""`firenb watch --mqtt` against Mosquitto, with TLS and passwords."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import threading

import pytest
from cameras import Watcher, answer, certificate, jpeg, serving, view
from conftest import ROOT
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

pytestmark = pytest.mark.slow
PATH = os.pathsep.join([str(ROOT / ".tools/sbin"), str(ROOT / ".tools/bin"), os.environ["PATH"]])


class Broker:
    """A Mosquitto that keeps nothing through a restart."""

    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        (self.certificate, key), self.config = certificate(folder), folder / "mosquitto.conf"
        subprocess.run(
            [shutil.which("mosquitto_passwd", path=PATH), "-c", "-b", folder / "users", "me", "p@ss/2"], check=True
        )
        lines = ["user root", f"listener {self.port} 127.0.0.1", f"password_file {folder / 'users'}"]
        self.config.write_text("\n".join([*lines, f"certfile {self.certificate}", f"keyfile {key}"]))

    def start(self):
        command = [shutil.which("mosquitto", path=PATH), "-c", self.config]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        assert any(line.rstrip().endswith("running") for line in self.process.stderr)

    def kill(self):
        self.process.kill()
        self.process.communicate()

    @contextlib.contextmanager
    def listening(self):
        """A function that waits until some of the yard's topics have these payloads, and gives all messages so far."""
        client, messages, changed = Client(CallbackAPIVersion.VERSION2), [], threading.Condition()

        def take(client, data, message):
            with changed:
                messages.append(message)
                changed.notify_all()

        def reaches(**states):
            wanted = {f"firenb/yard/{name}": state.encode() for name, state in states.items()}
            with changed:
                latest = changed.wait_for(lambda: wanted.items() <= {m.topic: m.payload for m in messages}.items(), 60)
                assert latest, [(each.topic, each.payload[:20]) for each in messages]
                return list(messages)

        client.on_message, client.on_connect = take, lambda *_: client.subscribe("#")
        client.username_pw_set("me", "p@ss/2")
        client.tls_set(self.certificate)
        client.connect("127.0.0.1", self.port)
        client.loop_start()
        yield reaches
        client.disconnect()


@pytest.fixture
def broker(tmp_path, monkeypatch):
    (broker := Broker(tmp_path)).start()
    monkeypatch.setenv("SSL_CERT_FILE", str(broker.certificate))
    yield broker
    broker.kill()


@pytest.fixture
def site(broker, tmp_path):
    """A camera whose view can be set, and a function that starts to watch it."""

    def show(request):
        answer(request, jpeg(view(start.burning)), 503 if start.burning is None else 200, Content_Type="image/jpeg")

    def start(password="p%40ss%2F2", status=0):
        url = f"mqtts://me:{password}@127.0.0.1:{broker.port}"
        return Watcher("--config", tmp_path / "site.toml", "--mqtt", url, status=status)

    start.burning = False
    with serving(do_GET=show) as address:
        rules = "window = 1\nclear_after = 1\ndead_after = 3"
        (tmp_path / "site.toml").write_text(f'{rules}\n[cameras.yard]\nsource = "http://{address}"')
        yield start


def read_until(watcher, text):
    while text not in (line := watcher.lines.get(timeout=60)):
        watcher.text += line


def check_discovery(messages):
    """What Home Assistant's pages on MQTT discovery, binary sensors and images ask for."""
    topics = {each.topic for each in messages}
    configs = {each.topic: json.loads(each.payload) for each in messages if "/config" in each.topic and each.payload}
    assert [each["name"] for each in configs.values()] and len({each["unique_id"] for each in configs.values()}) == 3
    for topic, config in configs.items():
        component = re.fullmatch(r"homeassistant/(binary_sensor|image)/[a-zA-Z0-9_-]+/[a-zA-Z0-9_-]+/config", topic)[1]
        own = {"image": {"image_topic", "content_type"}, "binary_sensor": {"state_topic", "device_class"}}[component]
        assert config.keys() == own | {"name", "unique_id", "device", "origin", "availability_topic"}
        assert config["device"]["identifiers"] and {config[key] for key in config if "topic" in key} <= topics


def test_a_broker_that_is_killed_during_an_alarm_is_told_everything_again(broker, site):
    with site(status=-9) as watcher:
        with broker.listening() as reaches:
            reaches(status="online", fire="OFF", problem="OFF", smoke="None")
            site.burning = True
            reaches(fire="ON")
        broker.kill()
        broker.start()
        with broker.listening() as reaches:
            reaches(status="online", fire="ON", problem="OFF")
        with broker.listening() as reaches:
            retained = [each for each in reaches(status="online", fire="ON", problem="OFF") if each.retain]
            check_discovery(retained)
            assert next(each for each in retained if each.topic == "firenb/yard/snapshot").payload[:2] == b"\xff\xd8"
            site.burning = False
            reaches(fire="OFF")
            site.burning = None
            messages = reaches(fire="None", problem="ON")
            assert "clear" in [json.loads(each.payload)["event"] for each in messages if each.topic.endswith("/event")]
            watcher.process.kill()
            reaches(status="offline")


def test_an_alarm_waits_for_the_right_password_and_is_not_left_standing(broker, site):
    site.burning = True
    with site("hunter2", status=1) as watcher:
        read_until(watcher, '"event": "alarm"')
    assert "Not authorized" in watcher.text and "is undelivered" in watcher.text and "hunter2" not in watcher.text
    site.burning = False
    with broker.listening() as reaches:
        with site():
            while "alarm" not in str([each.payload for each in reaches(fire="OFF") if each.topic.endswith("/event")]):
                threading.Event().wait(0.1)
        assert ("firenb/yard/fire", b"ON") in [(each.topic, each.payload) for each in reaches(status="offline")]


def test_a_certificate_that_is_not_trusted_is_named(site, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    with site() as watcher:
        read_until(watcher, "certificate verify failed")
