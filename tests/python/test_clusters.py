"""Launches as clusters really make them, with Slurm's variables and the hosts' names made up."""

import os
import pty
import shlex
import subprocess

import pytest

from experiments import SMALL_ARGUMENTS
from ranks import as_hosts, free_port, started
from runs import read_summary
from test_sweep import rows_of, write_sweep


def slurm_task(number, **more):
    """What srun sets for one of two tasks on this host, after `srun --pty` or within its shell."""
    task = {"SLURM_PROCID": number, "SLURM_LOCALID": number, "SLURM_STEP_NUM_TASKS": 2}
    step = {"SLURM_STEP_NUM_NODES": 1, "SLURM_JOB_ID": os.getpid(), "SLURM_PTY_PORT": 1}
    variables = task | step | {"STOKER_RANK_TIMEOUT": 30, "OMP_NUM_THREADS": 1} | more
    return {name: str(value) for name, value in variables.items()}


@pytest.fixture
def train(prose_shards, tmp_path):
    paths = ("--data", prose_shards, "--out", tmp_path / "run")
    return ("train", *paths, *SMALL_ARGUMENTS, "train.steps=2")


def start_task(script, env, on_terminal):
    """Runs a shell as Slurm runs a task. With `set -m` it starts commands as a prompt does."""
    master, slave = pty.openpty()
    script = f"export SLURM_TASK_PID=$$; {script}; exit $?"
    if on_terminal:  # the first terminal that a session's leader opens becomes its own
        script = f"exec 0<>{os.ttyname(slave)} 2>&0; {script}"
    try:
        command = ["bash", "-c", script]
        return subprocess.call(command, env=os.environ | env, start_new_session=True, timeout=100)
    finally:
        os.close(master)
        os.close(slave)


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_command_typed_in_a_slurm_shell_waits_for_no_other_task(stoker, train, tmp_path, gpus):
    command = shlex.join(stoker.command(*train, "--gpus", gpus))
    assert start_task(f"set -m; {command}", slurm_task(0), on_terminal=True) == 0
    assert read_summary(tmp_path / "run").get("ranks", 1) == gpus


def test_the_shell_of_salloc_waits_for_no_other_task(stoker, train):
    env = slurm_task(0, SLURM_STEP_ID=0xFFFFFFFA, SLURM_PTY_PORT="")
    assert "interactive Slurm shell" in stoker(*train, env=env).stderr


@pytest.mark.parametrize(
    ("prefix", "on_terminal"),
    [("", True), ("timeout 90", False)],
    ids=["srun --pty SCRIPT", "srun SCRIPT from such a shell"],
)
def test_tasks_that_are_scripts_still_meet(stoker, train, tmp_path, prefix, on_terminal):
    with started(stoker, [(train, slurm_task(1))]):
        script = f"{prefix} {shlex.join(stoker.command(*train))}"
        assert start_task(script, slurm_task(0), on_terminal) == 0
    assert read_summary(tmp_path / "run")["ranks"] == 2


def test_a_sweeps_trials_are_not_ranks_of_its_own_launch(stoker, prose_shards, tmp_path):
    file = write_sweep(tmp_path, prose_shards, "train.steps = 1\n[noise]\nseeds = 2")
    env = slurm_task(0, SLURM_PTY_PORT="", STOKER_RANK_TIMEOUT=1)
    stoker("sweep", file, "--out", tmp_path / "out", env=env)
    assert [row["status"] for row in rows_of(tmp_path / "out")] == ["keep"]


# Another process makes each folder named "raced" just after this one has found it missing.
RIVAL = """
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
int stat(const char* path, struct stat* status) {
  const int result = fstatat(AT_FDCWD, path, status, 0), error = errno;
  const char* name = strrchr(path, '/');
  if (result != 0 && name && strcmp(name, "/raced") == 0) mkdir(path, 0777);
  errno = error;
  return result;
}
"""


def test_a_folder_that_another_process_has_just_made_is_used(stoker, train, prose_shards, tmp_path):
    rival = tmp_path / "rival.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-o", rival, "-"], input=RIVAL, text=True, check=True
    )
    env = {"LD_PRELOAD": str(rival), "STOKER_CACHE": str(tmp_path / "raced")}
    paths = ("--data", prose_shards.parent / "prose.txt", "--out", tmp_path / "runs/raced/a")
    (tmp_path / "runs").mkdir()
    stoker("train", *paths, *train[5:], "model.vocab=300", env=env)
    assert read_summary(tmp_path / "runs/raced/a")["status"] == "done"


def test_a_long_wait_says_what_it_waits_for(stoker, train):
    with started(stoker, as_hosts(3, train)[:1]) as (leader,):
        assert "of 3 ranks, still waiting for 1, 2" in leader.stderr.readline()


@pytest.mark.parametrize(
    ("name", "elsewhere", "everywhere"),
    [("node0", "127.0.0.9", True), ("localhost", "127.0.1.1", False)],
)
def test_rank_0_is_reached_though_its_name_is_loopback_at_home(
    stoker, train, tmp_path, name, elsewhere, everywhere
):
    """In a network of the test's own, each rank has its own /etc/hosts."""
    own_network = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-ec"]
    probe = "ip link set lo up; mount --bind /etc/hosts /etc/hosts"
    if subprocess.call([*own_network, probe], stderr=subprocess.DEVNULL) != 0:
        pytest.skip("no private network; it needs user namespaces and iproute2")
    meeting = ("--hosts", 2, "--rendezvous", f"{name}:{free_port()}")
    ranks = []
    for host, address in enumerate(("127.0.1.1", elsewhere)):
        (tmp_path / f"hosts{host}").write_text(f"{address} {name}\n")
        command = shlex.join(stoker.command(*train, *meeting, "--host", host))
        script = f"mount --bind hosts{host} /etc/hosts; exec {command}"
        ranks.append(shlex.join(["unshare", "--mount", "sh", "-ec", script]))
    result = subprocess.run(
        [*own_network, f"ip link set lo up; {ranks[1]} & {ranks[0]}; wait"],
        cwd=tmp_path,
        env=os.environ | {"STOKER_RANK_TIMEOUT": "30", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert read_summary(tmp_path / "run")["ranks"] == 2
    assert ("listens on every interface" in result.stderr) == everywhere
