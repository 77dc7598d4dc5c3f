"""Between nanochat's checkpoints and safetensors files with our names.

src/formats/nanochat.cpp is the other end.
"""

import json
import pickle
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from stoker.errors import InputError, RunError
from stoker.files import read_json_object, write_atomically

_KEYS = {
    "n_layer": "layers",
    "n_embd": "width",
    "n_head": "heads",
    "n_kv_head": "kv_heads",
    "vocab_size": "vocab",
    "sequence_len": "context",
    "window_pattern": "window_pattern",
}
_VOCAB_MULTIPLE = 64


def read_checkpoint(source: str, converted: str) -> Iterator[str]:
    """Writes the tensors to `converted`, and gives the model's settings as section.key=value."""
    path = Path(source)
    meta = _meta_of(path)
    config = read_json_object(meta).get("model_config")
    config = {"window_pattern": "L", **config} if isinstance(config, dict) else {}
    for key in _KEYS:
        kind = str if key == "window_pattern" else int
        if not isinstance(config.get(key), kind):
            raise InputError(f"{meta} lacks model_config.{key}; copy it again")

    theirs = _load(path)
    ours = {}
    for name, own_name in _names(min(config["n_layer"], len(theirs) + 1)):
        if name not in theirs:
            raise _other_model(path, f"has no tensor '{name}'")
        tensor = theirs.pop(name)
        ours[own_name] = (tensor[: config["vocab_size"]] if _is_table(own_name) else tensor).clone(
            memory_format=torch.contiguous_format
        )
    if theirs:
        raise _other_model(path, f"has an unknown tensor '{min(theirs)}'")
    try:
        save_file(ours, converted)
    except SafetensorError as error:
        raise RunError(f"cannot write {converted}: {error}") from error
    return (f"model.{own_key}={config[key]}" for key, own_key in _KEYS.items())


def write_checkpoint(converted: str, target: str, settings: str) -> None:
    """`settings` holds the model's keys, as JSON."""
    path = Path(target)
    config = {key: json.loads(settings)[own_key] for key, own_key in _KEYS.items()}
    ours = load_file(converted)
    padding = (0, 0, 0, -config["vocab_size"] % _VOCAB_MULTIPLE)
    theirs = {
        name: torch.nn.functional.pad(ours[own], padding) if _is_table(own) else ours[own].clone()
        for name, own in _names(config["n_layer"])
    }
    meta = {"step": 0, "model_config": config, "max_seq_len": config["sequence_len"]}
    partial = path.with_name(f".{path.name}.partial")
    try:
        torch.save(theirs, partial)
        write_atomically(_meta_of(path), json.dumps({**meta, "written_by": "stoker"}, indent=2))
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        raise RunError(f"cannot write {path}: {error}") from error
    finally:
        partial.unlink(missing_ok=True)


def _meta_of(path: Path) -> Path:
    return path.with_name(f"meta_{path.stem.removeprefix('model_')}.json")


def _names(layers: int) -> Iterator[tuple[str, str]]:
    """nanochat's name for each tensor, and ours."""
    yield "transformer.wte.weight", "embed"
    yield "lm_head.weight", "head"
    yield "resid_lambdas", "residual_scale"
    yield "x0_lambdas", "embed_scale"
    yield "smear_gate.weight", "smear_gate"
    yield "smear_lambda", "smear_scale"
    yield "backout_lambda", "backout_scale"
    for layer in range(layers):
        matrices = {f"attn.c_{part}": part for part in "qkv"}
        matrices |= {"attn.c_proj": "out", "mlp.c_fc": "up", "mlp.c_proj": "down"}
        if (layers - layer) % 2 == 1:
            matrices["attn.ve_gate"] = "value_gate"
            yield f"value_embeds.{layer}.weight", f"layers.{layer}.value_embed"
        for name, own_name in matrices.items():
            yield f"transformer.h.{layer}.{name}.weight", f"layers.{layer}.{own_name}"


def _is_table(own_name: str) -> bool:
    return own_name.rpartition(".")[2] in ("embed", "value_embed", "head")


def _load(path: Path) -> dict[str, torch.Tensor]:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} holds more than tensors, and loading it could run code; save the model's "
            "state_dict() alone"
        ) from error
    except (OSError, RuntimeError, EOFError, ValueError) as error:
        raise InputError(
            f"{path} is damaged, or is no file of torch.save's; copy it again"
        ) from error
    if not isinstance(state, dict) or not all(
        isinstance(tensor, torch.Tensor) and tensor.dim() > 0 for tensor in state.values()
    ):
        raise InputError(f"{path} is not a model's state_dict; give a model_STEP.pt of nanochat's")
    # torch.compile puts this before every name.
    return {str(name).removeprefix("_orig_mod."): tensor for name, tensor in state.items()}


def _other_model(path: Path, fault: str) -> InputError:
    return InputError(
        f"{path} {fault}, so it is from another version of nanochat's model; stoker reads that of "
        "its commit 92d63d4"
    )
