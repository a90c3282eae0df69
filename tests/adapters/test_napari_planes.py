"""The parts of the napari plugin that need neither napari nor Qt."""

import threading
from concurrent.futures import CancelledError
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
from export_samples import SIZE, make_photo, make_result

from masklike import Example, segment_folder
from masklike.adapters.napari import jobs
from masklike.adapters.napari.planes import LabelSampler, LayerData, PlaneStack
from masklike.adapters.napari.worker import BackgroundJob
from masklike.core.errors import InputError
from masklike.io.images import ReadOptions, read_image

pytestmark = pytest.mark.filterwarnings("ignore::masklike.core.errors.MasklikeWarning")

LABELS = np.zeros(SIZE, np.uint16)
LABELS[6:20, 6:24], LABELS[22:36, 30:50] = 7, 300
RECORDER = SimpleNamespace(learn=lambda examples: examples)


def make_layer(data, scale=1, translate=0, is_rgb=False, **fields):
    count = data.ndim - is_rgb
    to_world = np.diag([*np.broadcast_to(scale, count), 1.0])
    to_world[:-1, -1] = translate
    return LayerData("layer", data, to_world, is_rgb, **fields)


def make_stack(*layers, point=None, **fields):
    count = len(layers[0].shape)
    fields.setdefault("plane_axes", (count - 2, count - 1))
    return PlaneStack(layers, point=point or (0,) * count, **fields)


def ignore_progress(finished_count, total_count):
    assert 0 <= finished_count <= total_count


def collect_examples(stack, labels, has_classes=False):
    return jobs.learn_concept(RECORDER, stack, LabelSampler(labels, stack), has_classes, ignore_progress)


@pytest.mark.parametrize("seed", range(20))
def test_labels_are_sampled_where_the_viewer_draws_them(seed):
    generator = np.random.default_rng(seed)

    def make_random_layer():
        data = generator.integers(1, 99, generator.integers(4, 9, 3))
        layer = make_layer(data, generator.uniform(0.5, 2, 3), generator.uniform(-1, 1, 3))
        layer.to_world[:3, :3] += generator.uniform(-0.2, 0.2, (3, 3)) * (seed % 2)
        return layer

    image, labels = make_random_layer(), make_random_layer()
    stack = make_stack(image, plane_axes=[(0, 1), (0, 2), (1, 2)][seed % 3])
    sampler, actual = LabelSampler(labels, stack), np.zeros(image.shape, int)
    for index in sampler.get_plane_indices():
        if plane := sampler.read_plane(index):
            stack.write_plane(actual, index, plane[0])
    assert actual.any()
    for index in np.ndindex(image.shape):
        source = np.rint(np.linalg.inv(labels.to_world) @ image.to_world @ [*index, 1])[:3].astype(int)
        is_inside = (source >= 0).all() and (source < labels.shape).all()
        assert actual[index] == (labels.data[tuple(source)] if is_inside else 0)


def test_image_outside_the_labels_layer_is_not_background():
    stack = make_stack(make_layer(make_photo(), 0.5, (100, 200), is_rgb=True))
    (example,) = collect_examples(stack, make_layer(LABELS[4:21, 2:26], 0.5, (102, 201)))
    assert np.array_equal(example.image.pixels, make_photo()[4:21, 2:26])
    assert np.array_equal(example.instance_labels, LABELS[4:21, 2:26] > 0)
    with pytest.raises(InputError, match="no label over the image"):
        collect_examples(stack, make_layer(LABELS))


def test_only_labeled_planes_are_examples():
    frames = np.arange(60, dtype=np.uint8)[:, None, None] + np.zeros(SIZE, np.uint8)
    stack, labels = make_stack(make_layer(frames), point=(9, 0, 0)), np.zeros(frames.shape, np.uint16)
    labels[10:50], labels[53, :5, :5] = LABELS == 7, 2

    def describe_examples(labels):
        examples = collect_examples(stack, make_layer(labels), has_classes=True)
        return [(example.image.pixels[0, 0, 0], example.class_name) for example in examples]

    assert describe_examples(labels) == [*((frame, "1") for frame in range(10, 50, 2)), (53, "2")]
    assert describe_examples(LABELS) == [(9, "7"), (9, "300")]  # A 2-D layer labels the current plane.


def test_separate_regions_of_one_value_are_separate_objects():
    (example,) = collect_examples(make_stack(make_layer(LABELS)), make_layer(np.minimum(LABELS, 1)))
    assert example.instance_labels.max() == 2


@pytest.mark.parametrize("channel_axis", range(4))
@pytest.mark.parametrize(("count", "channels"), [(2, []), (3, []), (3, [1]), (5, [4, 0])])
def test_channels_are_read_as_in_a_file(tmp_path, channel_axis, count, channels):
    generator = np.random.default_rng(count)
    values = np.stack([generator.integers(400 * (c + 1), size=SIZE, dtype=np.uint16) for c in range(count)])
    tifffile.imwrite(tmp_path / "a.tif", values, imagej=True, metadata={"axes": "CYX"})
    expected = read_image(tmp_path / "a.tif", ReadOptions(bands=tuple(c + 1 for c in channels) or None))
    data = np.moveaxis(np.stack([values * 0, values], axis=1), 0, channel_axis)
    plane_axes = tuple(axis for axis in range(4) if axis != channel_axis)[1:]
    stack = make_stack(make_layer(data), plane_axes=plane_axes, channel_axis=channel_axis, channels=channels)
    labels = np.zeros(data.shape, np.uint16)
    np.moveaxis(labels, channel_axis, 0)[-1, 1] = LABELS
    (example,) = collect_examples(stack, make_layer(labels))
    assert np.array_equal(example.image.pixels, expected.pixels)
    assert np.array_equal(example.instance_labels > 0, LABELS > 0)
    stack.write_plane(labels, (1,), LABELS)
    assert (np.moveaxis(labels, channel_axis, 0)[:, 1] == LABELS).all()
    layers = [make_layer(values[channel]) for channel in channels or range(count)]
    assert np.array_equal(make_stack(*layers).read_plane(()).pixels, expected.pixels)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"channel_axis": 0}, "has 5 channels"),
        ({"channel_axis": 0, "channels": [5]}, "has 5 channels"),
        ({"channel_axis": 2}, "does not show a plane"),
        ({"point": (5, 0, 0)}, "sliders are outside"),
    ],
)
def test_unusable_selection_is_refused(fields, expected):
    with pytest.raises(InputError, match=expected):
        make_stack(make_layer(np.zeros((5, *SIZE))), **fields).get_current_index()


def test_objects_get_new_labels_and_classes_keep_their_values():
    output = jobs.LabelsOutput(make_stack(make_layer(np.zeros((3, *SIZE)))))
    for index, name in enumerate(["object", "object", "9"]):
        output.add_result((index,), make_result((LABELS == 7, name), (LABELS == 300, name)))
    assert [np.unique(plane).tolist() for plane in output.data] == [[0, 1, 2], [0, 3, 4], [0, 9]]
    assert len(output.scores) == 4


def test_propagation_keeps_label_values_and_leaves_other_sequences_empty(tiny_segmenter):
    frames = np.broadcast_to(make_photo() // 2 + (LABELS > 0)[..., None] * np.uint8(100), (3, 2, *SIZE, 3))
    stack, labels = make_stack(make_layer(frames, is_rgb=True)), np.zeros((3, 2, *SIZE), np.uint16)
    labels[1, 1] = LABELS
    output, reports = jobs.LabelsOutput(stack), []
    sampler = LabelSampler(make_layer(labels), stack)
    jobs.propagate_labels(
        tiny_segmenter, stack, sampler, 0, False, output, lambda *pair: reports.append(pair)
    )
    assert np.array_equal(output.data[1, 1], LABELS) and not output.data[:, 0].any()
    assert all(np.unique(plane).tolist() == [0, 7, 300] for plane in output.data[:, 1])
    assert reports == sorted(reports) and reports[-1] == (3, 3)


def test_cancelled_directory_job_resumes(tiny_segmenter, tmp_path):
    (tmp_path / "in").mkdir()
    for index in range(8):
        tifffile.imwrite(tmp_path / "in" / f"{index}.tif", make_photo() + index)
    concept = tiny_segmenter.learn([Example(make_photo(), LABELS > 0)])
    may_start = threading.Event()

    def segment(report):
        may_start.wait()
        return segment_folder(tmp_path / "in", tmp_path / "out", tiny_segmenter, concept, on_progress=report)

    job = BackgroundJob(segment)
    job.request_cancellation()
    may_start.set()
    assert isinstance(job.future.exception(), CancelledError) and job.progress == (1, 8)
    job = BackgroundJob(segment)
    summary = job.future.result()
    assert summary.found + summary.absent == 8 and job.progress == (8, 8)
