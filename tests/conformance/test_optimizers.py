"""Optimizers, schedulers and gradient clipping: the same lines on PyTorch and on scratchnet."""

import json

import numpy as np
import pytest

import scratchnet
import scratchnet.optim
from tests.backends.closeness import assert_close

GROUPS = "[{'params': [a, b]}, {'params': [c, d, e], 'lr': 0.03, 'weight_decay': 0.2}]"
OPTIMIZERS = [
    "Adam([a, b, c, d, e])",
    "Adam([a, b, c, d, e], 0.1, (0.8, 0.9), 1e-3, 0.1)",
    f"Adam({GROUPS}, 0.1)",
    f"AdamW({GROUPS}, 0.1)",
    f"SGD({GROUPS}, 0.01, 0.9, 0, 0.1, True)",
    f"SGD({GROUPS}, momentum=0)",
    "RMSprop([a, b, c, d, e])",
    f"RMSprop({GROUPS}, 0.01, 0.9, 1e-3, 0.1, 0.5)",
]
SHAPES = {"a": (3, 5), "b": (5,), "c": (), "d": (2, 3), "e": (7,)}


def create_parameters(library, dtype):
    """Parameters by name, of which `e` is frozen."""
    rng = np.random.default_rng(0)
    arrays = {name: np.asarray(rng.normal(size=shape), dtype) for name, shape in SHAPES.items()}
    return {k: library.nn.Parameter(library.tensor(x), k != "e") for k, x in arrays.items()}


def create_optimizer(library, code, parameters):
    return eval(code, vars(library.optim) | parameters)


def compute_gradients(parameters, step):
    """`b` and `d` have no gradient in some steps, and `e` is unfrozen in step 4."""
    parameters["e"].requires_grad = step >= 4
    unused = {"b": step in (1, 2), "d": step % 3 == 0}
    sum(
        ((x - 0.1 * step) ** 4).sum() for k, x in parameters.items() if not unused.get(k)
    ).backward()


def flatten_values(parameters):
    return np.concatenate([x.detach().numpy().ravel() for x in parameters.values()])


def train(library, code, dtype, clip="None", resume_step=None):
    """Return the parameters after each of 10 steps, and the results of the expression `clip`."""
    parameters, trajectory, norms = create_parameters(library, dtype), [], []
    optimizer = create_optimizer(library, code, parameters)
    for step in range(10):
        if step == resume_step:
            state = optimizer.state_dict()
            parameters = {
                name: library.nn.Parameter(x.detach().clone(), name != "e")
                for name, x in parameters.items()
            }
            optimizer = create_optimizer(library, code, parameters)
            optimizer.load_state_dict(state)
        if step == 3:
            optimizer.param_groups[-1]["lr"] *= 0.5
            optimizer.param_groups[0]["weight_decay"] = 0.05
        optimizer.zero_grad()
        compute_gradients(parameters, step)
        norms.append(float(eval(clip, vars(library.nn.utils) | {"p": parameters.values()}) or 0))
        optimizer.step()
        trajectory.append(flatten_values(parameters))
    return np.array(trajectory), np.array(norms)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize("code", OPTIMIZERS)
def test_trajectory_matches_pytorch(code, dtype, tolerance, torch):
    assert_close(train(scratchnet, code, dtype)[0], train(torch, code, dtype)[0], tolerance)


@pytest.mark.parametrize("resume_step", [2, 6])
@pytest.mark.parametrize("code", OPTIMIZERS)
def test_state_dict_resumes_with_the_same_bits(code, resume_step):
    actual = train(scratchnet, code, np.float32, resume_step=resume_step)
    np.testing.assert_array_equal(actual[0], train(scratchnet, code, np.float32)[0])


def test_state_dict_has_the_structure_and_values_of_pytorch(torch):
    states = []
    for library in scratchnet, torch:
        parameters = create_parameters(library, np.float64)
        optimizer = create_optimizer(library, f"Adam({GROUPS})", parameters)
        for step in range(6):
            optimizer.zero_grad()
            compute_gradients(parameters, step)
            optimizer.step()
        states.append(optimizer.state_dict())
    actual, expected = states
    assert actual["state"].keys() == expected["state"].keys()
    for index, entry in expected["state"].items():
        assert actual["state"][index].keys() == entry.keys()
        for name, value in entry.items():
            assert_close(actual["state"][index][name], value.numpy(), 1e-12)
    for group, expected_group in zip(actual["param_groups"], expected["param_groups"], strict=True):
        assert group.pop("decay_all") and group.items() <= expected_group.items()


@pytest.mark.parametrize(
    "clip",
    [
        "clip_grad_norm_(p, 1)",
        "clip_grad_norm_(p, 1e6)",
        "clip_grad_norm_(p, 20, norm_type=1)",
        "clip_grad_norm_(p, 2, 'inf')",
        "clip_grad_norm_(next(iter(p)), 0.5, 3, True)",
        "clip_grad_value_(p, 0.3)",
    ],
)
def test_clipped_trajectory_and_norms_match_pytorch(clip, torch):
    code = f"SGD({GROUPS}, 0.001, 0.5)"
    actual, expected = (train(library, code, np.float64, clip) for library in (scratchnet, torch))
    assert_close(actual[0], expected[0], 1e-12)
    np.testing.assert_allclose(actual[1], expected[1], 1e-12)


SCHEDULERS = [
    "StepLR(o, 3)",
    "StepLR(o, step_size=2, gamma=0.5)",
    "MultiStepLR(o, [0, 4, 4, 9], 0.3)",
    "ExponentialLR(o, 0.9)",
    "CosineAnnealingLR(o, 20)",
    "CosineAnnealingLR(o, T_max=4, eta_min=0.01)",
    "CosineAnnealingWarmRestarts(o, 6)",
    "CosineAnnealingWarmRestarts(o, T_0=2, T_mult=3, eta_min=0.01)",
    "ConstantLR(o)",
    "PolynomialLR(o, 15, 0.9)",
    "SequentialLR(o, [ConstantLR(o, 0.1, 3), PolynomialLR(o)], [3])",
    "LinearLR(o)",
    "LinearLR(o, 1, 0, 7)",
    "LambdaLR(o, lambda step: 1 / (1 + step))",
    "LambdaLR(o, [lambda step: step / 5, lambda step: 0.9**step])",
    "OneCycleLR(o, 0.5, 20)",
    "OneCycleLR(o, [0.5, 0.2], None, 4, 5, 0.25, 'linear', True, 0.5, 0.7, 10, 100)",
    "OneCycleLR(o, 0.5, 20, cycle_momentum=False)",
    "SequentialLR(o, [LinearLR(o, 0.1, 1, 4), CosineAnnealingLR(o, 8), StepLR(o, 2)], [4, 12])",
    "[ExponentialLR(o, 0.9), LinearLR(o), CosineAnnealingLR(o, 30), MultiStepLR(o, [5])]",
    "ReduceLROnPlateau(o, patience=1)",
    "ReduceLROnPlateau(o, 'max', 0.5, 0, 0.2, 'abs', 2, [0.02, 0], 0.005)",
    "ReduceLROnPlateau(o, 'max', patience=2, threshold=0.3)",
]


def run_schedulers(library, code, optimizer_code, resume_step=None):
    """Return each group's learning rate and momentum in each of 20 steps."""
    parameters, history = create_parameters(library, np.float32), []

    def create():
        optimizer = create_optimizer(library, optimizer_code, parameters)
        result = eval(code, vars(library.optim.lr_scheduler) | {"o": optimizer})
        return optimizer, result if isinstance(result, list) else [result]

    optimizer, schedulers = create()
    for step, metric in enumerate(np.random.default_rng(0).random(20)):
        if step == resume_step:
            states = json.loads(json.dumps([scheduler.state_dict() for scheduler in schedulers]))
            optimizer_state, (optimizer, schedulers) = optimizer.state_dict(), create()
            optimizer.load_state_dict(optimizer_state)
            for scheduler, state in zip(schedulers, states, strict=True):
                scheduler.load_state_dict(state)
        groups = optimizer.param_groups
        history.append(
            [(g["lr"], g["betas"][0] if "betas" in g else g["momentum"]) for g in groups]
        )
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step(*[metric][: "Plateau" in code])
        assert schedulers[-1].get_last_lr() == [group["lr"] for group in groups]
    return np.array(history)


@pytest.mark.parametrize("optimizer_code", [f"SGD({GROUPS}, 0.1, 0.9)", f"Adam({GROUPS}, 0.1)"])
@pytest.mark.parametrize("code", SCHEDULERS)
def test_scheduler_matches_pytorch_also_when_resumed(code, optimizer_code, torch):
    expected = run_schedulers(torch, code, optimizer_code)
    assert len(np.unique(expected[:, 0, 0])) > 1
    for resume_step in None, 7:
        actual = run_schedulers(scratchnet, code, optimizer_code, resume_step)
        np.testing.assert_allclose(actual, expected, 1e-12, 1e-16)
