import io
import os
import pickle
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from conftest import write_video
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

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
