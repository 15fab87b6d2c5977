"""A conformance case: one expression that both PyTorch and scratchnet evaluate.

    Case("torch.where(x > 0, x, y)", x=floats(3, 4), y=floats(4))
    Case("layer(x)", layer="nn.Conv2d(3, 4, 3)", x=images(2, 5, 5, 3))

`torch`, `nn` and `F` name either library. The result is a tensor, or a tuple or list of tensors.
Each module in `cases/` has a list `CASES`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import scratchnet
from scratchnet import Tensor, nn
from tests.backends.closeness import assert_close


@dataclass(frozen=True)
class Input:
    """`generate(rng)` returns our array. PyTorch gets it transposed by `torch_axes`, if given."""

    generate: Callable[[np.random.Generator], np.ndarray]
    torch_axes: tuple[int, ...] | None = None
    requires_grad: bool = False
    is_image: bool = False


def floats(*shape, low=-2, high=2, torch_axes=None, requires_grad=True, is_image=False):
    """Uniform float32 values."""

    def generate(rng):
        return np.asarray(rng.uniform(low, high, shape), np.float32)

    return Input(generate, torch_axes, requires_grad, is_image)


def images(*shape, **options):
    """Floats with channels last, which PyTorch gets with channels second."""
    return floats(*shape, torch_axes=get_channels_first_axes(len(shape)), is_image=True, **options)


def integers(*shape, high, low=0):
    """Uniform int64 values in [low, high)."""
    return Input(lambda rng: np.asarray(rng.integers(low, high, shape)))


def booleans(*shape):
    return Input(lambda rng: np.asarray(rng.random(shape) < 0.5))


def constant(values):
    """The same array in every run, with no gradient. Python's floats become float32."""
    return Input(lambda rng: Tensor(values).numpy())


def get_channels_first_axes(ndim):
    return (0, ndim - 1, *range(1, ndim - 1))


class Case:
    """An expression and its inputs.

    Args:
        code: The expression.
        layer: An expression for a module, which `code` calls `layer`. Its parameters are paired
            with PyTorch's in order, and their gradients are checked too.
        returns_images: Whether outputs of 3 or more axes have channels last here and second in
            PyTorch. By default they do if an input is `images`.
        not_exportable: The reason why export must refuse the case.
        not_capturable: The reason why a CUDA graph can't hold the case.
        inputs: An `Input` for each other name in `code`.
    """

    def __init__(
        self, code, layer=None, returns_images=None, not_exportable="", not_capturable="", **inputs
    ):
        self.code, self.layer, self.inputs = code, layer, inputs
        self.not_exportable, self.not_capturable = not_exportable, not_capturable
        has_images = any(spec.is_image for spec in inputs.values())
        self.returns_images = has_images if returns_images is None else returns_images

    def generate_arrays(self, seed=0):
        rng = np.random.default_rng(seed)
        return {name: spec.generate(rng) for name, spec in self.inputs.items()}

    def create_tensors(self, arrays, backend):
        return {
            name: Tensor(array, self.inputs[name].requires_grad, backend)
            for name, array in arrays.items()
        }

    def create_layer(self, backend, dtype=None):
        """Our module, with noise on its parameters so that none is all zeros or ones."""
        if self.layer is None:
            return nn.Sequential()
        with nn.seeded(rng := np.random.default_rng(0)):
            layer = eval(self.layer, get_namespace(scratchnet))
        for parameter in layer.parameters():
            parameter.data += rng.uniform(-0.3, 0.3, parameter.shape).astype(np.float32)
        return layer.to(backend, dtype)

    def run(self, library, layer, tensors):
        """Evaluate the expression with `library`, and return a list of its outputs."""
        result = eval(self.code, get_namespace(library) | tensors | {"layer": layer})
        outputs = result if isinstance(result, tuple | list) else [result]
        return [output for output in outputs if output is not None]


def get_namespace(library):
    return {"torch": library, "nn": library.nn, "F": library.nn.functional}


def assert_matches(actual, expected, **options):
    """As `assert_close`, but infinities and NaNs must be equal, and the arrays may be empty."""
    assert actual.shape == expected.shape
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    if is_finite.any():
        assert_close(actual[is_finite], expected[is_finite], **options)
