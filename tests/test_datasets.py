import json
import shutil

import pandas as pd
import pytest
from conftest import records, run_firenb
from PIL import Image

import firenb
from firenb.data.datasets import read_dataset
from firenb.data.labels import LabelError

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
    put(tmp_path / "train/images/unlabelled.jpg")
    put(tmp_path / "val/images/d.jpg", "<html>404</html>")
    put(tmp_path / "val/labels/d.txt", "")
    ran = run_firenb("data", "check", tmp_path, "--json")
    (report,) = records(ran.stdout)
    assert ran.returncode == 1 and [each["split"] for each in report["duplicates"]] == ["val"]
    for problem, expected in zip(
        report["problems"], ["a.txt, line 2", "no label file", "d.jpg: not a picture"], strict=True
    ):
        assert expected in problem
    ran = run_firenb("train", tmp_path, cwd=tmp_path)
    assert ran.returncode == 1 and "a.txt, line 2" in ran.stderr and not (tmp_path / "runs").exists()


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
