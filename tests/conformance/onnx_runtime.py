"""Helpers that run exported files, each of which must first pass ONNX's own checks."""

import importlib
from collections import Counter

import pytest

onnx = pytest.importorskip("onnx", reason="needs ONNX to export")
onnxruntime = pytest.importorskip("onnxruntime", reason="needs ONNX Runtime to compare with")
predict_onnx = importlib.import_module("examples.predict_onnx")  # only now, as it needs that


def run_onnx(path, x):
    """Validate the file, run it on `x` in ONNX Runtime, and return its outputs by name."""
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    outputs = session.run(None, {session.get_inputs()[0].name: x})
    return {info.name: y for info, y in zip(session.get_outputs(), outputs, strict=True)}


def run_in_opencv(path, x, *names):
    cv2 = pytest.importorskip("cv2", reason="needs OpenCV to compare with")
    network = cv2.dnn.readNetFromONNX(str(path))
    network.setInput(x)
    return network.forward(names)


def count_node_types(path):
    """Count the file's nodes by op type."""
    return Counter(node.op_type for node in onnx.load(path).graph.node)
