"""Measures how much treble and bass an extender gives back to telephone speech, against the true speech.

    python -m benchmarks.check_calls CHECKPOINT SPEECH [SPEECH ...]

Each full-band recording is filtered to 300 to 3,400 Hz and coded as 8 kHz G.711. The figures are the result's energy
in a band over the original's, in dB, as means over the files: 0 is right, and less is too little.
"""

import argparse
import io
from pathlib import Path

import numpy as np
import scipy
import soundfile

from common import metrics
from common.audio import Sound, open_sound, pad_or_trim, resample
from common.data.sources import audio_files
from common.errors import plain_errors
from tasks import make_job
from tasks.base import InferOptions
from tasks.bwe.scoring import power_spectrum
from tasks.loading import load_checkpoint

RATE = 48000


def telephone(speech: np.ndarray) -> Sound:
    band_pass = scipy.signal.butter(4, [300, 3400], "bandpass", fs=RATE, output="sos")
    narrow = resample(scipy.signal.sosfiltfilt(band_pass, speech), RATE, 8000)
    file = io.BytesIO()
    soundfile.write(file, narrow, 8000, "ULAW", format="WAV")
    return open_sound(file.getvalue())


def band_energies(audio: np.ndarray) -> dict[str, np.ndarray]:
    """Each frame's energy in the bass, the telephone band and the treble."""
    power = power_spectrum(audio, np.hanning(2048))
    hertz = np.fft.rfftfreq(2048, 1 / RATE)
    bands = {"bass": (60, 250), "middle": (300, 3400), "treble": (4000, 12000)}
    return {name: power[:, (hertz >= low) & (hertz < high)].sum(1) for name, (low, high) in bands.items()}


def band_errors(speech: np.ndarray, restored: np.ndarray) -> metrics.Scores:
    """Fricatives are the frames with more treble than middle, and vowels the loud ones with 20 dB less."""
    true = band_energies(speech)
    found = band_energies(pad_or_trim(restored, len(speech)))
    total = sum(true.values(), np.zeros(1))
    vowels = (total > total.max() / 100) & (true["treble"] < true["middle"] / 100)
    fricatives = (total > total.max() / 10_000) & (true["treble"] > true["middle"])

    def error_db(band: str, frames: np.ndarray) -> float:
        return 10 * np.log10(found[band][frames].sum() / true[band][frames].sum()) if frames.any() else np.nan

    return {
        "treble on vowels": error_db("treble", vowels),
        "treble on fricatives": error_db("treble", fricatives),
        "bass on vowels": error_db("bass", vowels),
    }


def measure(checkpoint: str, files: list[Path]) -> list[metrics.Scores]:
    """The `band_errors` of each file."""
    job = make_job(*load_checkpoint(checkpoint), InferOptions(quiet=True))
    rows = []
    for file in files:
        speech = open_sound(file).to(RATE, 1).read()[0]
        rows.append(band_errors(speech, job.process(telephone(speech)).to(RATE, 1).read()[0]))
    return rows


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", help="a model for bandwidth extension")
    parser.add_argument("speech", type=Path, nargs="+", help="folders of clean full-band speech")
    args = parser.parse_args(words)

    rows = measure(args.checkpoint, [file for folder in args.speech for file in audio_files(folder)])
    for name, mean in metrics.mean_scores(rows).items():
        values = [row[name] for row in rows]
        print(f"{name}: {mean:+.1f} dB (files from {np.nanmin(values):+.1f} to {np.nanmax(values):+.1f})")


if __name__ == "__main__":
    with plain_errors():
        main()
