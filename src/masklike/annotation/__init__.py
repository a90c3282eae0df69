"""The labeling workflow, without HTTP."""
