"""Puts stoker behind `torch.compile`, `flash_attn` and `kernels`, as a script imports them.

Nothing is imported before the script asks, because scripts first set PyTorch's variables.
"""

import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import re
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

_FLASH_REPOSITORY = re.compile(r"flash[-_]att(n|ention)[-_]?(\d?)$", re.IGNORECASE)
_FLASH_MODULES = {
    "flash_attn": 2,
    "flash_attn.flash_attn_interface": 2,
    "flash_attn_interface": 3,
    "flash_attn_3": 3,
    "flash_attn_3.flash_attn_interface": 3,
}


def install(precision: str) -> None:
    changes: dict[str, Callable[[ModuleType], None]] = {
        name: functools.partial(_fill_flash_attention, version)
        for name, version in _FLASH_MODULES.items()
    }
    changes["kernels"] = _change_kernels
    changes["torch"] = functools.partial(_change_compile, precision)
    sys.meta_path.insert(0, _Finder(changes))


class _Loader(importlib.abc.Loader):
    def __init__(self, real: Any, change: Callable[[ModuleType], None]) -> None:
        self._real, self._change = real, change

    def exec_module(self, module: ModuleType) -> None:
        if self._real is not None:
            assert module.__spec__ is not None
            module.__loader__ = module.__spec__.loader = self._real
            self._real.exec_module(module)
        self._change(module)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, changes: dict[str, Callable[[ModuleType], None]]) -> None:
        self._changes = changes

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._changes:
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec = None if name in _FLASH_MODULES else next(filter(None, others), None)
        if spec is None and name == "torch":
            return None
        spec = spec or importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec.loader = _Loader(spec.loader, self._changes[name])
        return spec


def _fill_flash_attention(version: int, module: ModuleType) -> None:
    ours = importlib.import_module("stoker.launcher.flash_attention")
    names = ["flash_attn_with_kvcache"] + [
        "flash_attn_qkvpacked_func",
        "flash_attn_kvpacked_func",
    ] * (version == 2)
    vars(module).update(
        {name: getattr(ours, name) for name in names},
        flash_attn_func=ours.flash_attn_func if version == 2 else ours.flash_attn_3_func,
        flash_attn_interface=module,
        __version__="0",  # too old for libraries that would ask for the rest of the package
    )


def _change_kernels(module: ModuleType) -> None:
    def flash_attention(repository: str) -> ModuleType | None:
        found = _FLASH_REPOSITORY.search(repository)
        return (
            importlib.import_module("flash_attn_interface" if found[2] == "3" else "flash_attn")
            if found
            else None
        )

    real_get, real_has = vars(module).get("get_kernel"), vars(module).get("has_kernel")

    def get_kernel(repo_id: str, *args: Any, **kwargs: Any) -> Any:
        if ours := flash_attention(repo_id):
            return ours
        if real_get is None:
            raise ImportError(
                f"{repo_id} needs the Python library kernels; run `pip install kernels`"
            )
        return real_get(repo_id, *args, **kwargs)

    def has_kernel(repo_id: str, *args: Any, **kwargs: Any) -> bool:
        return bool(flash_attention(repo_id) or (real_has and real_has(repo_id, *args, **kwargs)))

    vars(module).update(get_kernel=get_kernel, has_kernel=has_kernel)
    vars(module).setdefault("__version__", "0")


def _change_compile(precision: str, torch: Any) -> None:
    real = torch.compile

    @functools.wraps(real)
    def compile(model: Any = None, **options: Any) -> Any:
        if model is None:
            return functools.partial(compile, **options)
        owner = getattr(model, "__self__", model)
        is_model = isinstance(owner, torch.nn.Module) or getattr(model, "__name__", "") == "forward"
        if not is_model or callable(options.get("backend")) or options.get("backend") == "stoker":
            return real(model, **options)
        ours = importlib.import_module("stoker.capture.backend")
        torch._dynamo.config.load_config(ours.DYNAMO_SETTINGS)
        kept = {
            name: options[name] for name in ("fullgraph", "dynamic", "disable") if name in options
        }
        return real(model, backend=ours.Backend(precision), **kept)

    torch.compile = compile
