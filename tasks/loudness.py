"""--loudness: bringing a result to an integrated loudness (ITU-R BS.1770), as FFmpeg's EBU R 128 meter reads it."""

import av
import numpy as np

from common.audio import Sound
from common.errors import warn

GATE_LUFS = -70  # the standard leaves out all that is quieter


def integrated_loudness(sound: Sound) -> float:
    """The loudness in LUFS. It is `GATE_LUFS` for silence, and for less than the meter's 0.4 s window."""
    sound = sound.to(max(sound.rate, 8000), sound.channels)  # the weighting filter is unstable at very low rates
    layout = "5.1" if sound.channels == 6 else f"{sound.channels} channels"  # the standard weights 5.1's channels
    graph = av.filter.Graph()
    source = graph.add_abuffer(sample_rate=sound.rate, format="flt", layout=layout)
    graph.link_nodes(source, graph.add("ebur128", "metadata=1"), graph.add("abuffersink")).configure()

    loudness = float(GATE_LUFS)
    for block in sound.blocks():
        frame = av.AudioFrame.from_ndarray(block.T.reshape(1, -1), format="flt", layout=layout)
        frame.sample_rate = sound.rate
        graph.push(frame)
        try:
            while True:  # each frame that comes out carries the loudness so far
                loudness = float(graph.pull().metadata["lavfi.r128.I"])
        except BlockingIOError:  # the meter needs more audio
            continue
    return loudness


def scaled(sound: Sound, gain: float) -> Sound:
    return Sound(sound.rate, sound.channels, lambda: (block * np.float32(gain) for block in sound.blocks()))


def with_loudness(sound: Sound, lufs: float) -> Sound:
    """The sound times the one gain that gives it this loudness. Nothing is compressed or limited.

    The sound is read three times.
    """
    # Measuring at full scale keeps a very quiet recording above the gate.
    to_full_scale = 1 / sound.stats.peak if sound.stats.peak else 1
    measured = integrated_loudness(scaled(sound, to_full_scale))
    if measured <= GATE_LUFS:
        warn("--loudness leaves this result as it is: it is silent, or shorter than 0.4 s")
        return sound
    gain_db = lufs - measured  # applied to peaks that are at full scale
    if gain_db > 0:
        warn(f"at --loudness {lufs:g} the peaks are {gain_db:.1f} dB over full scale, and may clip when played")
    return scaled(sound, to_full_scale * 10 ** (gain_db / 20))
