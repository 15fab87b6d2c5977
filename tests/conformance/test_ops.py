import numpy as np
import pytest

from scratchnet import Tensor, get_backend, nn
from tests.backends.closeness import FLOAT32, FLOAT64, assert_close
from tests.nn.test_pooling import get_upper_triangle, run_covariance_pool
from tests.ops.cases import CASES, NONDIFFERENTIABLE_CASES, Case

ALL_CASES = CASES | NONDIFFERENTIABLE_CASES


def assert_agrees_with_pytorch(torch, case, backend, dtype=np.float32):
    """In value, and in every input's gradient under a random gradient of the output."""
    rng, tolerance = np.random.default_rng(0), FLOAT32 if dtype == np.float32 else FLOAT64
    arrays = case.make_arrays(rng)
    inputs = [Tensor(x.astype(dtype), requires_grad=True, backend=backend) for x in arrays]
    torch_inputs = [torch.tensor(x.astype(np.float64), requires_grad=True) for x in arrays]
    output, expected = case.run(*inputs), case.run_in_pytorch(torch, *torch_inputs)
    assert_close(output.numpy(), expected.detach().numpy(), tolerance, "output")
    grad = rng.standard_normal(output.shape)
    output.backward(grad)
    expected.backward(torch.tensor(grad))
    for index, (tensor, torch_tensor) in enumerate(zip(inputs, torch_inputs, strict=True)):
        assert tensor.grad.dtype == dtype
        assert_close(tensor.grad.numpy(), torch_tensor.grad.numpy(), tolerance, f"gradient {index}")
        assert np.array_equal(tensor.numpy(), arrays[index]), "an input was written to"


@pytest.mark.parametrize("name", ALL_CASES)
def test_operation_agrees_with_pytorch(name, backend, torch):
    assert_agrees_with_pytorch(torch, ALL_CASES[name], backend)


@pytest.mark.parametrize("name", ALL_CASES)
def test_operation_agrees_with_pytorch_to_twelve_digits_in_float64(name, torch):
    assert_agrees_with_pytorch(torch, ALL_CASES[name], get_backend("portable"), np.float64)


@pytest.mark.parametrize("name", CASES)
def test_second_forward_pass_does_not_overwrite_saved_arrays(name, backend, torch):
    case = CASES[name]

    def twice(operation, inputs):
        return operation(*inputs) + 2 * operation(*(x * 0.5 for x in inputs))

    both = Case(
        case.inputs,
        lambda *inputs: twice(case.run, inputs),
        lambda torch, *inputs: twice(lambda *x: case.run_in_pytorch(torch, *x), inputs),
    )
    assert_agrees_with_pytorch(torch, both, backend)


@pytest.mark.parametrize("side", [5, 8, 13])
def test_resize_and_its_gradient_match_pytorchs_bilinear_interpolation(backend, torch, rng, side):
    images, grad = rng.random((2, 8, 9, 3), np.float32), rng.random((2, side, side, 3), np.float32)
    x, torch_x = Tensor(images, True, backend), torch.tensor(images, requires_grad=True)
    (y := nn.Resize(side)(x)).backward(grad)
    expected = torch.nn.functional.interpolate(torch_x.permute(0, 3, 1, 2), side, mode="bilinear")
    (expected := expected.permute(0, 2, 3, 1)).backward(torch.tensor(grad))
    np.testing.assert_allclose(y.numpy(), expected.detach(), atol=1e-5)
    np.testing.assert_allclose(x.grad.numpy(), torch_x.grad, atol=1e-5)


@pytest.mark.parametrize("shape", [(3, 30, 7), (1, 150, 67)], ids=str)
def test_covariance_pool_matches_pytorchs_eigh_at_full_rank(backend, torch, rng, shape):
    y, grad, x_grad = run_covariance_pool(backend, rows := rng.standard_normal(shape))
    x = torch.tensor(rows, requires_grad=True)
    values, vectors = torch.linalg.eigh(torch.stack([image.T.cov(correction=0) for image in x]))
    expected = get_upper_triangle(vectors * values.sqrt()[:, None] @ vectors.mT)
    expected.backward(torch.tensor(grad, dtype=torch.float64))
    assert_close(y, expected.detach(), FLOAT32)
    assert_close(x_grad, x.grad, FLOAT32)
