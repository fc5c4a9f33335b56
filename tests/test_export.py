from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import firenb
from firenb.data.augment.batches import to_input
from firenb.data.scenes import make_blaze, make_scene
from firenb.export.graph import save_model, to_onnx
from firenb.export.precision import to_float32
from firenb.infer.spec import ModelSpec
from firenb.models.network import Network
from firenb.train.transfer import read_weights


@pytest.mark.parametrize("name", ["yolov5s", "yolov5s-lightweight"])
def test_exported_detectors_equal_pytorch(name, tmp_path):
    torch.manual_seed(0)
    network = firenb.build(name)
    images = torch.from_numpy(np.stack([make_scene(seed, 192).pixels[:128] for seed in range(4)]))
    with torch.no_grad():
        for _ in range(20):  # gives the batch norms statistics
            network(to_input(images))
        expected = network.eval().predict(to_input(images[:1]))
    spec = ModelSpec(name, ("fire", "smoke"), 192, 128, (0.5, 0.5))
    model = firenb.load(save_model(to_onnx(network, 192, 128), spec, tmp_path / "model.onnx"))
    for key, found in zip(expected, model.session.run(list(expected), {"image": images[:1].numpy()}), strict=True):
        np.testing.assert_allclose(found, expected[key], atol=1e-3, rtol=1e-3)


def test_the_shipped_ember_equals_its_pytorch_weights(tmp_path):
    network, shipped = firenb.build("ember").eval(), firenb.load()
    network.load_state_dict(read_weights("ember", Path()))
    model = firenb.load(to_float32(shipped, tmp_path / "float32.onnx"))
    for seed, rows in enumerate((320, 192, 64)):
        image = make_blaze(seed, 320).pixels[None, -rows:]
        with torch.no_grad():
            expected = network.predict(to_input(torch.from_numpy(image)))
        assert list(expected) == ["verdict", "boxes", "scores", "flames"]
        exact, rounded = (each.session.run(list(expected), {"image": image}) for each in (model, shipped))
        for key, found, int8 in zip(expected, exact, rounded, strict=True):
            np.testing.assert_allclose(found, expected[key], atol=1e-3)
            assert key == "verdict" or np.abs(int8 - found).mean() < 0.05


class Redness(Network):
    """Says fire if the pixels are, in sum, much redder than they are green."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 1, 1, bias=False)
        self.conv.weight.data = torch.tensor([1, -0.7, -0.9]).view(1, 3, 1, 1)

    def forward(self, images):
        return self.conv(images).sum((2, 3))


def test_a_superpixel_model_gives_a_mask(tmp_path):
    spec = ModelSpec("redness", ("fire",), 224, 224, (0.5,), superpixels=100)
    detect = firenb.load(save_model(to_onnx(Redness(), 224, 224), spec, tmp_path / "model.onnx"))
    scene = make_scene(3, 300, fire=True, smoke=False)
    result = detect(scene.pixels[:, :280])
    truth = scene.mask[:, :280]
    assert result.has_fire and result.boxes is None and result.mask.dtype == bool
    assert (result.mask & truth).sum() / (result.mask | truth).sum() > 0.7


def test_a_network_that_folding_would_change_is_not_exported():
    class Squares(Redness):
        def forward(self, images):
            return self.conv(images.square()).mean((2, 3))

    with pytest.raises(AssertionError):
        to_onnx(Squares(), 32, 32)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nasnet-v08", "inception-v1-onfire", "inception-v3-onfire"])
def test_exported_classifiers_equal_pytorch(name, tmp_path):
    torch.manual_seed(0)
    network, images = firenb.build(name), np.stack([make_scene(seed, 96).pixels for seed in range(4)])
    with torch.no_grad():
        torch.optim.swa_utils.update_bn([to_input(torch.from_numpy(images))], network)
        expected = network.eval().predict(to_input(torch.from_numpy(images)))["verdict"][:, 0]
    spec = ModelSpec(name, ("fire",), 96, 96, (0.5,))
    model = firenb.load(save_model(to_onnx(network, 96, 96), spec, tmp_path / "model.onnx"))
    np.testing.assert_allclose([model(each).fire for each in images], expected, atol=1e-4)
    assert expected.std() > 1e-3


@pytest.mark.slow
def test_a_graph_for_any_shape_places_its_boxes_as_pytorch_does(pixels, tmp_path):
    network, spec = firenb.build("ember").eval(), ModelSpec("ember", ("fire", "smoke"), 64, 64, (0.5, 0.5))
    model, image = (
        firenb.load(save_model(to_onnx(network, 128, 128, True), spec, tmp_path / "a.onnx")),
        pixels[:96, :160],
    )
    with torch.no_grad():
        expected = network.predict(to_input(torch.from_numpy(image[None].copy())))["boxes"]
    np.testing.assert_allclose(model.session.run(["boxes"], {"image": image[None]})[0], expected, atol=1e-4)
