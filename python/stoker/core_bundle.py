"""The prompts of CORE, from a copy of nanochat's evaluation bundle.

nanochat orders the questions and picks their examples with Python's `random`, so the same prompts
can be made only here. src/formats/core_tasks.cpp reads what this prints.
"""

import csv
import io
import json
import random
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import yaml

from stoker.errors import InputError

_ORDER_SEED = 1337
_EXAMPLES_SEED = 1234
_FIELDS: dict[str, dict[str, type]] = {
    "multiple_choice": {"query": str, "choices": list, "gold": int},
    "schema": {"context_options": list, "continuation": str, "gold": int},
    "language_modeling": {"context": str, "continuation": str},
}


@dataclass(frozen=True)
class _Task:
    label: str
    kind: str
    file: str
    examples: int
    delimiter: str


@dataclass(frozen=True)
class _Question:
    texts: list[str]  # each candidate, written out in full
    right: int
    opening: str  # of a text that is to be completed


def read_bundle(source: str, most_questions: int) -> Iterator[str]:
    """A line of JSON for each task, each followed by a line for each of its questions."""
    bundle = _open(Path(source))
    baselines = _read_baselines(bundle / "eval_meta_data.csv")
    for task in _read_tasks(bundle / "core.yaml"):
        file = bundle / "eval_data" / task.file
        questions = _read_questions(file, task)
        random.Random(_ORDER_SEED).shuffle(questions)
        questions = questions[: most_questions or None]
        if len(questions) <= task.examples:
            cut = "raise eval.core_questions" if len(questions) == most_questions else "add more"
            raise InputError(
                f"{file} gives {len(questions)} questions, and each needs {task.examples} others "
                f"as its examples; {cut}"
            )
        chance = _chance_of(task, baselines, source)
        yield json.dumps({"task": task.label, "kind": task.kind, "chance": chance})
        for number, question in enumerate(questions):
            start = _examples_before(number, questions, task.examples)
            prompts = [start + text for text in question.texts]
            if task.kind == "language_modeling":
                prompts.append((start + question.opening).strip())
            yield json.dumps({"prompts": prompts, "right": question.right})


def _examples_before(number: int, questions: list[_Question], count: int) -> str:
    others = random.Random(_EXAMPLES_SEED + number).sample(range(len(questions) - 1), count)
    examples = (questions[other + (other >= number)] for other in others)
    return "".join(example.texts[example.right] + "\n\n" for example in examples)


def _open(path: Path) -> Traversable:
    top: Traversable = path.parent if path.name == "core.yaml" else path
    if zipfile.is_zipfile(path):
        top = zipfile.Path(path)
    for folder in (top, top / "eval_bundle"):
        if (folder / "core.yaml").is_file():
            return folder
    raise InputError(f"{path} holds no core.yaml; give nanochat's eval_bundle, or its zip file")


def _read(file: Traversable) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {file} ({error}); copy the bundle again") from error


def _read_tasks(file: Traversable) -> list[_Task]:
    try:
        tasks = [
            _Task(
                str(entry["label"]),
                str(entry["icl_task_type"]),
                str(entry["dataset_uri"]),
                max(int(entry["num_fewshot"][0]), 0),
                str(entry.get("continuation_delimiter", " ")),
            )
            for entry in yaml.safe_load(_read(file))["icl_tasks"]
        ]
    except (yaml.YAMLError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{file} is damaged ({error}); it needs a list `icl_tasks`, each with a label, an "
            "icl_task_type, a dataset_uri and a list num_fewshot"
        ) from error
    if not tasks:
        raise InputError(f"{file} lists no tasks; copy the bundle again")
    for task in tasks:
        if task.kind not in _FIELDS:
            raise InputError(
                f"{file}: {task.label} has the type '{task.kind}'; use {', '.join(_FIELDS)}"
            )
    # As in nanochat, the last task with a label stands for all that have it.
    return list({task.label: task for task in tasks}.values())


def _read_baselines(file: Traversable) -> dict[str | None, str | None]:
    rows = csv.DictReader(io.StringIO(_read(file)))
    return {row.get("Eval Task"): row.get("Random baseline") for row in rows}


def _chance_of(task: _Task, baselines: dict[str | None, str | None], source: str) -> float:
    try:
        percent = float(baselines.get(task.label) or "")
    except ValueError:
        percent = -1
    if not 0 <= percent < 100:
        raise InputError(
            f"eval_meta_data.csv in {source} needs a row whose 'Eval Task' is {task.label}, and "
            "whose 'Random baseline' is a percentage under 100"
        )
    return percent / 100


def _read_questions(file: Traversable, task: _Task) -> list[_Question]:
    questions = []
    for number, line in enumerate(_read(file).split("\n"), 1):
        try:
            if line.strip():
                questions.append(_question(json.loads(line), task))
        except ValueError as error:
            raise InputError(f"{file}, line {number}: {error}; correct or remove it") from error
    return questions


def _question(record: Any, task: _Task) -> _Question:
    for name, kind in _FIELDS[task.kind].items():
        value = record.get(name) if isinstance(record, dict) else None
        if value is None or (kind is not str and not isinstance(value, kind)):
            raise ValueError(f"a {task.kind} question needs '{name}' ({kind.__name__})")
    if task.kind == "language_modeling":
        opening = str(record["context"]).strip() + task.delimiter
        return _Question([f"{opening}{record['continuation']}"], 0, opening)
    if task.kind == "schema":
        pairs = [(context, record["continuation"]) for context in record["context_options"]]
    else:
        pairs = [(record["query"], choice) for choice in record["choices"]]
    if not 0 <= record["gold"] < len(pairs):
        raise ValueError(f"'gold' is {record['gold']}, and there are {len(pairs)} candidates")
    return _Question([f"{start}{task.delimiter}{end}" for start, end in pairs], record["gold"], "")
