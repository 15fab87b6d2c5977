from scratchnet import get_backend
from scratchnet.training.jobs import Executor


def test_prepare_runs_once_and_jobs_are_consumed_lazily():
    events = []

    def generate_jobs():
        for index in range(3):
            events.append(index)
            yield lambda shared, on_step, index=index: (shared, index)

    executor = Executor(get_backend(), lambda backend: events.append("prepared") or backend.name)
    results = executor.run(generate_jobs(), lambda job: None)
    assert (next(results), events) == (("cpu", 0), ["prepared", 0])
    assert list(results) == [("cpu", 1), ("cpu", 2)]
