"""The values that every layer shares: examples, concepts, results, settings and errors."""
