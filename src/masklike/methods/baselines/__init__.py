"""Published methods, one module per paper."""
