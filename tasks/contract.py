"""What every task asks of a network, and the check that a network has it before training starts."""

import traceback
from collections.abc import Iterator
from dataclasses import is_dataclass
from inspect import get_annotations
from typing import Any, Protocol, get_type_hints

import torch
from torch import nn

from common import checkpoint
from common.errors import UserError, first_line, require
from tasks.registry import task_module

_TRIAL_SECONDS = 0.25


class Config(Protocol):
    """A dataclass of a network's settings. Its fields become flags, and are stored in config.json."""

    sample_rate: int


class AudioModel(Protocol):
    """An nn.Module that is built as `Class(config)`, with `config` annotated as its dataclass.

    Each task's inference.py extends this contract. A network meets one by having its members, and inherits nothing.
    """

    chunk_seconds: float  # the length of the pieces into which inference cuts a long recording

    @property
    def config(self) -> Config: ...

    # These come with nn.Module.

    def parameters(self) -> Iterator[nn.Parameter]: ...

    def train(self, mode: bool = True) -> nn.Module: ...

    def eval(self) -> nn.Module: ...


def _missing_members(instance: object, protocol: type) -> list[str]:
    """The public members of a Protocol and its bases that `instance` lacks."""
    bases = [base for base in protocol.__mro__ if Protocol in base.__bases__]
    members = {name for base in bases for name in [*vars(base), *get_annotations(base)] if not name.startswith("_")}
    return sorted(name for name in members if not hasattr(instance, name))


def _breach(network: type, problem: str, contract: type) -> UserError:
    return UserError(f"{network.__name__} {problem}: see the contract {contract.__module__}.{contract.__name__}")


def check_config(task: str, network: type[nn.Module], config: object) -> None:
    """Refuses a config that lacks a setting which the task reads, or that a checkpoint could not restore."""
    problem = "must take `config`, annotated with its dataclass, or its checkpoints could not be loaded"
    require(is_dataclass(get_type_hints(network.__init__).get("config")), f"{network.__name__}.__init__ {problem}")
    contract = task_module(task, "inference").CONTRACT
    missing = [f"config.{name}" for name in _missing_members(config, get_type_hints(contract.config.fget)["return"])]
    if missing:
        raise _breach(network, f"lacks {', '.join(missing)}, which this task needs", contract)


def check_network(task: str, network: type[nn.Module], config: Any, fine_tunes: bool) -> None:
    """Builds a trial network, and refuses it if it lacks a member of the contract or fails on a clip of odd length.

    A task whose `infer` takes any length has a `trial(model, samples)`, which gives an output and its right shape.
    """
    inference = task_module(task, "inference")
    with torch.random.fork_rng(devices=[]), torch.no_grad():  # the real network's initial weights must not change
        model = checkpoint.build(network, config).eval()
        # Only --init_from asks a network which of its tensors hold a slice for each source or speaker.
        missing = [name for name in _missing_members(model, inference.CONTRACT) if fine_tunes or "_axes" not in name]
        if missing:
            raise _breach(network, f"lacks {', '.join(missing)}, which this task needs", inference.CONTRACT)
        if not hasattr(inference, "trial"):
            return

        samples = int(min(_TRIAL_SECONDS, model.chunk_seconds / 2) * config.sample_rate) | 1
        rule = f"must take any length in `infer`, and the contract's arguments, but on {samples} samples it"
        try:
            output, shape = inference.trial(model, samples)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            problem = f"{rule} raised at {place.filename}:{place.lineno} ({first_line(error)})"
            raise _breach(network, problem, inference.CONTRACT) from None
    if output.shape != shape:
        raise _breach(network, f"{rule} gave the shape {tuple(output.shape)}, not {shape}", inference.CONTRACT)
