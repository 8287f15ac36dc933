"""Music source separation: learns to split songs into stems, which are named by the training files.

    python train_separate.py --dataset demo --max_minutes 2 --output_dir runs/demo_stems
    python train_separate.py --dataset SONGS --max_minutes 10 --output_dir runs/small
    python train_separate.py --preset paper --dataset MUSDB --test_dataset MUSDB --output_dir runs/paper
    python train_separate.py --init_from htdemucs --dataset SONGS --sources vocals --output_dir runs/tuned

`small` is a band-split masking network, `paper` is Hybrid Demucs v3, and `htdemucs` is Hybrid Transformer Demucs.
A preset is a network, a loss and defaults, and nothing else below depends on which one is chosen.
Axes: B batch, S sources (the stems to learn), C channels, T samples.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from common import checkpoint, data, launch, metrics
from common.args import require_positive
from common.errors import plain_errors, require, warn
from common.optim import EMA, make_optimizer, using_weights
from common.run import Run
from models import bandsplit, hdemucs, htdemucs
from tasks import parse, separate

TASK = "separate"
SILENT = 0.02  # a stem under this fraction of its song's RMS counts as silent


# The base class has the flags of the data, augmentation, SVD penalty, DiffQ and test set.
@dataclass(kw_only=True)
class Args(separate.SolverArgs):
    """Music source separation. The defaults shown are those of the chosen preset."""

    redraw_silence: int = 0  # try this many times to replace a silent stem by one from another song of its data set
    loss: Literal["l1", "mse", "rmse"] = "l1"  # waveform loss: l1, mse, or rmse (the root of each stem's MSE)
    ema: tuple[float, ...] = ()  # decay of each EMA of the weights that is updated at every step
    slow_ema: tuple[float, ...] = ()  # decay of each EMA of the weights that is kept on the CPU and seldom updated
    slow_ema_every: int = 4800  # update the --slow_ema averages every N optimiser steps
    best_by: Literal["nsdr", "loss"] = "nsdr"  # validation score that chooses the best model: nsdr or loss
    valid_seconds: float | None = None  # validate on this many seconds from the start of each song (default: all)
    diverged_loss: tuple[float, ...] = ()  # stop if the validation loss is above one of these limits
    diverged_after: tuple[int, ...] = ()  # step from which each --diverged_loss limit applies
    init_optimizer: bool = False  # also take the optimiser's state from the --init_from run
    one_batch: bool = False  # repeat the first batch, to check that the model can overfit it

    def validation_flags(self) -> list[str]:
        loss_flags = ["loss", "source_weights"] if self.best_by == "loss" else []
        return super().validation_flags() + loss_flags

    def check(self) -> None:
        super().check()
        require_positive(self, "slow_ema_every", "valid_seconds")
        require(all(decay <= 1 for decay in self.ema + self.slow_ema), "--ema and --slow_ema decays cannot exceed 1")
        require(len(self.diverged_loss) == len(self.diverged_after), "give a --diverged_after for each --diverged_loss")
        require(self.init_from or not self.init_optimizer, "--init_optimizer needs --init_from")


def song_example(item: data.Item, rng: np.random.Generator, songs: list[data.Item], args: Args) -> data.Example:
    """A random crop of a song's stems, (S, C, T), divided by the song's RMS. Augmentation makes it shorter."""

    def random_crop(song: data.Item, names: Sequence[str]) -> np.ndarray:
        start = int(rng.integers(max(data.length(song) - args.loaded_samples, 0) + 1))
        stems = np.stack([song.parts[name].read(start, args.loaded_samples) for name in names])
        stems /= separate.song_level(song)
        return stems

    stems = random_crop(item, args.model.sources)
    for index, name in enumerate(args.model.sources):
        for _ in range(args.redraw_silence):
            if stems[index, :, ::16].std() < SILENT:  # every 16th sample is enough to tell
                same_dataset = [song for song in songs if song.source == item.source]
                other_song = same_dataset[rng.integers(len(same_dataset))]
                stems[index] = random_crop(other_song, [name])[0]
    return {"stems": stems}


def waveform_loss(model: Callable[[Tensor], Tensor], batch: data.Batch, args: Args) -> dict[str, Tensor]:
    """`loss`, which is what is minimised, and the error of each source, which is only logged."""
    stems = batch["stems"]  # (B, S, C, T)
    difference = model(stems.sum(1)).float() - stems
    errors = difference.abs() if args.loss == "l1" else difference.square()
    errors = errors.mean((2, 3))  # (B, S)
    if args.loss == "rmse":
        errors = (errors + 1e-5).sqrt()
    errors = errors.mean(0)  # (S,)
    loss = errors @ args.loss_weights().to(errors.device, non_blocking=True)
    return {"loss": loss} | {f"loss_{name}": error for name, error in zip(args.model.sources, errors, strict=True)}


# A network of your own is built as `Class(config)`, with `config` annotated as a dataclass whose fields become flags.
# It keeps that as `self.config`, and infer.py finds it by `--network_file FILE.py`. It also has:
#   config.sample_rate, config.audio_channels, and config.sources, which is set from the data
#   audio_channels   the number of channels that it takes at once
#   chunk_seconds    the length of the pieces into which inference cuts a long recording
#   infer(wave)      a mixture (B, C, T) to its stems (B, S, C, T), for any T, as `forward` does for the loss
PRESETS = {
    "small": Args(
        network=bandsplit.BandSplit,
        model=bandsplit.BandSplitConfig(
            sample_rate=44100, audio_channels=2, frame_ms=93, bands=8, points=48, width=96, depth=4, local_width=16
        ),
        objective=waveform_loss,
        loss="mse",
        max_steps=10_000,
        batch_size=4,
        segment_seconds=65_536 / 44_100,
        learning_rate=3e-3,
        weight_decay=0.1,
        balance=0.5,
        repitch_share=0,
        shift_seconds=0,
        stem_speed=0.12,
        widen_share=0.6,
        even_stems=0.8,
        redraw_silence=3,
        gain=(0.3, 1.4),
        ema=(0.999,),
    ),
    "paper": Args(  # an epoch of MUSDB is about 300 steps at the published batch of 64
        network=hdemucs.HybridDemucs,
        model=hdemucs.HybridDemucsConfig(chunk_seconds=44.0),
        objective=waveform_loss,
        max_steps=600 * 300,
        batch_size=4,
        gradient_accumulation_steps=16,
        segment_seconds=8.68,
        optimizer="adam",
        learning_rate=3e-4,
        betas=(0.9, 0.9998),
        warmup_steps=0,
        decay_share=0,
        clip_norm=0,
        auto_bf16=False,
        ema=(0.9995, 0.9999),
        slow_ema=(0.9, 0.95),
        slow_ema_every=300,
        svd_penalty=1e-5,
        best_by="loss",
        eval_every=300,
        save_every=150,
        test_every=20 * 300,
        diverged_loss=(0.25, 0.18),
        diverged_after=(100 * 300, 180 * 300),
    ),
}
PRESETS["htdemucs"] = replace(  # the same solver without what is tuned to Hybrid Demucs, at a batch for fine-tuning
    PRESETS["paper"],
    network=htdemucs.HTDemucs,
    model=htdemucs.HTDemucsConfig(),
    max_steps=360 * 4800,  # an epoch of MUSDB is about 4,800 steps at a batch of 4
    gradient_accumulation_steps=1,
    segment_seconds=7.8,
    betas=(0.9, 0.999),
    auto_bf16=True,
    slow_ema_every=4800,
    eval_every=4800,
    save_every=2400,
    test_every=20 * 4800,
    svd_penalty=0.0,
    diverged_loss=(),
    diverged_after=(),
)


def with_weighted_nsdr(scores: metrics.Scores, args: Args) -> metrics.Scores:
    """If the mean nSDR chooses the best model, weights it by --source_weights, as the loss is."""
    if args.best_by != "nsdr" or not args.source_weights:
        return scores
    by_source = torch.tensor([scores[f"nsdr_{name}"] for name in args.model.sources])
    weights = args.loss_weights() * by_source.isfinite()  # a silent source has no score
    return scores | {"nsdr": float(by_source.nan_to_num() @ weights / weights.sum())}


@torch.no_grad()
def validate(
    run: Run, songs: list[data.Item], emas: dict[str, EMA], quantiser: separate.Quantiser | None, args: Args
) -> float:
    """Validates the current weights and each EMA, any of which may become best/. Returns the lowest loss."""

    def losses(estimate: Tensor, stems: Tensor) -> dict[str, Tensor]:
        """The training loss of a whole song, which inference has already separated."""
        return args.objective(lambda mixture: estimate, {"stems": stems}, args)

    if args.train_on_valid and run.is_main:  # scores on training songs cannot rank the steps, so the latest wins
        run.models.best = {}
    raw_model = run.model.eval()
    candidates: dict[str, dict[str, Tensor]] = {"raw": {}}  # the weights to swap in, by name
    candidates |= {name: ema.weights for name, ema in emas.items() if ema.count}
    lowest_loss = math.inf
    for name, weights in candidates.items():
        with using_weights(raw_model, weights), separate.quantised(raw_model, quantiser):
            scores = with_weighted_nsdr(separate.score_songs(raw_model, songs, losses), args)  # over all processes
            if args.svd_penalty:
                scores["svd_penalty"] = args.exact_svd_penalty(raw_model)
            samples = separate.report_samples(run, songs)
            run.keep_best(scores, samples, by=args.best_by, lowest=args.best_by == "loss", weights=name)
        lowest_loss = min(lowest_loss, scores["loss"])
    raw_model.train()
    return lowest_loss


def main(args: Args) -> None:
    accelerator = launch.start(args)
    if hasattr(args.model, "chunk_samples"):  # such a network knows only the training length, so inference uses it too
        args.model = replace(args.model, chunk_samples=args.segment_samples)

    # Data. The files' names set `args.model.sources`. --balance evens out the data sets (`item.source`), not the songs.
    songs, test_songs = separate.load_songs(args)
    make_example = partial(song_example, songs=songs.train, args=args)
    examples = data.Examples(songs.train, make_example, args, group_of=lambda item: item.source)
    valid_songs = data.first_seconds(songs.valid, args.valid_seconds) if args.valid_seconds else songs.valid
    baseline = with_weighted_nsdr(separate.baseline_scores(valid_songs, args.model.sources), args)

    # Model, with an output for each source. --init_from's outputs are matched to them by name.
    raw_model = checkpoint.build(args.network, args.model)
    if args.init_from:
        accelerator.print(separate.transfer_sources(raw_model, args.init_from))
    groups: list[dict[str, Any]] = [{"params": list(raw_model.parameters())}]
    parts: dict[str, Any] = {}  # saved in each checkpoint, beside the model and the optimiser

    # With --diffq or --quantise_bits, a quantiser wraps the model. DiffQ learns its bit widths.
    quantiser = separate.make_quantiser(raw_model, args)
    export = quantiser.packed if quantiser else None  # gives the tensors for best/ and last/
    if quantiser and args.diffq:
        rate_factor = args.diffq_rate / args.learning_rate
        groups.append({"params": list(quantiser.logits), "rate_factor": rate_factor, "weight_decay": 0})
        parts["bit_widths"] = quantiser.logits

    # `model` is for the forward pass, since it synchronises gradients between processes. `raw_model` is for the rest.
    model, optimizer = accelerator.prepare(quantiser or raw_model, make_optimizer(args, *groups))
    if args.init_from and args.init_optimizer:
        separate.warm_start_optimizer(args.init_from, optimizer)
    emas = {f"ema_{decay}": EMA(raw_model, decay) for decay in args.ema}
    emas |= {f"slow_ema_{decay}": EMA(raw_model, decay, args.slow_ema_every, "cpu") for decay in args.slow_ema}
    # If --output_dir has a checkpoint, this restores the model and whatever is passed by keyword.
    run = Run(accelerator, args, TASK, songs, raw_model, baseline, export, optimizer=optimizer, **parts, **emas)
    if run.starts_fine_tuning:  # record the scores that fine-tuning has to beat
        validate(run, valid_songs, emas, quantiser, args)

    for batch in run.batches(examples, repeat=args.one_batch):  # resumes in place, and ends at the budget or on Ctrl-C
        stems = separate.augment_stems(batch["stems"], args)  # on the device; it also remixes the songs
        with accelerator.accumulate(model):
            losses = args.objective(model, batch | {"stems": stems}, args)
            run.log(**losses)  # their means go to metrics.jsonl and TensorBoard
            loss = losses["loss"]
            loss = loss + separate.svd_loss(run)  # zero without --svd_penalty
            loss = loss + separate.size_loss(run, quantiser)  # zero without --diffq
            accelerator.backward(loss)
        if not accelerator.sync_gradients:  # gradients are still accumulating
            continue

        if run.step == 0:
            unused = [name for name, p in raw_model.named_parameters() if p.requires_grad and p.grad is None]
            if unused:
                warn(f"no gradient reaches {', '.join(unused)}")
        run.set_rate(optimizer)  # the learning-rate schedule: warm-up, then constant, then linear decay
        grad_norm = accelerator.clip_grad_norm_(model.parameters(), args.clip_norm or math.inf)
        if run.advance(grad_norm):  # counts the step; false if the gradient is not finite
            optimizer.step()
        optimizer.zero_grad()
        for ema in emas.values():
            ema.update(run.step)

        if run.due(args.eval_every):  # every so many steps, and at the last one
            valid_loss = validate(run, valid_songs, emas, quantiser, args)
            for limit, first_step in zip(args.diverged_loss, args.diverged_after, strict=True):
                if run.step >= first_step and valid_loss > limit:
                    run.stop(f"the run diverged, with a validation loss of {valid_loss:.3g} against a limit of {limit}")
        if test_songs and run.due(args.test_every):
            run.record("test", separate.score_test_songs(run, test_songs, quantiser))  # logged, but chooses nothing
        run.save_if_due()  # writes a checkpoint and last/
    run.finish()  # writes the report, and uploads best/ with --push_to_hub


if __name__ == "__main__":
    with plain_errors():
        main(parse(TASK, PRESETS, __doc__))
