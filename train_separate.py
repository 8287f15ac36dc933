"""Music source separation: learns to split songs into stems, which are named by the training files.

    accelerate launch train_separate.py --dataset demo --max_minutes 2 --output_dir runs/demo_stems
    accelerate launch train_separate.py --dataset SONGS --max_minutes 10 --output_dir runs/small
    accelerate launch train_separate.py --preset paper --dataset MUSDB --test_dataset MUSDB --output_dir runs/paper
    accelerate launch train_separate.py --init_from htdemucs --dataset SONGS --sources vocals --output_dir runs/tuned

`small` is a band-split masking network, `paper` is Hybrid Demucs v3, and `htdemucs` is Hybrid Transformer Demucs.
See docs/separate.md for the task, and docs/code.md for what each `run.*` call does.
"""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, cast

import numpy as np
import torch
from torch import Tensor, nn

from common import checkpoint, data, launch, metrics
from common.audio import SILENCE_RMS, Sound, write
from common.checkpoint import MAX_BITS
from common.data import Example, Examples, Item
from common.errors import plain_errors, require, warn
from common.flags import require_positive, warn_if_set, without_flag
from common.metrics import Scores
from common.optim import EMA, make_optimizer, using_weights
from common.run import Run, state
from models.bandsplit import BandSplit, BandSplitConfig
from models.hdemucs import HybridDemucs, HybridDemucsConfig
from models.htdemucs import HTDemucs, HTDemucsConfig
from tasks import parse
from tasks.alignment import reject_unequal_lengths
from tasks.separate import merging, validation
from tasks.separate.augment import AugmentArgs, augment
from tasks.separate.data import check_mixture, mark_musdb_validation, require_stems
from tasks.separate.inference import Separator
from tasks.separate.quantise import Quantiser
from tasks.separate.scoring import museval_medians, museval_scores, stem_scores
from tasks.separate.svd import svd_penalty

TASK = "separate"
SILENT = 0.02  # a stem under this fraction of its song's RMS counts as silent
# A "source" is a stem, except in `item.source`, which is the --dataset entry that a song came from.
# Axes: B batch, S sources, C channels, T samples.
LossFn = Callable[[Tensor, Tensor, str], Tensor]  # (estimated stems, true stems, --loss) to a loss for each source


@dataclass
class Args(AugmentArgs):
    """Music source separation. The defaults shown are those of the chosen preset."""

    objective: LossFn = without_flag()
    # Stems to learn. drums+bass is the sum of those two, no_vocals is the sum of all but that one, and a single name
    # is learned against all the others (default: all that the files name).
    sources: list[str] = field(default_factory=list)
    redraw_silence: int = 0  # try this many times to replace a silent stem by one from another song of its data set
    loss: Literal["l1", "mse", "rmse"] = "l1"  # waveform loss: l1, mse, or rmse (the root of each stem's MSE)
    source_weights: list[str] = field(default_factory=list)  # loss weights, such as vocals=2; the others weigh 1
    ema: tuple[float, ...] = ()  # decay of each EMA of the weights that is updated at every step
    slow_ema: tuple[float, ...] = ()  # decay of each EMA of the weights that is kept on the CPU and seldom updated
    slow_ema_every: int = 4800  # update the --slow_ema averages every N optimiser steps
    svd_penalty: float = 0.0  # weight of the penalty on each large weight matrix's squared top singular value
    svd_method: Literal["lowrank", "power"] = "lowrank"  # lowrank (randomised SVD) or power (power iteration)
    svd_share: float = 1.0  # probability of applying the SVD penalty in a step; its weight is rescaled to match
    svd_min_mb: float = 1.0  # tensors under this size in MB are exempt from the SVD penalty
    svd_convolutions_only: bool = False  # apply the SVD penalty only to convolutions
    diffq: float = 0.0  # DiffQ's penalty per MB of model size; above 0, bit widths are learned (try 1e-4 or 3e-4)
    diffq_rate: float = 1e-3  # learning rate of DiffQ's bit widths
    quantise_bits: int = 0  # quantisation-aware training at this fixed bit width, instead of DiffQ; 0 is off
    quantise_min_mb: float = 0.2  # tensors under this size in MB are not quantised
    best_by: Literal["nsdr", "loss"] = "nsdr"  # validation score that chooses the best model: nsdr or loss
    valid_seconds: float | None = None  # validate on this many seconds from the start of each song (default: all)
    train_on_valid: bool = False  # train on the validation songs too, for a final run
    diverged_loss: tuple[float, ...] = ()  # stop if the validation loss is above one of these limits
    diverged_after: tuple[int, ...] = ()  # step from which each --diverged_loss limit applies
    test_dataset: list[str] = field(default_factory=list)  # songs that are scored, but never used to choose a model
    test_every: int = 96_000  # score --test_dataset every N optimiser steps, and at the end
    test_weights: Literal["best", "latest"] = "best"  # weights that are scored on --test_dataset: best or latest
    museval: bool = False  # add museval's SDR to the last test
    save_stems: bool = False  # write the last test's stems into the run folder
    init_optimizer: bool = False  # also take the optimiser's state from the --init_from run
    one_batch: bool = False  # repeat the first batch, to check that the model can overfit it
    # hold out validation audio from every --dataset entry, even from one with few songs
    valid_each_dataset: bool = False

    def validation_flags(self) -> list[str]:
        loss_flags = ["loss", "source_weights"] if self.best_by == "loss" else []
        return super().validation_flags() + loss_flags

    def check(self) -> None:
        super().check()
        require_positive(self, "slow_ema_every", "svd_share", "valid_seconds", "test_every")
        require(max([self.svd_share, *self.ema, *self.slow_ema]) <= 1, "--svd_share and decays cannot exceed 1")
        require(not (self.diffq and self.quantise_bits), "choose one of --diffq and --quantise_bits")
        require(self.quantise_bits <= MAX_BITS, f"--quantise_bits is at most {MAX_BITS}")
        require(len(self.diverged_loss) == len(self.diverged_after), "give a --diverged_after for each --diverged_loss")
        if self.test_dataset and self.test_weights == "best":
            message = "--test_every cannot be under --eval_every, which finds the best weights to test"
            require(self.test_every >= self.eval_every, message)
        require(self.init_from or not self.init_optimizer, "--init_optimizer needs --init_from")
        if not self.test_dataset:
            warn_if_set(self, "without --test_dataset", "museval", "save_stems")


def song_level(item: Item) -> float:
    """The mixture's RMS, taking the stems as uncorrelated. It is the same with or without a mixture file."""
    stem_levels = [clip.std for role, clip in item.parts.items() if role != "mixture"]
    return max(math.hypot(*stem_levels), SILENCE_RMS)


def song_example(item: Item, rng: np.random.Generator, songs: list[Item], args: Args) -> Example:
    """A random crop of a song's stems, (S, C, T), divided by the song's RMS. `augment` shortens it to a segment."""

    def random_crop(song: Item, names: Sequence[str]) -> np.ndarray:
        start = int(rng.integers(max(data.length(song) - args.loaded_samples, 0) + 1))
        stems = np.stack([song.parts[name].read(start, args.loaded_samples) for name in names])
        stems /= song_level(song)
        return stems

    stems = random_crop(item, args.model.sources)
    for index, name in enumerate(args.model.sources):
        for _ in range(args.redraw_silence):
            if stems[index, :, ::16].std() < SILENT:  # every 16th sample is enough to tell
                same_dataset = [song for song in songs if song.source == item.source]
                other_song = same_dataset[rng.integers(len(same_dataset))]
                stems[index] = random_crop(other_song, [name])[0]
    return {"stems": stems}


def load_data(args: Args) -> tuple[data.Data, list[Item]]:
    """The training and validation songs, and the test songs. It also sets `args.model.sources` from the files."""
    rate = args.model.sample_rate
    channels = args.model.audio_channels
    test_songs: list[Item] = data.find(args.test_dataset, "songs", args, "test")

    def before_decoding(items: list[Item]) -> None:
        wanted = merging.with_complement(args.sources)
        merging.merge_stems(items + test_songs, wanted)
        names = require_stems(items, wanted)
        if not args.init_from or set(names) != set(args.model.sources):  # else keep the checkpoint's order
            args.model = replace(args.model, sources=tuple(names))
        if not args.valid_dataset:
            mark_musdb_validation(items)
        require_stems(test_songs, names)

    # `join` trains on the validation songs too.
    check = reject_unequal_lengths
    load = partial(data.load, prepare=before_decoding, check=check, cut=check_mixture)
    songs = load(args, "songs", rate, channels, join=args.train_on_valid, test=test_songs)
    if args.valid_each_dataset and not args.valid_dataset and not args.train_on_valid:
        validation.hold_out_from_each_dataset(songs, args.valid_share)
    if test_songs:
        test_songs = data.cache_items(test_songs, "Test data", rate, channels, check)
        test_songs = [checked for song in test_songs for checked in check_mixture(song)]
    return songs, test_songs


def source_weights(args: Args) -> Tensor:
    """Each source's weight in the loss, (S,), from --source_weights. They sum to 1."""
    weights = dict.fromkeys(args.model.sources, 1.0)
    for pair in args.source_weights:
        name, _, value = pair.partition("=")
        is_valid = name in weights and value.replace(".", "", 1).isdecimal()
        require(is_valid, f"--source_weights takes NAME=NUMBER for {', '.join(weights)}, not {name}={value}")
        weights[name] = float(value)
    require(any(weights.values()), "--source_weights cannot all be zero")
    return torch.tensor(list(weights.values())) / sum(weights.values())


def source_errors(estimate: Tensor, stems: Tensor, kind: str) -> Tensor:
    """The waveform loss of each source, (S,), from estimated and true stems (B, S, C, T)."""
    difference = estimate.float() - stems
    if kind == "l1":
        return difference.abs().mean((2, 3)).mean(0)
    mse = difference.square().mean((2, 3))
    return (mse + 1e-5).sqrt().mean(0) if kind == "rmse" else mse.mean(0)


def sampled_svd_penalty(raw_model: nn.Module, args: Args, step: int, bf16: bool = False) -> Tensor | float:
    """The SVD penalty in a random --svd_share of the steps, else 0. All processes draw the same steps."""
    if random.Random(f"{args.seed} {step}").random() >= args.svd_share:
        return 0.0
    return svd_penalty(raw_model, args.svd_method, args.svd_min_mb, args.svd_convolutions_only, bf16) / args.svd_share


PRESETS = {
    "small": Args(
        network=BandSplit,
        model=BandSplitConfig(
            sample_rate=44100, audio_channels=2, frame_ms=93, bands=8, points=48, width=96, depth=4, local_width=16
        ),
        objective=source_errors,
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
    "paper": Args(  # an epoch of MUSDB is about 4,800 steps at this batch size
        network=HybridDemucs,
        model=HybridDemucsConfig(),
        objective=source_errors,
        max_steps=360 * 4800,
        batch_size=4,
        segment_seconds=8.68,
        optimizer="adam",
        learning_rate=3e-4,
        betas=(0.9, 0.9998),
        warmup_steps=0,
        decay_share=0,
        clip_norm=0,
        ema=(0.9995, 0.9999),
        slow_ema=(0.9, 0.95),
        svd_penalty=1e-5,
        best_by="loss",
        eval_every=4800,
        save_every=2400,
        diverged_loss=(0.25, 0.18),
        diverged_after=(100 * 4800, 180 * 4800),
    ),
}
PRESETS["htdemucs"] = replace(  # the same solver, without what is tuned to Hybrid Demucs
    PRESETS["paper"],
    network=HTDemucs,
    model=HTDemucsConfig(),
    segment_seconds=7.8,
    betas=(0.9, 0.999),
    svd_penalty=0.0,
    diverged_loss=(),
    diverged_after=(),
)


@torch.no_grad()
def validate(raw_model: Separator, items: list[Item], args: Args) -> tuple[Scores, dict[str, Sound]]:
    """Mean nSDR and loss over the songs, and excerpts for the report."""
    sources = raw_model.config.sources

    def score(item: Item) -> tuple[str, Scores]:
        _, stems, estimate = validation.separate_track(raw_model, item, overlap=0)
        scores = validation.audible_stem_scores(sources, stems, estimate)
        rms = song_level(item)  # the loss is taken at the level of the training examples
        errors = args.objective(torch.from_numpy(estimate / rms)[None], torch.from_numpy(stems / rms)[None], args.loss)
        scores["loss"] = float(errors @ source_weights(args))
        scores |= {f"loss_{name}": error for name, error in zip(sources, errors.tolist(), strict=True)}
        return item.source, scores

    raw_model.eval()
    scores = validation.means_by_dataset(items, metrics.gather_scores(items, score))
    if args.svd_penalty:
        penalty = svd_penalty(cast(nn.Module, raw_model), "exact", args.svd_min_mb, args.svd_convolutions_only)
        scores["svd_penalty"] = penalty.item()
    samples = validation.sample_stems(raw_model, items)
    raw_model.train()
    return scores, samples


def validate_and_keep_best(run: Run, items: list[Item], emas: dict[str, EMA], quantiser: Quantiser | None) -> float:
    """Validates the current weights and each EMA, any of which may become best/. Returns the lowest loss."""
    args: Args = run.args
    candidates: dict[str, dict[str, Tensor]] = {"raw": {}}  # the weights to swap in, by name
    candidates |= {name: ema.weights for name, ema in emas.items() if ema.count}
    lowest_loss = math.inf
    for name, weights in candidates.items():
        with using_weights(run.model, weights), using_weights(run.model, quantiser.rounded() if quantiser else {}):
            scores, samples = validate(run.model, items, args)
            samples |= run.previews(partial(validation.separate_preview, run.model))
            run.keep_best(scores, samples, by=args.best_by, lowest=args.best_by == "loss", weights=name)
        lowest_loss = min(lowest_loss, scores["loss"])
    return lowest_loss


def score_test_songs(raw_model: Separator, items: list[Item], args: Args, final: bool) -> Scores:
    """Mean scores on --test_dataset. The `final` test may add museval's SDR and save the stems."""
    sources = raw_model.config.sources
    rate = raw_model.config.sample_rate

    def score(item: Item) -> Scores:
        _, stems, estimate = validation.separate_track(raw_model, item, overlap=0.25)
        scores = stem_scores(sources, stems, estimate)
        if final and args.museval:
            scores |= museval_scores(sources, stems, estimate, rate)
        if final and args.save_stems:
            paths = [args.output_dir / "test" / item.name / f"{name}.wav" for name in sources]
            write(paths, Sound.of(np.concatenate(estimate), rate))
        return scores

    weights = checkpoint.read_weights(str(args.output_dir / "best")) if args.test_weights == "best" else {}
    with using_weights(raw_model.eval(), weights):
        rows = metrics.gather_scores(items, score)
    raw_model.train()
    return metrics.mean_scores(rows) | museval_medians(rows)


def warn_of_unused_parameters(raw_model: nn.Module) -> None:
    unused = [name for name, weight in raw_model.named_parameters() if weight.requires_grad and weight.grad is None]
    if unused:
        warn(f"no gradient reaches {', '.join(unused)}")


def main(args: Args) -> None:
    accelerator = launch.start(args)
    if isinstance(args.model, HTDemucsConfig):  # it knows only the training length, so inference uses it too
        args.model = replace(args.model, chunk_samples=args.segment_samples)

    # Data. --balance evens out the data sets, not the songs.
    songs, test_songs = load_data(args)
    make_example = partial(song_example, songs=songs.train, args=args)
    examples = Examples(songs.train, make_example, args, group_of=lambda item: item.source)
    valid_songs = data.first_seconds(songs.valid, args.valid_seconds) if args.valid_seconds else songs.valid
    sources = args.model.sources
    loss_weights = source_weights(args).to(accelerator.device)
    baseline = validation.baseline_scores(valid_songs, sources)

    # Model, with an output for each source in the data.
    raw_model = checkpoint.build(args.network, args.model)
    if args.init_from:
        accelerator.print(merging.transfer_sources(raw_model, args.init_from))
    groups: list[dict[str, Any]] = [{"params": list(raw_model.parameters())}]
    extra_state: dict[str, Any] = {}  # saved in each checkpoint, beside the model and the optimiser

    # Optional quantisation-aware training. The quantiser wraps the model, and DiffQ learns its bit widths.
    quantiser = None
    if args.diffq or args.quantise_bits:
        quantiser = Quantiser(raw_model, args.quantise_bits, args.quantise_min_mb)
        require(quantiser.large, "no tensor is large enough to quantise: lower --quantise_min_mb")
        if args.diffq:
            rate_factor = args.diffq_rate / args.learning_rate
            groups.append({"params": list(quantiser.logits), "rate_factor": rate_factor, "weight_decay": 0})
            extra_state["bit_widths"] = quantiser.logits

    # Call `model` for the forward pass, since it synchronises gradients between processes.
    # `raw_model` is only for attributes and for methods other than `forward`.
    model, optimizer = accelerator.prepare(quantiser or raw_model, make_optimizer(args, *groups))
    if args.init_from and args.init_optimizer:
        state.warm_start_optimizer(args.init_from, optimizer)
    emas = {f"ema_{decay}": EMA(raw_model, decay) for decay in args.ema}
    emas |= {f"slow_ema_{decay}": EMA(raw_model, decay, args.slow_ema_every, "cpu") for decay in args.slow_ema}
    extra_state |= emas
    export = quantiser.packed if quantiser else None  # gives the tensors for best/ and last/
    # If --output_dir has a checkpoint, this restores the model and whatever is passed by keyword.
    run = Run(accelerator, args, TASK, songs, raw_model, baseline, export, optimizer=optimizer, **extra_state)

    if run.starts_fine_tuning:  # --init_from: record the scores before any fine-tuning
        validate_and_keep_best(run, valid_songs, emas, quantiser)

    for batch in run.batches(examples, repeat=args.one_batch):  # resumes in place, and ends at the budget or on Ctrl-C
        stems = augment(batch["stems"], args)  # (B, S, C, T)
        with accelerator.accumulate(model):
            estimate = model(stems.sum(1))
            errors = args.objective(estimate, stems, args.loss)  # (S,)
            loss = errors @ loss_weights
            run.log(loss=loss, **{f"loss_{name}": error for name, error in zip(sources, errors, strict=True)})
            if args.svd_penalty:
                penalty = sampled_svd_penalty(raw_model, args, run.step, bf16=accelerator.mixed_precision == "bf16")
                loss = loss + args.svd_penalty * penalty
                run.log(svd_penalty=penalty)
            if quantiser:
                megabytes = quantiser.megabytes()
                loss = loss + args.diffq * megabytes
                run.log(megabytes=megabytes)
            accelerator.backward(loss)
        if not accelerator.sync_gradients:  # gradients are still accumulating
            continue

        if run.step == 0:
            warn_of_unused_parameters(raw_model)
        run.set_rate(optimizer)  # the learning-rate schedule
        grad_norm = accelerator.clip_grad_norm_(model.parameters(), args.clip_norm or math.inf)
        if run.advance(grad_norm):  # counts the step; false if the gradient is not finite
            optimizer.step()
        optimizer.zero_grad()
        for ema in emas.values():
            ema.update(run.step)

        if run.due(args.eval_every):
            valid_loss = validate_and_keep_best(run, valid_songs, emas, quantiser)
            for limit, first_step in zip(args.diverged_loss, args.diverged_after, strict=True):
                if run.step >= first_step and valid_loss > limit:
                    run.stop(f"the run diverged, with a validation loss of {valid_loss:.3g} against a limit of {limit}")
        if test_songs and run.due(args.test_every):
            accelerator.wait_for_everyone()  # until the main process has written best/
            with using_weights(raw_model, quantiser.rounded() if quantiser else {}):
                run.record("test", score_test_songs(raw_model, test_songs, args, final=run.done))
        run.save_if_due()
    run.finish()


if __name__ == "__main__":
    with plain_errors():
        main(parse(TASK, PRESETS, __doc__))
