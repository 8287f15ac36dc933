"""Silence beside a recording must not change what the band-split masker does to the rest. The audio is synthetic."""

import numpy as np
import pytest
import torch
from support import snr

from common import demo
from common.audio import Sound
from models.bandsplit import BandSplit, BandSplitConfig
from tasks.enhance.inference import enhance
from tasks.loading import load_checkpoint

RATE = 16000


@pytest.fixture(scope="module")
def masker(enhancer):
    return load_checkpoint(str(enhancer), "cpu")[0]


@pytest.mark.parametrize(
    ("before", "after", "floor"),
    [(1, 0, 0), (1, 0, 3e-5), (0, 2, 0), (9, 0, 0)],
    ids=["before", "dither before", "after", "over a chunk before"],
)
def test_a_stored_masker_denoises_as_well_beside_silence(masker, before, after, floor):
    rng = np.random.default_rng(0)
    clean, noise = (
        Sound.of(x, demo.RATE).to(RATE, 1).read()[0] for x in (demo.voice(rng, "alto", 3), demo.noise(rng, 3))
    )
    noisy = clean + 0.5 * noise + 0.002  # with a DC offset, which makes the silence a step away from zero
    alone = snr(clean, enhance(masker, Sound.of(noisy, RATE)).read()[0])
    assert alone > snr(clean, noisy) + 2

    padded = np.concatenate([floor * rng.standard_normal(before * RATE), noisy, np.zeros(after * RATE)])
    result = enhance(masker, Sound.of(padded, RATE)).read()[0]
    assert snr(clean, result[before * RATE :][: len(clean)]) > alone - 0.5


def test_a_separators_masks_ignore_silent_frames_and_are_those_of_training_without_any():
    model = BandSplit(BandSplitConfig(audio_channels=2, width=16, local_width=4, sources=("a", "b")))
    torch.nn.init.normal_(model.head.weight, std=0.3)
    spectrum = torch.randn(1, 2, 60, 257, dtype=torch.complex64)
    trained = model.train().masks(spectrum)
    torch.testing.assert_close(model.eval().masks(spectrum), trained)

    padded = torch.cat([torch.zeros(1, 2, 40, 257), spectrum], dim=2)
    edge = 3  # frames that the local convolutions reach
    torch.testing.assert_close(model.masks(padded)[..., 40 + edge :, :], trained[..., edge:, :])
    assert model.masks(torch.zeros_like(spectrum)).isfinite().all()
