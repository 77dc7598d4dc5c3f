"""Seeded random chains of views, moves and sums give eager PyTorch's results and gradients."""

import random

import pytest
import torch
import torch.nn.functional as F

from stoker.capture.backend import Backend, Listener, listening


def step(rng, x, earlier, weight):
    """One more tensor. The choices depend only on `rng` and on shapes."""
    dim, other_dim = rng.randrange(x.dim()), rng.randrange(x.dim())
    size = x.size(dim)
    first = rng.randrange(size)
    twin = rng.choice([y for y in earlier if y.shape == x.shape])
    gains = weight.flatten()[:size].view([-1 if d == dim else 1 for d in range(x.dim())])
    factor = next((f for f in (2, 3) if size % f == 0), 1)
    widths = [0, 0] * (x.dim() - 1 - dim)

    def written():
        y = x.clone()
        y.transpose(0, dim)[first:] = twin.transpose(0, dim)[: size - first]
        return y

    return rng.choice(
        [
            lambda: x.transpose(dim, other_dim),
            lambda: x.narrow(dim, first, rng.randint(1, size - first)),
            lambda: x.movedim(dim, 0)[first % 2 :: 2].movedim(0, dim),
            lambda: x.flatten(min(dim, other_dim), max(dim, other_dim)),
            lambda: x.unflatten(dim, (-1, factor)),
            lambda: x.unsqueeze(dim).expand(*x.shape[:dim], 2, *x.shape[dim:]),
            lambda: x.repeat_interleave(2, dim),
            lambda: x.flip(dim),
            lambda: x.roll(first, dim) * twin,
            lambda: F.pad(x, [*widths, 1, rng.choice([-1, 0])], value=0.5),
            lambda: torch.cat([x.narrow(dim, 0, 1), twin.sin()], dim).narrow(dim, 0, size),
            lambda: torch.stack([x, twin.cos()], dim),
            written,
            lambda: x.sum(dim, keepdim=True),
            lambda: x - x.mean(list({dim, other_dim}), keepdim=True),
            lambda: x.softmax(dim),
            lambda: x.cumsum(dim),
            lambda: F.normalize(x, dim=dim, eps=0.1),
            lambda: (x.square() + 0.5).log() / (twin.square() + 1),
            lambda: x * gains.exp(),
            lambda: x + torch.arange(size).view_as(gains).sqrt(),
            lambda: F.linear(x, weight[:8, : x.size(-1)]),
        ]
    )()


def chain(seed):
    def run(x, weight):
        rng, made = random.Random(seed), [x.tanh()]
        while len(made) < 7 and max(made[-1].shape) <= 64 and made[-1].numel() < 2000:
            made.append(step(rng, made[-1], made, weight))
        return (made[-1].sin(),)

    return run


def compiled(function):
    """Without Dynamo, which would take most of the time."""
    graph = torch.fx.Graph()
    results = graph.call_function(function, (graph.placeholder("x"), graph.placeholder("weight")))
    graph.output(results)
    return Backend()(torch.fx.GraphModule({}, graph), [])


@pytest.mark.parametrize("seed", range(64))
def test_a_random_chain(seed):
    torch.manual_seed(seed)
    x = torch.randn([(2, 6, 4), (1, 4, 6), (4, 4, 4)][seed % 3], requires_grad=True)
    weight = torch.nn.Parameter(torch.randn(64, 64) / 2)
    listener = Listener()
    with listening(listener):
        (got,) = compiled(chain(seed))(x, weight)
    (wanted,) = chain(seed)(x, weight)
    assert not [one for one in listener.fallbacks if "around it" in one.reason]
    above = torch.randn(wanted.shape)
    both = [
        (y, torch.autograd.grad(y, [x, weight], above, materialize_grads=True))
        for y in (got, wanted)
    ]
    torch.testing.assert_close(*both, rtol=1e-3, atol=1e-4)
