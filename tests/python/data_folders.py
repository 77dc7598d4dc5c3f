import json

import numpy as np


def write_records(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def write_conversations(path, conversations):
    path.write_text("".join(json.dumps({"messages": turns}) + "\n" for turns in conversations))
    return path


def read_conversations(folder, split):
    """The ids of each, and its labels as transformers takes them."""
    shard = folder / f"{split}_000000.bin"
    assert np.fromfile(shard, "<i4", 2).tolist() == [20240801, 1001]
    tokens = np.fromfile(shard, "<i4", offset=1024)
    ids = tokens % (1 << 29)
    labels = np.where(tokens & (1 << 30), -100, ids)
    starts = np.flatnonzero(tokens & (1 << 29))[1:]
    parts = zip(np.split(ids, starts), np.split(labels, starts), strict=True)
    return [(ids.tolist(), labels.tolist()) for ids, labels in parts]


def read_ids(folder, split):
    parts = [np.zeros(0, "<u2")]
    for path in sorted(folder.glob(f"*{split}*.bin")):
        magic, version, count = np.fromfile(path, "<i4", 3)
        dtype = {(20240520, 1): "<u2", (20240801, 7): "<u4"}[magic, version]
        parts.append(np.fromfile(path, dtype, offset=1024))
        assert len(parts[-1]) == count
    return np.concatenate(parts)


def documents_in(folder):
    """The texts of both splits, in a folder whose tokens are bytes."""
    ids = np.concatenate([read_ids(folder, "train"), read_ids(folder, "val")])
    before_first, *documents = np.split(ids, np.flatnonzero(ids == 256))
    assert len(before_first) == 0
    return [document[1:].astype(np.uint8).tobytes().decode() for document in documents]


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
