"""The genetic algorithm: sampling, crossover, mutation, tournament selection, successive halving.

Each of the two strategies is a generator of populations: `evolve_from_scratch` is the paper's, and
`evolve_with_halving` is the default.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from numpy.random import Generator

from scratchnet.errors import InputError

from .config import SearchConfig, SearchSpace
from .genome import Block, Genome, Pool, Unit, count_flops, count_parameters, find_genome_error
from .trials import Trial, TrialRunner, TrialSpec, rank_trials

MAX_ATTEMPTS = 2000  # to sample one acceptable genome
RUNG_COUNT = 3  # each has half the candidates of the one before, and trains them twice as long
MAX_PLATEAU_GENERATIONS = 3  # without a gain in accuracy, after which the search stops
PARENT_COUNT = 4
# Of add, remove, widths and flip, by `SearchSpace.widening`.
MUTATION_PROBABILITIES = {False: (0.7, 0.1, 0.1, 0.1), True: (0.3, 0.1, 0.5, 0.1)}


def is_allowed(genome: Genome, space: SearchSpace, class_count: int) -> bool:
    """Return whether `genome` is valid, and within the parameter and FLOP limits of `space`."""
    return not (
        find_genome_error(genome)
        or (space.max_parameters and count_parameters(genome, class_count) > space.max_parameters)
        or (space.max_flops and count_flops(genome, class_count) > space.max_flops)
    )


def _sample_until(sample: Callable[[], Genome], accept: Callable[[Genome], bool]) -> Genome | None:
    """Return the first genome from `sample` that passes `accept`, or None after many attempts."""
    return next(filter(accept, (sample() for _ in range(MAX_ATTEMPTS))), None)


def sample_genome(space: SearchSpace, rng: Generator) -> Genome:
    """Return a random genome from `space`, which may exceed its parameter and FLOP limits."""
    block_count, pool_count = (rng.integers(a, b + 1) for a, b in (space.blocks, space.pools))
    if not space.widening:
        units: list[Unit] = [_sample_block(space.widths, rng) for _ in range(block_count)]
        for _ in range(pool_count):
            units.insert(rng.integers(1, len(units) + 1), _sample_pool(rng))
        return tuple(units)
    # Widths increase within a random range, so that networks of every size occur.
    low, high = sorted(rng.integers(len(space.widths), size=2))
    widths = sorted(map(int, rng.choice(space.widths[low : high + 1], 2 * block_count)))
    pooled_indices = rng.permutation(block_count)[:pool_count]
    units = []
    for index in range(block_count):
        units.append(Block(widths[2 * index], widths[2 * index + 1]))
        units += [_sample_pool(rng)] if index in pooled_indices else []
    return tuple(units)


def sample_genomes(
    count: int, space: SearchSpace, class_count: int, rng: Generator, known: Iterable[Genome] = ()
) -> list[Genome]:
    """Return `count` distinct allowed genomes that are not in `known`, or as many as are found.

    Raise InputError if `space` seems to allow no genome at all.
    """
    known, sample = set(known), partial(sample_genome, space, rng)
    genomes = _sample_new_genomes(count, sample, lambda g: is_allowed(g, space, class_count), known)
    if not known:
        smallest = min(count_parameters(sample(), class_count) for _ in range(MAX_ATTEMPTS))
        raise InputError(
            f"No network of this search has at most {space.max_parameters:,} parameters; "
            f"allow {2 * smallest:,} or more."
        )
    return genomes


def _sample_new_genomes(
    count: int, sample: Callable[[], Genome], accept: Callable[[Genome], bool], known: set[Genome]
) -> list[Genome]:
    """Return up to `count` genomes from `sample` that pass `accept` and are new to `known`.

    They are added to `known`.
    """
    genomes = []
    for _ in range(count):
        if genome := _sample_until(sample, lambda genome: genome not in known and accept(genome)):
            known.add(genome)
            genomes.append(genome)
    return genomes


def crossover(a: Genome, b: Genome, rng: Generator) -> tuple[Genome, Genome]:
    """One-point crossover. Each parent is cut at its own random point, so that depth can change."""
    i, j = rng.integers(1, len(a) + 1), rng.integers(1, len(b) + 1)
    return a[:i] + b[j:], b[:j] + a[i:]


def crossover_at_pool(a: Genome, b: Genome, rng: Generator) -> Genome:
    """Join `a` up to a random pool with `b` after the same pool, so that resolutions match."""
    cuts = [[i + 1 for i, unit in enumerate(g) if isinstance(unit, Pool)] for g in (a, b)]
    pairs = list(zip(*cuts, strict=False)) or [(len(a), len(b))]
    i, j = pairs[rng.integers(len(pairs))]
    return a[:i] + b[j:]


def mutate(genome: Genome, space: SearchSpace, rng: Generator) -> Genome:
    """Apply one random mutation: add a unit, remove one, change widths, or flip a pool's type.

    The result may be invalid; see `is_allowed`.
    """
    probabilities = MUTATION_PROBABILITIES[space.widening]
    mutation = rng.choice(["add", "remove", "widths", "flip"], p=probabilities)
    unit_type = {"widths": Block, "flip": Pool}.get(mutation, object)
    indices = [i for i, unit in enumerate(genome) if isinstance(unit, unit_type)]
    if not indices:
        return genome
    index = rng.choice(indices)
    before, unit, after = genome[:index], genome[index], genome[index + 1 :]
    if mutation == "add":
        return (*before, unit, _sample_next_unit((*before, unit), space, rng), *after)
    if mutation == "remove":
        return before + after
    mutated = Pool(not unit.is_max) if isinstance(unit, Pool) else _mutate_widths(unit, space, rng)
    return (*before, mutated, *after)


def _sample_pool(rng: Generator) -> Pool:
    return Pool(is_max=bool(rng.random() < 0.5))


def _sample_block(widths: tuple[int, ...], rng: Generator) -> Block:
    return Block(int(rng.choice(widths)), int(rng.choice(widths)))


def _sample_next_unit(prefix: Genome, space: SearchSpace, rng: Generator) -> Unit:
    """Return a random block or pool to insert after `prefix`."""
    if rng.random() < (0.2 if space.widening else 0.5):
        return _sample_pool(rng)
    if not space.widening:
        return _sample_block(space.widths, rng)
    # A block that keeps its input's width can start as the identity, and so costs no accuracy.
    width = next(unit.out_channels for unit in reversed(prefix) if isinstance(unit, Block))
    return Block(width, width)


def _mutate_widths(block: Block, space: SearchSpace, rng: Generator) -> Block:
    """Return `block` with nearby widths if `space.widening`, and otherwise a new random block."""
    if not space.widening:
        return _sample_block(space.widths, rng)

    def perturb_width(width: int) -> int:
        index = space.widths.index(width) + rng.choice([-1, 0, 1, 2], p=[0.2, 0.2, 0.4, 0.2])
        return space.widths[min(max(int(index), 0), len(space.widths) - 1)]

    return Block(perturb_width(block.mid_channels), perturb_width(block.out_channels), block.origin)


def select_by_tournament(trials: Sequence[Trial], rng: Generator) -> Trial:
    """Binary tournament selection: return the fitter of two random `trials`."""
    return rank_trials(trials[i] for i in rng.permutation(len(trials))[:2].tolist())[0]


def evolve_from_scratch(
    config: SearchConfig, runner: TrialRunner, rng: Generator
) -> Iterator[list[Trial]]:
    """Yield each generation's population of the paper's search, until the budget is spent.

    Each new genome is trained once, from scratch and in full. Parents and survivors come from
    tournament selection, with elitism.
    """
    trials: dict[Genome, Trial] = {}
    space, population_size = config.space, config.population
    is_valid = partial(is_allowed, space=space, class_count=runner.class_count)

    def evaluate_genomes(genomes: list[Genome], generation: int) -> list[Trial]:
        new_genomes = (genome for genome in dict.fromkeys(genomes) if genome not in trials)
        specs = [TrialSpec(genome, config.training.recipe) for genome in new_genomes]
        trials.update((t.parsed_genome, t) for t in runner.run_trials(specs, generation))
        return [trials[genome] for genome in genomes if genome in trials]

    def mutate_within_space(genome: Genome) -> Genome:
        return _sample_until(lambda: mutate(genome, space, rng), is_valid) or genome

    def breed_pair(population: list[Trial]) -> list[Genome]:
        a, b = (select_by_tournament(population, rng).parsed_genome for _ in range(2))
        if rng.random() < 0.9:  # cuts that leave too many pools are drawn again
            pairs = (crossover(a, b, rng) for _ in itertools.count())
            a, b = next(pair for pair in pairs if all(map(is_valid, pair)))
        return [mutate_within_space(child) if rng.random() < 0.2 else child for child in (a, b)]

    first_genomes = sample_genomes(population_size, space, runner.class_count, rng)
    population = evaluate_genomes(first_genomes, 0)
    yield population
    for generation in itertools.count(1):
        children: list[Genome] = []
        while len(children) < population_size:
            children += breed_pair(population)
        del children[population_size:]
        candidates = population + evaluate_genomes(children, generation)
        population = [select_by_tournament(candidates, rng) for _ in range(population_size)]
        if (best := rank_trials(candidates)[0]) not in population:
            population = [best, *rank_trials(population)[:-1]]
        yield population
        if not trials.keys() >= set(children):  # the budget is spent
            return


def evolve_with_halving(
    config: SearchConfig, runner: TrialRunner, rng: Generator
) -> Iterator[list[Trial]]:
    """Yield each generation's population, until the budget is spent or accuracy plateaus.

    Children inherit their parents' weights, and compete by successive halving. With the strategy
    `random`, every generation has new random genomes instead, and a plateau is ignored.
    """
    population: list[Trial] = []
    best_accuracies: list[float] = []
    space, class_count = config.space, runner.class_count
    is_valid = partial(is_allowed, space=space, class_count=class_count)
    for generation in itertools.count():
        known = {trial.parsed_genome for trial in runner.trials}
        if population and config.strategy == "evolve":
            breed = partial(_breed_child, population, space, class_count, rng)
            genomes = _sample_new_genomes(config.population, breed, is_valid, known)
        else:
            genomes = sample_genomes(config.population, space, class_count, rng, known)
        # A generation that the budget could not finish runs with fewer genomes, or not at all.
        budget = runner.remaining_budget
        while len(genomes) > 1 and _estimate_halving_cost(genomes, config, runner) > budget:
            genomes.pop()
        if population and len(genomes) < 2:
            return
        trials = run_successive_halving(genomes, generation, config, runner)
        population = rank_trials(population + trials)[:PARENT_COUNT]
        yield population
        best_accuracies.append(best := population[0].accuracy)
        plateau_length = best_accuracies[-1 - MAX_PLATEAU_GENERATIONS :].count(best) - 1
        if config.strategy == "evolve" and plateau_length == MAX_PLATEAU_GENERATIONS:
            return


def run_successive_halving(
    genomes: list[Genome], generation: int, config: SearchConfig, runner: TrialRunner
) -> list[Trial]:
    """Train `genomes`, and at each rung the better half further. Return each one's best trial."""
    best_trials: dict[str, Trial] = {}
    for rung in range(RUNG_COUNT):
        specs = [_create_rung_spec(genome, rung, config) for genome in genomes]
        trials = rank_trials(runner.run_trials(specs, generation, rung))
        for trial in trials:
            earlier = best_trials.get(trial.genome, trial)
            best_trials[trial.genome] = rank_trials([trial, earlier])[0]
        genomes = [trial.tagged_genome for trial in trials[: max(len(trials) // 2, 1)]]
    return list(best_trials.values())


def _create_rung_spec(genome: Genome, rung: int, config: SearchConfig) -> TrialSpec:
    """Return a trial of `genome` that trains for 2 ** `rung` epochs."""
    return TrialSpec(genome, replace(config.training.recipe, epochs=2**rung))


def _estimate_halving_cost(
    genomes: list[Genome], config: SearchConfig, runner: TrialRunner
) -> float:
    """Return the expected FLOPs of successive halving, if any genome is as likely to advance."""
    count = len(genomes)
    return sum(
        runner.compute_cost(_create_rung_spec(genome, rung, config)) * max(count >> rung, 1) / count
        for rung in range(RUNG_COUNT)
        for genome in genomes
    )


def _breed_child(
    population: list[Trial], space: SearchSpace, class_count: int, rng: Generator
) -> Genome:
    """Return one parent, or the crossover of two, after one to three mutations."""
    is_crossover = rng.random() < 0.25
    genome = select_by_tournament(population, rng).tagged_genome
    if is_crossover:
        genome = crossover_at_pool(genome, select_by_tournament(population, rng).tagged_genome, rng)
    for _ in range(rng.integers(1, 4)):
        mutant = mutate(genome, space, rng)
        genome = mutant if is_allowed(mutant, space, class_count) else genome
    return genome
