"""Made-up cameras for the tests of `firenb watch`."""

import contextlib
import json
import queue
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from conftest import ROOT

REDNESS = ROOT / "tests/stored/format-1/model.onnx"  # says fire if the picture is red
RNG = np.random.default_rng(0)


def view(burning, width=64, height=48):
    """A frame with sensor noise."""
    return RNG.integers(0, 40, (height, width, 3), np.uint8) + np.uint8([210, 0, 0] if burning else [0, 90, 90])


@contextlib.contextmanager
def serving(**methods):
    """The address of a local HTTP server with these `do_` methods."""
    handler = type("Handler", (BaseHTTPRequestHandler,), methods | {"log_message": lambda *_: None})
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


class Watcher:
    """A running `firenb watch`. On leaving, it is terminated and must end well."""

    def __init__(self, *arguments):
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
        assert status == 0, self.text
