"""Demucs' checkpoints: a network in a .safetensors or an older .th file, or a .yaml file that lists such networks."""

import json
from dataclasses import asdict, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import safetensors
import torch
import torchaudio
import yaml

from ..hdemucs import HybridDemucs, HybridDemucsConfig
from ..htdemucs import HTDemucs, HTDemucsConfig, HTDemucsEnsemble, HTDemucsEnsembleConfig
from .base import Converted, Weights, as_weights, read_pickle, rename

LICENCE = "Demucs' weights, by Défossez et al., are for research only. They are not under the MIT licence of its code."
HUB_IDS = {
    "htdemucs": "adefossez/HTDemucs",
    "htdemucs_6s": "adefossez/HTDemucs-6s",
    "htdemucs_ft": "adefossez/HTDemucs-ft",
    "hdemucs_mmi": "adefossez/Demucs-hdemucs_mmi",
}
HDEMUCS_CHUNK_SECONDS = 44.0  # as in the authors' command

# Arguments of the authors' classes for which only one value is supported. They are checked by name, because most
# change the output without changing a tensor's shape, so a strict load would not notice.
_FIXED = {"cac": True, "nfft": 4096, "stride": 4, "freq_emb": 0.2, "emb_scale": 10}
_FIXED_HDEMUCS = _FIXED | {
    "depth": 6,
    "dconv_mode": 1,
    "hybrid": True,
    "hybrid_old": False,
    "norm_starts": 4,
    "norm_groups": 4,
}
_FIXED_HTDEMUCS = _FIXED | {
    "depth": 4,
    "dconv_mode": 3,
    "use_train_segment": True,
    "t_heads": 8,
    "t_emb": "sin",
    "t_max_period": 10_000,
    "t_weight_pos_embed": 1,
    "t_sin_random_shift": 0,
    "t_gelu": True,
    "t_norm_first": True,
    "t_norm_in_group": False,
    "t_group_norm": False,
    "t_sparse_self_attn": False,
    "t_sparse_cross_attn": False,
}
_HDEMUCS_NAMES = {
    "encoder": "freq_encoder",
    "decoder": "freq_decoder",
    "tencoder": "time_encoder",
    "tdecoder": "time_decoder",
}
_QUANTISED = "it is a quantised Demucs model, which is not supported: use the unquantised one"


def _require_fixed(kwargs: dict[str, Any], fixed: dict[str, Any]) -> None:
    if kwargs.get("multi_freqs"):
        raise ValueError("it is a Demucs model with multi_freqs, which is not supported")
    for name, value in fixed.items():
        if kwargs.get(name, value) != value:
            raise ValueError(f"it is a Demucs model with {name}={kwargs[name]}, and only {value} is supported")


def _shared_settings(kwargs: dict[str, Any], weights: Weights) -> dict[str, Any]:
    width, audio_channels, _ = weights["tencoder.0.conv.weight"].shape
    return {
        "sample_rate": int(kwargs.get("samplerate", 44100)),
        "audio_channels": audio_channels,
        "width": width,
        "sources": tuple(map(str, kwargs["sources"])),
    }


def _convert_hdemucs(kwargs: dict[str, Any], theirs: Weights) -> Converted:
    _require_fixed(kwargs, _FIXED_HDEMUCS)
    config = HybridDemucsConfig(**_shared_settings(kwargs, theirs), chunk_seconds=HDEMUCS_CHUNK_SECONDS)
    weights = rename(theirs, _HDEMUCS_NAMES)
    # torchaudio's class has one more norm, which nothing reads.
    channels = len(weights["time_encoder.4.conv.weight"])
    weights["time_encoder.4.norm1.weight"] = torch.ones(channels)
    weights["time_encoder.4.norm1.bias"] = torch.zeros(channels)
    return Converted("separate", HybridDemucs, config, weights, LICENCE)


def _convert_htdemucs(kwargs: dict[str, Any], weights: Weights) -> Converted:
    _require_fixed(kwargs, _FIXED_HTDEMUCS)
    config = HTDemucsConfig(**_shared_settings(kwargs, weights))
    config.transformer_width = len(weights.get("channel_upsampler.weight", ()))  # 0 without the projections
    config.depth = int(kwargs.get("t_layers", config.depth))
    config.dropout = float(kwargs.get("t_dropout", config.dropout))
    config.chunk_samples = round(kwargs["segment"] * config.sample_rate)
    return Converted("separate", HTDemucs, config, weights, LICENCE)


def _convert_network(class_name: str, args: list[Any], kwargs: dict[str, Any], weights: Weights) -> Converted:
    """Converts one network, given the authors' class and the arguments that they built it with."""
    if args:
        kwargs = kwargs | {"sources": args[0]}
    if class_name == "demucs.hdemucs.HDemucs":
        return _convert_hdemucs(kwargs, weights)
    if class_name == "demucs.htdemucs.HTDemucs":
        return _convert_htdemucs(kwargs, weights)
    raise ValueError(f"it holds a {class_name}, and of Demucs' networks only HDemucs and HTDemucs are built here")


def recognises(content: dict[Any, Any]) -> bool:
    return {"klass", "kwargs", "state"} <= content.keys()


def convert_pickled(content: dict[Any, Any]) -> Converted:
    """Converts what `read_pickle` gave for a .th file."""
    if "__quantized" in content["state"]:
        raise ValueError(_QUANTISED)
    class_name = getattr(content["klass"], "dotted_name", str(content["klass"]))
    return _convert_network(class_name, content.get("args", []), content["kwargs"], as_weights(content["state"]))


def _decode_fraction(value: dict[str, Any]) -> Any:
    return Fraction(value["numerator"], value["denominator"]) if value.get("_type") == "fraction" else value


def _convert_safetensors(file: Path) -> Converted:
    try:
        with safetensors.safe_open(file, "pt") as opened:
            header = opened.metadata() or {}
            if "klass" not in header:
                raise ValueError("it is not one of Demucs' files. For a model of this project, give its folder")
            if "structure" in header:
                raise ValueError(_QUANTISED)
            weights = as_weights({key: opened.get_tensor(key) for key in opened.keys()})  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is damaged ({error})") from None
    args = json.loads(header.get("args", "[]"), object_hook=_decode_fraction)
    kwargs = json.loads(header["kwargs"], object_hook=_decode_fraction)
    return _convert_network(header["klass"], args, kwargs, weights)


def _read_listing(file: Path) -> dict[str, Any]:
    try:
        # Every value is read as text, because a file's name such as 12345e67 would otherwise become a number.
        listing = yaml.load(file.read_bytes(), yaml.BaseLoader)
    except yaml.YAMLError:
        listing = None
    if not isinstance(listing, dict) or not isinstance(listing.get("models"), list) or not listing["models"]:
        raise ValueError("it is not a YAML file that lists Demucs' `models`")
    return listing


def listed_files(file: Path) -> list[Path]:
    """The networks that a .yaml file lists. Each lies beside it, as NAME.safetensors, NAME.th or NAME-CHECKSUM.th."""
    beside = sorted(path for path in file.parent.iterdir() if path.suffix in (".safetensors", ".th"))
    files = []
    for name in _read_listing(file)["models"]:
        found = [path for path in beside if name in (path.stem, path.stem.rpartition("-")[0])]
        if not found:
            raise ValueError(f"it lists {name}, but there is no {name}.safetensors or {name}.th beside it")
        files.append(found[0])
    return files


def _ensemble(members: list[Converted], listing: dict[str, Any]) -> Converted:
    """Joins the networks of a .yaml file, whose `weights` give each one's weight in each source's average."""
    config = members[0].config
    if any(member.network is not HTDemucs or member.config != config for member in members):
        raise ValueError("it lists an ensemble, which is supported only for HTDemucs networks with the same settings")
    shares = torch.ones(len(members), len(config.sources))
    if "weights" in listing:
        shares = torch.tensor([[float(value) for value in row] for row in listing["weights"]])
    if not (shares.sum(0) > 0).all():
        raise ValueError("its `weights` leave a source to no network")

    weights = {"shares": shares / shares.sum(0)}
    for index, member in enumerate(members):
        weights |= {f"members.{index}.{key}": tensor for key, tensor in member.weights.items()}
    ensemble_config = HTDemucsEnsembleConfig(**asdict(config), members=len(members))
    return Converted("separate", HTDemucsEnsemble, ensemble_config, weights, LICENCE)


def convert(file: Path) -> Converted:
    """Converts a .safetensors, a .th or a .yaml file."""
    if file.suffix.lower() == ".safetensors":
        return _convert_safetensors(file)
    if file.suffix.lower() == ".th":
        return convert_pickled(read_pickle(file))

    listing = _read_listing(file)
    members = [convert(member_file) for member_file in listed_files(file)]
    if len(members) > 1:
        return _ensemble(members, listing)
    (converted,) = members
    if "segment" in listing and converted.network is HybridDemucs:  # HTDemucs runs only at its training length
        converted.config = replace(converted.config, chunk_seconds=float(listing["segment"]))
    return converted


def convert_bundle(name: str) -> Converted:
    """Downloads one of torchaudio's pretrained Hybrid Demucs networks."""
    weights = getattr(torchaudio.pipelines, name).get_model().state_dict()
    return Converted("separate", HybridDemucs, HybridDemucsConfig(), weights, LICENCE)
