import numpy as np
import pytest

from scratchnet import Function, Tensor, apply, gradcheck

POINT = np.linspace(-1, 2, 12).reshape(3, 4)


def make_doubling(gradient):
    """2x, which claims that its gradient is `gradient(grad)`."""

    class Double(Function):
        def forward(self, x):
            return 2 * x

        def backward(self, grad):
            return gradient(grad)

    return lambda x: apply(Double(), x)


def make_gradient_with_first(value):
    return lambda grad: np.where(POINT == -1, value, 2 * grad)


WRONG_GRADIENTS = {
    "halved": lambda grad: grad,
    "off by a ten-thousandth": lambda grad: 2.0002 * grad,
    "of the wrong sign": lambda grad: -2 * grad,
    "permuted": lambda grad: 2 * grad[::-1],
    "independent of the output's gradient": lambda grad: np.full_like(grad, 2),
    "missing": lambda grad: None,
    "zero in one element": make_gradient_with_first(0),
    "NaN in one element": make_gradient_with_first(np.nan),
    "infinite in one element": make_gradient_with_first(np.inf),
}


def test_correct_gradient_passes_with_a_small_error():
    assert 0 < gradcheck(make_doubling(lambda grad: 2 * grad), POINT) < 1e-8


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
@pytest.mark.parametrize("name", WRONG_GRADIENTS)
def test_wrong_gradient_is_caught_at_any_scale(name, scale):
    with pytest.raises(AssertionError, match=r"input 0: .*backward gives .* finite differences"):
        gradcheck(lambda x: make_doubling(WRONG_GRADIENTS[name])(x) * scale, POINT)


def test_failure_names_the_input_even_beside_a_far_larger_gradient():
    with pytest.raises(AssertionError, match="input 1"):
        gradcheck(lambda a, b: 1000 * a + make_doubling(WRONG_GRADIENTS["halved"])(b), POINT, POINT)


def test_output_of_nan_fails():
    with pytest.raises(AssertionError, match="nan"):
        gradcheck(lambda x: x + np.nan, POINT)


def test_gradient_that_is_truly_zero_passes():
    assert gradcheck(lambda x, unused: x.softmax().sum(-1), POINT, POINT) <= 1e-6


def test_lists_numbers_and_float32_tensors_are_checked_in_float64_and_left_alone():
    tensor = Tensor([1.0, 2.0], requires_grad=True)
    assert gradcheck(lambda a, b, c: (a * b * c).tanh(), tensor, [1, -1], 0.5) < 1e-8
    assert tensor.grad is None and tensor.numpy().tolist() == [1, 2]
