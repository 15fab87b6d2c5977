import numpy as np

from scratchnet import nn, optim
from scratchnet.nn.state import load_tensors
from tests.backends.closeness import assert_close


def update_with_values(average, values):
    """Set all of the source's floats to each value in turn, and update."""
    for value in values:
        for tensor in average.source.named_tensors().values():
            if tensor.dtype.kind == "f":
                tensor.data.fill(value)
        average.update()


def test_decay_warms_up_from_zero(backend):
    average = optim.WeightAverage(nn.ConvNorm(2, 2).to(backend))
    for value, expected in (10, 10), (20, 19), (8, 10):  # at decays of 0, 1/10 and 2/11
        update_with_values(average, [value])
        for array in average.model.state_dict().values():
            assert_close(array, np.full(array.shape, expected))


def test_later_updates_use_the_given_decay(backend):
    average = optim.WeightAverage(nn.Linear(1, 1).to(backend), decay=0.5)
    update_with_values(average, [8] * 10 + [0] * 3)
    assert_close(average.model.weight, [[1]])


def test_shared_layer_is_averaged_once_an_update():
    shared = nn.Linear(1, 1)
    average = optim.WeightAverage(nn.Sequential(shared, shared))
    update_with_values(average, [10, 20])
    assert_close(average.model.layers[1].weight, [[19]])


def test_average_is_a_copy_in_eval_that_leaves_its_source_alone():
    source = nn.Sequential(nn.Linear(1, 1), nn.Dropout())
    optim.SGD(source.parameters(), 0.1, 0.9)
    average = optim.WeightAverage(source)
    update_with_values(average, [10, 20])
    assert source.layers[0].weight.item() == 20
    assert source.layers[1].training and not average.model.layers[1].training


def test_saved_average_resumes_where_it_was(backend):
    first, second = (optim.WeightAverage(nn.Linear(1, 1).to(backend)) for _ in range(2))
    update_with_values(first, [10, 20])
    load_tensors(second.named_tensors(), {k: t.numpy() for k, t in first.named_tensors().items()})
    update_with_values(second, [8])
    assert_close(second.model.weight, [[10]])
