import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import confusion_matrix
from torchvision import ops

from firenb.data.augment.batches import Batches
from firenb.data.augment.settings import Augment
from firenb.data.labels import LabelError, format_yolo, parse_yolo
from firenb.data.samples import LABELS, Box
from firenb.infer.boxes import pairwise_iou, suppress
from firenb.losses.iou import iou_loss, iou_terms
from firenb.measure.detections import box_scores, match
from firenb.measure.verdicts import verdict_scores

span = st.lists(st.integers(0, 100), min_size=2, max_size=2, unique=True).map(sorted)
box = st.tuples(span, span).map(lambda xy: [xy[0][0] / 100, xy[1][0] / 100, xy[0][1] / 100, xy[1][1] / 100])
boxes = st.lists(box, min_size=1, max_size=12).map(np.array)


@given(box, box, st.sampled_from([1, 2, 3]))
def test_ciou_is_torchvisions_and_has_finite_gradients(first, second, power):
    a, b = torch.tensor([first], dtype=torch.float64, requires_grad=True), torch.tensor([second], dtype=torch.float64)
    torch.testing.assert_close(iou_loss(iou_terms(a, b)), ops.complete_box_iou_loss(a, b), atol=1e-3, rtol=0)
    assert torch.autograd.grad(iou_loss(iou_terms(a, b), power).sum(), a)[0].isfinite().all()


@given(boxes, st.integers(0, 99))
def test_suppression_leaves_no_overlap_and_drops_nothing_without_cause(candidates, seed):
    scores = np.random.default_rng(seed).random(len(candidates), np.float32)
    kept = suppress(candidates, scores, confidence=0)
    overlap = pairwise_iou(candidates, candidates[kept])
    assert (np.triu(overlap[kept], 1) <= 0.5 + 1e-6).all()
    assert ((overlap >= 0.5 - 1e-6) & (scores[kept] >= scores[:, None])).any(1).all()


@given(st.lists(boxes, min_size=1, max_size=4))
def test_the_truth_scores_an_ap_of_one_and_nothing_zero(truths):
    perfect = [np.column_stack([each, np.ones(len(each))]) for each in truths]
    assert box_scores(match(perfect, truths))["AP"] == 1
    assert box_scores(match([np.empty((0, 5))] * len(truths), truths))["AP"] == 0


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1))
def test_rates_follow_scikit_learns_confusion_matrix(pairs):
    truth, said = np.array(pairs).T
    counts, scores = confusion_matrix(truth, said, labels=[False, True]), verdict_scores(truth, said)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose([scores["FPR"], scores["TPR"]], counts[:, 1] / counts.sum(1))


@given(st.lists(st.tuples(st.sampled_from(LABELS), box)), st.sampled_from(["\n", "\r\n", "\r", " \n\n"]))
def test_yolo_text_round_trips(rows, ending):
    written = [Box(label, *corners) for label, corners in rows]
    read = parse_yolo(format_yolo(written).replace("\n", ending), LABELS)
    assert [each.label for each in read] == [each.label for each in written]
    np.testing.assert_allclose([each[1:] for each in read], [each[1:] for each in written], atol=1e-5)


@pytest.mark.parametrize(
    "row", ["2 .5 .5 .1 .1", "-1 .5 .5 .1 .1", "0 .5 .5 .1", "0 .5 .5 -.1 .1", "0 nan .5 .1 .1", "0 0,5 0,5 0,1 0,1"]
)
def test_a_bad_yolo_row_names_its_file_and_line(row):
    with pytest.raises(LabelError, match="a.txt, line 2: "):
        parse_yolo(f"0 .5 .5 .1 .1\n{row}", LABELS, "a.txt")


@given(st.integers(0, 999), st.integers(0, 11), st.booleans())
def test_augmented_boxes_lie_inside_and_agree_with_verdicts(corpus, seed, number, grow):
    augment = Augment(mosaic=0.5, grow=grow)
    samples = corpus.read("boxes", "val")[:8]
    batch = Batches(samples, LABELS, size=128, batch=4, epochs=6, augment=augment, seed=seed)[number]
    assert ((batch.boxes[:, 2:] >= 0) & (batch.boxes[:, 2:] <= batch.images.shape[1])).all()
    assert (batch.boxes[:, 4:] > batch.boxes[:, 2:4]).all()
    assert set(map(tuple, batch.boxes[:, :2].tolist())) == set(map(tuple, (batch.verdicts == 1).nonzero().tolist()))
