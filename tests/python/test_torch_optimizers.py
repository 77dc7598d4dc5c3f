"""stoker.torch's optimizers against eager PyTorch, on the CPU and on a GPU if there is one."""

import copy
import io

import pytest
import torch

from stoker.torch import AdamW, Muon

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
POLAR_EXPRESS = [
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
]
MATRICES = [(64, 64), (64, 64), (256, 64), (64, 256), (4, 32)]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu, id="gpu")])
def device(request):
    torch.manual_seed(0)
    return request.param


class EagerMuon(torch.optim.Optimizer):
    def __init__(self, params, **defaults):
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                self.update(weight, self.state[weight], **group)

    def update(self, weight, state, lr, momentum, beta2, weight_decay, **_):
        gradient, (rows, cols) = weight.grad.double(), weight.shape
        state["m"] = momentum * state.get("m", 0) + (1 - momentum) * gradient
        x = momentum * state["m"] + (1 - momentum) * gradient
        x /= 1.02 * x.norm() + 1e-6
        for a, b, c in POLAR_EXPRESS:
            gram = x @ x.t()
            x = a * x + (b * gram + c * gram @ gram) @ x
        squares = x.square().mean(1 if rows >= cols else 0, keepdim=True)
        state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * squares
        even = x * state["v"].rsqrt()
        even *= x.norm() / even.norm()
        decay = weight_decay * weight * (even * weight >= 0)
        weight -= lr * max(1, rows / cols) ** 0.5 * (even + decay)


def weights_of(shapes, device, dtype=torch.float32):
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def step_all(*optimizers, skip=None):
    """Gives them the same random gradients."""
    lists = [[w for group in one.param_groups for w in group["params"]] for one in optimizers]
    for number, alike in enumerate(zip(*lists, strict=True)):
        gradient = torch.randn(alike[0].shape).to(alike[0])
        for weight in alike:
            weight.grad = None if number == skip else gradient.to(weight, copy=True)
    for one in optimizers:
        one.step()


def test_adamw_follows_pytorchs_under_a_scheduler(device):
    ours = weights_of([(), (7,), (33, 5), (128, 256), (128, 256), (2, 3, 4)], device)
    ours.append(torch.randn(8, 16, device=device).t().requires_grad_())
    theirs = copy.deepcopy(ours)
    optimizers = [
        kind([{"params": w[:2], "weight_decay": 0}, {"params": w[2:]}], weight_decay=0.3)
        for kind, w in ((AdamW, ours), (torch.optim.AdamW, theirs))
    ]
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(one, 0.1, 10) for one in optimizers]
    for step in range(8):
        step_all(*optimizers, skip=3 if step == 2 else None)
        for scheduler in schedulers:
            scheduler.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


def test_adamw_goes_on_from_pytorchs_state(device):
    ours = weights_of([(5, 8), (3,)], device)
    first = torch.optim.AdamW(ours, lr=0.1, betas=(0.0, 0.9))
    step_all(first)
    theirs, second = copy.deepcopy(ours), AdamW(ours)
    reference = torch.optim.AdamW(theirs)
    for one in (second, reference):
        one.load_state_dict(copy.deepcopy(first.state_dict()))
    step_all(second, reference)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


def test_muon_follows_the_eager_rule(device):
    ours = weights_of(MATRICES, device)
    start, theirs = copy.deepcopy(ours), copy.deepcopy(ours)
    settings = {"lr": 0.05, "momentum": 0.85, "beta2": 0.9, "weight_decay": 0.02}
    optimizers = Muon(ours, **settings), EagerMuon(theirs, **settings)
    for step in range(4):
        for one in optimizers:
            one.param_groups[0].update(lr=0.05 / (step + 1), momentum=0.85 + 0.03 * step)
        step_all(*optimizers)
    # A GPU orthogonalises in bf16.
    most = 1e-3 if device == "cpu" else 0.1
    for got, want, old in zip(ours, theirs, start, strict=True):
        assert (got - want).norm() < most * (want - old).norm()


@pytest.mark.parametrize("kind", [AdamW, Muon])
def test_a_bf16_weight_is_the_rounded_fp32_one(device, kind):
    narrow = weights_of(MATRICES, device, torch.bfloat16)
    wide = [weight.detach().float().requires_grad_() for weight in narrow]
    step_all(kind(narrow, lr=0.5), kind(wide, lr=0.5))
    torch.testing.assert_close(narrow, [w.bfloat16() for w in wide], rtol=0, atol=0)


@pytest.mark.parametrize("kind", [AdamW, Muon])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_saved_state_goes_on_with_the_same_bits(device, kind, dtype):
    weights = weights_of(MATRICES, device, dtype)
    optimizer = kind(weights, lr=0.1)
    step_all(optimizer)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    resumed = kind(copies := copy.deepcopy(weights))
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
    step_all(optimizer, resumed)
    torch.testing.assert_close(copies, weights, rtol=0, atol=0)


def test_what_cannot_be_updated_is_named():
    with pytest.raises(ValueError, match=r"one parameter is \(3,\); give that one to AdamW"):
        Muon(weights_of([(3,)], "cpu"))
    with pytest.raises(ValueError, match="ns_steps is 6"):
        Muon(weights_of([(3, 8)], "cpu"), ns_steps=6)
    with pytest.raises(ValueError, match="lr is -1"):
        AdamW(weights_of([(3,)], "cpu"), lr=-1)
    with pytest.raises(ValueError, match=r"one is torch\.float64"):
        step_all(AdamW(weights_of([(3,)], "cpu", torch.float64)))
    step_all(other := AdamW(weights_of([(4, 8)], "cpu")))
    with pytest.raises(ValueError, match=r"no exp_avg of shape \(2, 8\)"):
        AdamW(weights_of([(2, 8)], "cpu")).load_state_dict(other.state_dict())
