import operator

import numpy as np
import pytest

import scratchnet as sn
from scratchnet import Function, Tensor, apply, concatenate, nn
from scratchnet.errors import InputError
from scratchnet.export import Free, export
from scratchnet.ops.elementwise import Dropout, Exp
from tests.backends.closeness import assert_close
from tests.conformance.onnx_runtime import run_onnx
from tests.ops.cases import CASES

IDENTITY = Tensor(np.eye(4, dtype=np.float32)[None, None])
RAMP = np.linspace(-1, 1, 6 * 4, dtype=np.float32).reshape(6, 4)

# Each case of the gradient tests is exported, but for these, which are refused for this reason.
REFUSALS = {
    "CrossEntropy: a loss": ("cross-entropy",),
    "DetectionLoss: a loss": ("detection loss",),
    "Dropout: it is random": ("dropout",),
    "Index: it has a mask": ("mask",),
    "batch's statistics": ("batch norm of", "conv-norm", "residual block"),
}

# Functions of maps [N, 5, 6, 4], to be tried in both of the orders that a graph holds maps in.
FEATURE_MAP_FUNCTIONS = {
    "constants broadcast": lambda x: (RAMP - x) * RAMP[0] / (2 + RAMP[:, :1]),
    "a value of fewer axes": lambda x: x - x.mean(0) * x.max((0, 1, 2)),
    "float64 constants": lambda x: x * np.arange(4.0),
    "reductions": lambda x: x.sum(3) + x.min((1, 3))[:, None] + x.max((1, 2)).sum(),
    "a sum over no axes": lambda x: x.sum(()),
    "softmax": lambda x: x.softmax() + x.log_softmax(1),
    "permute": lambda x: x.permute(0, 2, -1, 1) + x.permute(3, 2, 1, 0).permute(3, 1, 0, 2),
    "flatten": lambda x: x.reshape(len(x), -1),
    "batch folded and unfolded": lambda x: x.reshape(-1, 4).tanh().reshape(len(x), 10, 3, 4),
    "batch moved": lambda x: x.permute(1, 0, 2, 3).reshape(5, -1, 24),
    "slices": lambda x: x[:, -1, None, ::-2, 1:-1],
    "along the batch": lambda x: x[::-1] - x[0] + concatenate([x, x])[1::2],
    "an index array": lambda x: x[..., np.array([[3, 0], [-1, 1]])][:, [1, 1]],
    "concatenate": lambda x: concatenate([x, (x > 0).astype(np.float32), x[..., :1]], -1),
    "counting": lambda x: (x > 0).astype(np.int64) == 1,
    "linear": lambda x: nn.linear(x, Tensor(RAMP.T)) @ RAMP,
    "batch norm": nn.BatchNorm(4).eval(),
    "resize": nn.Resize(3, 1.5),
    "two dynamic axes": lambda x: (x[:, 0, 0] @ x[:, 0, 0].T)[None, None],
    "class token": lambda x: sn.cat([Tensor(RAMP)[None, None].expand(len(x), -1, -1, -1), x], 1),
    "attention heads": lambda x: x.reshape(len(x), 30, 2, -1).transpose(1, 2).flatten(2),
    "created tensors": lambda x: x + sn.ones_like(x) + x.new_full((len(x), 1, 1, 4), 3),
    "a created output": lambda x: sn.zeros(2 * len(x), len(x) + 1, len(x) ** 2),
    "a row for each image": lambda x: x[sn.arange(len(x)), x[:, :, 0, 0].argmax(1)],
    "arrays apart": lambda x: x[:, [[0], [-1]], :, [1, -2, 3]],
    "a dynamic slice of a constant": lambda x: x[:, 0, 0] + Tensor(np.tile(RAMP, (2, 1)))[: len(x)],
    "a causal mask": lambda x: (x[:, 0, 0] @ x[:, 0, 0].T).tril(),
    "repeat": lambda x: x.repeat(2, 1, 1, 3) + x.repeat_interleave(2, 0).tile(3),
    "selection": lambda x: x.where(x > 0, x.max(2, True).values).clamp(-1, 1).cumsum(1),
    "sorting": lambda x: x.sort(0).values + x.topk(1, 2).indices + x.argmin(3, True),
    "flip and roll": lambda x: x.flip(1).roll(1, 0),
    "integer reductions": lambda x: (x > 0).sum((1, 2)) + (4 * x).long().amax((1, 2)) // 3,
    "einsum": lambda x: sn.einsum("nhwc,mhwd->nmcd", x, x),
    "detach": lambda x: x.detach() * x,
    "weights from the input": lambda x: nn.conv2d(x, x.mean(0)[:3, :3, :, None]),
    **{
        relation.__name__: lambda x, relation=relation: relation(x.relu(), x.relu()[:, ::-1])
        for relation in map(vars(operator).get, ("eq", "ne", "lt", "le", "gt", "ge"))
    },
}  # fmt: skip


def export_function(function, shape, path):
    export(nn.Sequential(), shape, path, run=function)
    return path


@pytest.mark.parametrize("name", CASES)
def test_an_operation_gives_its_value_or_is_refused_by_name(name, rng, tmp_path):
    first, *others = CASES[name].make_arrays(rng)

    def function(x):  # the case's own first axis is not a batch
        return CASES[name].run(x[0], *map(Tensor, others))

    reasons = [reason for reason, starts in REFUSALS.items() if name.startswith(starts)]
    if reasons and "in eval" not in name:
        with pytest.raises(InputError, match=reasons[0]):
            export_function(function, first.shape, tmp_path / "a")
        return
    actual = run_onnx(export_function(function, first.shape, tmp_path / "a"), first[None])["output"]
    expected = function(Tensor(first[None])).numpy()
    assert_close(actual, expected)


@pytest.mark.parametrize("convolved", [False, True], ids=["channels last", "channels first"])
@pytest.mark.parametrize("name", FEATURE_MAP_FUNCTIONS)
def test_an_export_matches_in_either_layout_and_at_another_batch_size(
    name, convolved, rng, tmp_path
):
    def function(x):
        return FEATURE_MAP_FUNCTIONS[name](nn.conv2d(x, IDENTITY) if convolved else x)

    x = rng.standard_normal((7, 5, 6, 4), np.float32)
    actual = run_onnx(export_function(function, x.shape[1:], tmp_path / "a"), x)["output"]
    expected = function(Tensor(x)).numpy()
    assert (actual.shape, actual.dtype.kind) == (expected.shape, expected.dtype.kind)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_tensors_that_forward_creates_follow_every_dynamic_axis(rng, tmp_path):
    def function(images):
        rows = sn.arange(images.shape[1] // 2)  # before any tensor has that size
        x = nn.avg_pool2d(images, 2)
        batch_size, height, width, _ = x.shape
        x = x + sn.stack(sn.meshgrid(rows, sn.arange(width)), -1).repeat(1, 1, 2)
        x[..., 0] *= 2
        windows = x.view(batch_size, height // 2, 2, width // 2, 2, 4).transpose(2, 3)
        tokens = windows.reshape(-1, 4, 4).softmax(1).view(batch_size, height * width, 4)
        return sn.cat([sn.ones(batch_size, 1, 4), tokens], 1)

    path = export_function(function, (Free("height", 4), Free("width", 4), 4), tmp_path / "a")
    x = rng.standard_normal((2, 12, 20, 4), np.float32)
    assert_close(run_onnx(path, x)["output"], function(Tensor(x)).numpy())


def test_integer_input_is_traced_within_a_small_table(tmp_path):
    table, indices = nn.Embedding(3, 2), np.array([[2, 0], [1, 2]])
    export(table, (2,), tmp_path / "a", dtype=np.int64)
    assert_close(run_onnx(tmp_path / "a", indices)["output"], table.weight.numpy()[indices])


class Double(Function):
    def forward(self, x):
        return 2 * x


class Decay(Exp):
    def forward(self, x):
        return super().forward(-x)


def mutate_intermediate(x):
    y = x.exp()
    y.data[:, 0] = 0
    return x + y


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: apply(Double(), x), "Double: it has no rule"),
        (lambda x: apply(Decay(), x), "Decay: it has no rule"),
        (lambda x: nn.fold(nn.ConvNorm(4, 4))(x), "FoldedConvNorm: .* before `fold`"),
        (lambda x: x.sum(0) / len(x), "Divide: .* changes with the input's size"),
        (lambda x: x ** len(x), "Power: .* changes with the input's size"),
        (lambda x: x[: len(x) // 2 + 1], "Index: .* changes with the input's size"),
        (lambda x: x + np.zeros(x.shape), "Add: .* changes with the input's size"),
        (lambda x: x - x.data.max(), "Subtract: .* size or values"),
        (mutate_intermediate, "Add: .* size or values"),
        (lambda x: x if x.max() > 0 else -x, "reads its input's values"),
        (lambda x: concatenate([x[[i]] for i in range(len(x))]), "loop over the batch"),
        (lambda x: Tensor(x.data * 2), "`output`: no operations"),
        (lambda x: x.long() & 1, "Bitwise: .* on int64"),
        (lambda x: x * (sn.rand(1) < 1), "Random: it is random"),
        (lambda x: sn.zeros(2 * len(x) + 1), "Copy: .* changes with the input's size"),
        (lambda x: x * (sn.ones(1) * len(x)), "Multiply: .* changes with the input's size"),
        (lambda x: x[::4], "Index: it slices a dynamic axis"),
        (lambda x: x[:8], "Index: it slices a dynamic axis"),
    ],
)
def test_what_a_trace_would_get_wrong_is_refused(function, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export_function(function, (5, 6, 4), tmp_path / "a")
    assert not [*tmp_path.iterdir()]


def test_every_operation_that_is_refused_is_named_at_once(tmp_path):
    def function(x):
        return apply(Double(), apply(Dropout(0.5, nn.Dropout().stream.data), apply(Double(), x)))

    with pytest.raises(InputError) as caught:
        export_function(function, (4,), tmp_path / "a")
    names = [message.partition(":")[0] for message in caught.value.faults]
    assert names == ["Can't export Double", "Can't export Dropout"]


def test_any_operation_is_allowed_on_constants_or_as_dead_code(tmp_path):
    def function(x):
        apply(Double(), x)
        return x * apply(Double(), Tensor(RAMP))

    actual = run_onnx(export_function(function, RAMP.shape, tmp_path / "a"), RAMP[None])["output"]
    np.testing.assert_allclose(actual[0], 2 * RAMP**2)
