"""A linear layer whose backward pass, too, multiplies through the faster library. Its weights are nn.Linear's."""

from typing import Any

import torch
from torch import Tensor, nn

from headscope_kernels.linear import linear


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        x, g = inputs.reshape(-1, inputs.shape[-1]), gradient.reshape(-1, gradient.shape[-1]).contiguous()
        # The first operand gets copied in transposed order, so the narrower one goes first.
        of_weight = linear(g.T, x.T) if g.shape[1] <= x.shape[1] else linear(x.T, g.T).T
        of_inputs = linear(g, weight.T).view(inputs.shape) if ctx.needs_input_grad[0] else None
        return of_inputs, of_weight, g.sum(0) if ctx.needs_input_grad[2] else None


class Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return (_Product.apply if self.training else linear)(inputs, self.weight, self.bias)
