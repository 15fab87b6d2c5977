"""Fused layers and lazy gradients, through autograd, against the portable back end in float64."""

import copy

import numpy as np
import pytest

from scratchnet import Function, Tensor, nn, optim
from scratchnet.backends import Backend
from scratchnet.models.resnet import Block
from scratchnet.tensor import apply
from scratchnet.training.trainer import Recipe, Trainer
from tests.backends.closeness import assert_close
from tests.emulator import create_emulated_backend
from tests.emulator.dry_run import dry_run


class Shortcut(nn.Module):
    """Darknet's block: the input is added after the activation."""

    def __init__(self):
        self.branch = nn.Sequential(
            nn.ConvNorm(16, 8, 1, negative_slope=0.1), nn.ConvNorm(8, 16, negative_slope=0.1)
        )

    def forward(self, x):
        return self.branch(x) + x


class SharedWeights(nn.Module):
    """One layer used twice, whose weight another operation also reads."""

    def __init__(self):
        self.layer = nn.ConvNorm(16, 16)

    def forward(self, x):
        return self.layer(self.layer(x)) + (self.layer.weight * self.layer.weight).mean()


def freeze_norms(module, *names):
    for name in names:
        getattr(module, name).norm.eval()
    return module


NETWORKS = {
    "projection, max pool": lambda: nn.ResidualBlock(16, 32, 24, pool="max"),
    "identity, average pool": lambda: nn.ResidualBlock(16, 16, 16, pool="average"),
    "identity, then a layer": lambda: nn.Sequential(
        nn.ResidualBlock(16, 80, 16), nn.ConvNorm(16, 8, 1)
    ),
    "strided": lambda: nn.ResidualBlock(16, 16, 24, stride=2),
    "odd map, pooled": lambda: nn.ResidualBlock(16, 16, 16, stride=2, pool="average"),
    "8 hidden channels": lambda: nn.ResidualBlock(16, 8, 136, pool="average"),
    "ragged channels": lambda: nn.ResidualBlock(16, 16, 12, pool="average"),
    "first norm in eval": lambda: freeze_norms(nn.ResidualBlock(16, 16, 24), "first", "shortcut"),
    "second norm in eval": lambda: freeze_norms(nn.ResidualBlock(16, 16, 24), "second"),
    "bottlenecks": lambda: nn.Sequential(
        Block(16, 16, 64, 2, 1, None), Block(64, 16, 64, 1, 1, None), nn.ConvNorm(64, 8, 1)
    ),
    "shortcut after the activation": lambda: nn.Sequential(Shortcut(), Shortcut()),
    "shared weights": SharedWeights,
}


def run_step(network, backend, x):
    """Return the output, the input's gradient, and the network's gradients and statistics."""
    x = Tensor(x, requires_grad=True, backend=backend)
    y = network(x)
    noise = np.random.default_rng(1).standard_normal(y.shape)
    y.backward(y.numpy() + noise)  # correlated with y, so that the norms' corrections are large
    results = {"y": y, "x": x.grad}
    for path, tensor in network.named_tensors().items():
        results[path] = tensor.grad if tensor.requires_grad else tensor
    return {path: tensor.numpy().astype(np.float64) for path, tensor in results.items()}


def build_case(name, shape=(3, 10, 14, 16)):
    rng = np.random.default_rng(0)
    with nn.seeded(0):
        network = nn.Sequential(nn.ConvNorm(shape[3], 16, 1), NETWORKS[name]())
    for norm in (module for module in network.modules() if isinstance(module, nn.BatchNorm)):
        norm.weight.data[...] = rng.uniform(0.5, 1.5, norm.weight.shape) * rng.choice(
            [-1, 1], norm.weight.shape
        )
        norm.bias.data[...] = rng.uniform(-0.5, 0.5, norm.weight.shape)
    return network, rng.standard_normal(shape).astype(np.float16)


class SameMaskBackend(Backend):
    """Checks each convolution's output against a GPU's, and then continues with the GPU's.

    Rounding to float16 would otherwise move some values across a ReLU, and hide real errors.
    """

    def __init__(self, outputs):
        self.outputs = iter(outputs)

    def conv2d(self, x, weight, window, bias=None):
        output = next(self.outputs).astype(np.float64)
        assert_close(output, super().conv2d(x, weight, window, bias), 3e-3)
        return output

    def batch_norm(self, x, norm, residual, negative_slope):
        y, backward_fn = super().batch_norm(x, norm, residual, negative_slope)
        return y if self.is_in_block else y.astype(np.float16).astype(np.float64), backward_fn

    is_in_block = False  # where a GPU doesn't round between the last norms and the pool

    def residual_block(self, *arguments):
        self.is_in_block = True
        y, backward_fn = super().residual_block(*arguments)
        self.is_in_block = False
        return y, backward_fn


def assert_step_matches(gpu, name, *shape):
    network, x = build_case(name, *shape)
    reference, outputs = copy.deepcopy(network), []
    prepare_fprop = gpu.prepare_fprop

    def record_output(plans, x, packed, epilogue, *input_norm):
        outputs.append(epilogue.output)
        return prepare_fprop(plans, x, packed, epilogue, *input_norm)

    gpu.prepare_fprop = record_output
    actual = run_step(network.to(gpu), gpu, x)
    backend = SameMaskBackend(map(gpu.to_host, outputs))
    expected = run_step(reference.to(backend, np.float64), backend, x.astype(np.float64))
    for path in expected:
        error, size = map(np.linalg.norm, (actual[path] - expected[path], expected[path]))
        # A gradient has tolerance for the few values that float32 still moves across a ReLU.
        is_gradient = path != "y" and "running" not in path
        assert error <= (0.02 if is_gradient else 1e-3) * size, path


@pytest.mark.parametrize("name", NETWORKS)
def test_a_step_matches_the_portable_one(gpu, name):
    assert_step_matches(gpu, name)


def test_a_norm_is_applied_on_load_across_strips(gpu):
    assert_step_matches(gpu, "projection, max pool", (1, 6, 70, 3))


def test_turing_applies_a_norm_on_load():
    assert_step_matches(create_emulated_backend(architecture=75), "identity, then a layer")


@pytest.mark.parametrize("name", ["projection, max pool", "identity, then a layer", "bottlenecks"])
def test_a_graph_with_side_streams_gives_the_eager_bits(gpu, name):
    network, x = build_case(name)
    network, x = network.to(gpu), gpu.asarray(x)
    cache_weights = gpu.create_weight_cache([p.data for p in network.parameters()])

    def compute_gradients(x):
        with cache_weights():
            y = network(Tensor(x, backend=gpu))
            y.backward(y.detach())
        grads = gpu.flatten_arrays([parameter.grad.data for parameter in network.parameters()])
        for parameter in network.parameters():
            parameter.grad = None
        return grads

    compute_gradients(x)
    graph = gpu.capture_graph(compute_gradients, [x])
    for parameter in network.parameters():  # which the packed copies must follow
        parameter.data *= 1.25
    replayed = gpu.to_host(graph(x))
    cache_weights = gpu.create_weight_cache([])
    assert np.isfinite(replayed).all()
    np.testing.assert_array_equal(replayed, gpu.to_host(compute_gradients(x)))


def test_a_frozen_block_computes_no_weight_gradient():
    with dry_run() as (gpu, log):
        block = nn.ResidualBlock(16, 16, 24).freeze().to(gpu)
        y = block(Tensor(np.ones((2, 8, 8, 16), np.float16), requires_grad=True, backend=gpu))
        y.backward(y.detach())
    names = [launch.name for launch in log if launch.name.startswith("conv")]
    assert len(names) == 6 and not any("wgrad" in name for name in names)


def test_a_users_function_gets_arrays_from_the_primitives(gpu):
    class HalvedWeightGradient(Function):
        def forward(self, x, weight):
            self.inputs = x, weight
            return self.backend.linear(x, weight, None)

        def backward(self, grad):
            x_grad, weight_grad = self.backend.linear_backward(grad, *self.inputs)
            return x_grad, weight_grad * 0.5

    x, weight = (Tensor(np.ones((8, 8), np.float32), True, gpu) for _ in range(2))
    apply(HalvedWeightGradient(), x, weight).sum().backward()
    assert (x.grad.numpy() == 8).all() and (weight.grad.numpy() == 4).all()


def test_a_weight_that_forward_changes_is_not_stale(gpu):
    class Pruned(nn.Module):
        def __init__(self):
            self.layer = nn.Linear(8, 8, bias=False)

        def forward(self, x):
            self.layer.weight.data[...] = 0
            return self.layer(x)

    trainer = Trainer(Pruned().to(gpu), Recipe(1, optim.Steps(1)))
    trainer.optimizer.set_lr(1)
    x = Tensor(np.eye(8, dtype=np.float32), backend=gpu)
    assert [trainer.step(x, x).item() for _ in range(3)] == pytest.approx([np.log(8)] * 3)


def test_a_job_that_raises_leaves_no_gradient_queued(gpu):
    with pytest.raises(MemoryError), gpu.use_stream():
        gpu.queue_gradient(lambda: None, gpu.xp.zeros((2, 4), np.float32))
        raise MemoryError
    assert not (gpu._queue.running or gpu._queue.unsummed)


def test_a_folded_network_packs_no_weight_when_it_runs():
    with dry_run() as (gpu, log):
        layers = nn.ConvNorm(8, 8), nn.Conv2d(8, 6, 1), nn.Flatten(), nn.Linear(24, 3)
        folded = nn.fold(nn.Sequential(*layers).to(gpu))
        log.clear()
        folded(Tensor(np.ones((1, 2, 2, 8), np.float16), backend=gpu))
    assert [launch.name.partition("<")[0] for launch in log] == ["conv2d_fprop_gather"] * 3
