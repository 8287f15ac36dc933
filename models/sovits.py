"""so-vits-svc 4.0-v2, which adapts VISinger 2 (Zhang et al., arXiv 2211.02903) to singing voice conversion.

It is a conditional VAE. The posterior encoder reads the mel spectrogram, and is used only in training. The prior is
predicted from content features, F0 and the singer, and a normalising flow links the two. From the latent z, DSP
synthesisers make harmonics and noise, which condition a HiFi-GAN decoder.

Axes: B batch, T frames. Hidden features are (B, width, T), `singer` is an embedding (B, width, 1), and `mask` (B, 1, T)
is 0 on padding. voices.py describes the `Frames` input. All randomness except dropout comes from its `noise`, so that
overlapping chunks of a long recording agree.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor, nn

from .layers import check_sizes, fp32, istft, power, slice_segments, stft
from .sovits_parts import Coupling, Decoder, Predictor, Synthesiser, Transformer, WaveNet, conv
from .voices import HOP, Frames, VoiceConfig, Voices, oscillator

FFT = 2048  # n_fft and window length, in samples
BINS = FFT // 2 + 1
MELS = 80  # number of mel bands


@dataclass
class SoVitsConfig(VoiceConfig):
    """Settings of so-vits-svc."""

    kept_frames: int = 10_000  # content frames per singer that the model stores for kNN-VC matching (--blend)
    width: int = 192  # number of channels in the latent z and in the hidden layers; an even number
    # Layers in each transformer and flow coupling; the posterior encoder and the synthesisers have twice as many.
    depth: int = 4
    decoder_width: int = 256  # channels of the HiFi-GAN decoder before its first upsampling; a multiple of 16
    harmonics: int = 64  # number of sinusoids in the harmonic synthesiser
    dropout: float = 0.1  # dropout probability in the transformers and synthesisers; the latent z gets twice as much


def to_lf0(f0: Tensor) -> Tensor:
    """Converts F0 in Hz to LF0, VISinger 2's log-scaled pitch, which is the mel value divided by 500."""
    return 2595 / 500 * torch.log10(1 + f0 / 700)


def from_lf0(lf0: Tensor) -> Tensor:
    """Converts LF0 back to F0 in Hz."""
    return 700 * (10 ** (lf0 * 500 / 2595) - 1)


def masked_mean(x: Tensor, mask: Tensor) -> Tensor:
    """Averages (B, channels, T) to a scalar, over the frames where `mask` (B, 1, T) is 1."""
    return (x * mask).sum() / (mask.sum() * x.shape[1])


def _filterbank(rate: int) -> Tensor:
    return torchaudio.functional.melscale_fbanks(BINS, 0, rate / 2, MELS, rate, norm="slaney", mel_scale="slaney")


@cache
def _window_and_filterbank(rate: int, device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.hann_window(FFT).to(device), _filterbank(rate).to(device)


def log_spectra(wave: Tensor, rate: int) -> tuple[Tensor, Tensor]:
    """Maps (B, T * HOP) to the log mel (B, T, MELS) and log magnitude (B, T, BINS) that the losses compare."""
    window, filterbank = _window_and_filterbank(rate, wave.device)
    padding = (FFT - HOP) // 2
    padded = F.pad(wave.float(), (padding, padding), "reflect")
    spectrum = torch.fft.rfft(padded.unfold(-1, FFT, HOP) * window)
    magnitude = (power(spectrum) + 1e-6).sqrt()
    return (magnitude @ filterbank).clamp(min=1e-5).log(), (magnitude + 1e-7).log()


class Reconstruction(NamedTuple):
    """A segment's waveforms, each (B, samples), and the losses that cover all frames of the examples."""

    wave: Tensor  # from the decoder
    harmonics: Tensor  # from the DSP synthesisers
    noise: Tensor
    kl: Tensor
    predicted_mel_error: Tensor
    predicted_f0_error: Tensor


class SoVits(nn.Module):
    """The generator of so-vits-svc. `forward` reconstructs through the posterior, and `infer` samples the prior."""

    hop = HOP
    # Inference chunks are no longer than a training crop, since attention has not learned longer contexts.
    chunk_seconds = 6.2

    window: Tensor  # the STFT window, (FFT,)
    mel: Tensor  # the mel filterbank, (BINS, MELS)

    def __init__(self, config: SoVitsConfig) -> None:
        super().__init__()
        check_sizes(
            config,
            width=(2, HOP),  # z is sampled with each frame's HOP values of noise
            depth=(1, 32),
            decoder_width=(16, 2048),
            harmonics=(1, 512),
            dropout=(0, 0.45),
        )
        if config.width % 2 or config.decoder_width % 16:
            raise ValueError("--width must be even, and --decoder_width a multiple of 16")
        self.config = config
        self.voices = Voices(config)
        width = config.width
        depth = config.depth
        dropout = config.dropout

        self.register_buffer("window", torch.hann_window(FFT), persistent=False)
        self.register_buffer("mel", _filterbank(config.sample_rate), persistent=False)
        self.singers = nn.Embedding(len(config.singers), width)

        # The prior: a content encoder, four input projections, and three causal predictors.
        self.content_in = nn.Linear(config.content_width, width)
        self.encoder = Transformer(width, width, depth, causal=False, dropout=dropout)
        self.contour_in = conv(1, width, 3)
        self.lf0_in = conv(1, width, 3)
        self.energy_in = conv(1, width, 3)
        self.mel_in = conv(MELS, width, 3)
        self.f0_predictor = Predictor(width, 1, depth, dropout)
        self.mel_predictor = Predictor(width, MELS, depth, dropout)
        self.prior = Predictor(width, 2 * width, depth, dropout)

        # The posterior encoder, and the flow from its space to the prior's.
        self.posterior_in = conv(MELS, width)
        self.posterior_out = conv(width, 2 * width)
        self.posterior = WaveNet(width, 2 * depth, size=3)
        self.couplings = nn.ModuleList(Coupling(width, depth) for _ in range(4))

        # The DSP synthesisers, and the decoder that gets every harmonic, the noise and a plain sinusoid at F0.
        self.harmonic = Synthesiser(width, 2 * depth, head=conv(width, 1 + config.harmonics, 3), dropout=dropout)
        self.noise = Synthesiser(width, 2 * depth, head=conv(width, BINS), dropout=dropout)
        self.decoder = Decoder(width, config.decoder_width, conditions=config.harmonics + 2)

    def singer_axes(self) -> dict[str, int]:
        """Names each state-dict tensor that holds one slice per singer, with the axis of those slices."""
        return {"singers.weight": 0, "voices.kept": 0, "voices.median_f0": 0}

    def input_mel(self, wave: Tensor) -> Tensor:
        """Maps (B, T * HOP) to the log mel spectrogram (B, MELS, T) of the posterior encoder, scaled from 0 to 4."""
        with fp32(wave):
            mel = stft(wave, self.window, HOP)[:, :-1].abs() @ self.mel
            decibels = 20 * mel.clamp(min=1e-5).log10() - 20
            return 4 * ((decibels + 115) / 115).clamp(0, 1).mT

    def encode(self, frames: Frames, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the encoded content, the singer embedding, and standard normal noise (B, width, T) for sampling z."""
        content = self.voices(frames["content"])  # standardised
        hidden = self.encoder(self.content_in(content).mT, mask)
        singer = self.singers(frames["singer"])[..., None]
        epsilon = frames["noise"].unflatten(1, (-1, HOP))[..., : self.config.width].mT
        return hidden, singer, epsilon

    def predict_lf0(self, hidden: Tensor, singer: Tensor, frames: Frames, mask: Tensor) -> Tensor:
        """Predicts the singer's LF0 (B, 1, T) from the encoded content and the input's mean-removed pitch contour."""
        lf0 = to_lf0(frames["f0"])[:, None]
        voiced = frames["voicing"][:, None] >= 0.5
        weights = torch.where(voiced, mask, 0) + 1e-6 * mask  # with no voiced frame, all real frames count equally
        mean_lf0 = (lf0 * weights).sum(2, keepdim=True) / weights.sum(2, keepdim=True)
        contour = (lf0 - mean_lf0) * mask
        if self.training:
            contour = contour * frames["contour_scale"][:, None, None]
        return self.f0_predictor(hidden.detach() + self.contour_in(contour), singer, mask)

    def predict_prior(self, hidden: Tensor, singer: Tensor, f0: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        """Predicts the prior from the encoded content and F0 (B, T), by way of a predicted mel spectrogram.

        Returns that spectrogram (B, MELS, T), and the prior's mean and log standard deviation, each (B, width, T).
        """
        hidden = hidden + self.lf0_in(to_lf0(f0)[:, None] * mask)
        mel = self.mel_predictor(hidden.detach(), singer, mask)
        energy = mel.detach().mean(1, keepdim=True)
        mel_embedding = self.mel_in(mel.detach()) + self.energy_in(energy)
        mean, log_std = self.prior(hidden + mel_embedding, singer, mask).chunk(2, 1)
        return mel, mean, log_std

    def flow(self, z: Tensor, singer: Tensor, mask: Tensor, inverse: bool = False) -> Tensor:
        """Maps z (B, width, T) from the posterior's space to the prior's, or back if `inverse` is set."""
        if inverse:
            for coupling in reversed(self.couplings):
                z = coupling(z.flip(1), singer, mask, -1)
        else:
            for coupling in self.couplings:
                z = coupling(z, singer, mask, 1).flip(1)
        return z.float()

    def synthesise(self, z: Tensor, controls: tuple[Tensor, Tensor], frames: Frames, singer: Tensor) -> Tensor:
        """Turns z (B, width, T) into (B, 3, T * HOP): the decoder's voice, then the DSP harmonics and DSP noise.

        `controls` holds the outputs of the harmonic synthesiser (B, 1 + harmonics, T) and of the noise synthesiser
        (B, BINS, T). Only `f0`, `phase` and `noise` are read from `frames`.
        """
        harmonic_controls, noise_controls = controls
        rate = self.config.sample_rate
        harmonic_numbers = torch.arange(1, self.config.harmonics + 1, device=z.device)[:, None]
        with fp32(z):
            # As in DDSP, the first control is the overall amplitude, and the rest distribute it over the harmonics.
            gains = 2 * harmonic_controls.sigmoid() ** math.log(10) + 1e-7
            below_nyquist = harmonic_numbers * frames["f0"][:, None] < rate / 2
            distribution = gains[:, 1:] * torch.where(below_nyquist, 1, 1e-4)
            amplitudes = gains[:, :1] * distribution / distribution.sum(1, keepdim=True)  # (B, harmonics, T)

            _, cycles = oscillator(frames["f0"], frames["phase"], rate)
            angle = 2 * math.pi * cycles[:, None]  # (B, 1, T * HOP)
            harmonics = (harmonic_numbers * angle).sin().unflatten(2, (-1, HOP))  # (B, harmonics, T, HOP)
            harmonics = (amplitudes[..., None] * harmonics).flatten(2)

            # The noise controls are STFT amplitudes, which take the phase of the white noise.
            random_phase = stft(frames["noise"], self.window, HOP).sgn()
            noise_amplitudes = F.pad(noise_controls, (0, 1), "replicate").mT  # a centred STFT has T + 1 frames
            noise = istft(noise_amplitudes * random_phase, self.window, HOP, angle.shape[-1])

            condition = torch.cat([harmonics, noise[:, None], angle.sin()], 1).detach()
        voice = self.decoder(z, condition, singer)
        return torch.stack([voice, harmonics.sum(1), noise], 1)

    def forward(self, frames: Frames, starts: Tensor, length: int) -> Reconstruction:
        """Reconstructs one segment of each example, `length` frames from `starts` (B,), through the posterior.

        Here `frames` also holds the target `wave` (B, T * HOP), the padding `mask` (B, T), and `contour_scale` (B,),
        a random factor for the pitch contour that the F0 predictor reads.
        """
        mask = frames["mask"][:, None]
        target_mel = self.input_mel(frames["wave"])
        target_lf0 = to_lf0(frames["f0"])[:, None]

        hidden, singer, epsilon = self.encode(frames, mask)
        predicted_mel, prior_mean, prior_log_std = self.predict_prior(hidden, singer, frames["f0"], mask)

        # Sample z from the posterior. The mel is centred first: a bias could learn its offset, but training is slower.
        posterior_hidden = self.posterior(self.posterior_in(target_mel - 2), singer, mask)
        posterior_mean, posterior_log_std = self.posterior_out(posterior_hidden).float().chunk(2, 1)
        z = (posterior_mean + posterior_log_std.exp() * epsilon) * mask

        # A one-sample estimate of the KL divergence, as in VITS. The flow only shifts, so its log-determinant is zero.
        squared_error = (self.flow(z, singer, mask) - prior_mean).square()
        kl = prior_log_std - posterior_log_std - 0.5 + squared_error * (-2 * prior_log_std).exp() / 2
        predicted_lf0 = self.predict_lf0(hidden, singer, frames, mask)
        kl = masked_mean(kl, mask) * self.config.width  # summed over channels
        mel_error = masked_mean((predicted_mel - target_mel).square(), mask)
        f0_error = masked_mean((predicted_lf0 - target_lf0).square(), mask)

        # Only the segment is synthesised, with a margin that covers the synthesisers' receptive field.
        margin = 2 * self.config.depth + 2
        z = slice_segments(z, starts, length, margin)
        z = F.dropout(z, 2 * self.config.dropout, self.training)
        segment_mask = slice_segments(mask, starts, length, margin)
        segment_frames = {
            "f0": slice_segments(frames["f0"], starts, length),
            "phase": slice_segments(frames["phase"], starts, length),
            "noise": slice_segments(frames["noise"], starts * HOP, length * HOP),
        }
        harmonic_controls = self.harmonic(z, segment_mask)[..., margin:-margin]
        noise_controls = self.noise(z, segment_mask)[..., margin:-margin]
        waves = self.synthesise(z[..., margin:-margin], (harmonic_controls, noise_controls), segment_frames, singer)
        wave, harmonics, noise = waves.unbind(1)
        return Reconstruction(wave, harmonics, noise, kl, mel_error, f0_error)

    def own_f0(self, frames: Frames) -> Tensor:
        """Predicts the F0 in Hz (B, T) with which the target singer would say this: so-vits-svc's automatic F0."""
        mask = torch.ones_like(frames["f0"])[:, None]
        hidden, singer, _ = self.encode(frames, mask)
        lf0 = self.predict_lf0(hidden, singer, frames, mask)[:, 0]
        return from_lf0(lf0).clamp(40, 2100)

    def infer(self, frames: Frames, noise_scale: float = 0.4) -> Tensor:
        """Samples the prior and returns (B, 3, T * HOP): the voice, and the DSP harmonics and noise that guided it.

        `noise_scale` is the sampling temperature, which multiplies the prior's standard deviation.
        """
        mask = torch.ones_like(frames["f0"])[:, None]
        hidden, singer, epsilon = self.encode(frames, mask)
        _, prior_mean, prior_log_std = self.predict_prior(hidden, singer, frames["f0"], mask)
        prior_sample = prior_mean + noise_scale * prior_log_std.exp() * epsilon
        z = self.flow(prior_sample, singer, mask, inverse=True)
        controls = (self.harmonic(z, mask), self.noise(z, mask))
        return self.synthesise(z, controls, frames, singer)
