"""Speech units: learns 50 discrete units a second, and to speak them in any of the training voices.

    python train_vqvae.py --dataset demo --max_minutes 2 --output_dir runs/demo_units
    python train_vqvae.py --dataset SPEAKERS --max_minutes 10 --output_dir runs/small
    python train_vqvae.py --preset paper --dataset ZEROSPEECH --output_dir runs/paper

`small` has finite scalar quantisation (FSQ), and a non-autoregressive decoder that drives a source-filter synthesiser.
`paper` is the ZeroSpeech 2020 VQ-VAE. A preset is a network, its examples, a loss and defaults.
Axes: B batch, T samples, N frames of 10 ms, P points of a spectral envelope, U units.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import checkpoint, data, launch, metrics
from common.args import TrainArgs, require_positive, without_flag
from common.errors import plain_errors, require
from common.optim import make_optimizer
from common.run import Run
from models.fsq import cepstral_distances
from models.pitched_units import FRAME_SIZES, PitchedUnits, PitchedUnitsConfig, sounding, voiced
from models.vqvae import HOP, VQVAE, VQVAEConfig
from tasks import parse, vqvae

TASK = "vqvae"
Losses = dict[str, Tensor]  # weighted terms, each of which is logged under its name
Rng = np.random.Generator | None  # None for a validation example, which begins at the start of its file


@dataclass(kw_only=True)
class Args(TrainArgs):
    """Speech units. The defaults shown are those of the chosen preset."""

    make_example: Callable[..., data.Example] = without_flag()
    pitch_weight: float = 1.0  # weight of the intonation loss; more moves bits from words to pitch (small only)
    commitment: float = 0.25  # weight of the VQ commitment loss (paper only)
    decoded_frames: int = 0  # train the decoder on only this many 10 ms frames of each segment; 0 uses all (paper only)
    halve_at: tuple[int, ...] = ()  # steps at which the learning rate is halved
    valid_seconds: float = 10.0  # validate on this many seconds from the start of each file

    def validation_flags(self) -> list[str]:
        return [*super().validation_flags(), "commitment", "pitch_weight"]  # both weigh the validation loss

    def check(self) -> None:
        super().check()
        require_positive(self, "valid_seconds")
        require(self.segment_samples >= 4 * HOP, "--segment_seconds must hold at least two units")


def frames_example(item: data.Item, rng: Rng, samples: int, frames: vqvae.FrameCache, args: Args) -> data.Example:
    """A random crop's envelopes, pitch and voicing. Draw only from `rng`, so that a resumed run sees the same crops."""
    start = item.parts["audio"].random_start(samples, rng) if rng else 0
    return {"frames": frames.read(item, start, samples), "speaker": args.model.speakers.index(item.group)}


def wave_example(item: data.Item, rng: Rng, samples: int, frames: vqvae.FrameCache, args: Args) -> data.Example:
    """A random crop's waveform, in whole units, with the margins and at the level that the network asks for."""
    samples += -samples % args.network.unit_samples
    start = item.parts["audio"].random_start(samples, rng) if rng else 0
    wave = vqvae.read_wave(args.network, item, start, samples)
    return {"wave": wave, "speaker": args.model.speakers.index(item.group)}


def small_losses(model: nn.Module, batch: data.Batch, args: Args) -> tuple[Losses, Tensor]:
    """Errors of the spectral envelope, its cepstra and their deltas, intonation and voicing, and the unit ids."""
    predicted, target, ids = model(batch["frames"], batch["speaker"])  # frames (B, N, P + 2) twice, ids (B, U)
    envelope_error, pitch_error, voicing_error = (predicted - target).split(FRAME_SIZES, -1)
    target_envelopes, _, _ = target.split(FRAME_SIZES, -1)
    envelope_error = envelope_error * (0.3 + 0.7 * sounding(target_envelopes))  # few bits should go on pauses
    losses = {"loss_envelope": 0.7 * envelope_error.abs().mean()}
    formant_distance, movement_distance = cepstral_distances(envelope_error)
    losses["loss_formants"] = 4 * formant_distance
    losses["loss_movement"] = 3 * movement_distance
    losses["loss_pitch"] = args.pitch_weight * (pitch_error.abs() * (0.1 + voiced(target))).mean()
    losses["loss_voicing"] = 2 * voicing_error.square().mean()
    return losses, ids


def paper_losses(model: nn.Module, batch: data.Batch, args: Args) -> tuple[Losses, Tensor]:
    """The cross-entropy of each next mu-law sample and the VQ commitment loss, and the unit ids."""
    frames = (batch["wave"].shape[1] - 2 * args.network.margin) // HOP
    decoded_frames = frames
    if model.training and args.decoded_frames:
        decoded_frames = min(args.decoded_frames, frames)
    first = int(torch.randint(frames - decoded_frames + 1, ()))
    span = slice(first, first + decoded_frames)

    logits, targets, commitment_loss, ids = model(batch["wave"], batch["speaker"], span)
    cross_entropy = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
    return {"cross_entropy": cross_entropy, "loss_vq": args.commitment * commitment_loss}, ids


# A network of your own is built as `Class(config)`, with `config` annotated as a dataclass whose fields become flags.
# It keeps that as `self.config`, and infer.py finds it by `--network_file FILE.py`. It also has:
#   config.sample_rate, and config.speakers, which is set from the data
#   codes, unit_samples     the size of the codebook, and the samples in a unit
#   margin                  the samples of context on each side of a training example
#   chunk_seconds           the length of the pieces into which inference cuts a long recording
#   input_gain(std, peak)   the gain that brings a recording to its level
#   encode(wave), decode(units, speaker)   from speech (B, T) to unit ids (B, U), and back in that speaker's voice
PRESETS = {
    "small": Args(
        network=PitchedUnits,
        model=PitchedUnitsConfig(width=128, depth=6, encoder_depth=4, dropout=0.1),
        make_example=frames_example,
        objective=small_losses,
        max_steps=20_000,
        batch_size=12,
        segment_seconds=1.92,
        learning_rate=1.2e-2,
        weight_decay=0.2,
        decay_share=0.7,
    ),
    "paper": Args(
        network=VQVAE,
        model=VQVAEConfig(),
        make_example=wave_example,
        objective=paper_losses,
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


@torch.no_grad()
def validate(run: Run, raw_model: vqvae.UnitModel, examples: list[data.Example], args: Args) -> None:
    """Measures the losses and the codebook's use on held-out speech, and keeps the model if it is the best."""

    def score(example: data.Example) -> tuple[metrics.Scores, np.ndarray]:
        batch = {name: torch.as_tensor(value, device=run.accelerator.device)[None] for name, value in example.items()}
        losses, ids = args.objective(raw_model, batch, args)
        losses = {"loss": sum(losses.values()), **losses}
        return {name: loss.item() for name, loss in losses.items()}, ids[0].cpu().numpy()

    raw_model.eval()
    results = metrics.gather_scores(examples, score)  # shares the examples among the processes
    scores = metrics.mean_scores([losses for losses, _ in results])
    scores |= vqvae.unit_statistics(raw_model, [ids for _, ids in results])  # bitrate, perplexity and code usage
    samples = vqvae.report_samples(raw_model, run.data.valid[0], args.valid_seconds)
    samples |= run.previews(partial(vqvae.convert_to_voices, raw_model))  # the --preview files
    raw_model.train()
    run.keep_best(scores, samples, by="loss", lowest=True)  # logs the scores, and saves best/ if they improved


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

    # Examples. The speech is analysed into frames once, and only if something reads them.
    frames = vqvae.FrameCache(speech.train + valid_items, args.model.sample_rate)
    vqvae.store_mean_pitches(raw_model, speech.train, frames)  # if the network has a `mean_pitch`
    make_example = partial(args.make_example, frames=frames, args=args)
    examples = data.Examples(speech.train, partial(make_example, samples=args.segment_samples), args)
    valid_examples = [make_example(item, None, data.length(item)) for item in valid_items]
    baseline = vqvae.bigram_baseline(raw_model, speech.train, valid_items)  # if the network predicts samples

    # The prepared `model` synchronises gradients between processes. `raw_model` is for everything else.
    model, optimizer = accelerator.prepare(raw_model, make_optimizer(args, {"params": raw_model.parameters()}))
    # If --output_dir has a checkpoint, this restores the model and whatever is passed by keyword.
    run = Run(accelerator, args, TASK, speech, raw_model, baseline, optimizer=optimizer)
    if run.starts_fine_tuning:  # record the scores that fine-tuning has to beat
        validate(run, raw_model, valid_examples, args)

    for batch in run.batches(examples):  # resumes in place, and ends at the budget or on Ctrl-C or SIGTERM
        with accelerator.accumulate(model):
            losses, ids = args.objective(model, batch, args)
            loss = torch.stack(list(losses.values())).sum()
            accelerator.backward(loss)
        run.log(loss=loss, **losses, perplexity=vqvae.perplexity(ids, raw_model.codes))  # averaged over --log_every
        if not accelerator.sync_gradients:  # gradients are still accumulating
            continue

        halvings = len([step for step in args.halve_at if run.step >= step])
        run.set_rate(optimizer, 0.5**halvings)  # the warm-up, stable, decay schedule, times this factor
        grad_norm = accelerator.clip_grad_norm_(model.parameters(), args.clip_norm or math.inf)
        if run.advance(grad_norm):  # counts the step and writes the log; false if the gradient is not finite
            optimizer.step()
        optimizer.zero_grad()

        if run.due(args.eval_every):  # every so many steps, and at the last one
            validate(run, raw_model, valid_examples, args)
        run.save_if_due()  # writes a checkpoint and last/
    run.finish()  # writes the report, and uploads best/ with --push_to_hub


if __name__ == "__main__":
    with plain_errors():
        main(parse(TASK, PRESETS, __doc__))
