"""Two NCCL ranks on one GPU. To NCCL they are two hosts, joined by loopback."""

import json
import os
import sysconfig
from pathlib import Path

import pytest

from ranks import as_hosts, finish, started
from runs import checkpoints, read_steps, read_summary, read_tensors, relative_error
from test_gpu_learning import QUALITY_CHECK

pytestmark = pytest.mark.usefixtures("gpu")

ON_ONE_GPU = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_P2P_DISABLE": 1,
    "NCCL_SHM_DISABLE": 1,
    "NCCL_IB_DISABLE": 1,
    # The ranks take turns on the GPU, and each turn moves at most one buffer. Only the simple
    # protocol's can be made large.
    "NCCL_PROTO": "Simple",
    "NCCL_BUFFSIZE": 32 << 20,
    "NCCL_SOCKET_NTHREADS": 2,
    "NCCL_NSOCKS_PERTHREAD": 1,
    "NCCL_DEBUG": "WARN",
    "NCCL_DEBUG_FILE": "/dev/stderr",
    "STOKER_RANK_TIMEOUT": 30,
}
PYTORCHS_NCCL = Path(sysconfig.get_path("purelib"), "nvidia", "nccl", "lib")


def train_on_two(stoker, *arguments):
    command = ("train", *arguments, "train.device=cuda:0", "train.memory_gib=10")
    launches = as_hosts(2, command, ON_ONE_GPU)
    folders = [x for x in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if x]
    for rank, (_, env) in enumerate(launches):
        env["NCCL_HOSTID"] = f"rank{rank}"
        env["LD_LIBRARY_PATH"] = os.pathsep.join([*folders, str(PYTORCHS_NCCL)])
        # Matmuls that were timed on half a GPU must not steer other tests.
        env["STOKER_CACHE"] = Path(os.environ["STOKER_CACHE"], f"rank{rank}")
    with started(stoker, launches) as processes:
        finish(processes, timeout=600)


def overlap_ms(exchange, events):
    start, end = exchange["ts"], exchange["ts"] + exchange["dur"]
    return sum(max(0, min(end, e["ts"] + e["dur"]) - max(start, e["ts"])) for e in events) / 1000


def test_quality_with_zero(stoker, gcide, tmp_path, precision):
    trace = tmp_path / "trace.json"
    settings = ("autoresearch", *QUALITY_CHECK, "train.warmup=0.2", "checkpoint.keep=0", precision)
    train_on_two(stoker, *settings, "--data", gcide, "--out", tmp_path, "--trace", trace)
    summary = read_summary(tmp_path)
    events = json.loads(trace.read_text())["traceEvents"]
    sums = [event for event in events if event["name"] == "sum gradients"]
    backward = [event for event in events if "_backward" in event["name"] or ".d_" in event["name"]]
    overlaps = [overlap_ms(event, backward) for event in sums]
    print(summary, "backward ms during each exchange:", [round(ms, 1) for ms in overlaps])

    assert 2.19 <= summary["val_loss"] <= 2.25
    assert summary["weights_agree"]
    plan = stoker("plan", *settings, "--data", gcide, "--json", "--gpu", "h100")
    half = json.loads(plan.stdout)["memory"]["optimizer"] / 2
    assert summary["optimizer_bytes_by_rank"] == pytest.approx([half, half], rel=0.05)
    assert sum(ms > 0 for ms in overlaps) >= 3  # in each step of the trace


def test_a_sharded_checkpoint_resumes_without_zero(stoker, byte_shards, tmp_path):
    settings = (
        "tiny",
        "model.vocab=256",
        "optim.kind=muon",
        # The scales' first gradients are rounding noise, which a smaller one makes a full step.
        "optim.epsilon=1e-5",
        "train.steps=6",
        "--data",
        byte_shards,
    )
    two, one = tmp_path / "two", tmp_path / "one"
    train_on_two(stoker, *settings, "--out", two, "--stop-at", 3)
    train_on_two(stoker, *settings, "--out", two, "train.zero=0")
    stoker("train", *settings, "--out", one, "train.device=cuda")
    ours, truth = ([step["loss"] for step in read_steps(run)] for run in (two, one))
    print(ours, truth)
    assert ours == pytest.approx(truth, abs=2e-2)
    assert read_summary(two)["weights_agree"]
    ours, truth = (read_tensors(checkpoints(run)[-1]) for run in (two, one))
    assert all(relative_error(ours[x], truth[x]) < 0.1 for x in ("adam_v.embed", "adam_v.head"))
