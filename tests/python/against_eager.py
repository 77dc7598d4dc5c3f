"""Holds a compiled model to the same model in eager PyTorch."""

import copy

import torch

import stoker
from torch_models import batch


def pair(make, **options):
    """A model, compiled, and an eager twin."""
    torch.manual_seed(0)
    torch.compiler.reset()
    model = make()
    return stoker.compile(model, **options), copy.deepcopy(model)


def gradient_error(compiled, eager):
    """The worst relative error of any parameter's gradient. It clears them all."""
    pairs = list(zip(compiled.parameters(), eager.parameters(), strict=True))
    assert [a.grad is None for a, _ in pairs] == [b.grad is None for _, b in pairs]
    pairs = [(a.grad.float(), b.grad.float()) for a, b in pairs if b.grad is not None]
    floor = 1e-3 * torch.stack([b.norm() for _, b in pairs]).median()  # some are truly zero
    compiled.zero_grad()
    eager.zero_grad()
    return torch.stack([(a - b).norm() / (b.norm() + floor) for a, b in pairs]).max().item()


def assert_same_step(compiled, eager, call=lambda model, *data: model(*data), data=None):
    data = batch() if data is None else data
    got, wanted = call(compiled, *data), call(eager, *data)
    torch.testing.assert_close(got, wanted, rtol=2e-5, atol=2e-5)
    weights = torch.rand(wanted.shape) + 0.5
    (got * weights).sum().backward()
    (wanted * weights).sum().backward()
    assert gradient_error(compiled, eager) < 5e-4
    torch.testing.assert_close(list(compiled.buffers()), list(eager.buffers()))
