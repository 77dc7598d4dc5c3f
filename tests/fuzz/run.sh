#!/usr/bin/env bash
# Builds the libFuzzer targets with the address and undefined-behaviour sanitizers and runs each.
#   tests/fuzz/run.sh [SECONDS [TARGET...]]
# It needs clang, and build/stoker for the first inputs. Findings are left in build/fuzz/.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
seconds=${1:-10}
targets=("${@:2}")
((${#targets[@]})) || mapfile -t targets < <(basename -s .cpp "$root"/tests/fuzz/*.cpp)
stoker=$(realpath "${STOKER_BINARY:-$root/build/stoker}")
work=$root/build/fuzz

cmake -S "$root/tests/fuzz/project" -B "$work" -DCMAKE_CXX_COMPILER="${CXX:-clang++}" >/dev/null
cmake --build "$work" --parallel "$(nproc)" --target "${targets[@]/#/fuzz_}"
cd "$work"

mkdir -p seeds
printf '{"id": [1, {"a": null}], "text": "It is 42 \\u00e9\\ud83d\\ude00 你好\\n"}\r\n' >seeds/a.jsonl
gzip -c seeds/a.jsonl >seeds/a.gz
zstd -qc seeds/a.jsonl >seeds/a.zst
iconv -f utf-8 -t utf-16 seeds/a.jsonl >seeds/wide.jsonl
"$stoker" prepare seeds/a.jsonl --val seeds/a.jsonl --vocab 262 --out seeds/data >/dev/null
printf 'preset = llama\n[train]\nbatch_tokens = 2**4*1k # a\nsteps = 1_0\n[optim]\nlr = "6e-4"\n' >seeds/a.toml
printf '[sources]\na = "a"\n[[stages]]\nfrom_tokens = 0\nweights = {a = "5%%"}\n' >seeds/mixture.toml
"$stoker" plan --config >seeds/whole.toml
header='{"__metadata__":{"a":"b"},"w":{"dtype":"F16","shape":[2,2],"data_offsets":[0,8]}}'
printf "\\x$(printf %x ${#header})\\0\\0\\0\\0\\0\\0\\0%s12345678" "$header" >seeds/a.safetensors
cat >seeds/small_tokenizer.json <<'JSON'
{"added_tokens": [{"id": 4, "content": "<s>", "special": true}, {"id": 5, "content": "ed"}],
 "normalizer": {"type": "NFC"},
 "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "Digits"},
  {"type": "Split", "pattern": {"Regex": "[^\\s]+|\\s*"}, "behavior": "Isolated"},
  {"type": "ByteLevel"}]},
 "post_processor": {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}}]},
 "model": {"ignore_merges": true, "vocab": {"t": 0, "e": 1, "te": 2, "tt": 3},
  "merges": ["t e", ["t", "t"]]}}
JSON
echo '{"ctx": "a b", "endings": ["c", "d e"], "label": 1}' >seeds/questions.jsonl
echo '{"weight_map": {"a": "b.safetensors"}}' >seeds/index.json
for family in gpt2 llama tiny; do
  "$stoker" train $family model.{layers=1,width=4,heads=1,context=2} train.{steps=1,device=cpu} \
    train.batch_tokens=2 --data seeds/data --out seeds/$family &>/dev/null
  "$stoker" export seeds/$family --to hf --out seeds/$family-hf 2>/dev/null
done
"$stoker" export seeds/gpt2 --to llmc --out seeds/llmc/model.bin 2>/dev/null
"$stoker" llmc -i seeds/data/val_000000.bin -j seeds/data/val_000000.bin -t 2 -x 1 -n 1 \
  -e seeds/llmc/model.bin -o seeds/llmc train.device=cpu &>/dev/null
# llm.c's evaluation file, with one question.
{
  printf '\x8a\xd8\x34\x01\1\0\0\0\1\0\0\0'
  head -c 1012 /dev/zero
  printf '\xff\xff\x12\0\0\0\0\0\1\0\1\0a\0\1\0b\0'
} >seeds/questions.bin

for target in "${targets[@]}"; do
  mkdir -p "corpus/$target"
  if ! "./fuzz_$target" -max_total_time="$seconds" -timeout=10 -artifact_prefix="$target-" \
    "corpus/$target" seeds 2>"$target.log"; then
    tail -n 40 "$target.log"
    exit 1
  fi
  echo "$target: $(tail -n 1 "$target.log")"
done
