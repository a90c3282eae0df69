"""A Label Studio ML backend, which `masklike label-studio` serves."""
