"""The ZeroSpeech 2020 VQ-VAE (van Niekerk, Nortje and Kamper): speech units and an autoregressive decoder.

Axes: B batch, T frames at 100 Hz, U units at 50 Hz, N folds.
"""

import math
from dataclasses import dataclass, field

import torch
import torch.distributed
import torch.nn.functional as F
import torchaudio
from torch import Tensor, nn

from .layers import check_sizes, fp32, power, stft
from .recurrent import prefers_own, recur, tanh_

HOP, MELS, CLASSES, SILENCE = 160, 80, 256, 128
FOLD, WARM_UP, FADE = 24, 2, 1  # in frames: the step between folds, what each discards, and their cross-fade


@dataclass
class VQVAEConfig:
    """The ZeroSpeech VQ-VAE."""

    sample_rate: int = 16000
    width: int = 768  # of the encoder
    depth: int = 2  # encoder layers after the stride
    codes: int = 512
    code_width: int = 64
    code_decay: float = 0.999  # of the codebook's moving averages
    restart_after: int = 50  # updates without use before a code restarts from data
    jitter: float = 0.5  # chance that a unit takes a neighbour's code in training
    context_width: int = 128  # of each direction of the conditioning GRU
    sample_width: int = 256  # of the previous sample's embedding and of the output layer
    decoder_width: int = 896
    speakers: tuple[str, ...] = field(default=("speaker",), metadata={"cmd": False})


def from_all_processes(x: Tensor) -> Tensor:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return x
    parts = [torch.empty_like(x) for _ in range(torch.distributed.get_world_size())]
    torch.distributed.all_gather(parts, x.contiguous())
    return torch.cat(parts)


class Codebook(nn.Module):
    """Codes are moving averages of the vectors assigned to them, in all processes together."""

    sums: Tensor
    counts: Tensor
    idle: Tensor
    updates: Tensor

    def __init__(self, config: VQVAEConfig) -> None:
        super().__init__()
        self.decay, self.restart_after = config.code_decay, config.restart_after
        self.register_buffer("sums", torch.zeros(config.codes, config.code_width))
        self.register_buffer("counts", torch.ones(config.codes))
        self.register_buffer("idle", torch.full((config.codes,), self.restart_after))  # so all start from data
        self.register_buffer("updates", torch.zeros((), dtype=torch.long))

    @property
    def vectors(self) -> Tensor:
        total = self.counts.sum()
        return self.sums / ((self.counts + 1e-5) * total / (total + 1e-5 * len(self.counts)))[:, None]

    def nearest(self, x: Tensor) -> Tensor:
        vectors = self.vectors
        return (vectors.square().sum(1) - 2 * x @ vectors.T).argmin(-1)

    def restart(self, seen: Tensor, sound: Tensor) -> None:
        """The choice is scattered but not random, so that every process makes the same one."""
        picks = (torch.arange(len(self.idle), device=seen.device) * 7919 + self.updates * 104_729) % len(seen)
        dead = (self.idle >= self.restart_after) & sound
        self.sums.copy_(torch.where(dead[:, None], seen[picks], self.sums))
        self.counts.masked_fill_(dead, 1)
        self.idle.masked_fill_(dead, 0)

    def update(self, seen: Tensor, sound: Tensor) -> None:
        members = F.one_hot(self.nearest(seen), len(self.counts)).float()
        self.sums.lerp_(members.T @ seen, (1 - self.decay) * sound)
        self.counts.lerp_(members.sum(0), (1 - self.decay) * sound)
        self.idle.add_(1).masked_fill_(members.any(0), 0)
        self.updates.add_(1)

    @torch.no_grad()
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The ids and the codes, as they were before this step's update."""
        with fp32(x):
            if self.training:
                seen = from_all_processes(x.flatten(0, -2))
                seen, sound = seen.nan_to_num(0, 0, 0), seen.isfinite().all()  # an overflow must leave no trace
                self.restart(seen, sound)
            ids = self.nearest(x)
            codes = self.vectors[ids]
            if self.training:
                self.update(seen, sound)
        return ids, codes


def jittered(codes: Tensor, chance: float) -> Tensor:
    draws = torch.rand(codes.shape[:2], device=codes.device)
    places = torch.arange(codes.shape[1], device=codes.device) - (draws < chance / 2).long() + (draws > 1 - chance / 2)
    return codes.gather(1, places.clamp(0, codes.shape[1] - 1)[..., None].expand_as(codes))


def mu_law(wave: Tensor) -> Tensor:
    return torchaudio.functional.mu_law_encoding(wave.clamp(-1, 1), CLASSES)


class VQVAE(nn.Module):
    unit_samples, margin, chunk_seconds = 2 * HOP, 3 * HOP, 12.0  # `margin` is context for the first layer
    window: Tensor
    mel: Tensor

    def __init__(self, config: VQVAEConfig) -> None:
        super().__init__()
        check_sizes(config, sample_rate=(8000, 48000), width=(1, 4096), depth=(0, 64), codes=(2, 2**16), jitter=(0, 1))
        check_sizes(config, code_width=(1, 1024), code_decay=(0, 1), restart_after=(1, 10**9))
        check_sizes(config, context_width=(1, 4096), sample_width=(1, 4096), decoder_width=(1, 8192))
        self.config, self.codes, width, rate = config, config.codes, config.width, config.sample_rate
        mel = torchaudio.functional.melscale_fbanks(1025, 50, rate / 2, MELS, rate, "slaney", "slaney")
        self.register_buffer("window", F.pad(torch.hann_window(400), (824, 824)), persistent=False)
        self.register_buffer("mel", mel, persistent=False)
        shapes = [(MELS, 3, 1, 0), (width, 3, 1, 1), (width, 4, 2, 1), *[(width, 3, 1, 1)] * config.depth]
        layers = (
            nn.Sequential(nn.Conv1d(inputs, width, size, stride, pad, bias=False), nn.BatchNorm1d(width), nn.ReLU())
            for inputs, size, stride, pad in shapes
        )
        self.encoder = nn.Sequential(*layers, nn.Conv1d(width, config.code_width, 1))
        self.codebook = Codebook(config)
        self.voices = nn.Embedding(len(config.speakers), 64)
        self.context = nn.GRU(config.code_width + 64, config.context_width, 2, batch_first=True, bidirectional=True)
        self.samples = nn.Embedding(CLASSES, config.sample_width)
        self.decoder = nn.GRU(2 * config.context_width + config.sample_width, config.decoder_width, batch_first=True)
        self.head = nn.Sequential(
            nn.Linear(config.decoder_width, config.sample_width), nn.ReLU(), nn.Linear(config.sample_width, CLASSES)
        )

    @staticmethod
    def input_gain(std: float, peak: float) -> float:
        return 0.999 / peak

    def speaker_axes(self) -> dict[str, int]:
        return {"voices.weight": 0}

    def latents(self, wave: Tensor) -> Tensor:
        """(B, 320 U + 2 margins) to (B, U, code_width)."""
        with fp32(wave):
            spectrum = stft(torchaudio.functional.preemphasis(wave, 0.97), self.window, HOP)[:, 2:-3]
            # The floor is fixed, not set by the loudest frame, so that a crop and a whole file agree.
            mel = (power(spectrum).sqrt() @ self.mel).clamp(min=1e-4).log10() / 4 + 1
        return self.encoder(mel.mT).mT.float()

    def conditions(self, codes: Tensor, speakers: Tensor) -> Tensor:
        """(B, U, code_width) to (B, T, 2 * context_width)."""
        codes = codes.repeat_interleave(2, 1)
        return self.context(torch.cat([codes, self.voices(speakers)[:, None].expand(-1, codes.shape[1], -1)], -1))[0]

    def projections(self, conditions: Tensor) -> tuple[Tensor, Tensor]:
        """What the decoder's gates get from each frame, and from each class. Their sum is a sample's input."""
        weight, bias = (self.decoder.get_parameter(f"{name}_ih_l0") for name in ("weight", "bias"))
        for_conditions, for_samples = weight.split([conditions.shape[-1], self.config.sample_width], 1)
        return F.linear(conditions, for_conditions, bias), self.samples.weight @ for_samples.T

    def teacher_forced(self, conditions: Tensor, previous: Tensor) -> Tensor:
        """Logits (B, 160 T, CLASSES), given the true sample before each."""
        if not prefers_own(conditions):
            inputs = torch.cat([conditions.repeat_interleave(HOP, 1), self.samples(previous)], -1)
            return self.head(self.decoder(inputs)[0])
        projected, table = self.projections(conditions)
        given = F.embedding(previous.T.unflatten(0, (-1, HOP)), table.float()) + projected.transpose(0, 1)[:, None]
        return self.head(recur(self.decoder, given.flatten(0, 1).to(table.dtype))).transpose(0, 1)

    def forward(self, wave: Tensor, speakers: Tensor, frames: slice = slice(None)) -> tuple[Tensor, ...]:
        """For the chosen frames, the logits and the true classes; for all, the commitment error and the units."""
        latents = self.latents(wave)
        units, codes = self.codebook(latents)
        passed = latents + (codes - latents).detach()
        conditions = self.conditions(jittered(passed, self.config.jitter) if self.training else passed, speakers)
        first, last, _ = frames.indices(conditions.shape[1])
        classes = mu_law(wave[:, self.margin + first * HOP - 1 : self.margin + last * HOP])
        logits = self.teacher_forced(conditions[:, first:last], classes[:, :-1])
        return logits, classes[:, 1:], F.mse_loss(latents, codes), units

    def generate(self, conditions: Tensor, generator: torch.Generator) -> Tensor:
        """Samples classes (N, 160 T) one by one."""
        gru, width = dict(self.decoder.named_parameters()), self.config.decoder_width
        projected, table = self.projections(conditions)
        recall = gru["weight_hh_l0"].T.contiguous()  # for few rows, a third faster than F.linear's layout
        state = conditions.new_zeros(len(conditions), width)
        drawn = [torch.full((len(conditions),), SILENCE, device=conditions.device)]
        for frame in projected.unbind(1):
            for noise in self.gumbel(len(conditions), generator).to(conditions.device):
                given = F.embedding(drawn[-1], table).add_(frame)
                recurrent = torch.addmm(gru["bias_hh_l0"], state, recall)
                reset, keep = recurrent[:, : 2 * width].add_(given[:, : 2 * width]).sigmoid_().chunk(2, 1)
                state = tanh_(given[:, 2 * width :].addcmul(reset, recurrent[:, 2 * width :])).lerp_(state, keep)
                drawn.append((self.head(state) + noise).argmax(1))
        return torch.stack(drawn[1:], 1)

    @staticmethod
    def gumbel(folds: int, generator: torch.Generator) -> Tensor:
        """A frame's noise. The largest of the logits plus this noise is a draw from their softmax."""
        return torch.rand(HOP, folds, CLASSES, generator=generator).log_().neg_().log_().neg_()

    def encode(self, wave: Tensor) -> Tensor:
        """(B, 320 U) to (B, U)."""
        return self.codebook(self.latents(F.pad(wave, (self.margin, self.margin))))[0]

    def decode(self, units: Tensor, speaker: int) -> Tensor:
        """(B, U) to (B, 320 U). Overlapping folds are generated as one batch."""
        conditions = self.conditions(self.codebook.vectors[units], units.new_full((len(units),), speaker))
        batch, frames, _ = conditions.shape
        starts = torch.arange(0, frames, FOLD, device=units.device)[:, None]
        places = starts + torch.arange(-WARM_UP, min(FOLD, frames) + FADE, device=units.device)
        classes = self.generate(
            conditions[:, places.clamp(0, frames - 1)].flatten(0, 1), torch.Generator().manual_seed(0)
        )
        folds = torchaudio.functional.mu_law_decoding(classes, CLASSES).unflatten(0, (batch, -1))[..., WARM_UP * HOP :]
        return join(folds)[:, : frames * HOP]

    def infer(self, wave: Tensor, speaker: int) -> Tensor:
        return self.decode(self.encode(wave), speaker)


def join(folds: Tensor) -> Tensor:
    """(B, N, samples) to one signal. Folds differ in phase, so the fade keeps their power, not their sum."""
    fade = FADE * HOP
    angles = (torch.arange(fade, device=folds.device) + 0.5) / fade * math.pi / 2
    bodies = folds[..., :-fade].clone()
    bodies[:, 1:, :fade] = folds[:, 1:, :fade] * angles.sin() + folds[:, :-1, -fade:] * angles.cos()
    return bodies.flatten(1)
