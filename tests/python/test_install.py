"""stoker installed outside the checkout, by pip and by CMake."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest

from conftest import ROOT, Stoker
from runs import SMALL

# With these as in the build under test, ccache has every object of the wheel already.
SHARED_OPTIONS = "CMAKE_CXX_COMPILER", "CMAKE_CXX_COMPILER_LAUNCHER", "STOKER_WERROR"

CONSUMER = """
#include <cstdio>
#include "train/setup.h"
int main() {
  using namespace stoker;
  const auto settings = Settings::from_arguments({"tiny", "model.layers=3", "train.device=cpu"});
  Runtime runtime(settings.resolve(), Purpose::evaluation);
  std::printf("%zu layers", runtime.plan().weights.layers.size());
}
"""

RESEARCHER = """
#include <cstdio>
#include "model/decoder.h"
#include "optim/rules.h"
#include "train/setup.h"
using namespace stoker;

struct Smear : Decoder {
  using Decoder::Decoder;
  Expr embed() override {
    const Expr x = Decoder::embed();
    return x + sigmoid(linear("smear", slice(x, 0, 24), 1, from_stream())) * shift(x);
  }
};

ParameterGroup signum(const Parameter&, const OptimConfig&, const ModelConfig&) {
  return {"signum", [](Update& u) {
    const Expr old = u.state("velocity");
    return u.weights - u.setting(0.003) * sign(u.set(old, 0.5 * old + u.gradient));
  }};
}

int main() {
  Config config = Settings::from_arguments({"tiny", "model.layers=1"}).resolve();
  config.model.definition = define<Smear>;
  config.optim.grouping = signum;
  const PlanRequest request{config.model, config.optim, 16, 1};
  const auto device = open_device("cpu");
  Engine engine(*device, plan_run(request, device->select_kernels(request.kernels())));
  engine.initialize(0);
  const std::vector<int32_t> tokens{3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7, 9, 3, 2};
  for (int step = 0; step < 30; ++step) {
    std::printf("%f ", engine.compute_gradients(tokens).loss);
    engine.update({});
  }
  for (const StateTensor& tensor : engine.state()) std::printf("%s ", tensor.name.c_str());
}
"""


@pytest.fixture(scope="module")
def build_options(stoker):
    cache = stoker.binary.with_name("CMakeCache.txt")
    if not cache.exists():
        pytest.skip("the binary is not in its build folder")
    return dict(re.findall(r"^(\w+):\w+=(.*)$", cache.read_text(), re.MULTILINE))


def test_a_wheel_trains_on_text_and_samples(build_options, prose, tmp_path, monkeypatch):
    if "ccache" not in build_options.get("CMAKE_CXX_COMPILER_LAUNCHER", ""):
        pytest.skip("it would compile everything again; configure with ccache as the launcher")
    for name in ("PYTHONPATH", "STOKER_BINARY", "STOKER_PYTHON"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    options = {name: build_options[name] for name in SHARED_OPTIONS} | {"STOKER_CUDA": "OFF"}
    settings = [f"--config-settings=cmake.define.{name}={value}" for name, value in options.items()]
    settings.append(f"--config-settings=build-dir={ROOT / 'build-wheel'}")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.check_call([*pip, "wheel", "--no-build-isolation", "--no-deps", *settings, ROOT])

    subprocess.check_call([sys.executable, "-m", "venv", "--without-pip", "venv"])
    python = tmp_path / "venv" / "bin" / "python"
    wheel = next(tmp_path.glob("stoker-*.whl"))
    subprocess.check_call([*pip, "--python", python, "install", "--no-deps", "--no-index", wheel])
    site = next(tmp_path.glob("venv/lib/*/site-packages"))
    (site / "numpy.pth").write_text(sysconfig.get_path("platlib"))
    assert (site / "stoker" / "py.typed").exists()

    (tmp_path / "text.txt").write_text(prose)
    stoker = Stoker(python.with_name("stoker"))
    stoker("train", *SMALL, "train.steps=20", "--data", "text.txt", "--out", "run")
    text = stoker("sample", "run", "--prompt", "Ba", "--temperature", 0).stdout
    assert len(text) > 100
    script = "import stoker; print('Ba' + stoker.sample('run', 'Ba', temperature=0))"
    assert Stoker(python)("-c", script).stdout == text
    assert "train_gpt2cu" in Stoker(python.with_name("train_gpt2cu"))("--help").stdout


def test_find_package_links_the_installed_engine(stoker, build_options, tmp_path):
    cmake, prefix = build_options["CMAKE_COMMAND"], tmp_path / "prefix"
    subprocess.check_call([cmake, "--install", stoker.binary.parent, "--prefix", prefix])
    prefix = shutil.move(prefix, tmp_path / "moved")
    assert "-pn" in Stoker(prefix / "bin" / "train_gpt2cu")("--help").stdout

    (tmp_path / "main.cpp").write_text(CONSUMER)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.22)\nproject(consumer CXX)\n"
        "find_package(stoker 0.1 REQUIRED)\nadd_executable(consumer main.cpp)\n"
        "target_link_libraries(consumer stoker::stoker)\n"
    )
    build, environment = tmp_path / "build", os.environ | {"CMAKE_PREFIX_PATH": str(prefix)}
    subprocess.check_call([cmake, "-S", tmp_path, "-B", build], env=environment)
    subprocess.check_call([cmake, "--build", build])
    assert Stoker(build / "consumer")().stdout == "3 layers"


def test_installed_headers_take_a_new_model_and_rule(stoker, build_options, tmp_path):
    cmake, prefix = build_options["CMAKE_COMMAND"], tmp_path / "prefix"
    subprocess.check_call([cmake, "--install", stoker.binary.parent, "--prefix", prefix])
    (tmp_path / "main.cpp").write_text(RESEARCHER)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.22)\nproject(idea CXX)\n"
        "find_package(stoker REQUIRED)\nadd_executable(idea main.cpp)\n"
        "target_link_libraries(idea stoker::stoker)\n"
    )
    build = tmp_path / "build"
    subprocess.check_call([cmake, "-S", tmp_path, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}"])
    subprocess.check_call([cmake, "--build", build])
    words = Stoker(build / "idea")().stdout.split()
    assert float(words[29]) < float(words[0]) / 2
    assert {"smear", "velocity.smear"} <= set(words[30:])
