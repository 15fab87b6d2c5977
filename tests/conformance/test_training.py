"""Twenty steps of a small residual network, beside the same network written in PyTorch."""

import numpy as np
import pytest

from scratchnet import Tensor, get_backend, nn, no_grad, optim
from tests.backends.closeness import assert_close

STEPS, WEIGHT_DECAY = 20, 0.01
OPTIMIZERS = {  # ours, PyTorch's, the peak learning rate, and the options that both take
    "sgd": (optim.SGD, "SGD", 0.05, {"momentum": 0}),
    "momentum": (optim.SGD, "SGD", 0.05, {"momentum": 0.9}),
    "nesterov": (optim.SGD, "SGD", 0.05, {"momentum": 0.9, "nesterov": True}),
    "adamw": (optim.AdamW, "AdamW", 0.01, {"betas": (0.8, 0.99)}),
}


def build_network():
    with nn.seeded(0):
        return nn.Sequential(
            nn.ConvNorm(3, 8),
            nn.ResidualBlock(8, 8, 8, pool="max"),
            nn.ResidualBlock(8, 8, 16, stride=2),
            nn.GlobalAvgPool(),
            nn.Linear(16, 4),
        )


def run_torch_network(torch, state, x, training):
    functional = torch.nn.functional

    def layer(name, x, **geometry):
        z = functional.conv2d(x, state[f"layers.{name}.weight"].permute(3, 2, 0, 1), **geometry)
        names = "running_mean", "running_var", "weight", "bias"
        return functional.batch_norm(
            z, *(state[f"layers.{name}.norm.{n}"] for n in names), training
        )

    x = layer("0", torch.tensor(x).permute(0, 3, 1, 2), padding=1).relu()
    hidden = layer("1.first", x, padding=1).relu()
    x = functional.max_pool2d((layer("1.second", hidden, padding=1) + x).relu(), 2)
    hidden = layer("2.first", x, stride=2, padding=1).relu()
    x = (layer("2.second", hidden, padding=1) + layer("2.shortcut", x, stride=2)).relu()
    return x.mean((2, 3)) @ state["layers.4.weight"] + state["layers.4.bias"]


def generate_batches():
    """Four classes, each a pattern under noise."""
    rng = np.random.default_rng(0)
    patterns = rng.standard_normal((4, 8, 8, 3))
    for labels in rng.integers(4, size=(STEPS, 6)):
        yield patterns[labels] + 0.3 * rng.standard_normal((6, 8, 8, 3)), labels


def train_scratchnet(name, backend, dtype):
    optimizer_type, _, peak_lr, options = OPTIMIZERS[name]
    model, losses = build_network().to(backend, dtype), []
    optimizer = optimizer_type(model.parameters(), peak_lr, weight_decay=WEIGHT_DECAY, **options)
    for step, (images, labels) in enumerate(generate_batches()):
        x = Tensor(images.astype(dtype), backend=backend)
        optimizer.set_lr(peak_lr * (1 - step / STEPS))
        optimizer.zero_grad()
        loss = nn.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    with no_grad():
        return losses, model.eval()(x).numpy()


def train_torch(name, torch):
    _, optimizer_type, peak_lr, options = OPTIMIZERS[name]
    state = {
        path: torch.tensor(x.astype(np.float64), requires_grad="running" not in path)
        for path, x in build_network().state_dict().items()
    }
    params, losses = [x for x in state.values() if x.requires_grad], []
    groups = [{"params": [x], "weight_decay": WEIGHT_DECAY if x.ndim > 1 else 0} for x in params]
    optimizer = getattr(torch.optim, optimizer_type)(groups, peak_lr, **options)
    for step, (images, labels) in enumerate(generate_batches()):
        for group in optimizer.param_groups:
            group["lr"] = peak_lr * (1 - step / STEPS)
        optimizer.zero_grad()
        logits = run_torch_network(torch, state, images, training=True)
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(labels))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, run_torch_network(torch, state, images, training=False).detach().numpy()


def assert_same_training(actual, expected, tolerance):
    assert_close(actual[0], expected[0], tolerance, "losses")
    assert_close(actual[1], expected[1], tolerance, "logits in eval")


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_matches_pytorch(name, backend, torch):
    assert_same_training(
        train_scratchnet(name, backend, np.float32), train_torch(name, torch), 1e-4
    )


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_matches_pytorch_to_ten_digits_in_float64(name, torch):
    actual = train_scratchnet(name, get_backend("portable"), np.float64)
    assert_same_training(actual, train_torch(name, torch), 1e-10)


def test_training_lowers_the_loss_as_it_does_in_float64(backend):
    exact = train_scratchnet("adamw", get_backend("portable"), np.float64)
    assert_same_training(train_scratchnet("adamw", backend, np.float32), exact, 1e-4)
    assert np.mean(exact[0][-5:]) < 0.5 * exact[0][0]
