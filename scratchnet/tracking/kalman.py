"""A constant-velocity Kalman filter for one axis of an object's box.

It is stepped by the real time between frames. Its noise is proportional to `scale`, the object's
mean side in pixels, so near and far objects follow one rule.
"""

from dataclasses import dataclass
from typing import Self

# Standard deviations. Lengths are in the object's own size, and times in seconds.
MEASUREMENT_STD = 0.06  # of a box's center
INITIAL_SPEED_STD = 6.0
ACCELERATION_STD = 0.5  # of the velocity after one second
BRAKING_STD = 0.7  # and further, as a fraction of the velocity
SIZE_TOLERANCE = 0.1  # a box within this fraction of its object's size differs only by noise


@dataclass(slots=True)
class KalmanFilter1D:
    """The center and the extent of an object along x or y, in pixels and seconds."""

    position: float
    velocity: float
    position_variance: float
    covariance: float  # of the position and the velocity
    velocity_variance: float
    size: float  # of the whole object, even while a part of it is occluded

    @classmethod
    def from_edges(cls, low: float, high: float, scale: float) -> Self:
        """Start at a box that spans `low` to `high`, with an unknown velocity."""
        variances = (MEASUREMENT_STD * scale) ** 2, 0, (INITIAL_SPEED_STD * scale) ** 2
        return cls((low + high) / 2, 0, *variances, high - low)

    def predict(self, dt: float, scale: float) -> None:
        """Advance by `dt` seconds, under white-noise acceleration.

        `scale` is the object's mean side in pixels. The process noise adds to the velocity's
        variance in proportion to `dt`, and more for a larger `scale` or a higher speed.
        """
        acceleration, braking = ACCELERATION_STD * scale, BRAKING_STD * self.velocity
        noise = (acceleration * acceleration + braking * braking) * dt
        drift = self.velocity_variance * dt
        self.position += self.velocity * dt
        self.position_variance += (2 * self.covariance + drift + noise * dt / 3) * dt
        self.covariance += drift + noise * dt / 2
        self.velocity_variance += noise

    def compute_innovation(self, low: float, high: float) -> tuple[float, float]:
        """Return how far a box from `low` to `high` is from the prediction, and the variance.

        A box that lacks a part of its object is off center by up to half of that part.
        """
        innovation, half_deficit = (low + high) / 2 - self.position, (self.size - high + low) / 2
        if (slack := half_deficit - SIZE_TOLERANCE / 2 * self.size) > 0:
            innovation -= min(max(innovation, -slack), slack)
            half_deficit -= slack / 2
        noise = MEASUREMENT_STD * self.size
        return innovation, self.position_variance + noise * noise + half_deficit * half_deficit

    def correct(self, low: float, high: float, size_decay: float) -> None:
        """Update with a box from `low` to `high`. The old size keeps a weight of `size_decay`."""
        innovation, variance = self.compute_innovation(low, high)
        position_gain, velocity_gain = self.position_variance / variance, self.covariance / variance
        self.position += position_gain * innovation
        self.velocity += velocity_gain * innovation
        self.velocity_variance -= velocity_gain * self.covariance
        self.covariance *= 1 - position_gain
        self.position_variance *= 1 - position_gain
        size = high - low
        self.size = max(size + size_decay * (self.size - size), (1 - SIZE_TOLERANCE) * size)
