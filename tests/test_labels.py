import numpy as np
import pytest
from PIL import Image

from firenb.data.labels import LabelError, read_class_folders, read_mask, read_voc, read_yolo


@pytest.fixture
def folder(tmp_path):
    for name in ("images", "labels", "annotations"):
        (tmp_path / name).mkdir()
    Image.new("RGB", (200, 100)).save(tmp_path / "images/a.jpg")
    return tmp_path


def test_a_missing_label_file_is_a_negative_unless_labels_look_lost(folder):
    with pytest.raises(LabelError, match="a.jpg: there is no .*a.txt"):
        read_yolo(folder, ["fire"])
    Image.new("RGB", (200, 100)).save(folder / "images/b.jpg")
    (folder / "labels/b.txt").write_text("0 .5 .5 .2 .2\n" * 2)
    found = [(each.present, len(each.boxes)) for each in read_yolo(folder, ["Flame"])]
    assert found == [({"fire": False}, 0), ({"fire": True}, 1)]
    with pytest.raises(LabelError, match="a.jpg: there is no .*a.txt"):
        read_yolo(folder, ["fire"], verbatim=True)
    (folder / "labels/a.jpg.txt").write_text("0 .5 .5 .2 .2")
    with pytest.raises(LabelError, match="a.jpg.txt has no picture"):
        read_yolo(folder, ["fire"])


def test_two_pictures_may_not_share_a_label(folder):
    Image.new("RGB", (200, 100)).save(folder / "images/a.png")
    (folder / "labels/a.txt").touch()
    with pytest.raises(LabelError, match="shares .*a.txt"):
        read_yolo(folder, ["fire"])


def test_yolo_names_as_a_mapping_and_against_classes_txt(folder):
    (folder / "labels/a.txt").write_text("1 .5 .5 .2 .2")
    (folder / "labels/classes.txt").write_text("Smoke\r\nFire\r\n")
    assert read_yolo(folder, {0: "smoke", 1: "fire"})[0].present == {"fire": True, "smoke": False}
    with pytest.raises(LabelError, match="class 0 is 'smoke' here"):
        read_yolo(folder, ["fire", "smoke"])


def test_voc_drawn_on_a_sideways_picture_is_refused(folder):
    (folder / "annotations/a.xml").write_text(
        "<annotation><size><width>100</width><height>200</height></size></annotation>"
    )
    with pytest.raises(LabelError, match="the upright picture is 200×100"):
        read_voc(folder)


def test_another_layout_is_told_what_is_expected(folder):
    with pytest.raises(LabelError, match="expected the folders images/ and labels/"):
        read_yolo(folder / "images", ["fire"])
    with pytest.raises(LabelError, match="fire/ and nofire/"):
        read_class_folders(folder / "images")


FLAMES = np.eye(6, dtype=np.uint8)


@pytest.mark.parametrize(
    "mask",
    [
        Image.fromarray(FLAMES.astype(bool)),
        Image.fromarray(FLAMES.astype(np.uint16)),
        Image.fromarray(FLAMES[..., None] * np.uint8([128, 0, 0])).quantize(2),
        Image.fromarray(FLAMES[..., None] * np.uint8([255, 255, 255, 255])),
        Image.fromarray(FLAMES * 255).convert("RGBA"),
    ],
    ids=["1-bit", "16-bit", "palette", "cut-out", "opaque"],
)
def test_masks_as_tools_save_them(mask, tmp_path):
    mask.save(tmp_path / "a.png")
    assert (read_mask(tmp_path / "a.png") == FLAMES).all()
