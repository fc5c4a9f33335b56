import csv
import hashlib
import io
import json
import os
import subprocess
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
import requests
from conftest import run_firenb, write_video
from PIL import Image

from firenb.corpus import archives, fetch
from firenb.corpus.download import DownloadError, download
from firenb.corpus.repositories import git
from firenb.data.corpus import Corpus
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


def write_table(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header.split(), *rows])


@pytest.fixture
def source(tmp_path):
    """A repository with the originals, at a commit that is not its newest."""
    (source := tmp_path / "mirror/owner/repo").mkdir(parents=True)
    mask = np.zeros((400, 832), np.uint8)
    mask[:, :208], mask[:, 416:] = 127, 254
    coco = {
        "categories": [{"id": 5, "name": "fire"}, {"id": 7, "name": "person"}],
        "images": [{"id": 1, "file_name": "val/b.jpg", "width": 832, "height": 400}],
        "annotations": [{"image_id": 1, "category_id": each, "bbox": [0, 0, 416, 100]} for each in (5, 7)],
    }
    files = {
        "a #1 (100% é).jpg": png(np.full((400, 832, 3), 90, np.uint8)),
        "b.jpg": png(np.full((400, 832, 3), 91, np.uint8)),
        "a.txt": b"1 .5 .5 .1 .1\n2 .5 .5 .2 .4",
        "b.txt": b"0 .5 .5 .1 .1",
        "b.json": json.dumps(coco).encode(),
        "a.png": png(mask),
        "a.xml": b"<annotation><size><width>832</width><height>400</height></size></annotation>",
        "unlisted.bin": b"nobody asked for this",
    }
    for name, content in files.items():
        (source / name).write_bytes(content)
    write_video(source / "a.mp4", [np.full((48, 64, 3), 90, np.uint8)] * 25)
    commit = "-c user.name=a -c user.email=a commit -am a"
    for command in ("init", "config uploadpack.allowFilter true", "add .", commit, "rm b.jpg", commit):
        subprocess.run(["git", *command.split()], cwd=source, check=True, capture_output=True)
    return source


@pytest.fixture
def folder(source, tmp_path):
    """Lists for one picture of each kind, and two clips."""
    (folder := tmp_path / "corpus").mkdir()
    commit = git(source / ".git", "rev-parse", "HEAD~").strip()
    first = [
        ("boxes", "dfs_1", "0", "dfs", "a.txt"),
        ("boxes", "cair_2", "0", "cair", ""),
        ("masks", "yomvol_3", "", "yomvol", "a.png"),
        ("photos", "cair_4", "1", "cair", ""),
        ("skies", "ajayi_5", "0", "ajayi", ""),
        ("lookout", "hpwren_6", "", "hpwren", "a.xml"),
    ]
    field = [
        ("fires", "alex_7", "1", "alex", "b.json", "0"),
        ("fires", "ikun_8", "1", "ikun", "b.txt", ""),
        ("plumes", "fss_9", "", "fss", "a.png", "1"),
        ("calm", "sun_10", "0", "sun", "", "0"),
    ]
    columns = "split scene image_path set name fire source label_path"
    write_table(folder / "index.csv", columns, [("test", "g1", "a #1 (100% é).jpg", *row) for row in first])
    write_table(folder / "field.csv", f"{columns} smoke", [("test", "f1", "b.jpg", *row) for row in field])
    for name, rows in (("sources.csv", first), ("field-sources.csv", field)):
        write_table(folder / name, "source github_repo commit", [(row[3], "owner/repo", commit) for row in rows])
    clips = [("test", f"{fire}.mp4", "yard", fire, 0, "owner/repo", commit, "a.mp4") for fire in (0, 1)]
    write_table(folder / "clips.csv", "split name scene fire smoke repo commit path", clips)
    return folder


def run_fetch(folder, mirror):
    return run_firenb("data", "fetch", "--mirror", mirror, env=os.environ | {"FIRENB_DATA": str(folder)})


@pytest.mark.parametrize("mirror", [Path.as_uri, str])
def test_the_corpus_is_rebuilt_in_its_own_layout(folder, source, mirror):
    ran = run_fetch(folder, mirror(source.parents[1]))
    assert ran.returncode == 0 and "12/12" in ran.stderr and not list(folder.glob(".downloads/*"))
    samples = Corpus(folder).read("boxes+masks+photos+skies+lookout", "test")
    negative, boxed, masked, photo, *_ = samples
    assert negative.boxes == () and [box.label for box in boxed.boxes] == ["smoke"] and photo.present == {"fire": True}
    assert read_mask(masked.mask).shape == (200, 416) and read_mask(masked.mask).mean() == 0.25
    assert [Image.open(each.image).size for each in samples] == [(416, 416)] * 2 + [(416, 200)] * 3 + [(832, 400)]

    both, fire_only, plume, calm, *stills = Corpus(folder).read("fires+plumes+calm+clips", "test")
    assert both.present == {"fire": True, "smoke": False} and both.boxes == (("fire", 0, 0, 0.5, 0.25),)
    assert fire_only.present == {"fire": True} and plume.present == {"smoke": True}
    assert plume.boxes == (("smoke", 0.5, 0, 1, 1),) and plume.mask is None, "a sample's mask means flames"
    assert Image.open(calm.image).size == (640, 308) and [each.scene for each in stills] == ["yard"] * 3
    assert (folder / "clips/test/1.mp4").read_bytes() == (source / "a.mp4").read_bytes()


def test_a_second_fetch_gets_only_what_failed(folder, source):
    whole = (folder / "index.csv").read_text()
    (folder / "index.csv").write_text(whole.replace("a.txt", "gone.txt"))
    ran = run_fetch(folder, source.parents[1])
    assert ran.returncode == 1 and "dfs_1: gone.txt is missing" in ran.stderr
    with pytest.raises(FileNotFoundError, match="lacks 1 of the pictures"):
        Corpus(folder).read("boxes", "test")

    (folder / "index.csv").write_text(whole)
    before = {file: file.stat().st_mtime_ns for file in folder.rglob("*.*") if file.is_file()}
    assert run_fetch(folder, source.parents[1]).returncode == 0 and len(Corpus(folder).read("boxes", "test")) == 2
    assert all(file.stat().st_mtime_ns == time for file, time in before.items())


def test_a_server_that_cannot_filter_serves_too(folder, source):
    git(source / ".git", "config", "uploadpack.allowFilter", "false")
    assert list(fetch.fetch_corpus(folder, ["calm"], source.parents[1].as_uri())) == []
    assert len(Corpus(folder).read("calm", "test")) == 1


def test_the_real_lists_are_used_and_a_dead_server_ends_the_fetch(tmp_path, server):
    failures = list(fetch.fetch_corpus(tmp_path, mirror=server.url))
    assert "failures in a row" in failures[-1] and len(server.asked) == fetch.GIVE_UP_AFTER
    assert server.asked[0][0].startswith("/SowmyaVenky/ShriyaOnFire/info/refs")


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
        archives.fetch_archive(tmp_path, "onfire-weights", server.url)
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]

    archive = archives.Archive("r1tb09j570z", hashlib.md5(buffer.getvalue()).hexdigest())
    monkeypatch.setitem(archives.ARCHIVES, "onfire-weights", archive)
    for _ in range(2):
        archives.fetch_archive(tmp_path, "onfire-weights", server.url)
    assert (tmp_path / "onfire-weights/shufflenet_ff.pt").read_text() == "weights" and len(server.asked) == 2
