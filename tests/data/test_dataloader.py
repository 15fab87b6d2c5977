import itertools
import threading

import numpy as np
import pytest

import scratchnet as sn
from scratchnet import data, nn, optim
from scratchnet.data import DataLoader, TensorDataset, dataloader
from scratchnet.training.trainer import Recipe, Trainer

NUMBERS = list(range(20))


def to_lists(batches):
    return [batch.tolist() for batch in batches]


def create_generator(seed=0):
    return sn.Generator().manual_seed(seed)


class NoisyDataset(data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return index + sn.rand(2)


def test_the_package_exports_every_name():
    assert all(getattr(data, name) is getattr(dataloader, name) for name in dataloader.__all__)


def test_each_epoch_is_a_new_permutation_that_the_seed_determines():
    loader, runs = DataLoader(NUMBERS, 6, shuffle=True), []
    for seed in 0, 0, 1:
        sn.manual_seed(seed)
        runs.append([[*itertools.chain(*to_lists(loader))] for _ in range(2)])
    assert runs[0] == runs[1] != runs[2] and runs[0][0] != runs[0][1]
    assert all(sorted(epoch) == NUMBERS for run in runs for epoch in run)


def test_workers_give_the_same_batches_with_random_augmentation():
    runs = [
        to_lists(DataLoader(NoisyDataset(), 3, True, num_workers=n, generator=create_generator()))
        for n in (0, 1, 3)
    ]
    assert runs[0] == runs[1] == runs[2]
    noise = np.concatenate(runs[0]) % 1
    assert len(np.unique(noise)) > 35


def test_loading_leaves_the_default_generator_to_the_loop():
    draws = []
    for worker_count in 0, 2:
        sn.manual_seed(0)
        loader = DataLoader(NoisyDataset(), 5, True, num_workers=worker_count)
        draws.append([sn.rand(1).item() for _ in loader])
    sn.manual_seed(0)
    assert draws[0] == draws[1] == [sn.rand(1).item() for _ in range(4)]


def test_workers_load_concurrently():
    barrier = threading.Barrier(2, timeout=30)
    loader = DataLoader(NUMBERS, 5, num_workers=2, collate_fn=lambda _: barrier.wait())
    assert sorted(loader) == [0, 0, 1, 1]


def test_an_error_in_a_worker_is_raised_at_its_batch():
    batches = iter(DataLoader([1, 2, 0, 4], num_workers=2, collate_fn=lambda x: 2 // x[0]))
    assert [next(batches), next(batches)] == [2, 1]
    with pytest.raises(ZeroDivisionError):
        next(batches)


def test_stopping_early_ends_the_workers_of_an_endless_sampler():
    batches = iter(DataLoader(NUMBERS, sampler=itertools.cycle(NUMBERS), num_workers=2))
    next(batches)
    workers = [thread for thread in threading.enumerate() if thread.name.startswith("DataLoader")]
    del batches
    for worker in workers:
        worker.join(30)
    assert workers and not any(worker.is_alive() for worker in workers)


def test_batched_indexing_equals_collation_and_yields_to_an_override(rng):
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return tuple(2 * x.reshape(-1) for x in super().__getitem__(index))

    arrays = rng.random((9, 2, 3), np.float32), rng.integers(5, size=9)
    for dataset in TensorDataset(*arrays), Doubled(*arrays):
        subset = data.Subset(data.Subset(dataset, [8, 1, 5, 3, 2]), np.array([4, 0, 2]))
        [actual], expected = DataLoader(subset, 3), data.default_collate([*subset])
        for field, expected_field in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(field.numpy(), expected_field.numpy(), strict=True)


def test_collation_keeps_gradients():
    x = sn.ones(3, requires_grad=True)
    data.default_collate([x, 2 * x]).sum().backward()
    assert x.grad.tolist() == [3, 3, 3]


def test_random_split_is_a_seeded_partition():
    first, second = (data.random_split(NUMBERS, [15, 5], create_generator()) for _ in range(2))
    assert [*first[1]] == [*second[1]] != NUMBERS[15:]
    assert sorted([*first[0], *first[1]]) == NUMBERS


def test_samplers_draw_the_requested_indices():
    sn.manual_seed(0)
    assert np.bincount([*data.RandomSampler(NUMBERS, num_samples=40)]).tolist() == [2] * 20
    assert len({*data.RandomSampler(NUMBERS, replacement=True)}) < 20
    assert sorted(data.SubsetRandomSampler([7, 3, 5])) == [3, 5, 7]
    counts = np.bincount([*data.WeightedRandomSampler(sn.tensor([1.0, 0, 3]), 4000)])
    assert counts[1] == 0 and abs(counts[0] - 1000) < 100
    assert sorted(data.WeightedRandomSampler([1, 0, 9], 2, replacement=False)) == [0, 2]


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: DataLoader(NUMBERS, 0), "batch_size"),
        (lambda: DataLoader(NUMBERS, None, prefetch_factor=None), "batch_size"),
        (lambda: DataLoader(NUMBERS, shuffle=True, sampler=[0]), "either shuffle"),
        (lambda: DataLoader(NUMBERS, 2, batch_sampler=[[0]]), "excludes"),
        (lambda: DataLoader([], shuffle=True), "from 0"),
        (lambda: TensorDataset(np.ones(2), np.ones(3)), r"\[2, 3\]"),
        (lambda: data.random_split(NUMBERS, [0.5, 0.4]), "sum to 1 or to 20"),
        (lambda: data.default_collate([np.ones((2, 3)), np.ones((3, 2))]), "shapes"),
        (lambda: data.default_collate([sn.ones(2, 3), sn.ones(3, 2)]), "shapes"),
        (lambda: data.default_collate([[1], [1, 2]]), "lengths"),
        (lambda: data.default_collate([None]), "NoneType"),
    ],
)
def test_invalid_input_raises(create, message):
    with pytest.raises((ValueError, TypeError), match=message):
        create()


@pytest.mark.parametrize(("steps_per_epoch", "step_count"), [(None, 3), (7, 7)])
def test_a_trainer_learns_from_a_loader_and_resumes(steps_per_epoch, step_count, backend):
    labels = np.arange(10) % 3
    loader = DataLoader(TensorDataset(np.eye(3, dtype=np.float32)[labels], labels), 4, True)
    recipe = Recipe(3, optim.Steps(0.5), 4, steps_per_epoch=steps_per_epoch)
    trainer, resumed = (Trainer(nn.Linear(3, 3).to(backend), recipe) for _ in range(2))
    steps = []
    first_loss = trainer.epoch(loader, 0, 0, lambda: steps.append(None))
    resumed.load_state_dict(trainer.state_dict())
    assert trainer.epoch(loader, 1, 0) == resumed.epoch(loader, 1, 0) < first_loss
    assert len(steps) == step_count
    with pytest.raises(ValueError, match="batch_size=4"):
        trainer.epoch(DataLoader(loader.dataset, 5), 2, 0)


@pytest.mark.parametrize("shape", [(3,), (3, 2)])
def test_a_sample_of_a_tensor_is_the_view_that_a_general_subscript_gives(shape):
    samples = sn.rand(*shape)
    row, expected = samples[-2], samples[-2, ...]
    assert (row.shape, row.tolist()) == (expected.shape, expected.tolist())
    assert np.shares_memory(row.data, samples.data) and row.version is expected.version
