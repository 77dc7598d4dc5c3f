"""Attention whose queries and keys have narrower heads than its values, under stoker.compile."""

import math

import pytest
import torch
import torch.nn.functional as F

import stoker
from against_eager import assert_same_step, pair
from attention_cases import Case, assert_matches_truth, needs_gpu
from stoker.launcher import flash_attention
from stoker.torch import flash_attn_func
from torch_models import BATCH, LENGTH, WIDTH, Plain, batch, causal, linear

pytestmark = pytest.mark.filterwarnings("error::stoker.FallbackWarning")

HEADS, KV_HEADS = 4, 2


def scaled_dot_product(q, k, v, tokens):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def with_hidden_keys(q, k, v, tokens):
    mask = causal(q) & (tokens % 3 > 0)[:, None, None]
    return F.scaled_dot_product_attention(q, k, v, mask, scale=0.3, enable_gqa=True)


def written_out(q, k, v, tokens):
    k, v = (x.repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
    return (q @ k.mT / 3).masked_fill(~causal(q), -math.inf).softmax(-1) @ v


def stand_in(q, k, v, tokens):
    tensors = (x.transpose(1, 2) for x in (q, k, v))
    return flash_attention.flash_attn_func(*tensors, causal=True).transpose(1, 2)


def our_op(q, k, v, tokens):
    """What stoker.torch.flash_attn_func calls once it has made sure of a GPU."""
    tensors = (x.transpose(1, 2) for x in (q, k, v))
    out, _ = torch.ops.stoker.attention(*tensors, q.size(3) ** -0.5, LENGTH, False)
    return out.transpose(1, 2)


def model_with(attend, key_size, value_size):
    class Narrow(Plain):
        def more(self):
            return {
                "q": linear(WIDTH, HEADS * key_size),
                "k": linear(WIDTH, KV_HEADS * key_size),
                "v": linear(WIDTH, KV_HEADS * value_size),
                "out": linear(HEADS * value_size),
            }

        def attention(self, n, tokens):
            q = self.q(n).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            k, v = (w(n).unflatten(-1, (KV_HEADS, -1)).transpose(1, 2) for w in (self.k, self.v))
            return self.out(attend(q, k, v, tokens).transpose(1, 2).flatten(2))

    return Narrow


@pytest.mark.parametrize("attend", [scaled_dot_product, with_hidden_keys, written_out, stand_in])
@pytest.mark.parametrize("sizes", [(8, 32), (5, 20)])
def test_each_spelling_gives_eager_pytorchs_step(attend, sizes):
    assert_same_step(*pair(model_with(attend, *sizes), strict=True))


def test_our_own_op_gives_that_step_too():
    compiled, _ = pair(model_with(our_op, 8, 32), strict=True)
    assert_same_step(compiled, pair(model_with(scaled_dot_product, 8, 32))[1])


@pytest.mark.parametrize(
    ("sizes", "computed"), [((8, 96), (8, 96)), ((5, 20), (5, 32)), ((48, 32), (64, 64))]
)
def test_narrow_keys_stay_narrow(sizes, computed):
    compiled, _ = pair(model_with(scaled_dot_product, *sizes), strict=True)
    kernels = stoker.explain(compiled, *batch()).kernels
    (attention,) = [k for k in kernels if k.phase == "forward" and k.name.endswith("attention")]
    assert attention.flops == BATCH * HEADS * LENGTH * (LENGTH + 1) * sum(computed)


def test_our_loop_stores_a_graph_that_loads_again(byte_shards, tmp_path):
    class OnBytes(model_with(scaled_dot_product, 8, 32)):
        def more(self):
            ends = {"embedding": torch.nn.Embedding(257, WIDTH), "head": linear(WIDTH, 257)}
            return super().more() | ends

    settings = stoker.Config("tiny", {"model.context": 16, "model.vocab": 257, "train.steps": 2})
    result = stoker.train(OnBytes(), settings=settings, data=byte_shards, out=tmp_path)
    scores = stoker.evaluate(tmp_path, data=byte_shards)
    assert scores["val_loss"] == pytest.approx(result.summary["val_loss"], rel=1e-3)


@needs_gpu
@pytest.mark.parametrize("kernels", ["auto", "portable"])
@pytest.mark.parametrize(("key_size", "kv_heads"), [(64, 1), (40, 2)])
def test_flash_attn_func_on_a_gpu(key_size, kv_heads, kernels):
    case = Case(2, 333, 4, kv_heads, 128, 100, key_size=key_size)
    *leaves, d_out = inputs = [torch.from_numpy(x).cuda().bfloat16() for x in case.draw()]
    leaves = [x.detach().requires_grad_() for x in leaves]
    torch.compiler.reset()
    out = stoker.compile(
        lambda q, k, v: flash_attn_func(q, k, v, window_size=(case.left, 0)),
        strict=True,
        kernels=kernels,
    )(*leaves)
    results = [out, *torch.autograd.grad(out, leaves, d_out)]
    arrays = ([x.detach().float().cpu().numpy() for x in group] for group in (inputs, results))
    assert_matches_truth(case, *arrays)
