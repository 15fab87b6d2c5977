import builtins
import math
import operator
import sys

import numpy as np
import pytest

import scratchnet as sn
from scratchnet import Tensor, get_backend, nn, no_grad
from scratchnet.tensor import observing


@pytest.mark.parametrize(
    ("data", "dtype"),
    [(1.5, "float32"), ([[1, 2.5]], "float32"), ([1, 2], "int64"), (np.ones(2), "float64")],
)
def test_arrays_keep_their_type_and_python_floats_become_float32(data, dtype, backend):
    tensor = Tensor(data, backend=backend)
    assert (tensor.dtype, tensor.shape) == (dtype, np.shape(data))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("number", [2, 2.0, np.sqrt(4), np.int64(2), np.float32(2)], ids=repr)
def test_python_number_never_promotes_a_tensors_dtype(number, dtype, backend):
    x = Tensor(np.array([4], dtype), backend=backend)
    results = x + number, number - x, number * x, x / number, x**number
    assert [(y.item(), y.dtype) for y in results] == [(y, dtype) for y in (6, -2, 8, 2, 16)]


def test_python_float_keeps_its_precision_with_float64_and_integer_tensors():
    assert (Tensor(np.ones(1)) * 0.1).item() == 0.1
    assert (Tensor([3]) * 0.5).item() == 1.5


@pytest.mark.parametrize(
    ("float_dtype", "integer_dtype", "expected"),
    [("float64", "int64", "float64"), ("float32", "int64", "float32"),
     ("float16", "uint8", "float16"), ("float16", "int64", "float32")],
)  # fmt: skip
def test_integer_operand_never_promotes_to_float64(float_dtype, integer_dtype, expected):
    x, n = sn.ones(1, dtype=float_dtype), sn.ones(1, dtype=integer_dtype)
    results = x + n, n / x, n @ x, sn.cat([x, n]), x.clamp(n), sn.where(x > 0, n, x)
    assert {y.dtype.name for y in results} == {expected}


def test_constructor_rejects_sizes():
    with pytest.raises(TypeError, match=r"zeros\(\) takes sizes"):
        Tensor(2, 3)


def test_zero_dimensional_tensor_formats_as_a_number():
    assert f"{Tensor(0.5)} {Tensor(0.5):.2f}" == "0.5 0.50"


@pytest.mark.parametrize("descending", [False, True])
def test_long_rows_sort_as_on_the_portable_back_end(descending, rng):
    values = np.array([np.nan, -np.nan, np.inf, -np.inf, 0, -0.0, 1e-45, -1, -2, 3], np.float32)
    rows = rng.choice(values, (100, 3))
    expected = Tensor(rows, backend=get_backend("portable")).argsort(0, descending)
    assert Tensor(rows).argsort(0, descending).tolist() == expected.tolist()


def test_small_integer_powers_keep_their_signs(backend):
    x = Tensor([-2.0, 3], backend=backend)
    assert [*(x**3).tolist(), *(x**4).tolist()] == pytest.approx([-8, 27, 16, 81])


def test_mean_of_booleans_is_float32():
    accuracy = (Tensor([1, 2]) == 1).mean()
    assert (accuracy.item(), accuracy.dtype) == (0.5, np.float32)


def test_star_import_shadows_no_builtin_and_no_standard_module():
    exec("from scratchnet import *", namespace := {})
    assert namespace["Tensor"] is Tensor
    assert namespace.keys() & {*vars(builtins), *vars(math), *sys.stdlib_module_names} == set()


def test_array_on_the_left_gives_a_tensor_with_a_gradient(backend):
    x, array = Tensor([1.0, 2.0], True, backend), np.array([[3, 4]], np.float32)
    (array @ x + (array * x + (array - x) + array / x).sum()).backward()
    assert x.grad.numpy().tolist() == [3 + 3 - 1 - 3, 4 + 4 - 1 - 1]


def test_gradient_has_the_dtype_of_its_tensor_under_promotion():
    single, double = Tensor([2.0], requires_grad=True), Tensor(np.ones(1), requires_grad=True)
    (single * double).backward()
    assert (single.grad.dtype, double.grad.dtype) == (np.float32, np.float64)


def test_numpy_is_a_copy(backend):
    x = Tensor([1.0], backend=backend)
    x.numpy()[0] = 9
    assert x.item() == 1


def test_numpy_and_the_constructor_read_a_tensor_as_its_values(backend):
    x = Tensor([[1.0, 2.0]], True, backend)
    for values in np.asarray(x), Tensor(x).numpy():
        assert (values.dtype, values.tolist()) == (np.float32, [[1, 2]])


def test_min_supports_unsigned_integers(backend):
    pixels = Tensor(np.array([[0, 7], [200, 3]], np.uint8), backend=backend)
    assert pixels.amin(1).numpy().tolist() == [0, 3]


def test_tensor_indexes_a_tensor(backend):
    x = Tensor([10.0, 20.0, 30.0], True, backend)
    picked = x[Tensor([2, 2, 0], backend=backend)]
    picked.sum().backward()
    assert (picked.numpy().tolist(), x.grad.numpy().tolist()) == ([30, 30, 10], [1, 0, 2])


def test_tensor_supports_len_iteration_bool_and_repr():
    x = Tensor([0.0, 2.0])
    assert (len(x), [bool(row) for row in x]) == (2, [False, True])
    assert repr(x) == "Tensor([0. 2.], float32, cpu)"


def test_integers_cannot_require_a_gradient():
    with pytest.raises(TypeError, match="only floats have gradients, not int64"):
        Tensor([1, 2], requires_grad=True)


def test_gradient_of_another_shape_cannot_be_assigned():
    x = Tensor(np.ones((2, 3)), requires_grad=True)
    with pytest.raises(ValueError, match=r"grad.shape == \(2, 3\), got \(3, 2\)"):
        x.grad = Tensor(np.ones((3, 2)))


def test_tensors_on_two_back_ends_do_not_mix():
    with pytest.raises(ValueError, match=r"Add got tensors on <\w+ back end> and on <\w+ back"):
        Tensor([1.0]) + Tensor([1.0], backend=get_backend("portable"))


@pytest.mark.parametrize(("axis", "message"), [(2, "out of bounds"), ((0, -2), "repeated axis")])
def test_reduction_over_a_bad_axis_is_refused(axis, message):
    with pytest.raises(ValueError, match=message):
        Tensor(np.ones((2, 3))).sum(axis)


@pytest.mark.parametrize("slope", [-0.1, 1.5, float("nan")])
def test_negative_slope_outside_0_to_1_raises(slope):
    with pytest.raises(ValueError, match="slope must be between 0 and 1"):
        Tensor([1.0]).relu(slope)


def test_observers_see_each_operation_within_their_block():
    x, outer, inner = Tensor([1.0]), [], []
    with observing(lambda function, inputs, output: outer.append(type(function).__name__)):
        x.exp()
        with observing(lambda function, inputs, output: inner.append((inputs, output))):
            y = x.tanh()
    x.log()
    assert (outer, inner) == (["Exp", "Tanh"], [((x,), y)])


@pytest.mark.parametrize(
    ("layer", "multiply_count"),
    [
        (lambda x: x @ np.ones((4, 7)), 2 * 6 * 6 * 4 * 7),
        (nn.Linear(4, 5), 2 * 6 * 6 * 4 * 5),
        (nn.Conv2d(4, 6, 3, groups=2), 2 * 4 * 4 * 9 * 2 * 6),
        (nn.ConvNorm(4, 8, stride=2), 2 * 3 * 3 * 9 * 4 * 8),
    ],
)
def test_flops_count_two_for_each_multiply_add(layer, multiply_count):
    counts = []
    with observing(
        lambda function, inputs, output: counts.append(function.count_flops(output.data))
    ):
        layer(Tensor(np.ones((2, 6, 6, 4), np.float32)))
    assert sum(counts) == 2 * multiply_count


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_comparisons_are_numpys_and_have_no_gradient(name, backend):
    relation, values = getattr(operator, name), np.array([1, 2, 3], np.float32)
    result = relation(Tensor(values, requires_grad=True, backend=backend), 2)
    assert result.numpy().tolist() == relation(values, 2).tolist()
    assert not result.requires_grad


@pytest.mark.parametrize(
    ("name", "value"), [("iadd", 8), ("isub", 4), ("imul", 12), ("itruediv", 3)]
)
def test_in_place_operator_updates_a_parameter(name, value, backend):
    assign, weight = getattr(operator, name), nn.Parameter([6.0], backend=backend)
    with pytest.raises(RuntimeError, match="no_grad"):
        assign(weight, 2)
    with no_grad():
        assert assign(weight, 2) is weight
    assert (weight.item(), weight.requires_grad) == (value, True)


def test_in_place_operator_does_not_modify_a_saved_intermediate():
    x = Tensor(1.0, requires_grad=True)
    y = x.exp()
    y += 5
    y.backward()
    assert x.grad.item() == pytest.approx(np.e)


def test_a_module_moves_to_a_back_end_by_its_name():
    assert nn.Linear(2, 2).to("portable").backend is get_backend("portable")


@pytest.mark.parametrize(
    "use",
    [
        lambda pair: pair * 2, lambda pair: 2 * pair, lambda pair: pair + pair, lambda pair: -pair,
        lambda pair: sn.ones(2) - pair, lambda pair: pair - sn.ones(2), lambda pair: pair == 1,
        lambda pair: pair.numpy(), lambda pair: pair[:, None], np.asarray, sn.exp, bool,
        lambda pair: sn.cat([pair]), nn.Linear(2, 2),
    ],
)  # fmt: skip
def test_max_along_a_dim_raises_where_it_is_used_as_one_tensor(use):
    with pytest.raises((TypeError, AttributeError), match="amax"):
        use(sn.ones(2, 2).max(1))


def test_max_gives_values_only_for_axis_or_several_dims():
    x = Tensor([[1, 4], [3, 2]])
    assert (x.max(axis=1).tolist(), x.min((0, 1)).item()) == ([4, 3], 1)


def test_tensor_converts_to_python_numbers(backend):
    x = Tensor([2.75, 1], backend=backend)
    assert (int(x[0]), float(x[0]), f"{x[0]:.1f}", "abc"[x.argmin()]) == (2, 2.75, "2.8", "b")
    with pytest.raises(TypeError, match="0-d integer"):
        "abc"[x[0]]


def test_the_tensor_package_is_also_the_function():
    assert sn.tensor([1.5], requires_grad=True).dtype == sn.float32
    assert sn.tensor.observing is observing


def test_to_takes_a_dtype_a_device_or_a_tensor():
    x, portable = Tensor([1.0]), sn.device("portable")
    assert x.to("cpu") is x.to(sn.float32) is x and x.to(x, copy=True) is not x
    for y in x.to("portable", sn.long), x.to(sn.tensor([1], device=portable)):
        assert (y.device, y.dtype, y.tolist()) == (portable, np.int64, [1])


def test_cuda_queries_follow_the_back_end(backend):
    is_cuda = backend.name.startswith("cuda")
    assert sn.zeros(1, device=backend).is_cuda == is_cuda
    assert sn.cuda.is_available() == get_backend("auto").is_accelerator


def test_gradient_does_not_cross_devices_silently():
    moved = nn.Parameter([1.0]).to("portable")
    with pytest.raises(RuntimeError, match="can't cross devices"):
        (moved * nn.Parameter([1.0], backend=moved.backend)).backward()


def test_gradient_modes_nest_and_restore():
    @sn.set_grad_enabled(False)
    def get_modes():
        with sn.enable_grad():
            inner = sn.is_grad_enabled()
            with sn.inference_mode():
                return inner, sn.is_grad_enabled()

    assert sn.is_grad_enabled() and get_modes() == (True, False)
    with sn.set_grad_enabled(False):
        assert not nn.Parameter([1.0]).exp().requires_grad
    assert sn.is_grad_enabled()


def test_float16_statistics_and_mask_values_do_not_overflow(backend):
    x = sn.tensor([300, -300], dtype=sn.half, device=backend)
    zeros = sn.zeros(2**16, dtype=sn.half, device=backend)
    results = x.norm(), x.std(), x.masked_fill(x > 0, -1e9)[0], zeros.logsumexp(0)
    assert [y.dtype for y in results] == [np.float16] * 4
    expected = [300 * 2**0.5, 300 * 2**0.5, -65504, np.log(2**16)]
    assert [y.item() for y in results] == pytest.approx(expected, rel=1e-3)
    assert (zeros[:4096] + 1).cumsum(0)[-1].item() == 4096


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("x[0, :, [1, 2]]", "index in two steps"),
        ("x.flatten(2, 1)", "start_dim=2 comes after"),
        ("x.split([1, 1], 1)", "sum to 3"),
        ("x.narrow(1, 2, 2)", "exceed the size 3"),
        ("x.repeat(2)", "at least 3 counts"),
        ("x.view(sn.int32)", "integer"),
        ("sn.stack([x, x[:1]])", "one shape"),
        ("x.masked_fill(x, 0)", "boolean"),
        ("x.gather(1, x)", "integer index"),
        ("x.gather(1, x[0].long())", "index.shape within"),
        ("x.scatter(1, x.long(), x[:1])", "src.shape >= index.shape"),
        ("x.topk(5)", "k <= 4"),
        ("x.argmax((0, 1))", "one axis or None"),
        ("x.var(1, 2)", "unbiased must be True or False"),
        ("x.clamp()", "min or max"),
        ("x @ x", r"got \(2, 3, 4\) @ \(2, 3, 4\)"),
        ("sn.einsum('ij', x)", "doesn't fit"),
        ("sn.einsum('ijk->ii', x)", "distinct"),
        ("sn.linalg.norm(x[0], 2)", "matrix norm"),
        ("sn.arange(3, 0)", "doesn't lead"),
        ("sn.zeros(2, pin_memory=True)", "pin_memory"),
        ("sn.rand_like(x.long())", "floating-point"),
        ("sn.tensor(['a'])", "booleans, integers or floats"),
    ],
)
def test_invalid_argument_raises(code, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        eval(code, {"sn": sn, "x": sn.ones(2, 3, 4)})


def test_log_softmax_keeps_the_relative_accuracy_of_a_dominant_class():
    logits = sn.tensor([[20, 0, -sn.inf], [1, 1, 1]], device="portable")
    expected = [[-np.exp(-20), -20, -np.inf], [-np.log(3)] * 3]
    np.testing.assert_allclose(logits.log_softmax(1).numpy(), expected, rtol=1e-6)
