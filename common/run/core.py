"""`Run`: a training loop's bookkeeping. docs/code.md explains each call in the order of a step."""

import itertools
import math
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor
from tqdm import tqdm

from .. import checkpoint
from ..args import TrainArgs
from ..audio import Sound
from ..data import Batch, Data, Examples, clips, sampler
from ..errors import UserError, progress, require, warn
from ..files import write_text
from ..metrics import Scores
from . import checks, folders, resuming, state
from .card import write_card
from .cores import load_monitor
from .history import History, describe_stage, same_validation
from .logger import RunLogger, format_scores
from .samples import excerpt, read_previews, snapshot_path
from .summary import RunSummary
from .uploads import Uploader, open_repository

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
        self.parts = {"model": model} | {name: part for name, part in parts.items() if part is not None}
        if accelerator.scaler:
            self.parts["scaler"] = accelerator.scaler
        self.folder = args.output_dir
        self.is_main = accelerator.is_main_process
        self.config = checkpoint.describe(task, type(model), model.config)
        # What may not change when the run resumes.
        movable = folders.movable_settings(model.config)
        settings = {name: value for name, value in self.config["settings"].items() if name not in movable}
        self.identity = {"task": task, "model": self.config["model"], **settings, **data.identity()}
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
        self.validation_changed = False  # whether this resume's scores cannot be compared with the checkpoint's
        self.audio_changed = False  # whether the checkpoint's release read or split the audio differently

        self.hub_id: str | None = None
        self.uploader: Uploader | None = None
        if self.is_main:
            checks.require_own_folder(self.folder, args)
            self.lock = resuming.lock_folder(self.folder)
        try:
            if self.is_main and args.push_to_hub:
                self.hub_id = open_repository(args, History.read(self.folder, args.resume_from))
            self.resume()
        except BaseException:  # a notebook may try again in this process
            if self.is_main:
                self.lock.release()
            raise
        accelerator.print(f"{self.config['model']}: {sum(p.numel() for p in model.parameters()):,} parameters")

    def resume(self) -> None:
        """Restores the newest checkpoint, or the --resume_from one unless the run has already gone on from it."""
        saved, branch = resuming.choose_checkpoint(self)
        self.best = checkpoint.read_record(self.folder / "best")  # the best model's step and scores
        if saved:
            self.progress = Progress(**saved["progress"])
            self._inherit_licence(saved)
            self.heard |= self._trained_on_before()
            if saved["budget"] != self.budget:  # a new budget reopens a run that stopped early
                self.progress.stopped = ""
            for name in self.parts.keys() & saved["parts"].keys():
                self.parts[name].load_state_dict(saved["parts"][name])
        else:
            checks.require_no_model(self.folder, has_best=bool(self.best))
            self.best = {}

        stage = describe_stage(self.args, self.step, self.baseline, self.accelerator.num_processes)
        self.history = resuming.read_history(self.args, branch, stage)
        earlier_validation = self.history.stage_at(self.step).get("validation")
        if corrected_at := self.step if self.audio_changed else (earlier_validation or {}).get("corrected_at"):
            stage["validation"] = stage["validation"] | {"corrected_at": corrected_at}
        self.validation = stage["validation"]  # what the scores depend on from here on
        self.validation_changed = not same_validation(earlier_validation, self.validation)

        # This also waits until every process has read the files that the main one renames below.
        checks.require_same_step(self.step, self.folder)
        if self.is_main:
            if not saved:
                self.history.write(self.folder)  # before anything else, since it marks the folder as a run's
            resuming.set_aside_later_work(self.folder, self.step)
            self.journal = RunLogger(self.args, self.step)
            folders.tidy(self)
            resuming.record_start(self, stage)
            if self.hub_id:
                self.uploader = Uploader(self.args, self.hub_id, folders.public_history(self))
                self._offer_best()  # the last command may have ended before its upload

    def _trained_on_before(self) -> set[str]:
        """The digests of the audio that the run has trained on so far."""
        path = self.folder / "last" / checkpoint.TRAINED_ON
        return set(path.read_text("utf-8").split()) if path.exists() else set()

    def _offer_best(self) -> None:
        """Tells the uploader of best/."""
        if self.uploader and self.best:
            self.uploader.is_outdated = True
            self.uploader.has_beaten_base = self._has_beaten_start()

    def _has_beaten_start(self) -> bool:
        """Whether best/ scores better than the --init_from model did on the same validation."""
        by = self.best["by"]
        start = self.about(self.best).starting_scores.get(by, math.nan)
        return _is_better(self.best["scores"][by], start, self.best.get("lowest", False))

    def _inherit_licence(self, origin: Mapping[str, Any]) -> None:
        """The licence of released weights stays with every model that is fine-tuned from them."""
        if origin.get(checkpoint.LICENCE):
            self.config[checkpoint.LICENCE] = str(origin[checkpoint.LICENCE])

    def require_same(self, saved: state.State) -> None:
        """Refuses a checkpoint of another model, optimiser or data set, which another release may read otherwise."""
        stages = History.read(self.folder, self.args.resume_from).stages
        has_same_name = any(stage["flags"].get("dataset") == self.args.dataset for stage in stages)
        has_same_files = not self._trained_on_before().isdisjoint(clip.digest for clip in clips(self.data.train))
        may_differ = saved.get("release") != checkpoint.RELEASE and (has_same_name or has_same_files)
        self.audio_changed = checks.require_same_run(saved, self.identity, self.parts, self.folder, may_differ)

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
        threads = torch.get_num_threads()
        # Another thread count rounds differently, so only a --max_minutes run, which is unrepeatable anyway, adapts it.
        adapts_threads = self.accelerator.device.type == "cpu" and self.args.max_minutes and not self.args.num_threads
        monitor = load_monitor(threads) if adapts_threads else None
        try:
            while not self.done and not self.stopping:
                if monitor and monitor.free_cores != torch.get_num_threads():
                    torch.set_num_threads(monitor.free_cores)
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
            if monitor:
                torch.set_num_threads(threads)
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
            self._loop_checked = checks.check_loop(self.accelerator, self.parts, grad_norm)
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
        elif groups := checks.parameter_groups(self.parts):  # the script has a schedule of its own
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
        record = {"step": self.step, "weights": weights, "scores": scores, "validation": self.validation}
        is_comparable = same_validation(self.history.validation_of(self.best), self.validation)
        best_score = self.best.get("scores", {}).get(by, math.nan) if is_comparable else math.nan
        is_best = self.step > 0 and (math.isnan(best_score) or _is_better(scores[by], best_score, lowest))
        if is_best:
            if self.best and not is_comparable:
                folders.set_aside_best(self.folder)
            self.best = record | {"by": by, "lowest": lowest}
            self.publish("best", self.best)
            self._offer_best()
        if is_best or weights == "raw":
            samples = {name: excerpt(sound) for name, sound in samples.items()}
            self.journal.add_audio(self.step, samples, keep=is_best)
        if weights == "raw" and (self.args.keep_snapshots or self._snapshot_is_due()):
            folders.save_snapshot(self, record | {"permanent": self._snapshot_is_due()}, samples)

    def _snapshot_is_due(self) -> bool:
        return bool(self.args.snapshot_every) and self.step > 0 and self.step % self.args.snapshot_every == 0

    # Saving.

    def publish(self, name: str, record: dict[str, Any]) -> None:
        """Saves the model as it stands to the run's model folder `name`, such as best or last. It uploads nothing."""
        self.require_finite()
        folder = self.folder / name
        write_text(folder / checkpoint.TRAINED_ON, "".join(f"{digest}\n" for digest in sorted(self.heard)))
        checkpoint.save_model(folder, self.config, self.export(), record)
        write_card(self.folder, folder, self.about(record))

    def about(self, record: dict[str, Any]) -> RunSummary:
        """What the card and the report say about the model that `record` describes."""
        return folders.summarise(self, record)

    def require_finite(self) -> None:
        finite = torch.stack([tensor.isfinite().all() for tensor in self.model.state_dict().values()]).all()
        require(finite, f"the weights are not finite at step {self.step} and were not saved: lower --learning_rate")

    def save_if_due(self) -> None:
        """The last call of a step: saves a checkpoint on schedule, after a validation, and before stopping."""
        if self.is_main and self._snapshot_is_due() and not snapshot_path(self.folder, self.step).exists():
            folders.save_snapshot(self, {"step": self.step, "permanent": True}, samples={})
        if self.is_main and (self.due(self.args.save_every) or self.validated or self.stopping):
            self._save_checkpoint()
            if self.validated and not self.done and time.monotonic() - self.reported > REPORT_SECONDS:
                self.write_report()
        if self.uploader and not self.done and not self.stopping:
            self.uploader.upload_if_due(self.step)
        self.validated = False

    def _save_checkpoint(self) -> None:
        self.require_finite()
        saved = {
            "release": checkpoint.RELEASE,
            "identity": self.identity,
            "config": self.config,
            "budget": self.budget,
            checkpoint.LICENCE: self.config.get(checkpoint.LICENCE),
            "progress": asdict(self.progress),
            "parts": {name: part.state_dict() for name, part in self.parts.items()},
        }
        state.write(self.folder, self.step, saved, self.args.keep_checkpoints)
        self.publish("last", {"step": self.step})
        if self.uploader and self.uploader.with_checkpoint:
            self.uploader.is_outdated = True

    def write_report(self) -> None:
        if self.args.report:
            folders.write_report(self)
        self.reported = time.monotonic()

    def finish(self) -> None:
        """Ends a finished run with its report and upload. An interrupted run exits with its signal's status."""
        if self.args.push_to_hub and not self.done:
            self._upload_before_exit()
        self.accelerator.end_training()
        if self.is_main:
            self.journal.board.close()
            try:
                if self.done:
                    self._conclude()
                else:
                    print(f"Saved step {self.step}. The same command resumes.")
            finally:
                self.lock.release()
        if not self.done:
            raise SystemExit(128 + self.stopping)

    def _upload_before_exit(self) -> None:
        """The last upload of an interrupted run. Every process must call it."""
        if self.uploader:
            print(f"Uploading to {self.hub_id}. Ctrl-C skips that.")
            try:
                self.uploader.upload_now(self.step)
            except UserError as error:
                warn(str(error))
        self.accelerator.wait_for_everyone()  # the launcher ends all processes as soon as one exits

    def _conclude(self) -> None:
        require(self.best, f"the run is past its budget at step {self.step} and was never validated: raise --max_steps")
        self.publish("last", {"step": self.step})  # in case a kill came between it and the checkpoint
        self.write_report()
        print(f"Stopped early: {self.progress.stopped}." if self.progress.stopped else "Finished.")
        print(f"Best model: {self.folder / 'best'}")
        if self.args.report:
            print(f"Report: {self.folder / 'report.html'}")

        by = self.best["by"]
        start = self.about(self.best).starting_scores.get(by)
        if start is not None and not self._has_beaten_start():
            warn(f"fine-tuning did not improve {by}: {start:.4g} at step 0, and at best {self.best['scores'][by]:.4g}")
        if self.uploader:
            self.uploader.upload_now(self.step)
            print(f"Uploaded to the Hub as {self.hub_id}.")
