"""Singing voice conversion: learns the voices in a folder of recordings, with no preprocessing step.

    accelerate launch train_svc.py --dataset demo --max_minutes 2 --output_dir runs/demo_svc
    accelerate launch train_svc.py --dataset SINGERS --max_minutes 10 --output_dir runs/small
    accelerate launch train_svc.py --preset paper --dataset SINGERS --output_dir runs/paper

All presets learn to resynthesise a phrase from its content features, F0, loudness and singer id.
`small` is a source-filter synthesiser that starts from a base model of many voices, and `paper` is so-vits-svc 4.0-v2.
See docs/svc.md for the task, and docs/code.md for what each `run.*` call does.
"""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, Literal, NotRequired, TypedDict, cast

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn

from common import checkpoint, data, gan, launch, metrics
from common.audio import Sound
from common.data import Example, Examples, Item
from common.errors import plain_errors, require
from common.flags import TrainArgs, warn_if_set, without_flag
from common.gan import DiscriminatorOutputs
from common.metrics import Scores
from common.optim import make_optimizer
from common.run import Run, state
from models.discriminators import MultiPeriodDiscriminator
from models.layers import slice_segments
from models.singer import Singer, SingerConfig
from models.source_filter import SourceFilter, SourceFilterConfig
from models.sovits import SoVits, SoVitsConfig
from models.synthesiser import voiced_share
from models.voices import HOP, Frames, Voices
from tasks import parse
from tasks.svc.base_model import choose_base, load_initial_weights
from tasks.svc.data import CachedFeatures, cache_features, feature_key, read_normalised, split_on_silence
from tasks.svc.features import FeatureExtractors, frame_phases
from tasks.svc.inference import VoiceConverter
from tasks.svc.losses import FLOOR, audibility, filterbank, log_bands, spectrum_error, weighted_l1
from tasks.svc.scoring import mel_distance, pitch_scores, validation_figures
from tasks.svc.training import (
    convert_to_voices,
    load_extractors,
    require_same_content,
    resynthesise,
    store_singers,
    stranger_distance,
)

TASK = "svc"
# In flags and logs, "critic" is an LSGAN discriminator, and "fool" the generator's adversarial loss.


class SingingBatch(TypedDict):
    """A batch of `make_example`. Axes: B batch, N frames, T = N * HOP samples."""

    wave: Tensor  # (B, T) the target
    content: Tensor  # (B, N, width) features from the pretrained speech encoder
    f0: Tensor  # (B, N) in Hz, interpolated through unvoiced frames
    voicing: Tensor  # (B, N) from 0 to 1
    loudness: Tensor  # (B, N) RMS
    phase: Tensor  # (B, N) the oscillator's phase, in cycles
    noise: Tensor  # (B, T) white noise, the source of the model's randomness
    singer: Tensor  # (B,) ids
    mask: Tensor  # (B, N) 0 in the padding after a short phrase
    stretch: Tensor  # (B,) random scale of the pitch contour that so-vits-svc's F0 predictor is given
    judged_from: Tensor  # (B,) first frame of the short segment that the discriminator sees
    donor: Tensor  # (B,) id of the singer towards whom `perturb_content` moves the content
    swap: Tensor  # (B,) how far it does so, from 0 to 1
    envelope: NotRequired[Tensor]  # (B, N, points) the target's spectral envelope, as a log magnitude
    aperiodicity: NotRequired[Tensor]  # (B, N, points) the share of noise in it


# (model, raw_model, batch, args) to the named losses, and the generated segment that the discriminator sees.
LossFn = Callable[[Any, Any, SingingBatch, "Args"], tuple[dict[str, Tensor], Tensor]]


@dataclass
class Args(TrainArgs):
    """Singing voice conversion. The defaults shown are those of the chosen preset."""

    objective: LossFn = without_flag()
    speeds: tuple[float, ...] = ()  # speed-perturbation factors for the content features, which hide the singer
    swap_share: float = 0.0  # probability of blending an example's content features with a random singer's
    envelope_weight: float = 0.0  # weight of the spectral-envelope loss (not in paper)
    mel_weight: float = 45.0  # weight of the mel and STFT losses on the generated waveform
    wave_critic: float = 0.0  # weight of the GAN losses from the multi-period discriminator; 0 omits it
    critic_width: int = 64  # base channel count of the discriminator; 64 is the published size
    spectral_norm: bool = False  # use spectral norm instead of weight norm in the discriminator
    judged_frames: int = 20  # frames in the segment that the discriminator sees; paper synthesises only this segment
    epoch_decay: float = 1.0  # multiply the learning rate by this after each epoch

    _: KW_ONLY
    # resyntheses of each phrase, with another melody, tempo and formants, whose content features it also learns from
    strangers: int = 0
    # validation score that chooses the best model: the mel distance from a stranger's content, or from the phrase's own
    best_by: Literal["stranger_distance", "mel_distance"] = "mel_distance"
    from_scratch: bool = False  # start from random weights, even where the base model pretrained/svc would fit
    base_rate: float = 0.15  # multiplies the learning rate of a run that starts from a base model

    @property
    def frames(self) -> int:
        """The length of a training example, in frames."""
        return round(self.segment_samples / HOP)

    @property
    def synthesises(self) -> bool:
        """Whether the losses need audio, whose synthesis takes most of a step's time."""
        return self.objective is not envelope_losses or bool(self.mel_weight or self.wave_critic)

    def check(self) -> None:
        super().check()
        require(2 <= self.judged_frames <= self.frames, f"--judged_frames must lie between 2 and {self.frames}")
        require(all(0.5 <= speed <= 2 for speed in self.speeds), "--speeds must lie between 0.5 and 2")
        require(self.strangers <= 100, "--strangers must be at most 100")
        require(self.swap_share <= 1, "--swap_share must lie between 0 and 1")
        require(0 < self.epoch_decay <= 1, "--epoch_decay must be above 0 and at most 1")
        gan.check_width(self.critic_width)
        if self.init_from and not self.resumes:
            warn_if_set(self, "with --init_from", "from_scratch")
        if self.from_scratch or self.network is not Singer:
            warn_if_set(self, "without a base model", "base_rate")
        if self.objective is cvae_losses:
            warn_if_set(self, "with --preset paper", "envelope_weight")


def make_example(item: Item, rng: np.random.Generator, cached: dict[tuple, CachedFeatures], args: Args) -> Example:
    """A random crop of a phrase with its features: one row of a `SingingBatch`. A short phrase is padded."""
    features = cached[feature_key(item)]
    tracks = features.tracks  # F0, voicing and loudness
    phrase_frames = len(tracks["f0"])
    unpadded_frames = min(args.frames, phrase_frames)
    first = int(rng.integers(phrase_frames - unpadded_frames + 1))
    span = slice(first, first + unpadded_frames)
    index = first + np.arange(args.frames).clip(max=unpadded_frames - 1)  # the padding repeats the last frame
    mask = (np.arange(args.frames) < unpadded_frames).astype(np.float32)
    view = rng.integers(features.views)  # content as recorded, at one of --speeds, or by one of --strangers
    phase = frame_phases(tracks["f0"][index], rng.random(), HOP / args.model.sample_rate)
    samples = args.frames * HOP if args.synthesises else 0
    example = {
        "wave": read_normalised(item.parts["audio"], first * HOP, samples),
        "content": features.content(view, span)[index - first],
        "f0": tracks["f0"][index],
        "voicing": tracks["voicing"][index] * mask,
        "loudness": tracks["loudness"][index] * mask,
        "phase": phase.astype(np.float32),
        "noise": rng.standard_normal(samples, np.float32),
        "singer": args.model.singers.index(item.group),
        "mask": mask,
        "stretch": np.float32(rng.uniform(0.8, 1.2)),
        "judged_from": rng.integers(max(unpadded_frames - args.judged_frames, 0) + 1),
        "donor": rng.integers(len(args.model.singers)),
        "swap": np.float32(rng.uniform(0.5, 1)),
    }
    if rng.random() >= args.swap_share:
        example["swap"] = np.float32(0)
    if isinstance(args.model, SingerConfig):
        example["envelope"], example["aperiodicity"] = features.spectra(span)[:, index - first]
    return example


def perturb_content(voices: Voices, batch: SingingBatch) -> Tensor:
    """Moves content towards a random singer's by kNN-VC matching, so that only the singer id can give the voice."""
    content = batch["content"].float()
    if not content.is_cpu:  # the loop below skips unblended examples, but would make the host wait for a GPU
        return voices.blend_each(content, batch["donor"], batch["swap"])
    matched = content.clone()
    is_blended = batch["swap"] > 0
    for donor in batch["donor"][is_blended].unique().tolist():
        rows = is_blended & (batch["donor"] == donor)
        matched[rows] = voices.blend(content[rows], donor, share=1)
    return content.lerp(matched, batch["swap"][:, None, None])


def envelope_losses(
    model: nn.Module, raw_model: Singer, batch: SingingBatch, args: Args
) -> tuple[dict[str, Tensor], Tensor]:
    """The losses of `small`: the errors of the spectral envelope, and of how it divides into harmonics and noise."""
    envelope, log_aperiodicity = model(batch)  # (B, N, points) each
    weights = audibility(batch["loudness"])
    true_log_aperiodicity = batch["aperiodicity"].float().clamp(min=1e-4).log()
    envelope_error = weighted_l1(envelope, batch["envelope"], weights)
    noise_error = weighted_l1(log_aperiodicity, true_log_aperiodicity, weights * voiced_share(batch["voicing"]))
    losses = {"loss_envelope": args.envelope_weight * envelope_error, "loss_aperiodicity": 2 * noise_error}
    if not args.synthesises:
        return losses, torch.empty(0)

    fake = raw_model.sing(envelope, log_aperiodicity.exp(), cast(Frames, batch)).sum(1)
    losses["loss_spectrum"] = args.mel_weight * spectrum_error(fake, batch["wave"], args.model.sample_rate)
    return losses, slice_segments(fake, batch["judged_from"] * HOP, args.judged_frames * HOP)


def spectrum_and_envelope_losses(
    model: nn.Module, raw_model: SourceFilter, batch: SingingBatch, args: Args
) -> tuple[dict[str, Tensor], Tensor]:
    """The losses of `small_v1`: a multi-resolution spectral loss on the waveform, and one on the envelopes."""
    rate = args.model.sample_rate
    envelopes, harmonic_and_noise = model(batch)  # log magnitudes (B, N, 2, points), waveforms (B, 2, T)
    fake = harmonic_and_noise.sum(1)
    losses = {"loss_spectrum": args.mel_weight * spectrum_error(fake, batch["wave"], rate)}

    # The waveform tests an envelope only at this note's harmonics. Other pitches need what lies between them too.
    bin_power = (2 * envelopes @ raw_model.spread).exp().sum(2)  # `spread` interpolates from points to bins
    predicted = 0.5 * (bin_power @ filterbank(24, 2 * HOP, rate, fake.device) + FLOOR).log()
    target = log_bands(batch["wave"], 2 * HOP, 24, rate)[:, :-1]
    losses["loss_envelope"] = args.envelope_weight * F.l1_loss(predicted, target)
    return losses, slice_segments(fake, batch["judged_from"] * HOP, args.judged_frames * HOP)


def cvae_losses(
    model: nn.Module, raw_model: SoVits, batch: SingingBatch, args: Args
) -> tuple[dict[str, Tensor], Tensor]:
    """The losses of `paper`: spectral losses on the decoder's and the DSP synthesiser's audio, and the model's own."""
    waves, model_losses = model(batch, batch["judged_from"], args.judged_frames)  # the KL, mel and F0 losses
    fake = waves[:, 0]
    dsp_wave = waves[:, 1] + waves[:, 2]  # harmonics and noise
    real = slice_segments(batch["wave"], batch["judged_from"] * HOP, args.judged_frames * HOP)

    real_mel, real_stft = raw_model.loss_spectra(real)
    fake_mel, _ = raw_model.loss_spectra(fake)
    dsp_mel, dsp_stft = raw_model.loss_spectra(dsp_wave)
    losses = {
        "loss_mel": args.mel_weight * F.l1_loss(fake_mel, real_mel),
        "loss_dsp_mel": args.mel_weight * F.l1_loss(dsp_mel, real_mel),
        "loss_dsp_stft": args.mel_weight * F.l1_loss(dsp_stft, real_stft),
    }
    return losses | {f"loss_{name}": loss for name, loss in model_losses.items()}, fake


def discriminator_loss(discriminator: nn.Module, real: Tensor, fake: Tensor) -> tuple[Tensor, DiscriminatorOutputs]:
    """The discriminator's LSGAN losses on real and on generated audio (2,), and its feature maps of the real audio."""
    outputs = discriminator(torch.cat([real, fake.detach()]))  # one pass for both
    real_outputs, fake_outputs = gan.split_real_fake(outputs)
    return gan.real_and_fake_losses(real_outputs, fake_outputs), real_outputs


def adversarial_losses(
    raw_discriminator: nn.Module, real_outputs: DiscriminatorOutputs, fake: Tensor, args: Args
) -> dict[str, Tensor]:
    """The generator's weighted LSGAN and feature-matching losses."""
    with gan.frozen(raw_discriminator):  # it gets no gradients here, so there are none to synchronise
        fake_outputs = raw_discriminator(fake)
    return {
        "loss_fool": args.wave_critic * 0.5 * gan.generator_loss(fake_outputs),
        "loss_features": args.wave_critic * gan.feature_loss(real_outputs, fake_outputs, with_scores=True),
    }


PRESETS = {
    "small": Args(
        network=Singer,
        model=SingerConfig(),
        objective=envelope_losses,
        max_steps=3000,
        batch_size=32,
        segment_seconds=80 * HOP / 44100,
        learning_rate=2e-3,
        weight_decay=0.1,
        decay_share=0.7,
        balance=0.5,
        valid_share=0.08,
        eval_every=250,
        strangers=4,
        best_by="stranger_distance",
        swap_share=0.5,
        envelope_weight=15,
        mel_weight=0,
    ),
    "small_v1": Args(
        network=SourceFilter,
        model=SourceFilterConfig(),
        objective=spectrum_and_envelope_losses,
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
        objective=cvae_losses,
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


def validate(
    raw_model: VoiceConverter, extractors: FeatureExtractors, items: list[Item]
) -> tuple[Scores, dict[str, Sound], dict[str, Any]]:
    """Mean scores of the phrases resynthesised in their own voices, and the first one's audio and figures."""
    first_sounds, first_tracks = resynthesise(raw_model, extractors, items[0])

    def score(item: Item) -> Scores:
        sounds, tracks = (first_sounds, first_tracks) if item is items[0] else resynthesise(raw_model, extractors, item)
        distance = mel_distance(sounds["source"], sounds["output"])
        return {"mel_distance": distance} | pitch_scores(tracks["source"], tracks["output"])

    scores = metrics.score_all(items, score)  # shares the phrases among the processes, and averages
    source = first_sounds["source"]
    samples = {f"source, sung by {items[0].group}": source} | convert_to_voices(raw_model, extractors, source)
    samples |= {f"{part} part of the resynthesis": first_sounds[part] for part in ("harmonic", "noise")}
    return scores, samples, validation_figures(first_sounds, first_tracks, HOP / source.rate)


def load_model_and_data(
    args: Args, accelerator: Accelerator
) -> tuple[Any, FeatureExtractors, data.Data, dict[tuple, CachedFeatures]]:
    """The model, the F0 and content extractors, the phrases, and each training phrase's cached features."""
    # Recordings are cut into phrases. The model sings only as its training singers, so no singer is held out whole.
    rate = args.model.sample_rate
    known_singers = args.model.singers if args.init_from else ()
    load = partial(
        data.load, args, "speech", rate, new_groups=False, cut=split_on_silence, known_speakers=known_singers
    )
    if args.dry_run:
        load()  # prints the singers and exits, before the encoder is fetched
    extractors, args.model = load_extractors(args.model, args.init_from, accelerator)
    phrases = load()
    args.model = replace(args.model, singers=data.speaker_names(phrases, known_singers, "singers"))
    raw_model = checkpoint.build(args.network, args.model)

    if args.network is Singer and not (args.init_from or args.from_scratch or args.resumes):
        args.init_from = choose_base(args.model, accelerator.print)
    if args.init_from:
        accelerator.print(load_initial_weights(raw_model, args.init_from))

    cached = cache_features(phrases.train, extractors, args.model, HOP, args.speeds, args.strangers)
    store_singers(raw_model, phrases.train, cached)
    if not args.init_from:
        raw_model.voices.fit_scale()  # the mean and deviation by which content features are normalised
    return raw_model, extractors, phrases, cached


def main(args: Args) -> None:
    # The singers' stored content frames are large buffers that never change, so DDP need not broadcast them.
    accelerator = launch.start(args, DistributedDataParallelKwargs(broadcast_buffers=False))
    torch.backends.cudnn.benchmark = True  # every batch has the same shape, so the fastest kernels are worth finding
    raw_model, extractors, phrases, cached = load_model_and_data(args, accelerator)
    examples = Examples(phrases.train, partial(make_example, cached=cached, args=args), args)
    if args.best_by == "stranger_distance":
        valid_features = cache_features(phrases.valid, extractors, args.model, HOP, speeds=(), strangers=1)

    # One optimiser serves both networks. "plain" makes Muon use AdamW for that group.
    groups: list[dict[str, Any]] = [{"params": raw_model.parameters()}]
    raw_discriminator: nn.Module = nn.Identity()  # a placeholder, without --wave_critic
    if args.wave_critic:
        raw_discriminator = MultiPeriodDiscriminator(args.critic_width, args.spectral_norm)
        groups.append({"params": raw_discriminator.parameters(), "plain": True})
        if args.init_from:
            accelerator.print(state.warm_start_part(args.init_from, "critic", raw_discriminator))

    # Call `model` and `discriminator` for forward passes, since they synchronise gradients between processes.
    # The raw modules are only for attributes and for methods other than `forward`.
    model, optimizer = accelerator.prepare(raw_model, make_optimizer(args, *groups))
    discriminator = accelerator.prepare(raw_discriminator) if args.wave_critic else raw_discriminator
    extracted = raw_model.voices.kept[:, :1].clone()  # each singer's first frame, to look for among the restored ones
    # If --output_dir has a checkpoint, this restores the model and whatever is passed by keyword.
    run = Run(accelerator, args, TASK, phrases, raw_model, baseline={}, optimizer=optimizer, critic=raw_discriminator)
    if run.audio_changed:  # the restored singers are from audio that an earlier release read differently
        store_singers(raw_model, phrases.train, cached)
    elif not isinstance(raw_model, Singer):  # whose settings hold a fingerprint of its encoder
        require_same_content(extracted, raw_model.voices.kept)
    began_from_base = run.history.init_settings.get("singers") == []
    rate_factor = args.base_rate if began_from_base else 1  # a low rate keeps what the base has learned

    def validate_and_keep_best() -> None:
        raw_model.eval()
        scores, samples, figures = validate(raw_model, extractors, phrases.valid)
        if args.best_by == "stranger_distance":
            scores |= metrics.score_all(phrases.valid, partial(stranger_distance, raw_model, valid_features))
        raw_model.train()
        samples |= run.previews(partial(convert_to_voices, raw_model, extractors))
        run.keep_best(scores, samples, by=args.best_by, lowest=True)
        run.show(figures)

    if run.starts_fine_tuning:  # --init_from: record the scores before any fine-tuning
        validate_and_keep_best()

    for tensors in run.batches(examples):  # resumes in place, and ends at the budget or on Ctrl-C or SIGTERM
        batch = cast(SingingBatch, tensors)
        if args.swap_share:
            batch["content"] = perturb_content(raw_model.voices, batch)
        with accelerator.accumulate(model, discriminator):
            losses, fake = args.objective(model, raw_model, batch, args)  # fake: (B, judged_frames * HOP)
            if args.wave_critic:
                # Discriminator: tell real audio from generated.
                real = slice_segments(batch["wave"], batch["judged_from"] * HOP, fake.shape[1])
                losses_d, real_outputs = discriminator_loss(discriminator, real, fake)
                accelerator.backward(losses_d.sum())
                run.log(loss_critic=losses_d.sum(), loss_critic_real=losses_d[0], loss_critic_fake=losses_d[1])
                losses |= adversarial_losses(raw_discriminator, real_outputs, fake, args)

            # Generator: reconstruction, adversarial and feature-matching losses.
            loss = torch.stack(list(losses.values())).sum()
            accelerator.backward(loss)
        run.log(loss=loss, **losses)
        if not accelerator.sync_gradients:  # gradients are still accumulating
            continue

        epoch = (run.progress.samples - 1) // examples.per_epoch  # `samples` counts the examples drawn so far
        run.set_rate(optimizer, rate_factor * args.epoch_decay**epoch)  # the learning-rate schedule, times this factor
        # Accelerate's clipping also undoes fp16's loss scale for the whole optimiser, so it may be called only once.
        max_norm = args.clip_norm or math.inf
        grad_norm = accelerator.clip_grad_norm_(model.parameters(), max_norm)
        if args.wave_critic:
            grad_norm = grad_norm.hypot(nn.utils.clip_grad_norm_(discriminator.parameters(), max_norm))
        if run.advance(grad_norm):  # counts the step; false if a gradient is not finite
            optimizer.step()  # both networks
        optimizer.zero_grad()

        if run.due(args.eval_every):
            validate_and_keep_best()
        run.save_if_due()
    run.finish()


if __name__ == "__main__":
    with plain_errors():
        main(parse(TASK, PRESETS, __doc__))
