"""Live sources over HTTP, HTTPS and HLS, from servers on loopback."""

import contextlib
import hashlib
import io
import socket
import ssl
import subprocess
import threading
from urllib.request import parse_http_list, parse_keqv_list

import av
import numpy as np
import pytest
from cameras import REDNESS, answer, certificate, jpeg, serving, view
from conftest import write_video

import firenb
from firenb.infer.alarms import Rules
from firenb.infer.cameras import Camera
from firenb.infer.watching import watch
from firenb.media.live import Live


def first(url, verify=True):
    """The first frame of a source, or else its first trouble."""
    live = Live(url, stop := threading.Event(), 30, verify)
    live.start()
    try:
        while (pixels := live.take(0.02)) is None and live.trouble in (None, "the stream ended"):
            pass
        return live.trouble if pixels is None else pixels
    finally:
        stop.set()


def burns(pixels):
    assert not isinstance(pixels, str), pixels
    return pixels[..., 0].mean() > 150


def serving_files(files, asked=None, tls=None):
    def get(request):
        (asked if asked is not None else []).append(name := request.path.partition("?")[0][1:])
        if name not in files:
            return answer(request, status=404)
        start, _, end = request.headers.get("Range", "bytes=0-")[6:].partition("-")
        body = files[name][int(start) : int(end) + 1 if end else None]
        return answer(request, body, 206 if "Range" in request.headers else 200, Accept_Ranges="bytes")

    return serving(tls, do_GET=get)


def playlist(*lines):
    return "\n".join(["#EXTM3U", *lines, ""]).encode()


def segments(*names):
    return ["#EXT-X-TARGETDURATION:1", *(f"#EXTINF:1,\n{name}" for name in names)]


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    made = {"calm.ts": False, "fire.ts": True}
    return {name: write_video(folder / name, [view(made[name]) for _ in range(20)]).read_bytes() for name in made}


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*(files := certificate(tmp_path_factory.mktemp("tls"))))
    return context, files[0]


def test_live_hls_over_https_starts_at_its_newest_segment_and_skips_sound_and_subtitles(videos, tls, monkeypatch):
    unfinished = '#EXT-X-PART:DURATION=0.2,URI="part.ts"'
    files = videos | {"video.m3u8": playlist(*segments("calm.ts", "calm.ts", "fire.ts"), unfinished)}
    files["all.m3u8"] = playlist(
        '#EXT-X-MEDIA:TYPE=AUDIO,GROUP-ID="a",NAME="a",URI="sound.m3u8"',
        '#EXT-X-MEDIA:TYPE=SUBTITLES,GROUP-ID="s",NAME="s",URI="words.m3u8"',
        '#EXT-X-STREAM-INF:BANDWIDTH=99000,CODECS="mp4a.40.2"\nsound.m3u8',
        '#EXT-X-STREAM-INF:BANDWIDTH=9000,CODECS="avc1.42c00a,mp4a.40.2",AUDIO="a",SUBTITLES="s"\nvideo.m3u8',
    )
    with serving_files(files, asked := [], tls[0]) as address, socket.socket() as dead_proxy:
        dead_proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{dead_proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        assert "SSL_CERT_FILE" in first(url := f"https://{address}/all.m3u8")
        assert burns(first(url, verify=False))
        monkeypatch.setenv("SSL_CERT_FILE", str(tls[1]))
        assert burns(first(url))
    assert set(asked) == {"all.m3u8", "video.m3u8", "fire.ts"}


def test_hls_may_be_encrypted(videos):
    key, command = bytes(range(16)), f"openssl enc -aes-128-cbc -iv {7:032x} -K"
    secret = subprocess.run([*command.split(), key.hex()], input=videos["fire.ts"], capture_output=True).stdout
    lines = "#EXT-X-MEDIA-SEQUENCE:7", '#EXT-X-KEY:METHOD=AES-128,URI="key"', *segments("a.ts")
    with serving_files({"a.m3u8": playlist(*lines), "key": key, "a.ts": secret}) as address:
        assert burns(first(f"http://{address}/a.m3u8"))


def test_hls_may_be_ranges_of_a_fragmented_mp4(tmp_path):
    options = {"hls_segment_type": "fmp4", "hls_flags": "single_file"}
    write_video(str(tmp_path / "a.m3u8"), [view(True) for _ in range(20)], **options)
    with serving_files({each.name: each.read_bytes() for each in tmp_path.iterdir()}) as address:
        assert burns(first(f"http://{address}/a.m3u8"))


def test_a_playlist_cannot_name_a_local_file(videos, tmp_path):
    (tmp_path / "a.ts").write_bytes(videos["fire.ts"])
    with serving_files({"a.m3u8": playlist(*segments((tmp_path / "a.ts").as_uri()))}) as address:
        assert first(f"http://{address}/a.m3u8") == "InvalidSchema"


def test_a_recording_with_its_index_at_the_end_plays(tmp_path):
    video = write_video(tmp_path / "a.mp4", [view(True, 320, 240) for _ in range(20)]).read_bytes()
    assert video.index(b"moov") > 2**16
    with serving_files({"a.mp4": video}) as address:
        assert burns(first(f"http://{address}/a.mp4"))


def test_a_camera_that_asks_for_digest_never_gets_the_password_itself():
    sent = []

    def md5(*parts):
        return hashlib.md5(":".join(parts).encode()).hexdigest()

    def get(request):
        sent.append((login := request.headers.get("Authorization", "none")).split()[0])
        given = parse_keqv_list(parse_http_list(login[7:])) if login.startswith("Digest") else {}
        if given.get("response") == md5(md5("admin", "cam", "hun@ter2"), "n", md5("GET", request.path)):
            return answer(request, jpeg(view(True)))
        return answer(request, status=401, WWW_Authenticate='Digest realm="cam", nonce="n"')

    with serving(do_GET=get) as address:
        assert burns(first(f"http://admin:hun%40ter2@{address}/a"))
    assert set(sent) == {"none", "Digest"}


@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"])
@pytest.mark.parametrize("kind", ["snapshot", "multipart"])
def test_a_part_of_each_jpeg_is_no_frame(kind, ending):
    body = (whole := jpeg(view(False, 320, 240)))[: len(whole) // 6] + ending
    headers = {"Content_Type": "image/jpeg"}
    if kind == "multipart":
        body = (b"--a\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(body), body)) * 3
        headers = {"Content_Type": "multipart/x-mixed-replace; boundary=a"}
    with serving(do_GET=lambda request: answer(request, body, **headers)) as address:
        assert first(f"http://{address}/a") == "the frames are damaged or cut off"


def test_an_unknown_codec_is_named_as_such(tmp_path):
    video = (
        write_video(tmp_path / "a.mkv", [view(True)] * 5).read_bytes().replace(b"V_MPEG4/ISO/AVC", b"V_MPEG9/ISO/XYZ")
    )
    with serving_files({"a.mkv": video}) as address:
        assert first(f"http://{address}/a.mkv") == "FFmpeg has no decoder for this video"


def test_a_stream_in_a_rare_colour_space_stops_no_other_camera(videos):
    with av.open(rare := io.BytesIO(), "w", "mpegts") as container:
        stream = container.add_stream("libx264", 10, {"x264-params": "colormatrix=YCgCo"}, width=64, height=48)
        for frame in [*(av.VideoFrame.from_ndarray(view(False)) for _ in range(20)), None]:
            container.mux(stream.encode(frame))
    with serving_files(videos | {"rare.ts": rare.getvalue()}) as address:
        settings = {"rules": Rules(window=0.5), "dead_after": 1, "heartbeat": 1.5}
        cameras = [Camera(name, f"http://{address}/{name}.ts", **settings) for name in ("rare", "fire")]
        with contextlib.closing(watch(cameras, firenb.load(REDNESS))) as events:
            due = {("rare", "heartbeat"), ("fire", "alarm")}
            while due:
                due -= {((event := next(events)).camera, event.event)}
                assert event.event != "heartbeat" or event.rate or event.reason


def test_frames_that_cannot_be_looked_at_are_a_fault_until_they_can():
    model, broken = firenb.load(REDNESS), [True]
    run = model.session.run
    model.session.run = lambda *given: [each * (np.nan if broken else 1) for each in run(*given)]
    with serving(do_GET=lambda request: answer(request, jpeg(view(False)))) as address:
        camera = Camera("door", f"http://{address}", dead_after=1)
        with contextlib.closing(watch(camera, model)) as events:
            assert "the model is damaged" in next(events).reason
            broken.clear()
            assert next(events).event == "recovered"
