"""stoker.compile against eager fp32. In bf16 it may err twice as much as autocast. In FP8, which
the CPU simulates, half as much again as PyTorch does when its matmuls round to FP8 as ours do."""

import copy
import dataclasses
import importlib
import types

import pytest
import torch
from torch import nn

import stoker

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
IDEAS = ["base", "ShiftedActivation", "HeadGate", "OutputNorms", "ParallelBranches", "HalfRotary"]
IDEAS += ["HashedBigrams", "UNet", "Smear", "ZLoss", "Together"]
MARGINS = {"fp8": (1.5, 3), "bf16": (2, 2)}  # for each large gradient, and the small ones together


def in_fp8(x, dtype):
    scale = (x.abs().max().float() / torch.finfo(dtype).max).log2().ceil().exp2().clamp(min=1e-30)
    return (x.float() / scale).to(dtype).float() * scale


class RoundedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        x, weight = in_fp8(x, torch.float8_e4m3fn), in_fp8(weight, torch.float8_e4m3fn)
        ctx.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(ctx, d):
        (x, weight), d = ctx.saved_tensors, in_fp8(d, torch.float8_e5m2)
        return d @ weight, d.flatten(0, -2).t() @ x.flatten(0, -2)


def with_rounded_matmuls(model):
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and not any(size % 16 for size in layer.weight.shape):
            layer.forward = types.MethodType(
                lambda own, x: RoundedLinear.apply(x, own.weight), layer
            )
    return model


def with_bf16_tables(model):
    """As autoresearch has them. Autocast then keeps the residual stream in bf16, as we do."""
    for layer in model.modules():
        if isinstance(layer, nn.Embedding):
            layer.bfloat16()
        for name, buffer in layer.named_buffers(recurse=False):
            setattr(layer, name, buffer.bfloat16())
    return model


def exact_attention(q, k, v, window):
    position = torch.arange(q.size(1), device=q.device)
    distance = position[:, None] - position
    seen = (distance >= 0) & (distance <= (window if window >= 0 else q.size(1)))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return nn.functional.scaled_dot_product_attention(q, k, v, seen).transpose(1, 2)


class Trial:
    """Three copies of one idea: compiled, rounded in PyTorch, and exact."""

    def __init__(self, base, make, device, kernels="auto", precision="fp8"):
        torch.manual_seed(0)
        torch.compiler.reset()
        sizes = {"width": 256, "vocab": 1024, "context": 256} if device == "cuda" else {}
        self.size = dataclasses.replace(base.Size(2, 64, 2, 128, 32, 7), **sizes)
        self.base, self.device, self.margins = base, device, MARGINS[precision]
        model = make(self.size).to(device)
        for parameter in model.parameters():
            parameter.data.add_(0.02 * torch.randn_like(parameter))
        if precision == "bf16":
            rounded = copy.deepcopy(with_bf16_tables(model))
        else:
            rounded = with_rounded_matmuls(copy.deepcopy(model))
        self.models = [model, rounded, copy.deepcopy(model).float()]
        self.compiled = stoker.compile(model, precision=precision, strict=True, kernels=kernels)

    def check(self, passes=1):
        shape = (passes, 2, 8, self.size.context)
        batches = torch.randint(self.size.vocab, shape, device=self.device)
        shares = torch.rand(passes, 8 * self.size.context, device=self.device) ** 4

        def results(run, model, autocast):
            with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                losses = torch.stack([run(x.clone(), y.clone()).reshape(-1) for x, y in batches])
            total = (losses * shares[:, : losses.size(1)]).sum()
            return [losses.detach(), *torch.autograd.grad(total, [*model.parameters()])]

        on_gpu = self.device == "cuda"
        ours = results(self.compiled, self.models[0], on_gpu)
        rounded = results(self.models[1], self.models[1], on_gpu)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self.base, "attend", exact_attention)
            exact = results(self.models[2], self.models[2], False)

        def errors(found):
            return torch.stack(
                [(x - y).norm() / y.norm() for x, y in zip(found, exact, strict=True)]
            )

        assert torch.allclose(ours[0].mean(), exact[0].mean(), rtol=2e-3)
        # The error of a few numbers is too much a matter of chance, so those are taken together.
        is_large = torch.tensor([x.numel() >= 256 for x in exact], device=self.device)
        large = (errors(ours) / errors(rounded))[is_large].max().item()
        few = [i for i, x in enumerate(exact) if i and x.numel() < 256]
        gap, size = (
            torch.cat([(found[i] - exact[i] * sign).flatten() for i in few]).norm()
            for found, sign in ((ours, 1), (exact, 0))
        )
        small = (gap / size / errors(rounded)[is_large].max()).item()
        print(f"errors over PyTorch's: large {large:.2f}, small {small:.2f}")
        assert large < self.margins[0] and small < self.margins[1]

    def scale(self, factors):
        for model in self.models:
            for name, factor in factors.items():
                model.get_parameter(name).data.mul_(factor)


@pytest.fixture
def ideas(shared, monkeypatch):
    monkeypatch.syspath_prepend(shared / "ideas")
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    return importlib.import_module("base"), importlib.import_module("ideas").IDEAS


@pytest.mark.parametrize(
    ("device", "precision", "name"),
    [
        ("cpu", "fp8", "base"),
        *(
            pytest.param("cuda", precision, name, marks=needs_gpu, id=f"gpu-{precision}-{name}")
            for precision in MARGINS
            for name in IDEAS
        ),
    ],
)
def test_an_idea_is_right_from_the_first_step_and_after_jumps(ideas, device, precision, name):
    trial = Trial(ideas[0], ideas[1][name], device, precision=precision)
    trial.check()
    trial.check(passes=2)
    # The activation squares the first factor.
    trial.scale({"blocks.0.up.weight": 10, "blocks.0.down.weight": 0.01})
    trial.check()
    trial.scale({"blocks.0.up.weight": 0.1, "blocks.0.down.weight": 100})
    trial.check(passes=2)


@pytest.mark.parametrize(
    ("device", "precision"),
    [("cpu", "fp8"), *(pytest.param("cuda", x, marks=needs_gpu, id=f"gpu-{x}") for x in MARGINS)],
)
def test_a_weighted_loss_for_each_token(ideas, device, precision):
    class ByToken(ideas[0].Model):
        def loss(self, x, targets):
            logits = self.logits(x).flatten(0, 1)
            return nn.functional.cross_entropy(logits, targets.flatten(), reduction="none")

    trial = Trial(ideas[0], ByToken, device, precision=precision)
    trial.check()
    trial.check(passes=2)


@needs_gpu
def test_the_portable_kernels_on_a_gpu(ideas):
    trial = Trial(ideas[0], ideas[1]["base"], "cuda", kernels="portable")
    trial.check()
    tokens = torch.zeros(8, trial.size.context, dtype=torch.int64, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        kernels = stoker.explain(trial.compiled, tokens, tokens.clone()).kernels
    assert {kernel.implementation for kernel in kernels} == {"portable", "cublaslt"}
