import json

import pytest

from scratchnet.errors import InputError
from scratchnet.training.runs import Run, open_run


def open_test_run(run_directory, job="train", data="digest", budget=1, **options):
    return open_run(
        run_directory, job, {"batch_size": None, **options}, data, lambda: {"budget": budget}
    )


def get_error_message(run_directory, **overrides):
    def read_files():
        return {path.name: path.read_bytes() for path in run_directory.iterdir()}

    before = read_files()
    with pytest.raises(InputError) as caught, open_test_run(run_directory, **overrides):
        pass
    assert read_files() == before
    (line,) = str(caught.value).splitlines()
    assert line.startswith(str(run_directory))
    return line


@pytest.fixture
def run_directory(tmp_path):
    with open_test_run(tmp_path / "runs" / "one") as run:
        run.write_metrics([{"epoch": 1}])
    return run.directory


def test_a_resumed_run_keeps_its_stored_config_and_metrics(run_directory):
    with open_test_run(run_directory, budget=2) as run:
        assert (run.config, run.read_metrics()) == ({"budget": 1}, [{"epoch": 1}])


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"batch_size": 8}, "batch-size was the default and is now 8"),
        ({"data": "other"}, "other images"),
        ({"job": "search"}, "holds a `train` run"),
    ],
)
def test_a_run_with_other_options_data_or_job_is_refused(run_directory, overrides, cause):
    assert cause in get_error_message(run_directory, **overrides)


def test_a_second_writer_is_refused_until_the_lock_is_released(run_directory):
    with open_test_run(run_directory):
        assert "another run is writing" in get_error_message(run_directory)
    with open_test_run(run_directory) as run:
        assert run.job == "train"


@pytest.mark.parametrize("name", ["model.safetensors", "report.html", "settings.json"])
def test_existing_files_are_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("{}")
    assert name in get_error_message(tmp_path)


def test_a_file_is_refused_as_a_run_directory(run_directory):
    with (
        pytest.raises(InputError, match="this is a file"),
        open_test_run(run_directory / "settings.json"),
    ):
        pass


def test_a_newer_format_asks_for_an_upgrade(run_directory):
    (run_directory / "settings.json").write_text(json.dumps({"format": 2}))
    assert "upgrade" in get_error_message(run_directory)


@pytest.mark.parametrize("text", ['{"epoch": 1', "7"])
def test_damaged_metrics_are_reported_with_the_line_number(run_directory, text):
    (run_directory / "metrics.jsonl").write_text(text)
    with pytest.raises(InputError, match=r"metrics\.jsonl, line 1: damaged"):
        Run.read(run_directory).read_metrics()


@pytest.mark.parametrize(("first", "second"), [(None, (1, 2)), ((1, 2), None)])
def test_a_default_may_be_explicit_or_omitted_and_a_digest_may_gain_a_suffix(
    first, second, tmp_path
):
    for option, digest in (first, "ab"), (second, "abcd"):
        with open_run(tmp_path, "job", {"a": option}, digest, dict, {"a": (1, 2)}) as run:
            assert (run.options["a"], run.data_digest) == (first and [1, 2], "ab")
