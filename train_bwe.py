"""Bandwidth extension: learns to restore the high band of narrow-band speech.

    python train_bwe.py --dataset demo --max_minutes 2 --output_dir runs/demo_bwe
    python train_bwe.py --dataset SPEECH --max_minutes 10 --output_dir runs/small
    python train_bwe.py --preset calls --dataset SPEECH --output_dir runs/calls
    python train_bwe.py --preset paper --dataset VCTK --output_dir runs/paper

`small` predicts the missing band's spectral envelope, `calls` does so for real calls, and `paper` is mdctGAN.
A preset is a network, a loss and defaults, and nothing else below depends on which one is chosen.
Axes: B batch, T samples, N frames, F frequency bins.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import checkpoint, data, gan, launch, metrics
from common.audio import Sound
from common.errors import plain_errors, require
from common.optim import make_optimizer
from common.run import Run
from models import extender, mdctgan
from models.call_extender import CallExtender
from models.discriminators import BandwidthDiscriminator, NamedOutputs, WaveAndMdct
from tasks import bwe, parse

TASK = "bwe"
MDCT = mdctgan.Mdct()  # from a waveform (B, T) to its compressed MDCT (B, N, F); it has no weights
Losses = dict[str, Tensor]  # weighted terms, each of which is logged under its name


# The base class has the flags of the data: input rates, augmentation and the damage of calls.
@dataclass(kw_only=True)
class Args(bwe.PairArgs):
    """Bandwidth extension. The defaults shown are those of the chosen preset."""

    lsd_weight: float = 0.0  # weight of the log-spectral distance loss
    magnitude_weight: float = 0.0  # weight of the loss on compressed magnitudes, which favours fricatives and bass
    mdct_l1_weight: float = 0.0  # weight of the L1 loss on the compressed MDCT
    mdct_critic: float = 0.0  # weight of the GAN losses from mdctGAN's multi-scale patch discriminator; 0 omits it
    wave_critic: float = 0.0  # weight of the GAN losses from the multi-period discriminator; 0 omits it
    stft_critic: float = 0.0  # weight of the GAN losses from the multi-resolution STFT discriminator; 0 omits it
    critic_width: int = 64  # base channel count of the discriminators; 64 is the published size
    fine_only_steps: int = 0  # freeze mdctGAN's coarse path for this many steps at the start (paper only)
    free_low_band: bool = False  # suppress the generator's change to the input's band only at inference (paper only)

    @property
    def discriminators(self) -> dict[str, float]:
        """The names of the discriminators in use, with the weights of their GAN losses."""
        weights = {"mdct": self.mdct_critic, "wave": self.wave_critic, "stft": self.stft_critic}
        return {name: weight for name, weight in weights.items() if weight}

    def check(self) -> None:
        super().check()
        has_loss = self.lsd_weight or self.magnitude_weight or self.mdct_l1_weight or self.discriminators
        require(has_loss, "every loss has a weight of zero")
        gan.check_width(self.critic_width)


def spectral_losses(log_power: Tensor, batch: data.Batch, args: Args) -> Losses:
    """Compares a generated log10 power spectrogram (B, N, F) with the target's, as far up as the target reaches."""
    target = extender.log_spectrogram(batch["wide"])
    hertz = torch.fft.rfftfreq(extender.FFT, 1 / args.model.sample_rate, device=target.device)
    in_target_band = hertz <= batch["top"][:, None, None]
    losses = {}
    if args.lsd_weight:
        error = (log_power - target) * in_target_band
        losses["loss_lsd"] = args.lsd_weight * (error.square().mean(-1) + 1e-8).sqrt().mean()
    if args.magnitude_weight:
        magnitude = (0.15 * math.log(10) * log_power).exp()  # raised to the power 0.3
        target_magnitude = (0.15 * math.log(10) * target).exp()
        error = (magnitude - target_magnitude) * in_target_band
        # A symmetric loss leaves too little energy wherever the level is uncertain, as in a telephone's fricatives.
        error = torch.where(error < 0, 1.6 * error, error)
        bin_weights = 1000 / (hertz + 500)  # about as the mel scale weights them
        relative_error = (error.square() * bin_weights).mean((1, 2)) / target_magnitude.square().mean((1, 2))
        losses["loss_magnitude"] = args.magnitude_weight * relative_error.mean()
    return losses


def envelope_losses(model: nn.Module, batch: data.Batch, args: Args) -> tuple[Losses, WaveAndMdct | None]:
    """The losses of a network that predicts log power. Also returns the generated audio, if any loss needs it."""
    needs_wave = bool(args.mdct_l1_weight or args.discriminators)  # synthesis would slow a step down
    log_power, wave = model(batch["narrow"], batch["keep"], synthesise=needs_wave)  # (B, N, F) and (B, T)
    losses = spectral_losses(log_power, batch, args)
    if not needs_wave:
        return losses, None

    mdct = MDCT(wave)
    if args.mdct_l1_weight:
        losses["loss_mdct_l1"] = args.mdct_l1_weight * F.l1_loss(mdct, MDCT(batch["wide"]))
    return losses, WaveAndMdct(wave, mdct)


def mdct_losses(model: nn.Module, batch: data.Batch, args: Args) -> tuple[Losses, WaveAndMdct]:
    """The losses of a network that predicts the MDCT, and the generated audio. The paper has only the GAN's losses."""
    # A low band that is copied from the input would tell the discriminator which audio is generated.
    keep = torch.zeros_like(batch["keep"]) if args.free_low_band else batch["keep"]
    mdct = model(batch["narrow"], keep)  # (B, N, F)
    wave = MDCT.inverse(mdct, batch["wide"].shape[-1])
    losses = {}
    if args.lsd_weight or args.magnitude_weight:
        losses = spectral_losses(extender.log_spectrogram(wave), batch, args)
    if args.mdct_l1_weight:
        losses["loss_mdct_l1"] = args.mdct_l1_weight * F.l1_loss(mdct, MDCT(batch["wide"]))
    return losses, WaveAndMdct(wave, mdct)


def discriminator_losses(on_real: NamedOutputs, on_fake: NamedOutputs) -> Tensor:
    """The discriminators' summed least-squares losses (2,): on real audio, and on generated audio."""
    weights = {"mdct": 0.5, "wave": 1, "stft": 1}  # as published
    losses = [weights[name] * gan.real_and_fake_losses(on_real[name], on_fake[name]) for name in on_real]
    return torch.stack(losses).sum(0)


def adversarial_losses(on_real: NamedOutputs, on_fake: NamedOutputs, args: Args) -> Losses:
    """The generator's adversarial and feature-matching losses from each discriminator."""
    adversarial_weights = {"mdct": 1, "wave": 0.5, "stft": 0.5}  # as published
    feature_weights = {"mdct": 10 / 3, "wave": 1, "stft": 1}
    losses = {}
    for name, weight in args.discriminators.items():
        # mdctGAN leaves the logits out of feature matching.
        feature_loss = gan.feature_loss(on_real[name], on_fake[name], with_scores=name != "mdct")
        losses[f"loss_{name}_adversarial"] = weight * adversarial_weights[name] * gan.generator_loss(on_fake[name])
        losses[f"loss_{name}_features"] = weight * feature_weights[name] * feature_loss
    return losses


# A network of your own is built as `Class(config)`, with `config` annotated as a dataclass whose fields become flags.
# It keeps that as `self.config`, and infer.py finds it by `--network_file FILE.py`. It also has:
#   config.sample_rate   the output's
#   config.input_rate    the one input sample rate to train for, or 0 for many
#   chunk_seconds        the length of the pieces into which inference cuts a long recording
#   hop                  the samples between its frames, at whose multiples those pieces begin; 1 if it has none
#   infer(wave, keep)    (B, 1, T) at the output's rate, intact up to `keep` Hz, to wide-band (B, 1, T), for any T;
#                        here `keep` is one float, and in a training batch a tensor (B,)
# Its `forward` is whatever its loss calls. A loss returns its terms, and the audio for any discriminator or else None.
PRESETS = {
    "small": Args(
        network=extender.Extender,
        model=extender.ExtenderConfig(),
        objective=envelope_losses,
        lsd_weight=1.0,
        max_steps=10_000,
        batch_size=16,
        segment_seconds=0.768,
        learning_rate=2e-3,
        weight_decay=0.2,
        balance=1.0,
        speed=0.15,
        eq_db=2.0,
        gain_db=6.0,
        hiss_share=0.3,
        measure_bandwidth=True,
    ),
    "paper": Args(
        network=mdctgan.MdctGAN,
        model=mdctgan.MdctGANConfig(resampler="torchaudio"),
        objective=mdct_losses,
        mdct_critic=1.0,
        free_low_band=True,
        resample_valid=True,
        max_steps=260_000,
        batch_size=20,
        segment_seconds=32_512 / 48_000,
        optimizer="adam",
        learning_rate=1.5e-4,
        betas=(0.5, 0.999),
        warmup_steps=0,
        clip_norm=0,
        eval_every=2000,
        save_every=2000,
    ),
}
PRESETS["calls"] = replace(
    PRESETS["small"],
    network=CallExtender,
    model=extender.ExtenderConfig(sibilant_db=6),
    call_share=0.6,
    magnitude_weight=40,
)


def validate(run: Run, raw_model: bwe.BandwidthExtender, pairs: list[tuple[Sound, Sound]]) -> None:
    """Extends each held-out recording, as infer.py would, and keeps the model if it is the best so far."""

    def extend(narrow: Sound) -> Sound:
        return bwe.extend(raw_model, narrow, bandwidth=narrow.rate / 2)

    raw_model.eval()
    # This shares the pairs among the processes, and averages their scores.
    scores = metrics.score_all(pairs, lambda pair: bwe.validation_scores(*pair, extended=extend(pair[0])))
    narrow, wide = pairs[0]
    extended = Sound.of(extend(narrow).read(), wide.rate)
    samples = {"input": narrow.to(wide.rate, channels=1), "extended": extended, "original": wide}  # for the report
    samples |= run.previews(lambda preview: {"extended": bwe.extend_detected(raw_model, preview)})
    raw_model.train()
    run.keep_best(scores, samples, by="lsd", lowest=True)


def main(args: Args) -> None:
    accelerator = launch.start(args)
    torch.backends.cudnn.benchmark = True  # every batch has the same shape
    MDCT.to(accelerator.device)

    # Generator. A config with `chunk_samples` is of a network that must infer at the length that it was trained on.
    if hasattr(args.model, "chunk_samples"):
        args.model = replace(args.model, chunk_samples=args.segment_samples)
    raw_model = checkpoint.build(args.network, args.model)
    require(hasattr(raw_model, "coarse") or not args.fine_only_steps, "--fine_only_steps needs --preset paper")
    if args.init_from:
        checkpoint.load_weights(raw_model, checkpoint.read_weights(args.init_from), args.init_from)
    groups: list[dict] = [{"params": raw_model.parameters()}]

    # Discriminators. They share the optimiser, because fp16 has only one loss scale. "plain" makes Muon use AdamW.
    raw_discriminator = None
    if args.discriminators:
        raw_discriminator = BandwidthDiscriminator(args.discriminators, args.critic_width)
        gan.warm_start(raw_discriminator, args.init_from)
        groups.append({"params": raw_discriminator.parameters(), "plain": True})

    # Data. An example is a crop of wide-band speech with random parameters, from which the loop makes a pair.
    speech = data.load(args, "speech", args.model.sample_rate, check=bwe.reject_narrow_band)
    examples = data.Examples(speech.train, partial(bwe.draw_example, args=args), args)
    valid_pairs = bwe.validation_pairs(speech.valid, args)
    baseline = metrics.score_all(valid_pairs, lambda pair: bwe.validation_scores(*pair, extended=pair[0]))

    # The prepared modules synchronise gradients between processes. The raw ones are for everything else.
    model, discriminator, optimizer = accelerator.prepare(raw_model, raw_discriminator, make_optimizer(args, *groups))
    # If --output_dir has a checkpoint, this restores the model and whatever is passed by keyword.
    run = Run(accelerator, args, TASK, speech, raw_model, baseline, optimizer=optimizer, critic=raw_discriminator)
    if run.starts_fine_tuning:  # record the scores of --init_from, which fine-tuning has to beat
        validate(run, raw_model, valid_pairs)

    for params in run.batches(examples):  # resumes in place, and ends at the budget or on Ctrl-C or SIGTERM
        # narrow and wide (B, T); keep (B,), the Hz up to which the input is intact; top (B,), where the target ends.
        batch = bwe.make_pairs(params, args)
        with accelerator.accumulate(model, discriminator):
            losses, fake = args.objective(model, batch, args)  # runs the generator; only discriminators need `fake`
            if raw_discriminator:
                # The discriminators learn to tell real audio from generated, in one pass for both.
                narrow_mdct = MDCT(batch["narrow"])  # mdctGAN's discriminator is conditioned on the input
                real = WaveAndMdct(batch["wide"], MDCT(batch["wide"]))
                on_real, on_fake = discriminator(narrow_mdct, real, fake.detach())  # feature maps for each audio given
                loss_real, loss_fake = discriminator_losses(on_real, on_fake)
                accelerator.backward(loss_real + loss_fake)
                run.log(loss_discriminator=loss_real + loss_fake)
                run.log(loss_discriminator_real=loss_real, loss_discriminator_fake=loss_fake)

                # The generator learns to pass as real, and to match the features of real audio, which are detached.
                with gan.frozen(raw_discriminator):  # it gets no gradients here, so there are none to synchronise
                    (on_fake,) = raw_discriminator(narrow_mdct, fake)
                losses |= adversarial_losses(on_real, on_fake, args)
            loss = sum(losses.values())
            accelerator.backward(loss)
        run.log(loss=loss, **losses)  # any name will do: its mean goes to metrics.jsonl, TensorBoard and the report
        if not accelerator.sync_gradients:  # gradients are still accumulating
            continue

        if run.step < args.fine_only_steps:
            raw_model.coarse.zero_grad()  # the optimiser skips what has no gradient
        run.set_rate(optimizer)  # the learning-rate schedule: warm-up, a constant rate, then linear decay
        # This clips each network's gradient separately, and gives their joint norm.
        grad_norm = gan.clip_each(accelerator, [model, discriminator], args.clip_norm or math.inf)
        if run.advance(grad_norm):  # counts the step; false if a gradient is not finite
            optimizer.step()
        optimizer.zero_grad()

        if run.due(args.eval_every):  # every so many steps, and at the last one
            validate(run, raw_model, valid_pairs)
        run.save_if_due()  # a checkpoint: every --save_every steps, after a validation, and before stopping
    run.finish()  # writes the report, and uploads with --push_to_hub


if __name__ == "__main__":
    with plain_errors():
        main(parse(TASK, PRESETS, __doc__))
