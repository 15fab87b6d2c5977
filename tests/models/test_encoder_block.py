"""A folded transformer block runs as one function on the CPU, unless its layers are needed."""

import copy

import numpy as np
import pytest

from scratchnet import Tensor, get_backend, nn
from scratchnet.backends.cpu import encoder_block, parallel
from scratchnet.models.vit import TransformerBlock
from scratchnet.ops.transformer import FoldedEncoderBlock
from scratchnet.tensor import observing
from tests.backends.closeness import assert_close


@pytest.fixture
def calls(monkeypatch):
    """The input shape of each call of a fused block."""
    shapes, run = [], encoder_block.EncoderBlock.__call__

    def record_call(block, x):
        shapes.append(x.shape)
        return run(block, x)

    monkeypatch.setattr(encoder_block.EncoderBlock, "__call__", record_call)
    monkeypatch.setattr(encoder_block, "MAX_GROUP_TOKENS", 14)
    return shapes


def create_block(rng, head_count=3, activation="gelu"):
    block = TransformerBlock(30, head_count, 37, activation, 1e-3, layer_scale=True)
    for parameter in block.parameters():
        parameter.data[...] = 0.3 * rng.standard_normal(parameter.shape)
    return block


def draw_tokens(rng, batch_size=1):
    return rng.standard_normal((batch_size, 7, 30), np.float32) + 3


@pytest.mark.parametrize("batch_size", [1, 2, 7])
@pytest.mark.parametrize(
    ("head_count", "activation"), [(1, "relu"), (3, "gelu"), (15, "gelu_tanh")]
)
def test_a_fused_block_matches_its_layers(rng, calls, batch_size, head_count, activation):
    block, x = create_block(rng, head_count, activation), draw_tokens(rng, batch_size)
    actual = nn.fold(block)(Tensor(x)).numpy()
    portable = get_backend("portable")
    assert_close(actual, block.to(portable)(Tensor(x, backend=portable)).numpy())
    assert calls == [x.shape]


def test_the_result_is_the_same_on_one_thread(rng, calls, monkeypatch):
    folded, x = nn.fold(create_block(rng, 15)), Tensor(draw_tokens(rng, 5))
    expected = folded(x).numpy()
    monkeypatch.setattr(parallel.get_thread_pool(), "size", 1)
    assert np.array_equal(folded(x).numpy(), expected)
    assert len(calls) == 2


def test_a_copy_is_fused_too(rng, calls):
    folded, x = nn.fold(create_block(rng)), Tensor(draw_tokens(rng))
    assert np.array_equal(copy.deepcopy(folded)(x).numpy(), folded(x).numpy())
    assert len(calls) == 2


def test_a_later_hook_runs(rng):
    folded, shapes = nn.fold(create_block(rng)), []
    folded.mlp.fc1.register_forward_hook(lambda module, inputs, y: shapes.append(y.shape))
    folded(Tensor(draw_tokens(rng)))
    assert shapes == [(1, 7, 37)]


def test_a_replaced_layer_runs(rng):
    block, x = create_block(rng), Tensor(draw_tokens(rng))
    folded = nn.fold(block)
    block.mlp.fc2 = folded.mlp.fc2 = nn.Linear(37, 30)
    block.scales[1].data[...] = 1
    assert_close(folded(x).numpy(), block(x).numpy())


@pytest.mark.parametrize("norm", [nn.RMSNorm, nn.LayerNorm])
def test_another_norm_is_kept(rng, norm):
    block, x = create_block(rng), Tensor(draw_tokens(rng))
    block.norm2 = norm(30, eps=0.5)
    assert_close(nn.fold(block)(x).numpy(), block(x).numpy())


def test_the_input_gets_its_gradient(rng):
    block, x = create_block(rng), draw_tokens(rng)
    inputs = Tensor(x, True), Tensor(x, True)
    for network, tensor in zip((nn.fold(block), block), inputs, strict=True):
        network(tensor).sum().backward()
    assert_close(*(tensor.grad.numpy() for tensor in inputs))


def test_an_observer_sees_the_layers(rng):
    folded, types = nn.fold(create_block(rng)), []
    with observing(lambda function, inputs, y: types.append(type(function))):
        folded(Tensor(draw_tokens(rng)))
    assert types
    assert FoldedEncoderBlock not in types


def test_other_inputs_run_the_layers(rng, calls):
    folded = nn.fold(create_block(rng))
    assert folded(Tensor(draw_tokens(rng).astype(np.float64))).dtype == np.float64
    assert folded(Tensor(draw_tokens(rng, 0))).shape == (0, 7, 30)
    with pytest.raises(ValueError, match="29"):
        folded(Tensor(draw_tokens(rng)[..., :29]))
    assert not calls
