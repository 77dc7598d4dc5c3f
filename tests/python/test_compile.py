"""`stoker.compile` inside a user's own loop."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stoker
from against_eager import assert_same_step, gradient_error, pair
from stoker.capture import lower_whole
from stoker.region import Region
from torch_models import BATCH, FALLBACKS, IDEAS, LENGTH, VOCAB, WIDTH, Plain, batch, rms

pytestmark = pytest.mark.filterwarnings("error::stoker.FallbackWarning")


def kernel_names(compiled, *data):
    return " ".join(kernel.name for kernel in stoker.explain(compiled, *(data or batch())).kernels)


def test_the_backend_has_a_name():
    _, eager = pair(Plain)
    compiled = torch.compile(copy.deepcopy(eager), backend="stoker", options={"strict": True})
    assert_same_step(compiled, eager)
    assert "attention" in kernel_names(compiled)


def test_the_result_is_the_model_under_another_name():
    model = Plain()
    compiled = stoker.compile(model)
    assert compiled.state_dict().keys() == model.state_dict().keys()
    assert dict(compiled.named_parameters()) == dict(model.named_parameters())
    assert not compiled.eval().training and not model.training
    other = Plain()
    compiled.load_state_dict(other.state_dict())
    assert torch.equal(model.head.weight, other.head.weight)
    for twin in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        assert type(twin) is type(compiled) and twin.head.weight is not model.head.weight


def test_a_compiled_container_has_its_items():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    compiled = stoker.compile(model)
    assert len(compiled) == 2 and compiled[0] is model[0] and [*compiled] == [*model]
    assert stoker.compile(Plain())


def test_a_second_derivative_is_refused():
    compiled, _ = pair(Plain)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(compiled(*batch()), [*compiled.parameters()], create_graph=True)


def test_wrong_arguments_are_named():
    with pytest.raises(stoker.InputError, match=r"'fp4'.*bf16"):
        stoker.compile(Plain(), precision="fp4")
    with pytest.raises(stoker.InputError, match="a module or a function"):
        stoker.compile("model.py")


def test_several_shapes_with_and_without_gradients():
    compiled, eager = pair(Plain, strict=True)
    data = batch()
    for without_gradients in (torch.no_grad, torch.inference_mode):
        with without_gradients():
            loss = compiled(*data)
            torch.testing.assert_close(loss, eager(*data))
        assert not loss.requires_grad
    for shape in [(3, 12), (2, 7), (3, 12), (4, WIDTH)]:
        assert_same_step(compiled, eager, data=batch(*shape))


@pytest.mark.parametrize("shape", [(1, 5), (3, 1)])
def test_one_sequence_or_one_token(shape):
    assert_same_step(*pair(Plain, strict=True), data=batch(*shape))


def test_gradients_add_up_over_live_passes_and_past_frozen_and_tied_weights():
    def make():
        model = Plain()
        model.head.weight = model.embedding.weight
        model.up.requires_grad_(False)
        return model

    compiled, eager = pair(make, strict=True)
    batches = [batch() for _ in range(3)]
    for model in (compiled, eager):
        (model(*batches[0]) + 3 * model(*batches[1])).backward()
        model(*batches[2]).backward()
    assert compiled.up.weight.grad is None
    assert gradient_error(compiled, eager) < 1e-4


class Talkative(Plain):
    def loss(self, logits, targets):
        flat = logits.view(-1, VOCAB), targets.view(-1)
        each = F.cross_entropy(*flat, ignore_index=-1, reduction="none")
        return {"logits": logits, "each": each.view_as(targets), "mean": each.mean()}


@pytest.mark.parametrize("used", ["logits", "each", "mean"])
def test_any_of_several_results_can_take_the_gradient(used):
    compiled, eager = pair(Talkative, strict=True)
    assert_same_step(compiled, eager, lambda model, *data: model(*data)[used])


class Dropping(Plain):
    def forward(self, tokens, targets):
        return F.dropout(self.embed(tokens), 0.25, self.training)


def test_dropout_draws_anew_follows_the_seed_and_stops_in_evaluation():
    compiled, eager = pair(Dropping, strict=True)
    data = batch(8, 32)
    whole = eager.eval()(*data)
    torch.manual_seed(1)
    first, second = compiled(*data), compiled(*data)
    kept = first != 0
    assert abs(kept.float().mean() - 0.75) < 0.02
    assert abs((kept == (second != 0)).float().mean() - 0.625) < 0.02
    torch.testing.assert_close(first, whole * kept / 0.75)
    first.sum().backward()
    (whole * kept / 0.75).sum().backward()
    assert gradient_error(compiled, eager) < 1e-5
    torch.manual_seed(1)
    assert torch.equal(compiled(*data), first)
    assert torch.equal(compiled.eval()(*data), whole)


def test_other_noise_has_its_distribution():
    class Noisy(Plain):
        def forward(self, tokens, targets):
            e = self.embed(tokens)
            kept = torch.rand(len(e), 1, 1) < 0.5
            coins = torch.empty_like(e).bernoulli_(0.2)
            return torch.randn_like(e), torch.rand(e.shape), coins, (e - e + 1) * kept

    normal, uniform, coins, kept = pair(Noisy, strict=True)[0](*batch(32, 16))
    moments = [f(x).item() for x in (normal, uniform, coins) for f in (torch.mean, torch.var)]
    assert moments == pytest.approx([0, 1, 1 / 2, 1 / 12, 0.2, 0.16], abs=0.03)
    assert set(kept.mean((1, 2)).tolist()) == {0, 1}


def test_autocast_gives_pytorchs_types():
    compiled, eager = pair(Talkative, strict=True)
    data = batch()
    with torch.autocast("cpu", torch.bfloat16):
        got, wanted = compiled(*data), eager(*data)
    torch.testing.assert_close(got, wanted, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_autocast_reaches_the_parts_of_a_loss(mode):
    def loss(x, weight, targets):
        return F.nll_loss(F.linear(x, weight).log_softmax(-1).flatten(0, 1), targets.flatten())

    data = torch.randn(BATCH, LENGTH, WIDTH), nn.Parameter(torch.randn(VOCAB, WIDTH)), batch()[0]
    exact = loss(*data)
    with mode(), torch.autocast("cpu", torch.bfloat16):
        got = stoker.compile(loss, strict=True)(*data)
        assert got.dtype == loss(*data).dtype == torch.float32
    assert got.item() == pytest.approx(exact.item(), rel=1e-5)


@pytest.mark.parametrize("name", ["ManyActivations", *list(IDEAS)[::6]])
def test_an_idea_compiles_under_autocast(name):
    compiled, eager = pair(IDEAS[name], strict=True)
    data = batch()
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(compiled(*data), eager(*data), rtol=0.02, atol=0)


def test_a_buffer_may_change_in_any_way():
    compiled, eager = pair(Plain, strict=True)
    assert_same_step(compiled, eager)
    for model in (compiled, eager):
        model.cos.data.mul_(0.5)
    assert_same_step(compiled, eager)
    for model in (compiled, eager):
        model.cos, model.sin = model.sin, model.cos
    assert_same_step(compiled, eager)


class Counting(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(WIDTH))
        self.temperature = 1.0

    def mlp(self, n):
        result = super().mlp(n * self.average.exp()) / (2 * self.temperature)
        with torch.no_grad():
            self.average.lerp_(n.mean((0, 1)), 0.5)
        return result


def test_the_model_may_change_its_buffers_and_its_user_its_numbers():
    compiled, eager = pair(Counting, strict=True)
    for temperature in (1.0, *(1 + step / 10 for step in range(40))):
        compiled.temperature = eager.temperature = temperature
        assert_same_step(compiled, eager)


def test_a_changing_number_that_must_be_pythons_is_compiled_for_each_value():
    class Leaking(Plain):
        slope = 0.0

        def activation(self, h):
            return F.leaky_relu(h, self.slope)

    compiled, eager = pair(Leaking, strict=True)
    for slope in (0.1, 0.2, 0.3, 0.2):
        compiled.slope = eager.slope = slope
        assert_same_step(compiled, eager)


def test_a_change_that_autograd_does_not_see_is_left_to_pytorch():
    class Clipping(Plain):
        def activation(self, h):
            h.detach().clamp_(-0.1, 0.1)
            return h

    with pytest.warns(stoker.FallbackWarning, match=r"clamp_ at .*test_compile\.py"):
        assert_same_step(*pair(Clipping))


def test_a_function_of_activations_passes_gradients_to_them():
    layer = nn.Linear(WIDTH, WIDTH)

    def block(x):
        return (x + layer(rms(x)).tanh()).transpose(0, 1)

    x = torch.randn(BATCH, LENGTH, WIDTH, requires_grad=True)
    got, wanted = stoker.compile(block, strict=True)(x), block(x)
    torch.testing.assert_close(got, wanted, check_stride=True)
    gradients = [torch.autograd.grad(y.square().sum(), [x, layer.bias]) for y in (got, wanted)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@torch.library.custom_op("flash_attn_3::_flash_attn_forward", mutates_args=())
def flash_forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    softmax_scale: float,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
) -> tuple[torch.Tensor, torch.Tensor]:
    raise AssertionError("stoker's attention should have run")


@torch.library.custom_op("flash_attn_3::_flash_attn_backward", mutates_args=())
def flash_backward(gradient: torch.Tensor) -> torch.Tensor:
    raise AssertionError("stoker's attention should have run")


flash_backward.register_fake(torch.empty_like)
flash_forward.register_fake(lambda q, *_: (torch.empty_like(q), q.new_empty(q.shape[:3])))


class FlashFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v):
        out, sums = torch.ops.flash_attn_3._flash_attn_forward(q, k, v, 0.3, True, 4, 0)
        ctx.save_for_backward(q, k, v, out, sums)
        return out

    @staticmethod
    def backward(ctx, gradient):
        return (torch.ops.flash_attn_3._flash_attn_backward(gradient),) * 3


def test_flash_attentions_own_op_becomes_ours():
    class Flash(Plain):
        def attend(self, *tensors):
            return FlashFunction.apply(*(x.transpose(1, 2) for x in tensors[:3])).transpose(1, 2)

    class Masked(Plain):
        def attend(self, q, k, v, tokens):
            mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril().triu(-4)
            return F.scaled_dot_product_attention(q, k, v, mask, scale=0.3)

    assert_same_step(pair(Flash, strict=True)[0], pair(Masked)[1])


@pytest.mark.parametrize("name", ["SmoothedLabels", "FocalLoss", "NormalisedWeights"])
def test_a_head_and_its_loss_are_fused(name):
    assert "cross_entropy" in kernel_names(pair(IDEAS[name])[0])


def test_explain_names_lines_and_changes_no_gradient():
    model = FALLBACKS["Fourier"][0]()
    explanation = stoker.explain(model, *batch())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert {kernel.phase for kernel in explanation.kernels} == {"forward", "backward"}
    assert 0 < sum(explanation.ms_by_line().values()) <= explanation.ms * 1.0001
    assert "fft_irfft" in [fallback.op for fallback in explanation.fallbacks]
    for part in ("torch_models.py:", "self.down(self.activation(self.up(n)))", "fft_rfft at"):
        assert part in str(explanation)


@pytest.mark.parametrize("name", ["SharedLayers", "WeightsForEachHead", "HashedTrigrams"])
def test_a_whole_model_is_one_graph_of_its_parameters(name):
    model, (tokens, targets) = IDEAS[name](), batch()
    graph, loss, sources = lower_whole(model, tokens, targets)

    def tensor_of(source, rows, cols):
        if source.kind != "parameter":
            return {"tokens": tokens, "targets": targets, "fixed": source.tensor}[source.kind]
        part = model.get_parameter(source.name).flatten()[source.offset :][: rows * cols]
        return part.view(cols, rows).t() if source.transposed else part

    inputs = [tensor_of(x, *shape[:2]) for x, shape in zip(sources, graph.inputs(), strict=True)]
    (got,) = Region(graph, [(loss, "f32")], tokens=tokens.numel(), length=LENGTH)(*inputs)
    torch.testing.assert_close(got[0, 0], model(tokens, targets))


def test_a_whole_model_names_what_it_cannot_compile():
    with pytest.raises(stoker.CompileError, match=r"fft_rfft at .*torch_models\.py:\d+"):
        lower_whole(FALLBACKS["Fourier"][0](), *batch())


TWO_RANKS = """
import os, sys, torch, stoker
from against_eager import gradient_error, pair
from torch_models import Plain, batch

compiled, eager = pair(Plain, strict=True)
halves = [batch(), batch()]
child = os.fork()
rank = int(child == 0)
torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
Ranks = torch.nn.parallel.DistributedDataParallel
for wrap in (lambda: Ranks(compiled), lambda: stoker.compile(Ranks(compiled._orig_mod))):
    shared = wrap()
    for _ in range(2):
        shared(*halves[rank]).backward()
        eager(*map(torch.cat, zip(*halves))).backward()
        assert gradient_error(compiled, eager) < 1e-4
    assert stoker.explain(shared, *halves[rank]).regions >= 1
    del shared
torch.distributed.destroy_process_group()
assert rank or os.waitpid(child, 0)[1] == 0
"""


def test_two_ranks_give_one_ranks_gradients(stoker, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    command = [sys.executable, "-W", "error::UserWarning", "-c", TWO_RANKS, tmp_path / "meeting"]
    subprocess.run(command, cwd=__file__.rpartition("/")[0], check=True, timeout=600)
