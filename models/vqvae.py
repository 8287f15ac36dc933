"""The ZeroSpeech 2020 VQ-VAE (van Niekerk, Nortje and Kamper, arXiv 2005.09409), for discrete speech units.

A convolutional encoder and an EMA codebook turn a log mel spectrogram into 50 units a second. From the units and a
speaker embedding, an autoregressive GRU in the style of WaveRNN predicts 8-bit mu-law samples. To generate quickly, an
utterance is cut into overlapping folds, which are sampled as one batch and cross-faded.

Axes: B batch, T frames at 100 Hz, U units at 50 Hz, N folds.
"""

import math
from dataclasses import dataclass, field

import torch
import torch.distributed
import torch.nn.functional as F
import torchaudio
from torch import Tensor, nn

from .layers import Fp32GRU, check_sizes, fp32, power, stft
from .recurrent import prefers_own, recur, tanh_

HOP = 160  # STFT hop length, in samples
MELS = 80  # number of mel bands
CLASSES = 256  # number of mu-law classes
SILENCE = 128  # the mu-law class of a zero sample
FOLD = 24  # default number of frames between the starts of successive folds
WARM_UP = 2  # frames that each fold generates first and discards, while the GRU's state settles
FADE = 1  # frames over which successive folds are cross-faded
_FFT = 2048  # n_fft, to which the window is zero-padded
_WINDOW = 400  # STFT window length, in samples
_SPEAKER_WIDTH = 64  # size of a speaker embedding


@dataclass
class VQVAEConfig:
    """Settings of the ZeroSpeech VQ-VAE."""

    sample_rate: int = 16000  # sample rate of the model in Hz; audio is resampled to it
    width: int = 768  # number of channels in the convolutional encoder
    depth: int = 2  # number of encoder layers after the strided one
    codes: int = 512  # number of vectors in the codebook
    code_width: int = 64  # size of each codebook vector
    code_decay: float = 0.999  # decay of the exponential moving averages (EMA) that update the codebook
    restart_after: int = 50  # codebook updates without use after which a dead code is reset to an encoder output
    jitter: float = 0.5  # probability that a unit is replaced by its left or right neighbour in training
    context_width: int = 128  # hidden size of each direction of the GRU that conditions the decoder
    sample_width: int = 256  # size of the previous sample's embedding, and of the hidden layer before the logits
    decoder_width: int = 896  # hidden size of the autoregressive GRU
    # Names of the training speakers, in the order of their embeddings.
    speakers: tuple[str, ...] = field(default=("speaker",), metadata={"cmd": False})
    # put the mel floor 80 dB under the input's loudest value, as the released weights need, not under full scale
    relative_floor: bool = False
    # frames of 10 ms in each of the folds that are sampled in parallel; 0 samples in one pass, slowly but without joins
    fold_frames: int = FOLD


def from_all_processes(x: Tensor) -> Tensor:
    """All-gathers a tensor that has the same shape in every process, and concatenates along the first axis."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return x
    parts = [torch.empty_like(x) for _ in range(torch.distributed.get_world_size())]
    torch.distributed.all_gather(parts, x.contiguous())
    return torch.cat(parts)


class Codebook(nn.Module):
    """A vector quantiser with an EMA codebook and dead-code restarts.

    Each code is a moving average of the encoder outputs assigned to it, in all processes together. In the methods,
    `seen` holds those outputs as (vectors, code_width). `finite` is a boolean scalar that says whether they were all
    finite. It is a tensor, so that the host never waits for a GPU.
    """

    sums: Tensor  # EMA of the sum of the vectors assigned to each code, (codes, code_width)
    counts: Tensor  # EMA of the number of vectors assigned to each code, (codes,)
    idle: Tensor  # number of updates since each code was last used, (codes,)
    updates: Tensor  # number of updates so far, a scalar

    def __init__(self, config: VQVAEConfig) -> None:
        super().__init__()
        self.decay = config.code_decay
        self.restart_after = config.restart_after
        self.register_buffer("sums", torch.zeros(config.codes, config.code_width))
        self.register_buffer("counts", torch.ones(config.codes))
        # Every code starts out dead, so that the first batch initialises the codebook.
        self.register_buffer("idle", torch.full((config.codes,), self.restart_after))
        self.register_buffer("updates", torch.zeros((), dtype=torch.long))

    @property
    def vectors(self) -> Tensor:
        """The code vectors (codes, code_width): the sums divided by the Laplace-smoothed counts."""
        total = self.counts.sum()
        smoothed_counts = (self.counts + 1e-5) * total / (total + 1e-5 * len(self.counts))
        return self.sums / smoothed_counts[:, None]

    def nearest(self, x: Tensor) -> Tensor:
        """Returns the id of the nearest code, by Euclidean distance, for each vector of (..., code_width)."""
        vectors = self.vectors
        distances = vectors.square().sum(1) - 2 * x @ vectors.T  # squared, and without |x|^2, which all codes share
        return distances.argmin(-1)

    def restart(self, seen: Tensor, finite: Tensor) -> None:
        """Resets each dead code to one of the encoder outputs `seen`, provided that they were all finite."""
        # Two primes scatter the choice without a random draw, so that every process makes the same one.
        code_ids = torch.arange(len(self.idle), device=seen.device)
        picks = (code_ids * 7919 + self.updates * 104_729) % len(seen)
        dead = (self.idle >= self.restart_after) & finite
        self.sums.copy_(torch.where(dead[:, None], seen[picks], self.sums))
        self.counts.masked_fill_(dead, 1)
        self.idle.masked_fill_(dead, 0)

    def update(self, seen: Tensor, finite: Tensor) -> None:
        """Moves the EMAs towards the encoder outputs `seen`, and counts the update, if they were all finite."""
        assignments = F.one_hot(self.nearest(seen), len(self.counts)).float()  # (vectors, codes)
        ema_weight = torch.where(finite, 1 - self.decay, 0.0)
        self.sums.lerp_(assignments.T @ seen, ema_weight)
        self.counts.lerp_(assignments.sum(0), ema_weight)
        self.idle.add_(finite).masked_fill_(assignments.any(0) & finite, 0)
        self.updates.add_(finite)

    @torch.no_grad()
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Quantises (..., code_width), and in training mode updates the codebook.

        Returns the ids (...) and their code vectors (..., code_width), as they were before the EMA update.
        """
        with fp32(x):
            if self.training:
                latents = from_all_processes(x.flatten(0, -2))
                # A step that overflowed must leave the code vectors as they were.
                finite = latents.isfinite().all()
                latents = latents.nan_to_num(nan=0, posinf=0, neginf=0)
                self.restart(latents, finite)
            ids = self.nearest(x)
            codes = self.vectors[ids]
            if self.training:
                self.update(latents, finite)
        return ids, codes


def jittered(codes: Tensor, chance: float) -> Tensor:
    """Applies time jitter to (B, U, code_width): with probability `chance`, a neighbour takes each code's place."""
    batch, units, _ = codes.shape
    draws = torch.rand(batch, units, device=codes.device)
    step_left = torch.where(draws < chance / 2, 1, 0)
    step_right = torch.where(draws > 1 - chance / 2, 1, 0)
    index = (torch.arange(units, device=codes.device) - step_left + step_right).clamp(0, units - 1)
    return codes.gather(1, index[..., None].expand_as(codes))


def mu_law(wave: Tensor) -> Tensor:
    """Quantises samples between -1 and 1 to 8-bit mu-law classes, from 0 to 255."""
    return torchaudio.functional.mu_law_encoding(wave.clamp(-1, 1), CLASSES)


def _encoder_layer(inputs: int, outputs: int, kernel_size: int, stride: int, padding: int) -> nn.Sequential:
    """Builds a 1-D convolution followed by batch norm and ReLU."""
    conv = nn.Conv1d(inputs, outputs, kernel_size, stride, padding, bias=False)
    return nn.Sequential(conv, nn.BatchNorm1d(outputs), nn.ReLU())


class VQVAE(nn.Module):
    """A VQ-VAE of speech, whose autoregressive decoder is conditioned on the speaker."""

    unit_samples = 2 * HOP  # samples of audio per unit
    margin = 3 * HOP  # samples of context that the STFT and the unpadded first layer need on each side
    chunk_seconds = 12.0  # length of the chunks that inference feeds the model

    window: Tensor  # the STFT window, zero-padded to n_fft
    mel: Tensor  # the mel filterbank, (bins, MELS)

    def __init__(self, config: VQVAEConfig) -> None:
        super().__init__()
        check_sizes(
            config,
            sample_rate=(8000, 48000),
            width=(1, 4096),
            depth=(0, 64),
            codes=(2, 2**16),
            jitter=(0, 1),
            code_width=(1, 1024),
            code_decay=(0, 1),
            restart_after=(1, 10**9),
            context_width=(1, 4096),
            sample_width=(1, 4096),
            decoder_width=(1, 8192),
            fold_frames=(0, 1000),
        )
        self.config = config
        self.codes = config.codes  # the codebook size
        width = config.width
        rate = config.sample_rate

        filterbank = torchaudio.functional.melscale_fbanks(
            _FFT // 2 + 1, f_min=50, f_max=rate / 2, n_mels=MELS, sample_rate=rate, norm="slaney", mel_scale="slaney"
        )
        padding = (_FFT - _WINDOW) // 2
        self.register_buffer("window", F.pad(torch.hann_window(_WINDOW), (padding, padding)), persistent=False)
        self.register_buffer("mel", filterbank, persistent=False)

        self.encoder = nn.Sequential(
            _encoder_layer(MELS, width, kernel_size=3, stride=1, padding=0),
            _encoder_layer(width, width, kernel_size=3, stride=1, padding=1),
            _encoder_layer(width, width, kernel_size=4, stride=2, padding=1),  # from frames to units
        )
        for _ in range(config.depth):
            self.encoder.append(_encoder_layer(width, width, kernel_size=3, stride=1, padding=1))
        self.encoder.append(nn.Conv1d(width, config.code_width, 1))
        self.codebook = Codebook(config)

        # The conditioning network runs once per frame.
        self.voices = nn.Embedding(len(config.speakers), _SPEAKER_WIDTH)
        self.context = Fp32GRU(
            config.code_width + _SPEAKER_WIDTH, config.context_width, num_layers=2, batch_first=True, bidirectional=True
        )

        # The autoregressive network runs once per sample.
        self.samples = nn.Embedding(CLASSES, config.sample_width)  # embeds the previous sample
        self.decoder = Fp32GRU(2 * config.context_width + config.sample_width, config.decoder_width, batch_first=True)
        self.head = nn.Sequential(
            nn.Linear(config.decoder_width, config.sample_width),
            nn.ReLU(),
            nn.Linear(config.sample_width, CLASSES),
        )

    @staticmethod
    def input_gain(std: float, peak: float) -> float:
        """Returns the gain that brings a recording to the level that the model expects, which is a peak of 0.999."""
        return 0.999 / peak

    def speaker_axes(self) -> dict[str, int]:
        """Names each state-dict tensor that holds one slice per speaker, with the axis of those slices."""
        return {"voices.weight": 0}

    def code_vectors(self, ids: Tensor) -> Tensor:
        """The vectors (..., code_width) that unit ids stand for."""
        return self.codebook.vectors[ids]

    def log_mel(self, wave: Tensor) -> Tensor:
        """The log mel spectrogram (B, centred frames, MELS) of audio (B, samples), with -80 dB at 0 and 0 dB at 1."""
        with fp32(wave):
            emphasised = torchaudio.functional.preemphasis(wave, 0.97)
            mel = power(stft(emphasised, self.window, HOP)).sqrt() @ self.mel
            if self.config.relative_floor:
                floor = (1e-4 * mel.amax((1, 2), keepdim=True)).clamp(min=1e-5)
                mel = mel.maximum(floor)
            else:
                mel = mel.clamp(min=1e-4)  # a fixed floor, with which a crop and a whole file agree
            return mel.log10() / 4 + 1

    def latents(self, wave: Tensor) -> Tensor:
        """Encodes audio (B, 320 * U + 2 * margin) to continuous vectors (B, U, code_width), before quantisation."""
        log_mel = self.log_mel(wave)[:, 2:-3]  # T frames, and one more on each side
        return self.encoder(log_mel.mT).mT.float()

    def conditions(self, codes: Tensor, speakers: Tensor) -> Tensor:
        """Maps code vectors (B, U, code_width) and speaker indices (B,) to conditioning (B, T, 2 * context_width)."""
        frame_codes = codes.repeat_interleave(2, 1)
        speaker_embedding = self.voices(speakers)[:, None].expand(-1, frame_codes.shape[1], -1)
        return self.context(torch.cat([frame_codes, speaker_embedding], -1))[0]

    def projections(self, conditions: Tensor) -> tuple[Tensor, Tensor]:
        """Precomputes the decoder GRU's input projection in two parts, so that a sample costs one lookup and one sum.

        Returns the part for each frame of conditioning, (B, T, 3 * decoder_width), and a table of the part for each
        class of the previous sample, (CLASSES, 3 * decoder_width).
        """
        weight = self.decoder.get_parameter("weight_ih_l0")
        bias = self.decoder.get_parameter("bias_ih_l0")
        condition_weight, sample_weight = weight.split([conditions.shape[-1], self.config.sample_width], 1)
        frame_inputs = F.linear(conditions, condition_weight, bias)
        class_inputs = self.samples.weight @ sample_weight.T
        return frame_inputs, class_inputs

    def teacher_forced(self, conditions: Tensor, previous: Tensor) -> Tensor:
        """Returns logits (B, 160 * T, CLASSES), given the true class (B, 160 * T) of the sample before each one."""
        if not prefers_own(conditions):
            inputs = torch.cat([conditions.repeat_interleave(HOP, 1), self.samples(previous)], -1)
            return self.head(self.decoder(inputs)[0])

        # The same computation with the faster CPU GRU, which has time on the first axis.
        frame_inputs, class_inputs = self.projections(conditions)
        previous = previous.T.unflatten(0, (-1, HOP))  # (T, HOP, B)
        projected = F.embedding(previous, class_inputs.float()) + frame_inputs.transpose(0, 1)[:, None]
        states = recur(self.decoder, projected.flatten(0, 1).to(class_inputs.dtype))
        return self.head(states).transpose(0, 1)

    def forward(self, wave: Tensor, speakers: Tensor, frames: slice = slice(None)) -> tuple[Tensor, ...]:
        """Encodes audio (B, 320 * U + 2 * margin), and decodes the chosen `frames` with teacher forcing.

        Returns the logits (B, samples, CLASSES) and the target classes (B, samples) of those frames, and then the
        commitment loss and the unit ids (B, U) of the whole input.
        """
        latents = self.latents(wave)
        units, codes = self.codebook(latents)
        quantised = latents + (codes - latents).detach()  # the straight-through estimator
        if self.training:
            quantised = jittered(quantised, self.config.jitter)
        conditions = self.conditions(quantised, speakers)

        first_frame, end_frame, _ = frames.indices(conditions.shape[1])
        first_sample = self.margin + first_frame * HOP
        end_sample = self.margin + end_frame * HOP
        classes = mu_law(wave[:, first_sample - 1 : end_sample])  # one sample early, for the decoder's first input
        logits = self.teacher_forced(conditions[:, first_frame:end_frame], classes[:, :-1])
        commitment_loss = F.mse_loss(latents, codes)
        return logits, classes[:, 1:], commitment_loss, units

    def generate(self, conditions: Tensor, generator: torch.Generator) -> Tensor:
        """Samples mu-law classes (N, 160 * T) autoregressively, from conditioning (N, T, 2 * context_width)."""
        folds = len(conditions)
        width = self.config.decoder_width
        frame_inputs, class_inputs = self.projections(conditions)
        # With few rows, a product with this layout is a third faster than with that of F.linear.
        hidden_weight = self.decoder.get_parameter("weight_hh_l0").T.contiguous()
        hidden_bias = self.decoder.get_parameter("bias_hh_l0")

        state = conditions.new_zeros(folds, width)
        classes = [torch.full((folds,), SILENCE, device=conditions.device)]
        for frame_input in frame_inputs.unbind(1):
            for gumbel_noise in self.gumbel(folds, generator).to(conditions.device):
                # One GRU step, in place where possible. recurrent.py gives the equations.
                inputs = F.embedding(classes[-1], class_inputs).add_(frame_input)
                hidden = torch.addmm(hidden_bias, state, hidden_weight)
                gates = hidden[:, : 2 * width].add_(inputs[:, : 2 * width]).sigmoid_()
                reset, update = gates.chunk(2, 1)
                candidate = tanh_(inputs[:, 2 * width :].addcmul(reset, hidden[:, 2 * width :]))
                state = candidate.lerp_(state, update)
                classes.append((self.head(state) + gumbel_noise).argmax(1))
        return torch.stack(classes[1:], 1)

    @staticmethod
    def gumbel(folds: int, generator: torch.Generator) -> Tensor:
        """Draws one frame of Gumbel noise (HOP, folds, CLASSES). Added to logits, its argmax samples their softmax."""
        uniform = torch.rand(HOP, folds, CLASSES, generator=generator)
        return uniform.log_().neg_().log_().neg_()

    def encode(self, wave: Tensor) -> Tensor:
        """Encodes audio (B, 320 * U) to unit ids (B, U)."""
        padded = F.pad(wave, (self.margin, self.margin))
        units, _ = self.codebook(self.latents(padded))
        return units

    def decode(self, units: Tensor, speaker: int) -> Tensor:
        """Decodes unit ids (B, U) to audio (B, 320 * U) in the voice of the speaker with this index."""
        speakers = units.new_full((len(units),), speaker)
        conditions = self.conditions(self.codebook.vectors[units], speakers)
        batch, frames, _ = conditions.shape

        fold_frames = min(self.config.fold_frames or frames, frames)
        fold_starts = torch.arange(0, frames, fold_frames, device=units.device)[:, None]
        offsets = torch.arange(-WARM_UP, fold_frames + FADE, device=units.device)
        frame_index = (fold_starts + offsets).clamp(0, frames - 1)  # (N, frames per fold)
        fold_conditions = conditions[:, frame_index].flatten(0, 1)

        # Sampling is seeded, so that the same units always give the same audio.
        classes = self.generate(fold_conditions, torch.Generator().manual_seed(0))
        folds = torchaudio.functional.mu_law_decoding(classes, CLASSES).unflatten(0, (batch, -1))  # (B, N, samples)
        return join(folds[..., WARM_UP * HOP :])[:, : frames * HOP]


def join(folds: Tensor) -> Tensor:
    """Cross-fades folds (B, N, samples) that overlap by `FADE` frames into one signal for each example.

    The folds were sampled independently and differ in phase, so the cross-fade is equal-power rather than linear.
    """
    overlap = FADE * HOP
    angles = (torch.arange(overlap, device=folds.device) + 0.5) / overlap * math.pi / 2
    fading_in = folds[:, 1:, :overlap] * angles.sin()
    fading_out = folds[:, :-1, -overlap:] * angles.cos()
    joined = folds[..., :-overlap].clone()
    joined[:, 1:, :overlap] = fading_in + fading_out
    return joined.flatten(1)
