import numpy as np

from scratchnet import nn
from scratchnet.data import images
from scratchnet.data.classes import ImageClass
from scratchnet.modelfile import Model
from scratchnet.watcher import SILENT
from scratchnet_apps.common import prediction
from tests.data.samples import write_images


def test_the_next_batch_is_decoded_between_submitting_a_batch_and_waiting_for_it(
    tmp_path, monkeypatch
):
    write_images(tmp_path, *(f"{index}.png" for index in range(5)))
    model, events = Model(nn.Sequential(), (ImageClass("0", "only"),), side=4), []

    def read_squares(paths, side):
        events.append("decode")
        return images.read_squares(paths, side)

    def submit(pixels):
        events.append("submit")
        return lambda: events.append("wait") or (np.ones((len(pixels), 1)), np.zeros(len(pixels)))

    monkeypatch.setattr(prediction, "read_squares", read_squares)
    predictions = prediction.classify_inputs(tmp_path, model, submit, 2, SILENT)
    assert [prediction.path for prediction in predictions] == [
        str(tmp_path / f"{i}.png") for i in range(5)
    ]
    assert events == ["decode", *["submit", "decode", "wait"] * 2, "submit", "wait"]
