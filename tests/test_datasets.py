import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from conftest import records, run_firenb
from PIL import Image

import firenb
from firenb.data.datasets import read_dataset
from firenb.data.labels import LabelError
from firenb.infer.result import Result
from firenb.measure.evaluation import Evaluation
from firenb.media.images import read_image

# In 200×100 pictures. Ids are D-Fire's: 0 is smoke.
TRUTH = {"train": {"a": [("fire", 50, 0, 150, 50)], "b": []}, "val": {"c": [("smoke", 0, 25, 100, 75)]}}
NAMES = ["smoke", "fire"]


def put(path, text=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if text is None:
        Image.new("RGB", (200, 100)).save(path, "JPEG")
    else:
        path.write_text(text, "utf-8-sig", newline="\r\n")


def yolo(boxes):
    rows = [
        (NAMES.index(n), (x1 + x2) / 400, (y1 + y2) / 200, (x2 - x1) / 200, (y2 - y1) / 100)
        for n, x1, y1, x2, y2 in boxes
    ]
    return "".join(" ".join(map(str, row)) + "\n" for row in rows)


def voc(boxes):
    box = (
        "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
    )
    objects = "".join(box.format(name.title(), *corners) for name, *corners in boxes)
    return f"<annotation><size><width>200</width><height>100</height></size>{objects}</annotation>"


def coco(pictures):
    return json.dumps(
        {
            "categories": [{"id": index, "name": name.upper()} for index, name in enumerate(NAMES)],
            "images": [{"id": name, "file_name": f"{name}.JPG", "width": 200, "height": 100} for name in pictures],
            "annotations": [
                {"image_id": name, "category_id": NAMES.index(label), "bbox": [x1, y1, x2 - x1, y2 - y1]}
                for name, boxes in pictures.items()
                for label, x1, y1, x2, y2 in boxes
            ],
        }
    )


LAYOUTS = {  # the pictures' folder, the labels' place, and other files
    "ultralytics": (
        "images/{}",
        "labels/{}/*.txt",
        {"fire.yaml": "train: images/train\nval: images/val\nnames:\n  0: Smoke\n  1: Fire"},
    ),
    "roboflow": (
        "{}/images",
        "{}/labels/*.txt",
        {"data.yaml": "train: ../train/images\nval: ../val/images\nnames: [smoke, fire]"},
    ),
    "yaml of names": ("{}/images", "{}/labels/*.txt", {"data.yaml": "names: [smoke, fire]"}),
    "labelimg": ("{}", "{}/*.txt", {"train/classes.txt": "smoke\nfire\n"}),
    "voc": ("JPEGImages", "Annotations/*.xml", {"ImageSets/Main/train.txt": "a\nb\n", "ImageSets/Main/val.txt": "c\n"}),
    "cvat voc": (
        "JPEGImages",
        "Annotations/*.xml",
        {"ImageSets/Main/Train.txt": "a\nb\n", "ImageSets/Main/Validation.txt": "c\n", "SegmentationClass/a.png": None},
    ),
    "voc lists by class": (
        "JPEGImages",
        "Annotations/*.xml",
        {"ImageSets/Main/fire_train.txt": "a  1\nb -1\n", "ImageSets/Main/fire_val.txt": "c -1\n"},
    ),
    "darknet": (
        "obj",
        "obj/*.txt",
        {"obj.names": "smoke\nfire", "train.txt": "data/obj/a.JPG\ndata/obj/b.JPG", "Valid.txt": "data/obj/c.JPG"},
    ),
    "yaml of lists": (
        "images",
        "labels/*.txt",
        {
            "data.YAML": "path: ./\nTrain: a.list\nval: [lists/v.txt]\nnames: [plume, Flames]",
            "a.list": "images/a.JPG\ndata/images/b.JPG",
            "lists/v.txt": "..\\images\\c.JPG",
        },
    ),
    "roboflow voc": ("{}", "{}/*.xml", {"README.roboflow.txt": "exported"}),
    "coco": ("{}2017", "annotations/instances_{}2017.json", {}),
    "coco in one folder": ("images", "{}.json", {}),
    "roboflow coco": ("{}", "{}/_annotations.coco.json", {}),
}


def lay_out(folder, pictures, labels, others):
    for split, named in TRUTH.items():
        for name, boxes in named.items():
            put(folder / pictures.format(split) / f"{name}.JPG")
            text = coco(named) if labels.endswith("json") else {"txt": yolo, "xml": voc}[labels[-3:]](boxes)
            put(folder / labels.format(split).replace("*", name), text)
    for name, text in others.items():
        put(folder / name, text)
    return folder


def assert_truth(dataset):
    found = {
        split: {
            each.image.stem: [(n, 200 * a, 100 * b, 200 * c, 100 * d) for n, a, b, c, d in each.boxes]
            for each in samples
        }
        for split, samples in dataset.whole().splits.items()
    }
    assert found == TRUTH and dataset.splits["train"][1].present == {"fire": False, "smoke": False}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_samples(tmp_path, layout):
    assert_truth(read_dataset(lay_out(tmp_path / "my test 火", *LAYOUTS[layout])))


def test_a_yaml_may_lie_apart_from_its_pictures(tmp_path):
    lay_out(tmp_path / "sets/fire", "images/{}", "labels/{}/*.txt", {})
    put(tmp_path / "cfg/data.yaml", "path: ../sets/fire\ntrain: images/train\nval: images/val\nnames: [smoke, fire]")
    assert_truth(read_dataset(tmp_path / "cfg/data.yaml"))


def test_ids_without_names_are_not_guessed(tmp_path):
    lay_out(tmp_path, "{}/images", "{}/labels/*.txt", {})
    with pytest.raises(LabelError, match="--names smoke,fire"):
        read_dataset(tmp_path)
    assert_truth(read_dataset(tmp_path, ["Smoke", " Fire"]))


def test_names_may_rename_classes_but_not_swap_them(tmp_path):
    lay_out(tmp_path, "{}", "{}/*.txt", {"classes.txt": "smoke\nflame"})
    assert_truth(read_dataset(tmp_path, NAMES))
    with pytest.raises(LabelError, match="named both"):
        read_dataset(tmp_path, ["fire", "smoke"])


def test_the_durham_layout(tmp_path):
    for name in ("train/fire/a.png", "train/nofire/b.png", "test/fire/c.png"):
        put(tmp_path / "images-224x224" / name)
    counts = read_dataset(tmp_path / "images-224x224").whole().counts()
    assert counts == {
        "train": {"pictures": 2, "with nothing": 1, "with fire": 1},
        "test": {"pictures": 1, "with fire": 1},
    }


def test_check_lists_every_problem_and_training_refuses_them(tmp_path):
    lay_out(tmp_path, *LAYOUTS["roboflow"])
    put(tmp_path / "train/labels/a.txt", "1 .5 .5 .1 .1\n7 .5 .5 .1 .1")
    put(tmp_path / "train/labels/gone.txt", "1 .5 .5 .1 .1")
    put(tmp_path / "val/images/d.jpg", "<html>404</html>")
    put(tmp_path / "val/labels/d.txt", "")
    ran = run_firenb("data", "check", tmp_path, "--json")
    (report,) = records(ran.stdout)
    assert ran.returncode == 1 and [each["split"] for each in report["duplicates"]] == ["val"]
    for problem, expected in zip(
        report["problems"], ["gone.txt: there is no picture", "a.txt, line 2", "d.jpg: not a picture"], strict=True
    ):
        assert expected in problem
    ran = run_firenb("train", tmp_path, cwd=tmp_path)
    assert ran.returncode == 1 and "gone.txt" in ran.stderr and not (tmp_path / "runs").exists()


def test_split_train_evaluate_and_load(corpus, tmp_path):
    shutil.copytree(corpus.folder / "boxes", tmp_path / "first/mine")

    def run(*arguments, cwd=tmp_path / "moved"):
        ran = run_firenb(*arguments, cwd=cwd)
        assert ran.returncode == 0, ran.stderr
        return ran.stdout.strip()

    split = run("data", "split", "mine", "--names", "fire,smoke", cwd=tmp_path / "first")
    (tmp_path / "first").rename(tmp_path / "moved")
    assert "0 near-duplicates" in run("data", "check", split)
    folder = run("train", split, "--model", "shufflenet-onfire", "--size", 64, "--epochs", 2)
    assert firenb.load(tmp_path / "moved" / folder).spec.labels == ("fire", "smoke")

    printed = pd.DataFrame(records(run("evaluate", split, "--model", folder, "--json")))
    pd.testing.assert_frame_equal(printed, pd.read_csv(tmp_path / "moved/evaluation/metrics.csv"))
    assert {"precision-recall.png", "errors.csv", "errors.jpg"} < {
        each.name for each in tmp_path.glob("moved/evaluation/*")
    }
    assert run_firenb("evaluate", split, "--out", "evaluation", cwd=tmp_path / "moved").returncode == 2


def described(folder, text):
    lay_out(folder, "{}/images", "{}/labels/*.txt", {"data.yaml": f"names: [smoke, fire]\n{text}"})
    return folder


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("train: train/images\nval: /data/site-b/train/images", "val: there is no /data/site-b/train/images"),
        ("train: train/images\nval: site-b/val/images", "val: there is no site-b/val/images"),
        ("train: train/images\nval: val/images\ntest: images/tset", "test: there is no images/tset"),
        ("path: /content/fire\ntrain: train/images\nval: val/images", "path: there is no /content/fire"),
        ("train: train/images\nval: val.txt", "val.txt: there is no /elsewhere/val/images/c.JPG"),
        ("train: train/images\nval: ../train/images", "train and val have 2 pictures in common"),
        ("train: train/images\nval: link/images", "train and val have 2 pictures in common"),
    ],
)
def test_a_yaml_path_is_never_guessed(tmp_path, text, cause):
    put(described(folder := tmp_path / "mine", text) / "val.txt", "/elsewhere/val/images/c.JPG")
    for kind in ("images", "labels"):
        (folder / "link" / kind).mkdir(parents=True)
        for file in (folder / "train" / kind).iterdir():
            (folder / "link" / kind / file.name).symlink_to(file)
    with pytest.raises(LabelError, match=cause):
        read_dataset(folder).whole()


@pytest.mark.parametrize("path", ["mine", "../datasets/mine", "{}"])
def test_a_yaml_may_name_its_own_folder(tmp_path, path):
    folder = tmp_path / "datasets/mine"
    assert_truth(read_dataset(described(folder, f"path: {path.format(folder)}\ntrain: train\nval: val\ntest:")))


def test_a_roboflow_path_that_fits_two_folders_is_refused(tmp_path):
    put(tmp_path / "train/images/z.jpg")
    with pytest.raises(LabelError, match="could be"):
        read_dataset(lay_out(tmp_path / "mine", *LAYOUTS["roboflow"]))


def test_splits_that_share_pictures_can_be_dealt_afresh(corpus, tmp_path):
    shutil.copytree(corpus.folder / "boxes/val", tmp_path / "mine")
    put(tmp_path / "mine/data.yaml", "train: images\nval: images\nnames: [blob, smoke]")
    assert run_firenb("data", "split", "mine", "--names", "blob=fire", cwd=tmp_path).returncode == 0
    dataset = read_dataset(tmp_path / "split.json").whole()
    assert len(dataset.samples) == 24 and dataset.classes == {"blob": "fire", "smoke": "smoke"}
    assert json.loads((tmp_path / "split.json").read_text())["format"] == 2
    put(tmp_path / "mine/data.yaml", "train: /gone/images\nval: /gone/images\nnames: [blob, smoke]")
    assert read_dataset(tmp_path / "split.json").whole().splits == dataset.splits


def test_a_picture_in_two_voc_lists_or_a_line_with_none_is_a_problem(tmp_path):
    put(lay_out(tmp_path, *LAYOUTS["cvat voc"]) / "ImageSets/Main/Test.txt", "c\nd")
    missing, shared = read_dataset(tmp_path).problems
    assert "0 pictures are called d" in missing and "test and val have 1 pictures in common" in shared


def test_synonyms_are_merged_and_doubtful_names_asked_about(tmp_path):
    lay_out(tmp_path, "{}", "{}/*.txt", {"classes.txt": "smoke\nfire\nflame\nfire hydrant\nsmall_fire"})
    put(tmp_path / "train/b.txt", "2 .5 .5 .2 .2\n3 .2 .2 .1 .1")
    dataset = read_dataset(tmp_path).whole()
    assert dataset.splits["train"][1].present["fire"] and dataset.counts()["train"]["fire boxes"] == 2
    assert "flame as fire, fire hydrant as other" in str(dataset)
    put(tmp_path / "train/b.txt", "4 .5 .5 .2 .2")
    assert "--names 'small_fire=fire'" in read_dataset(tmp_path).problems[0]
    for meaning, count in {"fire": 2, "other": 1}.items():
        assert read_dataset(tmp_path, [f"small_fire={meaning}"]).whole().counts()["train"]["fire boxes"] == count


@pytest.mark.parametrize("layout", ["roboflow", "voc", "coco"])
def test_names_map_the_classes_of_each_format(tmp_path, layout):
    for file in lay_out(tmp_path, *LAYOUTS[layout]).rglob("*.[xjy]*"):
        file.write_text(re.sub("(?i)fire", "Hot", file.read_text("utf-8")), "utf-8")
    assert read_dataset(tmp_path).classes == {"smoke": "smoke", "hot": "other"}
    assert_truth(read_dataset(tmp_path, ["HOT = fire"]))
    for names, cause in {"hat=fire": "maps 'hat', but the classes are", "hot=fier": "cannot be taken as"}.items():
        with pytest.raises(LabelError, match=cause):
            read_dataset(tmp_path, [names])
    if layout != "roboflow":
        with pytest.raises(LabelError, match="only YOLO's classes have an order"):
            read_dataset(tmp_path, NAMES)


def test_names_map_folders(tmp_path):
    for name in ("Flames/a.jpg", "Neutral/b.jpg", "pos/c.jpg"):
        put(tmp_path / name)
    assert "cannot tell what its folder holds" in read_dataset(tmp_path).problems[0]
    found = [each.present for each in read_dataset(tmp_path, ["pos=smoke"]).whole().samples]
    assert found == [{"fire": True}, {"fire": False, "smoke": False}, {"smoke": True}]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("labels/a.txt", "1 .5 .5 0 .1", "a.txt, line 1: the box has no area"),
        ("labels/a.txt", "1 1.04 .5 .05 .1", "a.txt, line 1: the box lies wholly outside"),
        ("labels/a.txt", "1 10 10 40 40", "40 is no fraction"),
        ("images/a.png", None, "shares"),
        ("labels/cam/a.txt", "1 .5 .5 .1 .1", "cam/a.txt: there is no picture"),
    ],
)
def test_yolo_faults_are_problems(tmp_path, name, text, cause):
    put(lay_out(tmp_path, *LAYOUTS["roboflow"]) / "train" / name, text)
    assert cause in read_dataset(tmp_path).problems[0]


@pytest.mark.parametrize(
    ("corners", "cause"),
    [((9, 9, 9, 50), "no area"), ((201, 9, 210, 50), "wholly outside"), ((0.1, 0.1, 0.5, 0.5), "not fractions")],
)
def test_pixel_box_faults_are_problems(tmp_path, corners, cause):
    put(lay_out(tmp_path / "voc", *LAYOUTS["voc"]) / "Annotations/a.xml", voc([("fire", *corners)]))
    put(lay_out(tmp_path / "coco", *LAYOUTS["coco in one folder"]) / "val.json", coco({"c": [("fire", *corners)]}))
    assert all(cause in read_dataset(tmp_path / name).problems[0] for name in ("voc", "coco"))


def test_a_box_is_clipped_and_counts_once(tmp_path):
    put(lay_out(tmp_path, *LAYOUTS["roboflow"]) / "train/labels/a.txt", "1 .5 0 .5 1\n" * 2)
    assert_truth(dataset := read_dataset(tmp_path))
    assert dataset.notes == ["repeated boxes, counted once: 1"]


@pytest.mark.parametrize(("points", "shape"), [(".5 .1 .6 .3", [2, 2]), (".5 .1 2 0 0 0", [2, 3]), (".5 .1 1", [1, 3])])
def test_pose_rows_are_boxes(tmp_path, points, shape):
    described(tmp_path, "")
    put(tmp_path / "train/labels/a.txt", f"1 .5 .25 .5 .5 {points}")
    put(tmp_path / "val/labels/c.txt", f"0 .25 .5 .5 .5 {points.replace('.1', '.4').replace('.6', '.4')}")
    put(tmp_path / "train/labels/b.txt", f"1 .55 .2 .2 .2 {points}")
    with pytest.raises(LabelError, match=re.escape(f"kpt_shape: {shape}")):
        read_dataset(tmp_path)
    put(tmp_path / "train/labels/b.txt", "")
    put(tmp_path / "data.yaml", f"names: [smoke, fire]\nkpt_shape: {shape}")
    assert_truth(read_dataset(tmp_path))


def test_oriented_boxes_are_no_poses(tmp_path):
    put(described(tmp_path, "") / "train/labels/a.txt", "1 .25 0 .75 0 .75 .5 .25 .5")
    put(tmp_path / "val/labels/c.txt", "0 0 .25 .5 .25 .5 .75 0 .75")
    assert_truth(read_dataset(tmp_path))


@pytest.mark.parametrize(("kind", "ap"), [("coco", 1), ("voc", 0.5)])
def test_crowds_and_difficult_boxes_are_not_scored(tmp_path, kind, ap):
    """The marked box is found twice, and then a part of it, which only a crowd excuses. The other box comes last."""
    boxes = [("fire", 0, 0, 100, 100), ("fire", 150, 0, 200, 50)]
    put(tmp_path / "a.JPG")
    if kind == "coco":
        put(tmp_path / "a.json", coco({"a": boxes}).replace('"bbox"', '"iscrowd": 1, "bbox"', 1))
    else:
        put(tmp_path / "a.xml", voc(boxes).replace("<bndbox>", "<difficult>1</difficult><bndbox>", 1))
    (sample,) = read_dataset(tmp_path).whole().samples
    result = Result(read_image(sample.image), {"fire": 0.9}, {"fire": True}, labels=["fire"] * 4)
    result.boxes = np.array([[0, 0, 100, 100], [0, 0, 90, 90], [0, 0, 20, 20], [150, 0, 200, 50]], float)
    result.scores = np.array([0.9, 0.8, 0.7, 0.6])
    assert len(sample.boxes) == 2 and Evaluation([result], [sample]).scores()["boxes/fire/AP"] == ap


@pytest.mark.parametrize("layout", ["roboflow", "ultralytics", "labelimg", "yaml of names"])
def test_a_yolo_picture_with_no_label_is_background_unless_labels_look_lost(tmp_path, layout):
    next(lay_out(tmp_path, *LAYOUTS[layout]).rglob("b.txt")).unlink()
    assert_truth(dataset := read_dataset(tmp_path))
    assert "taken as background: 1" in str(dataset)
    next(tmp_path.rglob("c.txt")).unlink()
    assert "labels look lost" in read_dataset(tmp_path).problems[0]
    next(tmp_path.rglob("a.txt")).unlink()
    with pytest.raises(LabelError, match="none of its 3 pictures has a YOLO"):
        read_dataset(tmp_path)


def test_a_stray_folder_is_background_only_by_its_name(tmp_path):
    lay_out(tmp_path, "images", "labels/*.txt", {"classes.txt": "smoke\nfire", "todo/d.jpg": None})
    assert "labels look lost" in read_dataset(tmp_path).problems[0]
    assert len(read_dataset(tmp_path, ["todo=other"]).whole().samples) == 4
    (tmp_path / "todo").rename(tmp_path / "backgrounds")
    assert len(read_dataset(tmp_path).whole().samples) == 4


def test_evaluate_takes_a_plain_folder_of_negatives(corpus, tmp_path):
    shutil.copytree(corpus.folder / "skies/val/images", tmp_path / "yard")
    ran = run_firenb("evaluate", "yard", "--json", cwd=tmp_path)
    assert ran.returncode == 0 and "neither fire nor smoke" in ran.stderr
    assert {"fire/FPR", "smoke/FPR"} <= {each["score"] for each in records(ran.stdout)}


@pytest.mark.parametrize("folder", ["train/images", "pictures"])
def test_pictures_that_may_have_labels_are_no_negatives(tmp_path, folder):
    lay_out(tmp_path, "{}/images", "{}/labels/*.txt", {"pictures/0/a.jpg": None, "pictures/1/a.jpg": None})
    with pytest.raises(LabelError, match="If they show no fire or smoke, pass --names"):
        read_dataset(tmp_path / folder)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("clip.mp4", b"\0\0\0\x20ftypisom\xff\xff", "is not a dataset"),
        ("a.json", b'{"shapes": []}', "is not a dataset"),
        ("a.yaml", b"just words", "is not a dataset"),
        ("a.json", b'{"format": 1, "splits": 3}', "not in a split file's form"),
        ("a.json", b'{"images": ' + b"[" * 200_000, "nested too deeply"),
        ("a.yaml", b"names: " + b"[" * 2000, "nested too deeply"),
    ],
    ids=range(6),
)
def test_a_file_that_is_no_dataset_is_told_so(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(LabelError, match=cause):
        read_dataset(tmp_path / name)


@pytest.mark.parametrize("listing", [b"smoke\n\nfire", "smoke\nfire".encode("utf-16"), "烟\n火".encode("gbk")])
def test_a_class_list_that_cannot_be_read_is_not_taken_for_background(tmp_path, listing):
    (lay_out(tmp_path, "{}", "{}/*.txt", {}) / "classes.txt").write_bytes(listing)
    with pytest.raises(LabelError, match="name it, and save the list as UTF-8"):
        read_dataset(tmp_path)


def test_an_empty_split_list_does_not_send_its_pictures_to_training(tmp_path):
    put(lay_out(tmp_path, *LAYOUTS["cvat voc"]) / "ImageSets/Main/Validation.txt", "")
    assert "Validation.txt is empty, and 1 pictures are in no split" in read_dataset(tmp_path).problems[0]
