"""Singing voice conversion: resynthesising a vocal in another singer's voice. The names here serve train_svc.py.

features.py    extracting F0, loudness and content features, for training and inference alike
augment.py     content features of a phrase as another singer might have sung it
data.py        cutting recordings into phrases, and caching their features
training.py    starting from a base model, storing the singers in a model, and stopping early
base_model.py  the program that makes a base model
inference.py   the `VoiceConverter` contract, and converting a vocal of any length
voice.py       giving a base model the voice of a short clip
cover.py       separating a song's vocal, gating it, and mixing its conversion back in
scoring.py     validation, and the test that score.py runs
"""

from models.features import ContentEncoder
from tasks.svc.data import FeatureCache, load_data, white_noise
from tasks.svc.inference import AnalysedVocal, VoiceConverter
from tasks.svc.scoring import (
    content_distance,
    convert_to_voices,
    perturbed_mel_distance,
    reconstruction_scores,
    report_samples,
)
from tasks.svc.training import (
    base_model_for,
    began_from_base,
    check_restored_singers,
    load_initial_weights,
    stop_if_stale,
    store_singers,
)
