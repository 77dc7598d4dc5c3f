"""The HTML report in a real browser, and TensorBoard's reader on a run's events."""

import math
import shutil
from statistics import mean, variance

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from experiments import SMALL_ARGUMENTS, SMALL_TOML, metric_lines
from stoker.errors import InputError
from stoker.report.run_charts import curve
from stoker.runs import Run, read_summary
from stoker.sweep.judge import judge
from stoker.sweep.record import load_record

MARKUP = "=<img src=x onerror=alert(1)></td><script>alert(2)</script>\t$\\frac{a}$ &amp; {{ 7*7 }}"


def train(stoker, data, run, *overrides, status=0):
    arguments = [*SMALL_ARGUMENTS, "train.steps=12", "train.dollars_per_hour=3600", *overrides]
    stoker("train", "tiny", "--data", data, "--out", run, *arguments, status=status)
    return run


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("no chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def report(stoker, browser, tmp_path):
    """Opens the report of some folders offline. It may load nothing else and log no error."""
    page = browser.new_context(offline=True).new_page()
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    path = tmp_path / "report.html"

    def open_report(*folders):
        stoker("report", *folders, "--out", path)
        page.goto(path.as_uri())
        return page

    yield open_report
    assert (requests, complaints) == ([path.as_uri()], [])


def test_runs_appear_side_by_side_with_their_differences(stoker, prose_shards, tmp_path, report):
    good = train(stoker, prose_shards, tmp_path / "<i>good", "optim.lr=0.01")
    failed = train(stoker, prose_shards, tmp_path / "failed", "train.max_loss=1", status=1)
    with (good / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 13, "lo')  # as a run that is still going leaves it
    page = report(good, failed)
    assert page.locator(".name").all_text_contents() == ["<i>good", "failed"]
    assert page.locator(".results .failed").count() == 1
    assert f"{metric_lines(good, 'val_bpb')[-1]['val_bpb']:.4f}" in page.inner_text(".results")
    assert page.locator(".differences code").all_text_contents() == ["optim.lr", "train.max_loss"]
    titles = set(page.locator("figcaption").all_text_contents())
    assert titles >= {"Loss against tokens", "Loss against time", "Throughput"}
    assert all(chart.bounding_box()["height"] > 150 for chart in page.locator("svg").all())
    assert "Cost of these runs" in page.inner_text("body")


def test_a_sweeps_description_stays_text(stoker, prose_shards, tmp_path, report):
    (tmp_path / "sweep.toml").write_text(
        f'base = "tiny"\ndata = "{prose_shards}"\nnoise.seeds = 2\n'
        f"[config]\n{SMALL_TOML}train.steps = 5\ntrain.dollars_per_hour = 1\n"
        f"[[candidate]]\ndescription = '{MARKUP}'\ntrain.seed = 0\n"
        "[[candidate]]\noptim.schedule = '<b>bold</b>'\n"
    )
    stoker("sweep", tmp_path / "sweep.toml", "--out", tmp_path / "out")
    page = report(tmp_path / "out")
    descriptions = page.locator(".description").all_text_contents()
    assert descriptions == ["baseline", MARKUP, "optim.schedule=<b>bold</b>"]
    assert page.locator("img, script, b").count() == 0
    assert page.locator(".wide figcaption").all_text_contents() == [
        "Best so far",
        "Best against cost",
    ]
    assert "noise band" in page.locator(".wide svg").first.text_content()


def test_a_sweep_is_compared_with_its_baseline_in_a_laptops_window(
    stoker, prose_shards, tmp_path, report
):
    (tmp_path / "sweep.toml").write_text(
        f'base = "tiny"\ndata = "{prose_shards}"\nnoise.seeds = 2\n[config]\n{SMALL_TOML}'
        "train.steps = 12\neval.every_steps = 4\ntrain.dollars_per_hour = 1000\n"
        "optim.kind = 'adamw'\noptim.lr = 0.001\n[[candidate]]\noptim.lr = 0.01\n"
        f"[[candidate]]\ndescription = '{'x' * 200}'\noptim.lr = 0.0001\n"
        "[[candidate]]\noptim.schedule = 'none of those that exist'\n"
    )
    stoker("sweep", tmp_path / "sweep.toml", "--out", tmp_path / "out")
    page = report(tmp_path / "out")
    baseline, gain, loss, _ = (
        each.scores for each in judge(load_record(tmp_path / "out")).verdicts
    )
    seeds = ["mean of 2 seeds", "mean of 2 seeds", "one seed", ""]
    assert page.locator(".score small").all_text_contents() == seeds
    error = math.sqrt(variance(gain) / 2 + variance(baseline) / 2)
    assert page.locator(".difference").all_text_contents()[1:3] == [
        f"{mean(gain) - mean(baseline):+.4f}± {error:.4f}",
        f"{loss[0] - mean(baseline):+.4f}± {math.sqrt(1.5 * variance(baseline)):.4f}",
    ]
    titles = set(page.locator("figcaption").all_text_contents())
    assert titles >= {"Validation", "Difference from the baseline"}
    assert "for a curve" not in page.inner_text("body")
    for width in (1366, 1280, 1024):
        page.set_viewport_size({"width": width, "height": 720})
        for box in page.locator("html, .table").all():
            assert box.evaluate("box => box.scrollWidth <= box.clientWidth"), width


def test_a_folder_that_is_no_run_is_refused(stoker, tmp_path):
    message = stoker.refuses("report", tmp_path, "--out", tmp_path / "report.html")
    assert f"{tmp_path} is neither a run nor a sweep" in message


def test_a_report_replaces_only_a_report_and_is_no_training_text(stoker, prose_shards, tmp_path):
    stoker(
        "train",
        *SMALL_ARGUMENTS,
        "train.steps=2",
        "--data",
        prose_shards,
        "--out",
        tmp_path / "run",
    )
    page = tmp_path / "page.html"
    stoker("report", tmp_path / "run", "--out", page)
    stoker("report", tmp_path / "run", "--out", page)
    (tmp_path / "theirs.html").write_text("<p>mine</p>" * 20)
    assert "not a report" in stoker.refuses(
        "report", tmp_path / "run", "--out", tmp_path / "theirs.html"
    )
    log = stoker("prepare", tmp_path, "--out", tmp_path / "data", "--tokenizer", "bytes").stderr
    assert "theirs.html" in log and "page.html" not in log


def test_a_long_curve_is_averaged_and_unknown_values_are_left_out():
    lines = [{"step": step, "tokens": 10 * step, "loss": step % 2} for step in range(1, 801)]
    lines += [
        {"step": 800, "tokens": 8000, "val_loss": 3.0},
        {"step": 801, "tokens": 8010, "loss": None},
    ]
    run = Run("run", {}, {}, lines)
    loss, validation = curve(run, "tokens", "loss"), curve(run, "tokens", "val_loss")
    assert (loss.x[0], loss.x[-1], list(loss.y)) == (15, 7995, [0.5] * 400)
    assert (list(validation.x), list(validation.y)) == ([8000], [3.0])


def test_a_summary_of_another_format_is_refused(tmp_path):
    (tmp_path / "summary.json").write_text('{"format": 2, "val_bpb": 1.0}')
    with pytest.raises(InputError, match="has format 2"):
        read_summary(tmp_path)


def test_tensorboard_reads_each_step_once_after_a_resume(stoker, prose_shards, tmp_path):
    run, options = tmp_path / "run", ["train.tensorboard=true", "checkpoint.every_steps=5"]
    train(stoker, prose_shards, run, *options, "checkpoint.keep=9")
    # Going back to the first checkpoint is what a kill before the second would have caused.
    for path in [*sorted((run / "checkpoints").iterdir())[1:], run / "summary.json"]:
        path.unlink()
    (run / "model.safetensors").unlink()
    train(stoker, prose_shards, run, *options)
    assert len(list((run / "tensorboard").iterdir())) == 2
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    for key in ("loss", "lr", "val_bpb"):
        lines = metric_lines(run, key)
        assert [event.step for event in events.Scalars(key)] == [line["step"] for line in lines]
        values = [event.value for event in events.Scalars(key)]
        assert values == pytest.approx([line[key] for line in lines], rel=1e-5)
