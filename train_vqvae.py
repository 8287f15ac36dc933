"""Speech units: learns 50 discrete units a second, and to speak them in any of the training voices.

    accelerate launch train_vqvae.py --dataset demo --max_minutes 2 --output_dir runs/demo_units
    accelerate launch train_vqvae.py --dataset SPEAKERS --max_minutes 10 --output_dir runs/small
    accelerate launch train_vqvae.py --preset paper --dataset ZEROSPEECH --output_dir runs/paper

`small` has scalar quantisation and a parallel decoder; `paper` is the ZeroSpeech 2020 VQ-VAE. See docs/vqvae.md.
"""

import math
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor

from common import checkpoint, data, launch, metrics
from common.audio import Sound
from common.data import Batch, Example, Examples, Item
from common.errors import plain_errors, require
from common.flags import TrainArgs, parse, require_positive
from common.metrics import Scores
from common.optim import make_optimizer
from common.run import Run
from models.fsq import FsqUnits, FsqUnitsConfig
from models.vqvae import CLASSES, HOP, VQVAE, VQVAEConfig, mu_law
from tasks.arrays import device_of
from tasks.vqvae.inference import convert
from tasks.vqvae.scoring import unit_statistics

TASK = "vqvae"


@dataclass
class Args(TrainArgs):
    """Speech units. The defaults shown are those of the chosen preset."""

    halve_at: tuple[int, ...] = ()  # steps from which the learning rate is halved
    commitment: float = 0.25  # paper: weight of the distance between the encoder's vectors and their codes
    decoded_frames: int = 0  # paper: train the decoder on only this many 10 ms frames of a segment; 0 is all
    valid_seconds: float = 10.0  # validate on the start of each file

    def check(self) -> None:
        super().check()
        require_positive(self, "valid_seconds")
        require(self.segment_samples >= 4 * HOP, "--segment_seconds must hold at least two units")


def speech_example(item: Item, rng: np.random.Generator | None, samples: int, args: Args) -> Example:
    """Whole units' worth of speech, with the margins that the network reads. Without `rng`, from the start."""
    clip, unit, margin = item.parts["audio"], args.network.unit_samples, args.network.margin
    samples = math.ceil(samples / unit) * unit
    wave = clip.read((clip.random_start(samples, rng) if rng else 0) - margin, samples + 2 * margin)[0]
    return {
        "wave": wave * args.network.input_gain(clip.std, clip.peak),
        "speaker": args.model.speakers.index(item.group),
    }


@cache
def liftered_cosines(bands: int, device: torch.device) -> Tensor:
    return (torchaudio.functional.create_dct(24, bands, "ortho") * torch.arange(24).clamp(1, 12) / 12).to(device)


def fsq_losses(model: Any, network: Any, batch: Batch, args: Args) -> tuple[dict[str, Tensor], Tensor]:
    """Each preset gives its losses, the total first, and its units. Here all are L1 errors of log spectra."""
    predicted, target, ids = model(batch["wave"], batch["speaker"])  # (B, T, F) twice, (B, U)
    weights = 1 / (torch.linspace(0, 8, target.shape[-1], device=target.device) + 1)  # words are in the low bins
    linear = ((predicted - target).abs() * weights).mean() / weights.mean()
    error = network.log_mel(predicted) - network.log_mel(target)
    # Level and tilt dominate those errors. Formants and their movement, which carry the words, need terms of their own.
    formants = error @ liftered_cosines(error.shape[-1], error.device)
    losses = {
        "loss_linear": linear,
        "loss_mel": error.abs().mean(),
        "loss_formants": 4 * formants.abs().mean(),
        "loss_movement": 3 * (formants[:, 3:] - formants[:, :-3]).abs().mean(),
    }
    return {"loss": torch.stack(list(losses.values())).sum()} | losses, ids


def vqvae_losses(model: Any, network: Any, batch: Batch, args: Args) -> tuple[dict[str, Tensor], Tensor]:
    frames = (batch["wave"].shape[1] - 2 * network.margin) // HOP
    decoded = min(args.decoded_frames or frames, frames) if network.training else frames
    first = int(torch.randint(frames - decoded + 1, ()))
    logits, classes, distance, ids = model(batch["wave"], batch["speaker"], slice(first, first + decoded))
    entropy = F.cross_entropy(logits.flatten(0, 1), classes.flatten())
    return {"loss": entropy + args.commitment * distance, "cross_entropy": entropy, "loss_vq": distance}, ids


PRESETS = {
    "small": Args(
        network=FsqUnits,
        model=FsqUnitsConfig(),
        objective=fsq_losses,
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
        objective=vqvae_losses,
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
    shares = torch.zeros(codes, device=ids.device).index_add_(0, ids.flatten(), torch.ones_like(ids.flatten()).float())
    return torch.special.entr(shares / ids.numel()).sum().exp()


def previous_sample_baseline(train: list[Item], valid: list[Example], args: Args) -> Scores:
    """The held-out cross-entropy of predicting each sample from the one before, by counts in the training audio."""

    def transitions(example: Example) -> Tensor:
        classes = mu_law(torch.from_numpy(example["wave"][VQVAE.margin - 1 : -VQVAE.margin]))
        return classes[:-1] * CLASSES + classes[1:]

    counts = torch.full((CLASSES**2,), 0.1, dtype=torch.float64)
    for item in data.first_seconds(train[:: len(train) // 500 + 1], 30):
        counts += transitions(speech_example(item, None, data.length(item), args)).bincount(minlength=CLASSES**2)
    surprise = -F.normalize(counts.view(CLASSES, CLASSES), 1).log().flatten()
    return {"cross_entropy": metrics.mean(surprise[transitions(example)].mean().item() for example in valid)}


@torch.no_grad()
def validate(network: Any, examples: list[Example], shown: Item, args: Args) -> tuple[Scores, dict[str, Sound]]:
    def score(example: Example) -> tuple[Scores, np.ndarray]:
        batch = {name: torch.as_tensor(x, device=device_of(network))[None] for name, x in example.items()}
        losses, ids = args.objective(network, network, batch, args)
        return {name: loss.item() for name, loss in losses.items()}, ids[0].cpu().numpy()

    network.eval()
    rows, sequences = zip(*metrics.gather_scores(examples, score), strict=True)
    seconds = sum(map(len, sequences)) * network.unit_samples / args.model.sample_rate
    source, speakers = shown.parts["audio"].sound(), args.model.speakers
    own = speakers.index(shown.group)
    samples = {"source": source, "rebuilt": convert(network, source, own)}
    if len(speakers) > 1:
        samples["converted"] = convert(network, source, (own + 1) % len(speakers))
    network.train()
    return metrics.mean_scores(rows) | unit_statistics(sequences, network.codes, seconds), samples


def main(args: Args) -> None:
    accelerator = launch.start(args)
    speech = data.load(args, "speech", args.model.sample_rate, new_groups=False)
    known = args.model.speakers if args.init_from else ()
    args.model = replace(args.model, speakers=data.speaker_names(speech, known, "speakers"))
    network = checkpoint.build(args.network, args.model)
    if args.init_from:
        accelerator.print(checkpoint.transfer(network, args.init_from, "speakers", network.speaker_axes()))

    examples = Examples(speech.train, partial(speech_example, samples=args.segment_samples, args=args), args)
    held_out = data.first_seconds(speech.valid, args.valid_seconds)
    valid = [speech_example(item, None, data.length(item), args) for item in held_out]
    baseline = previous_sample_baseline(speech.train, valid, args) if isinstance(network, VQVAE) else {}

    model, optimizer = accelerator.prepare(network, make_optimizer(args, {"params": network.parameters()}))
    run = Run(accelerator, args, TASK, speech, network, baseline, optimizer=optimizer)

    for batch in run.batches(examples):  # wave: (B, samples), speaker: (B,)
        with accelerator.accumulate(model):
            losses, ids = args.objective(model, network, batch, args)
            accelerator.backward(losses["loss"])
        run.log(**losses, perplexity=perplexity(ids, network.codes))
        if not accelerator.sync_gradients:
            continue

        run.set_rate(optimizer, 0.5 ** sum(run.step >= step for step in args.halve_at))
        if run.advance(accelerator.clip_grad_norm_(model.parameters(), args.clip_norm or math.inf)):
            optimizer.step()
        optimizer.zero_grad()

        if run.due(args.eval_every):
            run.keep_best(*validate(network, valid, held_out[0], args), by="loss", lowest=True)
        run.save_if_due()
    run.finish()


if __name__ == "__main__":
    with plain_errors():
        main(parse(TASK, PRESETS, __doc__))
