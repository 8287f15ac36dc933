"""Bandwidth extension: learns to restore the high band of narrow-band speech.

    accelerate launch train_bwe.py --dataset demo --max_minutes 2 --output_dir runs/demo_bwe
    accelerate launch train_bwe.py --dataset SPEECH --max_minutes 10 --output_dir runs/small
    accelerate launch train_bwe.py --preset calls --dataset SPEECH --output_dir runs/calls
    accelerate launch train_bwe.py --preset paper --dataset VCTK --output_dir runs/paper

`small` predicts the missing band's spectral envelope, `calls` does so for real calls, and `paper` is mdctGAN.
See docs/bwe.md for the task, and docs/code.md for what each `run.*` call does.
"""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import checkpoint, data, gan, launch, metrics
from common.audio import Sound
from common.data import Batch, Example, Examples, Item
from common.errors import plain_errors, require
from common.flags import TrainArgs, require_positive, without_flag
from common.gan import DiscriminatorOutputs
from common.metrics import Scores
from common.optim import make_optimizer
from common.run import Run, state
from models.call_extender import CallExtender
from models.discriminators import (
    DiscriminatorDict,
    MultiPeriodDiscriminator,
    MultiResolutionDiscriminator,
    MultiScalePatchDiscriminator,
)
from models.extender import Extender, ExtenderConfig
from models.layers import power, stft
from models.mdctgan import Mdct, MdctGAN, MdctGANConfig, with_magnitude
from tasks import degrade, parse
from tasks.bwe import calls, sinc
from tasks.bwe.inference import BandwidthExtender, Options, extend, make_job
from tasks.bwe.scoring import bandwidth_scores
from tasks.degrade.bandwidth import MIN_BANDWIDTH, PASSBAND_SHARE, clip_bandwidth, find_bandwidth
from tasks.degrade.effects import Segment

TASK = "bwe"
VALID_SECONDS = 10
SHORTFALL_FACTOR = 1.6  # in the magnitude loss, how much more an error counts if the output is too quiet
# In flags and logs, "critic" is an LSGAN discriminator, and "fool" the generator's adversarial loss.
# Axes: B batch, T samples, N frames, F frequency bins.
# The losses compare audio in up to three forms, by these keys:
#   "wave": the waveform (B, T)    "level": its log10 power (B, N, F)    "image": its compressed MDCT (B, N, F)
Outputs = dict[str, Tensor]
# In this script a preset's `objective` is the generator's forward pass, since both presets share the losses.
ForwardFn = Callable[[Any, Any, Batch, Mdct, set[str]], Outputs]  # (model, raw_model, batch, mdct, needed forms)


@dataclass
class Args(TrainArgs):
    """Bandwidth extension. The defaults shown are those of the chosen preset."""

    objective: ForwardFn = without_flag()
    # lowest and highest input sample rate to train for, unless --input_rate fixes one
    input_rates: tuple[int, int] = (6800, 34_000)
    speed: float = 0.0  # largest relative speed perturbation of an example
    eq_db: float = 0.0  # standard deviation of an example's random equaliser, in dB
    gain_db: float = 0.0  # standard deviation of an example's random gain, in dB
    hiss_share: float = 0.0  # probability of adding a faint coloured noise floor to an example
    lsd_weight: float = 0.0  # weight of the log-spectral distance loss
    mdct_l1_weight: float = 0.0  # weight of the L1 loss on the compressed MDCT
    mdct_critic: float = 0.0  # weight of the GAN losses from mdctGAN's multi-scale patch discriminator; 0 omits it
    wave_critic: float = 0.0  # weight of the GAN losses from the multi-period discriminator; 0 omits it
    stft_critic: float = 0.0  # weight of the GAN losses from the multi-resolution STFT discriminator; 0 omits it
    critic_width: int = 64  # base channel count of the discriminators; 64 is the published size
    fine_only_steps: int = 0  # freeze mdctGAN's coarse path for this many steps at the start (paper only)
    valid_seconds: float = VALID_SECONDS  # validate on this many seconds from the start of each file

    _: KW_ONLY
    call_share: float = 0.0  # probability that an input is damaged as in a call: band-pass, codec and residual noise
    magnitude_weight: float = 0.0  # weight of the loss on compressed magnitudes, which favours fricatives and bass
    # measure where each target's treble ends, as for MP3 files, instead of going by its sample rate
    measure_bandwidth: bool = False

    def check(self) -> None:
        super().check()
        require_positive(self, "valid_seconds")
        input_rates = [self.model.input_rate] if self.model.input_rate else self.input_rates
        require(
            2 * MIN_BANDWIDTH <= input_rates[0] <= input_rates[-1] < self.model.sample_rate,
            f"--input_rate and --input_rates must lie between {2 * MIN_BANDWIDTH} "
            f"and the model's {self.model.sample_rate} Hz",
        )
        weights = [self.lsd_weight, self.magnitude_weight, self.mdct_l1_weight, *self.critics.values()]
        require(any(weights), "every loss has a weight of zero")
        gan.check_width(self.critic_width)
        if self.fine_only_steps:
            require(isinstance(self.model, MdctGANConfig), "--fine_only_steps needs --preset paper")
        require(self.speed < 0.5, "--speed must be under 0.5")

    @property
    def critics(self) -> dict[str, float]:
        """The discriminators in use, by their names in DISCRIMINATORS, with their weights."""
        weights = {"mdct": self.mdct_critic, "wave": self.wave_critic, "stft": self.stft_critic}
        return {name: weight for name, weight in weights.items() if weight}


class DiscriminatorRecipe(NamedTuple):
    """A discriminator's class, and the published weights of its three losses."""

    network: Callable[[int], nn.Module]
    discriminator_weight: float
    adversarial_weight: float
    feature_weight: float


DISCRIMINATORS = {
    "mdct": DiscriminatorRecipe(MultiScalePatchDiscriminator, 0.5, adversarial_weight=1, feature_weight=10 / 3),
    "wave": DiscriminatorRecipe(MultiPeriodDiscriminator, 1, adversarial_weight=0.5, feature_weight=1),
    "stft": DiscriminatorRecipe(MultiResolutionDiscriminator, 1, adversarial_weight=0.5, feature_weight=1),
}


def reject_narrow_band(item: Item) -> str | None:
    """The reason to skip a recording that has no high band to learn from, or None to keep it."""
    clip = item.parts["audio"]
    bandwidth = find_bandwidth(clip.part(0, 5 * clip.rate).sound())
    if bandwidth < 0.3 * clip.rate:
        return f"it has no treble to learn from: it ends at {bandwidth / 1000:.1f} kHz"
    return None


def sample_example(item: Item, rng: np.random.Generator, args: Args) -> Example:
    """A random crop, and the random parameters with which `make_pairs` augments and low-passes it."""
    clip = item.parts["audio"]
    crop, crop_samples = degrade.crop_for_speed(clip, args.segment_samples, args.speed, rng)
    gain = 10 ** (rng.normal(0, args.gain_db) / 20)

    hiss_offset = rng.integers(degrade.NOISE_OFFSETS)
    hiss_eq = degrade.sample_eq(rng, ripple=1.5, tilt=(-6, 0))
    hiss_rms = clip.std * 10 ** rng.uniform(-3, -1.5)
    if rng.random() >= args.hiss_share:
        hiss_rms = 0
    eq = degrade.sample_eq(rng, ripple=args.eq_db, tilt=(-args.eq_db / 2, args.eq_db / 2))

    input_rate = args.model.input_rate or math.exp(rng.uniform(*np.log(args.input_rates)))  # log-uniform
    is_call = args.call_share > 0 and rng.random() < args.call_share
    if is_call and not args.model.input_rate and rng.random() < calls.TELEPHONE_SHARE:
        input_rate = np.clip(calls.TELEPHONE_RATE * rng.uniform(0.88, 1.03), *args.input_rates)
    bandwidth = input_rate / 2
    # The target itself is band-limited if it was recorded at a lower sample rate or as MP3, or is slowed down here.
    recorded_rate = 2 * clip_bandwidth(clip) if args.measure_bandwidth else min(clip.rate, clip.native_rate)
    target_rate = recorded_rate * crop_samples / args.segment_samples
    example = {
        "crop": crop,
        "host_samples": crop_samples,  # keys that begin with host_ stay on the CPU
        "hiss": hiss_offset,
        "hiss_eq": hiss_eq,
        "hiss_level": np.float32(hiss_rms),
        "eq": eq + np.float32(math.log(gain)),  # log gains
        "filter": degrade.sample_lowpass(bandwidth, rng),
        "keep": np.float32(PASSBAND_SHARE * bandwidth),  # Hz below which the generator passes its input through
        "top": np.float32(min(clip.rate, target_rate) / 2),  # Hz above which the target has nothing to learn
    }
    if args.call_share:
        example |= calls.draw_call(is_call, bandwidth, clip.std * gain, Segment(args.segment_samples, clip.rate), rng)
    return example


def make_pairs(params: Batch, args: Args) -> Batch:
    """Turns a batch of `sample_example` into wide-band targets and narrow-band inputs, (B, T), on its device."""
    samples = args.segment_samples
    rate = args.model.sample_rate
    # All of these are complex spectra of the whole segment.
    hiss = degrade.white_noise_spectrum(params["hiss"], samples) * degrade.eq_response(params["hiss_eq"], samples, rate)
    hiss = degrade.normalise_rms(hiss, params["hiss_level"][:, None])
    speech = degrade.speed_perturb(samples, params["crop"], params["host_samples"])
    wide = (speech + hiss) * degrade.eq_response(params["eq"], samples, rate)
    frequencies = torch.fft.rfftfreq(samples, 1 / rate, device=wide.device)
    damaged = calls.degrade_calls(wide, params, Segment(samples, rate)) if args.call_share else wide
    narrow = degrade.apply_lowpass(damaged, frequencies, params["filter"])
    pairs = {
        "wide": degrade.to_waveform(wide, samples),
        "narrow": degrade.to_waveform(narrow, samples),
        "keep": params["keep"],
        "top": params["top"],
    }
    if sinc.is_used_by(args.model):  # one fixed resampler takes the place of the random filters
        pairs["narrow"] = sinc.down_and_up(degrade.to_waveform(damaged, samples), rate, args.model.input_rate)
        pairs["keep"] = torch.full_like(params["keep"], args.model.input_rate / 2)
    return pairs


def log_power(wave: Tensor) -> Tensor:
    """(B, T) to log10 power (B, N, F), as the log-spectral distance defines it."""
    window = torch.hann_window(2048, device=wave.device)
    return power(stft(wave, window, 512)).clamp(min=1e-8).log10()


def _compressed(level: Tensor) -> Tensor:
    """From log10 power to the magnitude raised to the power 0.3."""
    return (0.15 * math.log(10) * level).exp()


def extender_outputs(model: nn.Module, raw_model: Extender, batch: Batch, mdct: Mdct, needed: set[str]) -> Outputs:
    """The forward pass of `small`, which predicts log power. The other forms are derived only if a loss needs them."""
    outputs = {"level": model(batch["narrow"], batch["keep"])}
    if "wave" in needed or "image" in needed:
        outputs["wave"] = raw_model.render(batch["narrow"], batch["keep"], outputs["level"])
        outputs["image"] = mdct(outputs["wave"])
    return outputs


def mdctgan_outputs(model: nn.Module, raw_model: MdctGAN, batch: Batch, mdct: Mdct, needed: set[str]) -> Outputs:
    """The forward pass of `paper`, which predicts the MDCT. The other forms are derived only if a loss needs them."""
    outputs = {"image": model(batch["narrow"], batch["keep"])}
    if "wave" in needed or "level" in needed:
        outputs["wave"] = mdct.inverse(outputs["image"], batch["wide"].shape[-1])
        outputs["level"] = log_power(outputs["wave"])
    return outputs


PRESETS = {
    "small": Args(
        network=Extender,
        model=ExtenderConfig(),
        objective=extender_outputs,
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
        lsd_weight=1.0,
        measure_bandwidth=True,
    ),
    "paper": Args(
        network=MdctGAN,
        model=MdctGANConfig(),
        objective=mdctgan_outputs,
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
        mdct_critic=1.0,
    ),
}
PRESETS["calls"] = replace(PRESETS["small"], network=CallExtender, call_share=0.6, magnitude_weight=40)


def needed_outputs(args: Args) -> set[str]:
    """The forms of the generator's output that the chosen losses read."""
    needed = set()
    if args.lsd_weight or args.magnitude_weight:
        needed.add("level")
    if args.mdct_l1_weight or args.critics:
        needed.add("image")
    if args.wave_critic or args.stft_critic:
        needed.add("wave")
    return needed


def reconstruction_losses(fake: Outputs, batch: Batch, mdct: Mdct, args: Args) -> dict[str, Tensor]:
    """The weighted losses that compare the generator's output with the target directly."""
    losses = {}
    if args.lsd_weight or args.magnitude_weight:
        frequencies = torch.fft.rfftfreq(2048, 1 / args.model.sample_rate, device=batch["top"].device)
        in_target_band = frequencies <= batch["top"][:, None, None]
        target = log_power(batch["wide"])
    if args.lsd_weight:
        error = (fake["level"] - target) * in_target_band
        losses["loss_lsd"] = args.lsd_weight * (error.square().mean(-1) + 1e-8).sqrt().mean()
    if args.magnitude_weight:
        error = (_compressed(fake["level"]) - _compressed(target)) * in_target_band
        # A symmetric loss leaves too little energy wherever the level is uncertain, as in a telephone's fricatives.
        error = torch.where(error < 0, SHORTFALL_FACTOR * error, error)
        bin_weights = 1000 / (frequencies + 500)  # about as the mel scale weights them
        relative_error = (error.square() * bin_weights).mean((1, 2)) / _compressed(target).square().mean((1, 2))
        losses["loss_magnitude"] = args.magnitude_weight * relative_error.mean()
    if args.mdct_l1_weight:
        losses["loss_mdct_l1"] = args.mdct_l1_weight * F.l1_loss(fake["image"], mdct(batch["wide"]))
    return losses


def discriminator_inputs(outputs: Outputs, narrow_mdct: Tensor, args: Args) -> dict[str, Tensor]:
    """Each discriminator's input. mdctGAN's is conditional, so it also gets the narrow-band MDCT."""
    conditioned = torch.cat([narrow_mdct[:, None], with_magnitude(outputs["image"])], 1)  # (B, 3, N, F)
    return {name: conditioned if name == "mdct" else outputs["wave"] for name in args.critics}


def discriminator_loss(
    discriminator: nn.Module, real: dict[str, Tensor], fake: dict[str, Tensor]
) -> tuple[Tensor, dict[str, DiscriminatorOutputs]]:
    """The discriminators' summed LSGAN losses on real and on generated audio (2,), and their maps of the real audio."""
    outputs = discriminator({name: torch.cat([real[name], fake[name].detach()]) for name in real})  # one pass for both
    real_outputs = {}
    losses = []
    for name in outputs:
        real_outputs[name], fake_outputs = gan.split_real_fake(outputs[name])
        loss = gan.real_and_fake_losses(real_outputs[name], fake_outputs)
        losses.append(DISCRIMINATORS[name].discriminator_weight * loss)
    return torch.stack(losses).sum(0), real_outputs


def adversarial_losses(
    raw_discriminator: nn.Module, real_outputs: dict[str, DiscriminatorOutputs], fake: dict[str, Tensor], args: Args
) -> dict[str, Tensor]:
    """The generator's weighted LSGAN and feature-matching losses."""
    with gan.frozen(raw_discriminator):  # it gets no gradients here, so there are none to synchronise
        fake_outputs = raw_discriminator(fake)
    losses = {}
    for name, weight in args.critics.items():
        recipe = DISCRIMINATORS[name]
        # mdctGAN leaves the logits out of feature matching.
        feature_loss = gan.feature_loss(real_outputs[name], fake_outputs[name], with_scores=name != "mdct")
        losses[f"loss_{name}_fool"] = weight * recipe.adversarial_weight * gan.generator_loss(fake_outputs[name])
        losses[f"loss_{name}_features"] = weight * recipe.feature_weight * feature_loss
    return losses


def with_input_rates(items: list[Item], args: Args) -> list[tuple[Item, int]]:
    """Gives validation items the input rates 16, 8 and 24 kHz in turn, as far as the model is trained for them."""
    lowest, highest = args.input_rates
    rates = [args.model.input_rate or min(max(rate, lowest), highest) for rate in (16000, 8000, 24000)]
    return [(item, rates[index % 3]) for index, item in enumerate(items)]


def validate(raw_model: BandwidthExtender | None, items: list[tuple[Item, int]]) -> tuple[Scores, dict[str, Sound]]:
    """Mean scores of the (item, input rate) pairs, and the first one's audio. Without a model it scores resampling."""

    def restore(item: Item, input_rate: int) -> dict[str, Sound]:
        original = item.parts["audio"].sound()
        narrow = original.to(input_rate, channels=1)
        resampled = narrow.to(original.rate, channels=1)
        extended = extend(raw_model, narrow, input_rate / 2) if raw_model else resampled
        return {"input": resampled, "extended": Sound.of(extended.read(), original.rate), "original": original}

    def score(pair: tuple[Item, int]) -> Scores:
        item, input_rate = pair
        sounds = restore(item, input_rate)
        original = sounds["original"]
        return bandwidth_scores(original.read()[0], sounds["extended"].read()[0], original.rate, input_rate, full=False)

    return metrics.score_all(items, score), restore(*items[0])


def main(args: Args) -> None:
    accelerator = launch.start(args)
    torch.backends.cudnn.benchmark = True  # every batch has the same shape, so the fastest kernels are worth finding
    if isinstance(args.model, MdctGANConfig):  # its attention knows only the training length, so inference uses it too
        args.model = replace(args.model, chunk_samples=args.segment_samples)

    # Generator and discriminators. With no GAN loss, the dictionary of discriminators is empty.
    raw_model = checkpoint.build(args.network, args.model)
    mdct = Mdct().to(accelerator.device)
    raw_discriminator = DiscriminatorDict(
        {name: DISCRIMINATORS[name].network(args.critic_width) for name in args.critics}
    )
    if args.init_from:
        checkpoint.load_weights(raw_model, checkpoint.read_weights(args.init_from), args.init_from)
        if args.critics:
            accelerator.print(state.warm_start_part(args.init_from, "critic", raw_discriminator))

    # Data.
    speech = data.load(args, "speech", args.model.sample_rate, check=reject_narrow_band)
    examples = Examples(speech.train, partial(sample_example, args=args), args)
    valid_items = with_input_rates(data.first_seconds(speech.valid, args.valid_seconds), args)
    baseline, _ = validate(None, valid_items)

    # One optimiser serves both networks. "plain" makes Muon use AdamW for that group.
    groups: list[dict[str, Any]] = [{"params": raw_model.parameters()}]
    if args.critics:
        groups.append({"params": raw_discriminator.parameters(), "plain": True})
    # Call `model` and `discriminator` for forward passes, since they synchronise gradients between processes.
    # The raw modules are only for attributes and for methods other than `forward`.
    model, optimizer = accelerator.prepare(raw_model, make_optimizer(args, *groups))
    discriminator = accelerator.prepare(raw_discriminator) if args.critics else raw_discriminator
    # If --output_dir has a checkpoint, this restores the model and whatever is passed by keyword.
    run = Run(accelerator, args, TASK, speech, raw_model, baseline, optimizer=optimizer, critic=raw_discriminator)

    def validate_and_keep_best() -> None:
        raw_model.eval()
        scores, samples = validate(raw_model, valid_items)
        raw_model.train()
        job = make_job(raw_model, Options(quiet=True))  # detects each preview's bandwidth, as infer.py does
        samples |= run.previews(lambda narrow: {"extended": job.process(narrow)})
        run.keep_best(scores, samples, by="lsd", lowest=True)

    if run.starts_fine_tuning:  # --init_from: record the scores before any fine-tuning
        validate_and_keep_best()

    for params in run.batches(examples):  # resumes in place, and ends at the budget or on Ctrl-C or SIGTERM
        batch = make_pairs(params, args)
        with accelerator.accumulate(model, discriminator):
            outputs = args.objective(
                model, raw_model, batch, mdct, needed_outputs(args)
            )  # the generator's forward pass
            losses = reconstruction_losses(outputs, batch, mdct, args)
            if args.critics:
                # Discriminator: tell real audio from generated.
                narrow_mdct = mdct(batch["narrow"])
                real = discriminator_inputs({"wave": batch["wide"], "image": mdct(batch["wide"])}, narrow_mdct, args)
                fake = discriminator_inputs(outputs, narrow_mdct, args)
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

        if run.step < args.fine_only_steps:
            raw_model.coarse.zero_grad()
        run.set_rate(optimizer)  # the learning-rate schedule
        # Accelerate's clipping also undoes fp16's loss scale for the whole optimiser, so it may be called only once.
        max_norm = args.clip_norm or math.inf
        grad_norm = accelerator.clip_grad_norm_(model.parameters(), max_norm)
        if args.critics:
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
