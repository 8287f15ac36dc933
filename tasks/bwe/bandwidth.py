"""Finding where a recording's treble ends, and taking treble away in the many ways that the world does."""

import numpy as np
import scipy

from common.audio import Sound

PASSBAND_SHARE = 0.91  # of the bandwidth, which any usual low-pass filter leaves nearly untouched
COMMON_BANDWIDTHS = np.array([4000, 5512.5, 6000, 8000, 11025, 12000, 16000])  # half of the common sample rates
CLIFF_DB, EDGE_DB, MIN_BANDWIDTH, RESOLUTION_HZ = 22, 12, 2500, 50


def average_spectrum(sound: Sound) -> np.ndarray:
    """Mean power in dB, every `STEP` Hz or so up to half the rate."""
    size = 2 * round(sound.rate / RESOLUTION_HZ / 2)
    window, total = scipy.signal.get_window("blackmanharris", size), np.full(size // 2 + 1, 1e-30)
    for block in sound.blocks():
        if block.shape[1] >= size:
            frames = np.lib.stride_tricks.sliding_window_view(block, size, axis=1)[:, :: size // 2]
            total += np.square(np.abs(scipy.fft.rfft(frames * window))).sum((0, 1))
    return 10 * np.log10(total)


def find_bandwidth(sound: Sound) -> float:
    """The lowest cliff in the average spectrum that does not recover for half an octave, else half the rate."""
    level = average_spectrum(sound)
    hertz = np.linspace(0, sound.rate / 2, len(level))
    # Not all that lies higher: upsampling leaves faint images of the bass an octave above the edge.
    ceiling = np.array([level[place : int(1.45 * place) + 1].max() for place in range(len(level))])
    places = np.flatnonzero((hertz >= MIN_BANDWIDTH) & (hertz * 1.12 < sound.rate / 2))
    before = np.array([np.median(level[int(0.85 * place) : place]) for place in places])
    drops = before - ceiling[(1.12 * places).astype(int)]
    if not (drops > CLIFF_DB).any():
        return sound.rate / 2
    cliff = np.argmax(drops > CLIFF_DB)
    edge = hertz[np.argmax((ceiling < before[cliff] - EDGE_DB) & (hertz > 0.85 * hertz[places[cliff]]))]
    nearest = COMMON_BANDWIDTHS[np.abs(COMMON_BANDWIDTHS - edge).argmin()]
    if 0.93 < edge / nearest < 1.05:
        return float(min(nearest, sound.rate / 2))
    # A cheap resampler droops before its half rate, and leaves an image of loud sounds well beyond it.
    for usual in COMMON_BANDWIDTHS[(edge > COMMON_BANDWIDTHS) & (edge < 1.25 * COMMON_BANDWIDTHS) & (edge < 15_000)]:
        passed, at_edge = (np.median(level[np.abs(hertz / usual - centre) < 0.05]) for centre in (0.85, 1.02))
        if passed - at_edge > 4:
            return float(usual)
    return float(edge)
