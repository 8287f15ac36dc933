"""A GRU that trains faster on a CPU, with the weights and the results of torch's own.

torch's CPU kernel builds a graph node for every gate of every step, and adds to the weights' gradient each step.
This one keeps only the gates, and takes that gradient in one product. Axes: T steps, N sequences, W width.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def tanh_(x: Tensor) -> Tensor:
    """In place. A CPU takes it from the sigmoid, whose kernel is three times as fast on AMD's."""
    return x.mul_(2).sigmoid_().mul_(2).sub_(1) if x.is_cpu else x.tanh_()


def laid_out(matrix: Tensor) -> Tensor:
    """As a product with few rows reads it fastest: column by column in bf16, and row by row in fp32."""
    return matrix.T.contiguous().T if matrix.dtype == torch.bfloat16 else matrix.contiguous()


class Recurrence(torch.autograd.Function):
    """From projected inputs (T, N, 3 W) to states (T, N, W). States stay in fp32 when `weight` is bf16."""

    @staticmethod
    def forward(ctx: Any, given: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        (steps, count, _), width = given.shape, weight.shape[1]
        gates, states = weight.new_empty(steps, count, 4 * width), bias.new_zeros(steps + 1, count, width)
        now = bias.new_empty(count, 4 * width)
        reset, keep, recalled, new = now.chunk(4, -1)
        transposed = laid_out(weight.T)
        for t in range(steps):
            torch.add(states[t].to(weight.dtype) @ transposed, bias, out=now[:, : 3 * width])
            now[:, : 2 * width].add_(given[t, :, : 2 * width]).sigmoid_()
            tanh_(torch.addcmul(given[t, :, 2 * width :], reset, recalled, out=new))
            torch.lerp(new, states[t], keep, out=states[t + 1])
            gates[t] = now
        ctx.save_for_backward(gates, states, weight)
        return states[1:]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, of_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        gates, states, weight = ctx.saved_tensors
        of_gates = weight.new_empty(*gates.shape[:2], len(weight))  # before their activations
        of_new, carried = weight.new_empty(of_states.shape), torch.zeros_like(states[0])
        weight = laid_out(weight)
        for t in reversed(range(len(gates))):
            reset, keep, recalled, new = gates[t].to(states.dtype).chunk(4, -1)
            of_reset, of_keep, of_recalled = of_gates[t].chunk(3, -1)
            total = of_states[t] + carried
            kept = total * keep
            taken = total - kept
            torch.addcmul(taken, taken, new * new, value=-1, out=of_new[t])
            torch.mul(of_new[t], reset, out=of_recalled)
            torch.mul(of_recalled * recalled, 1 - reset, out=of_reset)
            torch.mul(taken * keep, states[t] - new, out=of_keep)
            carried = kept + of_gates[t] @ weight
        of_weight = of_gates.flatten(0, 1).T @ states[:-1].flatten(0, 1).to(weight.dtype)
        of_bias = of_gates.sum(1).sum(0, dtype=states.dtype)
        of_gates[..., 2 * weight.shape[1] :] = of_new  # the input reaches that gate without passing the reset
        return of_gates, of_weight, of_bias


def prefers_own(x: Tensor) -> bool:
    """GPUs have cuDNN, and a compiler would unroll the loop."""
    return x.is_cpu and not torch.compiler.is_compiling()


def recur(gru: Any, given: Tensor) -> Tensor:
    """The states (T, N, W) of a one-layer, one-way GRU whose inputs are already projected."""
    return Recurrence.apply(given, gru.weight_hh_l0.to(given.dtype), gru.bias_hh_l0)


def states_of(gru: nn.GRU, x: Tensor) -> Tensor:
    """`gru(x)[0]`, for one layer and one way, with the batch first."""
    if not prefers_own(x):
        return gru(x)[0]
    given = F.linear(x.transpose(0, 1).contiguous(), gru.get_parameter("weight_ih_l0"), gru.get_parameter("bias_ih_l0"))
    return recur(gru, given).transpose(0, 1)
