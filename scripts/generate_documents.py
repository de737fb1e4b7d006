"""Write a file in LongBench v2's format, with random words for documents. It is not LongBench.

Usage: generate_documents.py FILE [FEWEST_WORDS MOST_WORDS]

Without a range, it has the real file's size and skew: 503 rows, 465 MB, a median of 55,000 words.
With one, lengths are uniform and each word is one token of the virtual GPU's tokenizer.
"""

import json
import sys
from pathlib import Path

import numpy as np
from scipy.special import ndtri

from workloads.prompts import WORDS

ROWS, BYTES = 503, 465_000_000


def write_documents(path: Path, word_range: tuple[int, int] | None = None) -> None:
    generator = np.random.default_rng(0)
    if word_range:
        words, counts = list(WORDS), generator.integers(*word_range, ROWS, endpoint=True)
    else:
        # Rare compounds and some Chinese, which cost a tokenizer and a JSON parser more.
        words = [*WORDS * 400, *(a + b for a in WORDS for b in WORDS[:40]), *["数据"] * 500]
        counts = 55_000 * np.exp(1.65 * ndtri((generator.permutation(ROWS) + 0.5) / ROWS))
        counts = counts.clip(8_000, 1_400_000)
        counts *= BYTES / counts.sum() / np.mean([len(word.encode()) + 1 for word in words])
    vocabulary = np.array(words, dtype=object)
    with path.open("w", encoding="utf-8") as file:
        for index, count in enumerate(counts.astype(int).tolist()):
            row = {
                "_id": f"generated-{index}",
                "domain": "Generated",
                "length": "short" if count < 32_000 else "medium" if count < 128_000 else "long",
                "question": "Which word comes first?",
                **{f"choice_{letter}": WORDS[place] for place, letter in enumerate("ABCD")},
                "context": " ".join(generator.choice(vocabulary, count)),
            }
            file.write((",\n" if index else "[\n") + json.dumps(row, indent=4, ensure_ascii=False))
        file.write("\n]\n")


if __name__ == "__main__":
    span = (int(sys.argv[2]), int(sys.argv[3])) if sys.argv[2:] else None
    write_documents(Path(sys.argv[1]), span)
