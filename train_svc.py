"""Singing voice conversion: learns the voices in a folder of takes, with no preprocessing step.

    accelerate launch train_svc.py --dataset demo --max_minutes 2 --output_dir runs/demo_svc
    accelerate launch train_svc.py --dataset SINGERS --max_minutes 10 --output_dir runs/small
    accelerate launch train_svc.py --preset paper --dataset SINGERS --output_dir runs/paper

`small` is a source-filter synthesiser and `paper` is so-vits-svc 4.0-v2. See docs/svc.md.
"""

import math
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import DistributedDataParallelKwargs
from torch import Tensor

from common import checkpoint, data, gan, launch, metrics
from common.audio import Sound
from common.data import Batch, Example, Examples, Item
from common.errors import plain_errors, require
from common.flags import TrainArgs, parse
from common.metrics import Scores
from common.optim import make_optimizer
from common.run import Run, state
from models.discriminators import MultiPeriodDiscriminator
from models.layers import power, stft
from models.source_filter import SourceFilter, SourceFilterConfig, triangles
from models.sovits import SoVits, SoVitsConfig, window_of
from models.voices import HOP
from tasks.svc.dataset import (
    CachedFeatures,
    cache_features,
    feature_key,
    read_normalised,
    sample_content_frames,
    split_on_silence,
)
from tasks.svc.features import FeatureExtractors, Tracks, frame_phases, median_f0
from tasks.svc.inference import AnalysedVocal
from tasks.svc.scoring import mel_distance, pitch_scores, validation_figures

TASK = "svc"
FLOOR = 1e-7  # of the power in small's losses, 50 dB under white noise at the level of a take


@dataclass
class Args(TrainArgs):
    """Singing voice conversion. The defaults shown are those of the chosen preset."""

    speeds: tuple[float, ...] = ()  # content is also extracted with pitch and formants scaled by each of these
    swap_share: float = 0.0  # of the examples, whose content moves towards that of a random singer
    envelope_weight: float = 0.0  # small: of the error of the envelopes themselves, which holds at any pitch
    mel_weight: float = 45.0  # of the spectral losses of waveforms
    wave_critic: float = 0.0  # weight of the waveform and period discriminators; 0 leaves them out
    critic_width: int = 64
    spectral_norm: bool = False  # in the discriminators, in place of weight norm
    judged_frames: int = 20  # of each example, which the discriminators hear and `paper` synthesises
    epoch_decay: float = 1.0  # the learning rate is multiplied by this after each epoch

    @property
    def frames(self) -> int:
        return round(self.segment_samples / HOP)

    def check(self) -> None:
        super().check()
        require(2 <= self.judged_frames <= self.frames, f"--judged_frames must lie between 2 and {self.frames}")
        require(all(0.5 <= speed <= 2 for speed in self.speeds), "--speeds must lie between 0.5 and 2")
        require(self.swap_share <= 1 and 0 < self.epoch_decay <= 1, "--swap_share and --epoch_decay are shares of 1")
        gan.check_width(self.critic_width)


def sung_example(item: Item, rng: np.random.Generator, cached: dict[str, CachedFeatures], args: Args) -> Example:
    """The frames that models/voices.py describes, and the choices that the losses need. A short phrase is padded."""
    tracks, views, frames = cached[feature_key(item)].tracks, cached[feature_key(item)].content, args.frames
    real = min(frames, len(tracks["f0"]))
    first = int(rng.integers(len(tracks["f0"]) - real + 1))
    index, mask = first + np.arange(frames).clip(max=real - 1), (np.arange(frames) < real).astype(np.float32)
    return {
        "wave": read_normalised(item.parts["audio"], first * HOP, frames * HOP),
        "content": views[rng.integers(len(views)), index],
        "f0": tracks["f0"][index],
        "voicing": tracks["voicing"][index] * mask,
        "loudness": tracks["loudness"][index] * mask,
        "phase": frame_phases(tracks["f0"][index], rng.random(), HOP / args.model.sample_rate).astype(np.float32),
        "noise": rng.standard_normal(frames * HOP, np.float32),
        "singer": args.model.singers.index(item.group),
        "mask": mask,
        "stretch": np.float32(rng.uniform(0.8, 1.2)),
        "judged_from": rng.integers(max(real - args.judged_frames, 0) + 1),
        "donor": rng.integers(len(args.model.singers)),
        "swap": np.float32(rng.uniform(0.5, 1) * (rng.random() < args.swap_share)),
    }


def disguised(voices: Any, batch: Batch) -> Tensor:
    """Content that resembles any singer's while the target stays, so that only the singer's id gives the voice."""
    content = batch["content"].float()
    if content.is_cpu:  # where looking at the shares is free, and spares the examples that have none
        swaps = zip(content, batch["donor"].tolist(), batch["swap"].tolist(), strict=True)
        return torch.stack([voices.blend(*swap) for swap in swaps])
    return voices.blend_each(content, batch["donor"], batch["swap"])


@cache
def pooling(bands: int, size: int, rate: int, device: torch.device) -> Tensor:
    return F.normalize(triangles(bands, size, rate), 1).T.to(device)


def band_levels(wave: Tensor, size: int, bands: int, rate: int) -> Tensor:
    """(B, frames, bands) log magnitudes, which are 0 for white noise of unit power."""
    window = torch.hann_window(size, device=wave.device) / (0.375 * size) ** 0.5
    return (
        0.5 * (power(stft(wave, window, min(size // 2, HOP))) @ pooling(bands, size, rate, wave.device) + FLOOR).log()
    )


def source_filter_losses(model: Any, network: Any, batch: Batch, args: Args) -> tuple[dict[str, Tensor], Tensor]:
    """Each preset gives its losses, and the stretch of its voice that the discriminators hear."""
    envelopes, parts = model(batch)
    voice, rate, errors = parts.sum(1), args.model.sample_rate, []
    for size, bands in ((512, 32), (2048, 200)):  # sharp in time, and sharp enough to tell harmonics from noise
        errors.append(F.l1_loss(band_levels(voice, size, bands, rate), band_levels(batch["wave"], size, bands, rate)))
    losses = {"loss_spectrum": args.mel_weight * torch.stack(errors).mean()}
    # A singer's own notes test the envelope only at their harmonics. This says what lies between and below them.
    energy = (2 * envelopes @ network.spread).exp().sum(2) @ pooling(24, 2 * HOP, rate, voice.device)
    target = band_levels(batch["wave"], 2 * HOP, 24, rate)[:, :-1]
    losses["loss_envelope"] = args.envelope_weight * F.l1_loss(0.5 * (energy + FLOOR).log(), target)
    return losses, window_of(voice, batch["judged_from"] * HOP, args.judged_frames * HOP)


def sovits_losses(model: Any, network: Any, batch: Batch, args: Args) -> tuple[dict[str, Tensor], Tensor]:
    waves, terms = model(batch, batch["judged_from"], args.judged_frames)
    real = window_of(batch["wave"], batch["judged_from"] * HOP, args.judged_frames * HOP)
    (mel, stft_level), (voice_mel, _), (dsp_mel, dsp_stft) = map(
        network.loss_spectra, (real, waves[:, 0], waves[:, 1] + waves[:, 2])
    )
    pairs = {"mel": (voice_mel, mel), "dsp_mel": (dsp_mel, mel), "dsp_stft": (dsp_stft, stft_level)}
    terms = {name: args.mel_weight * F.l1_loss(*pair) for name, pair in pairs.items()} | terms
    return {f"loss_{name}": term for name, term in terms.items()}, waves[:, 0]


PRESETS = {
    "small": Args(
        network=SourceFilter,
        model=SourceFilterConfig(),
        objective=source_filter_losses,
        max_steps=6000,
        batch_size=8,
        segment_seconds=64 * HOP / 44100,
        learning_rate=2e-3,
        weight_decay=0.2,
        decay_share=0.7,
        balance=0.5,
        valid_share=0.08,
        eval_every=500,
        speeds=(0.8, 1.25),
        swap_share=0.5,
        envelope_weight=15,
    ),
    "paper": Args(
        network=SoVits,
        model=SoVitsConfig(),
        objective=sovits_losses,
        max_steps=500_000,
        batch_size=6,
        segment_seconds=540 * HOP / 44100,
        optimizer="adamw",
        learning_rate=2e-4,
        betas=(0.8, 0.99),
        weight_decay=0.01,
        warmup_steps=0,
        decay_share=0,
        clip_norm=0,
        save_every=1000,
        wave_critic=1.0,
        epoch_decay=0.998,
    ),
}


def rebuilt(network: Any, extractors: FeatureExtractors, item: Item) -> tuple[dict[str, Sound], dict[str, Tracks]]:
    """A held-out phrase in its own singer's voice, by the code that infer.py runs."""
    source = Sound.of(item.parts["audio"].read(), network.config.sample_rate)
    vocal = AnalysedVocal(network, extractors, source)
    waves = vocal.convert(network.config.singers.index(item.group), parts=True).read()
    sounds = {name: Sound.of(x, source.rate) for name, x in zip(("output", "harmonic", "noise"), waves, strict=True)}
    return {"source": source} | sounds, {
        "source": vocal.tracks,
        "output": AnalysedVocal(network, extractors, sounds["output"]).tracks,
    }


def validate(
    network: Any, extractors: FeatureExtractors, items: list[Item]
) -> tuple[Scores, dict[str, Sound], dict[str, Any]]:
    shown = rebuilt(network, extractors, items[0])

    def score(item: Item) -> Scores:
        sounds, tracks = shown if item is items[0] else rebuilt(network, extractors, item)
        distance = mel_distance(sounds["source"], sounds["output"])
        return {"mel_distance": distance} | pitch_scores(tracks["source"], tracks["output"])

    return metrics.score_all(items, score), shown[0], validation_figures(*shown, HOP / network.config.sample_rate)


def prepare(args: Args, accelerator: Any) -> tuple[Any, FeatureExtractors, data.Data, dict[str, CachedFeatures]]:
    """The network, which has met its singers; the extractors; the phrases; and their cached frames."""
    folder = Path(args.model.content_model).expanduser()
    encoder = str(folder.resolve()) if folder.is_dir() else args.model.content_model
    if args.init_from:
        stored = checkpoint.read_config(args.init_from)["settings"]["content_layer"]
        require(stored == args.model.content_layer, f"{args.init_from} has learned from --content_layer {stored}")
    extractors = FeatureExtractors.load(encoder, args.model.content_layer, accelerator.device)
    phrases = data.load(args, "speech", args.model.sample_rate, new_groups=False, cut=split_on_silence)
    singers = data.speaker_names(phrases, args.model.singers if args.init_from else (), "singers")
    args.model = replace(args.model, singers=singers, content_model=encoder, content_width=extractors.content.width)
    network = checkpoint.build(args.network, args.model)
    if args.init_from:
        accelerator.print(checkpoint.transfer(network, args.init_from, "singers", network.singer_axes()))

    cached = cache_features(phrases.train, extractors, args.model, HOP, args.speeds)
    for name in {item.group for item in phrases.train}:
        own = [cached[feature_key(item)] for item in phrases.train if item.group == name]
        pitch = median_f0({key: np.concatenate([x.tracks[key] for x in own]) for key in ("f0", "voicing")})
        content = torch.from_numpy(sample_content_frames(own, args.model.kept_frames))
        network.voices.remember(singers.index(name), content, pitch)
    if not args.init_from:
        network.voices.fit_scale()
    return network, extractors, phrases, cached


def main(args: Args) -> None:
    # The singers' stored content is large, and alike in all processes.
    accelerator = launch.start(args, DistributedDataParallelKwargs(broadcast_buffers=False))
    network, extractors, phrases, cached = prepare(args, accelerator)
    examples = Examples(phrases.train, partial(sung_example, cached=cached, args=args), args)
    judge = MultiPeriodDiscriminator(args.critic_width, args.spectral_norm) if args.wave_critic else torch.nn.Identity()
    if args.init_from and args.wave_critic:
        accelerator.print(state.warm_start_part(args.init_from, "critic", judge))

    groups = [{"params": network.parameters()}, {"params": judge.parameters(), "plain": True}]
    model, optimizer = accelerator.prepare(network, make_optimizer(args, *groups[: 1 + bool(args.wave_critic)]))
    critic = accelerator.prepare(judge) if args.wave_critic else judge
    run = Run(accelerator, args, TASK, phrases, network, {}, optimizer=optimizer, critic=judge)

    for batch in run.batches(examples):
        batch["content"] = disguised(network.voices, batch) if args.swap_share else batch["content"]
        with accelerator.accumulate(model, critic):
            losses, fake = args.objective(model, network, batch, args)  # fake: (B, judged_frames * HOP)
            if args.wave_critic:
                # Critic: tell real from generated.
                real = window_of(batch["wave"], batch["judged_from"] * HOP, fake.shape[1])
                on_real, on_fake = gan.split_real_fake(critic(torch.cat([real, fake.detach()])))
                loss_critic = gan.discriminator_loss(on_real, on_fake)
                accelerator.backward(loss_critic)

                # Generator: fool the critic and match its features. `judge` is `critic` without gradient sync.
                with gan.frozen(judge):
                    on_fake = judge(fake)
                losses["loss_fool"] = args.wave_critic * 0.5 * gan.generator_loss(on_fake)
                losses["loss_features"] = args.wave_critic * gan.feature_loss(on_real, on_fake, with_scores=True)
                run.log(loss_critic=loss_critic)
            loss = torch.stack(list(losses.values())).sum()
            accelerator.backward(loss)
        run.log(loss=loss, **losses)
        if not accelerator.sync_gradients:
            continue

        run.set_rate(optimizer, args.epoch_decay ** ((run.progress.samples - 1) // examples.per_epoch))
        norm = accelerator.clip_grad_norm_(model.parameters(), args.clip_norm or math.inf)  # also undoes fp16's scale
        if args.wave_critic:
            norm = norm.hypot(torch.nn.utils.clip_grad_norm_(critic.parameters(), args.clip_norm or math.inf))
        if run.advance(norm):
            optimizer.step()  # both networks
        optimizer.zero_grad()

        if run.due(args.eval_every):
            scores, samples, figures = validate(network.eval(), extractors, phrases.valid)
            run.keep_best(scores, samples, by="mel_distance", lowest=True)
            run.show(figures)
            network.train()
        run.save_if_due()
    run.finish()


if __name__ == "__main__":
    with plain_errors():
        main(parse(TASK, PRESETS, __doc__))
