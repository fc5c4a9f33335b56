import pytest

from firenb.measure.peers import peers_python
from firenb.report.bench import bench
from firenb.report.runtimes import contenders

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["yolov5s", "yolov5s-lightweight"])
def test_mnn_computes_what_onnx_runtime_does(name):
    with contenders(name, 128, peers_python()) as calls:
        assert [calls["MNN"](), calls["MNN"]()] == pytest.approx([calls["ONNX Runtime"]()] * 2, rel=1e-2)


def test_ember_is_timed_beside_the_faster_yolo26n():
    row = next(bench("ember", seconds=0.1))
    assert row["peer"] in ("yolo26n, fp32", "yolo26n, int8") and row["peer_ms"] > 0
