"""Open a WORKLOAD argument with no server."""

import json
import threading

from workloads.spec import open_source
from workloads.traffic import Room


def fitted(argument, tokenizer=None, **room):
    return open_source(str(argument)).fit(Room(tokenizer=lambda: tokenizer, **room))


def load_workload(argument):
    return fitted(argument).workload


class Words:
    """A tokenizer with a token for each word, which notes how much it is asked to read."""

    fingerprint = "words"

    def __init__(self):
        self.words, self.characters_read = [], 0
        self._ids, self._lock = {}, threading.Lock()

    def encode(self, texts):
        with self._lock:
            self.characters_read += sum(map(len, texts))
            return [[self._id(word) for word in text.split()] for text in texts]

    def _id(self, word):
        if self._ids.setdefault(word, len(self.words)) == len(self.words):
            self.words.append(word)
        return self._ids[word]

    def decode(self, tokens):
        return " ".join(self.words[token] for token in tokens)

    def as_chat(self, message):
        return f"<user> {message} <assistant>"


def write_longbench(path, word_counts):
    """Rows in LongBench v2's format, whose documents count their own words."""
    rows = [
        {
            "domain": ("Single-Document QA", "Code Repository Understanding")[index % 2],
            "length": "short" if count < 1000 else "long",
            "question": f"Question{index}?",
            **{f"choice_{letter}": letter for letter in "ABCD"},
            "context": " ".join(f"w{place}" for place in range(count)),
        }
        for index, count in enumerate(word_counts)
    ]
    path.write_text(json.dumps(rows))
    return rows
