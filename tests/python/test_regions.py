"""Regions against eager PyTorch in fp32, on the CPU and on a GPU if there is one."""

import dataclasses
import json

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from region_models import Decoder
from stoker import InputError
from stoker.region import DTYPES, TOKENS, Graph, Region

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu, id="gpu")]
GPU_DECODER = Decoder(width=256, vocab=1001, length=256, window=100, tables="bf16")
# e5m2 keeps two bits of each gradient, and the errors of several matmuls add up.
FP8_ERROR = 0.35


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


def decoder_for(device, **changes):
    return dataclasses.replace(Decoder() if device == "cpu" else GPU_DECODER, **changes)


def error_of(got, want, least=0):
    return ((got.double() - want.double()).norm() / want.double().norm().clamp(min=least)).item()


def assert_close(got, want, most):
    """A gradient of a few numbers may nearly cancel, so it is held to the others' size."""
    usual = torch.stack([x.float().norm() for x in want.values()]).median().item()
    errors = {
        name: error_of(got[name], want[name], usual if name in ("keep", "recall") else 0)
        for name in want
    }
    assert {name: error for name, error in errors.items() if not error < most} == {}


def tolerance(device, precision="auto"):
    return FP8_ERROR if precision == "fp8" else 2e-5 if device == "cpu" else 0.04


def gradients(total, weights):
    learning = {name: w for name, w in weights.items() if w.requires_grad}
    found = torch.autograd.grad(total, [*learning.values()], retain_graph=True, allow_unused=True)
    return {name: d for name, d in zip(learning, found, strict=True) if d is not None}


def check(model, region, weights, wanted, used, most):
    """Compares the results, and the gradients of a weighted sum of the `used` ones."""
    batch = model.draw_batch(region.device)
    got = dict(zip(wanted, region(*batch, *weights.values()), strict=True))
    want = model.eager(*batch, weights)
    assert_close(got, {name: want[name] for name in wanted}, most)
    shares = {name: torch.rand_like(want[name]) + 0.5 for name in used}
    got, want = (
        gradients(sum((results[name] * shares[name]).sum() for name in used), weights)
        for results in (got, want)
    )
    assert got.keys() == want.keys()
    assert_close(got, want, most)


@pytest.mark.parametrize("precision", ["auto", "fp8"])
@pytest.mark.parametrize(
    "wanted", [["loss"], ["losses"], ["z_loss"], ["hidden", "loss", "z_loss"], ["logits"]], ids=str
)
def test_results_and_gradients(device, precision, wanted):
    model = decoder_for(device)
    region = model.region(wanted, device=device, precision=precision)
    check(model, region, model.draw_weights(device), wanted, wanted, tolerance(device, precision))


@pytest.mark.parametrize("loss", ["loss", "z_loss"])
def test_a_tied_head_in_chunks(device, loss):
    sizes = {"vocab": 16400, "batch": 12} if device == "cpu" else {"batch": 130}
    model = decoder_for(device, layers=1, tied=True, **sizes)
    region = model.region([loss], device=device)
    assert sum("_loss" in k.name or "cross_entropy" in k.name for k in region.kernels()) == 2
    check(model, region, model.draw_weights(device), [loss], [loss], tolerance(device))


def test_any_outputs_may_get_cotangents(device):
    model, wanted = decoder_for(device), ["loss", "hidden"]
    region, weights = model.region(wanted, device=device), model.draw_weights(device)
    for used in (["loss"], ["hidden"], ["hidden"], wanted, ["loss"]):
        check(model, region, weights, wanted, used, tolerance(device))


def test_logits_beside_a_loss_cost_no_backward_work():
    def backward_flops(wanted):
        return sum(k.flops for k in Decoder().region(wanted).kernels() if "d_" in k.name)

    assert backward_flops(["loss", "logits"]) == backward_flops(["loss"]) > 0


@pytest.mark.parametrize("precision", ["auto", "fp8"])
def test_several_live_passes_and_a_second_backward(device, precision):
    model = decoder_for(device)
    region = model.region(["loss"], device=device, precision=precision)
    calls = [(model.draw_batch(device), model.draw_weights(device)) for _ in range(2)]
    with torch.no_grad():
        calls[1][1]["up0"].mul_(8)
    losses = [region(*batch, *weights.values())[0] for batch, weights in calls]
    for loss, (batch, weights) in [*zip(losses, calls, strict=True)] * 2:
        want = gradients(model.eager(*batch, weights)["loss"] / 3, weights)
        assert_close(gradients(loss / 3, weights), want, tolerance(device, precision))


@pytest.mark.parametrize("precision", ["auto", "fp8"])
def test_weights_that_jump_through_data(device, precision):
    model = decoder_for(device)
    region = model.region(["loss"], device=device, precision=precision)
    weights = model.draw_weights(device)
    for factor in (1, 10, 0.01):  # the activation squares it
        weights["up0"].data.mul_(factor)
        weights["down0"].data.div_(factor**2)
        check(model, region, weights, ["loss"], ["loss"], tolerance(device, precision))


def test_a_checkpoint_may_repeat_a_call_with_other_scales(device):
    model, wanted = decoder_for(device), ["hidden", "losses"]
    region = model.region(wanted, device=device, precision="fp8")
    calls = [(model.draw_batch(device), model.draw_weights(device)) for _ in range(2)]
    calls[1][1]["up0"].data.mul_(4)
    losses = [
        checkpoint(region, *batch, *weights.values(), use_reentrant=False)[1]
        for batch, weights in calls
    ]
    for loss, (batch, weights) in zip(losses, calls, strict=True):
        want = gradients(model.eager(*batch, weights)["losses"].sum(), weights)
        assert_close(gradients(loss.sum(), weights), want, FP8_ERROR)


def test_no_grad_runs_only_the_forward_pass(device):
    model = decoder_for(device)
    region, weights = model.region(["losses"], device=device), model.draw_weights(device)
    batch = model.draw_batch(device)
    with torch.no_grad():
        (losses,) = region(*batch, *weights.values())
        assert {k.phase for k in region.kernels(*batch, *weights.values())} == {"forward"}
    assert not losses.requires_grad
    assert error_of(losses, model.eager(*batch, weights)["losses"]) < tolerance(device)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("is_loss", [False, True])
@pytest.mark.parametrize(("inputs", "outputs"), [(64, 128), (12, 1), (36, 50), (520, 12)])
def test_activations_biases_and_frozen_weights(device, dtype, is_loss, inputs, outputs):
    g, kind = Graph(), torch.float32 if dtype == "f32" else torch.bfloat16
    x, w = g.input(TOKENS, inputs, dtype, True), g.input(outputs, inputs, dtype, True)
    bias, frozen = g.input(1, outputs, dtype, True), g.input(outputs, inputs, dtype)
    y = (x.matmul(w) + bias).tanh() * x.matmul(frozen)
    result = y.square().mean().total() * 0.25 if is_loss else y
    region = Region(g, [(result, dtype)], tokens=96, length=48, device=device)

    shapes = {"x": (2, 48, inputs), "w": (inputs, outputs), "bias": (outputs,)}
    leaves = {name: torch.randn(shape).to(device, kind) for name, shape in shapes.items()}
    leaves["w"] /= inputs**0.5
    x, w, bias = (leaf.requires_grad_() for leaf in leaves.values())
    frozen = torch.randn(outputs, inputs).to(device, kind)
    y = (x.float() @ w.float() + bias).tanh() * (x.float() @ frozen.float().t())
    want = y.square().mean(-1).sum().view(1, 1) / 4 if is_loss else y.flatten(0, 1)
    (got,) = region(x, w.t(), bias, frozen)
    share = torch.randn_like(want)
    assert_close(
        {"y": got, **gradients((got * share).sum(), leaves)},
        {"y": want, **gradients((want * share).sum(), leaves)},
        max(tolerance(device), 0.01 if dtype == "bf16" else 0),
    )


def test_dropout_follows_the_seed_in_both_passes(device):
    g = Graph()
    kept = g.random(256) > 0.25
    y = g.input(TOKENS, 256, "f32", True) * kept
    region = Region(g, [(y, "f32")], tokens=64, length=32, device=device)
    x = torch.ones(64, 256, device=device, requires_grad=True)
    torch.manual_seed(1)
    first, second = region(x)[0], region(x)[0]
    torch.manual_seed(1)
    assert torch.equal(region(x)[0], first)
    assert not torch.equal(first, second)
    assert not torch.equal(first[:32], first[32:])
    assert first.mean().item() == pytest.approx(0.75, abs=0.02)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


def test_a_frozen_table_keeps_its_precision(device):
    g = Graph()
    rows = g.input(8, 64, "f32").gather(g.position())
    table = 1000 * torch.rand(8, 64, device=device)
    (got,) = Region(g, [(rows, "f32")], tokens=16, length=8, device=device)(table)
    assert torch.equal(got, table.repeat(2, 1))


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("cols", [64, 40])
def test_a_tables_gradient_is_written_in_place(device, dtype, cols):
    rows, tokens = 5000, 1024
    g = Graph()
    ids, shares = g.input(TOKENS, 1, "int64"), g.input(TOKENS, 64, "f32")
    table, weight = g.input(rows, cols, dtype, needs_gradient=True), g.input(64, cols, "f32")
    loss = (table.gather(ids).matmul(weight) * shares).sum().total()
    region = Region(g, [(loss, "f32")], tokens=tokens, length=tokens, device=device)
    # Some rows are never read, and one by hundreds of tokens. Small integers are exact in bf16.
    ids = (rows * torch.rand(tokens, device=device) ** 12).long()
    shares, weight = (
        torch.randint(2, size).float().to(device) for size in [(tokens, 64), (64, cols)]
    )
    table = torch.randn(rows, cols, device=device).to(DTYPES[dtype]).requires_grad_()
    (got,) = torch.autograd.grad(3 * region(ids, shares, table, weight)[0].sum(), table)

    want = torch.zeros(rows, cols, device=device).index_add(0, ids, 3 * shares @ weight)
    torch.testing.assert_close(got.float(), want, atol=0, rtol=2**-7 if dtype == "bf16" else 1e-5)
    converted = sum(k.bytes for k in region.kernels() if "gradients" in k.name)
    assert converted == table.nbytes  # its clearing


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_an_h100_gets_the_presets_schedule(stoker, precision):
    preset = ("autoresearch", "train.batch_tokens=65536", f"train.precision={precision}")
    result = stoker("plan", *preset, "--gpu", "h100", "--json", status=None)
    if "hopper" not in result.stdout:
        pytest.skip("needs a build with the Hopper kernels")
    lines = [line for line in json.loads(result.stdout)["schedule"] if line["phase"] != "update"]
    model = Decoder(8, 512, 4, 8192, batch=32, length=2048, window=1024, tables="bf16")
    kernels = model.region(["loss"], card="h100", precision=precision).kernels()

    heavy = [line for line in lines if line["kernel"] != "portable"]
    ours = [kernel for kernel in kernels if kernel.implementation != "portable"]
    assert len(ours) == sum(line["launches"] for line in heavy)
    assert sum(k.bytes for k in ours) == pytest.approx(sum(x["bytes"] for x in heavy), rel=0.001)
    assert sum(k.bytes for k in kernels) < 1.03 * sum(line["bytes"] for line in lines)


def test_portable_kernels_and_what_fastest_takes(stoker):
    if "hopper" not in stoker("plan", "autoresearch", "--gpu", "h100", status=None).stdout:
        pytest.skip("needs a build with the Hopper kernels")

    def kernels(width, **options):
        return Decoder(1, width, 2, 1024, length=128).region(["loss"], **options).kernels()

    def takes_fp8(width, **options):
        return any("fp8" in k.name for k in kernels(width, precision="fastest", **options))

    portable = kernels(256, card="h100", kernels="portable")
    assert {k.implementation for k in portable} == {"portable", "cublaslt"}
    assert takes_fp8(512, card="h100")
    assert not takes_fp8(256, card="h100")
    assert not takes_fp8(512, card="h100", kernels="portable")
    assert not takes_fp8(512)


def test_integers_and_floor(device):
    g = Graph()
    ids, x = g.input(TOKENS, 3, "int64"), g.input(TOKENS, 3, "f32")
    outputs = [(((ids * 2654435761) ^ ids.shift()) % 1000, "int64"), (x.floor(), "f32")]
    ids, x = torch.randint(-9999, 9999, (8, 3)).to(device), 5 * torch.randn(8, 3).to(device)
    hashed, floors = Region(g, outputs, tokens=8, length=8, device=device)(ids, x)
    earlier = torch.cat([0 * ids[:1], ids[:-1]])
    assert torch.equal(hashed, ((ids * 2654435761) ^ earlier) % 1000)
    assert torch.equal(floors, x.floor())


@needs_gpu
def test_a_gpu_region_runs_on_the_callers_stream():
    model = GPU_DECODER
    region = model.region(["loss"], device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        weights = model.draw_weights("cuda")
        for _ in range(2):
            torch.cuda._sleep(10**8)
            weights["head"].data.mul_(2)
            check(model, region, weights, ["loss"], ["loss"], tolerance("cuda"))


def test_kernels_have_labels_and_times(device):
    model = decoder_for(device)
    weights = model.draw_weights(device)
    region = model.region(["loss"], device=device)
    kernels = region.kernels(*model.draw_batch(device), *weights.values(), timed=True)
    for phase in ("forward", "backward"):
        assert {"attention", "mlp"} <= {x for k in kernels if k.phase == phase for x in k.labels}
    assert all(k.ms > 0 for k in kernels if k.flops)
    assert all(w.grad is None for w in weights.values())


def test_wrong_tensors_are_named():
    g = Graph()
    x = g.input(TOKENS, 4, "f32", name="stream")
    region = Region(g, [(x + 1, "f32")], tokens=2, length=2)
    with pytest.raises(InputError, match=r"stream needs 8 elements of torch\.float32.* got 6"):
        region(torch.ones(6))
    with pytest.raises(InputError, match="takes 1 tensors, and got 0"):
        region()
    with pytest.raises(InputError, match="used in another"):
        Graph().constant(1) + x
    with pytest.raises(InputError, match="precision is 'fp4'"):
        Region(g, [(x, "f32")], tokens=2, length=2, precision="fp4")
