"""Numerical gradient checking by central finite differences."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from scratchnet.autograd import no_grad
from scratchnet.backends import get_backend
from scratchnet.tensor import Tensor


def gradcheck(
    function: Callable[..., Tensor],
    *inputs: ArrayLike | Tensor,
    eps: float = 1e-6,
    tolerance: float = 1e-6,
    directions: int = 3,
    seed: int = 0,
) -> float:
    """Compare the gradients of `function` with finite differences, in float64 on `portable`.

    The output is weighted at random, since a plain sum would hide permuted gradients.

    Args:
        function: Maps one tensor for each of `inputs` to a tensor.
        inputs: The point at which to differentiate.
        eps: The finite-difference step.
        tolerance: The largest relative error that passes.
        directions: The number of random directions in which each input is perturbed.
        seed: Seeds the directions and the output's weights.

    Returns:
        The largest relative error.

    Raises:
        AssertionError: An error exceeds `tolerance`, or is NaN.
    """
    rng, backend = np.random.default_rng(seed), get_backend("portable")
    points = [np.array(x.numpy() if isinstance(x, Tensor) else x, np.float64) for x in inputs]
    leaves = [Tensor(point, requires_grad=True, backend=backend) for point in points]
    output = function(*leaves)
    weights = rng.standard_normal(output.shape)
    output.backward(weights)

    @no_grad()
    def evaluate_at_offset(index: int, offset: np.ndarray) -> np.ndarray:
        """Return the output with `offset` added to input `index`."""
        shifted = (point + offset if i == index else point for i, point in enumerate(points))
        return function(*(Tensor(point, backend=backend) for point in shifted)).numpy()

    max_error = 0.0
    for index, leaf in enumerate(leaves):
        grad = np.zeros(leaf.shape) if leaf.grad is None else leaf.grad.numpy()
        for _ in range(directions):
            direction = rng.standard_normal(leaf.shape)
            plus, minus = (evaluate_at_offset(index, step * direction) for step in (eps, -eps))
            numerical = (weights * (plus - minus)).sum() / (2 * eps)
            analytical = (grad * direction).sum()
            # A zero gradient can only be checked to the rounding error of the difference.
            rounding = 100 * np.finfo(float).eps * np.linalg.norm(weights * plus) / eps
            scale = max(abs(numerical), np.linalg.norm(grad), rounding / tolerance, 1e-300)
            error = float(abs(numerical - analytical) / scale)
            if not error <= tolerance:  # so that NaN fails too
                raise AssertionError(
                    f"input {index}: along a random direction, backward gives {analytical:.9g} "
                    f"and finite differences give {numerical:.9g}"
                )
            max_error = max(max_error, error)
    return max_error
