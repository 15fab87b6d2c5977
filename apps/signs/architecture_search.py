"""The `signs search` command: neural architecture search, and its budget in FLOPs."""

import itertools
import math
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from scratchnet.backends import Backend
from scratchnet.data.splits import TrainingData
from scratchnet.errors import InputError
from scratchnet.modelfile import MODEL_NAME
from scratchnet.optim import Steps
from scratchnet.training.fitting import get_memory_limit
from scratchnet.training.jobs import JobResult
from scratchnet.training.runs import REPORT_NAME, Run
from scratchnet.training.trainer import Trainer
from scratchnet.watcher import SILENT, Watcher

from ..common.report import write_report
from ..common.training import LoadedData, TrainingJob, run_training
from .config import CONFIG_TYPES, SEARCH_PRESETS, SearchConfig
from .dataset import SignTrainingData, open_signs
from .evolution import RUNG_COUNT, evolve_from_scratch, evolve_with_halving, sample_genomes
from .genome import IMAGE_SIZE, check_genome_fits, estimate_image_cost, parse_genome
from .report import SEARCH_TITLE, build_search_sections
from .trials import Trial, TrialRunner, find_pareto_front, rank_trials, read_trials

if TYPE_CHECKING:
    from scratchnet.training.cluster.pool import WorkerPool

JOB = "signs search"
DEFAULT_MINUTES = 20
REFERENCE_GENOME = parse_genome("24-32-0.1-48-64-0.1-96-96-0.1")  # timed to set the budget
RELATIVE_THROUGHPUT = 0.8  # of a search to the reference: evolved networks are deeper, so slower
STRAGGLER_FACTOR = 0.3  # the slowest of n concurrent trials takes (1 + this × ln n) × their mean
TARGET_GENERATION_COUNT = 6  # that a budget should pay for, at the reference genome's cost
MIN_TRIAL_STEPS = 12  # fewer rank nothing, and leave batch norm's running statistics stale
GPU_TIMING_STEPS = 32  # in each timed epoch
MAX_FLOPS_PER_PARAMETER = 200  # for one image, so that a candidate's final training is quick


@dataclass(frozen=True)
class SearchResult:
    """The best network of a search, and what the search cost.

    Attributes:
        genome: The best genome.
        fitness: Its validation accuracy.
        parameters: Its parameter count.
        evaluated: The number of distinct genomes that were trained.
        generations: Their number, up to the last that trained a new genome.
        budget: The limit in FLOPs, if there was one.
        spent: The FLOPs that were charged.
        front: The Pareto front of accuracy against parameter count, from small to large.
    """

    genome: str
    fitness: float
    parameters: int
    evaluated: int
    generations: int
    budget: int | None
    spent: int
    front: list[Trial]


def search(
    data: Path | str,
    out: Path | str,
    *,
    preset: str = "default",
    minutes: float | None = None,
    budget: float | None = None,
    max_parameters: int | None = None,
    population: int | None = None,
    generations: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    group_by: str = "auto",
    seed: int = 0,
    backend: Backend | None = None,
    ray: str | None = None,
    ray_device: str = "auto",
    watcher: Watcher = SILENT,
) -> SearchResult:
    """Search for a sign network by evolution, or resume that search. None keeps a preset's value.

    Args:
        data: A directory or table of classified images.
        out: The run directory.
        preset: `default`, `random` or `paper`.
        minutes: The time to aim for, which is converted to a budget when the run starts.
        budget: The FLOPs to spend, in place of `minutes`.
        max_parameters: The limit on each candidate's parameter count.
        population: Candidates per generation.
        generations: The maximum number of generations.
        epochs: Per candidate, for the preset `paper` only.
        batch_size: Images per training step.
        group_by: How images are grouped so that a group stays on one side of the split.
        seed: Determines the split and every random choice.
        backend: The local device. The default is the CPU.
        ray: The address of a Ray cluster that runs the trials, or `local`.
        ray_device: The device of Ray's workers: `auto`, `cpu` or `cuda`.
        watcher: Receives the progress.
    """
    return run_training(SignsSearch(locals()))


def read_search_result(directory: Path | str) -> SearchResult:
    """Return the result of the finished search in `directory`, or raise InputError."""
    run = Run.read(Path(directory))
    if run.job != JOB:
        raise InputError(f"{directory}: it holds a `{run.job}` run; give the directory of a search")
    trials = read_trials(run)
    if not (run.is_finished and trials):
        raise InputError(f"{directory}: the search has not finished; repeat its command to resume")
    best = rank_trials(trials)[0]
    return SearchResult(
        genome=best.genome,
        fitness=best.accuracy,
        parameters=best.parameters,
        evaluated=len({trial.genome for trial in trials}),
        generations=trials[-1].generation + 1,
        budget=run.load_config(CONFIG_TYPES).budget,
        spent=sum(trial.cost for trial in trials),
        front=find_pareto_front(trials),
    )


def _check_options(
    config: SearchConfig, minutes: float | None, budget: float | None, epochs: int | None
) -> None:
    """Raise InputError for search options that are out of range or that conflict."""
    if minutes is not None and budget is not None:
        raise InputError("Give minutes or a budget, not both.")
    if not all(0 < amount < 1e30 for amount in (minutes, budget) if amount is not None):
        raise InputError("Minutes and a budget must be above 0, and finite.")
    if config.population < 2 or (config.generations is not None and config.generations < 1):
        raise InputError("A search needs a population of 2 or more, and at least one generation.")
    if epochs is not None and config.strategy != "paper":
        raise InputError("Only --preset paper takes epochs; the others fit trials to the budget.")


class SignsSearch(TrainingJob[SearchConfig, TrainingData, SearchResult]):
    """The steps of `signs search`. Trials run on `cluster`, if any, and the rest on `backend`."""

    name, presets, config_types = JOB, SEARCH_PRESETS, CONFIG_TYPES

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__(arguments)
        self.minutes, self.budget = self.options["minutes"], self.options["budget"]
        self.defaults["minutes"] = None if self.config.strategy == "paper" else DEFAULT_MINUTES
        _check_options(self.config, self.minutes, self.budget, self.options["epochs"])

    def load_dataset(self) -> LoadedData[TrainingData]:
        validation = self.config.training.validation
        return self.load_image_splits(open_signs(self.data_path), IMAGE_SIZE, validation=validation)

    def resolve_config(self) -> SearchConfig:
        """Check that a batch fits and the search space has a genome; return `config` unchanged."""
        class_count, batch_size = len(self.dataset.classes), self.config.training.recipe.batch_size
        limit = get_memory_limit(self.backend, self.cluster)
        check_genome_fits(REFERENCE_GENOME, class_count, batch_size, limit)
        sample_genomes(1, self.config.space, class_count, np.random.default_rng(self.seed))
        return self.config

    def create_stored_config(self) -> SearchConfig:
        """Set the budget in FLOPs, which for `minutes` takes a measurement of the throughput."""
        config, minutes = self.config, self.minutes
        if config.strategy == "paper" and not (minutes or self.budget):
            return config
        flops = self.budget or self._measure_budget(minutes or DEFAULT_MINUTES)
        config = replace(config, budget=math.ceil(flops))
        if config.strategy == "paper":
            return config
        return scale_to_budget(config, len(self.dataset.train), len(self.dataset.classes))

    def complete_run(self, run: Run) -> SearchResult:
        if not run.is_finished:
            self._evolve(run)
        return read_search_result(run.directory)

    def _evolve(self, run: Run) -> None:
        """Run the trials that remain in `run`, then write its report and the best model."""
        data = self._get_data_factory()(self.backend)
        with self._open_pool() as pool:
            runner = TrialRunner(run, data, self.config.budget, self.seed, self.watcher, pool)
            if pool:
                self.watcher.note(f"Ray: {pool}")
            populations = _run_generations(self.config, runner)
        best = rank_trials(runner.trials)[0]
        network = data.restore_network(best.parsed_genome, runner.read_weights(best))
        model = data.create_model(network.to(self.backend), best.parsed_genome)
        sections = build_search_sections(run, model, self.dataset, runner.trials, populations)
        write_report(run.directory / REPORT_NAME, SEARCH_TITLE, sections)
        model.save(run.directory / MODEL_NAME)  # last, since it marks the search as finished

    def _get_data_factory(self) -> partial[SignTrainingData]:
        """Return a picklable function that puts the dataset on a given back end."""
        return partial(SignTrainingData, self.dataset, self.config.training, seed=self.seed)

    def _open_pool(self) -> AbstractContextManager["WorkerPool[Any] | None"]:
        """Return a context with the cluster's workers, or with None if there is no cluster."""
        if self.cluster is None:
            return nullcontext()
        return self.cluster.crew(self.config.population, self._get_data_factory())

    def _measure_budget(self, minutes: float) -> int:
        """Time every worker, and return the FLOPs that the search trains in `minutes`."""
        job = ThroughputJob(min(2, 3 * minutes))
        with self._open_pool() as pool:
            if pool:
                results = list(pool.run([job] * pool.worker_count, lambda job: None))
            else:
                results = [job(self._get_data_factory()(self.backend), lambda: None)]
        if not all(results):
            raise MemoryError
        throughput = np.mean([result.metrics["flops_per_second"] for result in results if result])
        speedup = estimate_speedup(self.config, len(results))
        return int(float(f"{RELATIVE_THROUGHPUT * throughput * speedup * minutes * 60:.3g}"))


def _run_generations(config: SearchConfig, runner: TrialRunner) -> list[list[Trial]]:
    """Run the strategy of `config` to its end, and return each generation's population."""
    if config.budget:
        runner.watcher.note(f"Budget: {config.budget:.4g} FLOPs")
    if runner.recorded_trials:
        runner.watcher.note(f"Resuming after trial {len(runner.recorded_trials)}")
    evolve = evolve_from_scratch if config.strategy == "paper" else evolve_with_halving
    evolution, populations = evolve(config, runner, np.random.default_rng(runner.seed)), []
    for generation, population in enumerate(itertools.islice(evolution, config.generations)):
        runner.end_generation(generation, population)
        populations.append(population)
    return populations


@dataclass(frozen=True)
class ThroughputJob:
    """A `Job` that trains `REFERENCE_GENOME` for about `seconds`, to measure FLOPs per second."""

    seconds: float

    def __str__(self) -> str:
        return "the timing for --minutes"

    def __call__(self, dataset: SignTrainingData, on_step: Callable[[], object]) -> JobResult:
        # An epoch ends by synchronizing with a GPU, which would dominate an epoch of one step.
        step_count = GPU_TIMING_STEPS if dataset.backend.is_accelerator else 1
        recipe = replace(dataset.config.recipe, schedule=Steps(0), steps_per_epoch=step_count)
        trainer = Trainer(dataset.create_network(REFERENCE_GENOME, 0).to(dataset.backend), recipe)
        times = [time.perf_counter()]
        for epoch_index in range(200):
            trainer.epoch(dataset.batches, epoch_index, 0)
            times.append(time.perf_counter())
            if len(times) > 5 and times[-1] - times[0] > self.seconds:
                break
        flops = step_count * _estimate_step_cost(recipe.batch_size, dataset.class_count)
        return JobResult({"flops_per_second": flops / np.median(np.diff(times)[2:])}, {})


def _estimate_step_cost(batch_size: int, class_count: int) -> int:
    """Return the FLOPs charged for one training step of `REFERENCE_GENOME`."""
    return 3 * batch_size * estimate_image_cost(REFERENCE_GENOME, class_count)


def estimate_speedup(config: SearchConfig, worker_count: int) -> float:
    """Return the expected speedup of a search on `worker_count` workers over one.

    It is less than `worker_count`: a rung waits for its last trial, and later rungs have few.
    """
    serial_time = parallel_time = 0.0
    for rung in range(1 if config.strategy == "paper" else RUNG_COUNT):
        trial_count, duration = max(config.population >> rung, 1), 2**rung
        straggling = STRAGGLER_FACTOR * math.log(min(trial_count, worker_count))
        serial_time += trial_count * duration
        parallel_time += (math.ceil(trial_count / worker_count) + straggling) * duration
    return serial_time / parallel_time


def scale_to_budget(config: SearchConfig, image_count: int, class_count: int) -> SearchConfig:
    """Return `config` with first-rung steps that suit its budget, and a FLOP limit per image."""
    assert config.budget and config.space.max_parameters
    recipe = config.training.recipe
    step_cost = _estimate_step_cost(recipe.batch_size, class_count)
    trial_count = TARGET_GENERATION_COUNT * RUNG_COUNT * config.population  # in first-rung trials
    # Past an epoch, more generations are a better use of the budget than longer trials.
    max_steps = max(recipe.count_steps(image_count), 100)
    step_count = max(min(config.budget // (trial_count * step_cost), max_steps), MIN_TRIAL_STEPS)
    max_flops = MAX_FLOPS_PER_PARAMETER * max(config.space.max_parameters, 200_000)
    training = replace(config.training, recipe=replace(recipe, steps_per_epoch=step_count))
    return replace(config, space=replace(config.space, max_flops=max_flops), training=training)
