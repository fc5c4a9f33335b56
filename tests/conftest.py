import json
import os
import shutil
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import pytest
from hypothesis import settings

from firenb.data.corpus import Corpus
from firenb.data.scenes import make_scene, write_corpus

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="session", autouse=True)
def own_folders(tmp_path_factory):
    """No test may read the real corpus or write to the checkout's cache."""
    os.environ["FIRENB_DATA"] = str(tmp_path_factory.mktemp("no-data"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ["FIRENB_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return Corpus(write_corpus(tmp_path_factory.mktemp("corpus"), train=96, held_out=24, size=128))


@pytest.fixture(scope="session")
def pixels():
    """A 240×160 scene with a flame and smoke."""
    return make_scene(3, 240, fire=True, smoke=True).pixels[60:220].copy()


def copy_checkout(target):
    """What a fresh clone of the working tree would hold."""
    listed = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard", "-z"], cwd=ROOT, text=True)
    for name in filter(None, listed.split("\0")):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, target / name)
    return target


def run_firenb(*arguments, **options):
    command = [Path(sys.executable).with_name("firenb"), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def write_video(path, frames, times=None, codec="libx264", rotation=0, mirror=False, **options):
    with av.open(path, "w", container_options=options) as container:
        stream = container.add_stream(codec, rate=10, width=frames[0].shape[1], height=frames[0].shape[0])
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if codec == "mjpeg":
            stream.codec_context.pix_fmt = "yuvj420p"
        if rotation or mirror:
            stream.set_display_rotation(rotation, hflip=mirror)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels.copy())
            if times:
                frame.pts, frame.time_base = round(1000 * times[index]), Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
