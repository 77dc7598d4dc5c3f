import json
import re
import tomllib
from pathlib import Path

import pytest

LLAMA_8B = ("llama", "model.layers=32", "model.width=4096", "model.kv_heads=8")
LLAMA_8B += ("model.hidden=14336", "model.vocab=128256", "model.context=8k")


@pytest.fixture
def plan(stoker):
    def run(*arguments):
        return json.loads(stoker("plan", *arguments, "--gpu", "h100", "--json").stdout)

    return run


@pytest.mark.parametrize(
    ("preset", "parameters", "flops"),
    [
        ("autoresearch", 50_332_176, (217_092_096, 239_078_400, 223_913_472)),
        ("gpt2", 124_439_808, (797_870_592, 854_438_400, 807_316_992)),
        ("llama", 512_792_064, (2_699_145_216, 2_925_527_040, 2_736_912_384)),
    ],
)
def test_parameters_and_flops(plan, preset, parameters, flops):
    result = plan(preset)
    assert result["parameters"] == parameters
    assert tuple(result[f"flops_per_token{kind}"] for kind in ("", "_dense", "_hardware")) == flops
    assert result["peak_bytes"] == sum(result["memory"].values())


def test_eight_billion_parameters_have_exact_sizes_though_they_do_not_fit(stoker):
    limits = ("train.device=cpu", "train.memory_gib=1", "train.micro_batch=1")
    result = json.loads(stoker("plan", *LLAMA_8B, *limits, "--json", status=2).stdout)
    assert not result["fits"]
    assert result["parameters"] == 8_030_261_248
    assert result["memory"]["gradients"] == 4 * 8_030_261_248
    assert result["memory"]["optimizer"] == 8 * 8_030_261_248


@pytest.mark.parametrize("preset", ["autoresearch", "gpt2", "llama", "gpt2-xl"])
@pytest.mark.parametrize("cap", [8, 24, 80])
def test_a_cap_is_met_or_refused_with_the_numbers(stoker, plan, preset, cap):
    setting = f"train.memory_gib={cap}"
    if (preset, cap) in [("llama", 8), ("gpt2-xl", 8), ("gpt2-xl", 24)]:
        plan("tiny")
        message = stoker.refuses("plan", preset, setting, "--gpu", "h100")
        assert re.search(r"needs [\d.]+ GiB.*only [\d.]+ GiB.*model\.layers", message)
        return
    result = plan(preset, setting)
    assert result["peak_bytes"] <= cap * 2**30
    assert result["micro_batch"] * result["passes_per_step"] * result["sequence_length"] == 2**19


def test_recomputation_saves_memory_and_counts_in_hfu_alone(plan):
    none, some, most = (
        plan("gpt2", "train.micro_batch=32", f"train.recompute={level}")
        for level in ("none", "activations", "layers")
    )
    assert none["peak_bytes"] > some["peak_bytes"] > most["peak_bytes"]
    assert most["flops_per_token"] == none["flops_per_token"]
    assert most["flops_per_token_hardware"] > 1.15 * none["flops_per_token_hardware"]
    squeezed = plan("gpt2", "train.micro_batch=32", "train.memory_gib=6")
    assert squeezed["recompute"] == "layers"


def test_precision_follows_the_device(stoker, plan):
    assert "needs a GPU" in stoker.refuses("plan", "train.device=cpu", "train.precision=bf16")
    assert plan("gpt2", "train.precision=BF16")["flops_per_token_fp8"] == 0
    assert plan("gpt2", "train.precision=FP8")["flops_per_token_fp8"] == 6 * 123_532_032
    assert "sm_89" in stoker.refuses("plan", "gpt2", "train.precision=fp8", "--gpu", "a100")


def test_autoresearch_takes_fp8_only_where_that_is_known_to_win(stoker, plan):
    preset = plan("autoresearch")
    fastest = "fp8" if preset["attention"] == "hopper" else "bf16"  # a build may lack those kernels
    assert preset["precision"] == plan("gpt2", "train.precision=fastest")["precision"] == fastest
    for setting in ("train.precision=auto", "model.width=256", "train.fuse=false"):
        assert plan("autoresearch", setting)["precision"] == "bf16"
    assert (
        plan("gpt2")["precision"]
        == plan("tiny", "model.width=512", "model.heads=4")["precision"]
        == "bf16"
    )


@pytest.mark.parametrize(
    ("place", "precision"),
    [("--gpu=a100", "bf16"), ("--gpu=l40s", "bf16"), ("train.device=cpu", "fp32")],
)
def test_autoresearch_takes_no_fp8_elsewhere(stoker, place, precision):
    result = stoker("plan", "autoresearch", "model.layers=1", place, "--json", status=None)
    if "this build holds code for" in result.stderr:
        pytest.skip(result.stderr)
    assert json.loads(result.stdout)["precision"] == precision


def test_the_schedule_shows_what_is_fused(stoker):
    assert "up: matmul+relu2" in stoker("plan", "tiny", "train.device=cpu").stdout
    assert "matmul+relu2" not in stoker("plan", "tiny", "train.device=cpu", "train.fuse=no").stdout


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["model.widht=64"], "the nearest is model.width"),
        (["train.lr=1"], "the nearest is optim.lr"),
        (["model.heads=3"], "model.heads (3)"),
        (["gpt2", "model.kv_heads=5"], "model.kv_heads"),
        (["train.batch_tokens=1000"], "try 1024"),
        (["train.steps", "=", "5"], "section.key=value"),
        (["gpt3"], "the presets are tiny, autoresearch"),
        (["missing.toml"], "missing.toml does not exist"),
        (["--gpu", "h1000"], "H100"),
    ],
)
def test_mistakes_are_named(stoker, arguments, expected):
    assert expected in stoker.refuses("plan", *arguments)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_people_save_it(stoker, tmp_path, encoding):
    path = tmp_path / "my café=1.TOML"
    lines = ["preset = GPT2", "", "[train]", "batch_tokens = 2**18  # half", "precision = BF16"]
    path.write_text("\r\n".join([*lines, "tokens = 2.5B", "[optim]", "lr = '3e-4'"]), encoding)
    clean = ("gpt2", "train.batch_tokens=262144", "train.precision=bf16", "optim.lr=0.0003")
    assert (
        stoker("plan", path, "--config").stdout
        == stoker("plan", *clean, "train.tokens=2500000000", "--config").stdout
    )


def test_every_key_is_documented(stoker):
    config = tomllib.loads(stoker("plan", "--config").stdout)
    page = (Path(__file__).parents[2] / "docs" / "config.md").read_text()
    keys = [f"{name}.{key}" for name in config.keys() - {"preset"} for key in config[name]]
    assert [key for key in keys if f"`{key}`" not in page] == []


@pytest.mark.parametrize(
    ("key", "typed", "value"),
    [
        ("train.seconds", "5m", 300),
        ("train.seconds", "1.5H", 5400),
        ("train.seconds", "1e2 s", 100),
        ("train.seconds", "5*60", 300),
        ("checkpoint.every_seconds", "10min", 600),
        ("train.memory_gib", "8G", 8),
        ("train.memory_gib", "512MiB", 0.5),
    ],
)
def test_times_and_memory_take_units(stoker, tmp_path, key, typed, value):
    (tmp_path / "a.toml").write_text(f"{key} = {typed}\n")
    for argument in (f"{key}={typed}", tmp_path / "a.toml"):
        assert f" = {float(value)}\n" in stoker("plan", "--given", argument).stdout


@pytest.mark.parametrize(
    "setting", ["train.seconds=5m*2", "train.seconds=1B", "train.memory_gib=8k"]
)
def test_times_and_memory_take_no_other_suffix(stoker, setting):
    assert "write it as" in stoker.refuses("plan", setting)
