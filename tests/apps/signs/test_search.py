import gc
import json
from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import pytest

from scratchnet import Tensor, nn
from scratchnet.errors import InputError
from scratchnet.modelfile import Model
from scratchnet.optim import Steps
from scratchnet.watcher import Watcher
from scratchnet_apps.signs import architecture_search, config, trials
from scratchnet_apps.signs.architecture_search import read_search_result, search
from scratchnet_apps.signs.genome import format_genome
from tests.emulator import create_emulated_backend

pytestmark = pytest.mark.usefixtures("tiny_signs")


def test_equal_seed_and_budget_give_equal_bytes_and_another_seed_does_not(
    signs, tmp_path, read_files
):
    for name, seed in ("a", 0), ("b", 0), ("c", 1):
        search(signs, tmp_path / name, budget=1e12, seed=seed)
    a, b, c = (read_files(tmp_path / name) for name in "abc")
    assert a == b
    assert a["metrics.jsonl"] != c["metrics.jsonl"]


def test_the_saved_model_is_that_of_the_best_trial(signs, tmp_path):
    result = search(signs, tmp_path, budget=1e12, max_parameters=900)
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    best, model = min(rows, key=lambda row: (-row["accuracy"], row["loss"])), Model.load(tmp_path)
    assert (result.genome, result.fitness) == (model.details["genome"], best["accuracy"])
    assert result.parameters == model.network.count_parameters() == best["parameters"]
    assert max(row["parameters"] for row in rows) <= 900
    assert f"{result.fitness:.2%} of 6 images" in (tmp_path / "report.html").read_text()


def test_minutes_are_converted_once_to_a_budget_that_reproduces_the_search(
    signs, tmp_path, monkeypatch
):
    timed, budgeted = tmp_path / "timed", tmp_path / "budgeted"
    first = search(signs, timed, minutes=0.002)
    assert search(signs, budgeted, budget=first.budget) == first
    (timed / "model.safetensors").unlink()
    monkeypatch.setattr(
        architecture_search, "ThroughputJob", lambda *arguments: pytest.fail("timed again")
    )
    assert search(signs, timed, minutes=0.002) == first


def test_weight_files_and_live_objects_do_not_grow_with_the_trial_count(signs, tmp_path, request):
    file_counts, object_counts = [], []

    class ObjectCounter(Watcher):
        def note(self, text):
            if text.startswith("Generation"):
                file_counts.append(len(list((tmp_path / "candidates").iterdir())))
                type_counts = Counter(map(type, gc.get_objects()))
                object_counts.append(
                    (type_counts[Tensor], type_counts[nn.Parameter], type_counts[nn.Sequential])
                )

    gc.collect()
    gc.freeze()  # hides the objects of earlier tests, which are slow to list
    request.addfinalizer(gc.unfreeze)
    search(signs, tmp_path, preset="random", budget=1e13, generations=8, watcher=ObjectCounter())
    assert file_counts == [2] + [4] * 7
    assert all(
        count <= first
        for counts in object_counts
        for count, first in zip(counts, object_counts[0], strict=True)
    )


def test_a_diverging_candidate_ends_the_search_and_is_not_scored(signs, tmp_path, monkeypatch):
    preset = config.SEARCH_PRESETS["default"]
    diverging = replace(
        preset.training, recipe=replace(preset.training.recipe, schedule=Steps(1e38))
    )
    monkeypatch.setitem(config.SEARCH_PRESETS, "default", replace(preset, training=diverging))
    with pytest.raises(InputError, match=r"The loss of \d+-\d+.* stopped being finite"):
        search(signs, tmp_path, budget=1e12)
    with pytest.raises(InputError, match="has not finished"):
        read_search_result(tmp_path)
    assert not (tmp_path / "metrics.jsonl").exists()


def test_the_metrics_of_another_search_are_refused_with_the_line_number(signs, tmp_path):
    search(signs, tmp_path, budget=1e12)
    (tmp_path / "model.safetensors").unlink()
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "metrics.jsonl").write_text("".join(lines[:1] + lines[2:]))
    with pytest.raises(InputError, match=r"metrics\.jsonl, line 2"):
        search(signs, tmp_path, budget=1e12)


@pytest.mark.parametrize("option", [{"population": 0}, {"generations": 0}, {"seed": -1}])
def test_an_option_out_of_range_is_refused_by_the_python_api(option, signs, tmp_path):
    with pytest.raises(InputError):
        search(signs, tmp_path / "run", budget=1e9, **option)
    assert not (tmp_path / "run").exists()


def test_concurrent_streams_give_the_bytes_of_a_sequential_search(signs, tmp_path, read_files):
    options = {"budget": 1e12, "generations": 1, "batch_size": 2}  # emulation is slow
    for stream_count in 1, 8:
        backend = create_emulated_backend()
        backend.stream_count = stream_count
        search(signs, tmp_path / str(stream_count), backend=backend, **options)
    assert read_files(tmp_path / "1") == read_files(tmp_path / "8")


def test_an_out_of_memory_candidate_is_reported_and_the_search_continues(
    run_command, signs, tmp_path, monkeypatch
):
    genomes = []

    def refuse_first_genome(genome, *arguments):
        genomes.append(format_genome(genome))
        if genomes[-1] == genomes[0]:
            raise MemoryError

    monkeypatch.setattr(trials, "check_genome_fits", refuse_first_genome)
    reply = run_command("signs", "search", signs, "--out", tmp_path, "--budget", 1e12, "--json")
    assert f"{genomes[0]} doesn't fit in the memory of cpu at a batch of 8" in reply.err
    assert json.loads(reply.out)["genome"] in set(genomes) - {genomes[0]}


def test_a_search_in_which_no_candidate_fits_in_memory_is_refused(signs, tmp_path, monkeypatch):
    monkeypatch.setattr(trials, "check_genome_fits", Mock(side_effect=MemoryError))
    with pytest.raises(InputError, match="No candidate fits in memory"):
        search(signs, tmp_path, budget=1e12)
