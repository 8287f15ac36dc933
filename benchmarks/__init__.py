"""The programs behind the figures in docs/results.md. Run them from the repository's root.

`python -m benchmarks` measures the speed and memory of training and inference:

    __main__.py         the cases, and the tables that it prints
    scripts.py          timing a training script's own loop, and inference with the model that it leaves
    peers.py            timing other projects' packages on the same work
    clocks.py           timers, peak memory, FLOP counts and peak matmul throughput

Each of the others runs as `python -m benchmarks.NAME`:

    check_length.py     memory and time of infer.py on long recordings
    check_streaming.py  training speed from a stream, beside that from the cache
    check_starters.py   the starter enhancer and extender in a chain, and the README's picture
    check_denoisers.py  DeepFilterNet3 and RNNoise: their outputs, and their speed beside an exported enhancer
    restoration_set.py  a test set of damaged speech, from the corpus
    render_stems.py     synthetic training songs, from MIDI files and the corpus' singing
    sung_set.py         synthetic singing for an enhancer to train on, from the corpus' voices
"""
