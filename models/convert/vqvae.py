"""The ZeroSpeech VQ-VAE's checkpoints, such as model.ckpt-500000.pt, with the speakers.json that may lie beside one."""

import json
from pathlib import Path
from typing import Any

import torch

from ..vqvae import VQVAE, VQVAEConfig
from .base import Converted, Weights, as_weights, rename

LICENCE = (
    "The ZeroSpeech VQ-VAE's weights, by van Niekerk et al., have no known licence: "
    "ask the authors before you publish or sell them."
)
# The English model's speakers, from an earlier list in the authors' repository. V001 and V002 are the target voices.
_ENGLISH_NUMBERS = {15, 20, 21, 23, 27, *range(31, 134)} - {57, 62, 68, 81, 89, 108, 124, 130}
ENGLISH_SPEAKERS = (*(f"S{number:03d}" for number in sorted(_ENGLISH_NUMBERS)), "V001", "V002")

_NAMES = {
    **{f"encoder.encoder.{3 * layer}": f"encoder.{layer}.0" for layer in range(5)},  # convolutions
    **{f"encoder.encoder.{3 * layer + 1}": f"encoder.{layer}.1" for layer in range(5)},  # batch norms
    "encoder.encoder.15": "encoder.5",
    "decoder.speaker_embedding": "voices",
    "decoder.mu_embedding": "samples",
    "decoder.rnn1": "context",
    "decoder.rnn2": "decoder",
    "decoder.fc1": "head.0",
    "decoder.fc2": "head.2",
}


def speakers_file(checkpoint: Path) -> Path | None:
    file = checkpoint.with_name("speakers.json")
    return file if file.is_file() else None


def _read_speakers(file: Path, count: int) -> tuple[str, ...]:
    try:
        names = json.loads(file.read_bytes())
    except ValueError:
        names = None
    are_names = isinstance(names, list) and all(isinstance(name, str) for name in names)
    if not are_names or not len(set(names)) == len(names) == count:
        raise ValueError(f"{file.name} lies beside it, and is not a JSON list of its {count} speakers")
    return tuple(sorted(names))


def _pop_codebook(theirs: Weights) -> Weights:
    """Takes their codebook out, and returns the state of a `Codebook` whose `vectors` are their embedding."""
    embedding = theirs.pop("encoder.codebook.embedding")
    counts = theirs.pop("encoder.codebook.ema_count")
    del theirs["encoder.codebook.ema_weight"]
    # `vectors` divides the sums by these Laplace-smoothed counts.
    smoothed_counts = (counts + 1e-5) * counts.sum() / (counts.sum() + 1e-5 * len(counts))
    return {
        "codebook.sums": embedding * smoothed_counts[:, None],
        "codebook.counts": counts,
        "codebook.idle": torch.zeros(len(counts), dtype=torch.long),  # or the first training step would reset each code
        "codebook.updates": torch.tensor(0),
    }


def recognises(content: dict[Any, Any]) -> bool:
    encoder = content.get("encoder")
    return isinstance(encoder, dict) and "codebook.embedding" in encoder and "decoder" in content


def convert(content: dict[Any, Any], file: Path) -> Converted:
    theirs: Weights = {}
    for half in ("encoder", "decoder"):
        theirs |= {f"{half}.{key}": tensor for key, tensor in as_weights(content[half]).items()}
    theirs.pop("encoder.jitter.prob", None)
    codebook = _pop_codebook(theirs)
    weights = rename(theirs, _NAMES) | codebook

    config = VQVAEConfig(
        width=len(weights["encoder.0.0.weight"]),
        codes=len(weights["codebook.sums"]),
        code_width=weights["codebook.sums"].shape[-1],
        context_width=weights["context.weight_hh_l0"].shape[-1],
        sample_width=weights["samples.weight"].shape[-1],
        decoder_width=weights["decoder.weight_hh_l0"].shape[-1],
        relative_floor=True,
        fold_frames=0,
    )
    # Their GRU reads the previous sample and then the conditioning, and ours the other way round.
    weights["decoder.weight_ih_l0"] = weights["decoder.weight_ih_l0"].roll(-config.sample_width, 1)
    converted = Converted("vqvae", VQVAE, config, weights, LICENCE)

    count = len(weights["voices.weight"])
    if names_file := speakers_file(file):
        config.speakers = _read_speakers(names_file, count)
    elif count == len(ENGLISH_SPEAKERS):
        config.speakers = ENGLISH_SPEAKERS
        converted.guesses.append(f"with no speakers.json beside {file.name}, it is taken to be the English model")
    else:
        config.speakers = tuple(str(row) for row in range(count))
        converted.guesses.append(f"with no speakers.json beside {file.name}, its speakers are named 0 to {count - 1}")
    return converted
