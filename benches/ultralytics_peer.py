"""YOLO11n from scratch, as the peer for `scratchnet detect train`.

Ultralytics is under the AGPL, so this runs in an environment of its own, and imports none of ours:

    python benches/ultralytics_peer.py TRAIN_IMAGES TEST_IMAGES CLASSES EPOCHS
"""

import json
import os
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path


def main(train: str, test: str, classes: str, epochs: str) -> None:
    os.environ["YOLO_OFFLINE"] = "true"  # or it reports its use over the network
    import torch
    from ultralytics import YOLO

    timestamps: list[float] = []
    model = YOLO("yolo11n.yaml")
    # By itself it leaves a core idle.
    model.add_callback("on_train_start", lambda _: torch.set_num_threads(os.cpu_count()))
    for event in "on_train_start", "on_train_epoch_end":
        model.add_callback(event, lambda _: timestamps.append(time.monotonic()))
    with tempfile.TemporaryDirectory() as directory:
        data = Path(directory, "data.yaml")
        data.write_text(json.dumps({"train": train, "val": test, "nc": int(classes)}))
        scores = model.train(
            data=data, epochs=int(epochs), imgsz=416, val=False, amp=False, plots=False,
            project=directory,
        )  # fmt: skip
    seconds = [round(end - start, 1) for start, end in pairwise(timestamps)]
    print(json.dumps({"map50": scores.box.map50, "map": scores.box.map, "epochs": seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
