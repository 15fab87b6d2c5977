import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from scratchnet import Function, Tensor, apply, nn, no_grad


class Copy(Function):
    """Its backward gives whatever `backward_fn` makes of the gradient."""

    def __init__(self, backward_fn=lambda grad: grad):
        self.backward_fn = backward_fn

    def forward(self, x, *others):
        return x.copy()

    def backward(self, grad):
        return self.backward_fn(grad)


@pytest.fixture
def x():
    return Tensor([1.0, 2.0, 3.0], requires_grad=True)


@pytest.fixture
def gc_disabled():
    """Memory has to go with its last reference, not whenever cycles are next collected."""
    gc.disable()
    yield
    gc.enable()


def test_gradients_accumulate_until_they_are_cleared(backend):
    x = Tensor([1.0, 2.0], True, backend)
    (x * x).sum().backward()
    first = x.grad
    (3 * x).sum().backward()
    assert x.grad.numpy().tolist() == [5, 7]
    assert first.numpy().tolist() == [2, 4]
    x.grad = None
    x.sum().backward()
    assert x.grad.numpy().tolist() == [1, 1]


def test_accumulating_in_one_leaf_does_not_change_a_leaf_with_the_same_gradient(x):
    other = Tensor([0.0, 0.0, 0.0], requires_grad=True)
    (x + other).backward([1.0, 2.0, 3.0])
    x.sum().backward()
    assert (x.grad.numpy().tolist(), other.grad.numpy().tolist()) == ([2, 3, 4], [1, 2, 3])


def test_only_leaves_keep_a_gradient(x):
    middle = x * 2
    middle.sum().backward()
    assert middle.grad is None and x.grad is not None


def test_gradient_given_to_backward_is_copied(x):
    seed = np.ones(3, np.float32)
    x.backward(seed)
    seed[:] = 9
    assert x.grad.numpy().tolist() == [1, 1, 1]


def test_each_operation_runs_backward_once_however_many_paths_lead_to_it(x):
    seen = []
    y = apply(Copy(lambda grad: seen.append(grad.tolist()) or grad), x)
    for _ in range(60):
        y = y + y
    y.sum().backward()
    assert seen == [[2.0**60] * 3]


def test_graph_may_be_far_deeper_than_the_recursion_limit(x):
    y = x
    for _ in range(5000):
        y = y + x
    y.sum().backward()
    assert x.grad.numpy().tolist() == [5001] * 3


def test_detached_tensor_is_a_constant(x):
    (x * x.detach()).sum().backward()
    assert x.grad.numpy().tolist() == [1, 2, 3]


def test_integer_result_has_no_gradient(x):
    assert not x.astype(np.int32).requires_grad


def test_apply_sets_needs_input_grad(x):
    recorded, unrecorded = Copy(), Copy()
    apply(recorded, x.detach(), None, x)
    with no_grad():
        apply(unrecorded, x)
    assert (recorded.needs_input_grad, unrecorded.needs_input_grad) == (
        (False, False, True),
        (False,),
    )


def test_returning_none_stops_a_gradient(x):
    (apply(Copy(lambda grad: None), x.exp()) + x).sum().backward()
    assert x.grad.numpy().tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "use", [lambda y: y + 1, lambda y: y * 2, lambda y: y / 2, lambda y: y @ np.ones((3, 2))]
)
def test_value_that_no_gradient_needs_is_freed_before_backward(use, gc_disabled):
    middle = Tensor(np.ones((2, 3)), requires_grad=True) + 1
    value, result = weakref.ref(middle.data), use(middle)
    del middle
    assert value() is None and result.requires_grad


def test_later_values_are_freed_by_the_time_backward_reaches_earlier_ones(x, gc_disabled):
    alive = []
    late = apply(Copy(lambda grad: alive.append(value() is not None) or grad), x).exp()
    value, loss = weakref.ref(late.data), late.sum()
    del late
    assert value() is not None
    loss.backward()
    assert alive == [False]


@pytest.mark.parametrize("backward", [True, False], ids=["by backward", "with the loss"])
def test_activations_of_a_network_are_freed(backward, gc_disabled, rng):
    layers = nn.ConvNorm(3, 8), nn.ResidualBlock(8, 8, 16), nn.MaxPool2d(2), nn.ConvNorm(16, 8)
    y, values = Tensor(rng.standard_normal((4, 32, 32, 3), np.float32)), []
    for layer in layers:
        y = layer(y)
        values.append(weakref.ref(y.data))
    y = y.mean()
    assert any(value() is not None for value in values)
    if backward:
        y.backward()
    else:
        del y
    assert [value() for value in values] == [None] * len(layers)


def test_no_grad_nests_and_ends_even_on_an_error(x):
    with pytest.raises(KeyError), no_grad():
        with no_grad():
            assert not (x * 2).requires_grad
        assert not (x * 2).requires_grad
        raise KeyError
    assert (x * 2).requires_grad


def test_no_grad_decorates_a_function_for_every_call(x):
    double = no_grad()(lambda x: x * 2)
    assert not double(x).requires_grad and not double(x).requires_grad


def test_no_grad_leaves_other_threads_recording(x):
    with ThreadPoolExecutor(1) as other:
        other.submit(int).result()  # a thread that started inside the block might inherit it
        with no_grad():
            assert other.submit(lambda: x * 2).result().requires_grad


def test_backward_through_a_freed_graph_is_refused_and_changes_no_gradient(x):
    shared = x.exp()
    shared.sum().backward()
    before = x.grad.numpy()
    with pytest.raises(RuntimeError, match="already freed this graph: run forward again"):
        (shared + x).sum().backward()
    assert np.array_equal(x.grad.numpy(), before)


def test_backward_without_a_gradient_or_a_graph_raises(x):
    with pytest.raises(ValueError, match=r"shape \(3,\) needs `gradient`"):
        (x * 2).backward()
    with pytest.raises(RuntimeError, match=r"nothing .* requires a gradient"):
        x.detach().sum().backward()


@pytest.mark.parametrize(
    ("backward_fn", "message"),
    [
        (lambda grad: (grad, grad), "Copy.backward returned 2 gradients for 1 inputs"),
        (lambda grad: grad[:2], r"Copy.backward returned gradient shape \(2,\) .* \(3,\)"),
        (lambda grad: grad.sum(), r"Copy.backward returned gradient shape \(\) .* \(3,\)"),
    ],
)
def test_wrong_gradient_count_or_shape_names_the_function(backward_fn, message, x):
    with pytest.raises(ValueError, match=message):
        apply(Copy(backward_fn), x).sum().backward()


def test_applying_a_function_twice_raises(x):
    copy = Copy()
    apply(copy, x)
    with pytest.raises(RuntimeError, match="make a new Copy"):
        apply(copy, x)


def test_a_gradient_does_not_share_memory_with_the_seed():
    x, seed = Tensor(1.0, requires_grad=True), Tensor(2.0)
    (x + 1).backward(seed)
    seed.data[...] = 5
    assert x.grad.item() == 2


def test_fused_layer_receives_the_gradients_of_its_outputs_slices(backend, rng):
    layer, values = nn.ConvNorm(8, 8).to(backend), rng.standard_normal((2, 3, 3, 8), np.float32)
    sliced, masked = (Tensor(values, True, backend) for _ in range(2))
    y = layer(sliced)
    (y[..., :2].sum() + y[..., 1:3].sum()).backward()
    (layer(masked) * np.array([1, 2, 1, 0, 0, 0, 0, 0], np.float32)).sum().backward()
    np.testing.assert_allclose(sliced.grad.numpy(), masked.grad.numpy(), atol=1e-5)
