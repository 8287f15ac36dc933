"""Music source separation: learns to split songs into the stems that name their files.

    accelerate launch train_separate.py --dataset demo --max_minutes 2 --output_dir runs/demo_stems
    accelerate launch train_separate.py --dataset SONGS --max_minutes 10 --output_dir runs/small
    accelerate launch train_separate.py --preset paper --dataset MUSDB --test_dataset MUSDB --output_dir runs/paper

`small` is a band-split masker and `paper` is Hybrid Demucs v3. See docs/separate.md.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
import torchaudio
from torch import Tensor

from common import checkpoint, data, launch, metrics
from common.audio import SILENCE_RMS, Sound, write
from common.data import Example, Examples, Item, find, reject_unequal_lengths
from common.errors import plain_errors, require, warn
from common.flags import parse, require_positive
from common.metrics import Scores
from common.optim import EMA, make_optimizer, using_weights
from common.packing import MAX_BITS
from common.run import Run, state
from models.bandsplit import BandSplit, BandSplitConfig
from models.hdemucs import BUNDLES, HybridDemucs, HybridDemucsConfig
from tasks.separate.augment import AugmentArgs, augment
from tasks.separate.dataset import mark_musdb_validation, require_stems
from tasks.separate.inference import separate
from tasks.separate.quantise import Quantiser
from tasks.separate.scoring import museval_medians, museval_scores, stem_scores
from tasks.separate.svd import svd_penalty

TASK = "separate"
SILENT = 0.02  # of a song's level


@dataclass
class Args(AugmentArgs):
    """Music source separation. The defaults shown are those of the chosen preset."""

    sources: list[str] = field(default_factory=list)  # the stems to learn (default: all that the files name)
    redraw_silence: int = 0  # tries to replace a silent stem with one from another song of its dataset
    loss: Literal["l1", "mse", "rmse"] = "l1"  # on the waveform; rmse takes the root for each stem
    source_weights: list[str] = field(default_factory=list)  # such as vocals=2; the others weigh 1
    ema: tuple[float, ...] = ()  # decays of the averages that follow every step
    slow_ema: tuple[float, ...] = ()  # decays of the averages that are kept on the CPU
    slow_ema_every: int = 4800  # steps between their updates
    svd_penalty: float = 0.0  # weight of the squared top singular values
    svd_method: Literal["lowrank", "power"] = "lowrank"
    svd_share: float = 1.0  # of the steps that pay it, each at its weight divided by this
    svd_min_mb: float = 1.0  # smaller tensors are exempt
    svd_convolutions_only: bool = False
    diffq: float = 0.0  # cost of a megabyte; above 0, bit widths are learned (try 1e-4 or 3e-4)
    diffq_rate: float = 1e-3  # learning rate of the bit widths
    quantise_bits: int = 0  # train for this fixed bit width instead
    quantise_min_mb: float = 0.2  # smaller tensors stay in float32
    best_by: Literal["nsdr", "loss"] = "nsdr"  # what validation judges by
    valid_seconds: float | None = None  # validate on the start of each track (default: whole tracks)
    train_on_valid: bool = False  # for a final run: train on the validation tracks too
    diverged_loss: tuple[float, ...] = ()  # stop if the validation loss is above one of these ...
    diverged_after: tuple[int, ...] = ()  # ... from the matching step on
    test_dataset: list[str] = field(default_factory=list)  # scored, but never used to choose a model
    test_every: int = 96_000  # steps; also at the end
    test_weights: Literal["best", "latest"] = "best"
    museval: bool = False  # add museval's SDR to the last test
    save_stems: bool = False  # write the last test's stems into the run folder
    init_optimizer: bool = False  # also take the optimiser from the --init_from run
    one_batch: bool = False  # repeat the first batch, to debug

    def check(self) -> None:
        super().check()
        require_positive(self, "slow_ema_every", "svd_share", "valid_seconds", "test_every")
        require(max([self.svd_share, *self.ema, *self.slow_ema]) <= 1, "--svd_share and decays cannot exceed 1")
        require(not (self.diffq and self.quantise_bits), "choose one of --diffq and --quantise_bits")
        require(self.quantise_bits <= MAX_BITS, f"--quantise_bits is at most {MAX_BITS}")
        require(len(self.diverged_loss) == len(self.diverged_after), "give a --diverged_after for each --diverged_loss")
        waits = not self.test_dataset or self.test_weights == "latest" or self.test_every >= self.eval_every
        require(waits, "--test_every cannot be under --eval_every, which finds the best weights to test")
        require(self.init_from or not self.init_optimizer, "--init_optimizer needs --init_from")


def song_level(item: Item) -> float:
    """The mixture's deviation, taking the stems as uncorrelated. It is the same with or without a mixture file."""
    return max(math.hypot(*(clip.std for role, clip in item.parts.items() if role != "mixture")), SILENCE_RMS)


def song_example(item: Item, rng: np.random.Generator, songs: list[Item], args: Args) -> Example:
    def excerpt(song: Item, names: Sequence[str]) -> np.ndarray:
        start = int(rng.integers(max(data.length(song) - args.loaded_samples, 0) + 1))
        stems = np.stack([song.parts[name].read(start, args.loaded_samples) for name in names])
        return np.divide(stems, song_level(song), out=stems)

    stems = excerpt(item, args.model.sources)
    for stem, name in zip(stems, args.model.sources, strict=True):
        for _ in range(args.redraw_silence):
            if stem[:, ::16].std() < SILENT:
                alike = [song for song in songs if song.source == item.source]
                stem[:] = excerpt(alike[rng.integers(len(alike))], [name])[0]
    return {"stems": stems}


def load_data(args: Args) -> tuple[data.Data, list[Item]]:
    """The data and the test set. Sets the model's sources from the files."""

    def prepare(items: list[Item]) -> None:
        names = require_stems(items, args.sources)
        if not args.init_from or set(names) != set(args.model.sources):
            args.model = replace(args.model, sources=tuple(names))
        mark_musdb_validation([] if args.valid_dataset else items)
        require_stems(tests, names)

    shape = args.model.sample_rate, args.model.audio_channels
    tests = find(args.test_dataset, "songs", args, "test")
    songs = data.load(args, "songs", *shape, prepare=prepare, check=reject_unequal_lengths, join=args.train_on_valid)
    return songs, data.cache_items(tests, "Test data", *shape, reject_unequal_lengths) if tests else []


def source_weights(args: Args) -> Tensor:
    weights = dict.fromkeys(args.model.sources, 1.0)
    for name, _, value in (pair.partition("=") for pair in args.source_weights):
        sound = name in weights and value.replace(".", "", 1).isdecimal()
        require(sound, f"--source_weights takes NAME=NUMBER for {', '.join(weights)}, not {name}={value}")
        weights[name] = float(value)
    require(any(weights.values()), "--source_weights cannot all be zero")
    return torch.tensor(list(weights.values())) / sum(weights.values())


def source_errors(estimate: Tensor, stems: Tensor, kind: str) -> Tensor:
    """(B, S, C, T) twice, to an error for each source."""
    difference = estimate.float() - stems
    errors = (difference.abs() if kind == "l1" else difference.square()).mean((2, 3))
    return ((errors + 1e-5).sqrt() if kind == "rmse" else errors).mean(0)


PRESETS = {
    "small": Args(
        network=BandSplit,
        model=BandSplitConfig(44100, 2, frame_ms=93, bands=8, points=48, width=96, depth=4, local_width=16),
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


def import_bundle(name: str) -> str:
    """Lets --init_from name one of torchaudio's released models."""
    if name not in BUNDLES:
        return name
    fetch = getattr(torchaudio.pipelines, name).get_model
    return checkpoint.import_weights(name, TASK, HybridDemucs, HybridDemucsConfig(), lambda: fetch().state_dict())


def penalty(network: Any, args: Args, step: int, bf16: bool = False) -> Tensor | float:
    """The draw depends on the step alone, so that all processes pay in the same steps."""
    if random.Random(f"{args.seed} {step}").random() >= args.svd_share:
        return 0.0
    return svd_penalty(network, args.svd_method, args.svd_min_mb, args.svd_convolutions_only, bf16) / args.svd_share


def separated(network: Any, item: Item, overlap: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A track's mixture, true stems and estimated stems."""
    parts = {role: clip.read(0, data.length(item)) for role, clip in item.parts.items()}
    stems = np.stack([parts[name] for name in network.config.sources])
    mixture = parts["mixture"] if "mixture" in parts else stems.sum(0)
    estimate = separate(network, Sound.of(mixture, network.config.sample_rate), overlap=overlap)
    return mixture, stems, estimate.read().reshape(stems.shape)


@torch.no_grad()
def validate(network: Any, items: list[Item], args: Args) -> tuple[Scores, dict[str, Sound]]:
    names, rate = network.config.sources, network.config.sample_rate

    def score(item: Item) -> Scores:
        _, stems, estimate = separated(network, item, overlap=0)
        errors = args.objective(*(torch.from_numpy(x / song_level(item))[None] for x in (estimate, stems)), args.loss)
        losses = {f"loss_{name}": error for name, error in zip(names, errors.tolist(), strict=True)}
        return stem_scores(names, stems, estimate) | {"loss": float(errors @ source_weights(args))} | losses

    network.eval()
    scores = metrics.score_all(items, score)
    if args.svd_penalty:
        scores["svd_penalty"] = svd_penalty(network, "exact", args.svd_min_mb, args.svd_convolutions_only).item()
    mixture, _, estimate = separated(network, data.part(items[0], data.length(items[0]) // 3, 8 * rate), overlap=0.25)
    network.train()
    return scores, {name: Sound.of(x, rate) for name, x in zip(("mixture", *names), (mixture, *estimate), strict=True)}


def test(network: Any, items: list[Item], args: Args, final: bool) -> Scores:
    names, rate = network.config.sources, network.config.sample_rate

    def score(item: Item) -> Scores:
        _, stems, estimate = separated(network, item, overlap=0.25)
        if final and args.save_stems:
            paths = [args.output_dir / "test" / item.name / f"{name}.wav" for name in names]
            write(paths, Sound.of(np.concatenate(estimate), rate))
        windowed = museval_scores(names, stems, estimate, rate) if final and args.museval else {}
        return stem_scores(names, stems, estimate) | windowed

    best = args.output_dir / "best"
    with using_weights(network.eval(), checkpoint.read_weights(str(best)) if args.test_weights == "best" else {}):
        rows = metrics.gather_scores(items, score)
    network.train()
    return metrics.mean_scores(rows) | museval_medians(rows)


def main(args: Args) -> None:
    accelerator = launch.start(args)
    songs, tests = load_data(args)
    network, names = checkpoint.build(args.network, args.model), args.model.sources
    if args.init_from:
        accelerator.print(checkpoint.transfer(network, args.init_from, "sources", network.source_axes()))

    examples = Examples(
        songs.train, partial(song_example, songs=songs.train, args=args), args, group_of=lambda item: item.source
    )
    valid = data.first_seconds(songs.valid, args.valid_seconds) if args.valid_seconds else songs.valid
    weights = source_weights(args).to(accelerator.device)

    def share_equally(item: Item) -> Scores:
        stems = np.stack([item.parts[name].read(0, data.length(item)) for name in names])
        return stem_scores(names, stems, stems.mean(0, keepdims=True))

    groups: list[dict[str, Any]] = [{"params": list(network.parameters())}]
    quantiser, parts = None, {}
    if args.diffq or args.quantise_bits:
        quantiser = Quantiser(network, args.quantise_bits, args.quantise_min_mb)
        require(quantiser.large, "no tensor is large enough to quantise: lower --quantise_min_mb")
        if args.diffq:
            factor = args.diffq_rate / args.learning_rate
            groups.append({"params": list(quantiser.logits), "rate_factor": factor, "weight_decay": 0})
            parts["bit_widths"] = quantiser.logits
    model, optimizer = accelerator.prepare(quantiser or network, make_optimizer(args, *groups))
    if args.init_from and args.init_optimizer:
        state.warm_start_optimizer(args.init_from, optimizer)
    averages = {f"ema_{decay}": EMA(network, decay) for decay in args.ema}
    averages |= {f"slow_ema_{decay}": EMA(network, decay, args.slow_ema_every, "cpu") for decay in args.slow_ema}
    baseline, export = metrics.score_all(valid, share_equally), quantiser.packed if quantiser else None
    run = Run(accelerator, args, TASK, songs, network, baseline, export, optimizer=optimizer, **averages, **parts)

    for batch in run.batches(examples, repeat=args.one_batch):
        stems = augment(batch["stems"], args)  # (B, S, C, T)
        with accelerator.accumulate(model):
            errors = args.objective(model(stems.sum(1)), stems, args.loss)
            loss = errors @ weights
            run.log(loss=loss, **{f"loss_{name}": error for name, error in zip(names, errors, strict=True)})
            if args.svd_penalty:
                paid = penalty(network, args, run.step, bf16=accelerator.mixed_precision == "bf16")
                spectral = torch.as_tensor(paid, device=loss.device)
                loss = loss + args.svd_penalty * spectral
                run.log(svd_penalty=spectral)
            if quantiser:
                megabytes = quantiser.megabytes()
                loss = loss + args.diffq * megabytes
                run.log(megabytes=megabytes)
            accelerator.backward(loss)
        if not accelerator.sync_gradients:
            continue

        learners = (pair for pair in network.named_parameters() if pair[1].requires_grad)
        if run.step == 0 and (unused := [name for name, p in learners if p.grad is None]):
            warn(f"no gradient reaches {', '.join(unused)}")
        run.set_rate(optimizer)
        if run.advance(accelerator.clip_grad_norm_(model.parameters(), args.clip_norm or math.inf)):
            optimizer.step()
        optimizer.zero_grad()
        for average in averages.values():
            average.update(run.step)

        if run.due(args.eval_every):
            lowest, ready = math.inf, {key: average.weights for key, average in averages.items() if average.count}
            for name, values in [("raw", {}), *ready.items()]:
                with using_weights(network, values), using_weights(network, quantiser.rounded() if quantiser else {}):
                    scores, samples = validate(network, valid, args)
                    run.keep_best(scores, samples, by=args.best_by, lowest=args.best_by == "loss", weights=name)
                lowest = min(lowest, scores["loss"])
            for limit, after in zip(args.diverged_loss, args.diverged_after, strict=True):
                if run.step >= after and lowest > limit:
                    run.stop(f"the run diverged, with a validation loss of {lowest:.3g} against a limit of {limit}")
        if tests and run.due(args.test_every):
            accelerator.wait_for_everyone()  # for the best weights to be written
            with using_weights(network, quantiser.rounded() if quantiser else {}):
                run.record("test", test(network, tests, args, final=run.done))
        run.save_if_due()
    run.finish()


if __name__ == "__main__":
    with plain_errors():
        main(parse(TASK, PRESETS, __doc__, import_model=import_bundle))
