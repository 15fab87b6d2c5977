from dataclasses import astuple

from scratchnet import nn
from scratchnet.nn.summary import summarize


def test_each_layer_has_its_expected_shape_parameters_and_flops(backend):
    body = nn.Sequential(nn.Conv2d(3, 4, 3, stride=2, padding=1), nn.ResidualBlock(4, 5, 6))
    network = nn.Sequential(body, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(24, 7)).to(backend)
    kernels = 9 * 4 * 5 + 9 * 5 * 6 + 4 * 6
    assert [astuple(row) for row in summarize(network, (8, 8, 3))] == [
        ("Conv2d", (4, 4, 4), 108 + 4, 2 * 16 * 108),
        ("ResidualBlock", (4, 4, 6), kernels + 2 * (5 + 6 + 6), 2 * 16 * kernels),
        ("MaxPool2d", (2, 2, 6), 0, 0),
        ("Flatten", (24,), 0, 0),
        ("Linear", (7,), 168 + 7, 2 * 168),
    ]


def test_a_summary_leaves_the_norms_statistics_alone():
    norm = nn.BatchNorm(3)
    summarize(norm, (4, 4, 3))
    assert norm.running_var.numpy().tolist() == [1, 1, 1]
