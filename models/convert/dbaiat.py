"""DB-AIAT's checkpoints: vb_aia_merge_new.pth.tar, and those that the authors' code saves after each epoch."""

from typing import Any

import torch
from torch import Tensor

from ..dbaiat import DBAIAT, DBAIATConfig
from .base import Converted, as_weights, nested, rename

LICENCE = "DB-AIAT's weights, by Yu et al., are under the MIT licence."
CHUNK_SECONDS = 10.0  # as in the authors' demo
_CONFIG = DBAIATConfig()  # the authors' code has only this size

_TRANSFORMER = {
    "self_attn.in_proj_weight": "qkv.weight",
    "self_attn.in_proj_bias": "qkv.bias",
    "self_attn.out_proj": "mix",
    "linear2": "out",
    "norm3": "norms.0",
    "norm1": "norms.1",
    "norm2": "norms.2",
}
for _name in ("weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"):
    _TRANSFORMER[f"gru.{_name}"] = f"ahead.{_name}"
    _TRANSFORMER[f"gru.{_name}_reverse"] = f"back.{_name}"


def _dense_block(theirs: str, ours: str) -> dict[str, str]:
    names = {}
    for index in range(4):
        names[f"conv{index + 1}"] = f"layers.{index}.1"
        names[f"norm{index + 1}"] = f"layers.{index}.2.0"
        names[f"prelu{index + 1}"] = f"layers.{index}.2.1"
    return nested(theirs, ours, names)


def _names() -> dict[str, str]:
    """The authors' name for each layer, and ours."""
    encoder = {"inp_conv": "0", "inp_norm": "1.0", "inp_prelu": "1.1"}
    encoder |= _dense_block("enc_dense1", "2")
    encoder |= {"enc_conv1": "3", "enc_norm1": "4.0", "enc_prelu1": "4.1"}

    decoder = _dense_block("dec_dense1", "up.0")
    decoder |= {"dec_conv1.conv": "up.1", "dec_norm1": "out.0.0", "dec_prelu1": "out.0.1", "out_conv": "out.1"}

    middle = {"k1": "alpha", "k2": "beta", "input": "merge", "output": "output_map"}
    for index in range(_CONFIG.depth):
        middle |= nested(f"row_trans.{index}", f"blocks.{index}.frequency", _TRANSFORMER)
        middle |= nested(f"col_trans.{index}", f"blocks.{index}.time", _TRANSFORMER)
        middle[f"row_norm.{index}"] = f"blocks.{index}.frequency_norm"
        middle[f"col_norm.{index}"] = f"blocks.{index}.time_norm"

    names = {f"aia_trans_merge.{theirs}": ours for theirs, ours in middle.items()}
    names |= nested("en_ri", "complex_encoder", encoder)
    names |= nested("en_mag", "magnitude_encoder", encoder)
    names |= nested("de1", "real_decoder", decoder)
    names |= nested("de2", "imag_decoder", decoder)
    names |= nested("de_mag_mask", "mask_decoder", decoder)
    names |= {"aham.conv1": "complex_pooler.score", "aham_mag.conv1": "mask_pooler.score"}
    return names


def _reverse_inputs(weight: Tensor) -> Tensor:
    """Reverses the order of the feature maps that a convolution reads side by side."""
    return torch.cat(weight.split(_CONFIG.width, 1)[::-1], 1)


def _state(content: dict[Any, Any]) -> Any:
    return content.get("model_state_dict", content)


def recognises(content: dict[Any, Any]) -> bool:
    state = _state(content)
    return isinstance(state, dict) and any(str(key).startswith(("aia_trans_merge.", "dual_trans")) for key in state)


def convert(content: dict[Any, Any]) -> Converted:
    theirs = as_weights(_state(content))
    if "aia_trans_merge.k1" not in theirs:
        raise ValueError("it is a single-branch variant of DB-AIAT, and only the dual-branch network is built here")

    # Nothing reads k3, and the softmax over the blocks cancels the bias.
    for pooler in ("aham", "aham_mag"):
        del theirs[f"{pooler}.k3"]
        del theirs[f"{pooler}.conv1.bias"]

    # The mask's three 1x1 convolutions of one channel are one (weight, bias) row each.
    gates = []
    for layer in ("mask1.0", "mask2.0", "maskconv"):
        weight = theirs.pop(f"de_mag_mask.{layer}.weight")
        bias = theirs.pop(f"de_mag_mask.{layer}.bias")
        gates.append(torch.cat([weight.flatten(), bias]))

    # Their dense layers read the newest features first, and their merge reads the magnitude encoder first.
    for key in theirs:
        is_dense = "_dense1.conv" in key and key.endswith(".weight")
        if is_dense or key == "aia_trans_merge.input.0.weight":
            theirs[key] = _reverse_inputs(theirs[key])

    weights = rename(theirs, _names())
    weights["gates"] = torch.stack(gates)
    for key in ("output_map.1.weight", "complex_pooler.score.weight", "mask_pooler.score.weight"):
        weights[key] = weights[key].flatten(1)  # from a 1x1 convolution to a linear layer
    return Converted("enhance", DBAIAT, DBAIATConfig(chunk_seconds=CHUNK_SECONDS), weights, LICENCE)
