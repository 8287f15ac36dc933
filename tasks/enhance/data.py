"""Loading recorded pairs, or speech and noise to mix. Training and scoring check pairs by the same rules."""

from collections.abc import Callable

import numpy as np

from common import data
from common.data import ROLE, Example, Item, length
from common.errors import require
from tasks.alignment import describe_delay, reject_unequal_lengths, require_roles
from tasks.degrade.chain import Chain
from tasks.degrade.spectra import apply_to_one
from tasks.enhance.mixing import MixingArgs, full_chain, noise_chain

_ALIGNMENT_SECONDS = 10  # length of the start of a pair on which its alignment is checked


def load_data(args: MixingArgs) -> tuple[data.Data, Chain | None]:
    """Recorded pairs and None or, with --noise_dataset, clean speech and the effects that make it noisy."""
    rate = args.model.sample_rate
    if not args.noise_dataset:
        return data.load(args, "pairs", rate, prepare=require_pairs, check=reject_bad_pair), None

    sources = {"Noise": args.noise_dataset, "Music": args.music_dataset, "Rooms": args.room_dataset}
    found = {title: data.find(names, "noise", args, "train") for title, names in sources.items()}  # before decoding
    speech = data.load(args, "speech", rate, prepare=require_clean_only)
    cached = [data.cache_items(items, title, rate) if items else [] for title, items in found.items()]
    noise, music, rooms = (data.clips(speech.add_extra(items)) for items in cached)
    talkers = speech.train.clips if isinstance(speech.train, data.Stream) else data.clips(speech.train)
    if args.degrade:
        return speech, full_chain(args, talkers, noise, music, rooms)
    return speech, noise_chain(args, talkers, noise)


def validation_pairs(
    items: list[Item], make_example: Callable[..., Example], chain: Chain | None, args: MixingArgs
) -> list[Example]:
    """Noisy and clean speech from the start of each item. Each has a fixed seed, so that it is always mixed alike."""
    starts = data.first_seconds(items, args.valid_seconds)
    examples = [make_example(item, np.random.default_rng(index), length(item)) for index, item in enumerate(starts)]
    return [apply_to_one(chain.apply, example) for example in examples] if chain else examples


def require_pairs(items: list[Item]) -> None:
    """Raises a `UserError` unless every item has both a clean and a noisy recording."""
    remedy = "give clean/ and noisy/ folders with matching names, or train on clean speech with --noise_dataset"
    require_roles(items, ["clean", "noisy"], remedy)


def require_clean_only(items: list[Item]) -> None:
    """Raises a `UserError` if an item lies in a folder of noisy speech, since it would serve as a clean target."""
    remedy = "with --noise_dataset, give --dataset only the clean folder"
    for item in items:
        folder = item.name.rpartition("/")[0] if item.row is None else ""  # a table's id is no path
        roles = [role.lower() for role in ROLE.findall(folder)]
        require("noisy" not in roles, f"{item.parts['audio'].label} lies in a folder of noisy speech: {remedy}")


def reject_bad_pair(item: Item) -> str | None:
    """The reason to skip a cached pair whose recordings do not match, or None to keep it."""
    clean = item.parts["clean"]
    noisy = item.parts["noisy"]
    if problem := reject_unequal_lengths(item) or describe_dead_half(clean.std, noisy.std):
        return problem
    samples = min(length(item), _ALIGNMENT_SECONDS * clean.rate)
    return describe_misalignment(clean.read(0, samples)[0], noisy.read(0, samples)[0], clean.rate)


def describe_dead_half(clean_rms: float, noisy_rms: float) -> str | None:
    """Names the half of a pair that is silent, or over 40 dB below the other."""
    if min(clean_rms, noisy_rms) >= 0.01 * max(clean_rms, noisy_rms):
        return None
    return f"the pair's {'clean' if clean_rms < noisy_rms else 'noisy'} half is silent, or over 40 dB below the other"


def describe_misalignment(clean: np.ndarray, noisy: np.ndarray, rate: int) -> str | None:
    """Describes a clear delay or an inversion between the starts of two mono signals (T,), or returns None."""
    samples = min(len(clean), len(noisy), _ALIGNMENT_SECONDS * rate)
    delay = describe_delay(clean[:samples], noisy[:samples], rate)
    return f"the pair is not aligned: noisy is {delay}" if delay else None
