"""Models of many kinds give eager PyTorch's loss and gradients."""

import math
import os
import re
import runpy
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers

import stoker
from against_eager import assert_same_step, pair
from stoker.capture.whole import lower_whole
from torch_models import FALLBACKS, HEAD_SIZE, HEADS, IDEAS, LENGTH, VOCAB, WIDTH, Plain, batch

FAMILIES = ["gpt_neox", "olmo2", "phi"]
if os.environ.get("STOKER_TEST_FAMILIES"):
    FAMILIES += re.findall(
        r"\w+",
        "apertus arcee bitnet codegen cohere diffllama ernie4_5 exaone4 falcon gemma glm4 "
        "gpt_bigcode gpt_neo gptj granite helium mistral nemotron olmo opt persimmon phi3 qwen2 "
        "seed_oss smollm3 stablelm starcoder2",
    )


@pytest.mark.parametrize("name", IDEAS)
def test_an_idea_compiles_whole(name):
    compiled, eager = pair(IDEAS[name], strict=True)
    for _ in range(2):
        assert_same_step(compiled, eager)
    assert stoker.explain(compiled, *batch()).regions == 1


@pytest.mark.parametrize("name", FALLBACKS)
def test_what_stays_with_pytorch_is_right_and_named_once(name):
    model, word = FALLBACKS[name]
    compiled, eager = pair(model)
    with pytest.warns(stoker.FallbackWarning) as caught:
        for _ in range(3):
            assert_same_step(compiled, eager)
    (message,) = [str(one.message) for one in caught if one.category is stoker.FallbackWarning]
    assert word in message and "torch_models.py:" in message
    assert stoker.explain(compiled, *batch()).regions >= 2


@pytest.mark.parametrize("name", ["Fourier", "Router"])
def test_strict_refuses_with_the_line(name):
    with pytest.raises(stoker.CompileError, match=r"torch_models\.py"):
        pair(FALLBACKS[name][0], strict=True)[0](*batch())


class WithLoss(Plain):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss


def each_loss(logits, targets):
    return F.cross_entropy(logits.mT, targets, reduction="none")


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y: F.cross_entropy(x.mT, y, torch.full((VOCAB,), 0.5)),
        lambda x, y: (each_loss(x, y) * y).sum() / y.float().sum(),
        lambda x, y: each_loss(x, y).mean() * x.detach().abs().mean(),
        lambda x, y: each_loss(x, y).mean() * (y > 5).float().mean(),
    ],
)
def test_our_loop_refuses_a_sum_that_it_would_take_for_a_count(loss):
    with pytest.raises(stoker.CompileError, match=r"test_compile_ideas\.py.*not a count"):
        lower_whole(WithLoss(loss), *batch())


def over_kept(keeps):
    return lambda x, y: (each_loss(x, y) * keeps(x, y)).sum() / keeps(x, y).sum()


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y: F.cross_entropy(x.mT, y, ignore_index=0),
        lambda x, y: F.cross_entropy(x.mT, y.masked_fill(y == 3, -100)),
        over_kept(lambda x, y: y > 0),
        over_kept(lambda x, y: y - 5 >= 0),
        over_kept(lambda x, y: x.detach().amax(-1) > -1),
    ],
)
def test_our_loop_lets_the_data_choose_the_targets_only_in_training(loss):
    lower_whole(WithLoss(loss), *batch())
    with pytest.raises(stoker.CompileError, match=r"test_compile_ideas\.py.*val_bpb too low"):
        lower_whole(WithLoss(loss).eval(), *batch())


@pytest.mark.parametrize("keeps", [lambda x, y: y != -100, lambda x, y: y >= 0])
def test_our_loop_evaluates_with_a_mask_that_every_id_passes(keeps):
    _, loss, _ = lower_whole(WithLoss(over_kept(keeps)).eval(), *batch())
    assert (loss.rows, loss.cols) == (1, 1)


def over_some_positions(logits, targets):
    kept = targets[:, :4] >= 0
    early = (each_loss(logits, targets)[:, :4] * kept).sum() / kept.sum().clamp(min=1)
    ahead = F.cross_entropy(logits.mT, F.pad(targets, (-2, 2), value=-100))
    return (early + ahead + F.cross_entropy(logits[:, 8:].mT, targets[:, 8:])) / 3


@pytest.mark.parametrize("loss", [over_some_positions, lambda x, y: each_loss(x, y).mean(1)])
def test_our_loop_counts_only_the_positions_that_have_a_loss(loss, byte_shards, tmp_path):
    class Uniform(torch.nn.Embedding):
        def forward(self, tokens, targets):
            return loss(super().forward(tokens) * 0, targets)

    settings = stoker.Config("tiny", {"model.context": 16, "model.vocab": 257, "train.steps": 1})
    result = stoker.train(Uniform(257, 257), settings=settings, data=byte_shards, out=tmp_path)
    assert result.summary["val_loss"] == pytest.approx(math.log(257), rel=1e-4)


def family(name):
    config = transformers.AutoConfig.for_model(name)
    sizes = {
        "vocab_size": VOCAB,
        "hidden_size": WIDTH,
        "word_embed_proj_dim": WIDTH,
        "intermediate_size": 2 * WIDTH,
        "ffn_dim": 2 * WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS if name == "diffllama" else 1,
        "head_dim": HEAD_SIZE,
        "rotary_dim": HEAD_SIZE // 2,
        "max_position_embeddings": LENGTH,
        "use_cache": False,
    }
    if name == "codegen":
        sizes |= {"num_attention_heads": 4, "rotary_dim": 4}
    given = config.to_dict().keys() | config.attribute_map.keys()
    options = {key: value for key, value in sizes.items() if key in given}
    options |= {key: 0.0 for key in given if key.endswith(("dropout", "pdrop", "dropout_prob"))}
    if getattr(config, "sliding_window", None):
        options["sliding_window"] = 5
    if name == "gpt_neo":
        options |= {"attention_types": [[["local"], 1]], "window_size": 5, "num_layers": 1}
    config = transformers.AutoConfig.for_model(
        name, pad_token_id=0, bos_token_id=1, eos_token_id=2, **options
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.loss_type = "ForCausalLM"  # some otherwise log a warning, which ends Dynamo's graph
    return model


def loss_of(model, tokens, _targets, mask=None):
    return model(input_ids=tokens, labels=tokens, attention_mask=mask).loss


@pytest.mark.parametrize("name", FAMILIES)
def test_a_transformers_family_compiles_whole(name):
    assert_same_step(*pair(lambda: family(name), strict=True), loss_of)


def test_padding_on_either_side_gives_the_same_logits_at_every_position():
    compiled, eager = pair(lambda: family("mistral"), strict=True)
    whole = torch.arange(LENGTH) < torch.tensor([LENGTH] * 3)[:, None]
    right = torch.arange(LENGTH) < torch.tensor([LENGTH, 9, 2])[:, None]
    for mask in (whole, right, right.flip(1), whole):
        assert_same_step(
            compiled,
            eager,
            lambda model, tokens, mask: model(input_ids=tokens, attention_mask=mask).logits,
            (batch()[0], mask.long()),
        )


@pytest.mark.parametrize("command", ["run.py check", "families.py"])
def test_the_reference_checks_pass(shared, command, monkeypatch):
    monkeypatch.syspath_prepend(shared / "ideas")
    monkeypatch.setattr(sys, "argv", command.split())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(shared / "ideas" / sys.argv[0]), run_name="__main__")
    assert not ended.value.code
