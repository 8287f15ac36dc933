"""cuDNN's RNNs under autocast, imitated on a CPU: they take and give fp16, whichever precision was asked for."""

import pytest
import torch

from models import recurrent
from models.dbaiat import DBAIAT, DBAIATConfig
from models.hdemucs import HybridDemucs, HybridDemucsConfig


@pytest.fixture
def like_cudnn(monkeypatch):
    def imitation(kernel):
        def call(x, *others):
            if not torch.is_autocast_enabled("cpu"):
                return kernel(x, *others)
            with torch.autocast("cpu", enabled=False):
                state, *options = others
                state = [part.float() for part in state] if isinstance(state, tuple) else state.float()
                return tuple(result.half().float() for result in kernel(x.half().float(), state, *options))

        return call

    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(recurrent, "prefers_own", lambda x: False)
    for name in ("gru", "lstm"):
        monkeypatch.setattr(torch._VF, name, imitation(getattr(torch, name)), raising=False)


def demucs_case():
    model = HybridDemucs(HybridDemucsConfig(width=4))
    branch = model.freq_encoder[4].dconv
    return branch, torch.randn(2, branch.channels, 20)


def dbaiat_case():
    model = DBAIAT(DBAIATConfig(width=8, depth=1))
    layer = next(module for module in model.modules() if hasattr(module, "ahead"))
    return layer, torch.randn(2, 20, 8)


@pytest.mark.parametrize("case", [demucs_case, dbaiat_case])
def test_small_gradients_reach_the_rnns_in_bf16(case, like_cudnn):
    layer, x = case()
    weights = [weight for rnn in layer.modules() if isinstance(rnn, torch.nn.RNNBase) for weight in rnn.parameters()]
    upstream = 1e-8 * torch.randn_like(x)  # as from a mean over millions of samples

    def gradients(in_bf16):
        with torch.autocast("cpu", enabled=in_bf16):
            return torch.autograd.grad(layer(x).float(), weights, upstream)

    assert weights
    for found, expected in zip(gradients(in_bf16=True), gradients(in_bf16=False), strict=True):
        assert (found - expected).double().norm() < 0.2 * expected.double().norm()
