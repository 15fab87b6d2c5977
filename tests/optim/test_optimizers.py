import copy
import functools
import pickle

import numpy as np
import pytest

from scratchnet import Tensor, get_backend, nn, optim
from scratchnet.nn.state import load_tensors
from tests.backends.closeness import assert_close

MomentumSGD = functools.partial(optim.SGD, momentum=0.9)
every_optimizer = pytest.mark.parametrize("cls", [MomentumSGD, optim.AdamW], ids=["SGD", "AdamW"])


def step_with_gradients(optimizer, *pairs):
    """Take one step in which the gradient of each (parameter, value) is filled with `value`."""
    optimizer.zero_grad()
    for parameter, value in pairs:
        (parameter * value).sum().backward()
    optimizer.step()


@pytest.mark.parametrize(("nesterov", "updates"), [(False, [1, 2.5]), (True, [1.5, 3.25])])
def test_sgd_accumulates_momentum(nesterov, updates, backend):
    weight = nn.Parameter([0.0], backend=backend)
    optimizer = optim.SGD([weight], 0.25, momentum=0.5, nesterov=nesterov)
    for count in 1, 2:
        step_with_gradients(optimizer, (weight, count))
        assert weight.item() == -0.25 * sum(updates[:count])


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0, 0), (0.5, 0.999999)])
def test_adamw_steps_by_the_lr_under_a_constant_gradient_of_any_size(betas, backend):
    weight = nn.Parameter([0.0, 0.0], backend=backend)
    optimizer = optim.AdamW([weight], 0.1, betas)
    for count in 1, 2, 3:
        step_with_gradients(optimizer, (weight, [1e4, -1e-2]))
        assert_close(weight, [-0.1 * count, 0.1 * count])


@every_optimizer
@pytest.mark.parametrize("decay_all", [False, True])
def test_matrices_decay_and_biases_only_on_request(cls, decay_all, backend):
    bias, matrix = (
        nn.Parameter([1.0, 2.0], backend=backend),
        nn.Parameter([[3.0, 4.0]], backend=backend),
    )
    cls([bias, matrix], 0.5, weight_decay=0.5, decay_all=decay_all).step()
    assert matrix.numpy().tolist() == [[2.25, 3]]
    assert bias.numpy().tolist() == ([0.75, 1.5] if decay_all else [1, 2])


@every_optimizer
def test_frozen_parameter_is_left_alone(cls):
    frozen, trainable = nn.Parameter([[1.0]]), nn.Parameter([[1.0]])
    frozen.requires_grad = False
    step_with_gradients(cls([frozen, trainable], 0.1, weight_decay=0.5), (trainable, frozen))
    assert trainable.item() < frozen.item() == 1


def test_new_lr_and_loaded_weights_apply_to_the_next_step(backend):
    layer = nn.Linear(1, 1, bias=False).to(backend)
    optimizer = optim.SGD(layer.parameters(), 100, 0.9)
    layer.load_state_dict({"weight": np.array([[7.0]])})
    optimizer.set_lr(0.5)
    step_with_gradients(optimizer, (layer.weight, 4))
    assert layer.weight.item() == 5


def test_step_leaves_the_gradients_and_zero_grad_clears_them(backend):
    weight = nn.Parameter([[1.0]], backend=backend)
    optimizer = optim.SGD([weight], 0.1, 0.9, weight_decay=0.5)
    step_with_gradients(optimizer, (weight, 3))
    assert weight.grad.item() == 3
    optimizer.zero_grad()
    assert weight.grad is None


@every_optimizer
def test_saved_state_resumes_with_the_same_bits(cls, backend, rng):
    grads, weight = (
        rng.standard_normal((5, 2, 3)),
        nn.Parameter(np.ones((2, 3), "f4"), backend=backend),
    )
    optimizer = cls([weight], 0.1)
    for grad in grads[:3]:
        step_with_gradients(optimizer, (weight, grad))
    resumed_weight = nn.Parameter(weight.numpy(), backend=backend)
    resumed = cls([resumed_weight], 0.1)
    state = {name: tensor.numpy() for name, tensor in optimizer.named_tensors().items()}
    load_tensors(resumed.named_tensors(), state)
    for grad in grads[3:]:
        step_with_gradients(optimizer, (weight, grad))
        step_with_gradients(resumed, (resumed_weight, grad))
    assert np.array_equal(resumed_weight, weight)


def test_optimizer_without_trainable_parameters_raises():
    with pytest.raises(ValueError, match="no parameters"):
        optim.SGD([Tensor([1.0])], 0.1, 0.9)


@pytest.mark.parametrize(
    "move",
    [
        lambda layer: layer.to(get_backend("portable")),
        lambda layer: optim.AdamW(layer.parameters()),
    ],
    ids=["to another back end", "into another optimizer"],
)
def test_step_is_refused_once_the_parameters_have_moved(move):
    layer = nn.Linear(2, 2)
    optimizer = optim.SGD(layer.parameters(), 0.1, 0.9)
    move(layer)
    with pytest.raises(RuntimeError, match="parameters have moved"):
        optimizer.step()


@every_optimizer
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_made_with_its_parameters_takes_the_same_steps(cls, duplicate):
    weight = nn.Parameter([[1.0, 2.0]])
    step_with_gradients(optimizer := cls([weight], 0.1), (weight, 3))
    copied_weight, copied_optimizer = duplicate((weight, optimizer))
    start = weight.numpy()
    step_with_gradients(copied_optimizer, (copied_weight, 5))
    assert np.array_equal(weight, start)
    step_with_gradients(optimizer, (weight, 5))
    assert np.array_equal(copied_weight, weight) and (weight.numpy() < start).all()


def test_a_copy_made_without_its_parameters_refuses_to_step():
    weight = nn.Parameter([1.0])
    with pytest.raises(RuntimeError, match="in one call with its model"):
        step_with_gradients(copy.deepcopy(optim.SGD([weight], 0.1, 0.9)), (weight, 1))


def test_a_shallow_copy_and_its_original_both_step():
    optimizer = optim.SGD([weight := nn.Parameter([1.0])], 0.25, momentum=0)
    step_with_gradients(copy.copy(optimizer), (weight, 1))
    step_with_gradients(optimizer, (weight, 1))
    assert weight.item() == 0.5


@every_optimizer
def test_freezing_after_construction_stops_momentum_and_decay(cls, backend):
    weights = [nn.Parameter([[1.0, 2.0]], backend=backend) for _ in range(4)]
    reference = nn.Parameter([[1.0, 2.0]], backend=backend)
    optimizer = cls(weights, 0.1, weight_decay=0.5)
    reference_optimizer = cls([reference], 0.1, weight_decay=0.5)
    step_with_gradients(optimizer, *((weight, 1) for weight in weights))
    step_with_gradients(reference_optimizer, (reference, 1))
    frozen_values = reference.numpy()
    for index in 0, 2, 3:
        weights[index].requires_grad = False
    step_with_gradients(optimizer, (weights[1], 1))
    step_with_gradients(reference_optimizer, (reference, 1))
    assert_close(weights[1], reference)
    assert all(np.array_equal(weights[index], weights[0]) for index in (2, 3))
    assert_close(weights[0], frozen_values)


def test_a_parameter_keeps_its_momentum_while_it_is_frozen():
    weight, other = nn.Parameter([0.0]), nn.Parameter([0.0])
    step_with_gradients(optimizer := optim.SGD([weight, other], 1, momentum=0.5), (weight, 4))
    weight.requires_grad = False
    step_with_gradients(optimizer, (other, 1))
    weight.requires_grad = True
    step_with_gradients(optimizer, (weight, 0))
    assert weight.item() == -4 - 2


def test_an_unfrozen_parameter_that_another_optimizer_took_is_left_to_it():
    frozen, trainable = nn.Parameter([1.0]), nn.Parameter([1.0])
    frozen.requires_grad = False
    optimizer = optim.SGD([frozen, trainable], 0.5, 0.9)
    frozen.requires_grad = True
    optimizer.zero_grad()
    frozen.sum().backward()
    optim.SGD([frozen], 0.5, 0.9).step()
    step_with_gradients(optimizer, (trainable, 1))
    assert frozen.item() == trainable.item() == 0.5


def test_the_result_of_an_operation_is_refused():
    with pytest.raises(ValueError, match="result of an operation"):
        optim.SGD([nn.Parameter([1.0]) * 0.01], 0.1, 0.9)
