"""Pure tensor functions that the methods share."""
