"""Bandwidth extension: learns to restore the treble of narrow-band speech.

    accelerate launch train_bwe.py --dataset demo --max_minutes 2 --output_dir runs/demo_bwe
    accelerate launch train_bwe.py --dataset SPEECH --max_minutes 10 --output_dir runs/small
    accelerate launch train_bwe.py --preset paper --dataset VCTK --output_dir runs/paper

`small` predicts the missing band's envelope and `paper` is mdctGAN. See docs/bwe.md.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import data, gan, launch, metrics
from common.audio import Sound
from common.checkpoint import build, load_weights, read_weights
from common.data import Batch, Example, Examples, Item
from common.degrade import (
    NOISE_OFFSETS,
    apply_lowpass,
    apply_to_one,
    crop_for_speed,
    eq_response,
    normalise_rms,
    sample_eq,
    sample_lowpass,
    speed_perturb,
    to_waveform,
    white_noise_spectrum,
)
from common.errors import plain_errors, require
from common.flags import TrainArgs, parse, require_positive
from common.metrics import Scores
from common.optim import make_optimizer
from common.run import Run, state
from models.discriminators import (
    DiscriminatorDict,
    MultiPeriodDiscriminator,
    MultiResolutionDiscriminator,
    MultiScalePatchDiscriminator,
)
from models.extender import Extender, ExtenderConfig
from models.layers import power, stft
from models.mdctgan import Mdct, MdctGAN, MdctGANConfig, with_magnitude
from tasks.bwe.bandwidth import MIN_BANDWIDTH, PASSBAND_SHARE, find_bandwidth
from tasks.bwe.inference import extend
from tasks.bwe.scoring import bandwidth_scores

TASK = "bwe"
VALID_SECONDS = 10


@dataclass
class Args(TrainArgs):
    """Bandwidth extension. The defaults shown are those of the chosen preset."""

    input_rates: tuple[int, int] = (6800, 34_000)  # the range that one model serves, unless --input_rate is set
    speed: float = 0.0  # largest relative change of an example's speed
    eq_db: float = 0.0  # deviation of its random equaliser
    gain_db: float = 0.0  # deviation of its level
    hiss_share: float = 0.0  # of the examples, which get a faint noise floor of another colour
    lsd_weight: float = 0.0  # of the log-spectral distance
    mdct_l1_weight: float = 0.0  # of the L1 error of the compressed MDCT
    mdct_critic: float = 0.0  # weight of mdctGAN's discriminators; 0 leaves them out
    wave_critic: float = 0.0  # weight of the waveform and period discriminators
    stft_critic: float = 0.0  # weight of the multi-resolution STFT discriminators
    critic_width: int = 64
    fine_only_steps: int = 0  # mdctGAN: leave the coarse path as it is for this many steps
    valid_seconds: float = VALID_SECONDS  # validate on the start of each file

    def check(self) -> None:
        super().check()
        require_positive(self, "valid_seconds")
        low, high = (self.model.input_rate,) * 2 if self.model.input_rate else self.input_rates
        rates = f"between {2 * MIN_BANDWIDTH} and the model's {self.model.sample_rate} Hz"
        require(
            2 * MIN_BANDWIDTH <= low <= high < self.model.sample_rate,
            f"--input_rate and --input_rates must lie {rates}",
        )
        require(self.critics or self.lsd_weight or self.mdct_l1_weight, "every loss has a weight of zero")
        gan.check_width(self.critic_width)
        require(not self.fine_only_steps or hasattr(self.model, "fine_depth"), "--fine_only_steps needs --preset paper")
        require(self.speed < 0.5, "--speed must be under 0.5")

    @property
    def critics(self) -> dict[str, float]:
        weights = {"mdct": self.mdct_critic, "wave": self.wave_critic, "stft": self.stft_critic}
        return {name: weight for name, weight in weights.items() if weight}


# For each family: its class, and its published weights of the critic, fooling and feature losses.
FAMILIES = {
    "mdct": (MultiScalePatchDiscriminator, 0.5, 1, 10 / 3),
    "wave": (MultiPeriodDiscriminator, 1, 0.5, 1),
    "stft": (MultiResolutionDiscriminator, 1, 0.5, 1),
}


def has_treble(item: Item) -> str | None:
    clip = item.parts["audio"]
    found = find_bandwidth(clip.part(0, 5 * clip.rate).sound())
    return f"it has no treble to learn from: it ends at {found / 1000:.1f} kHz" if found < 0.3 * clip.rate else None


def draw_example(item: Item, rng: np.random.Generator, args: Args) -> Example:
    """A crop, and the choices with which `band_pairs` finishes it."""
    clip, samples = item.parts["audio"], args.segment_samples
    (crop, source), gain = crop_for_speed(clip, samples, args.speed, rng), 10 ** (rng.normal(0, args.gain_db) / 20)
    hiss, hiss_eq = rng.integers(NOISE_OFFSETS), sample_eq(rng, 1.5, (-6, 0))
    hiss_level = clip.std * 10 ** rng.uniform(-3, -1.5) * (rng.random() < args.hiss_share)
    eq = sample_eq(rng, args.eq_db, (-args.eq_db / 2, args.eq_db / 2)) + np.float32(math.log(gain))
    bandwidth = (args.model.input_rate or math.exp(rng.uniform(*np.log(args.input_rates)))) / 2
    # Above `top` there is nothing to learn: the recording was slowed down, or made at a lower rate.
    top = min(clip.rate, min(clip.rate, clip.native_rate) * source / samples) / 2
    return {
        "crop": crop,
        "host_samples": source,
        "hiss": hiss,
        "hiss_eq": hiss_eq,
        "hiss_level": np.float32(hiss_level),
        "eq": eq,
        "filter": sample_lowpass(bandwidth, rng),
        "keep": np.float32(PASSBAND_SHARE * bandwidth),
        "top": np.float32(top),
    }


def band_pairs(drawn: Batch, args: Args) -> Batch:
    """Wide and narrow waveforms, made on the batch's device."""
    samples, rate = args.segment_samples, args.model.sample_rate
    hiss = white_noise_spectrum(drawn["hiss"], samples) * eq_response(drawn["hiss_eq"], samples, rate)
    speech = speed_perturb(samples, drawn["crop"], drawn["host_samples"])
    spectra = (speech + normalise_rms(hiss, drawn["hiss_level"][:, None])) * eq_response(drawn["eq"], samples, rate)
    narrowed = apply_lowpass(spectra, torch.fft.rfftfreq(samples, 1 / rate, device=spectra.device), drawn["filter"])
    wide, narrow = to_waveform(spectra, samples), to_waveform(narrowed, samples)
    return {"wide": wide, "narrow": narrow, "keep": drawn["keep"], "top": drawn["top"]}


def band_example(item: Item, rng: np.random.Generator, args: Args) -> Example:
    """One finished pair, to look at or listen to."""
    return apply_to_one(partial(band_pairs, args=args), draw_example(item, rng, args))


def log_power(wave: Tensor) -> Tensor:
    return power(stft(wave, torch.hann_window(2048, device=wave.device), 512)).clamp(min=1e-8).log10()


def extender_views(model: Any, network: Any, batch: Batch, mdct: Mdct, wanted: set[str]) -> dict[str, Tensor]:
    """Each preset gives its output in the forms that the losses want: log power, waveform, compressed MDCT."""
    views = {"level": model(batch["narrow"], batch["keep"])}
    if wanted - {"level"}:
        views["wave"] = network.render(batch["narrow"], batch["keep"], views["level"])
        views["image"] = mdct(views["wave"])
    return views


def mdctgan_views(model: Any, network: Any, batch: Batch, mdct: Mdct, wanted: set[str]) -> dict[str, Tensor]:
    views = {"image": model(batch["narrow"], batch["keep"])}
    if wanted - {"image"}:
        views["wave"] = mdct.inverse(views["image"], batch["wide"].shape[-1])
        views["level"] = log_power(views["wave"])
    return views


PRESETS = {
    "small": Args(
        network=Extender,
        model=ExtenderConfig(),
        objective=extender_views,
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
    ),
    "paper": Args(
        network=MdctGAN,
        model=MdctGANConfig(),
        objective=mdctgan_views,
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


def reconstruction_losses(fake: dict[str, Tensor], batch: Batch, mdct: Mdct, args: Args) -> dict[str, Tensor]:
    losses = {}
    if args.lsd_weight:
        hertz = torch.fft.rfftfreq(2048, 1 / args.model.sample_rate, device=batch["top"].device)
        error = (fake["level"] - log_power(batch["wide"])) * (hertz <= batch["top"][:, None, None])
        losses["loss_lsd"] = args.lsd_weight * (error.square().mean(-1) + 1e-8).sqrt().mean()
    if args.mdct_l1_weight:
        losses["loss_mdct_l1"] = args.mdct_l1_weight * F.l1_loss(fake["image"], mdct(batch["wide"]))
    return losses


def critic_inputs(views: dict[str, Tensor], narrow_image: Tensor, args: Args) -> dict[str, Tensor]:
    pairing = torch.cat([narrow_image[:, None], with_magnitude(views["image"])], 1)
    return {name: pairing if name == "mdct" else views["wave"] for name in args.critics}


def validate(network: Any, items: list[tuple[Item, int]]) -> tuple[Scores, dict[str, Sound]]:
    """Scores each item from its own input rate. Without a network, the scores are those of plain resampling."""

    def sounds(item: Item, input_rate: int) -> dict[str, Sound]:
        wide = item.parts["audio"].sound()
        narrow = wide.to(input_rate, 1)
        plain = narrow.to(wide.rate, 1)
        extended = extend(network, narrow, input_rate / 2) if network else plain
        return {"input": plain, "extended": Sound.of(extended.read(), wide.rate), "original": wide}

    def score(pair: tuple[Item, int]) -> Scores:
        _, estimate, wide = sounds(*pair).values()
        return bandwidth_scores(wide.read()[0], estimate.read()[0], wide.rate, pair[1], full=False)

    return metrics.score_all(items, score), sounds(*items[0])


def main(args: Args) -> None:
    accelerator = launch.start(args)
    if hasattr(args.model, "chunk_samples"):
        args.model = replace(args.model, chunk_samples=args.segment_samples)
    network, mdct = build(args.network, args.model), Mdct().to(accelerator.device)
    judge = DiscriminatorDict({name: FAMILIES[name][0](args.critic_width) for name in args.critics})
    if args.init_from:
        load_weights(network, read_weights(args.init_from), args.init_from)
        if args.critics:
            accelerator.print(state.warm_start_part(args.init_from, "critic", judge))

    speech = data.load(args, "speech", args.model.sample_rate, check=has_treble)
    examples = Examples(speech.train, partial(draw_example, args=args), args)
    low, high = args.input_rates
    rates = [args.model.input_rate or min(max(rate, low), high) for rate in (16000, 8000, 24000)]
    valid = [
        (item, rates[index % 3]) for index, item in enumerate(data.first_seconds(speech.valid, args.valid_seconds))
    ]
    needs = {
        "level": args.lsd_weight,
        "image": args.mdct_l1_weight or args.critics,
        "wave": set(args.critics) - {"mdct"},
    }
    wanted = {view for view, needed in needs.items() if needed}

    groups = [{"params": network.parameters()}, {"params": judge.parameters(), "plain": True}]
    model, optimizer = accelerator.prepare(network, make_optimizer(args, *groups[: 1 + bool(args.critics)]))
    critic = accelerator.prepare(judge) if args.critics else judge
    run = Run(accelerator, args, TASK, speech, network, validate(None, valid)[0], optimizer=optimizer, critic=judge)

    for drawn in run.batches(examples):
        batch = band_pairs(drawn, args)  # wide and narrow: (B, samples)
        with accelerator.accumulate(model, critic):
            fake = args.objective(model, network, batch, mdct, wanted)
            losses = reconstruction_losses(fake, batch, mdct, args)
            if args.critics:
                real, narrow = {"wave": batch["wide"], "image": mdct(batch["wide"])}, mdct(batch["narrow"])
                real, fake = critic_inputs(real, narrow, args), critic_inputs(fake, narrow, args)

                # Critic: tell real from generated.
                verdicts = critic({name: torch.cat([real[name], fake[name].detach()]) for name in real})
                verdicts = {name: gan.split_real_fake(both) for name, both in verdicts.items()}
                terms = [FAMILIES[name][1] * gan.discriminator_loss(*pair) for name, pair in verdicts.items()]
                loss_critic = torch.stack(terms).sum()
                accelerator.backward(loss_critic)

                # Generator: fool the critic and match its features. `judge` is `critic` without gradient sync.
                with gan.frozen(judge):
                    on_fake = judge(fake)
                for name, weight in args.critics.items():
                    _, _, fooling, matching = FAMILIES[name]
                    features = gan.feature_loss(verdicts[name][0], on_fake[name], with_scores=name != "mdct")
                    losses[f"loss_{name}_fool"] = weight * fooling * gan.generator_loss(on_fake[name])
                    losses[f"loss_{name}_features"] = weight * matching * features
                run.log(loss_critic=loss_critic)
            loss = torch.stack(list(losses.values())).sum()
            accelerator.backward(loss)
        run.log(loss=loss, **losses)
        if not accelerator.sync_gradients:
            continue

        if run.step < args.fine_only_steps:
            network.coarse.zero_grad()
        run.set_rate(optimizer)
        norm = accelerator.clip_grad_norm_(model.parameters(), args.clip_norm or math.inf)  # also undoes fp16's scale
        if args.critics:
            norm = norm.hypot(torch.nn.utils.clip_grad_norm_(critic.parameters(), args.clip_norm or math.inf))
        if run.advance(norm):
            optimizer.step()  # both networks
        optimizer.zero_grad()

        if run.due(args.eval_every):
            run.keep_best(*validate(network.eval(), valid), by="lsd", lowest=True)
            network.train()
        run.save_if_due()
    run.finish()


if __name__ == "__main__":
    with plain_errors():
        main(parse(TASK, PRESETS, __doc__))
