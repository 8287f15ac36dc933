"""so-vits-svc 4.0-v2, which adapts VISinger 2 (Zhang et al., arXiv 2211.02903) to voice conversion.

Features are (B, width, T). All randomness but dropout is read from the frames' `noise`, so that overlapping chunks
of a long vocal agree.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor, nn

from .layers import check_sizes, fp32, istft, power, stft
from .sovits_parts import Coupling, Decoder, Predictor, Synthesiser, Transformer, WaveNet, conv
from .voices import HOP, Frames, VoiceConfig, Voices, oscillator

FFT, BINS, MELS = 2048, 1025, 80


@dataclass
class SoVitsConfig(VoiceConfig):
    """so-vits-svc."""

    kept_frames: int = 10_000  # of each singer's own content, stored in the model for --blend
    width: int = 192
    depth: int = 4  # layers of each transformer and coupling; the posterior and the synthesisers have twice as many
    decoder_width: int = 256
    harmonics: int = 64
    dropout: float = 0.1  # z gets twice this


def to_lf0(f0: Tensor) -> Tensor:
    return 2595 / 500 * torch.log10(1 + f0 / 700)


def from_lf0(lf0: Tensor) -> Tensor:
    return 700 * (10 ** (lf0 * 500 / 2595) - 1)


def window_of(x: Tensor, starts: Tensor, length: int, margin: int = 0) -> Tensor:
    """A stretch of each example's last axis, with `margin` more on both sides and zeros beyond the ends."""
    index = starts.view(-1, *[1] * (x.ndim - 1)) + torch.arange(length + 2 * margin, device=x.device)
    return F.pad(x, (margin, margin)).gather(-1, index.expand(*x.shape[:-1], -1))


def masked_mean(x: Tensor, mask: Tensor) -> Tensor:
    return (x * mask).sum() / (mask.sum() * x.shape[1])


class SoVits(nn.Module):
    hop, chunk_seconds = HOP, 6.2  # no longer than a training crop, since attention has learned no more
    window: Tensor
    mel: Tensor

    def __init__(self, config: SoVitsConfig) -> None:
        super().__init__()
        check_sizes(config, width=(2, HOP), depth=(1, 32), decoder_width=(16, 2048), harmonics=(1, 512))
        check_sizes(config, dropout=(0, 0.45))
        if config.width % 2 or config.decoder_width % 16:
            raise ValueError("--width must be even, and --decoder_width a multiple of 16")
        self.config, self.voices = config, Voices(config)
        width, depth, dropout, rate = config.width, config.depth, config.dropout, config.sample_rate
        mel = torchaudio.functional.melscale_fbanks(BINS, 0, rate / 2, MELS, rate, "slaney", "slaney")
        self.register_buffer("window", torch.hann_window(FFT), persistent=False)
        self.register_buffer("mel", mel, persistent=False)
        self.singers = nn.Embedding(len(config.singers), width)
        self.content_in = nn.Linear(config.content_width, width)
        self.encoder = Transformer(width, width, depth, False, dropout)
        self.contour_in, self.lf0_in, self.energy_in = (conv(1, width, 3) for _ in range(3))
        self.mel_in = conv(MELS, width, 3)
        self.f0_predictor, self.mel_predictor, self.prior = (
            Predictor(width, outputs, depth, dropout) for outputs in (1, MELS, 2 * width)
        )
        self.posterior_in, self.posterior_out = conv(MELS, width), conv(width, 2 * width)
        self.posterior = WaveNet(width, 2 * depth, 3)
        self.couplings = nn.ModuleList(Coupling(width, depth) for _ in range(4))
        self.harmonic = Synthesiser(width, 2 * depth, conv(width, 1 + config.harmonics, 3), dropout)
        self.noise = Synthesiser(width, 2 * depth, conv(width, BINS), dropout)
        self.decoder = Decoder(width, config.decoder_width, config.harmonics + 2)

    def singer_axes(self) -> dict[str, int]:
        return dict.fromkeys(("singers.weight", "voices.kept", "voices.median_f0"), 0)

    def input_mel(self, wave: Tensor) -> Tensor:
        with fp32(wave):
            mel = stft(wave, self.window, HOP)[:, :-1].abs() @ self.mel
            return 4 * ((20 * mel.clamp(min=1e-5).log10() - 20 + 115) / 115).clamp(0, 1).mT

    def loss_spectra(self, wave: Tensor) -> tuple[Tensor, Tensor]:
        """The log mel and the log magnitude that the waveform losses compare, from one STFT."""
        with fp32(wave):
            padded = F.pad(wave.float(), ((FFT - HOP) // 2,) * 2, "reflect")
            magnitude = (power(torch.fft.rfft(padded.unfold(-1, FFT, HOP) * self.window)) + 1e-6).sqrt()
            return (magnitude @ self.mel).clamp(min=1e-5).log(), (magnitude + 1e-7).log()

    def encode(self, frames: Frames, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The encoded content, the singer (B, width, 1), and unit normal values to sample z with."""
        hidden = self.encoder(self.content_in(self.voices(frames["content"])).mT, mask)
        normal = frames["noise"].unflatten(1, (-1, HOP))[..., : self.config.width].mT
        return hidden, self.singers(frames["singer"])[..., None], normal

    def predict_lf0(self, hidden: Tensor, singer: Tensor, frames: Frames, mask: Tensor) -> Tensor:
        """The singer's pitch, from the content and the shape of the source's contour."""
        lf0, voiced = to_lf0(frames["f0"])[:, None], (frames["voicing"][:, None] >= 0.5) * mask + 1e-6 * mask
        contour = (lf0 - (lf0 * voiced).sum(2, keepdim=True) / voiced.sum(2, keepdim=True)) * mask
        contour = contour * frames["stretch"][:, None, None] if self.training else contour
        return self.f0_predictor(hidden.detach() + self.contour_in(contour), singer, mask)

    def predict_prior(self, hidden: Tensor, singer: Tensor, f0: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        """The predicted mel, and the prior's mean and log deviation."""
        pitched = hidden + self.lf0_in(to_lf0(f0)[:, None] * mask)
        mel = self.mel_predictor(pitched.detach(), singer, mask)
        heard = self.mel_in(mel.detach()) + self.energy_in(mel.detach().mean(1, keepdim=True))
        return mel, *self.prior(pitched + heard, singer, mask).chunk(2, 1)

    def flow(self, z: Tensor, singer: Tensor, mask: Tensor, inverse: bool = False) -> Tensor:
        for coupling in reversed(self.couplings) if inverse else self.couplings:
            z = coupling(z.flip(1), singer, mask, -1) if inverse else coupling(z, singer, mask, 1).flip(1)
        return z.float()

    def synthesise(self, z: Tensor, controls: tuple[Tensor, Tensor], frames: Frames, singer: Tensor) -> Tensor:
        """(B, 3, T * HOP): the decoder's voice, and the harmonic and noise parts that it was given."""
        rate, orders = self.config.sample_rate, torch.arange(1, self.config.harmonics + 1, device=z.device)[:, None]
        with fp32(z):
            positive = 2 * controls[0].sigmoid() ** math.log(10) + 1e-7
            weights = positive[:, 1:] * torch.where(orders * frames["f0"][:, None] < rate / 2, 1, 1e-4)
            amplitudes = positive[:, :1] * weights / weights.sum(1, keepdim=True)
            angle = 2 * math.pi * oscillator(frames["f0"], frames["phase"], rate)[1][:, None]
            harmonics = (amplitudes[..., None] * (orders * angle).sin().unflatten(2, (-1, HOP))).flatten(2)
            phases = stft(frames["noise"], self.window, HOP).sgn()
            noise = istft(F.pad(controls[1], (0, 1), "replicate").mT * phases, self.window, HOP, angle.shape[-1])
            condition = torch.cat([harmonics, noise[:, None], angle.sin()], 1).detach()
        return torch.stack([self.decoder(z, condition, singer), harmonics.sum(1), noise], 1)

    def forward(self, frames: Frames, starts: Tensor, length: int) -> tuple[Tensor, dict[str, Tensor]]:
        """What `synthesise` gives for `length` frames from `starts`, and the three losses of the whole crop.

        In training the frames also hold `wave`, `mask` (B, T) and `stretch` (B,), which scales the pitch contour.
        """
        mask = frames["mask"][:, None]
        hidden, singer, normal = self.encode(frames, mask)
        mel, lf0 = self.input_mel(frames["wave"]), to_lf0(frames["f0"])[:, None]
        predicted, prior_mean, prior_log = self.predict_prior(hidden, singer, frames["f0"], mask)
        centred = self.posterior_in(mel - 2)  # the bias could learn this, but the offset would slow the weights
        mean, log = self.posterior_out(self.posterior(centred, singer, mask)).float().chunk(2, 1)
        z = (mean + log.exp() * normal) * mask
        kl = prior_log - log - 0.5 + (self.flow(z, singer, mask) - prior_mean).square() * (-2 * prior_log).exp() / 2
        losses = {
            "kl": masked_mean(kl, mask) * self.config.width,
            "predicted_mel": masked_mean((predicted - mel).square(), mask),
            "predicted_f0": masked_mean((self.predict_lf0(hidden, singer, frames, mask) - lf0).square(), mask),
        }

        # Only the stretch is synthesised, from as much context as the synthesisers can see.
        margin = 2 * self.config.depth + 2
        z, mask = (window_of(x, starts, length, margin) for x in (z, mask))
        z, inner = F.dropout(z, 2 * self.config.dropout, self.training), slice(margin, -margin)
        stretch = {name: window_of(frames[name], starts, length) for name in ("f0", "phase")}
        stretch["noise"] = window_of(frames["noise"], starts * HOP, length * HOP)
        controls = self.harmonic(z, mask)[..., inner], self.noise(z, mask)[..., inner]
        return self.synthesise(z[..., inner], controls, stretch, singer), losses

    def own_f0(self, frames: Frames) -> Tensor:
        """The pitch in Hz at which the singer would say this."""
        mask = torch.ones_like(frames["f0"])[:, None]
        hidden, singer, _ = self.encode(frames, mask)
        return from_lf0(self.predict_lf0(hidden, singer, frames, mask)[:, 0]).clamp(40, 2100)

    def infer(self, frames: Frames, noise_scale: float = 0.4) -> Tensor:
        """(B, 3, T * HOP): the voice, and the harmonic and noise parts that guided it."""
        mask = torch.ones_like(frames["f0"])[:, None]
        hidden, singer, normal = self.encode(frames, mask)
        _, mean, log = self.predict_prior(hidden, singer, frames["f0"], mask)
        z = self.flow(mean + noise_scale * log.exp() * normal, singer, mask, inverse=True)
        return self.synthesise(z, (self.harmonic(z, mask), self.noise(z, mask)), frames, singer)
