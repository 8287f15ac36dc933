"""The model card: the README.md of a model folder."""

import json
import shlex

from huggingface_hub import ModelCardData

from .summary import RunSummary


def escape_markdown(text: str) -> str:
    """Names come from users' files, so neither Markdown nor HTML may act on them."""
    return "".join(f"&#{ord(letter)};" if letter in "<>&[]|`*\\\n" else letter for letter in text)


def indented(text: str) -> str:
    """A Markdown code block, which unlike a fenced one cannot be ended from inside."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def model_card(about: RunSummary) -> str:
    metadata = ModelCardData(library_name="fivefold", pipeline_tag="audio-to-audio", tags=[about.config["task"]])
    checkpoint = about.hub_id or "THIS_FOLDER"
    network_file = about.config.get("network_file")
    score_flags = f" --network_file {shlex.quote(network_file)}" if network_file else ""
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {about.task[0]}",
        f"{escape_markdown(about.origin())} Trained with fivefold.",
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

    header, *rows = about.table()
    if rows:
        lines = [f"| {' | '.join(map(escape_markdown, row))} |" for row in (header, ["---"] * len(header), *rows)]
        sections += ["## Scores", "\n".join(lines)]
    sections += ["## Data", escape_markdown(about.data)]
    sections += ["## Training", indented(about.command)]
    sections += ["## Settings", indented(json.dumps(about.config["settings"], ensure_ascii=False))]
    return "\n\n".join(sections) + "\n"
