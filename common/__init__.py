"""What two tasks or more use. Nothing here knows a network, calls `backward` or steps an optimiser.

A training script, in the order in which it meets them:

    flags/            the shared flags, presets and config files
    launch.py         starting Accelerate with a suitable precision and thread count
    data/             from a folder or Hub dataset to cached audio and training batches
    degrade/          noise, rooms, band limits and codecs, applied to batches of speech
    optim.py          Muon, Adam and AdamW, and the EMA of the weights
    gan.py            LSGAN and feature-matching losses
    run/              the run folder: logging, resuming, the best model, the report and uploads
    metrics.py        scores that several tasks report

Audio and models on disk:

    audio/            decoding, resampling and writing
    chunks.py         overlap-add over long signals, in constant memory
    checkpoint.py     model folders; packing.py stores their quantised tensors, and hub.py moves them
    demo.py           the synthetic audio of --dataset demo
    score_summary.py  means with confidence intervals, as an `evaluate` module

errors.py has the user's errors and warnings, and files.py atomic writes.
"""
