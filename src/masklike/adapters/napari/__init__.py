"""A napari plugin. Only `widget` and `form` import napari and Qt."""
