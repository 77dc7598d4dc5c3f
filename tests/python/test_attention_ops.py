"""What can be shown of stoker.torch and stoker.jax without a GPU."""

import ctypes
import re
import subprocess
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from attention_cases import CASES, needs_library, truth
from conftest import ROOT
from stoker import RunError
from stoker import torch as torch_op
from stoker.attention import xla
from stoker.attention.library import Call
from stoker.jax import flash_attn_func

SHAPES = [(2, 48, 4, 64), (2, 48, 2, 64), (2, 48, 2, 64)]
NARROW_SHAPES = [(2, 48, 4, 24), (2, 48, 2, 24), (2, 48, 2, 64)]


def without_data(shapes=SHAPES, dtype=torch.bfloat16):
    return [torch.empty(s, dtype=dtype, device="meta", requires_grad=True) for s in shapes]


@pytest.mark.parametrize("case", [CASES[2], CASES[-1]])
def test_the_truth_of_the_gpu_tests_agrees_with_pytorch(case):
    *leaves, d_out = (torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in case.draw())
    mask = torch.ones(case.length, case.length, dtype=torch.bool).tril().triu(-case.left)
    out = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in leaves), mask, scale=case.scale, enable_gqa=True
    ).transpose(1, 2)
    theirs = [out.detach(), *torch.autograd.grad(out, leaves, d_out)]
    for ours, true in zip(truth(case, *case.draw()), theirs, strict=True):
        np.testing.assert_allclose(ours, true, atol=1e-12)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("shapes", [SHAPES, NARROW_SHAPES])
def test_torch_compile_traces_both_passes_in_one_graph_each(dynamic, shapes):
    called = []

    def record(graph, _):
        called.append([str(n.target) for n in graph.graph.nodes if "stoker" in str(n.target)])
        return make_boxed_func(graph)

    def layer(q, k, v):
        return torch_op.flash_attn_func(q, k, v, causal=True, window_size=(7, 0)).sum()

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=record, bw_compiler=record)
    leaves = without_data(shapes)
    torch.compile(layer, fullgraph=True, dynamic=dynamic, backend=backend)(*leaves).backward()
    assert called == [["stoker.attention.default"], ["stoker.attention_backward.default"]]
    assert [leaf.grad.shape for leaf in leaves] == shapes


@pytest.mark.parametrize(
    ("inputs", "options", "reason"),
    [
        (without_data(), {"causal": False}, "is causal"),
        (without_data(), {"softmax_scale": 0}, "above 0"),
        (without_data(dtype=torch.float16), {}, "bfloat16"),
        ([torch.empty(s, dtype=torch.bfloat16) for s in SHAPES], {}, "on one GPU"),
        (without_data([(2, 48, 3, 64), *SHAPES[1:]]), {}, "must divide"),
        (without_data([(2, 1, 4, 64), *SHAPES[1:]]), {}, "self-attention"),
        (without_data([*SHAPES[:2], (2, 48, 2, 32)]), {}, "may not be wider"),
        (without_data([(48, 4, 64), *SHAPES[1:]]), {}, "must be .batch"),
    ],
)
def test_what_the_kernels_do_not_compute_is_refused(inputs, options, reason):
    with pytest.raises(ValueError, match=reason):
        torch_op.flash_attn_func(*inputs, **options)


def test_only_tensors_that_the_kernels_cannot_address_are_copied():
    packed = torch.zeros(2, 5, 3, 4, 64, dtype=torch.bfloat16)
    q = packed[:, :, 1]
    for view in (q, q.transpose(1, 2), q[:1]):
        assert torch_op._addressable(view) is view
    for view in (q[..., 1:33], q[..., ::2], q[:1].expand(q.shape)):
        assert torch_op._addressable(view).is_contiguous()


def test_a_dimension_of_size_one_gets_a_contiguous_tensors_stride():
    view = torch_op._view(torch.zeros(5 * 64).as_strided((1, 5, 1, 64), (3, 64, 0, 1)))
    assert (view.batch_stride, view.position_stride, view.head_stride) == (5 * 64, 64, 64)


def test_the_ctypes_structure_lies_as_the_headers_does(tmp_path):
    checks = [f"sizeof(StokerAttentionCall) == {ctypes.sizeof(Call)}"]
    for name, _ in Call._fields_:
        checks.append(f"offsetof(StokerAttentionCall, {name}) == {getattr(Call, name).offset}")
    source = tmp_path / "layout.cpp"
    source.write_text("#include <cstddef>\n" + "".join(f"static_assert({c});" for c in checks))
    header = ROOT / "src" / "bindings" / "attention" / "stoker_attention.h"
    assert subprocess.call(["c++", "-fsyntax-only", "-include", header, source]) == 0


@needs_library
def test_jax_gives_narrow_keys_gradients_of_their_own_shape():
    arrays = [jnp.zeros(shape, jnp.bfloat16) for shape in NARROW_SHAPES]
    assert jax.eval_shape(flash_attn_func, *arrays).shape == (2, 48, 4, 64)
    gradients = jax.grad(lambda *qkv: flash_attn_func(*qkv).sum(), argnums=(0, 1, 2))
    assert [x.shape for x in jax.eval_shape(gradients, *arrays)] == NARROW_SHAPES


@needs_library
def test_a_gpu_that_is_not_there_is_an_exception():
    with pytest.raises(RunError, match=r"GPU|driver"):
        Call(device=99).run("forward")


@needs_library
def test_jax_lowers_both_passes_to_handlers_that_xla_accepts(stoker):
    arrays = [jnp.zeros(shape, jnp.bfloat16) for shape in SHAPES]
    attention = partial(flash_attn_func, window_size=(7, 0))
    gradients = jax.jit(jax.grad(lambda *qkv: attention(*qkv).sum(), argnums=(0, 1, 2)))
    text = gradients.trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
    assert re.findall(r"custom_call @(\w+)", text) == [xla.FORWARD, xla.BACKWARD]
    assert "window = 7" in text

    # On the CPU, XLA decodes every operand and attribute, and then lacks only the stream.
    xla.register_handlers("cpu")
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(Exception) as failure:
        jax.block_until_ready(jax.jit(attention)(*map(np.asarray, arrays)))
    assert "bad operands at: 0)" in str(failure.value)
