"""Few-shot evaluation: benchmarks define episodes, whose measured outcomes are summarized in a record."""
