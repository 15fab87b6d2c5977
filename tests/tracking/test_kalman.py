import numpy as np

from scratchnet.tracking import kalman


def test_an_axis_follows_the_matrix_form_of_the_filter(rng):
    size = 40
    axis = kalman.KalmanFilter1D.from_edges(0, size, size)
    mean = np.array([size / 2, 0])
    covariance = np.diag([kalman.MEASUREMENT_STD * size, kalman.INITIAL_SPEED_STD * size]) ** 2
    for dt, left in zip(rng.uniform(0.02, 1, 20), rng.uniform(0, 30, 20).cumsum(), strict=True):
        axis.predict(dt, size)
        axis.correct(left, left + size, size_decay=0.5)

        density = (kalman.ACCELERATION_STD * size) ** 2 + (kalman.BRAKING_STD * mean[1]) ** 2
        noise = density * np.array([[dt**3 / 3, dt**2 / 2], [dt**2 / 2, dt]])
        transition = np.array([[1, dt], [0, 1]])
        mean, covariance = transition @ mean, transition @ covariance @ transition.T + noise
        gain = covariance[0] / (covariance[0, 0] + (kalman.MEASUREMENT_STD * size) ** 2)
        mean += gain * (left + size / 2 - mean[0])
        covariance -= np.outer(gain, covariance[0])
        np.testing.assert_allclose([axis.position, axis.velocity], mean)
        actual = axis.position_variance, axis.covariance, axis.velocity_variance
        np.testing.assert_allclose(actual, covariance[np.triu_indices(2)])
