"""Timestamp repair, on seeded sequences whose true times are known."""

import itertools

import numpy as np
import pytest

from scratchnet.data.video.timestamps import (
    MAX_CLUSTER_SIZE,
    Fault,
    Timestamp,
    UnknownPeriodError,
    repair_timestamps,
    sort_by_presentation,
)


@pytest.fixture(params=[2, 12.5, 30, 60])
def period(request):
    return 1 / request.param


@pytest.fixture
def rng(period):
    return np.random.default_rng(round(1 / period))


def repair_times(times, nominal_period=None):
    repaired = [*repair_timestamps(map(Timestamp, times), nominal_period)]
    return np.array([t.time for t in repaired]), {t.fault for t in repaired} - {None}


def assert_recovered(stated, expected, period, fault=None):
    """With the right nominal period and with none, up to the origin."""
    for nominal_period in period, None:
        times, faults = repair_times(stated, nominal_period)
        assert times - times[0] == pytest.approx(expected - expected[0], abs=1e-6)
        assert fault in faults if fault else faults


def test_variable_rates_and_true_gaps_are_unchanged(rng):
    steps = []
    for _ in range(40):
        rate = rng.choice([0.2, 1, 5, 25, 30, 60])
        steps += [*rng.uniform(0.8, 1.2, rng.integers(1, 60)) / rate, rng.choice([0.1, 3, 600])]
    for nominal_period in None, 1, 1 / 25, 1 / 60:
        times, faults = repair_times(stated := np.cumsum(steps), nominal_period)
        assert times.tolist() == stated.tolist() and not faults


@pytest.mark.parametrize("nominal_period", [None, 1 / 30, 1 / 240])
@pytest.mark.parametrize("rates", [[240], [30, 240, 30], [240, 30], [30, 120]])
@pytest.mark.parametrize("count", [50, 700])
def test_high_frame_rates_are_unchanged(rates, count, nominal_period):
    stated = np.cumsum(np.repeat(1 / np.array(rates), count))
    times, faults = repair_times(stated, nominal_period)
    assert times.tolist() == stated.tolist() and not faults


@pytest.mark.parametrize("step", [0, 1e-5, 0.002, 0.005])
def test_bursts_of_any_size_are_spread_over_the_time_before_them(rng, period, step):
    sizes = rng.integers(3, 40, 20)
    expected = np.arange(sizes.sum()) * period
    stated = np.concatenate(
        [
            burst[-1] - step * np.arange(len(burst))[::-1]
            for burst in np.split(expected, sizes.cumsum()[:-1])
        ]
    )
    assert_recovered(stated, expected, period, Fault.BURST if step else None)


def test_the_measured_period_takes_precedence_over_the_nominal_one():
    index = np.arange(120)
    times, _ = repair_times(index // 10 + index % 10 * 0.002, 1 / 25)
    assert np.diff(times) == pytest.approx(0.1)


@pytest.mark.parametrize("size", [2, 30, 3 * MAX_CLUSTER_SIZE + 1])
def test_a_stall_is_filled_by_its_backlog_and_a_true_gap_is_kept(period, size):
    expected = np.arange(size + 100) * period
    expected[-20:] += 60
    stated = expected.copy()
    stated[30 : 30 + size] = expected[29 + size] - 1e-5 * np.arange(size)[::-1]
    assert_recovered(stated, expected, period, Fault.BURST)


def test_a_buffer_written_after_a_true_gap_stays_after_it(period):
    expected = np.arange(100) * period
    expected[40:] += 300
    stated = expected.copy()
    stated[40:60] = expected[59] - 1e-3 * np.arange(20)[::-1]
    assert_recovered(stated, expected, period, Fault.BURST)


@pytest.mark.parametrize("tick", [0, 1 / 90000, 1e-3])
@pytest.mark.parametrize("size", [5, 90, 2 * MAX_CLUSTER_SIZE])
@pytest.mark.parametrize("catches_up", [False, True])
def test_stuck_timestamps_continue_at_the_frame_rate(period, tick, size, catches_up):
    expected = np.arange(size + 100) * period
    expected[-20:] += 60
    steps = np.diff(expected, prepend=0)
    steps[30 : 30 + size] = tick
    steps[30 + size] += catches_up * size * (period - tick)
    assert_recovered(steps.cumsum(), expected, period, Fault.STUCK)


@pytest.mark.parametrize("step_back", [20, 3600, 2**33 / 90000])
def test_time_continues_after_a_step_back_or_a_wrap(rng, period, step_back):
    expected = np.arange(200) * period
    expected[-20:] += 60
    stated = expected - step_back * (np.arange(200) >= rng.integers(1, 150))
    assert_recovered(stated, expected, period, Fault.STEP_BACK)


@pytest.mark.parametrize("error", [-1e5, -3, 3, 1e5])
def test_outliers_leave_neither_a_gap_nor_an_offset(rng, period, error):
    stated = (expected := np.arange(100) * period).copy()
    stated[40 : 40 + rng.integers(1, 4)] += error
    assert_recovered(stated, expected, period)


def test_a_clock_that_is_reset_and_later_restored_leaves_no_gap():
    stated = (expected := 3600 + np.arange(300) / 25).copy()
    stated[100:200] -= stated[100]
    assert_recovered(stated, expected, 1 / 25, Fault.STEP_BACK)


def test_a_true_gap_about_as_long_as_an_earlier_step_back_is_kept():
    expected = np.arange(300) / 25 + 20.2 * (np.arange(300) >= 200)
    assert_recovered(expected - 20 * (np.arange(300) >= 100), expected, 1 / 25, Fault.STEP_BACK)


@pytest.mark.parametrize("size", [2, 10])
def test_timestamps_that_stick_as_the_frame_rate_rises_leave_no_offset(size):
    stated = (expected := np.repeat([1, 1 / 25], [30, 100]).cumsum()).copy()
    stated[29 : 29 + size] = stated[29]
    assert repair_times(stated)[0][40:] == pytest.approx(expected[40:])


def test_arrival_jitter_does_not_accumulate(rng, period):
    expected = np.arange(3000) * period
    delays = rng.exponential(period, 3000)
    times, _ = repair_times(np.maximum.accumulate(expected + delays), period)
    assert np.abs(times - expected).max() <= delays.max() + 3 * period


def test_any_input_gives_increasing_times_and_the_same_ones_again(rng):
    steps = rng.choice([0, 1e-5, 0.003, 0.01, 0.04, 0.04, 0.04, 2, -0.1, -5], 500)
    stated = np.repeat(steps, rng.integers(1, 6, 500)).cumsum()
    times, _ = repair_times(stated)
    assert len(times) == len(stated) and np.diff(times).min() > 0
    assert times.tolist() == repair_times(stated)[0].tolist()


def test_timestamps_that_never_advance_need_another_source_of_the_period():
    assert np.diff(repair_times([7] * 50, 0.1)[0]) == pytest.approx(0.1)
    live = repair_timestamps(Timestamp(7, arrival=index / 5) for index in range(50))
    assert np.diff([timestamp.time for timestamp in live]) == pytest.approx(0.2)
    with pytest.raises(UnknownPeriodError):
        repair_times([7] * 50)


@pytest.mark.parametrize(
    ("step", "arrival_step", "max_lookahead"),
    [(0.1, 0, 1), (0, 0.1, 70), (0, 0, 2 * MAX_CLUSTER_SIZE)],
)
def test_the_lookahead_is_bounded(step, arrival_step, max_lookahead):
    counter = itertools.count()
    endless = (Timestamp(index * step, index * arrival_step) for index in counter)
    next(repair_timestamps(endless, 0.1))
    assert next(counter) <= 1 + max_lookahead


@pytest.mark.parametrize("depth", [0, 2])
def test_b_frames_are_sorted_within_each_clock_origin(depth):
    order = [0, 4, 2, 1, 3, 8, 6, 5, 7]
    packets = [(Timestamp(time), index - 2, depth) for index, time in enumerate(order)] * 2
    indices, timestamps = zip(*sort_by_presentation(packets), strict=True)
    assert [timestamp.time for timestamp in timestamps] == [*range(9)] * 2
    assert indices == (*np.argsort(order), *np.argsort(order) + 9)
