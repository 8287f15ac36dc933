"""The programs behind the figures in docs/results.md. Run them from the repository's root.

`python -m benchmarks` measures the speed and memory of training and inference:

    __main__.py         the cases, and the tables that it prints
    scripts.py          timing a training script's own loop, and inference with the model that it leaves
    peers.py            timing other projects' packages on the same work
    clocks.py           timers, peak memory, FLOP counts and peak matmul throughput

Each of the others runs as `python -m benchmarks.NAME`:

    check_length.py     memory and time of infer.py on long recordings
    check_htdemucs.py   speed of HTDemucs beside the demucs package, and its accuracy in bf16
    check_startup.py    memory and time to the first training step, on small and large data sets
    check_busy.py       training speed on a CPU beside busy processes
    check_cache.py      processor time to cache many short clips: cold, warm and after a change
    check_starters.py   the two starter models in a chain, and the README's picture
    check_denoisers.py  DeepFilterNet3 and RNNoise: their outputs, and their speed beside an exported enhancer
    check_calls.py      the treble and bass that an extender gives back to telephone speech
    check_singing.py    a singing model's F0 accuracy and speaker similarity
    compare_layers.py   which layer of a speech encoder gives the best content features
    fit_sets.py         tiny data sets for the `paper` models to overfit
"""
