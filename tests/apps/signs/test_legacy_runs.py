"""A run that began under the data rules of version 0.1.0 resumes under them."""

import numpy as np
import pytest
from PIL import Image

from scratchnet.data import use_legacy_rules
from scratchnet.training.runs import Run
from scratchnet.training.trainer import Trainer
from scratchnet_apps.signs.training import train
from tests.data.samples import write_images
from tests.data.test_fingerprints import draw_scene, save_image, save_scenes

pytestmark = pytest.mark.usefixtures("tiny_signs")


def write_table(root, heading, cells):
    write_images(root, *(f"{index}.png" for index in range(12)))
    rows = (f"{index}.png,{index % 2},{cells[index // 4]}\n" for index in range(12))
    (root / "labels.csv").write_text(f"path,label,{heading}\n" + "".join(rows))


def write_partition(root):
    write_table(root, "partition", ["train", "train", "test"])


def write_folds(root):
    write_table(root, "fold", "012")


def write_copies(root):
    save_scenes(root / "train", range(6))
    save_scenes(root / "val", range(4, 10), quality=70)


def write_deep_images(root):
    for seed in range(8):
        values = np.asarray(draw_scene(seed).convert("L"), np.uint16) * 8 + 7000
        save_image(Image.fromarray(values), root / f"{seed % 2}/{seed}.png")


def write_chinese_splits(root):
    write_images(
        root, *(f"{s}/{key}/{i}.png" for s in ("训练集", "测试集") for key in "ab" for i in "12")
    )


# The digests are those that version 0.1.0 wrote.
CASES = [
    (write_partition, "a6e928825b94"),
    (write_folds, "a6e928825b94"),
    (write_copies, None),  # JPEG encoders differ.
    (write_deep_images, "9a416e01e62c"),
    (write_chinese_splits, "8954ca1fd950"),
]


@pytest.mark.parametrize(("write_data", "digest"), CASES)
def test_an_interrupted_run_resumes_under_its_original_data_rules(
    write_data, digest, tmp_path, monkeypatch
):
    def stop_second_epoch(trainer, *arguments, run_epoch=Trainer.epoch):
        if (stopped / "checkpoint.safetensors").exists():
            raise KeyboardInterrupt
        return run_epoch(trainer, *arguments)

    write_data(data := tmp_path / "data")
    whole, stopped = tmp_path / "whole", tmp_path / "stopped"
    with use_legacy_rules(), monkeypatch.context() as patch:
        train(data, whole, epochs=2)
        patch.setattr("scratchnet.training.fitting.CHECKPOINT_SECONDS", 0)
        patch.setattr(Trainer, "epoch", stop_second_epoch)
        with pytest.raises(KeyboardInterrupt):
            train(data, stopped, epochs=2)
    assert digest in (None, Run.read(stopped).data_digest[:12])
    train(data, stopped, epochs=2)
    for name in ("metrics.jsonl", "model.safetensors"):
        assert (stopped / name).read_bytes() == (whole / name).read_bytes()
