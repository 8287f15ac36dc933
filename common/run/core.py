"""The run folder: progress, resuming, the best model and uploading. The loop itself stays in the script."""

import itertools
import math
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
from ..files import write_text
from ..flags import TrainArgs
from ..metrics import Scores
from . import report, state
from .logger import RunLogger, command, format_scores

MAX_BAD_STEPS = 30  # in a row; fp16 needs up to 16 to find its loss scale
REPORT_SECONDS = 300


@dataclass
class Progress:
    step: int = 0
    samples: int = 0  # drawn so far, by all processes
    seconds: float = 0.0  # spent in the loop
    bad_steps: int = 0  # non-finite ones in a row
    stopped: str = ""  # why the script ended the run before its budget did
    branch: str = ""  # the --resume_from that led here


class Run:
    """`model` is the network itself, not what `prepare` wrapped it in.

    `parts` are whatever else a checkpoint must hold: anything with `state_dict` and `load_state_dict`.
    `export` gives the tensors to publish, and `baseline` the validation scores of doing nothing.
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
        self.accelerator, self.args, self.data, self.baseline = accelerator, args, data, baseline
        self.folder, self.is_main = args.output_dir, accelerator.is_main_process
        self.model = model
        self.export = export or self.model.state_dict
        self.parts = {"model": self.model, **parts} | ({"scaler": accelerator.scaler} if accelerator.scaler else {})
        self.config = checkpoint.describe(task, type(model), model.config)
        self.identity = {"task": task, "model": self.config["model"], **self.config["settings"], **data.identity()}
        self.identity |= {"optimizer": args.optimizer, "betas": list(args.betas), "weight_decay": args.weight_decay}
        self.progress, self.budget = Progress(), [args.max_steps, args.max_minutes]
        self.pending: dict[str, list[Tensor]] = defaultdict(list)
        self.signal = self.stopping = 0  # the signal that this process got; the one that all agreed to stop for
        self.validated = False
        self.hub_id = None
        if self.is_main:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.lock = filelock.FileLock(self.folder / ".lock")
            try:
                self.lock.acquire(blocking=False)
            except filelock.Timeout:
                raise UserError(f"another run is using {self.folder}: choose another --output_dir") from None
            if args.push_to_hub:
                self.hub_id = hub.create(args.hub_model_id or self.folder.resolve().name, args.hub_private)
        self.heard = {clip.digest for clip in clips(data.train) if clip.std > 0}
        self.heard |= checkpoint.trained_on(args.init_from) if args.init_from else set()
        self.resume()
        accelerator.print(f"{self.config['model']}: {sum(p.numel() for p in self.model.parameters()):,} parameters")

    def resume(self) -> None:
        saved, branch = state.read_newest(self.folder), self.args.resume_from
        if saved:
            self.require_same(saved)
        if branch and not (saved and saved["progress"]["branch"] == str(branch)):
            saved = state.read(branch)
            self.require_same(saved)
            saved["progress"].update(branch=str(branch), stopped="")
        self.best = checkpoint.read_record(self.folder / "best")
        if saved:
            self.progress = Progress(**saved["progress"])
            if saved["budget"] != self.budget:  # a new budget reopens a run that stopped early
                self.progress.stopped = ""
            for name in self.parts.keys() & saved["parts"].keys():
                self.parts[name].load_state_dict(saved["parts"][name])
        else:
            # A run killed before its first checkpoint leaves an empty checkpoints/ and at most a best/.
            taken = (self.folder / "last").exists() or (self.best and not (self.folder / "checkpoints").exists())
            require(not taken, f"{self.folder} has a model but no checkpoint: use it as --init_from in a new run")
            self.best = {}
        self.accelerator.wait_for_everyone()
        if self.is_main:
            (self.folder / "checkpoints").mkdir(exist_ok=True)
            state.set_aside_after(self.folder, self.step)
            self.journal = RunLogger(self.args, self.step)
            if saved:
                print(f"Resuming {self.folder} at step {self.step}.", *self.journal.history(), sep="\n  ")

    def require_same(self, saved: state.State) -> None:
        require(saved["format_version"] <= checkpoint.FORMAT_VERSION, f"{self.folder} needs a newer fivefold")
        # A setting that the checkpoint lacks was added by a later release, with a default that changes nothing.
        then = saved["identity"] | {"state": sorted(saved["parts"].keys() - {"scaler"})}
        now = self.identity | {"state": sorted(self.parts.keys() - {"scaler"})}
        changes = [
            f"{key} was {then[key]} and is now {now[key]}" for key in then if then[key] != now.get(key, then[key])
        ]
        remedy = "Restore the flags, or use a new --output_dir (with --init_from to keep the weights)"
        require(not changes, f"cannot resume {self.folder}: {'; '.join(changes)}. {remedy}")

    @property
    def step(self) -> int:
        """Optimiser steps taken."""
        return self.progress.step

    @property
    def fraction(self) -> float:
        """How much of the budget is used, in steps or in time, whichever runs out first."""
        steps, minutes = self.args.max_steps or math.inf, self.args.max_minutes or math.inf
        return min(1.0, max(self.step / steps, self.progress.seconds / 60 / minutes))

    @property
    def done(self) -> bool:
        return self.fraction >= 1 or bool(self.progress.stopped)

    def due(self, every: int) -> bool:
        """True every so many steps, and at the end."""
        return self.step % every == 0 or self.done

    def set_rate(self, optimizer: torch.optim.Optimizer, factor: float = 1.0) -> None:
        """Warm-up, constant, linear fall. A parameter group may carry a `rate_factor` of its own."""
        rise = (self.step + 1) / max(self.args.warmup_steps, 1)
        fall = (1 - self.fraction) / self.args.decay_share if self.args.decay_share else 1
        self.rate = self.args.learning_rate * min(1, rise, fall) * factor
        for group in optimizer.param_groups:
            group["lr"] = self.rate * group.get("rate_factor", 1)

    def batches(self, examples: Examples, repeat: bool = False) -> Iterator[Batch]:
        """Batches until the budget is spent, with torch seeded afresh for each. `repeat` gives only the first."""
        handlers = {number: signal.signal(number, self.on_signal) for number in (signal.SIGTERM, signal.SIGINT)}
        shape = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining} {desc}"
        self.bar = progress(total=1, initial=self.fraction, bar_format=shape, smoothing=0, disable=not self.is_main)
        self.started = self.reported = time.monotonic() - self.progress.seconds
        stream = sampler.batches(examples, self.args, self.accelerator, 0 if repeat else self.progress.samples)
        stream = itertools.repeat(next(stream)) if repeat else stream
        size, rank = self.args.batch_size, self.accelerator.process_index
        # Seeding the kinds of device that are absent takes milliseconds.
        reseed = torch.default_generator.manual_seed if self.accelerator.device.type == "cpu" else torch.manual_seed
        try:
            while not self.done and not self.stopping:
                batch, first = next(stream), (0 if repeat else self.progress.samples) + rank * size
                reseed(int(np.random.default_rng([self.args.seed, first, 2]).integers(2**62)))
                self.progress.samples += size * self.accelerator.num_processes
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

    def log(self, **values: Tensor) -> None:
        """Notes values for the next row of metrics, without waiting for the device."""
        for name, value in values.items():
            self.pending[name].append(value.detach().float())

    def advance(self, grad_norm: Tensor) -> bool:
        """Counts a step and says whether the optimiser should take it. All processes get the same answers."""
        self.log(grad_norm=grad_norm)
        news = [0, (time.monotonic() - self.started) * self.is_main, self.signal]
        shared = torch.tensor(news, device=self.accelerator.device)
        shared[0] = ~grad_norm.isfinite()
        bad, self.progress.seconds, signals = self.accelerator.reduce(shared, "sum").tolist()
        self.stopping = (self.signal or signal.SIGTERM) if signals else 0
        self.progress.step += 1
        self.progress.bad_steps = self.progress.bad_steps + 1 if bad else 0
        if self.progress.bad_steps >= MAX_BAD_STEPS:
            raise UserError(f"the loss was not finite for {MAX_BAD_STEPS} steps in a row: lower --learning_rate")
        if bad and not self.accelerator.scaler and self.is_main:
            warn(f"step {self.step} is skipped: its gradient is not finite")
        if self.due(self.args.log_every) or self.step == 1:
            self.flush()
        self.bar.update(max(self.fraction - self.bar.n, 0))
        return not bad or bool(self.accelerator.scaler)  # fp16's scaler skips by itself, and must see the overflow

    def flush(self) -> None:
        means = torch.stack([torch.stack(values).mean() for values in self.pending.values()])
        row = dict(zip(self.pending, self.accelerator.reduce(means, "mean").tolist(), strict=True))
        self.pending.clear()
        if self.is_main:
            self.journal.add(self.step, row | {"learning_rate": self.rate, "seconds": self.progress.seconds})
            self.bar.set_description_str(f"step {self.step}, {format_scores(dict(list(row.items())[:2]))}", False)

    def record(self, title: str, scores: Scores) -> None:
        if self.is_main:
            self.journal.add(self.step, {f"{title}/{name}": value for name, value in scores.items()})
            tqdm.write(f"step {self.step} {title}: {format_scores(scores)}")

    def show(self, figures: Mapping[str, Any]) -> None:
        """Sends matplotlib figures to TensorBoard."""
        for name, figure in figures.items() if self.is_main else ():
            self.journal.board.add_figure(name, figure, self.step, close=False)

    def keep_best(self, scores: Scores, samples: dict[str, Sound], by: str, lowest: bool, weights: str = "raw") -> None:
        """Records a validation, and saves the model as it stands to best/ if its score `by` is the best yet."""
        self.record("valid" if weights == "raw" else f"valid/{weights}", scores)
        self.validated = True
        if self.is_main:
            before = self.best.get("scores", {}).get(by, math.nan)
            better = math.isnan(before) or (scores[by] < before if lowest else scores[by] > before)
            if better:
                self.best = {"step": self.step, "weights": weights, "by": by, "scores": scores}
                self.publish("best", self.best)
            if better or weights == "raw":
                self.journal.add_audio(self.step, samples, keep=better)

    def publish(self, name: str, record: dict[str, Any]) -> None:
        self.require_finite()
        folder = self.folder / name
        write_text(folder / checkpoint.TRAINED_ON, "".join(f"{digest}\n" for digest in sorted(self.heard)))
        checkpoint.save_model(folder, self.config, self.export(), record)
        write_text(folder / checkpoint.CARD, report.model_card(self.about(record)))

    def about(self, record: dict[str, Any]) -> report.RunSummary:
        data = f"{', '.join(self.args.dataset)}. {self.data.summary}"
        return report.RunSummary(self.config, record, self.baseline, data, command(), self.hub_id)

    def require_finite(self) -> None:
        finite = torch.stack([tensor.isfinite().all() for tensor in self.model.state_dict().values()]).all()
        require(finite, f"the weights are not finite at step {self.step} and were not saved: lower --learning_rate")

    def stop(self, reason: str) -> None:
        """Ends the run early. Every process must call it."""
        self.progress.stopped = reason

    def save_if_due(self) -> None:
        """The last call of a step: saves on schedule, after a validation, and before stopping."""
        if self.is_main and (self.due(self.args.save_every) or self.validated or self.stopping):
            self.require_finite()
            parts = {name: part.state_dict() for name, part in self.parts.items()}
            saved = {
                "identity": self.identity,
                "budget": self.budget,
                "progress": asdict(self.progress),
                "parts": parts,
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
        self.accelerator.end_training()
        if self.is_main:
            self.journal.board.close()
            if self.done:
                require(self.best, f"the run is past its budget at step {self.step}, but was never validated: raise it")
                self.publish("last", {"step": self.step})  # in case a kill came between it and the checkpoint
                self.write_report()
                print(f"Stopped early: {self.progress.stopped}." if self.progress.stopped else "Finished.")
                print(f"Best model: {self.folder / 'best'}")
                if self.args.report:
                    print(f"Report: {self.folder / 'report.html'}")
            else:
                print(f"Saved step {self.step}. The same command resumes.")
            if self.done and self.hub_id:
                write_text(self.folder / "best" / checkpoint.CARD, report.model_card(self.about(self.best)))
                hub.upload(self.folder / "best", self.hub_id, checkpoint.FILES)
                print(f"Uploaded to the Hub as {self.hub_id}.")
            self.lock.release()
        if not self.done:
            raise SystemExit(128 + self.stopping)
