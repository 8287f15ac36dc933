"""Judges a singing model with listeners that it was not built with: python docs/check_singing.py RUN DATA.

DATA is the corpus of results.md, whose tools/measure.py gives pYIN agreement, mel distance and the cepstral judge.
Needs `pip install librosa resemblyzer "setuptools<81"`, the last because Resemblyzer's webrtcvad uses pkg_resources.
The control only equalises each source to the singer's average spectrum.
"""

import sys
from pathlib import Path

import numpy as np
import scipy.ndimage
import scipy.signal

RUN, DATA = sys.argv[1], Path(sys.argv[2])
sys.path += [str(Path(__file__).parents[1]), str(DATA.parent / "tools")]

import measure  # noqa: E402
from resemblyzer import VoiceEncoder, normalize_volume  # noqa: E402

import models  # noqa: E402
from common import checkpoint, singing  # noqa: E402
from common.audio import open_sound  # noqa: E402
from models import features  # noqa: E402

RATE = 16000
model, _ = checkpoint.load_model(RUN, models.networks(), "cpu")
ears, singers, encoder = singing.Ears.of(features, model), model.config.singers, VoiceEncoder("cpu", verbose=False)


def converted(path: Path, singer: str, semitones: int = 0) -> np.ndarray:
    vocal = singing.Vocal(model, ears, open_sound(path))
    return vocal.convert(singers.index(singer), semitones).to(RATE, 1).read()[0]


def pieces(audio: np.ndarray) -> list[np.ndarray]:
    return [audio[start : start + 3 * RATE] for start in range(0, len(audio) - 3 * RATE + 1, 3 * RATE)]


def embed(audio: np.ndarray) -> np.ndarray:
    return encoder.embed_utterance(normalize_volume(audio, -30))


def centre(clips: list[np.ndarray]) -> np.ndarray:
    mean = np.mean([embed(piece) for clip in clips for piece in pieces(clip)], axis=0)
    return mean / np.linalg.norm(mean)


def colour(audio: np.ndarray) -> np.ndarray:
    return scipy.ndimage.gaussian_filter1d(scipy.signal.welch(audio / audio.std(), nperseg=1024)[1], 3) ** 0.5


def equalised(audio: np.ndarray, towards: np.ndarray) -> np.ndarray:
    taps = scipy.signal.firwin2(1025, np.linspace(0, 1, 513), towards / colour(audio))
    return scipy.signal.fftconvolve(audio, taps, "same").astype(np.float32)


def main() -> None:
    tests = [(measure.read(p, RATE), converted(p, p.parent.name)) for p in measure.audio_in(DATA / "singing/test")]
    print(f"test: mel distance {np.mean([measure.mel_distance(*pair) for pair in tests]):.2f} dB")
    print(f"test: in tune {np.mean([measure.pitch_agreement(*pair) for pair in tests]):.3f}", flush=True)
    if "--test_only" in sys.argv:
        return

    unseen = {path: measure.read(path, RATE) for path in measure.audio_in(DATA / "singing/unseen")}
    sung = {name: [converted(path, name) for path in unseen] for name in singers}
    real = {name: [measure.read(p, RATE) for p in measure.audio_in(DATA / "singing/train" / name)] for name in singers}
    judge, centres = measure.voice_judge(DATA / "singing/train", singers), {name: centre(real[name]) for name in real}
    for name in singers:
        control = [equalised(audio, colour(np.concatenate(real[name]))) for audio in unseen.values()]
        for kind, clips in {"source": list(unseen.values()), "equalised": control, "converted": sung[name]}.items():
            cut = [piece for clip in clips for piece in pieces(clip)]
            cosines = np.array([embed(piece) for piece in cut]) @ np.array(list(centres.values())).T
            print(
                f"to {name}, {kind}, {len(cut)} pieces: cepstral judge {np.mean([judge(x) == name for x in cut]):.3f},",
                f"neural judge {np.mean(cosines.argmax(1) == singers.index(name)):.3f},",
                f"cosine {cosines[:, singers.index(name)].mean():.3f}",
                flush=True,
            )
    for semitones in (0, -5, 5):
        for name in singers:
            results = [converted(path, name, semitones) for path in unseen] if semitones else sung[name]
            shares = [measure.pitch_agreement(a, b, semitones) for a, b in zip(unseen.values(), results, strict=True)]
            print(f"to {name}, {semitones:+} semitones: in tune {np.mean(shares):.3f}, files {np.round(shares, 2)}")


if __name__ == "__main__":
    main()
