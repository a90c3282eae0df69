"""The fitted state of a set of classes, and its file format."""

import hashlib
import json
import os
import zlib
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from masklike.core.atomic import write_atomic
from masklike.core.classes import ClassDefinition
from masklike.core.errors import InputError, OutputError
from masklike.core.validation import ClassValidation

FORMAT_VERSION = 2
MAX_FILE_BYTES = 2 * 2**30
_HEADER_KEY = "masklike-concept"  # The name of the array that holds the description, as JSON.


@dataclass(frozen=True, eq=False, kw_only=True)
class Concept:
    """One or more classes, as `Segmenter.learn` fitted them. It holds features, and no pixels or paths.

    Attributes:
        states: For each class, in order, the method's arrays.
        made_by: The preset, method, options and networks that it was learned with.
        min_score: The presence threshold. A class with a lower score is absent.
        examples_digest: A hash of the examples' pixels and labels, the same on every computer.
        read_with: The `channel` and `intensity_range` that the examples were read with, where set.
        state_version: The method's `state_version` when it produced `states`.
        instances_digest: A hash of how the examples' masks are divided into instances, if they state it.
        class_definitions: Every class with its imported id and color, including classes without examples.
        validation: The leave-one-out accuracy of each class that has two or more positive images.
    """

    states: Mapping[str, Mapping[str, np.ndarray]] = field(repr=False)
    made_by: Mapping[str, Any]
    min_score: float
    examples_digest: str = field(repr=False)
    read_with: Mapping[str, Any] = field(default_factory=dict)
    state_version: int = 1
    instances_digest: str = field(default="", repr=False)
    class_definitions: tuple[ClassDefinition, ...] = field(default=(), repr=False)
    validation: Mapping[str, ClassValidation] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        check_min_score(self.min_score)
        states = {name: MappingProxyType(_copy_read_only(state)) for name, state in self.states.items()}
        object.__setattr__(self, "states", MappingProxyType(states))
        object.__setattr__(self, "made_by", MappingProxyType(dict(self.made_by)))
        object.__setattr__(self, "read_with", MappingProxyType(dict(self.read_with)))
        object.__setattr__(self, "validation", MappingProxyType(dict(self.validation)))
        defined = {definition.name for definition in self.class_definitions}
        undefined = (ClassDefinition(name) for name in states if name not in defined)
        object.__setattr__(self, "class_definitions", (*self.class_definitions, *undefined))

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of their first examples."""
        return tuple(self.states)

    @property
    def fingerprint(self) -> str:
        """A hash that is equal for concepts learned from the same examples with the same settings."""
        # Output directories store this hash, so it must stay the same for a concept of format 1.
        identity = {**self._serialize_header(), "version": 1}
        del identity["class_definitions"], identity["validation"]
        if self.state_version == 1:
            del identity["state_version"], identity["instances_digest"]
        return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()

    def to_bytes(self) -> bytes:
        """Serialize as a safetensors file."""
        arrays = {f"{i}/{key}": x for i, state in enumerate(self.states.values()) for key, x in state.items()}
        header = self._serialize_header()
        text = json.dumps({**header, "checksum": _compute_checksum(arrays, header)}, sort_keys=True)
        return safetensors.numpy.save({_HEADER_KEY: np.frombuffer(text.encode(), np.uint8), **arrays})

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "The data") -> Concept:
        """Parse the output of `to_bytes`. Error messages refer to it as `name`."""
        try:
            arrays = safetensors.numpy.load(data)
            header = json.loads(arrays.pop(_HEADER_KEY).tobytes())
            if header["version"] > FORMAT_VERSION:
                raise InputError(f"{name} is a concept from a newer masklike. Upgrade masklike to use it.")
            if header.pop("checksum") != _compute_checksum(arrays, header):
                raise ValueError("Checksum mismatch.")
            states: dict[str, dict[str, np.ndarray]] = {class_name: {} for class_name in header["classes"]}
            for key, array in arrays.items():
                index, _, part = key.partition("/")
                states[header["classes"][int(index)]][part] = array
            return cls(
                states=states,
                made_by=header["made_by"],
                min_score=header["min_score"],
                examples_digest=header["examples_digest"],
                read_with=header["read_with"],
                state_version=header.get("state_version", 1),
                instances_digest=header.get("instances_digest", ""),
                class_definitions=tuple(
                    ClassDefinition(name=name, source_id=source_id, color=color)
                    for name, source_id, color in header.get("class_definitions", ())
                ),
                validation={
                    name: ClassValidation(iou, tuple(example_ious), outlier_index)
                    for name, (iou, example_ious, outlier_index) in header.get("validation", {}).items()
                },
            )
        except InputError:
            raise
        except (SafetensorError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise InputError(
                f"{name} is not a masklike concept, or its checksum is wrong because it is damaged. "
                "Learn it again, under a new name."
            ) from error

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the concept to `path`, replacing an existing concept file.

        Raises:
            MasklikeError: `path` is another kind of file, or is not writable.
        """
        path = Path(path)
        if path.exists():
            try:
                Concept.load(path)
            except InputError:
                raise OutputError(f"{path} exists and is not a concept. Choose another name.") from None
        write_atomic(path, self.to_bytes(), durable=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Concept:
        """Read a file that `save` wrote. Nothing in it is executed.

        Raises:
            MasklikeError: The file is missing, corrupt or from a newer version of masklike.
        """
        try:
            if Path(path).stat().st_size > MAX_FILE_BYTES:
                raise InputError(
                    f"{path} is over {MAX_FILE_BYTES >> 30} GB, so not a concept. Check the name."
                )
            return cls.from_bytes(Path(path).read_bytes(), str(path))
        except OSError as error:
            raise InputError(f"Cannot read the concept {path}: {error.strerror}. Check the name.") from error

    def __reduce__(self) -> tuple[Any, ...]:
        return Concept.from_bytes, (self.to_bytes(),)

    def _serialize_header(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "classes": self.classes,
            "made_by": dict(self.made_by),
            "min_score": self.min_score,
            "examples_digest": self.examples_digest,
            "read_with": dict(self.read_with),
            "state_version": self.state_version,
            "instances_digest": self.instances_digest,
            "class_definitions": [
                [entry.name, entry.source_id, entry.color] for entry in self.class_definitions
            ],
            "validation": {name: astuple(result) for name, result in self.validation.items()},
        }


def check_min_score(min_score: float) -> None:
    """Raise `InputError` unless the threshold is in [0, 1]."""
    if not 0 <= min_score <= 1:
        raise InputError(f"min_score is {min_score}. Choose a value from 0 to 1.")


def _compute_checksum(arrays: Mapping[str, np.ndarray], header: Mapping[str, Any]) -> int:
    """Sum the CRC-32 of each array and, from format 2, of the header."""
    checksums = [
        zlib.crc32(x.tobytes(), zlib.crc32(f"{key} {x.shape}".encode())) for key, x in arrays.items()
    ]
    header_checksum = zlib.crc32(json.dumps(header, sort_keys=True).encode())
    return sum(checksums) + (header_checksum if header["version"] > 1 else 0)


def _copy_read_only(state: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    copies = {key: np.array(array, order="C") for key, array in state.items()}
    for array in copies.values():
        array.flags.writeable = False
    return copies
