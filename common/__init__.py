"""What the five tasks share. Nothing here knows a network, calls `backward` or steps an optimiser.

A file imports only from the rows above it.

    errors.py, files.py           messages for the user; atomic writes
    args.py                       `TrainArgs`, the flags that all scripts take
    audio/                        decoding, resampling and writing streams of samples
    demo.py, data/                from a folder, a Hub dataset or the synthetic demo audio to training batches
    metrics.py, score_summary.py  gathering scores; PESQ, STOI and SI-SDR; the `evaluate` module
    checkpoint.py, hub.py         model folders; uploading them
    run/                          `Run`: counting steps, logging, resuming, the best model and the report
    launch.py, optim.py, gan.py   starting Accelerate; optimisers and the EMA; GAN losses
    flags.py                      `parse`
"""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime, which tracks pitch, would report to its maker
