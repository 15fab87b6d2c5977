import numpy as np
import pytest

from scratchnet import Tensor, nn
from tests.backends.closeness import assert_close


def make_ones(*shape, backend=None):
    return Tensor(np.ones(shape, np.float32), backend=backend)


def test_convolution_is_a_cross_correlation(backend):
    x = Tensor(np.arange(6, dtype=np.float32).reshape(1, 2, 3, 1), backend=backend)
    weight = Tensor(np.float32([1, 10, 100, 1000]).reshape(2, 2, 1, 1), backend=backend)
    assert nn.conv2d(x, weight).numpy().ravel().tolist() == [4310, 5421]


def test_cross_entropy_of_equal_logits_is_the_log_of_the_class_count(backend):
    loss = nn.cross_entropy(
        make_ones(3, 43, backend=backend) * 1e4, np.array([0, 7, 42]), label_smoothing=0.1
    )
    assert_close(loss, np.log(43))


@pytest.mark.parametrize("label", [-1, 5])
def test_class_index_out_of_range_gives_a_loss_of_nan(label, backend):
    assert np.isnan(nn.cross_entropy(make_ones(2, 5, backend=backend), np.array([0, label])).item())


def test_layers_in_sequence_give_the_expected_shapes():
    layers = [
        (nn.Conv2d(3, 4, (3, 5), stride=(1, 2), padding=1), (2, 12, 8, 4)),
        (nn.MaxPool2d(3, 2, 1), (2, 6, 4, 4)),
        (nn.AvgPool2d((3, 2)), (2, 2, 2, 4)),
        (nn.Flatten(), (2, 16)),
        (nn.Linear(16, 5, bias=False), (2, 5)),
    ]
    for end, (_, shape) in enumerate(layers, 1):
        model = nn.Sequential(*(layer for layer, _ in layers[:end]))
        assert model(make_ones(2, 12, 17, 3)).shape == shape


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.ReLU(), [0, np.log(3)]),
        (nn.ReLU(0.5), [-np.log(3) / 2, np.log(3)]),
        (nn.Sigmoid(), [0.25, 0.75]),
        (nn.Tanh(), [-0.8, 0.8]),
    ],
)
def test_activations_have_their_known_values(layer, expected):
    assert_close(layer(Tensor(np.log([1 / 3, 3]))), expected)


def test_initial_weights_are_uniform_within_one_over_sqrt_fan_in():
    with nn.seeded(0):
        layers = nn.Linear(144, 100), nn.Conv2d(32, 100, 3, groups=2), nn.ConvNorm(16, 100)
    for layer in layers:
        quantiles = np.quantile(layer.weight.numpy(), [0, 0.25, 0.5, 0.75, 1])
        assert_close(quantiles, np.linspace(-1, 1, 5) / 12, 0.03)


INVALID_CALLS = {
    "channels first": (
        lambda: nn.Conv2d(3, 4, 3)(make_ones(2, 3, 8, 8)),
        r"expected images \[N, H, W, C\]",
    ),
    "block, channels first": (
        lambda: nn.ResidualBlock(3, 4, 4)(make_ones(2, 3, 8, 8)),
        r"expected images \[N, H, W, C\]",
    ),
    "no batch axis": (
        lambda: nn.ConvNorm(3, 4)(make_ones(8, 8, 3)),
        r"got float32 of shape \(8, 8, 3\)",
    ),
    "empty batch": (
        lambda: nn.MaxPool2d(2)(make_ones(0, 8, 8, 3)),
        r"got float32 of shape \(0, 8, 8, 3\)",
    ),
    "bytes": (
        lambda: nn.ConvNorm(3, 4)(make_ones(1, 4, 4, 3).astype(np.uint8)),
        "float images .* got uint8",
    ),
    "small map": (lambda: nn.Conv2d(3, 4, 5)(make_ones(1, 4, 9, 3)), "doesn't fit in a map of 4×9"),
    "small pool": (lambda: nn.MaxPool2d(2)(make_ones(1, 1, 2, 3)), "doesn't fit in a map of 1×2"),
    "block, small pool": (
        lambda: nn.ResidualBlock(3, 4, 4, pool="max")(make_ones(2, 1, 2, 3)),
        "fit in a map of 1×2",
    ),
    "block, unknown pool": (lambda: nn.ResidualBlock(3, 4, 4, pool="mean"), "got 'mean'"),
    "stride": (lambda: nn.ConvNorm(3, 4, stride=0), "must be positive"),
    "padding": (lambda: nn.ConvNorm(3, 4, padding=-1), "padding can't be negative"),
    "pool padding": (
        lambda: nn.max_pool2d(make_ones(1, 4, 4, 1), 2, 2, 2),
        "at most half of kernel_size",
    ),
    "groups": (lambda: nn.Conv2d(4, 6, 3, groups=4), "divisible by groups=4"),
    "slope": (
        lambda: nn.ConvNorm(3, 4, negative_slope=-1)(make_ones(1, 4, 4, 3)),
        "between 0 and 1, got -1",
    ),
    "residual": (
        lambda: nn.ConvNorm(3, 4)(make_ones(2, 4, 4, 3), make_ones(1, 4, 4, 4)),
        r"residual.shape == \(2, 4, 4, 4\), got \(1, 4, 4, 4\)",
    ),
    "features": (lambda: nn.Linear(4, 2)(make_ones(3, 5)), r"in_features=4, got 5"),
    "norm": (lambda: nn.BatchNorm(4)(make_ones(2, 4, 1)), r"input.shape\[-1\].* got 1 channels"),
    "dropout": (lambda: nn.Dropout(2), "p <= 1, got 2"),
    "float labels": (
        lambda: nn.cross_entropy(make_ones(3, 3), make_ones(3)),
        r"integer targets \[N, ...\]",
    ),
    "few labels": (
        lambda: nn.cross_entropy(make_ones(3, 3), np.array([0])),
        r"int64 of shape \(1,\)",
    ),
}


@pytest.mark.parametrize("name", INVALID_CALLS)
def test_invalid_call_raises_with_its_cause(name):
    call, message = INVALID_CALLS[name]
    with pytest.raises(ValueError, match=message):
        call()
