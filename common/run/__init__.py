"""`Run`: a `Loop` with a run folder. It wires these parts together, and none of them knows it.

loop.py     batches, counters, the budget, signals and the learning rate
state.py    checkpoints, and their backup on the Hub
logs.py     run.json, metrics.jsonl, TensorBoard and the trackers
outputs.py  best/, last/, the snapshots and their audio
report.py   the model card and report.html
"""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, fields
from typing import Any

import filelock
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor
from tqdm import tqdm

from .. import checkpoint, hub
from ..args import TrainArgs
from ..audio import Sound, open_sound
from ..data import Data, clips, sampler
from ..errors import UserError, require, warn
from ..metrics import Scores
from . import state
from .logs import History, Logger, copy_source_files, describe_command, format_scores, same_validation
from .loop import Loop, Progress
from .outputs import ModelWriter, beats, excerpt, snapshot_path, write_samples
from .report import Summary, write_report

REPORT_SECONDS = 300  # the least time between two reports during a run


class Run(Loop):
    """Counts steps, logs and saves for a training loop. Creating it resumes the run in --output_dir, if any.

    `model` is the raw model, not the one that `accelerator.prepare` returned.
    `baseline` has the validation scores of the unprocessed input, for the report.
    `export` gives the tensors for best/ and last/ (default: the model's state dict).
    `parts` are whatever else a checkpoint must hold: anything with `state_dict` and `load_state_dict`, or None.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        args: TrainArgs,
        task: str,
        data: Data,
        model: Any,
        baseline: Scores,
        export: Callable[[], Mapping[str, Tensor]] | None = None,
        **parts: Any,
    ) -> None:
        super().__init__(accelerator, args)
        self.data = data
        self.model = model
        self.folder = args.output_dir
        parts = {"model": model, **parts, "scaler": accelerator.scaler}
        self.parts = {name: part for name, part in parts.items() if part is not None}
        self.config = checkpoint.describe(task, type(model), model.config)
        settings = dict(self.config["settings"])
        # Settings that say where something is, such as a content encoder, and so may change when the run resumes.
        places = {item.name: settings.pop(item.name) for item in fields(model.config) if item.metadata.get("may_move")}
        # What may not change when the run resumes.
        self.identity = {"task": task, "model": self.config["model"], **settings, **data.identity()}
        self.identity |= {"optimizer": args.optimizer, "betas": list(args.betas), "weight_decay": args.weight_decay}
        self.uploader: hub.Uploader | None = None
        self._export = export or model.state_dict
        self._validated_at = 0  # the step of the latest validation
        self._reported = time.monotonic()
        self._previews = [excerpt(open_sound(path)) for path in args.preview] if self.is_main else []

        # One lock for the process, so that a notebook can try again after an error.
        self._lock = filelock.FileLock(self.folder.resolve() / ".lock", is_singleton=True)
        if self.is_main:
            state.require_own_folder(self.folder, args)
            try:
                self._lock.acquire(blocking=False)
            except filelock.Timeout:
                raise UserError(f"another run is using {self.folder}: choose another --output_dir") from None
        self._resume(baseline)
        if self.is_main and args.push_to_hub:
            history = self.history
            self.uploader = hub.Uploader(args, history.id, history.base_model, history.base_commit, self.step)

        # This also waits until every process has read the files that the main one changes below.
        steps = gather_object([self.step])
        remedy = f"put {self.folder} on a file system that all machines share, or copy it from the first to the others"
        require(len(set(steps)) == 1, f"the processes would resume at different steps ({str(steps)[1:-1]}): {remedy}")
        if self.is_main:
            self.history.record(self.folder, self._entry, self.done)  # first, since it marks the folder as a run's
        self.logger = Logger(accelerator, self.folder, self.step)
        if self.is_main:
            self._open_outputs(places)
        accelerator.print(f"{self.config['model']}: {sum(p.numel() for p in model.parameters()):,} parameters")

    def _resume(self, baseline: Scores) -> None:
        """Restores the checkpoint, if there is one, and compares this command with the run's history."""
        args = self.args
        saved, branch = state.find(self.folder, args.resume_from)
        self.history = History.read(self.folder, branch, args.init_from)
        self._trained_on = {clip.digest for clip in clips(self.data.train) if clip.std > 0}
        self.audio_changed = False  # whether the checkpoint's release read or split the audio differently
        if saved:
            earlier = checkpoint.read_digests(self.folder / "last")
            has_same_name = any(entry["flags"].get("dataset") == args.dataset for entry in self.history.entries)
            is_same_dataset = has_same_name or bool(earlier & self._trained_on)
            self.audio_changed = state.restore(saved, self.identity, self.parts, is_same_dataset)
            self._trained_on |= earlier
            self.progress = Progress(**saved["progress"])
            if saved["budget"] != [args.max_steps, args.max_minutes]:  # a new budget reopens a run that stopped early
                self.progress.stopped = ""
        if args.init_from:
            self._trained_on |= checkpoint.trained_on(args.init_from)
        origin = saved or (checkpoint.read_config(args.init_from) if args.init_from else {})
        if origin.get(checkpoint.LICENCE):  # that of released weights stays with all that is fine-tuned from them
            self.config[checkpoint.LICENCE] = str(origin[checkpoint.LICENCE])

        self._entry = describe_command(args, self.step, baseline, self.accelerator.num_processes)
        self._entry["dataset_commits"] = args.commits
        if not self.history.entries:  # a new run
            self.history.entries.append(self._entry)
        self.history.assume_validation(self._entry, args)
        before = self.history.at(self.step).get("validation", {})
        corrected_at = self.step if self.audio_changed else before.get("corrected_at")
        if corrected_at:  # scores from before and after that step are of different audio
            self._entry["validation"] = self._entry["validation"] | {"corrected_at": corrected_at}
        # Whether scores from before this resume cannot be compared with new ones.
        self.validation_changed = not same_validation(before, self._entry["validation"])

    def _open_outputs(self, places: dict[str, Any]) -> None:
        """Sets later work aside, and starts the writers of the main process."""
        (self.folder / "checkpoints").mkdir(exist_ok=True)
        for path in state.list_checkpoints(self.folder):
            if path > state.checkpoint_path(self.folder, self.step):
                state.set_aside(path)
        copy_source_files(self.args, self.step)
        hub_id = self.uploader.model_id if self.uploader else None
        rows = self.logger.rows
        self.summary = Summary(self.args, self.config, places, self.history, rows, self.data.summary, hub_id)
        self.models = ModelWriter(self.folder, self.config, self._finite_weights, self._trained_on, self.summary.card)
        self.models.resume(self.step, places, self.history.at(1).get("validation"))
        if self.uploader:
            self.uploader.is_outdated = bool(self.models.best)  # the last command may have ended before its upload
        if self.step:
            scored = [row for row in rows if any(name.startswith(("valid/", "test/")) for name in row)]
            lines = [f"step {row['step']}: {format_scores(row)}" for row in scored]
            print(f"Resuming {self.folder} at step {self.step}.", *lines, sep="\n  ")
        if self.audio_changed and not self.done:
            remedy = "Training goes on with the corrected audio, and the next validation sets best/ aside"
            warn(f"this release reads or splits the run's audio differently than the one that saved it. {remedy}")
        if self.args.report_to and not self.done:
            self.logger.start_trackers(self.args, self.history.id, self._entry["flags"])

    @property
    def starts_fine_tuning(self) -> bool:
        """Whether the model is that of --init_from, with no step taken yet."""
        return bool(self.args.init_from) and self.step == 0

    def log(self, **values: Tensor | float) -> None:
        """Collects numbers or tensors, whose means go into the next row of metrics. It never synchronises a GPU."""
        self.logger.collect(values)

    def advance(self, grad_norm: Tensor) -> bool:
        """Counts a step, logs on schedule, and says whether the optimiser should take the step."""
        self.log(grad_norm=grad_norm)
        should_step = super().advance(grad_norm)
        if self.due(self.args.log_every) or self.step == 1:
            row = self.logger.means()
            first_two = dict(list(row.items())[:2])
            self.bar.set_description_str(f"step {self.step}, {format_scores(first_two)}", refresh=False)
            optimizers = [part for part in self.parts.values() if isinstance(part, torch.optim.Optimizer)]
            if optimizers:
                row["learning_rate"] = float(optimizers[0].param_groups[0]["lr"])
            if any("initial_lr" in optimizer.param_groups[0] for optimizer in optimizers):  # torch's schedulers add it
                is_saved = any("last_epoch" in part.state_dict() for part in self.parts.values())
                require(is_saved, "the scheduler would restart when this run resumes: pass scheduler=scheduler to Run")
            self.logger.write(self.step, row | {"seconds": self.progress.seconds})
        return should_step

    def record(self, title: str, scores: Scores) -> None:
        """Prints scores, and logs them as `title`/NAME."""
        self.logger.write(self.step, {f"{title}/{name}": float(value) for name, value in scores.items()})
        if self.is_main:
            tqdm.write(f"step {self.step} {title}: {format_scores(scores)}")

    def show(self, figures: Mapping[str, Any]) -> None:
        """Sends matplotlib figures to TensorBoard."""
        if self.is_main:
            for name, figure in figures.items():
                self.logger.board.add_figure(name, figure, self.step, close=False)

    @torch.no_grad()
    def previews(self, process: Callable[[Sound], Mapping[str, Sound]]) -> dict[str, Sound]:
        """Each --preview file and the named outputs that `process` makes of it, as samples for `keep_best`."""
        was_training = self.model.training
        self.model.eval()
        samples: dict[str, Sound] = {}
        for index, sound in enumerate(self._previews):
            label = f"preview {index + 1} ({self.args.preview[index].stem[:20]})"
            try:
                outputs = {"input": sound, **process(sound)}
                samples |= {f"{label}, {name}": excerpt(output) for name, output in outputs.items()}
            except UserError as error:  # never worth a run
                warn(f"{label} is left out: {error}")
        self.model.train(was_training)
        return samples

    def keep_best(self, scores: Scores, samples: dict[str, Sound], by: str, lowest: bool, weights: str = "raw") -> None:
        """Logs a validation, and saves the model as it stands to best/ if the score named `by` is the best so far.

        `samples` is the audio for the report. `weights` names an EMA whose weights the model holds for the moment.
        A validation at step 0 is only logged, as the figure that fine-tuning has to beat.
        """
        scores = {name: float(value) for name, value in scores.items()}
        self.record("valid" if weights == "raw" else f"valid/{weights}", scores)
        self._validated_at = self.step
        if not self.is_main:
            return
        record = {"step": self.step, "weights": weights, "scores": scores, "validation": self._entry["validation"]}
        is_best = self.step > 0 and self.models.save_if_best(record | {"by": by, "lowest": lowest})
        if is_best or weights == "raw":
            samples = {name: excerpt(sound) for name, sound in samples.items()}
            self.logger.write_audio(self.step, samples)
        if is_best:
            write_samples(self.folder, samples)
        if weights == "raw" and (self.args.keep_snapshots or self._snapshot_is_due):
            self.models.save_snapshot(record | {"permanent": self._snapshot_is_due}, samples, self.args.keep_snapshots)

    @property
    def _snapshot_is_due(self) -> bool:
        return bool(self.args.snapshot_every) and self.step > 0 and self.step % self.args.snapshot_every == 0

    def _finite_weights(self) -> Mapping[str, Tensor]:
        self._require_finite()
        return self._export()

    def _require_finite(self) -> None:
        finite = torch.stack([tensor.isfinite().all() for tensor in self.model.state_dict().values()]).all()
        require(finite, f"the weights are not finite at step {self.step} and were not saved: lower --learning_rate")

    def save_if_due(self) -> None:
        """The last call of a step: saves a checkpoint on schedule, after a validation, and before stopping."""
        was_validated = self._validated_at == self.step
        is_due = self.due(self.args.save_every) or was_validated or self.interrupted
        if is_due and self.args.streaming:
            self.progress.positions.update(gather_object(list(self._positions.items())))
            if skipped := sum(sampler.Position(*values).skipped for values in self.progress.positions.values()):
                self.record("stream", {"skipped_rows": float(skipped)})
        if not self.is_main:
            return
        if self._snapshot_is_due and not snapshot_path(self.folder, self.step).exists():
            self.models.save_snapshot({"step": self.step, "permanent": True}, {}, self.args.keep_snapshots)
        if is_due:
            self._require_finite()
            saved = {
                "release": checkpoint.RELEASE,
                "identity": self.identity,
                "config": self.config,
                "budget": [self.args.max_steps, self.args.max_minutes],
                checkpoint.LICENCE: self.config.get(checkpoint.LICENCE),
                "progress": asdict(self.progress),
                "parts": {name: part.state_dict() for name, part in self.parts.items()},
            }
            state.write(self.folder, self.step, saved, self.args.keep_checkpoints)
            self.models.save(self.folder / "last", {"step": self.step})
            if self.uploader and (self.args.hub_strategy == "checkpoint" or self.models.best.get("step") == self.step):
                self.uploader.is_outdated = True
        if self.done or self.interrupted:
            return
        if was_validated and self.args.report and time.monotonic() - self._reported > REPORT_SECONDS:
            write_report(self.summary, self.models.best, self.step)
            self._reported = time.monotonic()
        if self.uploader and self.uploader.is_due() and self.uploader.may_upload(self._has_beaten_base()):
            self.uploader.start(self.step, self._files_for_hub)

    def _starting_score(self) -> float:
        """The --init_from model's value of the score that chose best/, or NaN if there is none to compare."""
        return self.summary.starting_scores(self.models.best).get(self.models.best.get("by", ""), math.nan)

    def _has_beaten_base(self) -> bool:
        return bool(self.models.best) and beats(self.models.best, self._starting_score())

    def _files_for_hub(self) -> dict[str, bytes]:
        names = checkpoint.FILES if self.models.best else []
        files = {name: (self.folder / "best" / name).read_bytes() for name in names}
        if self.args.hub_strategy == "checkpoint":
            files |= state.backup_files(self.folder, self.summary.public_history().to_json())
        return files

    def finish(self) -> None:
        """Ends a finished run with its report and upload. An interrupted run exits with its signal's status."""
        if self.args.push_to_hub and not self.done:
            try:
                self._upload()
            except UserError as error:
                warn(str(error))
            self.accelerator.wait_for_everyone()  # the launcher ends all processes as soon as one exits
        self.accelerator.end_training()
        if self.is_main:
            self.logger.board.close()
            if self.done:
                self._conclude()
            else:
                print(f"Saved step {self.step}. The same command resumes.")
            self._lock.release(force=True)
        if not self.done:
            raise SystemExit(128 + self.interrupted)

    def _conclude(self) -> None:
        best = self.models.best
        require(best, f"the run is past its budget at step {self.step} and was never validated: raise --max_steps")
        self.models.save(self.folder / "last", {"step": self.step})  # in case a kill came after the checkpoint
        print(f"Stopped early: {self.progress.stopped}." if self.progress.stopped else "Finished.")
        print(f"Best model: {self.folder / 'best'}")
        start = self._starting_score()
        base_is_unbeaten = not math.isnan(start) and not self._has_beaten_base()
        if self.args.report:
            write_report(self.summary, best, self.step, base_is_unbeaten)
            print(f"Report: {self.folder / 'report.html'}")
        if base_is_unbeaten:
            scores = f"{start:.4g} at step 0, and at best {best['scores'][best['by']]:.4g}"
            warn(f"fine-tuning did not improve {best['by']}: {scores}")
        self._upload()

    def _upload(self) -> None:
        if self.uploader:
            self.uploader.finish(self.step, self._files_for_hub, self._has_beaten_base())
