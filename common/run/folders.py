"""The run's model folders: best/, last/ and the snapshots, with their cards and the report that compares them."""

import json
import time
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch

from .. import checkpoint
from ..args import as_flags
from ..audio import Sound
from ..data import is_hub_id, split_source
from ..errors import warn
from ..files import remove_unfinished
from . import report
from .card import SEAL, describes, read_card, write_card
from .history import History, same_validation
from .samples import list_snapshots, remove_snapshot, snapshot_path, thin_snapshots, write_samples
from .summary import RunSummary

if TYPE_CHECKING:
    from .core import Run


def movable_settings(config: Any) -> set[str]:
    """The fields of a network's config that only say where something is. Their metadata has "may_move"."""
    return {item.name for item in fields(config) if item.metadata.get("may_move")}


def _hub_ids(sources: list[str]) -> list[str]:
    return list(dict.fromkeys(split_source(source)[0] for source in sources if is_hub_id(source)))


def public_history(run: "Run") -> History:
    """The run's history without its local paths. Hub ids, starter models and the demo audio keep their names."""
    flags = as_flags(run.args)
    sources = [source for name in flags if name.endswith("dataset") for source in _as_list(flags[name])]
    starters = [f"pretrained/{path.name}" for path in checkpoint.ROOT.glob("pretrained/*")]
    public = {"demo", run.hub_id, run.history.base_model, *starters, *_hub_ids(sources)}
    places = [run.config["settings"][name] for name in movable_settings(run.model.config)]
    public |= {place for place in places if not Path(place).exists()}
    return run.history.without_paths(lambda value: bool({split_source(value)[0], value.partition("@")[0]} & public))


def summarise(run: "Run", record: dict[str, Any]) -> RunSummary:
    """What the card and the report say about a model, from what held when it was trained and validated."""
    history = public_history(run)
    step = record.get("step", run.step)
    flags = as_flags(run.args)
    datasets = history.stage_at(step)["flags"].get("dataset", [])
    data = f"{', '.join('Local audio' if name == 'DATASET' else name for name in datasets)}. {run.data.summary}"
    if corrected_at := run.validation.get("corrected_at"):
        data += f" Up to step {corrected_at}, an earlier release read or split the audio differently."
    validation = history.validation_of(record)
    has_same_start = same_validation(validation, history.stages[0].get("validation"))
    training_flags = [name for name in flags if name.endswith("dataset") and not name.startswith(("valid", "test"))]
    valid_sources = run.args.valid_dataset or run.args.dataset
    return RunSummary(
        run.config,
        record,
        baseline=validation["baseline"] if validation else {},
        data=data,
        command=history.commands(step),
        hub_id=run.hub_id,
        starting_scores=run.journal.starting_scores() if has_same_start else {},
        run_id=history.id,
        base_model=history.base_model,
        hub_datasets=[name for flag in training_flags for name in _hub_ids(_as_list(flags[flag]))],
        valid_hub_dataset=next(iter(_hub_ids(valid_sources)), None) if len(valid_sources) == 1 else None,
    )


def _as_list(value: Any) -> list[str]:
    """A flag's sources. A copied script may have a flag that takes only one, or none."""
    values = value if isinstance(value, list) else [value]
    return [source for source in values if isinstance(source, str)]


def tidy(run: "Run") -> None:
    """As a run resumes: deletes half-written files, and brings its model folders and their cards up to date."""
    for name in ("best", "last", "checkpoints"):
        remove_unfinished(run.folder / name)

    best = run.folder / "best"
    locations = {name: run.config["settings"][name] for name in movable_settings(run.model.config)}
    for folder in [best, run.folder / "last", *list_snapshots(run.folder).values()]:
        record = checkpoint.read_record(folder)
        if not record or not run.step:
            continue
        config = json.loads((folder / checkpoint.CONFIG).read_bytes())
        has_moved = not checkpoint.hide_paths(locations).items() <= config["settings"].items()
        is_from_earlier_release = SEAL not in read_card(folder)  # so it may hold paths, and frames in time order
        if has_moved or is_from_earlier_release:
            config["settings"] |= locations
            checkpoint.save_model(folder, config, safetensors.torch.load_file(folder / checkpoint.WEIGHTS), record)
            write_card(run.folder, folder, run.about(record))

    # A kill may have come between best/'s weights and its card, and a card for the Hub must name its repository.
    if run.best and not describes(read_card(best), run.about(run.best)):
        write_card(run.folder, best, run.about(run.best))


def set_aside_best(folder: Path) -> None:
    """Renames a best/ whose score cannot be compared with the new ones."""
    target = folder / f"set_aside_{time.time_ns()}_best"
    (folder / "best").rename(target)
    warn(f"the validation has changed, so best/ starts afresh. The earlier best model is now {target}")


def save_snapshot(run: "Run", record: dict[str, Any], samples: dict[str, Sound]) -> None:
    """Saves the model as it stands to snapshots/, with any audio, and thins the snapshots out."""
    scratch = "snapshots/.part"
    run.publish(scratch, record)
    write_samples(run.folder / scratch, samples)
    snapshot = snapshot_path(run.folder, run.step)
    remove_snapshot(snapshot)  # a script may validate twice in a step
    (run.folder / scratch).rename(snapshot)
    if run.args.keep_snapshots:
        thin_snapshots(run.folder, run.args.keep_snapshots)


def write_report(run: "Run") -> None:
    """Writes report.html, with only those validation scores that can be compared with the best model's."""
    history = run.history
    validation = history.validation_of(run.best)

    def is_comparable(row: dict[str, Any]) -> bool:
        is_validation = any(name.startswith("valid/") for name in row)
        return not is_validation or same_validation(history.stage_at(row["step"]).get("validation"), validation)

    rows = list(filter(is_comparable, run.journal.rows))
    snapshots = {}
    for step, folder in list_snapshots(run.folder).items():
        record = checkpoint.read_record(folder)
        if "scores" in record and same_validation(history.validation_of(record), validation):
            snapshots[step] = folder
    about = run.about(run.best)
    about.command = history.commands(run.step)
    if len(rows) < len(run.journal.rows):
        about.data += " Scores from steps with other validation settings are left out."
    report.write_report(run.folder, about, rows, snapshots)
