"""python peer.py FILE: the same job with datasets and datasketch, on two processes.

Like ours: shingles of five words or Chinese characters of the answer, 128 values per sketch, threshold 0.8.
"""

import json
import re
import string
import sys
import tempfile
import time

import datasets
import numpy as np
from datasketch import LeanMinHash, MinHash, MinHashLSH

SHINGLE_SIZE = 5
PERMUTATION_COUNT = 128
THRESHOLD = 0.8
TOKEN = re.compile(r"[\u4e00-\u9fff]|[^\W\u4e00-\u9fff]+")
NO_PUNCTUATION = bytes.maketrans(string.punctuation.encode(), b" " * len(string.punctuation))
# Shingles arrive hashed, which is several times faster than datasketch's SHA-1 of joined words.
EMPTY_SKETCH = MinHash(num_perm=PERMUTATION_COUNT, hashfunc=int)


def tokenize(text: str) -> list:
    text = text.lower()
    return text.encode().translate(NO_PUNCTUATION).split() if text.isascii() else TOKEN.findall(text)


def compute_sketch(text: str) -> np.ndarray:
    tokens = tokenize(text)
    hashes = np.fromiter(map(hash, tokens), np.int64, len(tokens)).astype(np.uint32)
    shingle_count = max(len(tokens) - SHINGLE_SIZE + 1, 1)
    shingles = hashes[:shingle_count]
    for offset in range(1, min(SHINGLE_SIZE, len(tokens))):
        shingles = shingles * np.uint32(0x9E3779B1) + hashes[offset : offset + shingle_count]
    sketch = EMPTY_SKETCH.copy()
    sketch.update_batch(shingles.tolist())
    return sketch.hashvalues


def sketch_batch(answers: list[str]) -> dict[str, list[bytes]]:
    return {"sketch": [compute_sketch(answer).tobytes() for answer in answers]}


def count_kept(file: str, cache_directory: str) -> int:
    rows = datasets.Dataset.from_json(file, cache_dir=cache_directory)
    sketches = rows.map(
        sketch_batch, input_columns="answer", batched=True, num_proc=2, remove_columns=rows.column_names
    )
    index = MinHashLSH(threshold=THRESHOLD, num_perm=PERMUTATION_COUNT)
    sketch = LeanMinHash(EMPTY_SKETCH)
    kept_count = 0
    for batch in sketches.iter(batch_size=1000):
        for values in batch["sketch"]:
            sketch.hashvalues = np.frombuffer(values, EMPTY_SKETCH.hashvalues.dtype)
            if not index.query(sketch):
                index.insert(kept_count, sketch, check_duplication=False)
                kept_count += 1
    return kept_count


if __name__ == "__main__":
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as cache_directory:
        start = time.perf_counter()
        kept_count = count_kept(sys.argv[1], cache_directory)
        print(json.dumps({"seconds": time.perf_counter() - start, "kept": kept_count}))
