"""The model card: the README.md of a model folder."""

import json
import math
import shlex
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCardData

from ..checkpoint import CARD, CONVERTED_FROM, LICENCE, PATH_ALIAS, hide_paths, short_hash
from ..files import write_text
from ..metrics import variant
from .backup import RUN_KEY
from .state import set_aside_file
from .summary import RunSummary

SEAL = "<!-- fivefold wrote this card, with the checksum "  # begins its last line, by which an edit is noticed
_SINGING_NOTICE = (
    "Besides the singers' names, timbre and pitch, the weights hold {} frames of each singer's training audio, as "
    "features of the content encoder. The frames are stored in no order of time, but each tells which sound was sung. "
    "Chaining similar frames may bring back syllables or words, and whole phrases if the run began with release 0.2 "
    "or earlier on under three minutes of a singer."
)


def _sealed(text: str) -> str:
    return f"{text}{SEAL}{short_hash(text)} -->\n"


def is_unedited(card: str) -> bool:
    """Whether fivefold wrote this card, and nobody has changed it since."""
    return card == _sealed(card.partition(SEAL)[0])


def read_card(folder: Path) -> str:
    """A model folder's card, which is empty if there is none."""
    return (folder / CARD).read_text("utf-8", errors="replace") if (folder / CARD).is_file() else ""


def write_card(run: Path, folder: Path, about: RunSummary) -> None:
    """Writes the card of one of a run's model folders. If the user may have edited that of best/, it is kept."""
    if folder == run / "best" and read_card(folder) and not is_unedited(read_card(folder)):
        set_aside_file(run, folder / CARD)
    write_text(folder / CARD, model_card(about))


def escape_markdown(text: str) -> str:
    """Names come from users' files, so neither Markdown nor HTML may act on them."""
    return "".join(f"&#{ord(letter)};" if letter in "<>&[]|`*\\\n" else letter for letter in text)


def indented(text: str) -> str:
    """A Markdown code block, which unlike a fenced one cannot be ended from inside."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def _metadata(about: RunSummary) -> ModelCardData:
    """What the Hub indexes: the task, the data sets, the base model and the validation scores."""
    scores = {name: value for name, value in about.record.get("scores", {}).items() if math.isfinite(value)}
    results = [
        EvalResult(
            task_type="audio-to-audio",
            task_name=about.task[0],
            dataset_type=about.valid_hub_dataset or "custom",
            dataset_name="The run's own validation audio",
            metric_type=name,
            metric_name=f"{name} ({variant(name)})" if variant(name) else name,
            metric_value=float(f"{value:.4g}"),
        )
        for name, value in scores.items()
    ]
    metadata = ModelCardData(
        library_name="fivefold",
        pipeline_tag="audio-to-audio",
        tags=[about.config["task"]],
        datasets=list(dict.fromkeys(about.hub_datasets)) or None,
        base_model=about.base_model if about.base_model != about.hub_id else None,
        metrics=list(scores) or None,
        model_name=(about.hub_id or about.config["model"]) if results else None,
        eval_results=results or None,
    )
    metadata[RUN_KEY] = about.run_id
    return metadata


def describes(card: str, about: RunSummary) -> bool:
    """Whether a card was written for these weights, this run and its Hub repository."""
    phrases = [escape_markdown(about.origin()), f"{RUN_KEY}: {about.run_id}"]
    if about.hub_id:
        phrases.append(f"score.py {about.hub_id} ")
    return all(phrase in card for phrase in phrases)


def _introduction(about: RunSummary, origin: str) -> list[str]:
    """The sections that begin every card: its metadata, what the model is, and how to run it."""
    checkpoint = about.hub_id or "THIS_FOLDER"
    network_file = about.config.get("network_file")
    score_flags = f" --network_file {shlex.quote(network_file)}" if network_file else ""
    sections = [
        f"---\n{_metadata(about).to_yaml()}\n---",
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
    settings = hide_paths(config["settings"])
    local = [name for name, value in settings.items() if str(value).startswith(PATH_ALIAS)]
    notes = [f"This model needs a folder that is not published: ask its author, and give --{name}." for name in local]
    return ["## Settings", indented(json.dumps(settings, ensure_ascii=False)), *notes]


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
    if frames := about.config["settings"].get("kept_frames"):
        sections += ["## What the weights hold", _SINGING_NOTICE.format(frames)]
    sections += ["## Training", indented(about.command)]
    sections += _settings(about.config)
    return _sealed("\n\n".join(sections) + "\n\n")


def converted_card(config: dict[str, Any], name: str) -> str:
    """The card of a model that was converted from the authors' checkpoint `name`."""
    about = RunSummary(config, record={}, baseline={}, data="", command="", hub_id=None)
    about.base_model = config.get(CONVERTED_FROM)
    sections = _introduction(about, f"{config['model']}, converted for fivefold from {name}.")
    sections += ["## Licence", escape_markdown(config[LICENCE])]
    sections += _settings(config)
    return _sealed("\n\n".join(sections) + "\n\n")
