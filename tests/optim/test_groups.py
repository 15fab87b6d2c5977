import copy

import numpy as np
import pytest

from scratchnet import Tensor, nn, optim
from scratchnet.nn.state import load_tensors
from scratchnet.nn.utils import clip_grad_norm_, clip_grad_value_
from scratchnet.training.trainer import Recipe, Trainer
from tests.backends.closeness import assert_close
from tests.optim.test_optimizers import step_with_gradients


def create_pair():
    return nn.Parameter([1.0]), nn.Parameter([1.0])


def test_sgd_without_momentum_names_both_defaults():
    first, second = create_pair()
    for params in [first], [{"params": first, "momentum": 0}, {"params": second}]:
        with pytest.raises(TypeError, match=r"momentum=0\.9 .* former .* momentum=0 for PyTorch"):
            optim.SGD(params, 0.1)


@pytest.mark.parametrize(
    ("create", "error", "message"),
    [
        (lambda p: optim.SGD([p], 0.1, 0.9, 0.5), NotImplementedError, "dampening=0.5"),
        (lambda p: optim.Adam([{"params": p, "amsgrad": True}]), NotImplementedError, "amsgrad"),
        (lambda p: optim.Adam([p], -1), ValueError, "lr >= 0"),
        (lambda p: optim.Adam([p], betas=(1, 0.9)), ValueError, "betas"),
        (optim.Adam, TypeError, "list of tensors"),
        (lambda p: optim.Adam([("weight", p)]), TypeError, "got a tuple"),
        (lambda p: optim.Adam([{"params": p}] * 2), ValueError, "more than one group"),
        (lambda p: optim.Adam([p]).step(lambda: p), TypeError, "closure"),
        (lambda p: optim.Adam([p]).param_groups[0].update(params=[]), TypeError, "fixed"),
    ],
)
def test_an_invalid_or_unsupported_argument_raises(create, error, message):
    with pytest.raises(error, match=message):
        create(nn.Parameter([1.0]))


def test_empty_and_added_groups_and_attributes_that_set_every_group():
    first, second = create_pair()
    optimizer = optim.SGD([{"params": []}, {"params": first}], 1, 0.9)
    optimizer.add_param_group({"params": second, "lr": 0.25})
    optimizer.momentum = 0
    for _ in range(2):
        step_with_gradients(optimizer, (first, 1), (second, 1))
    assert (first.item(), second.item(), optimizer.momentum) == (-1, 0.5, 0)


def test_a_parameter_appended_to_a_group_is_refused():
    optimizer = optim.Adam(create_pair())
    optimizer.param_groups[0]["params"].append(nn.Parameter([1.0]))
    with pytest.raises(RuntimeError, match="add_param_group"):
        optimizer.step()


def test_zero_grad_can_leave_zeros():
    used, unused = create_pair()
    step_with_gradients(optimizer := optim.Adam([used, unused]), (used, 3))
    optimizer.zero_grad(set_to_none=False)
    assert used.grad.item() == 0 and unused.grad is None


def test_a_parameter_that_a_step_skipped_stays_valid_for_a_pending_backward():
    used, unused = create_pair()
    optimizer = optim.Adam([used, unused])
    loss = (unused * unused).sum()
    step_with_gradients(optimizer, (used, 1))
    loss.backward()
    assert unused.grad.item() == 2


@pytest.mark.parametrize("cls", [optim.Adam, optim.AdamW])
def test_an_unfrozen_parameter_starts_with_its_own_bias_correction(cls):
    early, late = create_pair()
    late.requires_grad = False
    optimizer = cls([late, early], 0.125)
    for step in range(5):
        late.requires_grad = step >= 3
        step_with_gradients(optimizer, (early, 2), *[(late, 2)][: step >= 3])
    assert_close([early.item(), late.item()], [1 - 5 / 8, 1 - 2 / 8])


def test_named_tensors_restore_unequal_step_counts():
    optimizers = [optim.Adam(create_pair(), 0.1) for _ in range(2)]
    step_with_gradients(optimizers[0], (optimizers[0].parameters[0], 1))
    optimizers[1].weights[...] = optimizers[0].weights
    load_tensors(optimizers[1].named_tensors(), optimizers[0].named_tensors())
    for optimizer in optimizers:
        step_with_gradients(optimizer, *((parameter, 2) for parameter in optimizer.parameters))
    assert np.array_equal(optimizers[1].weights, optimizers[0].weights)


def test_a_state_dict_that_does_not_fit_changes_nothing():
    first, second = create_pair()
    optimizer = optim.Adam([first], 0.5)
    for other in optim.Adam(create_pair()), optim.SGD([second], 1, 0):
        with pytest.raises(ValueError):
            optimizer.load_state_dict(other.state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_a_copy_has_its_own_learning_rates():
    first, second = create_pair()
    original = optim.SGD([{"params": first}, {"params": second}], 1, 0)
    copied = copy.deepcopy(original)
    copied.param_groups[1]["lr"] = 0.5
    for optimizer in original, copied:
        step_with_gradients(optimizer, *((parameter, 1) for parameter in optimizer.parameters))
    assert [p.item() for p in original.parameters + copied.parameters] == [0, 0, 0, 0.5]


def test_a_trainer_resumes_after_a_layer_was_unfrozen():
    x = Tensor(np.eye(3, dtype=np.float32))

    def create_trainer(is_frozen):
        with nn.seeded(0):
            model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        model[0].requires_grad_(not is_frozen)
        return Trainer(model, Recipe(1, optim.Steps(0.1), optimizer="adamw"))

    trainer, resumed = create_trainer(True), create_trainer(False)
    trainer.step(x, x)
    trainer.model[0].unfreeze()
    trainer.step(x, x)
    resumed.load_state_dict(trainer.state_dict())
    trainer.step(x, x)
    resumed.step(x, x)
    assert np.array_equal(resumed.optimizer.weights, trainer.optimizer.weights)
    assert trainer.state_dict()["optimizer.steps"].tolist() == [2, 3, 2, 3]


def test_clipping_does_not_scale_a_shared_gradient_twice():
    first, second = create_pair()
    ((first + second) * 3).sum().backward()
    assert_close(clip_grad_norm_([first, second, first], 1).item(), 18**0.5)
    assert_close([first.grad.item(), second.grad.item()], [0.5**0.5] * 2)


def test_clipping_reports_a_non_finite_norm_on_request_and_accepts_no_gradients():
    weight = nn.Parameter([1.0])
    assert clip_grad_norm_(weight, 1).item() == 0
    (weight * np.inf).sum().backward()
    with pytest.raises(RuntimeError, match="is inf"):
        clip_grad_norm_(weight, 1, error_if_nonfinite=True)


@pytest.mark.parametrize("clip", [clip_grad_norm_, clip_grad_value_])
def test_clipping_without_the_loss_scale_is_refused_on_the_cpu_too(clip):
    optimizer = optim.Adam([weight := nn.Parameter([1.0])])
    scaling = optim.LossScale(weight.backend)
    weight.sum().backward(scaling.scale)
    clip(weight, 1e3)
    with pytest.raises(RuntimeError, match="scaling=scaling"):
        optimizer.step(scaling)


@pytest.mark.parametrize("is_assigned", [False, True])
def test_parameters_that_were_all_frozen_train_once_unfrozen(is_assigned):
    parameter = nn.Parameter([1.0], requires_grad=False)
    optimizer = optim.SGD([parameter], 0.5, momentum=0)
    optimizer.step()
    if is_assigned:
        parameter.data = np.ones(1, np.float32)
    step_with_gradients(optimizer, (parameter.requires_grad_(), 1))
    assert parameter.item() == 0.5


def test_an_unfrozen_parameter_is_left_to_a_later_optimizer_while_that_exists():
    early, late = create_pair()
    first = optim.SGD([early, late.requires_grad_(False)], 0.5, momentum=0)
    second = optim.SGD([late.requires_grad_()], 0.25, momentum=0)
    step_with_gradients(first, (early, 1), (late, 1))
    second.step()
    assert (early.item(), late.item()) == (0.5, 0.75)
    del second
    step_with_gradients(first, (late, 1))
    assert late.item() == 0.25


def test_a_frozen_parameter_that_has_changed_its_back_end_raises_once_unfrozen():
    layer = nn.Linear(1, 1).freeze()
    optimizer = optim.Adam(layer.parameters())
    layer.to("portable").unfreeze()
    with pytest.raises(ValueError, match="call `to` before"):
        optimizer.step()


def test_a_group_warns_when_it_promotes_float32_parameters():
    with pytest.warns(UserWarning, match="all become float64"):
        optim.Adam([nn.Parameter([1.0]), nn.Parameter(np.ones(1))])
