import csv
import hashlib
import io
import os
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import numpy as np
import pytest
import requests
from conftest import run_firenb
from PIL import Image

from firenb.data import fetch
from firenb.data.corpus import Corpus
from firenb.data.download import DownloadError, download
from firenb.data.labels import read_mask


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, unquote(self.path)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.ranges else 0
        server.asked.append((path, start))
        body = server.files.get(path)
        status = 404 if body is None else 416 if start and start >= len(body) else 206 if start else 200
        status = server.statuses.pop() if server.statuses else status
        body = body[start:] if status < 300 else b""
        self.send_response_only(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.asked, server.statuses, server.ranges = {}, [], [], True
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def png(array):
    Image.fromarray(array).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


@pytest.fixture
def folder(server, tmp_path):
    """Lists for one picture of each kind, whose originals are on the server."""
    mask = np.zeros((400, 832), np.uint8)
    mask[:, :208], mask[:, 416:] = 127, 254
    voc = "<annotation><size><width>832</width><height>400</height></size></annotation>"
    picture = png(np.full((400, 832, 3), 90, np.uint8))
    files = {
        "a #1 (100%).jpg": picture,
        "a.txt": b"1 .5 .5 .1 .1\n2 .5 .5 .2 .4",
        "a.png": png(mask),
        "a.xml": voc.encode(),
    }
    server.files = {f"/owner/repo/abc/{name}": content for name, content in files.items()}
    rows = [
        ("boxes", "dfs_1", "0", "dfs", "a.txt"),
        ("boxes", "cair_2", "0", "cair", ""),
        ("masks", "yomvol_3", "", "yomvol", "a.png"),
        ("photos", "cair_4", "1", "cair", ""),
        ("skies", "ajayi_5", "0", "ajayi", ""),
        ("lookout", "hpwren_6", "", "hpwren", "a.xml"),
    ]
    with (tmp_path / "index.csv").open("w", newline="") as file:
        header = ("set", "name", "fire", "source", "label_path", "split", "scene", "image_path")
        csv.writer(file).writerows([header, *((*row, "test", "g1", "a #1 (100%).jpg") for row in rows)])
    sources = "".join(f"{source},owner/repo,abc\n" for source in {row[3] for row in rows})
    (tmp_path / "sources.csv").write_text(f"source,github_repo,commit\n{sources}")
    return tmp_path


def run_fetch(folder, server):
    return run_firenb("data", "fetch", "--mirror", server.url, env=os.environ | {"FIRENB_DATA": str(folder)})


def test_the_corpus_is_rebuilt_in_its_own_layout(folder, server):
    ran = run_fetch(folder, server)
    assert ran.returncode == 0 and "6/6" in ran.stderr
    samples = Corpus(folder).read("boxes+masks+photos+skies+lookout", "test")
    negative, boxed, masked, photo, *_ = samples
    assert negative.boxes == () and [box.label for box in boxed.boxes] == ["smoke"] and photo.present == {"fire": True}
    assert read_mask(masked.mask).shape == (200, 416) and read_mask(masked.mask).mean() == 0.25
    assert [Image.open(each.image).size for each in samples] == [(416, 416)] * 2 + [(416, 200)] * 3 + [(832, 400)]


def test_a_second_fetch_gets_only_what_failed(folder, server):
    labels = server.files.pop("/owner/repo/abc/a.txt")
    ran = run_fetch(folder, server)
    assert ran.returncode == 1 and "dfs_1" in ran.stderr and "404" in ran.stderr
    with pytest.raises(FileNotFoundError, match="lacks 1 of the pictures"):
        Corpus(folder).read("boxes", "test")

    server.files["/owner/repo/abc/a.txt"], server.asked = labels, []
    assert run_fetch(folder, server).returncode == 0 and len(server.asked) == 2
    assert len(Corpus(folder).read("boxes", "test")) == 2


def test_the_real_lists_are_used_and_a_dead_server_ends_the_fetch(tmp_path, server):
    failures = list(fetch.fetch_corpus(tmp_path, server=server.url))
    assert "failures in a row" in failures[-1] and len(server.asked) < 1000
    assert all(path.count("/") > 3 and len(path.split("/")[3]) == 40 for path, _ in server.asked)


@pytest.mark.parametrize(("ranges", "have"), [(True, 400), (True, 1000), (False, 400)])
def test_a_download_goes_on_from_its_part(server, tmp_path, ranges, have):
    server.files["/a"], server.ranges, server.statuses = (content := os.urandom(1000)), ranges, [503]
    (tmp_path / "a.part").write_bytes(content[:have])
    download(requests.Session(), f"{server.url}/a", tmp_path / "a", hashlib.md5(content).hexdigest(), pause=0)
    assert (tmp_path / "a").read_bytes() == content and server.asked == [("/a", have if ranges else 0)] * 2


def test_an_archive_is_checked_unpacked_and_fetched_once(server, tmp_path, monkeypatch):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as bundle:
        bundle.writestr("release-3/shufflenet_ff.pt", "weights")
    server.files["/r1tb09j570z"] = buffer.getvalue()
    with pytest.raises(DownloadError, match="MD5"):
        fetch.fetch_archive(tmp_path, "onfire-weights", server.url)
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]

    archive = fetch.Archive("r1tb09j570z", hashlib.md5(buffer.getvalue()).hexdigest())
    monkeypatch.setitem(fetch.ARCHIVES, "onfire-weights", archive)
    for _ in range(2):
        fetch.fetch_archive(tmp_path, "onfire-weights", server.url)
    assert (tmp_path / "onfire-weights/shufflenet_ff.pt").read_text() == "weights" and len(server.asked) == 2
