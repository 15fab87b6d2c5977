"""The genetic operators, and both strategies on a real `TrialRunner` whose training is mocked."""

import itertools
import os
import zlib
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from scratchnet import get_backend
from scratchnet.data.augment import Augmentation
from scratchnet.errors import InputError
from scratchnet.optim import WarmCosine
from scratchnet.training.jobs import JobResult
from scratchnet.training.runs import Run
from scratchnet.training.trainer import Recipe
from scratchnet.watcher import SILENT
from scratchnet_apps.signs import evolution, trials
from scratchnet_apps.signs.config import PRESETS, SEARCH_PRESETS, SearchConfig, SearchSpace
from scratchnet_apps.signs.evolution import crossover, crossover_at_pool, mutate, sample_genomes
from scratchnet_apps.signs.genome import (
    Block,
    Pool,
    count_parameters,
    count_pools,
    format_genome,
    parse_genome,
    split_into_stages,
)
from scratchnet_apps.signs.trials import Trial, TrialRunner, find_pareto_front

PAPER = SEARCH_PRESETS["paper"]
HALVING = SearchConfig(
    "evolve",
    SearchSpace((8, 16, 32, 64), (2, 4), (2, 3), widening=True, max_parameters=60_000),
    replace(PAPER.training, recipe=Recipe(1, WarmCosine(0.1), batch_size=8, steps_per_epoch=5)),
    population=8,
)


def test_paper_genomes_have_4_to_11_blocks_and_3_pools_and_start_with_a_block(rng):
    genomes = sample_genomes(200, PAPER.space, 43, rng)
    units = [unit for genome in genomes for unit in genome]
    assert len(set(genomes)) == 200
    assert {count_pools(genome) for genome in genomes} == {3}
    assert {len(genome) - 3 for genome in genomes} == set(range(4, 12))
    assert {type(genome[0]) for genome in genomes} == {Block}
    blocks = {Block(a, b) for a in (64, 128, 256) for b in (64, 128, 256)}
    assert set(units) == blocks | {Pool(True), Pool(False)}
    assert units.count(Pool(True)) / 600 == pytest.approx(0.5, abs=0.06)


def test_crossover_swaps_the_tails_at_any_cut_in_each_parent(rng):
    assert {crossover("ab", "XYZ", rng) for _ in range(100)} == {
        ("aYZ", "Xb"), ("aZ", "XYb"), ("a", "XYZb"), ("abYZ", "X"), ("abZ", "XY"), ("ab", "XYZ"),
    }  # fmt: skip


def test_paper_mutation_adds_with_probability_0_7_and_each_other_type_has_0_1(rng):
    genome, frequencies = parse_genome("2-3-0.1-4-5-0.9"), Counter()
    for _ in range(3000):
        mutant = mutate(genome, PAPER.space, rng)
        if len(mutant) == len(genome):
            (new,) = (b for a, b in zip(genome, mutant, strict=True) if a != b)
            frequencies["flip" if isinstance(new, Pool) else "widths"] += 1 / 3000
        else:
            short, long = sorted([genome, mutant], key=len)
            assert short in [long[:i] + long[i + 1 :] for i in range(len(long))]
            frequencies["add" if long is mutant else "remove"] += 1 / 3000
    assert frequencies == pytest.approx(
        {"add": 0.7, "remove": 0.1, "widths": 0.1, "flip": 0.1}, abs=0.02
    )


def test_crossover_at_pool_joins_parents_at_equal_resolution(rng):
    a, b = parse_genome("2-2-0.1-3-3-0.1-4-4"), parse_genome("5-5-6-6-0.9-7-7-0.9-8-8-0.9")
    children = {format_genome(crossover_at_pool(a, b, rng)) for _ in range(30)}
    assert children == {"2-2-0.1-7-7-0.9-8-8-0.9", "2-2-0.1-3-3-0.1-8-8-0.9"}


def test_sampling_returns_each_new_genome_of_a_small_space_once(rng):
    genomes = sample_genomes(
        2, SearchSpace((8,), (1, 1), (1, 1)), 3, rng, known=[parse_genome("8-8-0.1")]
    )
    assert genomes == [parse_genome("8-8-0.9")]


def test_an_unreachable_parameter_limit_is_refused_with_a_feasible_one(rng):
    space = SearchSpace((8, 16), (2, 3), (2, 2), widening=True, max_parameters=100)
    with pytest.raises(InputError, match="at most 100 parameters") as caught:
        sample_genomes(1, space, 3, rng)
    suggested_limit = int(str(caught.value).split()[-3].replace(",", ""))
    (genome,) = sample_genomes(1, replace(space, max_parameters=suggested_limit), 3, rng)
    assert count_parameters(genome, 3) <= suggested_limit


def hash_to_fitness(genome):
    return zlib.crc32(format_genome(genome).encode()) / 2**32


@pytest.fixture
def evolve(tmp_path_factory, monkeypatch):
    """Return a function that runs a search in which `fitness` gives each genome's accuracy."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(trials, "check_genome_fits", lambda *arguments: None)
    monkeypatch.setattr(Run, "write_metrics", lambda run, rows: None)

    def evolve(config, generations=None, fitness=hash_to_fitness, budget=None, seed=0):
        def run_mock_job(job, dataset, on_step):
            jobs.append(job)
            return JobResult({"accuracy": fitness(job.spec.genome), "loss": 1.0}, {})

        monkeypatch.setattr(trials.TrialJob, "__call__", run_mock_job)
        data = SimpleNamespace(validation=range(10))
        dataset = SimpleNamespace(
            class_count=43, backend=get_backend(), batches=range(90), data=data
        )
        run = Run(tmp_path_factory.mktemp("run"), "", {}, "", None)
        runner, jobs, populations = TrialRunner(run, dataset, budget, seed, SILENT), [], []
        strategy = (
            evolution.evolve_from_scratch
            if config.strategy == "paper"
            else evolution.evolve_with_halving
        )
        rng = np.random.default_rng(seed)
        for population in itertools.islice(strategy(config, runner, rng), generations):
            runner.end_generation(0, population)
            populations.append(population)
        return SimpleNamespace(trials=runner.trials, jobs=jobs, populations=populations)

    return evolve


def test_paper_presets_match_the_published_hyperparameters():
    config = PRESETS["paper"]
    assert (PAPER.population, PAPER.generations, PAPER.budget) == (20, 10, None)
    assert (PAPER.space.max_parameters, PAPER.space.max_flops) == (None, None)
    assert PAPER.training == replace(config, recipe=replace(config.recipe, epochs=20))
    assert config.recipe == Recipe(350, config.recipe.schedule, 128, "sgd", 5e-4, decay_all=True)
    assert config.augmentation == Augmentation(crop=4)
    assert config.validation == 0.1
    assert config.label_smoothing == config.dropout == config.negative_fraction == 0
    assert (config.standardize, config.min_steps) == (False, 0)


@pytest.mark.parametrize("epoch_fraction", [0.001, 0.999])
def test_paper_learning_rate_changes_after_epochs_1_148_and_248(epoch_fraction):
    lrs = [
        PRESETS["paper"].recipe.schedule.get_lr(epoch_index + epoch_fraction, 350)
        for epoch_index in range(350)
    ]
    assert lrs == [0.01] + [0.1] * 147 + [0.01] * 100 + [0.001] * 102


def test_paper_search_trains_each_genome_once_from_scratch_and_keeps_the_best(evolve):
    result = evolve(PAPER, 10)
    assert 100 < len(result.jobs) == len({job.spec.genome for job in result.jobs}) <= 200
    assert {(job.spec.recipe.epochs, len(job.parents)) for job in result.jobs} == {(20, 0)}
    assert [len(population) for population in result.populations] == [20] * 10
    for generation, population in enumerate(result.populations):
        best = max(t.accuracy for t in result.trials if t.generation <= generation)
        assert max(t.accuracy for t in population) == best


def test_too_many_pools_are_never_trained_even_when_pools_raise_fitness(evolve):
    genomes = [job.spec.genome for job in evolve(PAPER, 8, count_pools).jobs]
    assert max(map(count_pools, genomes)) == 5
    assert {type(genome[0]) for genome in genomes} == {Block}


def test_crossover_probability_is_0_9_and_mutation_probability_is_0_2(evolve, monkeypatch):
    calls = Counter()
    monkeypatch.setattr(evolution, "crossover", lambda a, b, rng: calls.update("c") or (a, b))
    monkeypatch.setattr(evolution, "mutate", lambda g, space, rng: calls.update("m") or g)
    evolve(PAPER, 101)
    assert (calls["c"] / 1000, calls["m"] / 2000) == pytest.approx((0.9, 0.2), abs=0.025)


def create_trial(accuracy, parameters=0, loss=1.0):
    return Trial(0, 0, 0, "", parameters, 0, accuracy, loss)


def test_tournament_selection_returns_the_fitter_of_two(rng):
    population = [
        create_trial(0.1),
        create_trial(0.5, loss=2),
        create_trial(0.5, loss=1),
        create_trial(0.9),
    ]
    wins = Counter(evolution.select_by_tournament(population, rng) for _ in range(2000))
    assert [wins[t] / 2000 for t in population] == pytest.approx([0, 1 / 6, 2 / 6, 3 / 6], abs=0.03)


def test_successive_halving_trains_the_better_half_twice_as_long_from_its_weights(evolve):
    result = evolve(HALVING, 1)
    assert [job.spec.recipe.epochs for job in result.jobs] == [1] * 8 + [2] * 4 + [4] * 2
    best = sorted(result.trials[:8], key=lambda t: -t.accuracy)
    assert [t.genome for t in result.trials[8:]] == [t.genome for t in best[:4] + best[:2]]
    parents = [list(job.parents) for job in result.jobs[8:]]
    assert parents == [[t.number] for t in best[:4]] + [[8], [9]]


def test_children_are_new_inherit_from_the_population_and_respect_the_parameter_limit(evolve):
    result = evolve(
        HALVING, 6, lambda genome: sum(s.block.out_channels for s in split_into_stages(genome))
    )
    new_trials = [t for t in result.trials if t.rung == 0]
    assert len({t.genome for t in new_trials}) == len(new_trials) == 48
    assert 50_000 < max(t.parameters for t in new_trials) <= 60_000
    for child in new_trials[8:]:
        parent_numbers = {t.number for t in result.populations[child.generation - 1]}
        assert set() < result.jobs[child.number].parents.keys() <= parent_numbers


def test_a_plateau_of_three_generations_ends_the_search(evolve):
    counter = itertools.count()
    result = evolve(
        HALVING, 20, lambda genome: min(next(counter) // 14, 2)
    )  # 14 trials a generation
    assert [population[0].accuracy for population in result.populations] == [0, 1, 2, 2, 2, 2]


def test_random_search_inherits_nothing_and_ignores_plateaus(evolve):
    result = evolve(replace(HALVING, strategy="random"), 6, lambda genome: 0.5)
    assert len(result.populations) == 6
    assert not any(result.jobs[t.number].parents for t in result.trials if t.rung == 0)


@pytest.mark.parametrize("multiple", [1, 2.5, 9, 40])
@pytest.mark.parametrize("config", [HALVING, replace(HALVING, strategy="random"), PAPER])
def test_a_budget_is_never_exceeded(evolve, config, multiple):
    budget = int(multiple * evolve(config, 1, budget=1).trials[0].cost)
    counter = itertools.count()
    result = evolve(config, None, lambda genome: next(counter), budget)
    assert budget / 4 < sum(t.cost for t in result.trials) <= budget


def test_a_budget_below_one_trial_still_runs_one(evolve):
    assert len(evolve(HALVING, budget=1).trials) == 1


def test_the_pareto_front_is_the_nondominated_trials(rng):
    all_trials = [create_trial(int(a), int(size)) for a, size in rng.integers(0, 30, (40, 2))]
    points = {(t.parameters, t.accuracy) for t in all_trials}
    nondominated = [
        p for p in points if not any(q[0] <= p[0] and q[1] >= p[1] for q in points - {p})
    ]
    assert [(t.parameters, t.accuracy) for t in find_pareto_front(all_trials)] == sorted(
        nondominated
    )
