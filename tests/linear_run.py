"""The smallest training script: a linear layer that predicts the next sample. It tests `Run` in milliseconds."""

import shlex
from dataclasses import dataclass

import torch
from support import COMMON, ROOT, reset_accelerate

from common import data, launch
from common.flags import TrainArgs, parse
from common.run import Run

ORDER = 256


@dataclass
class PredictorConfig:
    """A linear predictor."""

    sample_rate: int = 16000


class Predictor(torch.nn.Linear):
    def __init__(self, config: PredictorConfig):
        super().__init__(ORDER, ORDER)
        self.config = config


def example(item, rng):
    return {"wave": item.parts["audio"].crop(ORDER + 1, rng)[0]}


def prediction_error(model, wave):
    return (model(wave[:, :-1]) - wave[:, 1:]).square().mean()


def train_linear(folder, flags="", loss_function=prediction_error, **preset):
    presets = {"small": TrainArgs(**{"network": Predictor, "model": PredictorConfig(), **preset})}
    words = [*shlex.split(COMMON), "--dataset", str(ROOT / "tests/fixtures/input.wav"), "--output_dir", str(folder)]
    args = parse("enhance", presets, None, [*words, *shlex.split(flags)])
    reset_accelerate()
    accelerator = launch.start(args)
    audio = data.load(args, "speech", args.model.sample_rate)
    valid = torch.from_numpy(audio.valid[0].parts["audio"].read(0, ORDER + 1))
    model = args.network(args.model)
    optimizer = torch.optim.Adam(model.parameters())
    run = Run(accelerator, args, "enhance", audio, model, {}, optimizer=optimizer)

    for batch in run.batches(data.Examples(audio.train, example, args)):
        loss = loss_function(model, batch["wave"])
        accelerator.backward(loss)
        run.log(loss=loss)
        run.set_rate(optimizer)
        if run.advance(accelerator.clip_grad_norm_(model.parameters(), args.clip_norm)):
            optimizer.step()
        optimizer.zero_grad()
        if run.due(args.eval_every):
            run.keep_best({"loss": prediction_error(model, valid).item()}, {}, by="loss", lowest=True)
        run.save_if_due()
    run.finish()
    return folder
