"""What the report and the model card say about a run."""

import math
import shlex
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ..metrics import Scores, higher_is_better, variant

TASKS = {  # for each task: its title, the extra flags that infer.py needs, and what its baseline is
    "enhance": ("Speech enhancement", "", "noisy input"),
    "separate": ("Music source separation", "", "equal shares of the mixture"),
    "bwe": ("Bandwidth extension", "", "plain resampling"),
    "vqvae": ("Speech units and voice conversion", " --speaker NAME", "a bigram model of samples"),
    "svc": ("Singing voice conversion", " --speaker NAME --transpose auto", "the unconverted source"),
}


def format_score(value: float | None) -> str:
    return f"{value:.4g}" if value is not None and math.isfinite(value) else "-"


@dataclass
class RunSummary:
    config: dict[str, Any]  # the model's config.json
    record: dict[str, Any]  # its step, and for a validated model its scores
    baseline: Scores
    data: str  # a sentence or two about the training and validation audio
    command: str  # the training commands, a line each
    hub_id: str | None
    starting_scores: Scores = field(default_factory=dict)  # those of the --init_from model, before fine-tuning

    _: KW_ONLY
    run_id: str | None = None
    base_model: str | None = None  # the Hub id of the --init_from model
    hub_datasets: list[str] = field(default_factory=list)  # the Hub ids among the training data
    valid_hub_dataset: str | None = None  # the Hub id of the validation data, if it all comes from one

    @property
    def task(self) -> tuple[str, str, str]:
        """This run's row of `TASKS`."""
        return TASKS.get(self.config["task"], (self.config["task"], "", "unprocessed input"))

    def origin(self) -> str:
        """A sentence that says which weights these are."""
        text = f"{self.config['model']} at step {self.record.get('step')}"
        if "by" in self.record:
            text += f" ({self.record.get('weights')} weights), the best on validation by {self.record['by']}"
        return text + "."

    def better(self, name: str) -> str:
        """Which way a score is better: higher, lower or neither. A user's own score is not known, and gets ""."""
        higher = higher_is_better(name)
        if name == self.record.get("by") and "lowest" in self.record:
            higher = not self.record["lowest"]
        if higher is None:
            return "neither" if variant(name) else ""
        return "higher" if higher else "lower"

    def table(self) -> list[list[str]]:
        """The validation scores, under a header row."""
        columns = {"Model": self.record.get("scores", {})}
        if self.starting_scores:
            columns["Before fine-tuning"] = self.starting_scores
        if self.baseline:
            columns[f"Baseline: {self.task[2]}"] = self.baseline
        rows = [["Validation score", "Better", *columns, "Definition"]]
        for name in columns["Model"]:
            values = [format_score(scores.get(name)) for scores in columns.values()]
            rows.append([name, self.better(name), *values, variant(name)])
        return rows

    def voices(self) -> list[str]:
        """The speakers or singers that the model converts to."""
        settings = self.config["settings"]
        return list(settings.get("speakers") or settings.get("singers") or [])

    def infer_arguments(self, checkpoint: str, network_file: str | None = None) -> str:
        """The words after `infer.py` that run this model. Its first voice stands for any."""
        flags = self.task[1]
        if self.voices():
            flags = flags.replace("NAME", shlex.quote(self.voices()[0]))
        if network_file:
            flags += f" --network_file {shlex.quote(network_file)}"
        return f"{shlex.quote(checkpoint)} input.wav --output_dir out{flags}"
