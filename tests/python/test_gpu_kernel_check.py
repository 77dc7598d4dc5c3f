"""The start-up check, and the choice of precision, in whole runs on a GPU."""

import json
import subprocess
from pathlib import Path

import pytest

from runs import read_steps, read_summary

pytestmark = pytest.mark.usefixtures("h100")

# With this NVRTC, each generated kernel that casts to FP8 reports no largest magnitude.
FAULTY_NVRTC = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
typedef int Create(void*, const char*, const char*, int, void*, void*);
int nvrtcCreateProgram(void* program, const char* text, const char* name, int n, void* a, void* b) {
  char* faulty;
  if (asprintf(&faulty, "#define atomicMax(to, x) atomicExch(to, 0u)\n%s", text) < 0) return 1;
  return ((Create*)dlsym(RTLD_NEXT, "nvrtcCreateProgram"))(program, faulty, name, n, a, b);
}
"""


@pytest.fixture
def faulty_nvrtc(stoker, tmp_path):
    libraries = json.loads(stoker("doctor", "--json").stdout)["libraries"]
    (real,) = [Path(each["path"]) for each in libraries if each["name"] == "NVRTC"]
    for builtins in real.parent.glob("libnvrtc-builtins.so*"):
        (tmp_path / builtins.name).symlink_to(builtins)
    faulty = tmp_path / "faulty.so"
    linking = ["-Wl,--no-as-needed", real, f"-Wl,-rpath,{real.parent}", "-ldl"]
    command = ["cc", "-shared", "-fPIC", "-o", faulty, "-xc", "-", "-xnone", *linking]
    subprocess.run(command, input=FAULTY_NVRTC, text=True, check=True)
    return {"STOKER_NVRTC": str(faulty)}


@pytest.fixture
def train(stoker, byte_shards, tmp_path):
    def train(*more, run="run", env=None):
        return stoker(
            *("train", "autoresearch", "--data", byte_shards, "--out", tmp_path / run),
            *("model.layers=2", "train.batch_tokens=65536", "train.steps=6", "eval.tokens=4096"),
            *more,
            env=env,
        ).stderr

    return train


def test_a_run_leaves_wrong_fp8_kernels_and_stays_in_bf16(train, faulty_nvrtc, tmp_path):
    log = train("--stop-at", 3, env=faulty_nvrtc)
    (fallback,) = read_summary(tmp_path / "run")["kernel_check"]["fallbacks"]
    assert fallback in log
    assert "is wrong" in fallback
    assert fallback.endswith("going on with train.precision=bf16")

    assert "kernel check" not in train()
    assert read_summary(tmp_path / "run")["precision"] == "bf16"
    steps = read_steps(tmp_path / "run")
    assert steps[5]["loss"] < steps[0]["loss"]


def test_other_cards_kernels_are_timed_once_and_never_when_deterministic(train, tmp_path):
    assert "timing a pass" in train("train.kernels=portable", run="first")
    first = read_summary(tmp_path / "first")
    assert (first["precision"] == "fp8") == (first["fp8_speedup"] >= 1.05)

    assert "timing a pass" not in train("train.kernels=portable", run="second")
    second = read_summary(tmp_path / "second")
    assert (second["fastest"], second["kernel_check"]["status"]) == (first["fastest"], "remembered")

    train("train.kernels=portable", "train.deterministic=true", run="third")
    third = read_summary(tmp_path / "third")
    assert third["precision"] == "bf16"
    assert "fp8_speedup" not in third
