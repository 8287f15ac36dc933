"""Which layer of a speech encoder converts best: python docs/compare_layers.py DATA [ENCODER].

DATA is the corpus of results.md, in whose training folder bdl and slt read the same sentences. A ridge regression
learns one speaker's mel spectrum from a layer, and is then given the other speaker's reading of new sentences. Its
error against the first one's own reading is low only if the layer holds the sounds and not the voice.
Needs `pip install librosa`.
"""

import sys
from pathlib import Path

import librosa
import numpy as np
import soundfile
import torch
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import AutoModel

FITTED, HELD_OUT = 40, 10
encoder = AutoModel.from_pretrained(sys.argv[2] if sys.argv[2:] else "facebook/wav2vec2-base-960h").eval()


@torch.no_grad()
def frames(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """(layers, frames, width), and (frames, 40) in dB."""
    audio = soundfile.read(path, dtype="float32")[0]
    audio /= audio.std()
    layers = torch.cat(encoder(torch.from_numpy(audio)[None], output_hidden_states=True).hidden_states[1:])
    mel = librosa.feature.melspectrogram(y=audio, sr=16000, n_fft=400, hop_length=320, n_mels=40, center=False)
    return layers.numpy(), librosa.power_to_db(mel, top_db=70).T


def error(predicted: np.ndarray, real: np.ndarray) -> float:
    costs, path = librosa.sequence.dtw(predicted.T, real.T, metric="cityblock")
    return costs[-1, -1] / len(path) / real.shape[1]


folders = [Path(sys.argv[1]) / "speech16k/train" / name for name in ("bdl", "slt")]
sentences = sorted(set.intersection(*({path.name[3:] for path in folder.glob("*.flac")} for folder in folders)))
voices = [[frames(folder / f"{folder.name}{name}") for name in sentences[: FITTED + HELD_OUT]] for folder in folders]
for layer in range(encoder.config.num_hidden_layers):
    same, other = [], []
    for target, source in (voices, voices[::-1]):
        ridge = make_pipeline(StandardScaler(), Ridge(300))
        ridge.fit(*map(np.concatenate, zip(*((x[layer], mel) for x, mel in target[:FITTED]), strict=True)))
        for (own, mel), (foreign, _) in zip(target[FITTED:], source[FITTED:], strict=True):
            same.append(error(ridge.predict(own[layer]), mel))
            other.append(error(ridge.predict(foreign[layer]), mel))
    print(f"layer {layer + 1}: same voice {np.mean(same):.2f} dB, converted {np.mean(other):.2f} dB", flush=True)
