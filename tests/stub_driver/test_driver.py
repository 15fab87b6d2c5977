"""The stub detects each fault that it checks for."""

import pytest

from tests.stub_driver.driver import StubDriver

ORIGIN, SIDE, FORK, JOIN = 1, 2, 3, 4  # two streams and two events
HOST_TO_DEVICE = 1


def launch_kernel(driver, stream, shared_bytes=0):
    function = driver.get_function(0, "kernel")
    driver.launch_kernel(function, 1, 1, 1, 256, 1, 1, shared_bytes, stream, 0, 0)


def fork_stream(driver):
    driver.record_event(FORK, ORIGIN)
    driver.wait_for_event(SIDE, FORK)
    launch_kernel(driver, SIDE)


def test_a_capture_holds_the_work_of_a_stream_that_forks_and_joins():
    driver = StubDriver()
    driver.begin_capture(ORIGIN)
    launch_kernel(driver, ORIGIN)
    fork_stream(driver)
    driver.record_event(JOIN, SIDE)
    driver.wait_for_event(ORIGIN, JOIN)
    driver.get_runtime_functions()["graphLaunch"](driver.end_capture(ORIGIN), ORIGIN)
    assert driver.errors == []
    assert [(operation.kind, len(operation.nodes)) for operation in driver.log] == [("graph", 2)]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (StubDriver.synchronize, "a wait during"),
        (lambda driver: driver.free(driver.allocate(8)), "a free during"),
        (lambda driver: driver.copy(0, 0, 8, HOST_TO_DEVICE, ORIGIN), "a host copy during"),
        (lambda driver: launch_kernel(driver, SIDE), "outside the capture"),
        (lambda driver: driver.wait_for_event(ORIGIN, JOIN), "an event outside"),
        (fork_stream, "not joined"),
        (lambda driver: launch_kernel(driver, ORIGIN, 64 * 1024), "shared memory"),
    ],
)
def test_a_fault_in_a_capture_is_recorded(fault, expected):
    driver = StubDriver()
    driver.begin_capture(ORIGIN)
    fault(driver)
    driver.end_capture(ORIGIN)
    (error,) = driver.errors
    assert expected in error
