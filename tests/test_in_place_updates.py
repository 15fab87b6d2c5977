"""An in-place update reaches the right memory, and never silently changes a pending gradient."""

import operator

import numpy as np
import pytest

import scratchnet as sn
from scratchnet import Tensor, nn, no_grad, optim
from scratchnet.export import export

USES_OF_WEIGHT = {
    "product": lambda x, w: x * w,
    "matmul": lambda x, w: x @ w,
    "quotient": lambda x, w: x / w,
    "linear": lambda x, w: nn.linear(x, w),
    "transposed": lambda x, w: x @ w.T,
    "sliced": lambda x, w: x * w[0],
    "indexed by a NumPy integer": lambda x, w: x * w[np.int64(0)],
    "leaky ReLU at slope 1": lambda x, w: x * w.relu(1),
    "reshaped": lambda x, w: x * w.reshape(-1)[:2],
    "detached": lambda x, w: x * w.detach(),
    "cast to its own type": lambda x, w: x * w.astype(np.float32),
    "power": lambda x, w: w**2,
}


def subtract_in_place(layer, optimizer):
    with no_grad():
        layer.weight -= 1


UPDATES = {
    "step": lambda layer, optimizer: optimizer.step(),
    "operator": subtract_in_place,
    "load_state_dict": lambda layer, optimizer: layer.load_state_dict({"weight": np.ones((2, 2))}),
}


@pytest.fixture
def layer(backend):
    layer = nn.Linear(2, 2, bias=False).to(backend)
    layer.load_state_dict({"weight": np.array([[1, 2], [3, 4]])})
    return layer


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("use", USES_OF_WEIGHT)
def test_backward_raises_if_a_saved_weight_was_updated(layer, backend, use, update):
    optimizer, x = (
        optim.SGD(layer.parameters(), 1, 0.9, weight_decay=0.5),
        nn.Parameter([[1.0, 1]], backend=backend),
    )
    loss = USES_OF_WEIGHT[use](x, layer.weight).sum()
    UPDATES[update](layer, optimizer)
    with pytest.raises(RuntimeError, match="updated in place after the forward pass"):
        loss.backward()
    assert x.grad is None and layer.weight.grad is None


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (lambda x, w: x + w, [[2, 2]]),
        (lambda x, w: x * (w * 2), [[8, 12]]),
        (lambda x, w: x * w[np.array([1])], [[3, 4]]),
        (lambda x, w: x * w.relu(), [[4, 6]]),
        (lambda x, w: x * w.sum(0), [[4, 6]]),
    ],
)
def test_backward_after_a_step_is_right_if_no_saved_tensor_changed(layer, backend, use, expected):
    optimizer, x = (
        optim.SGD(layer.parameters(), 1, 0.9, weight_decay=0.5),
        nn.Parameter([[1.0, 1]], backend=backend),
    )
    loss = use(x, layer.weight).sum()
    optimizer.step()
    loss.backward()
    assert x.grad.numpy().tolist() == expected


def test_backward_raises_if_a_plain_tensor_of_a_module_was_loaded():
    module = nn.Module()
    module.scale = Tensor([2.0])
    loss = (nn.Parameter([1.0]) * module.scale).sum()
    module.load_state_dict({"scale": np.array([5.0])})
    with pytest.raises(RuntimeError, match="updated in place"):
        loss.backward()


def test_backward_ignores_updates_that_leave_its_saved_parameter_unchanged():
    x, saved, other = nn.Parameter([1.0]), nn.Parameter([2.0]), nn.Parameter([1.0])
    optimizer = optim.SGD([saved, other], 1, 0.9, weight_decay=0.5, decay_all=True)
    saved.requires_grad = False
    loss = (x * saved).sum()
    optimizer.step()
    with no_grad():
        other -= 1
    loss.backward()
    assert x.grad.item() == 2


def test_backward_uses_an_index_as_it_was_in_the_forward_pass(backend):
    table, position = nn.Parameter([1.0, 2], backend=backend), nn.Buffer(np.array([0]), backend)
    loss = table[position].sum()
    position += 1
    loss.backward()
    assert table.grad.numpy().tolist() == [1, 0]


def test_freezing_and_unfreezing_keeps_accumulated_and_pending_gradients():
    weight = nn.Parameter([1.0])
    (weight * 1).backward()
    while_frozen, after_unfreezing = weight * 10, weight * 100
    weight.requires_grad = False
    while_frozen.backward()
    weight.requires_grad = True
    after_unfreezing.backward()
    assert weight.grad.item() == 101


def test_zero_grad_clears_the_gradient_of_a_frozen_parameter():
    optimizer = optim.SGD([weight := nn.Parameter([1.0])], 1, 0.9)
    (weight * 2).backward()
    weight.requires_grad = False
    optimizer.zero_grad()
    weight.requires_grad = True
    assert weight.grad is None


def test_backward_raises_if_a_weight_average_was_updated(layer, backend):
    average = optim.WeightAverage(layer)
    loss = average.model(nn.Parameter([[1.0, 1]], backend=backend)).sum()
    average.update()
    with pytest.raises(RuntimeError, match="updated in place"):
        loss.backward()


@pytest.mark.parametrize("create_layer", [lambda: nn.BatchNorm(2), lambda: nn.ConvNorm(2, 2)])
def test_training_forward_does_not_change_a_pending_eval_gradient(create_layer, backend, rng):
    layer, values = create_layer().to(backend), rng.standard_normal((2, 3, 3, 2), np.float32)
    grads = []
    for updates_statistics in False, True:
        x = nn.Parameter(values, backend=backend)
        loss = layer.eval()(x).sum()
        if updates_statistics:
            layer.train()(Tensor(5 * values + 3, backend=backend))
        for parameter in layer.parameters():
            parameter.grad = None
        loss.backward()
        grads.append([tensor.grad.numpy().tolist() for tensor in (x, *layer.parameters())])
    assert grads[0] == grads[1]


@pytest.mark.parametrize(
    ("update", "expected"),
    [(operator.iadd, 6), (operator.isub, 2), (operator.imul, 8), (operator.itruediv, 2),
     (operator.ipow, 16)],
)  # fmt: skip
def test_operators_update_frozen_parameters_and_buffers_in_place(update, expected, backend):
    norm = nn.BatchNorm(1).to(backend).freeze()
    norm.load_state_dict({path: np.array([4]) for path in norm.state_dict()})
    for tensor in norm.named_tensors().values():
        assert update(tensor, 2) is tensor
    assert [array.item() for array in norm.state_dict().values()] == [expected] * 4


def test_in_place_update_of_a_frozen_parameter_refuses_to_drop_a_gradient():
    teacher, student = nn.Linear(1, 1).freeze(), nn.Linear(1, 1)
    with pytest.raises(RuntimeError, match="no_grad"):
        teacher.weight += student.weight


def test_in_place_update_refuses_to_truncate_floats():
    counter = nn.Buffer(np.array([3]))
    with pytest.raises(TypeError, match="float32 in place in a tensor of int64"):
        counter /= 2


@pytest.mark.parametrize("create_alias", [lambda x: x, lambda x: x[:1], Tensor.detach])
@pytest.mark.parametrize("read", [Tensor.numpy, Tensor.exp, lambda x: x.zero_()])
def test_operator_on_a_plain_tensor_invalidates_its_other_names_and_views(create_alias, read):
    x = Tensor([1.0, 2])
    alias = create_alias(x)
    x += 1
    assert x.tolist() == [2, 3]
    with pytest.raises(RuntimeError, match=r"write `a = a \+ b`.* or `a.add_\(b\)`"):
        read(alias)


def test_operator_on_a_plain_tensor_may_promote_it_and_leaves_its_array_unchanged():
    x = sn.from_numpy(pixels := np.array([51], np.uint8))
    x /= 255
    assert (x.item(), pixels.item()) == (pytest.approx(0.2), 51)


def test_backward_refuses_an_operator_that_ran_under_no_grad():
    y = (weight := nn.Parameter([1.0])) * 2
    with no_grad():
        y += 1
    assert y.item() == 3
    with pytest.raises(RuntimeError, match=r"`a \+= b` under no_grad"):
        (y * weight).backward()


def test_backward_from_an_invalidated_loss_raises():
    total = loss = nn.Parameter([1.0]) * 2
    total *= 3
    with pytest.raises(RuntimeError, match="was the left side"):
        loss.backward()


def test_operator_on_a_reshaped_copy_leaves_its_source_valid(backend):
    x = Tensor([[1.0, 2], [3, 4]], backend=backend)
    y = x.T.flatten()
    y += x[0, 0]
    assert (x.tolist(), y.tolist()) == ([[1, 2], [3, 4]], [2, 4, 3, 5])


def test_expand_that_repeats_no_element_is_writable(backend):
    x = Tensor([1.0, 2], backend=backend)
    x.expand(1, 2).contiguous()[0, 0] = 5
    assert x.tolist() == [5, 2]


def test_every_name_of_a_gradient_sees_its_update():
    (weight := nn.Parameter([1.0])).sum().backward()
    grad = weight.grad
    weight.grad.mul_(2)
    weight.grad *= 3
    assert grad.item() == 6


def test_operator_on_a_view_of_a_gradient_stops_the_optimizer_until_zero_grad():
    optimizer = optim.SGD([weight := nn.Parameter([[1.0]])], 1, 0)
    weight.sum().backward()
    view = weight.grad.view(-1)
    view *= 2
    with pytest.raises(RuntimeError, match="was the left side"):
        optimizer.step()
    optimizer.zero_grad()
    weight.sum().backward()
    assert weight.grad.item() == 1


def test_export_refuses_an_output_that_missed_an_update(tmp_path):
    def clamp_first_column(x):
        y = x * 2
        y[:, 0].clamp_(0, 1)
        return y

    with pytest.raises(RuntimeError, match="assign to the base tensor"):
        export(nn.Sequential(), (2,), tmp_path / "model.onnx", run=clamp_first_column)


def test_operator_on_a_view_of_a_parameter_refuses_a_gradient_and_leaves_it_valid():
    view = (weight := nn.Parameter([1.0, 2]))[:1]
    with pytest.raises(RuntimeError, match="no_grad"):
        view += 1
    assert weight.tolist() == [1, 2]


@pytest.mark.parametrize("create", [Tensor, nn.Parameter, nn.Buffer])
def test_methods_and_item_assignment_reach_every_view(create, backend):
    x = create([[1.0, 2], [3, 4]], backend=backend)
    with no_grad():
        column, index = x[:, 0], Tensor([1], backend=backend)
        x[0].mul_(10)
        x[1, 1] += 1
        x[index] -= 2
        x[x > 15] = 0
        x.detach()[1, 0].fill_(7)
    assert (x.tolist(), column.tolist()) == ([[10, 0], [7, 3]], [10, 7])


def test_item_assignment_from_an_overlapping_view_reads_before_it_writes(backend):
    x = sn.arange(5000.0, device=backend)
    x[1:] = x[:-1]
    assert x.tolist() == [0, *range(4999)]


def test_item_assignment_with_an_operator_is_differentiable(backend):
    x = nn.Parameter([1.0, 2], backend=backend)
    y = x.exp()
    y[0] *= x[1]
    y.sum().backward()
    assert x.grad.tolist() == pytest.approx([2 * np.e, np.e + np.e**2])


@pytest.mark.parametrize("create_view", [lambda y: y[:1], Tensor.detach])
def test_method_on_a_view_of_a_recorded_tensor_invalidates_it_and_keeps_its_gradient(create_view):
    x = nn.Parameter([0.0, 0])
    loss = (y := x.exp()).sum()
    create_view(y).mul_(5)
    with pytest.raises(RuntimeError, match="assign to the base tensor"):
        y.sum()
    loss.backward()
    assert x.grad.tolist() == [1, 1]


def test_backward_raises_if_a_method_updated_a_saved_constant():
    loss = (nn.Parameter([1.0]) * (constant := Tensor([2.0]))).sum()
    constant[0] = 3
    with pytest.raises(RuntimeError, match="updated in place"):
        loss.backward()


def test_update_of_a_gradient_reaches_its_leaf_only(backend):
    a, b = (nn.Parameter([1.0, 2], backend=backend) for _ in range(2))
    (a + b).sum().backward()  # which gives both the same memory
    a.grad.mul_(8).detach().sub_(2)
    a.grad *= 0.5
    a.grad[0] += 1
    assert (a.grad.tolist(), b.grad.tolist()) == ([4, 3], [1, 1])
    with pytest.raises(RuntimeError, match="a view of a gradient"):
        a.grad[0].zero_()


@pytest.mark.parametrize(
    "copy",
    [lambda x: x.flip(0), lambda x: x.repeat(1), lambda x: x.roll(0), Tensor.round, sn.tensor],
)
def test_what_pytorch_copies_shares_no_memory(copy):
    copy(x := Tensor([1, 2])).zero_()
    assert x.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("update", "error", "message"),
    [
        (lambda: sn.eye(2).diagonal().zero_(), RuntimeError, "returns a copy"),
        (lambda: sn.ones(1).add_(sn.ones(2)), ValueError, r"shape \(2,\) in place"),
        (lambda: nn.Parameter([1.0]).zero_(), RuntimeError, "no_grad"),
        (lambda: nn.Parameter([1.0]).unsqueeze_(0), RuntimeError, "shape is fixed"),
        (lambda: operator.setitem(nn.Parameter([1.0]), 0, 2), RuntimeError, "no_grad"),
        (lambda: operator.setitem(sn.ones(2), sn.ones(1) > 0, 2), IndexError, "doesn't fit"),
    ],
)
def test_invalid_update_raises(update, error, message):
    with pytest.raises(error, match=message):
        update()
