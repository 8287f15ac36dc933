"""Hybrid Demucs (Défossez, 2021), as torchaudio ships it."""

from dataclasses import dataclass, field

import torch.nn.functional as F
import torchaudio
from torch import Tensor

from .layers import check_sizes

BUNDLES = ("HDEMUCS_HIGH_MUSDB", "HDEMUCS_HIGH_MUSDB_PLUS")  # in torchaudio.pipelines


@dataclass
class HybridDemucsConfig:
    """Hybrid Demucs. The defaults are those of torchaudio's hdemucs_high."""

    sample_rate: int = 44100
    audio_channels: int = 2
    width: int = 48  # channels of the first level; each level doubles them
    sources: tuple[str, ...] = field(default=("drums", "bass", "other", "vocals"), metadata={"cmd": False})


class HybridDemucs(torchaudio.models.HDemucs):
    chunk_seconds = 10.0

    def __init__(self, config: HybridDemucsConfig) -> None:
        check_sizes(config, sample_rate=(8000, 192_000), audio_channels=(1, 8), width=(4, 256))
        if config.width % 4:
            raise ValueError("--width must be a multiple of 4")
        super().__init__(list(config.sources), config.audio_channels, config.width, nfft=4096, depth=6)
        self.config = config
        # Released weights hold this norm, but nothing reads it, and several processes would wait for its gradient.
        self.time_encoder[-1].norm1.requires_grad_(False)

    def infer(self, wave: Tensor) -> Tensor:
        """(B, C, samples) to (B, S, C, samples)."""
        return self(F.pad(wave, (0, max(0, self.nfft - wave.shape[-1]))))[..., : wave.shape[-1]]

    def source_axes(self) -> dict[str, int]:
        """The tensors that hold an equal slice for each source, and along which axis."""
        ends = [f"{name}.{len(getattr(self, name)) - 1}.conv_tr" for name in ("freq_decoder", "time_decoder")]
        return {f"{end}.{kind}": axis for end in ends for kind, axis in (("weight", 1), ("bias", 0))}
