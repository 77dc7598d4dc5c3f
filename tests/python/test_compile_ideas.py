"""Models of many kinds give eager PyTorch's loss and gradients."""

import os
import subprocess
import sys

import pytest
import torch
import transformers

import stoker
from against_eager import assert_same_step, pair
from torch_models import FALLBACKS, HEAD_SIZE, HEADS, IDEAS, LENGTH, VOCAB, WIDTH, batch

FAMILIES = ["gpt_neox", "mistral", "olmo2", "phi", "phi3", "cohere"]
MORE_FAMILIES = [
    "gemma",
    "gptj",
    "granite",
    "olmo",
    "opt",
    "qwen2",
    "smollm3",
    "stablelm",
    "starcoder2",
    "glm4",
    "helium",
    "exaone4",
    "arcee",
    "nemotron",
    "persimmon",
    "gpt_bigcode",
    "gpt_neo",
    "falcon",
    "codegen",
    "apertus",
    "ernie4_5",
    "seed_oss",
    "bitnet",
    "diffllama",
]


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

    with pytest.raises(stoker.CompileError, match=r"torch_models\.py"):
        pair(model, strict=True)[0](*batch())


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


@pytest.mark.parametrize(
    "name", FAMILIES + MORE_FAMILIES * bool(os.environ.get("STOKER_TEST_FAMILIES"))
)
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


@pytest.mark.parametrize(
    "command", [["run.py", "check"], ["families.py"]], ids=["ideas", "families"]
)
def test_the_reference_checks_pass(stoker, shared, command):
    folder = shared / "ideas"
    result = subprocess.run(
        [sys.executable, "-B", *command], cwd=folder, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
