"""Request and response bodies of the HTTP API, with their limits."""

from typing import Annotated

from pydantic import Base64Bytes, BaseModel, Field, StringConstraints

from masklike.annotation.engine import Phase
from masklike.annotation.status_index import MAX_IMAGES, ImageStatus
from masklike.core.example import MAX_CLASSES

MAX_IMAGE_IDS, MAX_UPLOAD_FILES = 1000, 20_000
_NO_CONTROL_CHARACTERS = r"^[^\x00-\x1f]*$"

ClassName = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=100, pattern=_NO_CONTROL_CHARACTERS),
]


class ProjectInfo(BaseModel):
    name: str
    path: str
    output_directory: str
    formats: dict[str, str]
    max_examples: int
    supports_negatives: bool
    notices: list[str]
    sequences: list[tuple[int, int]] = Field(description="The first id and the frame count of each file.")


class ClassInfo(BaseModel):
    name: str
    color: str


class ClassAccuracy(BaseModel):
    class_name: str
    history: list[tuple[int, float]] = Field(description="The leave-one-out IoU after each example count.")


class ProjectStatus(BaseModel):
    revision: int
    images: list[ImageStatus] = Field(description="The images that changed after the requested revision.")
    classes: list[ClassInfo]
    class_renames: list[tuple[str, str | None]] = Field(description="Old and new names, since the start.")
    example_ids: list[int]
    learning_ids: list[int] = Field(description="The examples, if the concept is learned from them.")
    example_warnings: list[str]
    accuracy: list[ClassAccuracy]
    suggested_ids: list[int]
    review_ids: list[int] = Field(description="The images whose correction would help most, best first.")
    threshold: float
    learns_from_corrections: bool
    uses_saved_concept: bool
    is_defect_mode: bool
    config_hash: str = Field(description="Predictions with another hash are stale. Empty without a concept.")
    phase: Phase
    downloads: list[str]
    is_busy: bool
    is_stopped: bool
    remaining_count: int
    export_progress: float | None
    outdated_exports: list[str]
    error: str


class SettingsUpdate(BaseModel):
    threshold: Annotated[float, Field(ge=0, le=1)] | None = None
    learns_from_corrections: bool | None = None
    is_stopped: bool | None = None


class ImageIds(BaseModel):
    ids: Annotated[list[int], Field(max_length=MAX_IMAGE_IDS)]


class ClassOutline(BaseModel):
    class_name: str
    score: float
    path: str = Field(description="A low-resolution SVG path of all instances of the class.")


class TileOverlay(BaseModel):
    id: int
    revision: int
    size_hw: tuple[int, int]
    outlines: list[ClassOutline]


class NewClass(BaseModel):
    name: ClassName


class ClassUpdate(BaseModel):
    name: str
    new_name: ClassName | None = None
    color: Annotated[str, Field(pattern=r"^#[0-9a-f]{6}$")] | None = None


class ClassOrder(BaseModel):
    names: Annotated[list[str], Field(max_length=MAX_CLASSES)]


class ClassMerge(BaseModel):
    name: str
    target: str


class BulkAcceptance(BaseModel):
    revisions: dict[int, int] = Field(max_length=MAX_IMAGES, description="The status revision by image id.")


class MeasurementRequest(BaseModel):
    ids: Annotated[list[int], Field(max_length=MAX_IMAGES)]
    column: Annotated[str, Field(max_length=100, description="The column to sort by.")] = "image"
    descending: bool = False
    offset: Annotated[int, Field(ge=0)] = 0
    min_area: float = 0
    max_area: float | None = None


class ImportRequest(BaseModel):
    files: dict[str, Base64Bytes] = Field({}, max_length=MAX_UPLOAD_FILES, description="By relative path.")


class ExportRequest(BaseModel):
    formats: Annotated[list[str], Field(min_length=1, max_length=50)]
    reviewed_only: bool = False


class ConceptRequest(BaseModel):
    image_directory: Annotated[str, Field(max_length=4096, pattern=_NO_CONTROL_CHARACTERS)] = ""


class SavedConcept(BaseModel):
    path: str
    command: str
