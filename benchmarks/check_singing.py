"""Scores a singing model with estimators that play no part in its training: pYIN, a GMM and a speaker encoder.

    pip install -r benchmarks/requirements.txt
    python -m benchmarks.check_singing RUN DATA

DATA/singing/train and DATA/singing/test hold a folder for each of the model's singers, and DATA/singing/unseen holds
other singers. The test files are resynthesised in their own voice, and the unseen ones converted to each singer.
As a control, the unseen files are also just equalised to each singer's average spectrum.
"""

import argparse
from pathlib import Path

import librosa
import numpy as np
import scipy.ndimage
import scipy.signal
from resemblyzer import VoiceEncoder, normalize_volume

import models
from common.audio import Sound, open_sound
from common.checkpoint import load_model
from common.data.sources import audio_files
from common.errors import plain_errors, require
from common.metrics.voice import MAX_REFERENCE_FILES, GmmSpeakerClassifier
from tasks.base import speaker_index
from tasks.svc.features import FeatureExtractors, Tracks
from tasks.svc.inference import AnalysedVocal
from tasks.svc.scoring import mel_distance, pitch_scores

RATE = 16000  # all scores are taken on mono audio at this sample rate
SEGMENT_SAMPLES = 3 * RATE  # the speaker is identified in segments of this length
TRANSPOSITIONS = (0, -5, 5)  # semitones


class Converter:
    """A singing model with its feature extractors."""

    def __init__(self, checkpoint: str) -> None:
        self.model, task = load_model(checkpoint, models.networks(), "cpu")
        require(task == "svc", f"{checkpoint} is a model for {task}, not for singing")
        self.extractors = FeatureExtractors.of(self.model)
        self.singers: tuple[str, ...] = self.model.config.singers

    def convert(self, path: Path, singer: str, semitones: int = 0) -> np.ndarray:
        vocal = AnalysedVocal(self.model, self.extractors, open_sound(path))
        converted = vocal.convert(speaker_index(self.singers, singer), semitones)
        return converted.to(RATE, 1).read()[0]


def find_audio(folder: Path) -> list[Path]:
    paths = audio_files(folder)
    require(paths, f"{folder} holds no audio files")
    return paths


def read_mono(path: Path) -> np.ndarray:
    return open_sound(path).to(RATE, 1).read()[0]


def pyin_tracks(audio: np.ndarray) -> Tracks:
    """Returns the F0 and the voicing of each frame. F0 is NaN in unvoiced frames."""
    f0, is_voiced, _ = librosa.pyin(audio, sr=RATE, fmin=65, fmax=1400, frame_length=1024)
    return {"f0": f0, "voicing": is_voiced}


def f0_accuracy(source: np.ndarray, converted: np.ndarray, semitones: int = 0) -> float:
    """Returns the share of the source's voiced frames whose transposed F0 the conversion meets within 50 cents."""
    samples = min(len(source), len(converted))  # resampling can leave them a sample apart
    return pitch_scores(pyin_tracks(source[:samples]), pyin_tracks(converted[:samples]), semitones)["in_tune"]


def split_segments(clips: list[np.ndarray]) -> list[np.ndarray]:
    """Cuts each clip into whole segments, and drops what is left over."""
    segments = []
    for clip in clips:
        for start in range(0, len(clip) - SEGMENT_SAMPLES + 1, SEGMENT_SAMPLES):
            segments.append(clip[start : start + SEGMENT_SAMPLES])
    require(segments, f"speaker identification needs a file of at least {SEGMENT_SAMPLES // RATE} s in each folder")
    return segments


def embed(segments: list[np.ndarray], encoder: VoiceEncoder) -> np.ndarray:
    """Returns speaker embeddings of unit length, (segments, 256). Each segment is first brought to -30 dBFS."""
    return np.array([encoder.embed_utterance(normalize_volume(segment, -30)) for segment in segments])


def speaker_centroid(clips: list[np.ndarray], encoder: VoiceEncoder) -> np.ndarray:
    mean = embed(split_segments(clips), encoder).mean(axis=0)
    return mean / np.linalg.norm(mean)


def average_spectrum(audio: np.ndarray) -> np.ndarray:
    """Returns the smoothed long-term magnitude spectrum of the audio at unit variance."""
    _, power = scipy.signal.welch(audio / audio.std(), nperseg=1024)
    return scipy.ndimage.gaussian_filter1d(power, sigma=3) ** 0.5


def equalise(audio: np.ndarray, target_spectrum: np.ndarray) -> np.ndarray:
    """Applies the FIR filter that gives the audio the target's average spectrum."""
    gains = target_spectrum / average_spectrum(audio)
    taps = scipy.signal.firwin2(1025, np.linspace(0, 1, len(gains)), gains)
    return scipy.signal.fftconvolve(audio, taps, "same").astype(np.float32)


def report_resynthesis(converter: Converter, folder: Path) -> None:
    """Prints how closely each file is resynthesised in the voice of the singer whose folder it is in."""
    distances = []
    accuracies = []
    for path in find_audio(folder):
        source = read_mono(path)
        resynthesised = converter.convert(path, singer=path.parent.name)
        distances.append(mel_distance(Sound.of(source, RATE), Sound.of(resynthesised, RATE)))
        accuracies.append(f0_accuracy(source, resynthesised))
    print(f"test: mel distance {np.mean(distances):.2f} dB")
    print(f"test: F0 accuracy {np.mean(accuracies):.3f}", flush=True)


def report_speaker_id(converter: Converter, paths: list[Path], train_folder: Path) -> None:
    """Prints how often two classifiers name the target singer in the sources, the control and the conversions."""
    real = {}
    for singer in converter.singers:
        real[singer] = [read_mono(path) for path in find_audio(train_folder / singer)]
    gmm = GmmSpeakerClassifier({singer: clips[:MAX_REFERENCE_FILES] for singer, clips in real.items()})
    encoder = VoiceEncoder("cpu", verbose=False)
    centroids = np.array([speaker_centroid(clips, encoder) for clips in real.values()])  # (singers, 256)

    sources = [read_mono(path) for path in paths]
    for index, singer in enumerate(converter.singers):
        singer_spectrum = average_spectrum(np.concatenate(real[singer]))
        conditions = {
            "source": sources,
            "equalised": [equalise(source, singer_spectrum) for source in sources],
            "converted": [converter.convert(path, singer) for path in paths],
        }
        for condition, clips in conditions.items():
            segments = split_segments(clips)
            cosines = embed(segments, encoder) @ centroids.T  # (segments, singers)
            gmm_accuracy = np.mean([gmm(segment) == singer for segment in segments])
            encoder_accuracy = np.mean(cosines.argmax(axis=1) == index)
            print(
                f"to {singer}, {condition}, {len(segments)} segments:",
                f"speaker-ID accuracy {gmm_accuracy:.3f} (GMM), {encoder_accuracy:.3f} (Resemblyzer),",
                f"cosine similarity {cosines[:, index].mean():.3f}",
                flush=True,
            )


def report_f0_accuracy(converter: Converter, paths: list[Path]) -> None:
    """Prints the F0 accuracy of conversions to each singer at each transposition: the mean, and each file's."""
    for semitones in TRANSPOSITIONS:
        for singer in converter.singers:
            accuracies = []
            for path in paths:
                converted = converter.convert(path, singer, semitones)
                accuracies.append(f0_accuracy(read_mono(path), converted, semitones))
            print(
                f"to {singer}, {semitones:+} semitones:",
                f"F0 accuracy {np.mean(accuracies):.3f}, files {np.round(accuracies, 2)}",
                flush=True,
            )


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", help="a singing model: a run folder, a model folder or a Hub id")
    parser.add_argument("data", type=Path, help="the corpus, with singing/train, singing/test and singing/unseen")
    parser.add_argument("--test_only", action="store_true", help="score only the resynthesis of singing/test")
    args = parser.parse_args(words)

    converter = Converter(args.run)
    report_resynthesis(converter, args.data / "singing/test")
    if not args.test_only:
        unseen = find_audio(args.data / "singing/unseen")
        report_speaker_id(converter, unseen, args.data / "singing/train")
        report_f0_accuracy(converter, unseen)


if __name__ == "__main__":
    with plain_errors():
        main()
