"""Finds the layer of a speech encoder whose features suit voice conversion best, with a linear probe.

    pip install -r benchmarks/requirements.txt
    python -m benchmarks.compare_layers DATA [ENCODER]

DATA is the corpus that docs/results.md describes, in which the speakers bdl and slt read the same sentences. For each
layer, a ridge regression learns to predict one speaker's mel spectrogram from that speaker's features. It is then given
the other speaker's features for held-out sentences. The error against the first speaker's own reading is low only if
the layer encodes phonetic content and not the speaker.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import librosa
import numpy as np
import soundfile
import torch
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import AutoModel

from common.errors import plain_errors, require

DEFAULT_ENCODER = "facebook/wav2vec2-base-960h"
SPEAKERS = ("bdl", "slt")
TRAIN_SENTENCES = 40
HELD_OUT_SENTENCES = 10


@dataclass
class Utterance:
    features: np.ndarray  # the output of each of the encoder's layers, (layers, frames, width)
    mel: np.ndarray  # the mel spectrogram in dB, (frames, 40)


@torch.no_grad()
def analyse(path: Path, encoder: torch.nn.Module) -> Utterance:
    """Reads a 16 kHz mono file. The mel spectrogram has the encoder's window and hop, so that their frames match."""
    audio, _ = soundfile.read(path, dtype="float32")
    audio /= audio.std()
    hidden_states = encoder(torch.from_numpy(audio)[None], output_hidden_states=True).hidden_states
    features = torch.cat(hidden_states[1:])  # the first state is the input of the first layer
    mel = librosa.feature.melspectrogram(y=audio, sr=16000, n_fft=400, hop_length=320, n_mels=40, center=False)
    return Utterance(features.numpy(), librosa.power_to_db(mel, top_db=70).T)


def parallel_files(folder: Path) -> dict[str, list[Path]]:
    """Returns each speaker's files of the sentences that both read, in one order. A file is SPEAKER + SENTENCE.flac."""
    sentences_read = []
    for speaker in SPEAKERS:
        sentences_read.append({path.name.removeprefix(speaker) for path in (folder / speaker).glob("*.flac")})
    sentences = sorted(set.intersection(*sentences_read))[: TRAIN_SENTENCES + HELD_OUT_SENTENCES]
    require(
        len(sentences) > TRAIN_SENTENCES,
        f"{folder} needs over {TRAIN_SENTENCES} sentences that {' and '.join(SPEAKERS)} both read",
    )
    return {speaker: [folder / speaker / f"{speaker}{sentence}" for sentence in sentences] for speaker in SPEAKERS}


def aligned_error(predicted: np.ndarray, real: np.ndarray) -> float:
    """Returns the mean absolute error in dB between two mel spectrograms, after dynamic time warping."""
    costs, path = librosa.sequence.dtw(predicted.T, real.T, metric="cityblock")
    return costs[-1, -1] / len(path) / real.shape[1]


def probe_layer(layer: int, target: list[Utterance], source: list[Utterance]) -> tuple[float, float]:
    """Fits a probe to the target speaker. Returns its held-out errors from the target's and the source's features."""
    train = target[:TRAIN_SENTENCES]
    features = np.concatenate([utterance.features[layer] for utterance in train])
    mels = np.concatenate([utterance.mel for utterance in train])
    probe = make_pipeline(StandardScaler(), Ridge(alpha=300)).fit(features, mels)

    same_voice = []
    converted = []
    for own, other in zip(target[TRAIN_SENTENCES:], source[TRAIN_SENTENCES:], strict=True):
        same_voice.append(aligned_error(probe.predict(own.features[layer]), own.mel))
        converted.append(aligned_error(probe.predict(other.features[layer]), own.mel))
    return float(np.mean(same_voice)), float(np.mean(converted))


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the corpus, with speech16k/train/bdl and speech16k/train/slt")
    parser.add_argument(
        "encoder", nargs="?", default=DEFAULT_ENCODER, help="Hub id or folder of the encoder (default: %(default)s)"
    )
    args = parser.parse_args(words)

    files = parallel_files(args.data / "speech16k/train")
    encoder = AutoModel.from_pretrained(args.encoder).eval()
    first = [analyse(path, encoder) for path in files[SPEAKERS[0]]]
    second = [analyse(path, encoder) for path in files[SPEAKERS[1]]]
    for layer in range(encoder.config.num_hidden_layers):
        both_directions = [probe_layer(layer, first, second), probe_layer(layer, second, first)]
        same_voice, converted = np.mean(both_directions, axis=0)
        print(f"layer {layer + 1}: same voice {same_voice:.2f} dB, converted {converted:.2f} dB", flush=True)


if __name__ == "__main__":
    with plain_errors():
        main()
