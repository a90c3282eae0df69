"""Detect the annotation format of a file or directory, and dispatch to its parser."""

from collections.abc import Sequence
from pathlib import Path

from masklike.core.errors import InputError
from masklike.io.annotations import coco, cvat, label_maps, label_studio, labelme, voc, yolo
from masklike.io.annotations.documents import load_json, load_xml, translate_parse_errors
from masklike.io.annotations.files import list_files
from masklike.io.annotations.parsed import ParsedDataset
from masklike.io.annotations.yolo_config import YAML_SUFFIXES
from masklike.io.read_options import ReadOptions

_SPLIT_PARENTS = (*voc.MAP_DIRECTORIES, "labels")
_ANNOTATION_DIRECTORIES = (*_SPLIT_PARENTS, "annotations", "Annotations")
_METADATA_NAMES = ("labels.json", "notes.json")  # Class lists that CVAT and Label Studio exports include.
_UNKNOWN_SCHEMA = "not in a known annotation format"


def parse_dataset(path: Path, options: ReadOptions) -> ParsedDataset:
    """Parse the annotations in a file or directory, without decoding their masks."""
    with translate_parse_errors(path):
        path.stat()
        dataset = ParsedDataset(_find_dataset_root(path), options)
        if path.is_file() and path.suffix.lower() in YAML_SUFFIXES:
            yolo.parse_config_file(path, dataset)
        else:
            _parse_files(list_files(path) if path.is_dir() else [path], path, dataset)
        if not dataset.annotations and not dataset.skipped.keys() - {_UNKNOWN_SCHEMA}:
            raise InputError(
                "no annotations were found in it. Give a labelme, COCO, YOLO, VOC, CVAT or Label Studio "
                "export, unzipped, as a file or a directory. An export of masklike needs its own path."
            )
    return dataset


def _find_dataset_root(path: Path) -> Path:
    """Return the dataset root: the parent of a conventional annotation directory such as `labels`."""
    directory = path if path.is_dir() else path.parent
    if directory.name in _ANNOTATION_DIRECTORIES:
        return directory.parent
    return directory.parent.parent if directory.parent.name in _SPLIT_PARENTS else directory


def _parse_files(files: Sequence[Path], path: Path, dataset: ParsedDataset) -> None:
    """Parse label maps, or else JSON and XML documents, or else YOLO labels."""
    documents = [file for file in files if file.suffix.lower() in (".json", ".xml")]
    voc.parse_label_maps(files, dataset)
    label_maps.parse_roboflow_masks(files, dataset)
    if dataset.annotations:
        map_stems = {annotation.source.stem for annotation in dataset.annotations}
        for file in documents:
            if file.stem not in map_stems:
                dataset.skip(file, "the dataset's label maps take precedence")
        return
    for file in documents:
        with translate_parse_errors(file):
            if not _parse_document(file, dataset) and file.name not in _METADATA_NAMES:
                dataset.skip(file, _UNKNOWN_SCHEMA)
    if not dataset.annotations:
        yolo.parse_files(files, path, dataset)
        return
    for file in yolo.find_label_files(files, dataset):
        dataset.skip(file, "the dataset's JSON or XML annotations take precedence")


def _parse_document(file: Path, dataset: ParsedDataset) -> bool:
    """Parse a JSON or XML file, and return whether its schema is known."""
    if file.suffix.lower() == ".xml":
        root = load_xml(file)
        if parse := {"annotations": cvat.parse_document, "annotation": voc.parse_boxes}.get(root.tag):
            parse(root, file, dataset)
        return parse is not None or root.tag == label_studio.CONFIG_TAG
    document = load_json(file)
    first = document[0] if isinstance(document, list) and document else document
    keys = first.keys() if isinstance(first, dict) else set()
    if "shapes" in keys and first is document:
        labelme.parse_document(document, file, dataset)
    elif {"images", "annotations", "categories"} <= keys:
        coco.parse_document(document, file, dataset)
    elif "annotation_id" in keys or ("data" in keys and isinstance(first["data"], dict)):
        label_studio.parse_document(document, file, dataset)
    else:
        return False
    return True
