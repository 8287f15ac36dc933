"""Degrading clean speech, to make training pairs for enhancement and bandwidth extension.

The data loader only crops audio and draws each example's random parameters. They are applied to whole batches, on the
training device. Parameters whose keys begin with `host_` stay on the CPU.

chain.py       `Compose`, which runs a list of effects, and `Chain`, which also draws the crop of speech
effects.py     one class for each effect: reverberation, noise, band limits, level changes, silence, clipping and codecs
noises.py      the kinds of noise: recordings, coloured noise, hum, clicks and notes
spectra.py     their building blocks: speed perturbation, equalisers and filters on a whole example's spectrum
bandwidth.py   detecting a recording's bandwidth from its average spectrum
"""
