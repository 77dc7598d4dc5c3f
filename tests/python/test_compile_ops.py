"""Spellings that are easy to get wrong give eager PyTorch's results, compiled or not."""

import math

import pytest
import torch
import torch.nn.functional as F

import stoker

B, T, C = 2, 6, 8
CAUSAL = torch.ones(T, T, dtype=torch.bool).tril()
pytestmark = pytest.mark.filterwarnings("ignore::stoker.FallbackWarning")


def changed_twice(x, w, ids):
    y = (x * 1).transpose(0, 1)
    y[1:3] = 2 * y[2:4].clone()
    y.transpose(0, 1).view(B * T, C)[:, 1] += 1
    return y


def changes_its_argument(x, w, ids):
    before = x * ids[..., None].float()
    ids += 1
    return before, ids


def masked_in_place(x, w, ids):
    labels = (ids > 2).long()
    labels[ids == 1] = -100
    return labels + 1, torch.where(ids > 3, ids - 9, ids == 2) * 2


def writes_through_data(x, w, ids):
    total = torch.zeros_like(x)
    total.data.add_(x)
    return total * x


def scores_set_to_zero(x, w, ids):
    scores = (x @ x.mT).masked_fill(torch.eye(T, dtype=torch.bool), 0)
    return scores.masked_fill(~CAUSAL, -math.inf).softmax(-1) @ x


def scores_doubled(x, w, ids):
    scores = x @ x.mT
    return torch.where(CAUSAL, scores + scores, -1e9).softmax(-1) @ x


def sees_the_future(x, w, ids):
    return F.scaled_dot_product_attention(x, x, x, CAUSAL.T) + F.scaled_dot_product_attention(
        x, x, x
    )


def hides_keys_among_low_scores(x, w, ids):
    y, position = x.tanh(), torch.arange(T)
    return [
        F.scaled_dot_product_attention(y + 6, -6 - y, y, CAUSAL & visible)
        for visible in (position > 1, position < 4, position % 3 != 1)
    ]


def attends_over_parts(x, w, ids):
    parts = x[:, 2:], x[:, :-2], x.flip(1), x.transpose(0, 1), x.view(2 * B, -1, C)
    return [
        F.scaled_dot_product_attention(y, y, y, is_causal=True) for y in (p.tanh() for p in parts)
    ]


def sums_of_every_kind(x, w, ids):
    y = x.tanh()
    return (
        y.sum(0),
        y.mean(1),
        y[:1].sum(),
        y[:, 1:4].mean((0, 1)),
        y.expand(3, B, T, C).sum(0),
        y - y.mean(),
    )


def scans(x, w, ids):
    y = x.tanh()
    return (
        y.cumsum(1),
        y[:, 2:].cumsum(1),
        y.flip(1).cumsum(1),
        y.flatten(0, 1).cumsum(0),
        y.cumsum(2),
    )


def moves_columns(x, w, ids):
    y = F.linear(x, w).repeat(1, 1, 5)
    shuffled = y[..., torch.arange(5 * C) * 7 % (5 * C)]
    return (
        shuffled.sin(),
        y[..., 1::2].sin(),
        y.view(B, T, 5, C).mT.sin(),
        F.pad(y, (2, 3), "reflect").sin(),
    )


def moves_tokens(x, w, ids):
    y = x.tanh()
    longer = torch.cat([y, y[:, :2]], 1)
    return longer.sin(), y.roll(1, 0) * y, y[:, ::2] * y[:, 1::2], y[:, -1] @ w, y[:, :1] * y


def divides_integers(x, w, ids):
    signed = ids * 123456789012345 - 2**48
    return (
        signed // 12,
        signed % -7,
        signed >> 5,
        ~signed,
        signed.abs(),
        (signed.to(torch.int8) * 3).long(),
    )


def rounds(x, w, ids):
    halves = ids / 2 - 1
    return (
        halves.round(),
        halves.ceil(),
        halves.trunc(),
        halves.frac(),
        torch.copysign(halves + 2, -halves),
        halves.long(),
        halves % 0.75,
        (ids * 49.0) // 49,
    )


def ties(x, w, ids):
    zero = x - x.detach()
    return (
        zero.clamp(min=0),
        zero.relu(),
        torch.maximum(zero, 2 * zero),
        zero.norm(dim=-1),
        zero.abs(),
    )


def roots_of_zero(x, w, ids):
    hidden = x.masked_fill(ids[..., None] > 2, 0)
    return x.relu().sqrt(), x.clamp(min=0) ** 0.5, hidden.square().sum(-1).sqrt()


def sums_no_odds(x, w, ids):
    return (x @ w).masked_fill(ids[..., None] > 2, -math.inf).logsumexp(-1)


def weights_a_binary_loss(x, w, ids):
    targets, gains = (ids[..., None] / 5).expand(B, T, C), torch.arange(C) / 2
    return F.binary_cross_entropy_with_logits(x, targets, gains + 1, pos_weight=gains)


def depends_on_the_sequence(x, w, ids):
    return x * torch.arange(B)[:, None, None], x * w[:B, None], x * w[:T], x * w[0, :T, None]


def switches_gradients_off(x, w, ids):
    y = x @ w
    torch.set_grad_enabled(False)
    return y, y * 2


CASES = [
    value
    for name, value in list(globals().items())
    if callable(value) and name.islower() and name != "pytestmark"
]


def outcome(function):
    torch.manual_seed(0)
    x, w = torch.randn(B, T, C, requires_grad=True), torch.nn.Parameter(torch.randn(C, C))
    ids = torch.randint(6, (B, T))
    with torch.enable_grad():
        results = function(x, w, ids)
        has_gradients = torch.is_grad_enabled()
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    gradients = [
        torch.autograd.grad(y, [x, w], torch.randn(y.shape), True, materialize_grads=True)
        for y in results
        if y.requires_grad
    ]
    return results, gradients, ids, has_gradients


@pytest.mark.parametrize("function", CASES)
def test_the_results_and_gradients_are_pytorchs(function):
    torch.compiler.reset()
    torch.testing.assert_close(
        outcome(stoker.compile(function)), outcome(function), rtol=1e-4, atol=1e-5
    )


def test_a_returned_view_of_a_buffer_still_writes_to_it():
    class Holder(torch.nn.Module):
        def forward(self, x):
            return x.tanh(), self.counts[1:]

    holder = Holder()
    holder.register_buffer("counts", torch.zeros(3))
    stoker.compile(holder)(torch.ones(B, T, C))[1].add_(1)
    assert holder.counts.tolist() == [0, 1, 1]


def test_a_hook_that_comes_after_the_first_call_runs():
    model, x = torch.nn.Sequential(torch.nn.Linear(C, C)), torch.ones(B, T, C)
    compiled = stoker.compile(model)
    before = compiled(x)
    model[0].register_forward_hook(lambda _module, _inputs, y: y + 1)
    torch.testing.assert_close(compiled(x), before + 1)


def test_a_class_is_refused():
    with pytest.raises(stoker.InputError, match="an instance"):
        stoker.compile(torch.nn.Linear)
