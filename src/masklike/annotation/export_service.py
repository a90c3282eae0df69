"""Export annotations, save the concept, and build the command that applies it to other images."""

import os
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from pathlib import Path

from masklike.annotation.concepts import select_classes
from masklike.annotation.engine import AnnotationEngine
from masklike.annotation.status_index import sanitize_text
from masklike.batch.job import Job
from masklike.core.errors import InputError, check_choice
from masklike.io.decoders import ANIMATION_SUFFIXES, STILL_SUFFIXES
from masklike.io.exports import ALL_FORMATS, FORMATS, VOLUME_FORMATS, Record, stage_export
from masklike.storage import layout
from masklike.storage.items import ImageItem


@dataclass(frozen=True)
class ExportSummary:
    """The result of exporting one format. `warnings` lists information or images that were omitted."""

    format: str
    directory: str
    image_count: int
    instance_count: int
    warnings: list[str]


@dataclass
class ExportService:
    """Runs cancellable exports. `progress` is the completed fraction, or None if no export is running."""

    engine: AnnotationEngine
    progress: float | None = None
    is_cancelled: bool = False

    @property
    def outdated_formats(self) -> list[str]:
        """The formats that were exported in the app, from results or classes that have changed since."""
        digest, digests = self.engine.reports.digest, self.engine.workspace.state.export_digests
        return [
            name
            for name in digests
            if digest and digests[name] != digest and self._get_directory(name).is_dir()
        ]

    def export_formats(self, formats: Sequence[str], *, reviewed_only: bool) -> list[ExportSummary]:
        """Export the reviewed images, or all with a result. Call it through `run_exclusive`.

        No earlier export is replaced until every format has been written.
        """
        for name in formats:
            check_choice("export format", name, ALL_FORMATS)
        engine, self.is_cancelled, self.progress = self.engine, False, 0
        try:
            engine.search.wait_for_refreshes()
            with engine.search.pause(), ExitStack() as stack:
                engine.reports.write_reports()
                digests = dict.fromkeys(formats, engine.reports.digest)
                image_names = self._select_image_names(reviewed_only)
                summaries = [self._stage_format(stack, name, image_names, len(formats)) for name in formats]
            engine.workspace.update_state(export_digests={**engine.workspace.state.export_digests, **digests})
            return summaries
        finally:
            self.progress = None

    def _get_directory(self, format: str) -> Path:
        return self.engine.workspace.run_folder.path.resolve() / layout.EXPORTS / format

    def _select_image_names(self, reviewed_only: bool) -> set[str]:
        workspace = self.engine.workspace
        states = ("reviewed",) if reviewed_only else ("reviewed", "draft", "predicted")
        names = {workspace.items[x.id].name for x in workspace.status_index.statuses if x.state in states}
        if not names:
            raise InputError("No image has a result to export yet. Mark or accept one first.")
        return names

    def _stage_format(
        self, stack: ExitStack, format: str, image_names: set[str], format_count: int
    ) -> ExportSummary:
        run_folder = self.engine.workspace.run_folder

        def iterate_records() -> Iterator[Record]:
            for record in run_folder.records():
                if self.is_cancelled:
                    raise InputError("The export was stopped. Any earlier exports are unchanged.")
                if record.name in image_names:
                    self.progress = (self.progress or 0) + 1 / len(image_names) / format_count
                    yield record

        directory, reading = self._get_directory(format), self.engine.segmenter.reading
        report = stack.enter_context(
            stage_export(format, iterate_records(), run_folder.class_definitions, directory, reading)
        )
        warnings = list(report.losses)
        if skipped_count := len(image_names) - report.images:
            warnings.append(f"Skipped {skipped_count:,} image(s) that have changed or cannot be read.")
        return ExportSummary(format, sanitize_text(directory), report.images, report.objects, warnings)


def select_formats(items: Sequence[ImageItem]) -> dict[str, str]:
    """Return the description of each export format that may apply to `items`. Reads no file."""
    if any(item.frame is not None for item in items):
        return ALL_FORMATS
    # The files of a DICOM series are separate items, and may have any suffix.
    has_only_stills = {item.path.suffix.lower() for item in items} <= STILL_SUFFIXES | ANIMATION_SUFFIXES
    return FORMATS if has_only_stills else FORMATS | VOLUME_FORMATS


def save_concept(engine: AnnotationEngine) -> tuple[Job, Path]:
    """Save the concept with the current threshold and classes. Return the current job and the file's path."""
    with engine.workspace.lock:
        job, definitions = engine.job, engine.workspace.run_folder.class_definitions
    if not job:
        raise InputError("There is no concept yet. Mark an example first.")
    concept = select_classes(
        job.concept, {x.name: x.name for x in definitions if x.name in job.concept.classes}
    )
    concept = replace(concept, min_score=job.run_config["min_score"], class_definitions=definitions)
    return job, engine.concepts.archive_concept(concept)


def build_segment_command(job: Job, concept_path: Path, image_directory: str) -> str:
    """Return the shell-quoted `masklike segment` command that runs `job` on `image_directory`."""
    source = os.path.abspath(os.path.expanduser(image_directory)) if image_directory else "MORE_IMAGES"  # noqa: PTH100, PTH111
    arguments = ["masklike", "segment", source, "--concept", str(concept_path)]
    for options in (job.segmenter.settings, job.segmenter.reading):
        defaults = type(options)()
        for name in (field.name for field in fields(options) if field.name not in ("options", "mask_value")):
            if (value := getattr(options, name)) != getattr(defaults, name):
                values = value if isinstance(value, tuple) else [value]
                arguments += [f"--{name.replace('_', '-')}", *map(str, values)]
    for name, value in job.segmenter.settings.options.items():
        arguments += ["--set", f"{name}={value}"]
    for name, value in replace(job.options, min_score=None).get_overrides().items():
        flag = f"--{'no-' * (value is False)}{name.replace('_', '-')}"
        arguments += [flag] if isinstance(value, bool) else [flag, str(value)]
    arguments += ["-o", f"{source}-masks"]
    return sanitize_text(subprocess.list2cmdline(arguments) if os.name == "nt" else shlex.join(arguments))
