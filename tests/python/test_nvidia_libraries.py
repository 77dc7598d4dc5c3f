"""Which copy of an NVIDIA library stoker opens, with stand-ins for the libraries and the driver."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from conftest import Stoker
from stoker.binary import share_nvidia_packages

STAND_IN = """
extern "C" {
int ncclGetVersion(int* version) { return *version = 22801, 0; }
long cublasLtGetVersion() { return 1; }
long cublasLtGetCudartVersion() { return 0; }
int cuDriverGetVersion(int* version) { return *version = DRIVER, 0; }
}
"""


def stand_in(path, driver=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    flags = ["-shared", "-fPIC", f"-DDRIVER={driver}", f"-Wl,-soname,{path.name}", "-o", path]
    subprocess.run(["c++", "-x", "c++", *flags, "-"], input=STAND_IN, text=True, check=True)
    return str(path)


@pytest.fixture
def cuda_major(stoker, monkeypatch):
    for name in ("STOKER_NVIDIA_PACKAGES", "LD_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("STOKER_BINARY", str(stoker.binary))
    version = json.loads(stoker("doctor", "--json", "--gpu", "t4").stdout)["build"]["cuda"]
    if version is None:
        pytest.skip("built without CUDA")
    return int(version.split(".")[0])


def opened(name, **variables):
    printed = Stoker(sys.executable)("-m", "stoker", "doctor", "--json", env=variables).stdout
    (library,) = [each for each in json.loads(printed)["libraries"] if each["name"] == name]
    return library["path"]


@pytest.mark.usefixtures("cuda_major")
def test_a_loaded_copy_comes_first_then_the_users_path_then_the_rest(tmp_path, monkeypatch):
    packages = tmp_path / "site [1]"
    packaged = stand_in(packages / "nvidia/nccl/lib/libnccl.so.2")
    monkeypatch.setenv("PYTHONPATH", str(packages), prepend=os.pathsep)
    in_toolkit = Path(opened("cuBLASLt")).with_name("libnccl.so.2")
    assert opened("NCCL") == (str(in_toolkit) if in_toolkit.exists() else packaged)

    chosen = stand_in(tmp_path / "chosen/libnccl.so.2")
    monkeypatch.setenv("LD_LIBRARY_PATH", f":{tmp_path / 'empty'}:{tmp_path / 'chosen'}")
    assert opened("NCCL") == chosen

    loaded = stand_in(tmp_path / "loaded/libnccl.so.2")
    assert opened("NCCL", LD_PRELOAD=loaded) == loaded


@pytest.mark.parametrize(("major", "driver"), [(12, 12080), (12, 13000), (13, 12080), (13, 13000)])
def test_a_library_is_as_new_as_the_build_and_no_newer_than_the_driver(
    cuda_major, tmp_path, major, driver
):
    library = stand_in(tmp_path / f"libcublasLt.so.{major}")
    stand_in(tmp_path / "libcuda.so.1", driver)
    suits = major == cuda_major or cuda_major < major <= driver // 1000
    assert (opened("cuBLASLt", LD_LIBRARY_PATH=str(tmp_path)) == library) == suits


def test_python_names_its_packages_but_not_the_working_folders(tmp_path, monkeypatch):
    for folder in ("nvidia", "user/nvidia", "system/nvidia", "other"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {})
    sites = [str(tmp_path / name) for name in ("user", "other", "system")]
    monkeypatch.setattr(sys, "path", ["", *sites])
    share_nvidia_packages()
    assert os.environ["STOKER_NVIDIA_PACKAGES"] == f"{sites[0]}/nvidia:{sites[2]}/nvidia"
