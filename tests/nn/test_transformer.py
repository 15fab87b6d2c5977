"""What the conformance cases can't show of attention and transformer layers."""

import copy
import json

import numpy as np
import pytest

import scratchnet as sn
from scratchnet import Tensor, nn, no_grad
from scratchnet.errors import InputError
from scratchnet.export import Free, export
from scratchnet.nn import functional as F
from scratchnet.serialization import reconstruct_network, serialize
from tests.backends.closeness import assert_close
from tests.conformance.onnx_runtime import run_onnx


def draw(rng, *shape):
    return Tensor(rng.standard_normal(shape, np.float32))


@pytest.mark.parametrize("activation", [None, "relu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("residual_shape", [(2, 3, 5), (5,)])
def test_fused_linear_equals_its_parts_with_and_without_gradients(rng, activation, residual_shape):
    layer, x, residual = nn.Linear(4, 5), draw(rng, 2, 3, 4), draw(rng, *residual_shape)
    layer.bias.data += 0.5
    modules = {"relu": nn.ReLU(), "gelu": nn.GELU(), "gelu_tanh": nn.GELU("tanh")}
    expected = modules.get(activation, nn.Identity())(layer(x)) + residual
    arguments = x, layer.weight, layer.bias, activation, residual
    assert F.fused_linear(*arguments).requires_grad
    assert_close(F.fused_linear(*arguments), expected)
    with no_grad():
        assert_close(F.fused_linear(*arguments), expected)


@pytest.mark.parametrize("activation", [None, "relu", "gelu", "gelu_tanh"])
def test_fused_linear_exports(rng, tmp_path, activation):
    layer, x, path = nn.Linear(4, 4).freeze(), draw(rng, 2, 3, 4), tmp_path / "fused.onnx"
    layer.bias.data += 0.5

    def run(x):
        return F.fused_linear(x, layer.weight, layer.bias, activation, x)

    export(layer, (3, 4), path, run=run)
    (output,) = run_onnx(path, x.numpy()).values()
    assert_close(output, run(x))


def test_attention_dropout_zeroes_and_rescales_weights_only_in_training(rng):
    attention, x = nn.MultiheadAttention(8, 2, dropout=0.5), draw(rng, 20, 3, 8)
    _, dropped = attention(x, x, x, average_attn_weights=False)
    _, weights = attention.eval()(x, x, x, average_attn_weights=False)
    is_kept = dropped.numpy() != 0
    assert 0.4 < is_kept.mean() < 0.6
    assert_close(dropped, 2 * weights.numpy() * is_kept)
    attention.train().dropout = 0
    assert_close(attention(x, x, x, average_attn_weights=False)[1], weights)


@pytest.mark.parametrize("has_hook", [False, True])
def test_fused_dropout_has_the_mask_and_gradients_of_the_separate_one(rng, has_hook):
    attention, results, shapes = nn.MultiheadAttention(8, 2, dropout=0.3), [], []
    values = draw(rng, 5, 3, 8).numpy()
    for need_weights in False, True:
        x, layer = Tensor(values, requires_grad=True), copy.deepcopy(attention)
        if has_hook:
            layer.attention_dropout.register_forward_hook(lambda *a: shapes.append(a[2].shape))
        y, weights = layer(x, x, x, need_weights=need_weights)
        assert (weights is not None) == need_weights
        y.square().sum().backward()
        results.append((y, x.grad))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)
    assert shapes == [(3, 2, 5, 5)] * 2 * has_hook


def test_export_refuses_attention_dropout(tmp_path):
    def run(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)

    with pytest.raises(InputError, match="dropout_p=0"):
        export(nn.Identity(), (3, 4), tmp_path / "random.onnx", run=run)


def test_dropout_p_drops_attention_weights(rng):
    x, identity = draw(rng, 30, 8), sn.eye(30)
    weights = F.scaled_dot_product_attention(x, x, identity).numpy()
    dropped = F.scaled_dot_product_attention(x, x, identity, dropout_p=0.25).numpy()
    assert 0.15 < (dropped == 0).mean() < 0.35
    assert_close(dropped, weights * (dropped != 0) / 0.75)


def test_is_causal_needs_no_mask(rng):
    layer, x = nn.TransformerEncoderLayer(8, 2, 16).eval(), draw(rng, 5, 2, 8)
    mask = nn.Transformer.generate_square_subsequent_mask(5)
    assert_close(layer(x, is_causal=True), layer(x, mask))


def test_copies_of_a_layer_have_equal_weights_and_different_dropout_masks(rng):
    first, second = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), 2).layers
    x = draw(rng, 5, 2, 8)
    assert first.linear1.weight is not second.linear1.weight
    assert not np.allclose(first(x), second(x))
    assert_close(first.eval()(x), second.eval()(x))


def test_a_hook_on_the_first_linear_layer_sees_its_own_output(rng):
    layer, outputs = nn.TransformerEncoderLayer(8, 2, 16).eval(), []
    layer.linear1.register_forward_hook(lambda module, inputs, y: outputs.append(y.numpy()))
    with no_grad():
        layer(draw(rng, 5, 2, 8))
    assert outputs[0].min() < 0  # before the ReLU


@pytest.mark.parametrize("activation", ["gelu", F.gelu, F.relu, nn.SiLU()])
def test_a_transformer_is_rebuilt_from_its_stored_arguments(rng, activation):
    network, x = nn.Transformer(4, 2, 2, 1, 8, activation=activation).eval(), draw(rng, 3, 2, 4)
    assert json.dumps(serialize(network))
    rebuilt = reconstruct_network(network, []).eval()
    rebuilt.load_state_dict(network.state_dict())
    assert np.array_equal(rebuilt(x, x), network(x, x))


def test_another_activation_function_is_refused_by_name():
    with pytest.raises(ValueError, match=r"'silu' can't be stored.*nn\.SiLU"):
        reconstruct_network(nn.TransformerEncoderLayer(4, 2, 8, activation=F.silu), [])


@pytest.mark.parametrize("backend_name", ["cpu", "portable"])
def test_float16_gives_float16_without_overflow(rng, backend_name):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    values = 300 * rng.standard_normal((2, 5, 4))
    norms = nn.LayerNorm(4), nn.RMSNorm(4), nn.GroupNorm(2, 4), nn.InstanceNorm1d(4)
    for function in attend, nn.GELU(), nn.GELU("tanh"), nn.Softmax(-1), *norms:
        backend = sn.get_backend(backend_name)
        function = function.to(backend) if isinstance(function, nn.Module) else function
        x = Tensor(values.astype(np.float16), True, backend)
        y = function(x)
        y.backward(np.ones(y.shape, np.float16))
        assert y.dtype == x.grad.dtype == np.float16
        assert np.isfinite(x.grad.numpy()).all()
        assert_close(y, function(x.float()), 2e-3)


def test_a_causal_export_takes_sequences_of_any_length(rng, tmp_path):
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True).eval()
    network, path = nn.Sequential(nn.GroupNorm(2, 8), layer), tmp_path / "causal.onnx"

    def run(x):
        return layer(network[0](x), is_causal=True)

    export(network, (Free("length", 4), 8), path, run=run)
    x = draw(rng, 3, 11, 8)
    (output,) = run_onnx(path, x.numpy()).values()
    assert_close(output, run(x))


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("nn.MultiheadAttention(6, 4)", ValueError, "multiple of num_heads=4"),
        ("nn.MultiheadAttention(4, 2, add_bias_kv=True)", NotImplementedError, "add_bias_kv"),
        ("attention(x, x, x[:2])", ValueError, r"\[length, N, features\]"),
        ("attention(x, x[:, :1], x[:, :1])", ValueError, r"\[length, N, features\]"),
        ("attention(x, x, x, sn.zeros(3, 2))", ValueError, r"key_padding_mask of \(2, 3\)"),
        ("attention(x, x, x, attn_mask=sn.zeros(2, 3, 3))", ValueError, r"or \(4, 3, 3\)"),
        ("attention(x, x, x, sn.zeros(2, 3).long())", TypeError, "boolean or floating-point"),
        ("F.scaled_dot_product_attention(x, x[..., :2], x)", ValueError, "expected query"),
        ("F.scaled_dot_product_attention(x, x, x, x)", ValueError, r"broadcasts to \(3, 2, 2\)"),
        ("F.scaled_dot_product_attention(x, x, x, None, 0, 0.5)", TypeError, "is_causal"),
        ("F.fused_linear(x, sn.ones(4, 2), None, 'silu')", ValueError, "activation='silu'"),
        ("F.fused_linear(x, sn.ones(3, 2))", ValueError, "in_features=3"),
        ("nn.TransformerEncoderLayer(4, 2, activation='silu')", ValueError, "a callable"),
        ("nn.GELU('sigmoid')", ValueError, "'none' or 'tanh'"),
        ("F.softmax(x)", TypeError, "needs dim"),
        ("F.relu(x, 0.1)", TypeError, "inplace"),
        ("F.glu(x, 0)", ValueError, "even size"),
        ("F.hardtanh(x, 1, 0)", ValueError, "min_val <= max_val"),
        ("nn.PReLU(2)(x)", ValueError, "last axis"),
        ("nn.LayerNorm(2)(x)", ValueError, r"end in \(2,\)"),
        ("nn.GroupNorm(3, 4)", ValueError, "divisible"),
        ("nn.GroupNorm(2, 2, affine=False)(x)", ValueError, r"\[N, \.\.\., 2\]"),
        ("nn.BatchNorm1d(2)(x)", ValueError, "num_features=2"),
        ("nn.BatchNorm2d(4)(x)", ValueError, r"\[N, H, W, C\]"),
        ("nn.BatchNorm1d(4)(x[:1, 0])", ValueError, "several values"),
        ("nn.BatchNorm2d(4, momentum=None)", NotImplementedError, "cumulative"),
        ("nn.InstanceNorm2d(4, track_running_stats=True)", NotImplementedError, "running"),
        ("F.batch_norm(x, None, None)", ValueError, "training=True"),
    ],
)
def test_a_bad_argument_is_named(code, error, message):
    names = {"x": sn.ones(3, 2, 4), "attention": nn.MultiheadAttention(4, 2)}
    with pytest.raises(error, match=message):
        eval(code, {"sn": sn, "nn": nn, "F": F} | names)


def test_batch_norm_2d_tracks_the_statistics_that_pytorch_does(rng, torch):
    ours, theirs = nn.BatchNorm2d(3, 0.01, 0.3), torch.nn.BatchNorm2d(3, 0.01, 0.3)
    for _ in range(2):
        x = draw(rng, 2, 4, 5, 3) * 2 + 1
        ours(x), theirs(torch.tensor(x.numpy()).permute(0, 3, 1, 2))
    assert_close(ours.running_mean, theirs.running_mean)
    assert_close(ours.running_var, theirs.running_var)


def test_hard_activations_have_no_gradient_at_their_bounds():
    x = Tensor([0.0, 3.0, 6.0], requires_grad=True)
    F.relu6(x).sum().backward()
    assert x.grad.tolist() == [0, 1, 0]
