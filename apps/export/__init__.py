"""Exporting the apps' models as ONNX files that give the same predictions as `predict`."""
