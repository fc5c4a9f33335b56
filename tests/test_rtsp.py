"""`firenb watch` against a real RTSP server on loopback."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import threading
import time

import av
import pytest
from cameras import Watcher, certificate, view
from conftest import ROOT

from firenb.bench.cameras import bench_watch
from firenb.media.files import redact

pytestmark = pytest.mark.slow

SERVER = """
rtspAddress: 127.0.0.1:{port}
rtspTransports: [tcp]
rtmp: false
hls: false
webrtc: false
srt: false
authInternalUsers:
  - {{user: admin, pass: hunter2, permissions: [{{action: publish}}, {{action: read}}]}}
paths:
  yard:
"""


def publish(url, burning, width, stop):
    while not stop.wait(0.1):
        with contextlib.suppress(av.FFmpegError), av.open(url, "w", "rtsp", {"rtsp_transport": "tcp"}) as container:
            options = {"preset": "ultrafast", "tune": "zerolatency", "g": "15"}
            stream = container.add_stream("libx264", 15, options, width=width, height=48)
            while not stop.wait(1 / 15):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(view(burning, width))))


@contextlib.contextmanager
def camera(folder, url, burning, width):
    """A server and what feeds it. On leaving, the server is killed."""
    program = shutil.which("mediamtx", path=f"{ROOT / '.tools/bin'}{os.pathsep}{os.environ['PATH']}")
    with subprocess.Popen([program, "server.yml"], cwd=folder, stdout=subprocess.DEVNULL) as server:
        feeder = threading.Thread(target=publish, args=(url, burning, width, stop := threading.Event()))
        feeder.start()
        try:
            yield server
        finally:
            server.kill()
            stop.set()
            feeder.join()


def test_a_server_that_is_killed_restarted_and_stalled(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"rtsp://admin:hunter2@127.0.0.1:{port}/yard"
    (tmp_path / "server.yml").write_text(SERVER.format(port=port))
    (tmp_path / "cameras.toml").write_text(f"clear_after = 1\ncameras.yard.source = '{url}'")

    def expect(*names):
        assert tuple(watcher.next("yard")["event"] for _ in names) == names, watcher.text

    with Watcher("--config", tmp_path / "cameras.toml") as watcher:
        expect("fault")
        with camera(tmp_path, url, burning=True, width=64):
            expect("recovered", "alarm")
        expect("fault")
        with camera(tmp_path, url, burning=False, width=96) as server:
            expect("recovered", "clear")
            server.send_signal(signal.SIGSTOP)  # the connection stays open, and silent
            expect("fault")
            time.sleep(1)
            server.send_signal(signal.SIGCONT)
            expect("recovered")
    assert "hunter2" not in watcher.text


def test_rtsps_trusts_ssl_cert_file_and_passes_over_http_proxy(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        port, secure = one.getsockname()[1], other.getsockname()[1]
    trusted, key = certificate(tmp_path)
    tls = f"rtspEncryption: optional\nrtspsAddress: 127.0.0.1:{secure}\nrtspServerCert: {trusted}\nrtspServerKey: {key}"
    (tmp_path / "server.yml").write_text(tls + SERVER.format(port=port))
    url = f"rtsps://admin:hunter2@localhost:{secure}/yard"
    with camera(tmp_path, f"rtsp://admin:hunter2@127.0.0.1:{port}/yard", True, 64), socket.socket() as dead_proxy:
        with Watcher(url) as watcher:
            assert "SSL_CERT_FILE" in watcher.next(redact(url))["reason"]
        dead_proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{dead_proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("SSL_CERT_FILE", str(trusted))
        with Watcher(url) as watcher:
            assert watcher.next(redact(url))["event"] == "alarm", watcher.text


def test_the_benchmark_looks_at_every_stream():
    row = bench_watch(cameras=2, seconds=2, settle=4)
    assert row["protocol"] == "rtsp" and row["least rate"] > 0 and row["worst lag ms"] > 0
