"""Speech units: learns 50 discrete units a second, and to speak them in any of the training voices.

    accelerate launch train_vqvae.py --dataset demo --max_minutes 2 --output_dir runs/demo_units
    accelerate launch train_vqvae.py --dataset SPEAKERS --max_minutes 10 --output_dir runs/small
    accelerate launch train_vqvae.py --preset paper --dataset ZEROSPEECH --output_dir runs/paper

`small` has finite scalar quantisation (FSQ), and a non-autoregressive decoder that drives a source-filter synthesiser.
`small_v1` predicts spectrograms instead, with no pitch. `paper` is the ZeroSpeech 2020 VQ-VAE.
See docs/vqvae.md for the task, and docs/code.md for a walk through this script.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor, nn

from common import checkpoint, data, launch, metrics
from common.audio import Sound
from common.data import Batch, Example, Examples, Item
from common.errors import plain_errors, require
from common.flags import TrainArgs, require_positive, warn_if_set, without_flag
from common.metrics import Scores
from common.optim import make_optimizer
from common.run import MAX_SAMPLE_VOICES, SAMPLE_SECONDS, Run
from models.fsq import FsqUnits, FsqUnitsConfig
from models.pitched_units import FRAME_SIZES, PitchedUnits, PitchedUnitsConfig, sounding, voiced
from models.vqvae import CLASSES, HOP, VQVAE, VQVAEConfig, mu_law
from tasks import parse
from tasks.inference import device_of
from tasks.vqvae.data import FrameCache, store_mean_pitches
from tasks.vqvae.inference import UnitModel, convert
from tasks.vqvae.scoring import unit_statistics

TASK = "vqvae"
# Axes: B batch, T samples, N frames, F frequency bins, P points of an envelope, U units.
# (model, raw_model, batch, args) to the named losses, of which "loss" is the total, and the unit ids (B, U).
LossFn = Callable[[Any, Any, Batch, "Args"], tuple[dict[str, Tensor], Tensor]]


@dataclass
class Args(TrainArgs):
    """Speech units. The defaults shown are those of the chosen preset."""

    objective: LossFn = without_flag()
    halve_at: tuple[int, ...] = ()  # steps at which the learning rate is halved
    commitment: float = 0.25  # weight of the VQ commitment loss (paper only)
    decoded_frames: int = 0  # train the decoder on only this many 10 ms frames of each segment; 0 uses all (paper only)
    valid_seconds: float = 10.0  # validate on this many seconds from the start of each file
    # weight of the intonation loss; more spends more of the units' bits on pitch, and fewer on the words (small only)
    pitch_weight: float = field(default=1.0, kw_only=True)

    def validation_flags(self) -> list[str]:
        return [*super().validation_flags(), "commitment", "pitch_weight"]  # both weigh the validation loss

    def check(self) -> None:
        super().check()
        require_positive(self, "valid_seconds")
        require(self.segment_samples >= 4 * HOP, "--segment_seconds must hold at least two units")
        circumstance = f"with --preset {self.preset}"
        if self.objective in (frame_losses, spectral_losses):
            warn_if_set(self, circumstance, "commitment", "decoded_frames")
        if self.objective in (spectral_losses, autoregressive_losses):
            warn_if_set(self, circumstance, "pitch_weight")
        if isinstance(self.model, PitchedUnitsConfig):
            warn_if_set(self.model, circumstance, "phase_iterations")
        if self.objective is spectral_losses and self.batch_size == 1 and self.model.tempo:
            # A faster tempo may leave one unit of two, and batch norm needs two values.
            require(self.segment_samples > 4 * HOP, "with --batch_size 1, --segment_seconds must hold three units")


def speech_example(item: Item, rng: np.random.Generator | None, samples: int, args: Args) -> Example:
    """A random crop of whole units, with the context that the network needs. Without `rng` it begins at the start."""
    clip = item.parts["audio"]
    unit_samples = args.network.unit_samples
    margin = args.network.margin
    samples = math.ceil(samples / unit_samples) * unit_samples
    start = clip.random_start(samples, rng) if rng else 0
    wave = clip.read(start - margin, samples + 2 * margin)[0]
    return {
        "wave": wave * args.network.input_gain(clip.std, clip.peak),
        "speaker": args.model.speakers.index(item.group),
    }


def frames_example(
    item: Item, rng: np.random.Generator | None, samples: int, args: Args, cached: FrameCache
) -> Example:
    """As `speech_example`, with the crop's envelopes, pitch and voicing in place of its waveform."""
    units = math.ceil(samples / args.network.unit_samples)
    start = item.parts["audio"].random_start(samples, rng) if rng else 0
    return {
        "frames": cached.read(item, start // HOP, 2 * units),
        "speaker": args.model.speakers.index(item.group),
    }


@cache
def liftered_dct(bands: int, device: torch.device) -> Tensor:
    """The (bands, 24) matrix from log-mel bands to cepstra, with a lifter that plays down level and spectral tilt."""
    dct = torchaudio.functional.create_dct(24, bands, "ortho")
    return (dct * torch.arange(24).clamp(1, 12) / 12).to(device)


def cepstral_losses(error: Tensor) -> dict[str, Tensor]:
    """L1 losses on formants and their movement, from an error (B, N, bands) that level and tilt would dominate."""
    cepstral_error = error @ liftered_dct(error.shape[-1], error.device)
    delta_error = cepstral_error[:, 3:] - cepstral_error[:, :-3]  # empty for a single unit
    return {
        "loss_formants": 4 * cepstral_error.abs().mean(),
        "loss_movement": 3 * delta_error.abs().mean() if delta_error.numel() else error.new_zeros(()),
    }


def frame_losses(
    model: nn.Module, raw_model: PitchedUnits, batch: Batch, args: Args
) -> tuple[dict[str, Tensor], Tensor]:
    """The losses of `small`: errors of the spectral envelope, its cepstra and their deltas, intonation and voicing."""
    predicted, target, ids = model(batch["frames"], batch["speaker"])  # frames (B, N, P + 2) twice, ids (B, U)
    envelope_error, pitch_error, voicing_error = (predicted - target).split(FRAME_SIZES, -1)
    target_envelopes, _, _ = target.split(FRAME_SIZES, -1)
    envelope_error = envelope_error * (0.3 + 0.7 * sounding(target_envelopes))  # few bits should go on pauses
    losses = {
        "loss_envelope": 0.7 * envelope_error.abs().mean(),
        **cepstral_losses(envelope_error),
        "loss_pitch": args.pitch_weight * (pitch_error.abs() * (0.1 + voiced(target))).mean(),
        "loss_voicing": 2 * voicing_error.square().mean(),
    }
    total = torch.stack(list(losses.values())).sum()
    return {"loss": total, **losses}, ids


def spectral_losses(
    model: nn.Module, raw_model: FsqUnits, batch: Batch, args: Args
) -> tuple[dict[str, Tensor], Tensor]:
    """The losses of `small_v1`: L1 errors of the log spectrum, the log-mel spectrum, the cepstra and their deltas."""
    predicted, target, ids = model(batch["wave"], batch["speaker"])  # log magnitudes (B, N, F) twice, ids (B, U)
    bin_weights = 1 / (torch.linspace(0, 8, target.shape[-1], device=target.device) + 1)  # low bins carry the words
    linear_loss = ((predicted - target).abs() * bin_weights).mean() / bin_weights.mean()
    mel_error = raw_model.log_mel(predicted) - raw_model.log_mel(target)
    formant_losses = cepstral_losses(mel_error)
    losses = {"loss_linear": linear_loss, "loss_mel": mel_error.abs().mean(), **formant_losses}
    total = torch.stack(list(losses.values())).sum()
    return {"loss": total, **losses}, ids


def autoregressive_losses(
    model: nn.Module, raw_model: VQVAE, batch: Batch, args: Args
) -> tuple[dict[str, Tensor], Tensor]:
    """The losses of `paper`: the cross-entropy of each next mu-law sample, and the VQ commitment loss."""
    frames = (batch["wave"].shape[1] - 2 * raw_model.margin) // HOP
    decoded_frames = frames
    if raw_model.training and args.decoded_frames:
        decoded_frames = min(args.decoded_frames, frames)
    first = int(torch.randint(frames - decoded_frames + 1, ()))
    span = slice(first, first + decoded_frames)

    logits, targets, commitment_loss, ids = model(batch["wave"], batch["speaker"], span)
    cross_entropy = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
    total = cross_entropy + args.commitment * commitment_loss
    return {"loss": total, "cross_entropy": cross_entropy, "loss_vq": commitment_loss}, ids


PRESETS = {
    "small": Args(
        network=PitchedUnits,
        model=PitchedUnitsConfig(width=128, depth=6, encoder_depth=4, dropout=0.1),
        objective=frame_losses,
        max_steps=20_000,
        batch_size=12,
        segment_seconds=1.92,
        learning_rate=1.2e-2,
        weight_decay=0.2,
        decay_share=0.7,
    ),
    "small_v1": Args(
        network=FsqUnits,
        model=FsqUnitsConfig(),
        objective=spectral_losses,
        max_steps=20_000,
        batch_size=12,
        segment_seconds=1.92,
        learning_rate=3e-3,
        weight_decay=0.2,
        decay_share=0.7,
    ),
    "paper": Args(
        network=VQVAE,
        model=VQVAEConfig(),
        objective=autoregressive_losses,
        max_steps=500_000,
        batch_size=52,
        segment_seconds=0.32,
        optimizer="adam",
        learning_rate=4e-4,
        betas=(0.9, 0.999),
        warmup_steps=0,
        decay_share=0,
        halve_at=(300_000, 400_000),
        eval_every=5000,
        save_every=2500,
        valid_seconds=3,
    ),
}


def perplexity(ids: Tensor, codes: int) -> Tensor:
    """The codebook perplexity of a batch of unit ids. It avoids `bincount`, which would synchronise a GPU."""
    ids = ids.flatten()
    counts = torch.zeros(codes, device=ids.device).index_add_(0, ids, torch.ones_like(ids).float())
    return torch.special.entr(counts / len(ids)).sum().exp()


def previous_sample_baseline(train: list[Item], valid: list[Example], args: Args) -> Scores:
    """The validation cross-entropy of a bigram model of mu-law samples, counted on up to 500 training files."""

    def bigrams(example: Example) -> Tensor:
        classes = mu_law(torch.from_numpy(example["wave"][VQVAE.margin - 1 : -VQVAE.margin]))
        return classes[:-1] * CLASSES + classes[1:]

    counts = torch.full((CLASSES**2,), 0.1, dtype=torch.float64)  # additive smoothing
    stride = len(train) // 500 + 1
    for item in data.first_seconds(train[::stride], 30):
        example = speech_example(item, None, data.length(item), args)
        counts += bigrams(example).bincount(minlength=CLASSES**2)
    log_probabilities = F.normalize(counts.view(CLASSES, CLASSES), p=1).log().flatten()
    return {"cross_entropy": metrics.mean(-log_probabilities[bigrams(example)].mean().item() for example in valid)}


def convert_to_voices(raw_model: UnitModel, speech: Sound) -> dict[str, Sound]:
    """The speech in each of the model's voices, for the report."""
    speakers = raw_model.config.speakers[:MAX_SAMPLE_VOICES]
    return {f"converted to {name}": convert(raw_model, speech, index) for index, name in enumerate(speakers)}


@torch.no_grad()
def validate(
    raw_model: UnitModel, examples: list[Example], sample_item: Item, args: Args
) -> tuple[Scores, dict[str, Sound]]:
    """The mean losses and the codebook's statistics on `examples`, and conversions of `sample_item` for the report."""

    def score(example: Example) -> tuple[Scores, np.ndarray]:
        batch = {name: torch.as_tensor(value, device=device_of(raw_model))[None] for name, value in example.items()}
        losses, ids = args.objective(raw_model, raw_model, batch, args)
        return {name: loss.item() for name, loss in losses.items()}, ids[0].cpu().numpy()

    raw_model.eval()
    results = metrics.gather_scores(examples, score)  # shares the examples among the processes
    mean_losses = metrics.mean_scores([losses for losses, _ in results])
    sequences = [ids for _, ids in results]
    seconds = sum(map(len, sequences)) * raw_model.unit_samples / args.model.sample_rate
    scores = mean_losses | unit_statistics(sequences, raw_model.codes, seconds)

    source = sample_item.parts["audio"].part(0, SAMPLE_SECONDS * args.model.sample_rate).sound()
    samples = {f"source, spoken by {sample_item.group}": source} | convert_to_voices(raw_model, source)
    raw_model.train()
    return scores, samples


def main(args: Args) -> None:
    accelerator = launch.start(args)

    # Data. The model can speak only as its training speakers, so whole speakers are never held out.
    known_speakers = args.model.speakers if args.init_from else ()
    speech = data.load(args, "speech", args.model.sample_rate, new_groups=False, known_speakers=known_speakers)
    valid_items = data.first_seconds(speech.valid, args.valid_seconds)

    # Model, with an embedding for each speaker in the data.
    args.model = replace(args.model, speakers=data.speaker_names(speech, known_speakers, "speakers"))
    raw_model = checkpoint.build(args.network, args.model)
    if args.init_from:
        accelerator.print(checkpoint.transfer(raw_model, args.init_from, "speakers", raw_model.speaker_axes()))

    # Examples. `small` trains on frames that are analysed once, and the other presets on waveforms.
    make_example = partial(speech_example, args=args)
    if isinstance(raw_model, PitchedUnits):
        cached = FrameCache(speech.train + valid_items, args.model.sample_rate)
        store_mean_pitches(raw_model, speech.train, cached)
        make_example = partial(frames_example, args=args, cached=cached)
    examples = Examples(speech.train, partial(make_example, samples=args.segment_samples), args)
    valid_examples = [make_example(item, None, data.length(item)) for item in valid_items]
    baseline = previous_sample_baseline(speech.train, valid_examples, args) if isinstance(raw_model, VQVAE) else {}

    # Call `model` for the forward pass, since it synchronises gradients between processes.
    # `raw_model` is only for attributes and for methods other than `forward`.
    optimizer = make_optimizer(args, {"params": raw_model.parameters()})
    model, optimizer = accelerator.prepare(raw_model, optimizer)
    # If --output_dir has a checkpoint, this restores the model and whatever is passed by keyword.
    run = Run(accelerator, args, TASK, speech, raw_model, baseline, optimizer=optimizer)

    def validate_and_keep_best() -> None:
        scores, samples = validate(raw_model, valid_examples, valid_items[0], args)
        samples |= run.previews(partial(convert_to_voices, raw_model))  # the --preview files
        run.keep_best(scores, samples, by="loss", lowest=True)  # logs the scores, and saves best/ if they improved

    if run.starts_fine_tuning:  # --init_from: record the scores before any fine-tuning
        validate_and_keep_best()

    for batch in run.batches(examples):  # reseeds torch for each batch, and ends at the budget or on Ctrl-C or SIGTERM
        with accelerator.accumulate(model):
            losses, ids = args.objective(model, raw_model, batch, args)  # batch: frames or wave, and speaker
            accelerator.backward(losses["loss"])
        run.log(**losses, perplexity=perplexity(ids, raw_model.codes))  # averaged until the next --log_every
        if not accelerator.sync_gradients:  # gradients are still accumulating
            continue

        halvings = len([step for step in args.halve_at if run.step >= step])
        run.set_rate(optimizer, 0.5**halvings)  # the warm-up, stable, decay schedule, times this factor
        grad_norm = accelerator.clip_grad_norm_(model.parameters(), args.clip_norm or math.inf)
        if run.advance(grad_norm):  # counts the step and writes the log; false if the gradient is not finite
            optimizer.step()
        optimizer.zero_grad()

        if run.due(args.eval_every):  # every so many steps, and at the last one
            validate_and_keep_best()
        run.save_if_due()  # writes a checkpoint and last/
    run.finish()  # writes the report, and uploads best/ with --push_to_hub


if __name__ == "__main__":
    with plain_errors():
        main(parse(TASK, PRESETS, __doc__))
