"""From examples to a concept, and from an image to a result."""
