import runpy
import sys

from tests.backends.closeness import assert_close
from tests.conformance.onnx_runtime import run_onnx
from tests.support.manual import ROOT

PATH = ROOT / "examples" / "vision_transformer.py"


def test_the_transformer_learns_where_the_discs_are_and_its_export_agrees(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", [str(PATH), str(tmp_path / "vit.onnx")])
    example = runpy.run_path(str(PATH))
    images, labels = example["draw_batch"](100)
    logits = run_onnx(tmp_path / "vit.onnx", images.numpy())["output"]
    assert_close(logits, example["model"](images))
    assert (logits.argmax(1) == labels.numpy()).mean() > 0.85  # chance is 0.25
    assert len(PATH.read_text(encoding="utf-8").splitlines()) < 60
