"""On an H100, memory is what the plan says, and caps and modes keep the speed."""

import functools
import json
import statistics

import pytest

from runs import read_steps

pytestmark = pytest.mark.usefixtures("h100")


@pytest.fixture(scope="module")
def bench(stoker):
    @functools.cache
    def run(*settings, seconds=2):
        result = json.loads(
            stoker("bench", "step", *settings, "--seconds", seconds, "--json").stdout
        )
        shown = ("step_ms", "planned_mb", "peak_vram_mb", "micro_batch", "recompute")
        print(settings, {name: result[name] for name in shown})
        return result

    return run


def test_the_plan_knows_the_peak(stoker, bench, precision):
    planned = json.loads(
        stoker("plan", "autoresearch", precision, "--gpu", "h100", "--json").stdout
    )
    taken_mb = bench("autoresearch", precision)["peak_vram_mb"]
    assert planned["peak_bytes"] / 2**20 == pytest.approx(taken_mb, rel=0.03)


def test_autoresearch_keeps_its_speed_in_8_gib(bench, precision):
    capped = bench("autoresearch", precision, "train.memory_gib=8")
    assert capped["peak_vram_mb"] <= 8 * 1024
    assert (
        capped["tokens_per_second"] >= 0.9 * bench("autoresearch", precision)["tokens_per_second"]
    )


def test_deterministic_mode_keeps_its_speed(bench, precision):
    pinned = bench("autoresearch", precision, "train.deterministic=true")
    assert pinned["step_ms"] <= 1.1 * bench("autoresearch", precision)["step_ms"]


def test_train_is_as_fast_as_the_benchmark(stoker, bench, gcide, tmp_path, precision):
    benchmark = bench("autoresearch", precision)
    warm_up = 3 if benchmark["precision"] == "fp8" else 1  # the steps that the benchmark leaves out
    stoker(
        *("train", "autoresearch", "--data", gcide, "--out", tmp_path, "checkpoint.keep=0"),
        *("--stop-at", benchmark["steps"] + warm_up, precision),
    )
    step_ms = statistics.mean(line["step_ms"] for line in read_steps(tmp_path)[warm_up:])
    print(f"train {step_ms:.1f} ms, bench step {benchmark['step_ms']:.1f} ms")
    assert step_ms <= 1.02 * benchmark["step_ms"]


def test_the_largest_gpt2_trains_in_40_gib(bench):
    settings = ("train.memory_gib=40", "train.batch_tokens=16k", "optim.warmup_steps=20")
    result = bench("gpt2-xl", *settings, seconds=0.5)
    assert result["parameters"] == 1_557_611_200
    assert result["peak_vram_mb"] <= 40 * 1024
    assert result["planned_mb"] == pytest.approx(result["peak_vram_mb"], rel=0.03)
    assert result["last_loss"] < result["first_loss"]
