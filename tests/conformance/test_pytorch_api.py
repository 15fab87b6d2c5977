"""Each case gives PyTorch's values and gradients."""

import numpy as np
import pytest

import scratchnet
from scratchnet import get_backend
from tests.conformance.case import assert_matches, get_channels_first_axes, get_namespace
from tests.conformance.catalog import CASES

# PyTorch's weight is ours transposed by these axes, in a module whose class name has the key.
WEIGHT_AXES = {
    "Linear": {2: (1, 0)},
    "MultiheadAttention": {2: (1, 0)},
    "Conv": {3: (2, 1, 0), 4: (3, 2, 0, 1)},
}


def transpose(array, axes):
    return array if axes is None else array.transpose(axes)


def to_pytorch(torch, array):
    """Copy `array`, with floats as float64 so that the reference is the more accurate side."""
    return torch.tensor(np.array(array, np.float64 if array.dtype.kind == "f" else None))


def create_torch_layer(torch, case, layer):
    """Return PyTorch's module with our weights, and (ours, theirs, axes) for each parameter."""
    if case.layer is None:
        return None, []
    torch_layer, triples = eval(case.layer, get_namespace(torch)).double(), []
    for ours, (path, theirs) in zip(
        layer.parameters(), torch_layer.named_parameters(), strict=True
    ):
        class_name = type(torch_layer.get_submodule(path.rpartition(".")[0])).__name__
        axes = next((a for key, a in WEIGHT_AXES.items() if key in class_name), {}).get(ours.ndim)
        weight = to_pytorch(torch, transpose(ours.numpy(), axes))
        assert weight.shape == theirs.shape, path
        theirs.data = weight
        triples.append((ours, theirs, axes))
    return torch_layer, triples


@pytest.mark.parametrize("backend_name", ["portable", "cpu"])
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_pytorch(name, backend_name, torch, rng):
    case, backend = CASES[name], get_backend(backend_name)
    layer, arrays = case.create_layer(backend), case.generate_arrays()
    tensors, torch_tensors = case.create_tensors(case.generate_arrays(), backend), {}
    torch_layer, leaves = create_torch_layer(torch, case, layer)
    for key, spec in case.inputs.items():
        torch_tensors[key] = to_pytorch(torch, transpose(arrays[key], spec.torch_axes)).contiguous()
        leaves.append(
            (tensors[key], torch_tensors[key].requires_grad_(spec.requires_grad), spec.torch_axes)
        )

    outputs = case.run(scratchnet, layer, tensors)
    losses, torch_losses = [], []
    for output, expected in zip(outputs, case.run(torch, torch_layer, torch_tensors), strict=True):
        if case.returns_images and output.ndim > 2:
            output = output.permute(get_channels_first_axes(output.ndim))
        expected_array = expected.detach().numpy()
        assert output.dtype.kind == expected_array.dtype.kind
        assert output.dtype != np.float64 or "double" in case.code or "float64" in case.code
        assert output.requires_grad == expected.requires_grad
        assert_matches(output.numpy(), expected_array, what="output")
        if output.requires_grad:
            weights = np.asarray(rng.standard_normal(output.shape), np.float32)
            losses.append((output * scratchnet.Tensor(weights, backend=output.backend)).sum())
            torch_losses.append((expected * torch.tensor(weights)).sum())
    if losses:
        sum(losses).backward()
        sum(torch_losses).backward()
    for index, (ours, theirs, axes) in enumerate(leaves):
        grad = np.zeros(ours.shape) if ours.grad is None else ours.grad.numpy()
        expected_grad = np.zeros(theirs.shape) if theirs.grad is None else theirs.grad.numpy()
        # A gradient that cancels exactly, such as a bias's before a norm, is rounding error here.
        floor = float(0 < np.abs(expected_grad).max(initial=0) < 1e-12)
        assert_matches(transpose(grad, axes), expected_grad, what=f"gradient {index}", floor=floor)
    for key, array in arrays.items():
        assert np.array_equal(tensors[key].numpy(), array), f"{key} was written to"
