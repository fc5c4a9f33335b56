import contextlib
import io
import os
import pickle
import re
import struct
import tarfile
import zlib
from fractions import Fraction

import av
import cv2
import numpy as np
import pillow_heif
import pytest
from conftest import write_video
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, PngImagePlugin

from firenb.media.files import MediaError
from firenb.media.frames import find_media, read_frames
from firenb.media.images import read_image

pillow_heif.register_heif_opener()

FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000"]
STORED_AS = {  # what a camera stores, for each orientation tag
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    8: Image.Transpose.ROTATE_270,
}


def difference(found, expected):
    assert found.shape == expected.shape and found.dtype == np.uint8
    return np.abs(found.astype(int) - expected).mean()


def encoded(pixels, kind):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


@pytest.mark.parametrize("kind", FORMATS)
def test_content_decides_the_format(tmp_path, pixels, kind):
    (path := tmp_path / "火 ü.JPG").write_bytes(encoded(pixels, kind))
    assert difference(read_image(path).pixels, pixels) < 5


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", STORED_AS)
def test_pictures_come_upright(tmp_path, pixels, kind, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels).transpose(STORED_AS[orientation]).save(path := tmp_path / "a", kind, exif=exif.tobytes())
    assert difference(read_image(path).pixels, pixels) < 5
    assert read_image(path, at_least=40)[1:3] == (240, 160)
    with Image.open(path) as image:
        assert difference(read_image(image).pixels, pixels) < 5


@pytest.mark.parametrize(("mode", "kind"), [("P", "PNG"), ("RGBA", "PNG"), ("CMYK", "JPEG"), ("CMYK", "TIFF")])
def test_colour_modes(tmp_path, pixels, mode, kind):
    Image.fromarray(pixels).convert(mode, palette=Image.Palette.ADAPTIVE).save(path := tmp_path / "a", kind)
    assert difference(read_image(path).pixels, pixels) < 5


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
def test_grey_of_8_and_16_bits(tmp_path, pixels, kind, scale):
    Image.fromarray(pixels[..., 0] * scale).save(path := tmp_path / "a", kind)
    assert difference(read_image(path).pixels, pixels[..., [0, 0, 0]]) == 0


def test_what_transparency_hides_stays_hidden():
    assert (read_image(Image.new("RGBA", (4, 4), (255, 80, 0, 0))).pixels == 255).all()


@pytest.mark.parametrize("kind", FORMATS)
@given(share=st.floats(0, 0.9))
def test_a_cut_off_picture_is_an_error(tmp_path_factory, pixels, kind, share):
    whole = encoded(pixels[::4, ::4], kind)
    (path := tmp_path_factory.getbasetemp() / "cut.jpg").write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(MediaError, match="cut.jpg: "):
        list(read_frames(path))


def test_an_oversized_picture_is_refused_from_its_header(tmp_path, pixels):
    data = bytearray(encoded(pixels, "PNG"))
    data[16:24] = struct.pack(">II", 9000, 9000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (path := tmp_path / "huge.png").write_bytes(data)
    with pytest.raises(MediaError, match="9000×9000 pixels is outside the limit"):
        read_image(path)


@pytest.mark.parametrize("array", [np.zeros((4, 4, 3)), np.zeros((4, 4), np.uint8), np.zeros((0, 4, 3), np.uint8)])
def test_other_arrays_are_refused(array):
    with pytest.raises(ValueError, match="uint8 RGB|limit"):
        read_image(array)


def test_one_frame_never_stands_for_an_animation(tmp_path, pixels):
    Image.fromarray(pixels * 0).save(path := tmp_path / "a.gif", append_images=[Image.fromarray(pixels)])
    with pytest.raises(MediaError, match="several frames"):
        read_image(path)
    assert difference(list(read_frames(path))[1].picture.pixels, pixels) < 5


@pytest.mark.parametrize("rotation", [0, 90, -90, 180])
def test_video_comes_upright_with_its_own_times(tmp_path, pixels, rotation):
    times = [0, 0.04, 0.5, 0.6]
    path = write_video(tmp_path / "a.mp4", [np.rot90(pixels, -rotation // 90)] * 4, times, rotation=rotation)
    frames = list(read_frames(path))
    assert [(frame.number, frame.time) for frame in frames] == list(enumerate(times))
    assert difference(frames[0].picture.pixels, pixels) < 6


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {"codec": "mpeg4"})],
)
def test_a_cut_off_video_is_an_error(tmp_path, name, options):
    frames = np.random.default_rng(0).integers(0, 256, (40, 48, 64, 3), dtype=np.uint8)
    path = write_video(tmp_path / name, frames, **options)
    assert len(list(read_frames(path))) == 40
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(MediaError, match=name):
        list(read_frames(path))


def test_a_playlist_is_not_followed(tmp_path, pixels):
    write_video(tmp_path / "a.mp4", [pixels])
    (path := tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    with pytest.raises(MediaError, match="not a picture or video"):
        list(read_frames(path))


def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "a.jpg")
    with pytest.raises(MediaError, match="not a regular file"):
        read_image(tmp_path / "a.jpg")


def test_folders_give_pictures_under_any_name(tmp_path, pixels):
    for name in ("snapshot", "a.dat", ".hidden.jpg"):
        (tmp_path / name).write_bytes(encoded(pixels, "JPEG"))
    (tmp_path / "a.txt").write_text("0 0.5 0.5 0.1 0.1")
    (tmp_path / "gone.jpg").symlink_to("nowhere")
    assert [file.name for file in find_media(str(tmp_path))] == ["a.dat", "gone.jpg", "snapshot"]


def test_errors_cross_processes():
    assert str(pickle.loads(pickle.dumps(MediaError("a.jpg", "empty")))) == "a.jpg: empty"


def test_a_jpeg_whose_end_was_never_written_is_an_error(tmp_path, pixels):
    whole = encoded(pixels, "JPEG")
    (path := tmp_path / "a.jpg").write_bytes(whole + bytes(500))
    assert difference(read_image(path).pixels, pixels) < 5
    path.write_bytes(whole[: len(whole) // 2] + bytes(50_000))
    with pytest.raises(MediaError, match="truncated"):
        read_image(path)


def test_folders_hide_no_video_and_no_format_that_we_cannot_read(tmp_path, pixels):
    write_video(tmp_path / "a.mp4", [pixels]).rename(tmp_path / "recording")
    for name in ("a.CR3", "a.json", "LICENSE"):
        (tmp_path / name).write_text("something else")
    assert [file.name for file in find_media(str(tmp_path))] == ["a.CR3", "recording"]


def test_every_page_of_a_tiff_is_read(tmp_path, pixels):
    Image.fromarray(pixels[:9]).save(path := tmp_path / "a.tif", append_images=[Image.fromarray(pixels)])
    assert [(frame.number, frame.time, frame.picture.height) for frame in read_frames(path)] == [
        (0, None, 9),
        (1, None, 160),
    ]


@pytest.mark.parametrize("kind", ["WEBP", "AVIF", "HEIF"])
def test_other_compressed_pictures_that_end_in_zeros_are_errors(tmp_path, kind):
    whole = encoded(np.random.default_rng(0).integers(0, 256, (128, 128, 3), dtype=np.uint8), kind)
    (path := tmp_path / "a").write_bytes(whole[: len(whole) // 4].ljust(len(whole), b"\0"))
    with pytest.raises(MediaError):
        read_image(path)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "JPEG"])
def test_damaged_metadata_does_not_hide_good_pixels(tmp_path, pixels, kind):
    Image.fromarray(pixels).save(path := tmp_path / "a", kind, exif=b"Exif\0\0nonsense", dpi=(72, 72))
    assert difference(read_image(path).pixels, pixels) < 5


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.webm", "libvpx"), ("a.flv", "flv"), ("a.ts", "libx264"), ("a.mpg", "mpeg2video"), ("a.wmv", "wmv2")]
    + [("a.h264", "libx264"), ("a.avi", "libx264"), ("a.mjpeg", "mjpeg")],
)
def test_every_frame_of_each_container_is_read_in_order(tmp_path, pixels, name, codec):
    frames = list(read_frames(write_video(tmp_path / name, [pixels] * 12, codec=codec)))
    assert len(frames) == 12 and (np.diff([frame.time for frame in frames]) > 0).all()


def test_links_and_globs(tmp_path, pixels):
    for name in ("s/a.jpg", "s/@eaDir/a.jpg"):
        (tmp_path / name).parent.mkdir()
        Image.fromarray(pixels).save(tmp_path / name)
    (tmp_path / "notes.txt").write_text("north gate")
    assert find_media(f"{tmp_path}/**") == find_media(f"{tmp_path}/**/*.jpg") == [tmp_path / "s/a.jpg"]
    (tmp_path / "camera").symlink_to("unmounted")
    (tmp_path / "loop").symlink_to("loop")
    assert [file.name for file in find_media(str(tmp_path))] == ["camera", "loop", "a.jpg"]


def test_a_title_that_is_not_utf8_does_not_hide_a_video(tmp_path, pixels):
    path = write_video(tmp_path / "a.avi", [pixels] * 3)
    path.write_bytes(path.read_bytes().replace(b"Lavf", "café".encode("latin-1")))
    assert "café".encode("latin-1") in path.read_bytes() and len(list(read_frames(path))) == 3


def test_a_video_in_an_unknown_codec_is_an_error(tmp_path, pixels):
    path = write_video(tmp_path / "a.avi", [pixels] * 3, codec="ffv1")
    path.write_bytes(path.read_bytes().replace(b"FFV1", b"ZZZ9"))
    with pytest.raises(MediaError, match="no decoder"):
        list(read_frames(path))


@pytest.mark.parametrize("rotation", [0, 90, -90, 180])
def test_a_mirrored_video_is_turned_and_then_mirrored(tmp_path, pixels, rotation):
    path = write_video(tmp_path / "a.mp4", [np.rot90(pixels[:, ::-1], -rotation // 90)], rotation=rotation, mirror=True)
    (whole,), (squeezed,) = read_frames(path), read_frames(path, at_least=40)
    assert difference(whole.picture.pixels, pixels) < 6 and squeezed.picture[1:3] == (240, 160)
    assert difference(squeezed.picture.pixels, cv2.resize(pixels, (80, 80))) < 6


@pytest.fixture(scope="module", params=[16, 18, 14], ids=["PQ", "HLG", "BT.2020"])
def wide(request, pixels):
    """The scene as FFmpeg converts it to BT.2020 with this transfer function."""
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add_buffer(width=240, height=160, format="rgb24", time_base=Fraction(1, 10)),
        graph.add("scale", f"in_transfer=bt709:in_primaries=bt709:out_transfer={request.param}:out_primaries=bt2020"),
        graph.add("format", "rgb48le"),
        graph.add("buffersink"),
    ).configure()
    graph.push(av.VideoFrame.from_ndarray(pixels))
    return graph.pull()


def test_hdr_video_looks_like_ordinary_video(tmp_path, pixels, wide):
    with av.open(path := tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", 10, {"crf": "5"}, width=240, height=160, pix_fmt="yuv420p10le")
        encoder = stream.codec_context
        encoder.color_primaries, encoder.color_trc, encoder.colorspace = 9, wide.color_trc, 9
        frame = wide.reformat(format="yuv420p10le", dst_colorspace="bt2020", dst_color_range="MPEG")
        container.mux([*stream.encode(frame), *stream.encode()])
    (whole,), (squeezed,) = read_frames(path), read_frames(path, at_least=40)
    assert difference(whole.picture.pixels, pixels) < 2.5
    assert difference(squeezed.picture.pixels, cv2.resize(pixels, (80, 80))) < 4


@pytest.mark.parametrize("kind", ["PNG", "HEIF", "AVIF"])
def test_hdr_pictures_look_like_ordinary_ones(tmp_path, pixels, wide, kind):
    image, path = Image.fromarray((wide.to_ndarray() >> 8).astype(np.uint8)), tmp_path / "a"
    (chunks := PngImagePlugin.PngInfo()).add(b"cICP", bytes([9, wide.color_trc, 0, 1]))
    image.save(path, kind, quality=95, pnginfo=chunks, color_primaries=9, transfer_characteristics=wide.color_trc)
    if kind == "AVIF":  # Pillow writes no other codes than sRGB's
        path.write_bytes(path.read_bytes().replace(b"nclx\0\1\0\15", b"nclx" + bytes([0, 9, 0, wide.color_trc])))
    assert difference(read_image(path).pixels, pixels) < 5 < difference(np.asarray(image), pixels)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pnm", ".jp2"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("channels", [[0, 0, 0], [0, 1, 2]], ids=["grey", "colour"])
def test_fewer_bits_in_a_16_bit_file(tmp_path, pixels, suffix, bits, channels):
    expected = pixels[::4, ::4, channels]
    stored = expected[..., ::-1] if any(channels) else expected[..., 0]
    lossless = [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000] if suffix == ".jp2" else []
    cv2.imwrite(path := tmp_path / f"a{suffix}", stored.astype(np.uint16) << (bits - 8), lossless)
    assert difference(read_image(path).pixels, expected) < 1


def test_12_bit_pages_and_alpha(tmp_path, pixels):
    deep = pixels[..., ::-1].astype(np.uint16) << 4
    cv2.imwritemulti(tmp_path / "a.tif", [deep[::-1], deep])
    assert difference(list(read_frames(tmp_path / "a.tif"))[1].picture.pixels, pixels) == 0
    cv2.imwrite(tmp_path / "a.png", np.dstack([deep, np.full((160, 240), 0xFFFF, np.uint16)]))
    with Image.open(tmp_path / "a.png") as image:
        assert difference(read_image(image).pixels, pixels) == 0


def test_12_bit_video_in_16_bits(tmp_path, pixels):
    with av.open(path := tmp_path / "a.mkv", "w") as container:
        stream = container.add_stream("ffv1", rate=10, width=240, height=160, pix_fmt="gray16le")
        frame = av.VideoFrame.from_ndarray(pixels[..., 0].astype(np.uint16) << 4, "gray16le")
        container.mux([*stream.encode(frame), *stream.encode()])
    assert difference(next(read_frames(path)).picture.pixels, pixels[..., [0, 0, 0]]) < 1


def test_a_pil_image_of_mode_i(pixels):
    assert difference(read_image(Image.fromarray(pixels[..., 0]).convert("I")).pixels, pixels[..., [0, 0, 0]]) == 0


@pytest.mark.parametrize(("name", "tags"), [("a.tif", {50706: b"\1\4\0\0"}), ("a", {254: 1, 330: 8}), ("a.NEF", {})])
def test_a_raw_file_is_not_judged_by_its_preview(tmp_path, pixels, name, tags):
    Image.fromarray(pixels).save(path := tmp_path / name, "TIFF", tiffinfo=tags)
    assert find_media(str(tmp_path)) == [path]
    with pytest.raises(MediaError, match="raw file"):
        list(read_frames(path))


def test_files_with_jpegs_inside_are_no_videos(tmp_path, pixels):
    Image.fromarray(pixels).save(tmp_path / "a.pdf", append_images=[Image.fromarray(pixels)] * 5)
    Image.fromarray(pixels).save(tmp_path / "a.jpg")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for number in range(6):
            archive.add(tmp_path / "a.jpg", f"{number}.jpg")
    assert find_media(str(tmp_path)) == [tmp_path / "a.jpg"]
    for name, cause in {"a.pdf": "a PDF is not read", "a.tar": "not a picture or video"}.items():
        with pytest.raises(MediaError, match=cause):
            list(read_frames(tmp_path / name))


@pytest.mark.parametrize("cover", [False, True])
def test_a_second_video_track_is_refused_unless_it_is_cover_art(tmp_path, pixels, cover):
    with av.open(path := tmp_path / "a.mp4", "w") as container:
        first = container.add_stream("libx264", rate=10, width=240, height=160)
        second = container.add_stream("mjpeg", rate=10, width=240, height=160, pix_fmt="yuvj420p")
        if cover:
            second.disposition = av.stream.Disposition.attached_pic
        for stream in (first, second):
            container.mux([*stream.encode(av.VideoFrame.from_ndarray(pixels)), *stream.encode()])
    if cover:
        assert len(list(read_frames(path))) == 1
    else:
        with pytest.raises(MediaError, match="2 video tracks"):
            next(read_frames(path))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str)
def test_a_jpeg_may_lack_its_end_marker_but_no_more(tmp_path, pixels, options):
    Image.fromarray(pixels).save(path := tmp_path / "a.jpg", **options)
    whole, expected = path.read_bytes(), read_image(path, at_least=40)
    for missing in (1, 2):
        path.write_bytes(whole[:-missing])
        assert difference(read_image(path, at_least=40).pixels, expected.pixels) == 0
    markers = [found.start() for found in re.finditer(rb"\xff[\xc4\xd0-\xd7\xda]", whole)]
    for end in (*markers, *range(700, len(whole) - 8, 97)):
        path.write_bytes(whole[:end])
        with pytest.raises(MediaError):
            read_image(path)


@pytest.mark.parametrize(("name", "codec"), [("a.ts", "libx264"), ("a.ts", "mpeg2video"), ("a.mp4", "libx264")])
def test_a_damaged_frame_is_reported_after_the_others(tmp_path, name, codec):
    noise = np.random.default_rng(0).integers(0, 256, (40, 48, 64, 3), dtype=np.uint8)
    whole, path = write_video(tmp_path / f"whole-{name}", noise, codec=codec), tmp_path / name
    with av.open(whole) as source, av.open(path, "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for number, packet in enumerate(each for each in source.demux() if each.size):
            if number == 10:
                packet.update(bytes(packet)[: packet.size // 2].ljust(packet.size, b"\xff"))
            packet.stream = stream
            target.mux(packet)
    times = []
    with pytest.raises(MediaError, match=r"damaged frames were passed over near \d\.\d s: 1 of 40"):
        for frame in read_frames(path):
            times.append(frame.time)
    assert len(times) == 39 and times[-1] == 3.9


@pytest.mark.parametrize(("lost", "cause"), [(range(3), None), ([12], "damaged frames were passed over near 1.1 s")])
def test_hevc_frames_that_depend_on_a_lost_one_are_reported(tmp_path, pixels, lost, cause):
    with av.open(path := tmp_path / "a.ts", "w") as container:
        options = {"x265-params": "keyint=10:bframes=0:scenecut=0:log-level=none"}
        stream = container.add_stream("libx265", 10, options, width=240, height=160)
        frames = [av.VideoFrame.from_ndarray(np.roll(pixels, step, 1)) for step in range(30)]
        packets = [packet for frame in (*frames, None) for packet in stream.encode(frame)]
        container.mux([packet for number, packet in enumerate(packets) if number not in lost])
    seen = []
    with pytest.raises(MediaError, match=cause) if cause else contextlib.nullcontext():
        seen.extend(read_frames(path))
    assert len(seen) == (22 if cause else 20)
