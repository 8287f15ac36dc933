"""Speech enhancement: learns to remove noise from speech.

    python train_enhance.py --dataset demo --max_minutes 2 --output_dir runs/first
    python train_enhance.py --dataset SPEECH --noise_dataset NOISE --max_minutes 10 --output_dir runs/small
    python train_enhance.py --preset live --dataset SPEECH --noise_dataset NOISE --output_dir runs/live
    python train_enhance.py --preset paper --dataset VOICEBANK --output_dir runs/paper

`small` is a band-split masking network, `live` a causal one for full-band audio, and `paper` is DB-AIAT.
A preset is a network, a loss and defaults. Axes: B batch, T samples, N frames, F frequency bins.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import checkpoint, data, launch, metrics
from common.audio import SILENCE_RMS, Sound
from common.errors import plain_errors, require
from common.optim import make_optimizer
from common.run import Run
from models import bandsplit, dbaiat, live
from tasks import enhance, parse

TASK = "enhance"
Losses = dict[str, Tensor]  # weighted terms, each of which is logged under its name


# The base class has --noise_dataset, --snr, --degrade and the other flags of the data.
@dataclass(kw_only=True)
class Args(enhance.MixingArgs):
    """Speech enhancement. The defaults shown are those of the chosen preset."""

    best_by: Literal["pesq", "loss"] = "pesq"  # validation score that chooses the best model: pesq or loss
    halve_after: int = 0  # halve the learning rate after this many validations without a new best; 0 never does
    stop_after: int = 0  # stop early after this many validations without a new best; 0 never does
    patience_from_previous: bool = False  # make --halve_after and --stop_after compare with the previous validation


@dataclass(kw_only=True)
class CompressedArgs(Args):
    """Speech enhancement with the compressed-spectrum loss. The defaults shown are those of the chosen preset."""

    magnitude_weight: float = 0.8  # weight of the MSE of the compressed magnitude
    complex_weight: float = 0.4  # weight of the MSE of the compressed complex spectrum
    residual_noise_weight: float = 0.5  # extra weight where the magnitude is too high, which leaves noise in
    lost_speech_weight: float = 0.0  # extra weight where the magnitude or the treble is too low, which takes speech out
    treble_weight: float = 0.0  # weight of the MSE of the envelope above 8 kHz; 0 compares each bin there instead
    waveform_weight: float = 0.01  # weight of the log of the waveform's MSE
    disturbance_weight: float = 0.0  # weight of a loss after PESQ's model of hearing, which guards faint speech
    level_weighting: bool = False  # make a passage that --degrade turned down count in full in the loss

    def check(self) -> None:
        super().check()
        if self.treble_weight or self.disturbance_weight:
            require(self.model.sample_rate >= 16000, "--treble_weight and --disturbance_weight need 16000 Hz or more")

    def validation_flags(self) -> list[str]:
        """Losses with other weights are not compared. Defaults are left out, since a stored run may lack them."""
        weights = [name for name in vars(self) if name.endswith(("_weight", "_weighting"))]
        changed = [name for name in weights if getattr(self, name) != getattr(type(self), name)]
        return super().validation_flags() + changed


# The defaults of these classes are for resuming a run from before a flag existed. Change values in PRESETS instead.
@dataclass(kw_only=True)
class LiveArgs(CompressedArgs):
    """Causal speech enhancement. The defaults shown are those of the chosen preset."""

    residual_noise_weight: float = 0.0
    treble_weight: float = 0.3
    level_weighting: bool = True


def paired_example(item: data.Item, rng: np.random.Generator, samples: int) -> data.Example:
    """A random, zero-padded crop of a recorded pair. Draw only from `rng`, so that a resumed run sees the same."""
    length = min(samples, data.length(item))
    crop = data.part(item, int(rng.integers(data.length(item) - length + 1)), length)
    rms = max(item.parts["noisy"].std, SILENCE_RMS)  # the whole recording's level, as at inference
    noisy = crop.parts["noisy"].read(0, samples)[0] / rms
    clean = crop.parts["clean"].read(0, samples)[0] / rms
    return {"noisy": noisy, "clean": clean, "samples": length}


def compressed_losses(model: nn.Module, batch: data.Batch, args: CompressedArgs) -> Losses:
    """Errors of the STFT with its magnitude raised to the power 0.3, and of the waveform."""
    level = batch.get("level", 1.0) if args.level_weighting else 1.0  # the gain of any change of level by --degrade
    clean = batch["clean"] / level  # (B, T)
    estimate = model(batch["noisy"][:, None])[:, 0, 0] / level  # the network has axes for sources and channels
    analyse = partial(enhance.compressed_spectrum, rate=args.model.sample_rate, pool_treble=args.treble_weight > 0)
    magnitude, spectrum, treble = analyse(estimate)
    clean_magnitude, clean_spectrum, clean_treble = analyse(clean)

    excess = magnitude - clean_magnitude
    # Both are the MSE, but round differently. Each preset keeps its own, so that a stored run resumes bit for bit.
    magnitude_error = excess.square().mean() if args.residual_noise_weight else F.mse_loss(magnitude, clean_magnitude)
    lost_treble = args.treble_weight * (clean_treble - treble).relu().square().mean()
    terms = {
        "loss_magnitude": (args.magnitude_weight, magnitude_error),
        "loss_complex": (args.complex_weight, F.mse_loss(spectrum, clean_spectrum)),
        "loss_residual_noise": (args.residual_noise_weight, excess.relu().square().mean()),
        "loss_lost_speech": (args.lost_speech_weight, (-excess).relu().square().mean() + lost_treble),
        "loss_treble": (args.treble_weight, F.mse_loss(treble, clean_treble)),
        "loss_waveform": (args.waveform_weight, ((estimate - clean).square().mean(-1) / 1e-3 + 1).log10().mean()),
    }
    if args.disturbance_weight:
        disturbance = enhance.disturbance(estimate, clean, args.model.sample_rate)
        terms["loss_disturbance"] = (args.disturbance_weight, disturbance)
    return {name: weight * error for name, (weight, error) in terms.items() if weight}


def dbaiat_losses(model: nn.Module, batch: data.Batch, args: Args) -> Losses:
    """The MSE of DB-AIAT's own compressed complex spectrum and of its magnitude, without the padded frames."""
    noisy = dbaiat.analyse(batch["noisy"], args.model.compression)  # (B, N, F, 2): real and imaginary parts
    clean = dbaiat.analyse(batch["clean"], args.model.compression)
    frame_mask = dbaiat.valid_frames(batch["samples"], noisy.shape[1])  # (B, N), false in the padding
    estimate = model(noisy, frame_mask)

    magnitude = (estimate.square().sum(-1) + 1e-12).sqrt()
    clean_magnitude = (clean.square().sum(-1) + 1e-12).sqrt()
    complex_error = (estimate - clean).square().mean((2, 3))
    magnitude_error = (magnitude - clean_magnitude).square().mean(2)
    return {
        "loss_complex": 0.5 * (complex_error * frame_mask).sum() / frame_mask.sum(),
        "loss_magnitude": 0.5 * (magnitude_error * frame_mask).sum() / frame_mask.sum(),
    }


# A network of your own is built as `Class(config)`, with `config` annotated as a dataclass whose fields become flags.
# It keeps that as `self.config`, and infer.py finds it by `--network_file FILE.py`. It also has:
#   config.sample_rate
#   audio_channels = 1
#   chunk_seconds      the length of the pieces into which inference cuts a long recording
#   infer(wave)        noisy (B, 1, T) to clean (B, 1, 1, T), for any T, as `forward` does for `compressed_losses`
PRESETS = {
    "small": CompressedArgs(
        network=bandsplit.BandSplit,
        model=bandsplit.BandSplitConfig(),
        objective=compressed_losses,
        max_steps=20_000,
        segment_seconds=1.536,
        learning_rate=6e-3,
        weight_decay=0.1,
        balance=0.7,
    ),
    "paper": Args(
        network=dbaiat.DBAIAT,
        model=dbaiat.DBAIATConfig(chunk_seconds=10.0),  # as in the authors' demo
        objective=dbaiat_losses,
        max_steps=214_000,  # 80 epochs of VoiceBank at the published batch of 4
        batch_size=2,
        gradient_accumulation_steps=2,
        segment_seconds=3.0,
        optimizer="adam",
        learning_rate=5e-4,
        betas=(0.9, 0.999),
        weight_decay=1e-7,
        warmup_steps=0,
        decay_share=0,
        clip_norm=0,
        auto_bf16=False,
        eval_every=2675,
        max_eval_files=1000,
        halve_after=3,
        stop_after=5,
        patience_from_previous=True,
    ),
    "live": LiveArgs(
        network=live.LiveEnhancer,
        model=live.LiveEnhancerConfig(drop_db=13),
        objective=compressed_losses,
        complex_weight=0.8,
        lost_speech_weight=0.2,
        disturbance_weight=0.12,
        waveform_weight=0.04,
        max_steps=50_000,
        segment_seconds=2.4,
        learning_rate=3e-3,
        weight_decay=0.1,
        degrade=True,
        snr=(-3.0, 25.0),
        speed=0.15,
        babble_share=0.13,
        coloured_share=0.14,
        clean_share=0.1,
    ),
}


@torch.no_grad()
def validate(run: Run, raw_model: enhance.Enhancer, pairs: list[data.Example], args: Args) -> metrics.Scores:
    """Denoises each held-out utterance, as infer.py would, and keeps the model if it is the best so far."""
    rate = args.model.sample_rate

    def denoise(pair: data.Example) -> np.ndarray:
        return enhance.enhance(raw_model, Sound.of(pair["noisy"], rate)).read()[0]

    def score(pair: data.Example) -> metrics.Scores:
        batch = {name: torch.as_tensor(value, device=run.accelerator.device)[None] for name, value in pair.items()}
        scores = enhance.speech_scores(pair["clean"], denoise(pair), rate, full=False)  # PESQ and SI-SDR
        return scores | {"loss": float(sum(args.objective(raw_model, batch, args).values()))}

    raw_model.eval()
    scores = metrics.score_all(pairs, score)  # shares the pairs among the processes, and averages
    waves = {"noisy": pairs[0]["noisy"], "enhanced": denoise(pairs[0]), "clean": pairs[0]["clean"]}
    samples = {name: Sound.of(wave, rate) for name, wave in waves.items()}  # for the report
    samples |= run.previews(lambda noisy: {"enhanced": enhance.enhance(raw_model, noisy)})
    raw_model.train()
    run.keep_best(scores, samples, by=args.best_by, lowest=args.best_by == "loss")
    return scores


def main(args: Args) -> None:
    accelerator = launch.start(args)
    raw_model = checkpoint.build(args.network, args.model)
    if args.init_from:
        checkpoint.load_weights(raw_model, checkpoint.read_weights(args.init_from), args.init_from)

    # Data: recorded pairs or, with --noise_dataset, clean speech and a chain of effects that makes it noisy.
    audio, chain = enhance.load_data(args)
    make_example = chain.draw if chain else paired_example
    examples = data.Examples(audio.train, partial(make_example, samples=args.segment_samples), args)
    valid_pairs = enhance.validation_pairs(audio.valid, make_example, chain, args)
    input_scores = partial(enhance.speech_scores, rate=args.model.sample_rate, full=False)
    baseline = metrics.score_all(valid_pairs, lambda pair: input_scores(pair["clean"], pair["noisy"]))
    if args.best_by == "pesq" and math.isnan(baseline["pesq"]):
        accelerator.print("PESQ cannot score any validation file, so the best model is chosen by loss.")
        args.best_by = "loss"

    # The prepared `model` synchronises gradients between processes. `raw_model` is for everything else.
    model, optimizer = accelerator.prepare(raw_model, make_optimizer(args, {"params": raw_model.parameters()}))
    plateau = enhance.Plateau()  # counts the validations without a gain, for --halve_after and --stop_after
    # If --output_dir has a checkpoint, this restores the model and whatever is passed by keyword.
    run = Run(accelerator, args, TASK, audio, raw_model, baseline, optimizer=optimizer, plateau=plateau)
    if run.validation_changed:  # the stored best score cannot be compared with those to come
        plateau.restart()
    if run.starts_fine_tuning:  # record the scores of --init_from, which fine-tuning has to beat
        validate(run, raw_model, valid_pairs, args)

    for batch in run.batches(examples):  # resumes in place, and ends at the budget or on Ctrl-C or SIGTERM
        if chain:  # so far the batch has crops of speech and noise, and random parameters; this mixes them
            batch = chain.apply(batch)
        with accelerator.accumulate(model):
            losses = args.objective(model, batch, args)  # the preset's loss; batch has noisy and clean (B, T)
            loss = sum(losses.values())
            accelerator.backward(loss)
        run.log(loss=loss, **losses)  # any name will do: its mean goes to metrics.jsonl, TensorBoard and the report
        if not accelerator.sync_gradients:  # gradients are still accumulating
            continue

        run.set_rate(optimizer, plateau.rate_factor)  # the learning-rate schedule, times this factor
        grad_norm = accelerator.clip_grad_norm_(model.parameters(), args.clip_norm or math.inf)
        if run.advance(grad_norm):  # counts the step; false if the gradient is not finite
            optimizer.step()
        optimizer.zero_grad()

        if run.due(args.eval_every):  # every so many steps, and at the last one
            scores = validate(run, raw_model, valid_pairs, args)
            # The extra validation at a run's last step must not count, or resuming would change the schedule.
            if run.step % args.eval_every == 0:
                error = scores["loss"] if args.best_by == "loss" else -scores["pesq"]  # lower is better
                plateau.update(error, args.halve_after, args.patience_from_previous)  # may halve `rate_factor`
                if args.stop_after and plateau.stale >= args.stop_after:  # a halving does not reset `stale`
                    run.stop(f"{plateau.stale} validations brought no better {args.best_by}")
        run.save_if_due()  # a checkpoint: every --save_every steps, after a validation, and before stopping
    run.finish()  # writes the report, and uploads with --push_to_hub


if __name__ == "__main__":
    with plain_errors():
        main(parse(TASK, PRESETS, __doc__))
