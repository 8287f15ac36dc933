"""Seeded random cases. Those of chunking and joining are in test_audio.py."""

import itertools
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import hiss

from common.data import Examples, Item
from common.data.sampler import sample_numbers
from models.bandsplit import mid_side
from models.layers import istft, stft
from models.mdctgan import Mdct


@pytest.fixture(params=range(12))
def rng(request):
    return np.random.default_rng(request.param)


def random_wave(rng, *shape):
    samples = int(np.exp(rng.uniform(0, 10)))
    return torch.from_numpy(hiss(*shape, samples, seed=rng.integers(1000)))


def test_stft_round_trip(rng):
    shape, size = rng.integers(1, 4, 2), 2 ** int(rng.integers(5, 13))
    window, hop = torch.hann_window(size) ** rng.choice([0.5, 1]), size // 2 ** int(rng.integers(1, 4))
    edge_cases = [torch.randn(*shape, samples) for samples in (1, size // 2 - 1, size // 2, 5001)]
    for wave in (random_wave(rng, *shape), *edge_cases):
        torch.testing.assert_close(istft(stft(wave, window, hop), window, hop, wave.shape[-1]), wave)


def test_compressed_mdct_round_trip(rng):
    mdct = Mdct()
    full_scale = [2 * rng.random((3, samples), np.float32) - 1 for samples in (1, 255, 256, 257, 32_512, 50_001)]
    for wave in (random_wave(rng, rng.integers(1, 4)), *map(torch.from_numpy, full_scale)):
        torch.testing.assert_close(mdct.inverse(mdct(wave), wave.shape[-1]), wave, atol=1e-5, rtol=0)


def test_mid_side_round_trip(rng):
    wave = random_wave(rng, 2, rng.integers(1, 4))
    torch.testing.assert_close(mid_side(mid_side(wave)), wave)


def test_each_segment_comes_once_an_epoch_across_processes_and_resumes(rng):
    segments = dict(enumerate(rng.integers(1, 6, rng.integers(1, 20)).tolist()))
    items = [Item(name, "a", {"audio": SimpleNamespace(samples=100 * count)}) for name, count in segments.items()]
    args = SimpleNamespace(seed=int(rng.integers(100)), segment_samples=100, balance=0)
    epoch, drawn = sum(segments.values()), []
    while len(drawn) < 3 * epoch:  # each resume has its own processes and batch size
        processes, batch_size, steps = rng.integers(1, 5, 3).tolist()
        examples = Examples(items, lambda item, own: (item.name, own.random()), args)
        streams = [sample_numbers(len(drawn), batch_size, rank, processes) for rank in range(processes)]
        for step in itertools.islice(zip(*streams, strict=True), steps):
            drawn += [examples[number] for batch in step for number in batch]
    orders = [tuple(name for name, _ in drawn[first : first + epoch]) for first in range(0, 3 * epoch, epoch)]
    assert [Counter(order) for order in orders] == [segments] * 3
    if len(segments) > 3:  # fewer items could repeat an order by chance
        assert len(set(orders)) == 3
    assert len(set(drawn)) == len(drawn)
    assert drawn == [examples[number] for number in range(len(drawn))]
