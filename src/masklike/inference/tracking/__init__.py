"""Follow objects through the frames of a video or the slices of a volume."""
