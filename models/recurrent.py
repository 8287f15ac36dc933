"""A GRU that trains faster on a CPU than nn.GRU, with the same weights and results.

PyTorch's CPU kernel builds an autograd node for every gate of every step, and adds to the weight gradient at each step.
This one saves only the gates and the states, and computes that gradient in one matrix product.

With `input_*` the projections of a step's input, and `hidden_*` those of the previous state, one step is:

    reset = sigmoid(input_r + hidden_r)
    update = sigmoid(input_z + hidden_z)
    candidate = tanh(input_n + reset * hidden_n)
    state = (1 - update) * candidate + update * previous_state

Axes: T steps, N sequences, W hidden size.
"""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx, once_differentiable


def tanh_(x: Tensor) -> Tensor:
    """Applies tanh in place. A CPU computes 2 * sigmoid(2 * x) - 1, as AMD's run sigmoid three times as fast."""
    if x.is_cpu:
        return x.mul_(2).sigmoid_().mul_(2).sub_(1)
    return x.tanh_()


def laid_out(matrix: Tensor) -> Tensor:
    """Returns the matrix in the memory layout for which `x @ matrix` is fastest when `x` has few rows.

    That is column-major in bf16, and row-major in fp32.
    """
    if matrix.dtype == torch.bfloat16:
        return matrix.T.contiguous().T
    return matrix.contiguous()


class Recurrence(torch.autograd.Function):
    """The time loop of a GRU, with explicit backpropagation through time. States stay fp32 when the weight is bf16."""

    @staticmethod
    def forward(ctx: FunctionCtx, given: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Maps the input projections `given` (T, N, 3 * W) to the states (T, N, W), starting from zeros.

        `weight` (3 * W, W) and `bias` (3 * W,) are the hidden-to-hidden parameters.
        """
        steps, sequences, _ = given.shape
        width = weight.shape[1]
        gates = weight.new_empty(steps, sequences, 4 * width)
        states = bias.new_zeros(steps + 1, sequences, width)
        weight_transposed = laid_out(weight.T)

        # Every step works in place in one buffer, through these four views of it.
        step_gates = bias.new_empty(sequences, 4 * width)
        reset, update, hidden_n, candidate = step_gates.chunk(4, -1)
        for t in range(steps):
            # Write hidden_r, hidden_z and hidden_n. Then turn the first two into the reset and update gates.
            torch.add(states[t].to(weight.dtype) @ weight_transposed, bias, out=step_gates[:, : 3 * width])
            step_gates[:, : 2 * width].add_(given[t, :, : 2 * width]).sigmoid_()
            input_n = given[t, :, 2 * width :]
            tanh_(torch.addcmul(input_n, reset, hidden_n, out=candidate))
            torch.lerp(candidate, states[t], update, out=states[t + 1])
            gates[t] = step_gates
        ctx.save_for_backward(gates, states, weight)
        return states[1:]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Maps the gradient of the states (T, N, W) to those of the input projections, the weight and the bias."""
        gates, states, weight = ctx.saved_tensors
        steps, sequences, width = of_states.shape
        grad_gates = weight.new_empty(steps, sequences, 3 * width)  # for hidden_r, hidden_z and hidden_n
        grad_input_n = weight.new_empty(steps, sequences, width)
        grad_from_next_step = torch.zeros_like(states[0])
        weight = laid_out(weight)

        for t in reversed(range(steps)):
            reset, update, hidden_n, candidate = gates[t].to(states.dtype).chunk(4, -1)
            grad_hidden_r, grad_hidden_z, grad_hidden_n = grad_gates[t].chunk(3, -1)
            grad_state = of_states[t] + grad_from_next_step
            grad_previous_state = grad_state * update
            grad_candidate = grad_state - grad_previous_state  # grad_state * (1 - update)

            # The derivative of tanh is 1 - tanh^2, and that of the sigmoid is sigmoid * (1 - sigmoid).
            torch.addcmul(grad_candidate, grad_candidate, candidate * candidate, value=-1, out=grad_input_n[t])
            torch.mul(grad_input_n[t], reset, out=grad_hidden_n)
            torch.mul(grad_hidden_n * hidden_n, 1 - reset, out=grad_hidden_r)
            torch.mul(grad_candidate * update, states[t] - candidate, out=grad_hidden_z)
            grad_from_next_step = grad_previous_state + grad_gates[t] @ weight

        grad_weight = grad_gates.flatten(0, 1).T @ states[:-1].flatten(0, 1).to(weight.dtype)
        grad_bias = grad_gates.sum(1).sum(0, dtype=states.dtype)
        # The input projections have the same gradients, except input_n, which the reset gate does not multiply.
        grad_gates[..., 2 * width :] = grad_input_n
        return grad_gates, grad_weight, grad_bias


def prefers_own(x: Tensor) -> bool:
    """Says whether `Recurrence` should replace nn.GRU. GPUs have cuDNN, and torch.compile would unroll the loop."""
    return x.is_cpu and not torch.compiler.is_compiling()


def recur(gru: nn.GRU, given: Tensor) -> Tensor:
    """Runs a one-layer, unidirectional GRU on input projections (T, N, 3 * W), and returns its states (T, N, W)."""
    weight = cast(Tensor, gru.weight_hh_l0)
    return Recurrence.apply(given, weight.to(given.dtype), gru.bias_hh_l0)


def states_of(gru: nn.GRU, x: Tensor) -> Tensor:
    """Computes `gru(x)[0]` for a one-layer, unidirectional, batch-first GRU, from (N, T, inputs) to (N, T, W)."""
    if not prefers_own(x):
        return gru(x)[0]
    time_first = x.transpose(0, 1).contiguous()
    projected = F.linear(time_first, gru.get_parameter("weight_ih_l0"), gru.get_parameter("bias_ih_l0"))
    return recur(gru, projected).transpose(0, 1)
