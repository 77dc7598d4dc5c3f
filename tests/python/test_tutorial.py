"""Runs the commands of docs/tutorial.md."""

import os
import re
import subprocess

from transformers import AutoModelForCausalLM, AutoTokenizer

from conftest import ROOT
from published_models import greedy

QUESTION, ANSWER = "What does a stoker do?", "A stoker feeds the furnace."


def test_the_tutorial_ends_in_a_model_that_chats(stoker, prose, tmp_path):
    # Fixed texts stand in for the two folders, so that no edit elsewhere changes the outcome.
    code = "".join(f"int {word}(int n) {{ return {n}; }}\n" for n, word in enumerate(prose.split()))
    for folder, text in {"docs": prose, "src": code[:100_000]}.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.txt").write_text(text)
    page = (ROOT / "docs" / "tutorial.md").read_text()
    commands = re.findall(r"^```sh\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    script = 'stoker() { "$binary" "$@"; }\n' + "".join(commands)
    environment = os.environ | {"binary": str(stoker.binary)}
    output = subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, env=environment)
    assert output.decode().splitlines()[-1] == ANSWER

    exported = tmp_path / "runs" / "tutorial" / "model"
    tokenizer = AutoTokenizer.from_pretrained(exported)
    messages = [{"role": "user", "content": QUESTION}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    model = AutoModelForCausalLM.from_pretrained(exported)
    assert tokenizer.decode(greedy(model, ids, 40)) == ANSWER + "<|end|>"
