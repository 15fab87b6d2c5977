"""Capture and streams on the fake CuPy fail where they would on a GPU."""

import numpy as np
import pytest

from tests.emulator import create_emulated_backend
from tests.emulator.compiler import KernelFault
from tests.emulator.fake_cupy import create_fake_cupy

UNCAPTURABLE_CALLS = {
    "upload": lambda xp, x: xp.asarray(np.ones(2)),
    "download": lambda xp, x: x.get(),
    "truth": lambda xp, x: bool(x[0]),
    "mask": lambda xp, x: x[x > 0],
    "index from the host": lambda xp, x: x[[0, 1]],
    "cuBLAS": lambda xp, x: x @ x,
    "nine arrays": lambda xp, x: xp.concatenate([x] * 9),
    "waiting": lambda xp, x: xp.cuda.get_current_stream().synchronize(),
    "waiting for the whole gpu": lambda xp, x: xp.cuda.runtime.deviceSynchronize(),
}


def capture_graph(xp, work):
    with xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            result = work()
        finally:
            graph = stream.end_capture()
    return graph, result


@pytest.mark.parametrize("case", UNCAPTURABLE_CALLS)
def test_what_cupy_rejects_in_a_capture_is_rejected(case):
    xp = create_fake_cupy()
    x = xp.ones(3)
    UNCAPTURABLE_CALLS[case](xp, x)
    with pytest.raises(RuntimeError):
        capture_graph(xp, lambda: UNCAPTURABLE_CALLS[case](xp, x))


def test_the_default_stream_cannot_capture():
    with pytest.raises(RuntimeError, match="default stream"):
        create_fake_cupy().cuda.get_current_stream().begin_capture()


def test_a_capture_runs_nothing_and_a_replay_reads_the_current_values():
    xp = create_fake_cupy()
    x = xp.ones(1)
    graph, doubled = capture_graph(xp, lambda: xp.multiply(x.__iadd__(1), 2))
    assert x.item() == 1 and np.isnan(doubled.item())
    x.fill(10)
    graph.launch()
    graph.launch()
    assert (x.item(), doubled.item()) == (12, 24)


@pytest.mark.parametrize("kind", ["operator", "kernel", "address in a struct", "temporary"])
def test_a_graph_that_uses_a_freed_array_fails(kind):
    gpu = create_emulated_backend()
    arrays = [gpu.xp.ones(3, np.float32)]
    work = {
        "operator": lambda: arrays[0] * 2,
        "kernel": lambda: gpu.sum_partials(arrays[0]),
        "address in a struct": lambda: gpu.flatten_arrays(arrays),
        "temporary": lambda: arrays[0] * 2 + 1,
    }[kind]
    graph, _result = capture_graph(gpu.xp, work)
    if kind != "temporary":
        graph.launch()
        arrays.clear()
    with pytest.raises(KernelFault, match="freed"):
        graph.launch()


def test_freed_memory_is_poisoned():
    x = create_fake_cupy().ones(3)
    host_view = x._array
    del x
    assert np.isnan(host_view).all()


def test_an_array_is_not_read_on_another_stream_until_its_own_is_awaited():
    xp = create_fake_cupy()
    x = xp.ones(3)
    with xp.cuda.Stream(non_blocking=True), pytest.raises(KernelFault, match="another"):
        x + 1
    xp.cuda.get_current_stream().synchronize()
    with xp.cuda.Stream(non_blocking=True):
        assert (x + 1).tolist() == [2, 2, 2]


def capture_copy_on_a_branch(join_first):
    cupy = create_fake_cupy()
    main, side = cupy.cuda.Stream(), cupy.cuda.Stream()
    with main:
        source, middle, result = cupy.ones(1), cupy.zeros(1), cupy.zeros(1)
        main.begin_capture()
        side.wait_event(main.record())
        with side:
            middle[...] = source
        if join_first:
            main.wait_event(side.record())
        result[...] = middle
        if join_first is False:
            main.wait_event(side.record())
        main.end_capture().launch()
        return result.item()


def test_a_branch_is_complete_only_after_its_join():
    assert (capture_copy_on_a_branch(True), capture_copy_on_a_branch(False)) == (1, 0)
    with pytest.raises(RuntimeError, match="Unjoined"):
        capture_copy_on_a_branch(None)
