"""Removing the images of upsampling by cubics or by inserted zeros. The audio is synthetic."""

import numpy as np
import pytest
import scipy
from support import hiss, snr

from common.audio import Sound, resample
from tasks.bwe.repair import without_images


def upsampled(audio, factor, method):
    places = np.arange(len(audio))
    if method == "zeros":
        return np.kron(audio, factor * np.eye(factor)[0])
    if method == "catmull_rom":
        curve = scipy.interpolate.CubicHermiteSpline(places, audio, np.gradient(audio))
    else:
        curve = scipy.interpolate.CubicSpline(places, audio)
    return curve(np.arange(factor * len(audio)) / factor)


@pytest.mark.parametrize("method", ["zeros", "catmull_rom", "cubic_spline"])
@pytest.mark.parametrize("factor", [2, 6])
def test_the_repair_gives_what_a_good_resampler_gives(factor, method):
    call = resample(hiss(14_000), 7000, 8000)
    rate = 8000 * factor
    repaired = without_images(Sound.of(upsampled(call, factor, method), rate)).read()[0]
    assert snr(resample(call, 8000, rate)[100:-100], repaired[100:-100]) > 30


def test_true_treble_is_left_as_it_is():
    np.testing.assert_allclose(without_images(Sound.of(hiss(96_000), 48000)).read()[0], hiss(96_000), atol=1e-6)
