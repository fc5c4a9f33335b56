import pytest

from firenb.measure.peers import peers_python
from firenb.report.runtimes import contenders

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["yolov5s", "yolov5s-lightweight"])
def test_mnn_computes_what_onnx_runtime_does(name):
    with contenders(name, 128, peers_python()) as calls:
        assert [calls["MNN"](), calls["MNN"]()] == pytest.approx([calls["ONNX Runtime"]()] * 2, rel=1e-2)
