"""Request and response bodies of the editor's routes, with their limits."""

from typing import Annotated

from pydantic import BaseModel, Field

from masklike.annotation.keyframe_index import FrameState
from masklike.annotation.overlaps import OverlapWinner
from masklike.annotation.status_index import ImageStatus
from masklike.app.serialization import InstancePayload

MAX_INSTANCES, MAX_STROKE_POINTS = 10_000, 20_000

Coordinate = Annotated[float, Field(ge=-1e6, le=1e6)]
Point = tuple[Coordinate, Coordinate]
Box = tuple[int, int, int, int]
Polyline = Annotated[list[Point], Field(min_length=1, max_length=MAX_STROKE_POINTS)]
Instances = Annotated[list[InstancePayload], Field(max_length=MAX_INSTANCES)]


class ExampleDetails(BaseModel):
    region: Box | None
    rejected: list[InstancePayload]


class ImageAnnotation(BaseModel):
    status: ImageStatus
    size_hw: tuple[int, int]
    instances: list[InstancePayload]
    example: ExampleDetails | None = Field(description="Null unless the image is an example.")


class AnnotationUpdate(BaseModel):
    version: int = Field(description="The image's version when the instances were read.")
    instances: Instances
    accept: bool = Field(False, description="Mark the image as reviewed.")
    as_example: bool = Field(False, description="Use it as an example; a negative one if it is empty.")
    rejected: Instances = Field([], description="Deleted predictions, used as negative examples.")
    example_region: Box | None = Field(None, description="The example is this crop of the image.")


class CandidateRequest(BaseModel):
    instances: Instances = []
    excluded_region: Box | None = Field(None, description="Propose no instance centered in this box.")


class CompletionRequest(BaseModel):
    class_name: str
    instances: Instances
    region: Box | None = Field(None, description="Learn from this crop, and search only within it.")


class OverlapRequest(BaseModel):
    edited: Instances
    existing: Instances
    winner: OverlapWinner


class MergeRequest(BaseModel):
    instances: Annotated[Instances, Field(min_length=2)]


class SplitRequest(BaseModel):
    instances: Instances
    points: Polyline = Field(description="A line across the instances, or one point on the part to detach.")


class RegionRequest(BaseModel):
    region: Box | None = Field(None, description="The zoomed-in crop to run SAM on.")


class ClickRequest(RegionRequest):
    click: Point | None = None
    object_side: Annotated[float, Field(gt=0, le=1e6)] | None = Field(None, description="The expected size.")


class PromptRequest(ClickRequest):
    class_name: str
    box: tuple[Coordinate, Coordinate, Coordinate, Coordinate] | None = None


class RefinementRequest(RegionRequest):
    instance: InstancePayload
    click: Point
    include: bool


class StrokeRequest(BaseModel):
    class_name: str
    instances: Instances
    points: Polyline
    radius: Annotated[float, Field(gt=0, le=10_000)]
    erase: bool = False


class FrameSpan(BaseModel):
    start: int
    stop: int = Field(description="Exclusive. Frames are counted from the start of the sequence.")
    state: FrameState


class SequenceStatus(BaseModel):
    spans: list[FrameSpan]
    is_running: bool
    error: str
