"""Singing voice conversion: learns the voices in a folder of recordings, with no preprocessing step.

    python train_svc.py --dataset demo --max_minutes 2 --output_dir runs/demo_svc
    python train_svc.py --dataset SINGERS --output_dir runs/small
    python train_svc.py --preset paper --dataset SINGERS --output_dir runs/paper

A model learns to rebuild a phrase from its content features, F0, loudness and singer id. Another id converts it.
`small` is a source-filter synthesiser that starts from a base model, and `paper` is so-vits-svc 4.0-v2.
A preset is a network, a loss and defaults, and nothing else below depends on which one is chosen.
Axes: B batch, N frames, T = N * HOP samples, P points of a spectral envelope.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import DistributedDataParallelKwargs
from torch import Tensor, nn

from common import checkpoint, data, gan, launch, metrics
from common.args import TrainArgs
from common.errors import plain_errors, require
from common.optim import make_optimizer
from common.run import Run
from models import singer, sovits
from models.discriminators import MultiPeriodDiscriminator
from models.layers import slice_segments
from models.voices import HOP
from tasks import parse, svc

TASK = "svc"
Losses = dict[str, Tensor]  # weighted terms, each of which is logged under its name


@dataclass(kw_only=True)
class Args(TrainArgs):
    """Singing voice conversion. The defaults shown are those of the chosen preset."""

    envelope_weight: float = 0.0  # weight of the L1 loss on the spectral envelope (small only)
    mel_weight: float = 0.0  # weight of the spectral losses on the generated waveform
    wave_critic: float = 0.0  # weight of the adversarial and feature-matching losses; 0 omits the discriminator
    critic_width: int = 64  # base channel count of the multi-period discriminator; 64 is the published size
    spectral_norm: bool = False  # use spectral norm instead of weight norm in the discriminator
    judged_frames: int = 20  # length of the segment that paper decodes, and that the discriminator sees
    strangers: int = 0  # copies of each phrase's content with another melody and formants, to hide the singer
    speeds: tuple[float, ...] = ()  # speed-perturbation factors, each of which gives one more copy of the content
    swap_share: float = 0.0  # probability of blending an example's content with a random singer's, as in kNN-VC
    epoch_decay: float = 1.0  # multiply the learning rate by this after each epoch
    from_scratch: bool = False  # start from random weights, even where the base model pretrained/svc would fit
    base_rate: float = 0.15  # multiplies the learning rate of a run that starts from a base model
    # score that chooses the best model; only conversion_error counts the words as well as the voice
    best_by: Literal["mel_distance", "stranger_distance", "conversion_error"] = "mel_distance"
    stop_after: int = 0  # end a fine-tune after this many validations without a better --best_by; 0 never does

    @property
    def frames(self) -> int:
        return round(self.segment_samples / HOP)

    def check(self) -> None:
        super().check()
        require(2 <= self.judged_frames <= self.frames, f"--judged_frames must lie between 2 and {self.frames}")
        require(all(0.5 <= speed <= 2 for speed in self.speeds), "--speeds must lie between 0.5 and 2")
        require(self.strangers <= 100, "--strangers must be at most 100")
        require(self.swap_share <= 1, "--swap_share must lie between 0 and 1")
        require(0 < self.epoch_decay <= 1, "--epoch_decay must be above 0 and at most 1")
        gan.check_width(self.critic_width)


def make_example(item: data.Item, rng: np.random.Generator, features: svc.FeatureCache, args: Args) -> data.Example:
    """A random crop of a phrase. Draw only from `rng`, so that a resumed run sees the same examples."""
    phrase = features[item]
    length = min(args.frames, phrase.frames)
    first = int(rng.integers(phrase.frames - length + 1))
    # wave (T,); f0, voicing, loudness, phase and the padding mask (N,); envelope and aperiodicity (N, P);
    # content (N, width), from the recording or from one of its perturbed copies.
    example = phrase.crop(first, args.frames, rng)
    # White noise drives the synthesis. New noise is slow to draw, so it is drawn only for the losses on the waveform.
    example["noise"] = svc.white_noise(args.frames * HOP, rng, is_new=bool(args.mel_weight or args.wave_critic))
    example["singer"] = args.model.singers.index(item.group)
    example["contour_scale"] = np.float32(rng.uniform(0.8, 1.2))  # augments the input of so-vits-svc's F0 predictor
    example["segment_start"] = rng.integers(max(length - args.judged_frames, 0) + 1)
    example["knn_singer"] = rng.integers(len(args.model.singers))
    knn_weight = rng.uniform(0.5, 1)
    example["knn_weight"] = np.float32(knn_weight if rng.random() < args.swap_share else 0)
    return example


def segment(wave: Tensor, batch: data.Batch, args: Args) -> Tensor:
    """Each example's random segment of (B, T), as (B, judged_frames * HOP)."""
    return slice_segments(wave, batch["segment_start"] * HOP, args.judged_frames * HOP)


def small_losses(model: nn.Module, batch: data.Batch, args: Args) -> tuple[Losses, Tensor | None]:
    """Regresses the spectral envelope and its share of noise. Also returns a generated segment, if one is needed."""
    envelope, log_aperiodicity = model(batch)  # (B, N, P) each
    envelope_error = (envelope - batch["envelope"]).abs().mean(-1)
    aperiodicity_error = (log_aperiodicity - batch["aperiodicity"].clamp(min=1e-4).log()).abs().mean(-1)
    frame_weights = singer.audibility(batch["loudness"])  # (B, N); rests count for little
    voiced_weights = frame_weights * singer.voiced_share(batch["voicing"])
    losses = {
        "loss_envelope": args.envelope_weight * (envelope_error * frame_weights).mean(),
        "loss_aperiodicity": 2 * (aperiodicity_error * voiced_weights).mean(),
    }
    if not (args.mel_weight or args.wave_critic):  # synthesis would double the time of a step
        return losses, None

    wave = singer.synthesise(envelope, log_aperiodicity, batch, args.model.sample_rate).sum(1)  # harmonics + noise
    losses["loss_spectrum"] = args.mel_weight * singer.spectral_loss(wave, batch["wave"], args.model.sample_rate)
    return losses, segment(wave, batch, args)


def paper_losses(model: nn.Module, batch: data.Batch, args: Args) -> tuple[Losses, Tensor]:
    """The losses of so-vits-svc's conditional VAE, and the segment that its decoder generated."""
    output = model(batch, batch["segment_start"], args.judged_frames)
    spectra = partial(sovits.log_spectra, rate=args.model.sample_rate)
    real_mel, real_stft = spectra(segment(batch["wave"], batch, args))
    fake_mel, _ = spectra(output.wave)
    dsp_mel, dsp_stft = spectra(output.harmonics + output.noise)
    losses = {
        "loss_mel": args.mel_weight * F.l1_loss(fake_mel, real_mel),
        "loss_dsp_mel": args.mel_weight * F.l1_loss(dsp_mel, real_mel),
        "loss_dsp_stft": args.mel_weight * F.l1_loss(dsp_stft, real_stft),
        "loss_kl": output.kl,
        "loss_predicted_mel": output.predicted_mel_error,
        "loss_predicted_f0": output.predicted_f0_error,
    }
    return losses, output.wave


# A network of your own is built as `Class(config)`, with `config` annotated as a dataclass whose fields become flags.
# It keeps that subclass of `VoiceConfig` as `self.config`, and infer.py finds it by `--network_file FILE.py`. It has:
#   voices          `Voices(config)`, in which the script stores each singer's median F0 and content frames
#   hop = HOP       the samples between frames
#   chunk_seconds   the length of the pieces into which inference cuts a long recording
#   infer(frames)   the features that models/voices.py lists to (B, 3, T): the voice, its harmonics and its noise
#   singer_axes()   for --init_from only: the name of each tensor that has a slice for each singer, and the axis
# Its `forward` is whatever its loss calls. A loss returns its terms, and a segment for any discriminator or else None.
PRESETS = {
    "small": Args(
        network=singer.Singer,
        model=singer.SingerConfig(pure_fundamental=True),
        objective=small_losses,
        envelope_weight=15,
        strangers=3,
        best_by="conversion_error",
        stop_after=3,
        base_rate=0.25,
        max_steps=3000,
        batch_size=16,
        segment_seconds=80 * HOP / 44100,
        learning_rate=2e-3,
        weight_decay=0.1,
        decay_share=0.7,
        balance=0.5,
        valid_share=0.08,
        eval_every=50,
        max_eval_files=8,
    ),
    "paper": Args(
        network=sovits.SoVits,
        model=sovits.SoVitsConfig(),
        objective=paper_losses,
        mel_weight=45,
        wave_critic=1,
        max_steps=500_000,
        batch_size=6,
        segment_seconds=540 * HOP / 44100,
        optimizer="adamw",
        learning_rate=2e-4,
        betas=(0.8, 0.99),
        weight_decay=0.01,
        warmup_steps=0,
        decay_share=0,
        epoch_decay=0.998,
        clip_norm=0,
        auto_bf16=False,
        save_every=1000,
    ),
}


def validate(run: Run, raw_model: svc.VoiceConverter, encoder: svc.ContentEncoder, args: Args) -> None:
    """Converts each held-out phrase to its own voice and to another, and keeps the model if it is the best."""
    features = svc.FeatureCache(run.data.valid, encoder, args.model, strangers=1)

    def score(item: data.Item) -> metrics.Scores:
        vocal = svc.AnalysedVocal(raw_model, encoder, item.parts["audio"].sound())
        singer_id = args.model.singers.index(item.group)
        # From a perturbed copy of the content, the model cannot rebuild the voice by copying it.
        stranger_distance = svc.perturbed_mel_distance(raw_model, features[item], singer_id)
        # Words are lost where a voice must sing sounds that its own recordings lack, so the next singer sings these.
        content_distance = svc.content_distance(vocal, (singer_id + 1) % len(args.model.singers))
        scores = svc.reconstruction_scores(vocal, singer_id)
        return scores | {"stranger_distance": stranger_distance, "content_distance": content_distance}

    raw_model.eval()
    scores = metrics.score_all(run.data.valid, score)  # shares the phrases among the processes, and averages
    # In a product, 1% of the words weighs as much as 1% of the voice.
    scores["conversion_error"] = scores["stranger_distance"] * scores["content_distance"]
    samples, figures = svc.report_samples(raw_model, encoder, run.data.valid[0])
    samples |= run.previews(partial(svc.convert_to_voices, raw_model, encoder))  # the --preview files
    raw_model.train()
    run.keep_best(scores, samples, by=args.best_by, lowest=True)
    run.show(figures)


def main(args: Args) -> None:
    # Each singer's stored content frames are a large buffer that never changes, so DDP need not broadcast it.
    accelerator = launch.start(args, DistributedDataParallelKwargs(broadcast_buffers=False))

    # Recordings are cut into phrases. The model's config gains the singers' names and the speech encoder's width.
    phrases, encoder, args.model = svc.load_data(args, accelerator)

    # Generator. It starts from --init_from, or else from the base model if that fits.
    raw_model = checkpoint.build(args.network, args.model)
    if not args.init_from and not args.from_scratch:
        args.init_from = svc.base_model_for(args)
    if args.init_from:
        svc.load_initial_weights(raw_model, args.init_from)
    groups: list[dict] = [{"params": raw_model.parameters()}]

    # Discriminator. It shares the optimiser, because fp16 has only one loss scale. "plain" makes Muon use AdamW.
    raw_discriminator = None
    if args.wave_critic:
        raw_discriminator = MultiPeriodDiscriminator(args.critic_width, args.spectral_norm)
        gan.warm_start(raw_discriminator, args.init_from)
        groups.append({"params": raw_discriminator.parameters(), "plain": True})

    # Each phrase's F0, loudness and content features are extracted once, and cached.
    features = svc.FeatureCache(phrases.train, encoder, args.model, args.strangers, args.speeds)
    examples = data.Examples(phrases.train, partial(make_example, features=features, args=args), args)
    svc.store_singers(raw_model, phrases.train, features)  # each singer's median F0 and kNN-VC frames
    if not args.init_from:
        raw_model.voices.fit_scale()  # the mean and deviation by which content features are standardised

    # The prepared modules synchronise gradients between processes. The raw ones are for everything else.
    model, discriminator, optimizer = accelerator.prepare(raw_model, raw_discriminator, make_optimizer(args, *groups))
    # If --output_dir has a checkpoint, this restores the model and whatever is passed by keyword.
    run = Run(accelerator, args, TASK, phrases, raw_model, {}, optimizer=optimizer, critic=raw_discriminator)
    svc.check_restored_singers(run, features)
    rate_factor = args.base_rate if svc.began_from_base(run) else 1  # a low rate keeps what the base has learned
    if run.starts_fine_tuning:  # record the scores that fine-tuning has to beat
        validate(run, raw_model, encoder, args)

    torch.backends.cudnn.benchmark = True  # every batch has the same shape, unlike the phrases that were encoded above
    for batch in run.batches(examples):  # resumes in place, and ends at the budget or on Ctrl-C or SIGTERM
        if args.swap_share:
            batch["content"] = raw_model.voices.blend_each(batch["content"], batch["knn_singer"], batch["knn_weight"])
        with accelerator.accumulate(model, discriminator):
            losses, fake = args.objective(model, batch, args)
            if raw_discriminator:
                # The discriminator learns to tell real audio from generated, in one pass for both.
                real = segment(batch["wave"], batch, args)
                on_real, on_fake = gan.split_real_fake(discriminator(torch.cat([real, fake.detach()])))
                loss_discriminator = gan.discriminator_loss(on_real, on_fake)
                accelerator.backward(loss_discriminator)
                run.log(loss_discriminator=loss_discriminator)

                # The generator learns to pass as real, and to match the features of real audio.
                with gan.frozen(raw_discriminator):
                    on_fake = raw_discriminator(fake)
                losses["loss_adversarial"] = args.wave_critic * 0.5 * gan.generator_loss(on_fake)
                losses["loss_features"] = args.wave_critic * gan.feature_loss(on_real, on_fake, with_scores=True)
            loss = torch.stack(list(losses.values())).sum()
            accelerator.backward(loss)
        run.log(loss=loss, **losses)
        if not accelerator.sync_gradients:  # gradients are still accumulating
            continue

        epoch = (run.progress.samples - 1) // examples.per_epoch
        run.set_rate(optimizer, rate_factor * args.epoch_decay**epoch)  # the learning-rate schedule, times this factor
        grad_norm = gan.clip_each(accelerator, [model, discriminator], args.clip_norm or math.inf)
        if run.advance(grad_norm):  # counts the step; false if a gradient is not finite
            optimizer.step()
        optimizer.zero_grad()

        if run.due(args.eval_every):
            validate(run, raw_model, encoder, args)
            svc.stop_if_stale(run, args.stop_after)
        run.save_if_due()  # writes a checkpoint and last/
    run.finish()  # writes the report, and uploads best/ with --push_to_hub


if __name__ == "__main__":
    with plain_errors():
        main(parse(TASK, PRESETS, __doc__))
