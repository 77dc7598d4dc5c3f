import json

import pytest

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def doctor(stoker, *arguments, **options):
    return json.loads(stoker("doctor", "--json", *arguments, **options).stdout)


def test_without_a_card_it_says_why_and_names_the_cpu(stoker):
    report = doctor(stoker, env=NO_GPU)
    assert report["gpus"] == []
    assert "train.device=cpu" in report["driver"]["problem"]
    assert report["driver"]["problem"] in stoker("doctor", env=NO_GPU).stdout


def test_a_card_without_bf16_is_pointed_to_the_cpu(stoker):
    (card,) = doctor(stoker, "--gpu", "t4")["gpus"]
    assert card["attention"] is None
    assert "bf16" in card["problem"]
    assert "train.device=cpu" in card["problem"]


@pytest.mark.parametrize("name", ["a100", "L40S", "rtx4090", "h100", "b200", "RTX PRO 6000"])
def test_a_named_card_gets_a_kernel_of_this_build_or_a_refusal(stoker, name):
    report = doctor(stoker, "--gpu", name)
    (card,) = report["gpus"]
    assert not card["tried"]
    if card["problem"] is None:
        assert card["attention"] in report["build"]["attention"]
        assert all(kernel["works"] == (kernel["reason"] is None) for kernel in card["kernels"])
    else:
        assert "80-ptx" not in report["build"]["architectures"]
        assert "build again" in card["problem"].lower()


def nvrtc_of(report):
    (library,) = [library for library in report["libraries"] if library["name"] == "NVRTC"]
    return library


def test_it_compiles_a_kernel_and_names_the_cache(stoker, tmp_path):
    cache = {"STOKER_CACHE": str(tmp_path)}
    report = doctor(stoker, "--gpu", "l40s", env=cache)
    nvrtc = nvrtc_of(report)
    if nvrtc["problem"] and "pip install" in nvrtc["problem"]:
        pytest.skip(nvrtc["problem"])
    assert nvrtc["target"] == "sm_89"
    assert report["kernel_cache"] == {"folder": str(tmp_path / "kernels"), "writable": True}
    (entry,) = (tmp_path / "kernels").iterdir()
    assert b"\x7fELF" in entry.read_bytes()

    printed = stoker("doctor", env=NO_GPU | cache).stdout
    assert f"{nvrtc['version']} at {nvrtc['path']}; compiles for sm_80" in printed
    assert f"{tmp_path / 'kernels'}\n" in printed
    assert "cannot be written" in stoker("doctor", env=NO_GPU | {"STOKER_CACHE": str(entry)}).stdout


@pytest.mark.parametrize("contents", [None, "", "not a library"])
def test_a_missing_or_broken_nvrtc_comes_with_how_to_install_it(stoker, tmp_path, contents):
    library = tmp_path / "libnvrtc.so.13"
    if contents is not None:
        library.write_text(contents)
    nvrtc = nvrtc_of(doctor(stoker, env=NO_GPU | {"STOKER_NVRTC": str(library)}))
    assert nvrtc["version"] is None
    assert str(library) in nvrtc["problem"]
    assert "pip install nvidia-cuda-nvrtc" in nvrtc["problem"]


def test_an_unknown_card_is_refused_with_the_known_ones(stoker):
    assert "L40S" in stoker.refuses("doctor", "--gpu", "abacus")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((), "needs a GPU"), (("--seconds", "0"), "--seconds"), (("--kernel", "flash"), "portable")],
)
def test_bench_attention_refuses_clearly(stoker, arguments, message):
    assert message in stoker.refuses("bench", "attention", *arguments, env=NO_GPU)


def test_bench_attention_times_every_working_kernel(stoker):
    cards = doctor(stoker)["gpus"]
    if not cards or cards[0]["problem"]:
        pytest.skip("no usable GPU")
    output = stoker("bench", "attention", "--json", "--shape", "gpt2", "--seconds", "0.01").stdout
    rows = [json.loads(line) for line in output.splitlines()]
    assert [row["kernel"] for row in rows] == [k["name"] for k in cards[0]["kernels"] if k["works"]]
    assert all(row["shape"] == "gpt2" for row in rows)
    assert all(0 < row["forward_ms"] < row["backward_ms"] for row in rows)


def test_full_writes_one_file_with_each_trial(stoker, tmp_path):
    path = tmp_path / "new folder" / "report.json"
    assert str(path) in stoker("doctor", "--full", "--out", path, env=NO_GPU).stderr
    report = json.loads(path.read_text())
    assert report.items() >= (doctor(stoker, env=NO_GPU) | {"build": report["build"]}).items()
    (trial,) = report["trials"]
    assert trial["command"].startswith("stoker bench step tiny")
    assert trial["problem"] is None
    assert trial["results"][0]["step_ms"] > 0
    assert [each.name for each in path.parent.iterdir()] == [path.name]


def test_full_replaces_no_other_file_and_needs_the_real_card(stoker, tmp_path):
    path = tmp_path / "notes.json"
    path.write_text('{"mine": 1}')
    assert "--out" in stoker("doctor", "--full", "--out", path, status=2).stderr
    assert path.read_text() == '{"mine": 1}'
    assert "leave out --gpu" in stoker("doctor", "--full", "--gpu", "l4", status=2).stderr
    assert "--out is empty" in stoker("doctor", "--full", "--out", "", status=2).stderr
    no_folder = NO_GPU | {"TMPDIR": str(tmp_path / "missing")}
    failure = stoker("doctor", "--full", "--out", tmp_path / "new", env=no_folder, status=1)
    assert "set TMPDIR" in failure.stderr
    assert "add --full" in stoker("doctor", "--out", path, status=2).stderr
