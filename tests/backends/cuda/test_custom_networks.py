"""A user's transformer and U-Net train in a CUDA graph, and follow the CPU."""

import numpy as np
import pytest

import scratchnet as sn
from scratchnet import Tensor, get_backend, nn, optim
from scratchnet.training.trainer import Recipe, Trainer
from tests.backends.closeness import assert_close
from tests.backends.cuda.tiny_network import assert_same_bits
from tests.emulator import create_emulated_backend

BATCH_SIZE, CLASS_COUNT, LENGTH, SIDE, WIDTH = 4, 5, 11, 8, 16


class TokenClassifier(nn.Module):
    """A causal transformer that classifies each token. Token 0 is padding."""

    capturable = True

    def __init__(self):
        self.embedding = nn.Embedding(CLASS_COUNT, WIDTH)
        self.first = nn.TransformerEncoderLayer(WIDTH, 2, 24, 0.1, "gelu", 1e-5, True, True)
        self.second = nn.TransformerEncoderLayer(WIDTH, 2, 24, 0, "gelu", batch_first=True)
        self.head = nn.Linear(WIDTH, CLASS_COUNT)

    def forward(self, tokens):
        x = self.first(self.embedding(tokens), src_key_padding_mask=tokens == 0)
        return self.head(self.second(x, is_causal=True))


class UNet(nn.Module):
    capturable = True

    def __init__(self):
        self.encoder, self.middle = nn.ConvNorm(3, 8), nn.Conv2d(8, 16, 3, 2, 1)
        self.norm, self.up = nn.GroupNorm(2, 16), nn.ConvTranspose2d(16, 8, 2, 2)
        self.head = nn.Conv2d(32, CLASS_COUNT, 1)

    def forward(self, x):
        skip = self.encoder(x)
        x = nn.functional.silu(self.norm(self.middle(skip)))
        resized = nn.functional.interpolate(x, scale_factor=2, mode="bilinear")
        return self.head(sn.cat([self.up(x), resized, skip], -1))


def draw_batch(network_type, rng):
    """Return inputs, and a label for each token or pixel that they determine."""
    if network_type is UNet:
        images = rng.standard_normal((BATCH_SIZE, SIDE, SIDE, 3), np.float32)
        return images, images.argmax(-1)
    tokens = rng.integers(CLASS_COUNT, size=(BATCH_SIZE, LENGTH))
    return tokens, (tokens + 1) % CLASS_COUNT


def train_network(network_type, backend, step_count):
    """Return the trainer and each step's loss."""
    with nn.seeded(0):
        model = network_type().to(backend)
    trainer = Trainer(model, Recipe(1, optim.Steps(0), optimizer="adamw"), nn.CrossEntropyLoss())
    trainer.optimizer.set_lr(0.02)
    rng = np.random.default_rng(0)
    batches = (draw_batch(network_type, rng) for _ in range(step_count))
    losses = [trainer.step(*(Tensor(x, backend=backend) for x in batch)) for batch in batches]
    return trainer, [loss.item() for loss in losses]


@pytest.mark.parametrize("network_type", [TokenClassifier, UNet])
def test_training_is_captured_and_matches_the_cpu(gpu, captures, network_type):
    (_, losses), (_, expected) = (
        train_network(network_type, b, 8) for b in (gpu, get_backend("cpu"))
    )
    assert len(captures) == 1 and expected[-1] < 0.7 * expected[0]
    np.testing.assert_allclose(losses, expected, rtol=1e-2, equal_nan=False)


@pytest.mark.parametrize("network_type", [TokenClassifier, UNet])
def test_a_plain_backward_pass_keeps_gradients_below_the_range_of_float16(gpu, network_type):
    batch, factor = draw_batch(network_type, np.random.default_rng(0)), 1e-7

    def compute_gradients(backend):
        """Of a loss in two terms, as small as a mean over millions of pixels makes it."""
        with nn.seeded(0):
            model = network_type().to(backend)
        x, labels = (Tensor(array, backend=backend) for array in batch)
        logits = model(x)
        loss = nn.cross_entropy(logits, labels) * factor + (logits.float() ** 2).mean() * factor
        (loss + model.head.weight.sum() * factor).backward()
        return np.concatenate([p.grad.numpy().ravel() for p in model.parameters()])

    assert_close(compute_gradients(gpu), compute_gradients(get_backend("cpu")), 1e-2)


def test_no_bit_of_a_transformer_depends_on_the_order_in_which_threads_run():
    backends = (create_emulated_backend(seed=seed) for seed in (1, 2))
    assert_same_bits(*(train_network(TokenClassifier, b, 3)[0].state_dict() for b in backends))


def test_the_residual_stream_is_float32_even_if_the_tokens_are_float16(gpu):
    layer = TokenClassifier().first.to(gpu)
    assert layer(Tensor(np.ones((1, LENGTH, WIDTH), np.float16), backend=gpu)).dtype == np.float32
