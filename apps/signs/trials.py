"""The trials of a search: their cost, their training, their records and their Pareto front.

A search is a pure function of its seed and of its trials' results. So it resumes by running again
from the start, with the recorded result in place of each finished trial.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, get_type_hints

import numpy as np

from scratchnet.errors import InputError
from scratchnet.modelfile import read_tensors, write_tensors
from scratchnet.serialization import get_stored_state
from scratchnet.training.fitting import get_memory_limit
from scratchnet.training.jobs import Executor, JobResult
from scratchnet.training.runs import CANDIDATES_DIRECTORY, METRICS_NAME, NUMBER, Run
from scratchnet.training.trainer import DivergenceError, Recipe, Trainer
from scratchnet.watcher import Watcher

from .dataset import SignTrainingData
from .genome import (
    Block,
    Genome,
    check_genome_fits,
    count_parameters,
    estimate_image_cost,
    format_genome,
    inherit_weights,
    parse_genome,
    tag_origins,
)

if TYPE_CHECKING:
    from scratchnet.training.cluster.pool import WorkerPool

OUT_OF_MEMORY_METRICS = {"accuracy": 0.0, "loss": 1e9}


@dataclass(frozen=True)
class Trial:
    """One row of a search's `metrics.jsonl`. A candidate has one for each rung that it reaches.

    `number`, `generation` and `rung` count from 0. `cost` is the FLOPs charged to the budget.
    `accuracy` and `loss` are on the validation images.
    """

    number: int
    generation: int
    rung: int
    genome: str
    parameters: int
    cost: int
    accuracy: float
    loss: float

    @property
    def parsed_genome(self) -> Genome:
        return parse_genome(self.genome)

    @property
    def tagged_genome(self) -> Genome:
        """Its genome, with origins that make a child inherit this trial's weights."""
        return tag_origins(self.parsed_genome, self.number)

    @property
    def fitness(self) -> tuple[float, float]:
        """The sort key: validation accuracy, with ties broken by the lower loss."""
        return self.accuracy, -self.loss


def rank_trials(trials: Iterable[Trial]) -> list[Trial]:
    """Return `trials` sorted from the fittest to the least fit."""
    return sorted(trials, key=lambda trial: trial.fitness, reverse=True)


def find_pareto_front(trials: Iterable[Trial]) -> list[Trial]:
    """Return the trials that are more accurate than every smaller one, from small to large."""
    front: list[Trial] = []
    for trial in sorted(rank_trials(trials), key=lambda trial: trial.parameters):
        if not front or trial.accuracy > front[-1].accuracy:
            front.append(trial)
    return front


def read_trials(run: Run) -> list[Trial]:
    """Return the trials recorded in `run`, or raise InputError if the file is damaged."""
    types = get_type_hints(Trial) | {"accuracy": NUMBER, "loss": NUMBER}
    try:
        return [Trial(**row) for row in run.read_metrics(**types)]
    except TypeError as error:
        path = run.directory / METRICS_NAME
        raise InputError(f"{path}: not a search's record; restore it") from error


class TrialSpec(NamedTuple):
    """What one trial trains. The origins of the genome's blocks name the weights it inherits."""

    genome: Genome
    recipe: Recipe


@dataclass(frozen=True, eq=False)
class TrialJob:
    """The `Job` of one trial. `parents` has each origin's genome and weights, by trial number."""

    spec: TrialSpec
    seed: int
    parents: Mapping[int, tuple[Genome, Mapping[str, np.ndarray]]]

    def __str__(self) -> str:
        return format_genome(self.spec.genome)

    def __call__(self, dataset: SignTrainingData, on_step: Callable[[], object]) -> JobResult:
        """Train the network, and return its validation accuracy and loss, and its weights."""
        genome, recipe = self.spec
        limit = get_memory_limit(dataset.backend)
        check_genome_fits(genome, dataset.class_count, recipe.batch_size, limit)
        network = dataset.create_network(genome, self.seed)
        parents = {
            number: (parent_genome, dataset.restore_network(parent_genome, weights))
            for number, (parent_genome, weights) in self.parents.items()
        }
        inherit_weights(network, genome, parents)
        trainer = Trainer(network.to(dataset.backend), recipe)
        try:
            for epoch_index in range(recipe.epochs):
                trainer.epoch(dataset.batches, epoch_index, self.seed, on_step)
            score = dataset.create_validator(trainer.result)()
        except DivergenceError as error:
            raise DivergenceError(
                f"The loss of {self} stopped being finite. The trials so far are kept; "
                "start another search with a larger batch."
            ) from error
        return JobResult(asdict(score), get_stored_state(trainer.result))


class TrialRunner:
    """Runs and records a search's trials, within its budget. Their weights are kept on disk.

    Args:
        run: Stores the records and the weights, and may hold some already.
        dataset: The data on the local device.
        budget: The FLOPs for all trials, or None for no limit.
        seed: Determines each trial's seed, together with its number.
        watcher: Receives the progress.
        pool: Workers that run the trials in place of the local device.
    """

    def __init__(
        self,
        run: Run,
        dataset: SignTrainingData,
        budget: int | None,
        seed: int,
        watcher: Watcher,
        pool: "WorkerPool[TrialJob] | None" = None,
    ) -> None:
        self.run, self.dataset, self.seed, self.watcher = run, dataset, seed, watcher
        self.class_count, self.budget = dataset.class_count, budget or math.inf
        self.executor = pool or Executor[TrialJob](dataset.backend, lambda backend: dataset)
        self.recorded_trials = read_trials(run)
        self.trials: list[Trial] = []  # the prefix of those that the search has reached
        self._numbers_on_disk: set[int] = set()

    @property
    def remaining_budget(self) -> float:
        return self.budget - sum(trial.cost for trial in self.trials)

    def compute_cost(self, spec: TrialSpec) -> int:
        """Return the FLOPs charged for training and validating `spec`."""
        pass_count = 3 * self._count_images(spec.recipe) + len(self.dataset.data.validation)
        return pass_count * estimate_image_cost(spec.genome, self.class_count)

    def run_trials(self, specs: Sequence[TrialSpec], generation: int, rung: int = 0) -> list[Trial]:
        """Run the longest prefix of `specs` that the budget allows, and return its trials.

        A search's first trial always runs. A recorded trial is checked, and not run again.
        """
        costs = np.cumsum([float(self.compute_cost(spec)) for spec in specs])
        specs = specs[: max(int((costs <= self.remaining_budget).sum()), not self.trials)]
        first_number = len(self.trials)
        numbered_specs = list(enumerate(specs, first_number))
        new_specs = numbered_specs[max(len(self.recorded_trials) - first_number, 0) :]
        jobs = (self._create_job(number, spec) for number, spec in new_specs)
        on_step = self._create_progress_callback([spec for _, spec in new_specs], generation)
        with closing(self.executor.run(jobs, on_step)) as results:
            for number, spec in numbered_specs:
                fields = {
                    "number": number, "generation": generation, "rung": rung,
                    "genome": format_genome(spec.genome), "cost": self.compute_cost(spec),
                    "parameters": count_parameters(spec.genome, self.class_count),
                }  # fmt: skip
                if number >= len(self.recorded_trials):
                    self._record_trial(fields, next(results) or self._handle_out_of_memory(spec))
                elif not fields.items() <= asdict(self.recorded_trials[number]).items():
                    raise InputError(
                        f"{self.run.directory / METRICS_NAME}, line {number + 1}: not the trial "
                        "that this search makes next; restore the file or choose another directory"
                    )
                self.trials.append(self.recorded_trials[number])
                self._numbers_on_disk.add(number)
        if {trial.loss for trial in self.trials} == {OUT_OF_MEMORY_METRICS["loss"]}:
            raise InputError(
                "No candidate fits in memory; start another search with a smaller batch."
            )
        if specs and self.remaining_budget < 0:
            self.watcher.note("The budget is less than one trial costs, so this one overran it")
        return self.trials[first_number:]

    def read_weights(self, trial: Trial) -> dict[str, np.ndarray]:
        return read_tensors(self._get_weights_path(trial.number))[0]

    def end_generation(self, generation: int, population: Sequence[Trial]) -> None:
        """Report the best trial, and delete all weights but its own and those of `population`."""
        best = rank_trials(self.trials)[0]
        for number in self._numbers_on_disk - {trial.number for trial in (best, *population)}:
            self._get_weights_path(number).unlink(missing_ok=True)
            self._numbers_on_disk.remove(number)
        self.watcher.note(
            f"Generation {generation + 1}: best {best.accuracy:.2%}, "
            f"{best.parameters:,} parameters, {best.genome}"
        )

    def _count_images(self, recipe: Recipe) -> int:
        """Count the images in all training steps of `recipe`."""
        return recipe.epochs * recipe.count_steps(len(self.dataset.batches)) * recipe.batch_size

    def _get_weights_path(self, trial_number: int) -> Path:
        return self.run.directory / CANDIDATES_DIRECTORY / f"{trial_number}.safetensors"

    def _create_job(self, trial_number: int, spec: TrialSpec) -> TrialJob:
        """Return the job for `spec`, with its own seed and its parents' weights."""
        blocks = (unit for unit in spec.genome if isinstance(unit, Block))
        parent_trials = {self.trials[block.origin[0]] for block in blocks if block.origin}
        parents = {t.number: (t.parsed_genome, self.read_weights(t)) for t in parent_trials}
        seed = int(np.random.SeedSequence([self.seed, trial_number]).generate_state(1)[0])
        return TrialJob(spec, seed, parents)

    def _handle_out_of_memory(self, spec: TrialSpec) -> JobResult:
        """Tell the user that `spec` doesn't fit, and return an untrained result that scores 0."""
        self.watcher.note(
            f"{format_genome(spec.genome)} doesn't fit in the memory of {self.executor.device_name}"
            f" at a batch of {spec.recipe.batch_size:,}, so it scores 0"
        )
        network = self.dataset.create_network(spec.genome, 0)
        return JobResult(OUT_OF_MEMORY_METRICS, get_stored_state(network))

    def _record_trial(self, fields: dict[str, Any], result: JobResult) -> None:
        """Write the weights of `result`, and then a row of `fields` and its metrics."""
        trial = Trial(**fields, **result.metrics)
        (path := self._get_weights_path(trial.number)).parent.mkdir(exist_ok=True)
        write_tensors(path, result.weights, {})
        self.recorded_trials.append(trial)
        self.run.write_metrics(map(asdict, self.recorded_trials))

    def _create_progress_callback(
        self, specs: Sequence[TrialSpec], generation: int
    ) -> Callable[[TrialJob], None]:
        """Return the `on_step` function for the trials of `specs`, which may run concurrently."""
        spent_flops, image_count = float(sum(trial.cost for trial in self.recorded_trials)), 0
        total_count = sum(self._count_images(spec.recipe) for spec in specs)
        image_costs = {s: self.compute_cost(s) / self._count_images(s.recipe) for s in specs}

        def on_step(job: TrialJob) -> None:
            nonlocal spent_flops, image_count
            image_count += (batch_size := job.spec.recipe.batch_size)
            spent_flops += batch_size * image_costs[job.spec]
            if self.budget == math.inf:
                label = f"Generation {generation + 1}"
                self.watcher.progress(label, image_count, total_count, "images")
            else:
                self.watcher.progress("Searching", spent_flops / 1e9, self.budget / 1e9, "GFLOP")

        return on_step
