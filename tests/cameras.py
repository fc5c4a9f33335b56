"""Made-up cameras for the tests of `firenb watch`."""

import contextlib
import io
import json
import queue
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2
import numpy as np
from conftest import ROOT
from PIL import Image

from firenb.infer.result import interpret
from firenb.infer.spec import ModelSpec
from firenb.media.images import read_image

REDNESS = ROOT / "tests/stored/format-1/model.onnx"  # says fire if the picture is red
RNG = np.random.default_rng(0)


def view(burning, width=64, height=48):
    """A frame with a green post, and sensor noise."""
    pixels = RNG.integers(0, 40, (height, width, 3), np.uint8) + np.uint8([210, 0, 0] if burning else [0, 90, 90])
    pixels[height // 3 : height // 2 + 1, : width // 8, 1] += 120
    return pixels


def jpeg(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


class RedSpots:
    """A detector that boxes red patches, if they cover a few pixels of its 64×64 input. Redder is surer."""

    gives_boxes = True

    def __init__(self, **spec):
        self.spec, self.calls = replace(ModelSpec("red spots", ("fire",), 64, 64, (0.5,)), **spec), 0

    def __call__(self, pixels, min_probability=None):
        self.calls += 1
        red, _, blue = cv2.split(cv2.resize(pixels, (64, 64), interpolation=cv2.INTER_AREA))
        redness = cv2.subtract(red, blue)
        count, parts, stats, _ = cv2.connectedComponentsWithStats((redness > 60).view(np.uint8))
        found = [index for index in range(1, count) if stats[index, 4] >= 9]
        boxes = [[0, 0, 1, 1]] + [np.r_[stats[index, :2], stats[index, :2] + stats[index, 2:4]] / 64 for index in found]
        scores = [[0]] + [[redness[parts == index].max() / 255] for index in found]
        return interpret(
            self.outputs(np.float32(boxes), np.float32(scores)),
            self.spec,
            read_image(pixels),
            min_probability=min_probability,
        )

    def resized(self, size):
        return self

    def outputs(self, boxes, scores):
        return {"boxes": boxes, "scores": scores}


@contextlib.contextmanager
def serving(tls=None, **methods):
    """The address of a local HTTP server with these `do_` methods, and perhaps an `ssl.SSLContext`."""
    handler = type("Handler", (BaseHTTPRequestHandler,), methods | {"log_message": lambda *_: None})
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def answer(request, body=b"", status=200, **headers):
    request.send_response(status)
    for name, value in ({"Content_Length": len(body)} | headers).items():
        request.send_header(name.replace("_", "-"), str(value))
    request.end_headers()
    with contextlib.suppress(OSError):
        request.wfile.write(body)


def certificate(folder):
    """The files of a new self-signed certificate for the loopback address, and of its key."""
    files = folder / "certificate.pem", folder / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=camera -days 2"
    arguments = ["-addext", "subjectAltName=IP:127.0.0.1,DNS:localhost", "-out", files[0], "-keyout", files[1]]
    subprocess.run([*command.split(), *arguments], check=True, capture_output=True)
    return files


class Watcher:
    """A running `firenb watch`. On leaving, it is terminated and must end with `status`."""

    def __init__(self, *arguments, status=0):
        self.status = status
        command = [sys.executable, "-m", "firenb.cli", "watch", "--json", "--model", REDNESS, *arguments]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self.lines, self.text, self.unclaimed = queue.SimpleQueue(), "", []
        self.reader = threading.Thread(target=lambda: [*map(self.lines.put, self.process.stdout)], daemon=True)
        self.reader.start()

    def next(self, camera):
        """The next event of one camera."""
        while not (found := [each for each in self.unclaimed if each["camera"] == camera]):
            self.text += (line := self.lines.get(timeout=60))
            self.unclaimed.append(json.loads(line))
        self.unclaimed.remove(found[0])
        return found[0]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        status = self.process.wait(60)
        self.reader.join()
        while not self.lines.empty():
            self.text += self.lines.get()
        assert status == self.status, self.text
