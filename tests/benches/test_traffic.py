import math

import pytest

from benches.gpu import traffic
from benches.gpu.workloads import create_workload


def record_step(name):
    return traffic.record_step(create_workload(name, skip_init=True))


def test_the_default_sign_step_keeps_to_60_launches_and_520_mb():
    launches = record_step("signs-default")
    assert 0 < len(launches) <= 60
    assert traffic.count_megabytes(launches) <= 520


def test_the_papers_sign_step_keeps_to_1900_mb():
    assert 0 < traffic.count_megabytes(record_step("signs-paper")) <= 1900


def test_every_3x3_convolution_of_darknet53_has_100_blocks_at_batch_1():
    launches = traffic.record_3x3_convolutions(create_workload("detect-darknet53", skip_init=True))
    assert min(math.prod(launch.grid) for launch in launches) >= 100


def test_sampling_counts_one_batch_of_the_data_set():
    (launch,) = (x for x in record_step("signs-paper") if x.name.startswith("augment_batch"))
    value_count = 128 * 32 * 32 * 3  # each is read as uint8 and written as float32
    assert launch.byte_count == pytest.approx(5 * value_count, rel=0.03)
