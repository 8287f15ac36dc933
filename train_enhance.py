"""Speech enhancement: learns to remove noise from speech.

    accelerate launch train_enhance.py --dataset demo --max_minutes 2 --output_dir runs/demo
    accelerate launch train_enhance.py --dataset SPEECH --noise_dataset NOISE --max_minutes 10 --output_dir runs/small
    accelerate launch train_enhance.py --preset paper --dataset VOICEBANK --output_dir runs/paper

`small` is a band-split masker and `paper` is DB-AIAT. See docs/enhance.md.
"""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from simple_parsing import field as flag
from torch import Tensor

from common import data, launch, metrics
from common.audio import SILENCE_RMS, Sound
from common.checkpoint import build, load_weights, read_weights
from common.data import Batch, Example, Examples, Item, find
from common.errors import plain_errors, require
from common.flags import TrainArgs, parse, require_positive
from common.metrics import Scores
from common.optim import make_optimizer
from common.run import Run
from models.bandsplit import BandSplit, BandSplitConfig
from models.dbaiat import DBAIAT, DBAIATConfig
from models.layers import power, stft
from tasks.arrays import device_of
from tasks.enhance.dataset import reject_bad_pair, require_clean_only, require_pairs
from tasks.enhance.inference import enhance
from tasks.enhance.mixing import Mixer, mix_batch
from tasks.enhance.scoring import speech_scores

TASK = "enhance"
VALID_SECONDS = 15


@dataclass
class Args(TrainArgs):
    """Speech enhancement. The defaults shown are those of the chosen preset."""

    noise_dataset: list[str] = field(default_factory=list)  # with it, --dataset is clean speech, mixed on the fly
    snr: tuple[float, float] = flag(default=(-3.0, 20.0), metadata={"signed": True})  # range of the mixtures, dB
    speed: float = 0.12  # largest relative change of the speech's speed in a mixture
    babble_share: float = 0.3  # of the mixtures, whose noise is summed from the training speech
    coloured_share: float = 0.3  # of the mixtures, whose noise is synthetic
    clean_share: float = 0.06  # of the mixtures, left nearly clean
    best_by: Literal["pesq", "loss"] = "pesq"  # what validation judges by
    halve_after: int = 0  # validations without a new best before the rate halves; 0 never
    stop_after: int = 0  # validations without a new best before the run ends; 0 never
    valid_seconds: float = VALID_SECONDS  # validate on the start of each file

    def check(self) -> None:
        super().check()
        require_positive(self, "valid_seconds")
        require(self.snr[0] <= self.snr[1], "--snr takes the lowest value first")
        require(self.speed < 0.5, "--speed must be under 0.5")
        require(self.babble_share + self.coloured_share <= 1, "--babble_share and --coloured_share add up to over 1")


def paired_example(item: Item, rng: np.random.Generator, samples: int) -> Example:
    """Both signals are scaled by the level of the whole noisy utterance."""
    real = min(samples, data.length(item))
    start = int(rng.integers(data.length(item) - real + 1))
    scale = max(item.parts["noisy"].std, SILENCE_RMS)
    pair = {role: item.parts[role].part(start, real).read(0, samples)[0] / scale for role in ("noisy", "clean")}
    return pair | {"samples": real}


def mixed_example(item: Item, rng: np.random.Generator, samples: int, mixer: Mixer, finish: bool = True) -> Example:
    """Without `finish`, only the ingredients, which the loop mixes on its device."""
    if not finish:
        return mixer.draw(item.parts["audio"], samples, rng)
    noisy, clean = mixer.mix(item.parts["audio"], samples, rng)
    return {"noisy": noisy, "clean": clean, "samples": samples}


def load_data(args: Args) -> tuple[data.Data, Any]:
    """The data, and the function that makes an example of one item."""
    rate = args.model.sample_rate
    if not args.noise_dataset:
        return data.load(args, "pairs", rate, prepare=require_pairs, check=reject_bad_pair), paired_example
    noises = find(args.noise_dataset, "noise", args, "train")
    speech = data.load(args, "speech", rate, prepare=require_clean_only)
    speech.extra = data.cache_items(noises, "Noise", rate)
    shares = (args.babble_share, args.coloured_share, args.clean_share)
    mixer = Mixer(data.clips(speech.extra), data.clips(speech.train), args.snr, args.speed, *shares)
    return speech, partial(mixed_example, mixer=mixer)


def masker_loss(model: Any, network: Any, batch: Batch) -> Tensor:
    """Errors of the compressed magnitude, the compressed complex spectrum and the waveform."""
    estimate, clean = model(batch["noisy"][:, None])[:, 0, 0], batch["clean"]
    size = 2 ** round(math.log2(0.032 * network.config.sample_rate))
    window = F.normalize(torch.hann_window(size, device=clean.device), dim=0)

    def compressed(wave: Tensor) -> tuple[Tensor, Tensor]:
        spectrum = stft(wave, window, size // 2)
        energy = power(spectrum) + 1e-8
        gain = (-0.35 * energy.log()).exp()  # raises the magnitude to the power 0.3
        return energy.sqrt() * gain, torch.view_as_real(spectrum * gain)

    (magnitude, parts), (true_magnitude, true_parts) = compressed(estimate), compressed(clean)
    excess = magnitude - true_magnitude  # noise left in is more audible than speech taken out
    spectral = 0.8 * excess.square().mean() + 0.5 * excess.relu().square().mean() + 0.4 * F.mse_loss(parts, true_parts)
    return spectral + 0.01 * ((estimate - clean).square().mean(-1) / 1e-3 + 1).log10().mean()


def dbaiat_loss(model: Any, network: Any, batch: Batch) -> Tensor:
    """Half complex and half magnitude error, both compressed, over the frames that are not padding."""
    noisy, clean = (torch.view_as_real(network.spectrum(batch[role])) for role in ("noisy", "clean"))
    valid = network.valid_frames(batch["samples"], noisy.shape[1])  # (B, T)
    estimate = model(noisy, valid)  # (B, T, F, 2)
    magnitude, true_magnitude = ((x.square().sum(-1) + 1e-12).sqrt() for x in (estimate, clean))
    error = 0.5 * (estimate - clean).square().mean((2, 3)) + 0.5 * (magnitude - true_magnitude).square().mean(2)
    return (error * valid).sum() / valid.sum()


PRESETS = {
    "small": Args(
        network=BandSplit,
        model=BandSplitConfig(),
        objective=masker_loss,
        max_steps=20_000,
        segment_seconds=1.536,
        learning_rate=6e-3,
        weight_decay=0.1,
        balance=0.7,
    ),
    "paper": Args(
        network=DBAIAT,
        model=DBAIATConfig(),
        objective=dbaiat_loss,
        max_steps=214_000,  # 80 epochs of VoiceBank at the published batch of 4
        batch_size=2,
        segment_seconds=3.0,
        optimizer="adam",
        learning_rate=5e-4,
        betas=(0.9, 0.999),
        weight_decay=1e-7,
        warmup_steps=0,
        decay_share=0,
        clip_norm=0,
        eval_every=2675,
        max_eval_files=1000,
        halve_after=3,
        stop_after=5,
    ),
}


@dataclass
class Plateau:
    """Counts validations since the best one. Counting since the previous one would miss an oscillating run."""

    best: float = math.inf
    stale: int = 0
    rate_factor: float = 1.0

    def update(self, error: float, halve_after: int) -> None:
        if not math.isnan(error):
            self.best, self.stale = (error, 0) if error < self.best else (self.best, self.stale + 1)
            if halve_after and self.stale and self.stale % halve_after == 0:
                self.rate_factor /= 2

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


@torch.no_grad()
def validate(network: Any, examples: list[Example], args: Args) -> tuple[Scores, dict[str, Sound]]:
    """Scores whole utterances, the same ones every time."""
    rate, device = network.config.sample_rate, device_of(network)

    def cleaned(example: Example) -> Sound:
        return Sound.of(enhance(network, Sound.of(example["noisy"], rate)).read(), rate)

    def score(example: Example) -> Scores:
        batch = {name: torch.as_tensor(value, device=device)[None] for name, value in example.items()}
        scores = speech_scores(example["clean"], cleaned(example).read()[0], rate, full=False)
        return scores | {"loss": args.objective(network, network, batch).item()}

    network.eval()
    scores, first = metrics.score_all(examples, score), examples[0]
    samples = {
        "noisy": Sound.of(first["noisy"], rate),
        "enhanced": cleaned(first),
        "clean": Sound.of(first["clean"], rate),
    }
    network.train()
    return scores, samples


def main(args: Args) -> None:
    accelerator = launch.start(args)
    network = build(args.network, args.model)
    if args.init_from:
        load_weights(network, read_weights(args.init_from), args.init_from)

    rate, segment = args.model.sample_rate, args.segment_samples
    audio, make_example = load_data(args)
    draw = partial(make_example, finish=False) if args.noise_dataset else make_example
    examples = Examples(audio.train, partial(draw, samples=segment), args)
    valid = [
        make_example(item, np.random.default_rng(index), data.length(item))
        for index, item in enumerate(data.first_seconds(audio.valid, args.valid_seconds))
    ]
    baseline = metrics.score_all(valid, lambda pair: speech_scores(pair["clean"], pair["noisy"], rate, full=False))
    best_by = "loss" if math.isnan(baseline["pesq"]) else args.best_by
    if best_by != args.best_by:
        accelerator.print("PESQ cannot score any validation file, so the best model is chosen by loss.")

    model, optimizer = accelerator.prepare(network, make_optimizer(args, {"params": network.parameters()}))
    plateau = Plateau()
    run = Run(accelerator, args, TASK, audio, network, baseline, optimizer=optimizer, plateau=plateau)

    for drawn in run.batches(examples):
        batch = mix_batch(drawn, segment, rate) if args.noise_dataset else drawn  # noisy and clean: (B, samples)
        with accelerator.accumulate(model):
            loss = args.objective(model, network, batch)
            accelerator.backward(loss)
        run.log(loss=loss)
        if not accelerator.sync_gradients:
            continue

        run.set_rate(optimizer, plateau.rate_factor)
        if run.advance(accelerator.clip_grad_norm_(model.parameters(), args.clip_norm or math.inf)):
            optimizer.step()
        optimizer.zero_grad()

        if run.due(args.eval_every):
            scores, samples = validate(network, valid, args)
            run.keep_best(scores, samples, by=best_by, lowest=best_by == "loss")
            if run.step % args.eval_every == 0:  # the extra validation at the end must not affect a longer run
                plateau.update(scores["loss"] if best_by == "loss" else -scores["pesq"], args.halve_after)
                if 0 < args.stop_after <= plateau.stale:
                    run.stop(f"{plateau.stale} validations brought no better {best_by}")
        run.save_if_due()
    run.finish()


if __name__ == "__main__":
    with plain_errors():
        main(parse(TASK, PRESETS, __doc__))
