"""How quickstart chooses a toolkit, with mocks of nvidia-smi, nvcc, pip, CMake and the trainer."""

import shutil
import subprocess
from pathlib import Path

import pytest

from conftest import ROOT

UTILITIES = (
    "bash cat chmod cp dirname env grep ln mkdir mktemp mv nproc realpath rm sort tail touch"
)

# Beside it are the files `release` and, if it cannot compile, `fault`.
NVCC = r"""
home=$(dirname "$0")/..
if [[ $1 == --version ]]; then
  echo "Cuda compilation tools, release $(cat "$home/release"), V0"
elif [[ -e $home/fault ]]; then
  echo "In file included from probe.cu"; cat "$home/fault"; exit 1
else
  for word; do
    [[ $word != -l* || -e $home/lib/lib${word#-l}.so ]] || { echo "ld: cannot find $word"; exit 1; }
  done
fi
"""

# It installs a mock toolkit, which cannot compile if $CLASHING names its release.
PIP = r"""
[[ $3 == install ]] || exit 0
echo "pip ${*: -1}" >>"$LOG"
[[ -z $OFFLINE ]] || exit 1
[[ ${*: -1} =~ ==(.*)\.\* ]] && release=${BASH_REMATCH[1]}
home=${*: -2:1}/nvidia/cu13
mkdir -p "$home/bin" "$home/lib"
cp "$MOCK_NVCC" "$home/bin/nvcc"
[[ $release == *.* ]] && echo $release >"$home/release" || echo 13.9 >"$home/release"
[[ " $CLASHING " != *" $release "* ]] || echo "error: rsqrt is incompatible" >"$home/fault"
touch "$home/lib/libcudart.so.13"
[[ $* != *cublas* ]] || touch "$home/lib/libcublasLt.so.13"
[[ $* != *nvrtc* ]] || touch "$home/lib/libnvrtc.so.13"
"""

NVIDIA_SMI = r"""
[[ -n $DRIVER ]] || { echo "NVIDIA-SMI has failed"; exit 9; }
[[ $1 == *driver_version ]] && echo "$DRIVER" || printf '%s\n' $CARDS
"""

CMAKE = r"""
echo "cmake $*" >>"$LOG"
[[ $1 == --build ]] || { echo "$*" >options; exit; }
[[ -z $BUILD_FAILS ]] || ! grep -q "$BUILD_FAILS" options
"""

STOKER = r"""
echo "stoker $*" >>"$LOG"
[[ $1 != plan || -z $PLAN_ERROR ]] || { echo "$PLAN_ERROR" >&2; exit 2; }
"""


def write_program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{body}")
    path.chmod(0o755)


class Machine:
    """A checkout on a machine that has only the programs which a test gives it."""

    def __init__(self, folder):
        self.folder = folder
        self.checkout = folder / "my checkout"
        self.path = [folder / "bin"]
        shutil.copytree(ROOT / "scripts", self.checkout / "scripts")
        shutil.copy(ROOT / "quickstart", self.checkout)
        write_program(self.checkout / "scripts/install-packages", "")
        write_program(self.checkout / "build/stoker", STOKER)
        (self.checkout / "runs/quickstart").mkdir(parents=True)
        (self.checkout / "runs/quickstart/dictionary.txt.gz").touch()
        write_program(folder / "nvcc", NVCC)
        for name, body in {"python3": PIP, "nvidia-smi": NVIDIA_SMI, "cmake": CMAKE}.items():
            write_program(folder / "bin" / name, body)
        for name in UTILITIES.split():
            (folder / "bin" / name).symlink_to(shutil.which(name))

    def add_toolkit(self, release, fault=None, libraries=("cublasLt", "nvrtc"), on_path=True):
        home = self.folder / f"cuda-{release}"
        write_program(home / "bin/nvcc", NVCC)
        (home / "release").write_text(release)
        if fault:
            (home / "fault").write_text(fault)
        (home / "lib").mkdir()
        for name in libraries:
            (home / f"lib/lib{name}.so").touch()
        if on_path:
            self.path.append(home / "bin")
        return home / "bin/nvcc"

    def installed(self, release):
        return self.checkout / f"build/cuda/cuda-{release}/nvidia/cu13/bin/nvcc"

    def quickstart(self, status=0, **variables):
        log = self.folder / "log"
        log.write_text("")
        environment = {
            "PATH": ":".join(map(str, self.path)),
            "CUDA_HOME": self.folder / "cuda",
            "MOCK_NVCC": self.folder / "nvcc",
            "LOG": log,
            "DRIVER": "580.65.06",
            "CARDS": "9.0",
        } | variables
        result = subprocess.run(
            [self.checkout / "quickstart"], env=environment, capture_output=True, text=True
        )
        assert result.returncode == status, result.stderr
        self.said = result.stderr
        self.log = log.read_text()
        self.downloads = [line for line in self.log.splitlines() if line.startswith("pip ")]

    def assert_trained_on_gpu_with(self, nvcc):
        options = (self.checkout / "options").read_text()
        assert options.endswith(f"-DSTOKER_CUDA=ON -DCMAKE_CUDA_COMPILER={nvcc}\n")
        assert "stoker train autoresearch" in self.log
        assert "CPU" not in self.said

    def assert_built_for_cpu_because(self, cause):
        assert (self.checkout / "options").read_text().endswith("-DSTOKER_CUDA=OFF\n")
        assert "stoker train tiny train.device=cpu" in self.log
        assert cause in self.said
        assert "Building for the CPU" in self.said


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize(
    ("release", "driver"), [("12.4", "525.60"), ("12.9", "590.44"), ("13.0", "580.65")]
)
def test_a_toolkit_that_works_is_used(machine, release, driver):
    nvcc = machine.add_toolkit(release)
    machine.quickstart(DRIVER=driver)
    machine.assert_trained_on_gpu_with(nvcc)
    assert machine.downloads == []


@pytest.mark.parametrize(
    ("toolkit", "cards", "reason"),
    [
        ({"release": "11.5"}, "9.0", "12.4 or later"),
        ({"release": "12.0"}, "9.0", "12.4 or later"),
        ({"release": "unknown"}, "9.0", "does not run"),
        ({"release": "12.6"}, "8.9 12.0", "12.8 or later"),
        ({"release": "12.8", "fault": "error: cospi is incompatible"}, "9.0", "cospi"),
        ({"release": "12.4", "fault": "#error -- unsupported GNU version!"}, "9.0", "GNU version"),
        ({"release": "13.0", "libraries": ["cublasLt"]}, "9.0", "-lnvrtc"),
    ],
)
def test_a_toolkit_that_will_not_do_is_named_and_replaced(machine, toolkit, cards, reason):
    nvcc = machine.add_toolkit(**toolkit)
    machine.quickstart(CARDS=cards)
    machine.assert_trained_on_gpu_with(machine.installed("13.0"))
    (line,) = [line for line in machine.said.splitlines() if str(nvcc) in line]
    assert reason in line


def test_a_toolkit_too_new_for_the_driver_gives_way_to_an_older_one(machine):
    machine.add_toolkit("13.0")
    older = machine.add_toolkit("12.8", on_path=False)
    machine.quickstart(DRIVER="570.86")
    machine.assert_trained_on_gpu_with(older)
    assert "needs driver 580" in machine.said


def test_a_link_to_nvcc_leads_to_its_toolkit(machine):
    nvcc = machine.add_toolkit("13.0", on_path=False)
    (machine.folder / "bin/nvcc").symlink_to(nvcc)
    machine.quickstart(CUDA_HOME=machine.folder / "nowhere")
    machine.assert_trained_on_gpu_with(nvcc)


@pytest.mark.parametrize(("clashing", "chosen"), [("13.0", "13.2"), ("13.0 13.2", "13")])
def test_a_newer_c_library_gets_a_newer_toolkit_once(machine, clashing, chosen):
    machine.quickstart(CLASHING=clashing)
    machine.assert_trained_on_gpu_with(machine.installed(chosen))
    (libraries,) = [line for line in machine.downloads if "cublas" in line]
    assert libraries.endswith(f"nvrtc]=={chosen}.*")
    assert [path.name for path in machine.checkout.glob("build/cuda/*")] == [f"cuda-{chosen}"]

    machine.quickstart(CLASHING=clashing)
    machine.assert_trained_on_gpu_with(machine.installed(chosen))
    assert machine.downloads == []


def test_an_installed_toolkit_that_lost_a_library_is_installed_again(machine):
    machine.quickstart()
    library = machine.installed("13.0").parents[1] / "lib/libnvrtc.so.13"
    library.unlink()
    machine.quickstart()
    machine.assert_trained_on_gpu_with(machine.installed("13.0"))
    assert library.exists()


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"DRIVER": ""}, "no GPU with a working driver"),
        ({"DRIVER": "470.256.02"}, "too old"),
        ({"DRIVER": "550.54"}, "needs a CUDA 12 toolkit"),
        ({"CARDS": "7.5"}, "no bf16"),
        ({"CLASHING": "13.0 13.2 13"}, "rsqrt is incompatible"),
        ({"OFFLINE": "yes"}, "pip could not install"),
        ({"BUILD_FAILS": "CUDA=ON"}, "fix the cause above"),
    ],
)
def test_without_a_way_to_the_gpu_it_says_why_and_trains_on_the_cpu(machine, variables, cause):
    machine.quickstart(**variables)
    machine.assert_built_for_cpu_because(cause)
    assert list(machine.checkout.glob("build/cuda/trial*")) == []


def test_a_machine_without_nvidia_smi_trains_on_the_cpu(machine):
    (machine.folder / "bin/nvidia-smi").unlink()
    machine.add_toolkit("13.0")
    machine.quickstart()
    machine.assert_built_for_cpu_because("no GPU")


def test_a_gpu_that_the_trainer_refuses_is_explained(machine):
    machine.quickstart(PLAN_ERROR="the card is full")
    assert "the card is full" in machine.said
    assert "stoker train tiny train.device=cpu" in machine.log


def test_it_stops_when_the_cpu_build_fails_too(machine):
    machine.quickstart(status=1, BUILD_FAILS="STOKER_CUDA")
    assert "stoker train" not in machine.log


def test_the_real_toolkit_passes_until_the_c_library_clashes_with_it(stoker, tmp_path):
    nvcc = Path("/usr/local/cuda/bin/nvcc")
    if "built for the CPU only" in stoker("doctor").stdout or not nvcc.exists():
        pytest.skip("no toolkit is known to work here")
    command = [ROOT / "scripts/check-cuda", nvcc]
    assert float(subprocess.check_output([*command, "cublasLt", "nvrtc"])) >= 12.4

    (tmp_path / "math.h").write_text('#include_next <math.h>\nextern "C" int rsqrt(double);\n')
    command = ["env", f"CPATH={tmp_path}", *command]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "cannot build a small program" in result.stdout
