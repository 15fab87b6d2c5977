"""Random values, drawn on the device from a counter, so that a graph's replays differ."""

import math

from scratchnet.autograd import Function
from scratchnet.backends import Array, Shape


class Random(Function):
    """Draw `shape` values from "uniform" in [0, 1), "normal", or "bits": int64 in [0, 2⁶³).

    The input is uint32 [seed, counter], and is advanced in place. Floats are float32.
    """

    def __init__(self, distribution: str, shape: Shape) -> None:
        self.distribution, self.shape = distribution, shape

    def forward(self, rng_state: Array) -> Array:
        xp, count = self.backend.xp, math.prod(self.shape)

        def draw(bit_count: int, dtype: str) -> Array:
            return (self.backend.draw_random_bits(count, rng_state) >> 32 - bit_count).astype(dtype)

        if self.distribution == "bits":
            values = draw(31, "int64") << 32 | draw(32, "int64")
        else:
            values = draw(24, "float32") * 2**-24
        if self.distribution == "normal":  # the Box–Muller transform
            angles = draw(24, "float32") * (2 * math.pi * 2**-24)
            values = xp.sqrt(-2 * xp.log(1 - values)) * xp.cos(angles)
        return values.reshape(self.shape)
