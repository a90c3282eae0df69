"""Select the data for an evaluation's plots and for its galleries of worst episodes."""

from collections.abc import Iterator, Sequence

from masklike.evaluation.episodes import Episode, group_by, group_by_set
from masklike.evaluation.measurement import Run
from masklike.evaluation.record import EvaluationRecord
from masklike.evaluation.report import describe_protocol, get_metric_name
from masklike.evaluation.summary import VariantSummary
from masklike.evaluation.variants import parse_number
from masklike.io.images import ReadOptions, read_image
from masklike.storage.outcome_cache import OutcomeCache
from masklike.visualization.gallery import TILE_SIDE, draw_gallery, draw_mask_tile
from masklike.visualization.plots import Point, plot_intervals, plot_series

MAX_GALLERY_EPISODES = 16


def draw_plots(record: EvaluationRecord) -> Iterator[tuple[str, bytes]]:
    """Yield the file name and PNG data of each plot for which the record has enough rows."""
    rows, title, metric = record.rows, describe_protocol(record), get_metric_name(record)
    if len(rows) < 2:
        return
    points = {row.label: _to_point(index, row) for index, row in enumerate(rows)}
    yield "scores.png", plot_intervals(points, title, metric)
    for option in dict.fromkeys(option for row in rows for option in row.swept):
        values = {parse_number(row.swept.get(option)) for row in rows}
        if len(values) > 1 and None not in values:
            yield f"sweep-{option}.png", plot_series(_build_sweep_series(rows, option), title, option, metric)
    timed_rows = [row for row in rows if row.seconds]
    if len(timed_rows) > 1:
        series = {row.label: [_to_point(row.seconds or 0, row)] for row in timed_rows}
        caveat = " (includes cache hits)" if any(row.seconds_shared for row in timed_rows) else ""
        yield "seconds.png", plot_series(series, title, f"seconds per episode{caveat}", metric, lines=False)


def _build_sweep_series(rows: Sequence[VariantSummary], option: str) -> dict[str, list[Point]]:
    def get_series_label(row: VariantSummary) -> str:
        return " ".join([row.family, *(f"{k}={value}" for k, value in row.swept.items() if k != option)])

    groups = group_by(rows, get_series_label).items()
    return {label: sorted(_to_point(float(r.swept[option]), r) for r in group) for label, group in groups}


def _to_point(position: float, row: VariantSummary) -> Point:
    return Point(position, row.miou.value, row.miou.low, row.miou.high)


def draw_worst_episodes(
    episodes: Sequence[Episode], run: Run, outcome_cache: OutcomeCache, read_options: ReadOptions
) -> bytes:
    """Draw a JPEG with the first reference, the ground truth and the prediction of the lowest IoUs."""
    by_iou = sorted(dict.fromkeys(episodes), key=lambda episode: run.outcomes[episode].counts.iou)
    # Alternate between the sets, so that one difficult set does not fill the gallery.
    ranks = {e: rank for members in group_by_set(by_iou).values() for rank, e in enumerate(members)}
    tile_groups = []
    for episode in sorted(by_iou, key=ranks.__getitem__)[:MAX_GALLERY_EPISODES]:
        reference, query = episode.references[0].read(), episode.query.read()
        reference_pixels, query_pixels = (
            read_image(each.image, read_options, min_side=TILE_SIDE).pixels for each in (reference, query)
        )
        prediction, iou = outcome_cache.get_mask(run.cache_keys[episode]), run.outcomes[episode].counts.iou
        reference_caption = f"reference: {episode.set_name}/{episode.class_name}"
        tiles = [
            (draw_mask_tile(reference_pixels, reference.mask), reference_caption),
            (draw_mask_tile(query_pixels, query.mask), f"ground truth: {episode.query.name}"),
            (draw_mask_tile(query_pixels, prediction, "prediction"), f"prediction: IoU {100 * iou:.1f}"),
        ]
        tile_groups.append(tiles)
    return draw_gallery(tile_groups)
