"""Object detection around a `Detector` or `Detr` network.

- `predictor`: `Finder`, which predicts boxes in frames of any size.
- `tiling` and `scale_selection`: tiled inference, and the choice of its scale.
- `detr_tiling`: DETR's resizing and tiles.
- `metrics`: mAP, precision, recall and the confusion matrix.
- `mosaic` and `anchors`: mosaic augmentation and k-means anchors, for training.
- `darknet`: the importer of Darknet's `.cfg` and `.weights` files.

Non-maximum suppression (NMS) is `nms` in `scratchnet/backends/portable/detection.py`.
"""
