"""The model card: the README.md of a model folder."""

import json
import shlex
from typing import Any

from huggingface_hub import ModelCardData

from ..checkpoint import LICENCE
from .summary import RunSummary


def escape_markdown(text: str) -> str:
    """Names come from users' files, so neither Markdown nor HTML may act on them."""
    return "".join(f"&#{ord(letter)};" if letter in "<>&[]|`*\\\n" else letter for letter in text)


def indented(text: str) -> str:
    """A Markdown code block, which unlike a fenced one cannot be ended from inside."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def _introduction(about: RunSummary, origin: str) -> list[str]:
    """The sections that begin every card: its metadata, what the model is, and how to run it."""
    metadata = ModelCardData(library_name="fivefold", pipeline_tag="audio-to-audio", tags=[about.config["task"]])
    checkpoint = about.hub_id or "THIS_FOLDER"
    network_file = about.config.get("network_file")
    score_flags = f" --network_file {shlex.quote(network_file)}" if network_file else ""
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {about.task[0]}",
        escape_markdown(origin),
        "## Use",
        "In a checkout of fivefold:",
        indented(f"python infer.py {about.infer_arguments(checkpoint, network_file)}"),
        indented(f"python score.py {checkpoint} --dataset TEST_SET{score_flags}"),
        "With the package installed, `fivefold infer` and `fivefold score` take the same words.",
    ]
    if network_file:
        sections.append(
            "This network is not one of fivefold's. A checkpoint holds no code: ask its author for the file."
        )
    return sections


def _settings(config: dict[str, Any]) -> list[str]:
    return ["## Settings", indented(json.dumps(config["settings"], ensure_ascii=False))]


def model_card(about: RunSummary) -> str:
    """The card of a model that was trained here."""
    sections = _introduction(about, f"{about.origin()} Trained with fivefold.")
    if LICENCE in about.config:
        terms = f"This model was fine-tuned from released weights, whose terms apply to it too. {about.config[LICENCE]}"
        sections += ["## Licence", escape_markdown(terms)]

    header, *rows = about.table()
    if rows:
        lines = [f"| {' | '.join(map(escape_markdown, row))} |" for row in (header, ["---"] * len(header), *rows)]
        sections += ["## Scores", "\n".join(lines)]
    sections += ["## Data", escape_markdown(about.data)]
    sections += ["## Training", indented(about.command)]
    sections += _settings(about.config)
    return "\n\n".join(sections) + "\n"


def converted_card(config: dict[str, Any], name: str) -> str:
    """The card of a model that was converted from the authors' checkpoint `name`."""
    about = RunSummary(config, record={}, baseline={}, data="", command="", hub_id=None)
    sections = _introduction(about, f"{config['model']}, converted for fivefold from {name}.")
    sections += ["## Licence", escape_markdown(config[LICENCE])]
    sections += _settings(config)
    return "\n\n".join(sections) + "\n"
