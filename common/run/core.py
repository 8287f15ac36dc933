"""`Run`: a training loop's bookkeeping. docs/code.md explains each call in the order of a step."""

import itertools
import math
import shutil
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import filelock
import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor
from tqdm import tqdm

from .. import checkpoint, hub
from ..audio import Sound
from ..data import Batch, Data, Examples, clips, sampler
from ..errors import UserError, progress, require, warn
from ..files import remove_unfinished, write_text
from ..flags import TrainArgs
from ..metrics import Scores
from . import report, state
from .card import model_card
from .logger import RunLogger, command, format_scores
from .samples import excerpt, read_previews, set_aside_snapshots_from, snapshot_path, thin_snapshots, write_samples
from .summary import RunSummary

MAX_BAD_STEPS = 30  # non-finite steps in a row that end a run; fp16 needs up to 16 to find its loss scale
REPORT_SECONDS = 300  # the least time between two reports during a run


@dataclass
class Progress:
    """A run's counters, as each checkpoint stores them."""

    step: int = 0  # optimiser steps taken
    samples: int = 0  # examples drawn so far, by all processes
    seconds: float = 0.0  # time spent in the loop
    bad_steps: int = 0  # steps in a row whose gradient was not finite
    stopped: str = ""  # why the script ended the run before its budget did
    branch: str = ""  # the --resume_from that led here


def _is_better(score: float, other: float, lowest: bool) -> bool:
    return score < other if lowest else score > other


class Run:
    """Counts steps, logs, saves and resumes for a training loop. Creating it resumes the run in --output_dir, if any.

    `model` is the raw model, not the one that `accelerator.prepare` returned.
    `baseline` has the validation scores of the unprocessed input, for the report.
    `export` gives the tensors for best/ and last/ (default: the model's state dict).
    `parts` are whatever else a checkpoint must hold: anything with `state_dict` and `load_state_dict`.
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
        self.accelerator = accelerator
        self.args: Any = args  # the script's own subclass of TrainArgs
        self.data = data
        self.model = model
        self.baseline = baseline
        self.export = export or model.state_dict
        self.parts = {"model": model, **parts}
        if accelerator.scaler:
            self.parts["scaler"] = accelerator.scaler
        self.folder = args.output_dir
        self.is_main = accelerator.is_main_process
        self.config = checkpoint.describe(task, type(model), model.config)
        # What may not change when the run resumes.
        self.identity = {"task": task, "model": self.config["model"], **self.config["settings"], **data.identity()}
        self.identity |= {"optimizer": args.optimizer, "betas": list(args.betas), "weight_decay": args.weight_decay}
        # Digests of the training audio, by which score.py notices a test file that was trained on.
        self.heard = {clip.digest for clip in clips(data.train) if clip.std > 0}
        if args.init_from:
            self.heard |= checkpoint.trained_on(args.init_from)
            self._inherit_licence(checkpoint.read_config(args.init_from))

        self.progress = Progress()
        self.budget = [args.max_steps, args.max_minutes]
        self.rate: float | None = None  # the learning rate that `set_rate` chose last
        self.pending: dict[str, list[Tensor]] = defaultdict(list)  # values logged since the last row of metrics
        self.signal = 0  # the stop signal that this process received
        self.stopping = 0  # the stop signal that all processes have agreed on
        self.validated = False  # whether this step was validated
        self._loop_checked = False
        self._previews = read_previews(args.preview) if self.is_main else {}

        self.hub_id = None
        if self.is_main:
            self._lock_folder()
            if args.push_to_hub:
                self.hub_id = hub.create(args.hub_model_id or self.folder.resolve().name, args.hub_private)
        self.resume()
        accelerator.print(f"{self.config['model']}: {sum(p.numel() for p in model.parameters()):,} parameters")

    def _inherit_licence(self, origin: Mapping[str, Any]) -> None:
        """The licence of released weights stays with every model that is fine-tuned from them."""
        if origin.get(checkpoint.LICENCE):
            self.config[checkpoint.LICENCE] = str(origin[checkpoint.LICENCE])

    def _lock_folder(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self.lock = filelock.FileLock(self.folder / ".lock")
        try:
            self.lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"another run is using {self.folder}: choose another --output_dir") from None

    def resume(self) -> None:
        """Restores the newest checkpoint, or the --resume_from one unless the run has already gone on from it."""
        saved = state.read_newest(self.folder)
        if saved:
            self.require_same(saved)
        branch = self.args.resume_from
        if branch and not (saved and saved["progress"]["branch"] == str(branch)):
            saved = state.read(branch)
            self.require_same(saved)
            saved["progress"].update(branch=str(branch), stopped="")

        self.best = checkpoint.read_record(self.folder / "best")  # the best model's step and scores
        if saved:
            self.progress = Progress(**saved["progress"])
            self._inherit_licence(saved)
            if saved["budget"] != self.budget:  # a new budget reopens a run that stopped early
                self.progress.stopped = ""
            for name in self.parts.keys() & saved["parts"].keys():
                self.parts[name].load_state_dict(saved["parts"][name])
        else:
            # A run that was killed before its first checkpoint leaves an empty checkpoints/ and at most a best/.
            has_model = (self.folder / "last").exists() or (self.best and not (self.folder / "checkpoints").exists())
            require(not has_model, f"{self.folder} has a model but no checkpoint: use it as --init_from in a new run")
            self.best = {}

        self.accelerator.wait_for_everyone()  # until all have read what the main process now renames
        if self.is_main:
            (self.folder / "checkpoints").mkdir(exist_ok=True)
            state.set_aside_after(self.folder, self.step)
            set_aside_snapshots_from(self.folder, self.step + 1 if saved else 0)
            self.journal = RunLogger(self.args, self.step)
            self._tidy_after_kill()
            if saved:
                print(f"Resuming {self.folder} at step {self.step}.", *self.journal.history(), sep="\n  ")

    def _tidy_after_kill(self) -> None:
        """Deletes half-written files, and rewrites the card of a best/ that was saved after the last checkpoint."""
        for name in ("best", "last", "checkpoints"):
            remove_unfinished(self.folder / name)
        if self.best.get("step", 0) > self.step:
            write_text(self.folder / "best" / checkpoint.CARD, model_card(self.about(self.best)))

    def require_same(self, saved: state.State) -> None:
        """Refuses a checkpoint of another model, optimiser or data set."""
        require(saved["format_version"] <= checkpoint.FORMAT_VERSION, f"{self.folder} needs a newer fivefold")
        then = saved["identity"] | {"state": sorted(saved["parts"].keys() - {"scaler"})}
        now = self.identity | {"state": sorted(self.parts.keys() - {"scaler"})}
        # A setting that the checkpoint lacks was added by a later release, with a default that changes nothing.
        changed = [key for key in then if key in now and then[key] != now[key]]
        changes = "; ".join(f"{key} was {then[key]} and is now {now[key]}" for key in changed)
        remedy = "Restore the flags, or use a new --output_dir (with --init_from to keep the weights)"
        require(not changed, f"cannot resume {self.folder}: {changes}. {remedy}")

    # Where the run stands. All processes get the same answers.

    @property
    def step(self) -> int:
        """The number of optimiser steps taken."""
        return self.progress.step

    @property
    def fraction(self) -> float:
        """How much of the budget is used, in steps or in time, whichever runs out first."""
        by_steps = self.step / (self.args.max_steps or math.inf)
        by_time = self.progress.seconds / 60 / (self.args.max_minutes or math.inf)
        return min(1.0, max(by_steps, by_time))

    @property
    def done(self) -> bool:
        return self.fraction >= 1 or bool(self.progress.stopped)

    @property
    def starts_fine_tuning(self) -> bool:
        """Whether the model is that of --init_from, with no step taken yet."""
        return bool(self.args.init_from) and self.step == 0

    def due(self, every: int) -> bool:
        """True every so many steps, and at the last one."""
        return self.step % every == 0 or self.done

    # One training step.

    def batches(self, examples: Examples, repeat: bool = False) -> Iterator[Batch]:
        """Batches on the device, from where the run stands until its budget is spent or it is told to stop.

        Torch is reseeded for each batch, so a resumed run draws the same dropout masks. `repeat` repeats the first.
        """
        handlers = {number: signal.signal(number, self.on_signal) for number in (signal.SIGTERM, signal.SIGINT)}
        layout = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining} {desc}"
        self.bar = progress(total=1, initial=self.fraction, bar_format=layout, smoothing=0, disable=not self.is_main)
        self.started = time.monotonic() - self.progress.seconds
        self.reported = self.started
        stream = sampler.batches(examples, self.args, self.accelerator, 0 if repeat else self.progress.samples)
        if repeat:
            stream = itertools.repeat(next(stream))
        # `torch.manual_seed` takes milliseconds to seed the kinds of device that are absent.
        reseed = torch.default_generator.manual_seed if self.accelerator.device.type == "cpu" else torch.manual_seed
        offset = self.accelerator.process_index * self.args.batch_size
        try:
            while not self.done and not self.stopping:
                batch = next(stream)
                first_example = offset if repeat else self.progress.samples + offset
                reseed(int(np.random.default_rng([self.args.seed, first_example, 2]).integers(2**62)))
                self.progress.samples += self.args.batch_size * self.accelerator.num_processes
                yield batch
        except BaseException:  # the loop failed, and a notebook may try again in this process
            if self.is_main:
                self.lock.release()
            raise
        finally:
            del stream  # ends the loader's workers
            self.bar.close()
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def on_signal(self, number: int, _: object) -> None:
        self.signal = number

    def log(self, **values: Tensor | float) -> None:
        """Collects numbers or tensors, whose means go into the next row of metrics. It never synchronises a GPU."""
        device = self.accelerator.device
        for name, value in values.items():
            tensor = value.detach() if isinstance(value, Tensor) else torch.as_tensor(value)
            self.pending[name].append(tensor.float().mean().to(device, non_blocking=True))

    def set_rate(self, optimizer: torch.optim.Optimizer, factor: float = 1.0) -> None:
        """Sets the learning rate: linear warm-up, a stable phase, then linear decay to zero, all times `factor`.

        A parameter group may carry a `rate_factor` of its own.
        """
        warmup = (self.step + 1) / max(self.args.warmup_steps, 1)
        decay = (1 - self.fraction) / self.args.decay_share if self.args.decay_share else 1
        self.rate = self.args.learning_rate * min(1, warmup, decay) * factor
        for group in optimizer.param_groups:
            group["lr"] = self.rate * group.get("rate_factor", 1)

    def advance(self, grad_norm: Tensor) -> bool:
        """Counts a step, logs on schedule, and says whether the optimiser should take the step.

        The processes agree here on non-finite gradients, on the time spent and on stop signals.
        """
        if not self._loop_checked:
            self._check_loop(grad_norm)
        self.log(grad_norm=grad_norm)
        seconds = time.monotonic() - self.started if self.is_main else 0.0  # the main process's clock counts
        shared = torch.tensor([0, seconds, self.signal], device=self.accelerator.device)
        shared[0] = ~grad_norm.isfinite()
        not_finite, self.progress.seconds, signals = self.accelerator.reduce(shared, "sum").tolist()
        if signals:
            self.stopping = self.signal or signal.SIGTERM

        self.progress.step += 1
        self.progress.bad_steps = self.progress.bad_steps + 1 if not_finite else 0
        if self.progress.bad_steps >= MAX_BAD_STEPS:
            raise UserError(f"the gradient was not finite for {MAX_BAD_STEPS} steps in a row: lower --learning_rate")
        # fp16's loss scaler skips an overflowing step by itself, and must see it to lower the scale.
        skip = bool(not_finite) and not self.accelerator.scaler
        if skip and self.is_main:
            warn(f"step {self.step} is skipped: its gradient is not finite")

        if self.due(self.args.log_every) or self.step == 1:
            self.flush()
        self.bar.update(max(self.fraction - self.bar.n, 0))
        return not skip

    def _check_loop(self, grad_norm: Tensor) -> None:
        """Looks for two silent mistakes in a changed script, at the first step that has a gradient."""
        norms = self.accelerator.gather(grad_norm.detach().float().reshape(1).to(self.accelerator.device))
        if not norms.isfinite().all() or not norms.any():
            return
        self._loop_checked = True
        require(
            norms.min() >= norms.max() * (1 - 1e-5),
            "the processes' gradients differ, so each would train a different model. The loss must call `model`, "
            "which accelerator.prepare returned, and not the raw network (`raw_model`), whose gradients stay apart",
        )
        has_scheduler = any("initial_lr" in group for group in self._parameter_groups())  # torch's schedulers add it
        scheduler_is_saved = any("last_epoch" in part.state_dict() for part in self.parts.values())
        if has_scheduler and not scheduler_is_saved and self.is_main:
            warn("the learning-rate scheduler would restart when this run resumes: pass scheduler=scheduler to Run")

    def _parameter_groups(self) -> list[dict[str, Any]]:
        optimizers = [part for part in self.parts.values() if isinstance(part, torch.optim.Optimizer)]
        return [group for optimizer in optimizers for group in optimizer.param_groups]

    def flush(self) -> None:
        """Writes a row of metrics: the logged values' means over steps and processes."""
        means = torch.stack([torch.stack(values).mean() for values in self.pending.values()])
        row = dict(zip(self.pending, self.accelerator.reduce(means, "mean").tolist(), strict=True))
        self.pending.clear()
        if not self.is_main:
            return
        first_two = dict(list(row.items())[:2])
        self.bar.set_description_str(f"step {self.step}, {format_scores(first_two)}", refresh=False)
        if self.rate is not None:
            row["learning_rate"] = self.rate
        elif groups := self._parameter_groups():  # the script has a schedule of its own
            row["learning_rate"] = float(groups[0]["lr"])
        self.journal.add(self.step, row | {"seconds": self.progress.seconds})

    def stop(self, reason: str) -> None:
        """Ends the run early. Every process must call it."""
        self.progress.stopped = reason

    # Validation.

    def record(self, title: str, scores: Scores) -> None:
        """Prints scores, and logs them as `title`/NAME."""
        if self.is_main:
            self.journal.add(self.step, {f"{title}/{name}": float(value) for name, value in scores.items()})
            tqdm.write(f"step {self.step} {title}: {format_scores(scores)}")

    def show(self, figures: Mapping[str, Any]) -> None:
        """Sends matplotlib figures to TensorBoard."""
        if self.is_main:
            for name, figure in figures.items():
                self.journal.board.add_figure(name, figure, self.step, close=False)

    @torch.no_grad()
    def previews(self, process: Callable[[Sound], Mapping[str, Sound]]) -> dict[str, Sound]:
        """Each --preview file and the named outputs that `process` makes of it, as samples for `keep_best`."""
        was_training = self.model.training
        self.model.eval()
        samples: dict[str, Sound] = {}
        for label, sound in self._previews.items():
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
        self.validated = self.step > 0
        if not self.is_main:
            return
        record = {"step": self.step, "weights": weights, "scores": scores}
        best_score = self.best.get("scores", {}).get(by, math.nan)
        is_best = self.step > 0 and (math.isnan(best_score) or _is_better(scores[by], best_score, lowest))
        if is_best:
            self.best = record | {"by": by, "lowest": lowest}
            self.publish("best", self.best)
        if is_best or weights == "raw":
            samples = {name: excerpt(sound) for name, sound in samples.items()}
            self.journal.add_audio(self.step, samples, keep=is_best)
        if weights == "raw" and self.args.keep_snapshots:
            self._save_snapshot(record, samples)

    def _save_snapshot(self, record: dict[str, Any], samples: dict[str, Sound]) -> None:
        scratch = "snapshots/.part"
        self.publish(scratch, record)
        write_samples(self.folder / scratch, samples)
        snapshot = snapshot_path(self.folder, self.step)
        shutil.rmtree(snapshot, ignore_errors=True)  # a script may validate twice in a step
        (self.folder / scratch).rename(snapshot)
        thin_snapshots(self.folder, self.args.keep_snapshots)

    # Saving.

    def publish(self, name: str, record: dict[str, Any]) -> None:
        """Saves the model as it stands to the run's model folder `name`, such as best or last. It uploads nothing."""
        self.require_finite()
        folder = self.folder / name
        write_text(folder / checkpoint.TRAINED_ON, "".join(f"{digest}\n" for digest in sorted(self.heard)))
        checkpoint.save_model(folder, self.config, self.export(), record)
        write_text(folder / checkpoint.CARD, model_card(self.about(record)))

    def about(self, record: dict[str, Any]) -> RunSummary:
        """What the card and the report say about the model that `record` describes."""
        data = f"{', '.join(self.args.dataset)}. {self.data.summary}"
        starting_scores = self.journal.starting_scores()
        return RunSummary(self.config, record, self.baseline, data, command(), self.hub_id, starting_scores)

    def require_finite(self) -> None:
        finite = torch.stack([tensor.isfinite().all() for tensor in self.model.state_dict().values()]).all()
        require(finite, f"the weights are not finite at step {self.step} and were not saved: lower --learning_rate")

    def save_if_due(self) -> None:
        """The last call of a step: saves a checkpoint on schedule, after a validation, and before stopping."""
        if self.is_main and (self.due(self.args.save_every) or self.validated or self.stopping):
            self.require_finite()
            saved = {
                "identity": self.identity,
                "budget": self.budget,
                checkpoint.LICENCE: self.config.get(checkpoint.LICENCE),
                "progress": asdict(self.progress),
                "parts": {name: part.state_dict() for name, part in self.parts.items()},
            }
            state.write(self.folder, self.step, saved, self.args.keep_checkpoints)
            self.publish("last", {"step": self.step})
            if self.validated and not self.done and time.monotonic() - self.reported > REPORT_SECONDS:
                self.write_report()
        self.validated = False

    def write_report(self) -> None:
        if self.args.report:
            report.write_report(self.folder, self.about(self.best), self.journal.rows)
        self.reported = time.monotonic()

    def finish(self) -> None:
        """Ends a finished run with its report and upload. An interrupted run exits with its signal's status."""
        self.accelerator.end_training()
        if self.is_main:
            self.journal.board.close()
            if self.done:
                self._conclude()
            else:
                print(f"Saved step {self.step}. The same command resumes.")
            self.lock.release()
        if not self.done:
            raise SystemExit(128 + self.stopping)

    def _conclude(self) -> None:
        require(self.best, f"the run is past its budget at step {self.step} and was never validated: raise --max_steps")
        self.publish("last", {"step": self.step})  # in case a kill came between it and the checkpoint
        self.write_report()
        print(f"Stopped early: {self.progress.stopped}." if self.progress.stopped else "Finished.")
        print(f"Best model: {self.folder / 'best'}")
        if self.args.report:
            print(f"Report: {self.folder / 'report.html'}")

        by = self.best["by"]
        start = self.journal.starting_scores().get(by)
        if start is not None and not _is_better(self.best["scores"][by], start, self.best["lowest"]):
            warn(f"fine-tuning did not improve {by}: {start:.4g} at step 0, and at best {self.best['scores'][by]:.4g}")
        if self.hub_id:
            write_text(self.folder / "best" / checkpoint.CARD, model_card(self.about(self.best)))
            hub.upload(self.folder / "best", self.hub_id, checkpoint.FILES)
            print(f"Uploaded to the Hub as {self.hub_id}.")
