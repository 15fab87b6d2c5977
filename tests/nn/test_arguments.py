"""No layer ignores an argument, or computes in an integer type that would wrap or truncate."""

import inspect
import pkgutil

import numpy as np
import pytest

from scratchnet import Tensor, concatenate, nn, optim
from scratchnet.serialization import serialize
from tests.backends.closeness import assert_close

LAYER_TYPES = [cls for cls in vars(nn).values() if inspect.isclass(cls)]
WITHOUT_ARGUMENTS = [cls for cls in LAYER_TYPES if cls.__init__ is object.__init__]
FLOAT_LAYERS = {cls: () for cls in WITHOUT_ARGUMENTS if cls is not nn.Module} | {
    nn.Linear: (3, 2), nn.BatchNorm: (3,), nn.ReLU: (0.1,), nn.Dropout: (0.3,),
    nn.Standardize: (), nn.CovariancePool: (5,), nn.Resize: (3,),
}  # fmt: skip
INTEGER_RANGES = {"uint8": (1, 80), "int8": (-80, 80), "int64": (-80, 80), "bool": (0, 2)}


@pytest.mark.parametrize("cls", WITHOUT_ARGUMENTS)
def test_a_layer_without_arguments_refuses_them(cls):
    for args, kwargs in ((2,), {}), ((), {"start_dim": 2}):
        with pytest.raises(TypeError, match=rf"{cls.__name__}\(\) takes no arguments"):
            cls(*args, **kwargs)


@pytest.mark.parametrize("inplace", [True, False, np.True_])
def test_relu_takes_a_boolean_as_inplace(inplace):
    assert nn.ReLU(inplace)(Tensor([-2.0, 3.0])).numpy().tolist() == [0, 3]
    assert serialize(nn.ReLU(inplace)) == {"type": "ReLU", "arguments": {"slope": 0}}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Parameter([1.0], Tensor(0).backend), "requires_grad must be"),
        (lambda: nn.BatchNorm(2, 1e-5, 0.1), "pass them by keyword"),
        (lambda: nn.BatchNorm(2, 1e-5), "pass them by keyword"),
        (lambda: optim.SGD([nn.Parameter([1.0])], 0.1, 0.9, True), "`nesterov` by keyword"),
        (lambda: Tensor([[1.0]]).mean(0, 1), "keepdim must be"),
    ],
)
def test_a_positional_argument_meant_for_another_parameter_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_batch_norm_takes_any_momentum_by_keyword():
    assert nn.BatchNorm(2, momentum=1e-5).momentum == 1e-5


def test_a_fractional_size_is_refused():
    with pytest.raises(ValueError, match=r"sequence of integers, got 2\.5"):
        nn.Conv2d(1, 1, 2.5)


@pytest.mark.parametrize("dtype", INTEGER_RANGES)
@pytest.mark.parametrize("cls", FLOAT_LAYERS)
def test_layers_treat_integers_as_floats(cls, dtype, backend, rng):
    values = rng.integers(*INTEGER_RANGES[dtype], (2, 4, 4, 3)).astype(dtype)
    outputs = []
    for x in values, values.astype(np.float32):
        with nn.seeded(0):
            outputs.append(cls(*FLOAT_LAYERS[cls]).to(backend)(Tensor(x, backend=backend)))
    assert_close(outputs[0].numpy().astype(np.float32), outputs[1])


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (Tensor.exp, np.exp([3.0, 80])),
        (Tensor.log, np.log([3.0, 80])),
        (Tensor.tanh, np.tanh([3.0, 80])),
        (Tensor.log_softmax, [-77, 0]),
        (lambda x: nn.cross_entropy(x[None], np.array([0])), 77),
    ],
)
def test_float_functions_promote_uint8_to_float32(function, expected, backend):
    result = function(Tensor(np.array([3, 80], np.uint8), backend=backend))
    assert result.dtype == np.float32
    assert_close(result, expected)


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
def test_reductions_take_pytorchs_and_numpys_keywords(name, rng):
    values = rng.standard_normal((2, 3, 4))
    reduce, expected = getattr(Tensor(values), name), getattr(values, name)(1, keepdims=True)
    result = reduce(dim=1, keepdim=True)
    assert_close(result.values if name in ("max", "min") else result, expected)
    assert_close(reduce(axis=1, keepdims=True), expected)
    with pytest.raises(TypeError, match="either dim or axis"):
        reduce(dim=0, axis=1)


@pytest.mark.parametrize("keyword", ["dim", "axis"])
def test_softmax_and_concatenate_take_dim_or_axis(keyword):
    x = Tensor(np.zeros((2, 4)))
    assert_close(x.softmax(**{keyword: 0}), np.full((2, 4), 0.5))
    assert_close(x.log_softmax(**{keyword: 0}), np.full((2, 4), np.log(0.5)))
    assert concatenate([x, x], **{keyword: 1}).shape == (2, 8)


def test_softmax_with_axis_none_normalizes_over_all_axes():
    x = Tensor(np.zeros((2, 4)))
    assert_close(x.softmax(axis=None), np.full((2, 4), 1 / 8))
    assert_close(x.log_softmax(None), np.full((2, 4), np.log(1 / 8)))


def test_no_exported_function_shadows_a_submodule():
    names = [module.name for module in pkgutil.iter_modules(nn.__path__)]
    assert [name for name in names if callable(getattr(nn, name, None))] == []


def make_optimizer(optimizer_type):
    return optimizer_type([{"params": nn.Parameter([1.0]), "momentum": 0}], 0.1)


@pytest.mark.parametrize(
    ("make", "name", "replacement"),
    [
        (lambda: nn.BatchNorm(2), "gain", "weight"),
        (lambda: nn.BatchNorm(2), "epsilon", "eps"),
        (lambda: nn.ConvNorm(2, 2), "slope", "negative_slope"),
        (nn.ReLU, "slope", "negative_slope"),
        (nn.Dropout, "rate", "p"),
        (nn.Upsample, "factor", "scale_factor"),
        (lambda: make_optimizer(optim.SGD), "decay", "weight_decay"),
        (lambda: make_optimizer(optim.AdamW), "rate", "lr"),
        (lambda: optim.WeightAverage(nn.Linear(1, 1)), "keep", "decay"),
    ],
)
def test_assigning_to_a_name_that_would_have_no_effect_raises(make, name, replacement):
    instance = make()
    assert hasattr(instance, replacement)
    with pytest.raises(AttributeError, match=f"`{name}` .* use {replacement}$"):
        setattr(instance, name, 0)


@pytest.mark.parametrize(("base", "name"), [(optim.WarmCosine, "rate"), (optim.SGD, "set_rate")])
def test_overriding_a_method_that_is_never_called_raises(base, name):
    with pytest.raises(AttributeError, match=f"`{name}`"):
        type("Subclass", (base,), {name: lambda self: None})


def test_the_learning_rate_array_cannot_be_replaced():
    with pytest.raises(AttributeError, match="lr"):
        make_optimizer(optim.SGD).lr = 0.5
