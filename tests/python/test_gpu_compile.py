"""On a GPU, compiled models are as close to fp32 as PyTorch's own mixed precision is."""

import copy

import pytest
import torch

import stoker
from against_eager import gradient_error, pair
from torch_models import FALLBACKS, IDEAS, Plain, batch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

MODELS = IDEAS | {name: model for name, (model, _) in FALLBACKS.items() if name != "Router"}


def errors(model, exact, data):
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(*data)
    wanted = exact(*data)
    (loss + wanted).backward()
    return abs(loss.item() / wanted.item() - 1), gradient_error(model, exact)


@pytest.mark.filterwarnings("ignore::stoker.FallbackWarning")
@pytest.mark.parametrize("name", MODELS)
def test_bf16_is_within_twice_autocasts_error(name):
    compiled, exact = pair(lambda: MODELS[name]().cuda(), strict=name in IDEAS)
    data = batch(64, device="cuda")
    loss, gradients = errors(compiled, exact, data)
    _, in_autocast = errors(copy.deepcopy(exact), exact, data)
    assert loss < 2**-8 and gradients < 2 * in_autocast
    with torch.autocast("cuda", torch.bfloat16):
        assert stoker.explain(compiled, *data).regions >= 1


def test_a_buffer_that_changes_on_the_gpu_is_noticed():
    compiled, exact = pair(lambda: Plain().cuda(), strict=True)
    data = batch(64, device="cuda")
    for _ in range(2):
        assert errors(compiled, exact, data)[1] < 0.05
        for model in (compiled, exact):
            model.cos.data.mul_(-2)
