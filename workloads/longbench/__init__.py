"""LongBench v2 (Bai et al., arXiv 2412.15204): long documents, each with a question."""
