import runpy
import sys

from tests.backends.closeness import assert_close
from tests.conformance.onnx_runtime import run_onnx
from tests.support.manual import ROOT

PATH = ROOT / "examples" / "unet.py"


def test_the_unet_learns_to_segment_and_its_export_runs_at_another_size(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", [str(PATH), str(tmp_path / "unet.onnx")])
    example = runpy.run_path(str(PATH))
    images, masks = example["draw_batch"](16, side=40)
    logits = run_onnx(tmp_path / "unet.onnx", images.numpy())["output"]
    assert_close(logits, example["model"](images))
    for label in range(3):  # telling discs from squares needs the pooled context
        assert (logits.argmax(3)[masks.numpy() == label] == label).mean() > 0.6
    assert len(PATH.read_text(encoding="utf-8").splitlines()) < 60
