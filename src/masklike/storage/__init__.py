"""The persistent state of output directories and of the app."""
