"""`stoker run` and its stand-ins for FlashAttention."""

import json

import pytest
import torch
import torch.nn.functional as F

from stoker.launcher import flash_attention

SCRIPT = """
import json, sys
assert "torch" not in sys.modules and __name__ == "__main__"
import torch
from flash_attn import flash_attn_qkvpacked_func
from kernels import get_kernel, has_kernel
from neighbour import WIDTH

fa3 = get_kernel("kernels-community/flash-attn3").flash_attn_interface


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = torch.nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        qkv = self.qkv(x).unflatten(-1, (3, 2, -1))
        windowed = fa3.flash_attn_func(*qkv.unbind(2), causal=True, window_size=(2, 0))
        return windowed + flash_attn_qkvpacked_func(qkv, causal=True)


@torch.compile(backend="eager")
def update(x):
    return x.flip(0).cumprod(0)


model, x = Model(), torch.randn(2, 6, WIDTH)
compiled = torch.compile(model, dynamic=False, mode="max-autotune")
torch.testing.assert_close(compiled(x), model(x))
update(x)

import stoker
explanation = stoker.explain(compiled, x)
print(json.dumps({
    "arguments": sys.argv[1:],
    "kernels": [kernel.name for kernel in explanation.kernels],
    "has_kernel": has_kernel("varunneal/flash-attention-3"),
    "keys": list(compiled.state_dict()),
}))
sys.exit(7)
"""


def test_a_script_gets_our_compiler_and_attention(stoker, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").write_text("WIDTH = 16")
    result = stoker(
        "run", "--precision", "bf16", tmp_path / "train.py", "--precision=x", "-m", status=7
    )
    told = json.loads(result.stdout)
    assert told["arguments"] == ["--precision=x", "-m"]
    assert sum("attention_backward" in name for name in told["kernels"]) == 2
    assert told["has_kernel"] and told["keys"][0] == "_orig_mod.qkv.weight"
    assert "FallbackWarning" not in result.stderr


def test_a_module_runs_from_the_current_folder(stoker, tmp_path):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts" / "train.py").write_text("import sys; print(__name__, *sys.argv[1:])")
    assert (
        stoker("run", "-m", "scripts.train", "--depth=4", cwd=tmp_path).stdout
        == "__main__ --depth=4\n"
    )


def test_mistakes_are_named(stoker, tmp_path):
    assert "absent.py is not a file" in stoker.refuses("run", tmp_path / "absent.py")
    assert "name a script" in stoker.refuses("run")
    assert "fp8" in stoker.refuses("run", "--precision", "fp4", "train.py")
    (tmp_path / "train.py").write_text("open('absent')")
    traceback = stoker("run", "train.py", cwd=tmp_path, status=1).stderr
    assert traceback.count("File ") == 1 and "FileNotFoundError" in traceback


@pytest.mark.parametrize("left", [-1, 2])
def test_a_cache_gives_what_the_whole_sequence_does(left):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(2, 7, 4, 8), torch.randn(2, 2, 7, 2, 8)
    mask = torch.ones(7, 7, dtype=torch.bool).tril().triu(-7 if left < 0 else -left)
    by_heads = (x.transpose(1, 2) for x in (q, k, v))
    wanted = F.scaled_dot_product_attention(*by_heads, mask, enable_gqa=True).transpose(1, 2)
    options = {"causal": True, "window_size": (left, 0)}
    torch.testing.assert_close(flash_attention.flash_attn_func(q, k, v, **options), wanted)

    caches = torch.full((2, 2, 9, 2, 8), torch.nan)
    for first, end in [(0, 5), (5, 6), (6, 7)]:
        new = [x[:, first:end] for x in (q, k, v)]
        filled = torch.full((2,), first, dtype=torch.int32)
        got = flash_attention.flash_attn_with_kvcache(
            new[0], *caches, *new[1:], cache_seqlens=filled, **options
        )
        torch.testing.assert_close(got, wanted[:, first:end])


def test_an_option_that_would_change_the_result_is_refused():
    q = torch.ones(1, 2, 1, 8)
    with pytest.raises(NotImplementedError, match="softcap"):
        flash_attention.flash_attn_func(q, q, q, causal=True, softcap=30.0)
