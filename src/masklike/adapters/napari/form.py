"""The widget's input fields, which follow the viewer's layer list."""

from collections.abc import Iterable
from typing import Any

from napari.layers import Image, Labels
from qtpy.QtWidgets import QCheckBox, QComboBox, QFormLayout, QLineEdit, QWidget

from masklike.adapters.napari.layers import read_layer, read_stack
from masklike.adapters.napari.planes import LabelSampler, PlaneStack
from masklike.core.errors import InputError
from masklike.core.settings import PRESETS, Settings


class InputForm(QFormLayout):
    """Lays out the fields in `parent`. Layer boxes hold each layer's `unique_id`, as a string."""

    def __init__(self, viewer: Any, parent: QWidget) -> None:
        super().__init__(parent)
        self._viewer = viewer
        self.image_box = self._add_combo_box("Image")
        self.channel_layer_boxes = [self._add_combo_box(f"Channel {name}") for name in ("layer 2", "layer 3")]
        self.channel_axis_box = self._add_combo_box("Channel axis")
        self.channels_field = QLineEdit(placeholderText="all, or up to three: 0, 2")
        self.addRow("Channels", self.channels_field)
        self.labels_box = self._add_combo_box("Labels")
        self.values_box = self._add_combo_box("Label values", ["objects", "classes"])
        self.preset_box = self._add_combo_box("Preset", PRESETS)
        self.preset_box.setCurrentText(Settings.preset)
        self.sequence_axis_box = self._add_combo_box("Propagate along")
        self.volume_box = QCheckBox("Planes are slices of a volume")
        self.update_box = QCheckBox("Replace a directory's earlier predictions")
        self.addRow(self.volume_box)
        self.addRow(self.update_box)
        events = viewer.layers.events
        for event in (events.inserted, events.removed, events.renamed):
            event.connect(self._update_layer_boxes)
        self.image_box.currentIndexChanged.connect(self._update_axis_boxes)
        self._update_layer_boxes()

    def get_image_layer(self) -> Any:
        if (layer := self._find_layer(self.image_box)) is None:
            raise InputError("There is no Image layer. Open an image.")
        return layer

    def read_stack(self) -> PlaneStack:
        """Return the selected image and channels, as the viewer shows them at this moment."""
        words = self.channels_field.text().replace(",", " ").split()
        if not all(word.isdecimal() and len(word) < 6 for word in words) or len(words) > 3:
            raise InputError(f"Channels is {self.channels_field.text()!r}. Enter up to three, such as 0, 2.")
        further = [layer for layer in map(self._find_layer, self.channel_layer_boxes) if layer is not None]
        layers = [self.get_image_layer(), *further]
        return read_stack(self._viewer, layers, self.channel_axis_box.currentData(), list(map(int, words)))

    def read_labels(self, stack: PlaneStack) -> LabelSampler:
        if (layer := self._find_layer(self.labels_box)) is None:
            raise InputError("There is no Labels layer. Add one and paint at least one object.")
        return LabelSampler(read_layer(self._viewer, layer), stack)

    def _add_combo_box(self, title: str, choices: Iterable[str] = ()) -> QComboBox:
        box = QComboBox()
        box.addItems(list(choices))
        self.addRow(title, box)
        return box

    def _find_layer(self, box: QComboBox) -> Any:
        layers = (layer for layer in self._viewer.layers if str(layer.unique_id) == box.currentData())
        return next(layers, None)

    def _update_layer_boxes(self, _: Any = None) -> None:
        images, labels = (
            [(layer.name, str(layer.unique_id)) for layer in self._viewer.layers if isinstance(layer, kind)]
            for kind in (Image, Labels)
        )
        _set_choices(self.image_box, images)
        _set_choices(self.labels_box, labels)
        for box in self.channel_layer_boxes:
            _set_choices(box, [("none", None), *images])
        self._update_axis_boxes()

    def _update_axis_boxes(self, _: Any = None) -> None:
        """List the image's axes. An axis that is labeled as channels is selected for a new image."""
        layer = self._find_layer(self.image_box)
        names = list(layer.axis_labels) if layer is not None and layer.ndim > 2 else []
        axes = [(f"{name} (size {layer.data.shape[axis]})", axis) for axis, name in enumerate(names)]
        _set_choices(self.sequence_axis_box, [("last slider", None), *axes])
        previous_texts = [self.channel_axis_box.itemText(i) for i in range(1, self.channel_axis_box.count())]
        if not self.channel_axis_box.count() or previous_texts != [text for text, _ in axes]:
            _set_choices(self.channel_axis_box, [("none", None), *axes])
            rows = (row for row, name in enumerate(names, 1) if name.lower() in ("c", "channel", "channels"))
            self.channel_axis_box.setCurrentIndex(next(rows, 0))


def _set_choices(box: QComboBox, choices: Iterable[tuple[str, Any]]) -> None:
    """Replace the (text, value) items, and keep the selected value if it remains."""
    selected = box.currentData()
    box.blockSignals(True)
    box.clear()
    for text, value in choices:
        box.addItem(text, value)
    box.setCurrentIndex(max(0, box.findData(selected)))
    box.blockSignals(False)
