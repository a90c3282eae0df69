"""Format an evaluation record as text for the terminal."""

from collections.abc import Iterator, Sequence

from masklike.evaluation.episodes import group_by
from masklike.evaluation.metrics import Estimate
from masklike.evaluation.record import EvaluationRecord

_MIN_QUERY_COUNT = 5
_MAX_PRINTED_MESSAGES = 3  # Failures and warnings; record.json lists them all.


def format_report(record: EvaluationRecord) -> str:
    """Format the protocol, the metric tables and the footnotes."""
    protocol = record.protocol
    size = f"{protocol.side} x {protocol.side}" if protocol.side else "each query's own size"
    counts = f"{protocol.episodes} episodes on {protocol.queries} query images"
    blocks = [f"{describe_protocol(record)}: {counts}, scored at {size}", _format_variant_table(record)]
    blocks.append(_format_object_table(record))
    if len(protocol.sets) > 1:
        blocks.append(_format_set_table(record))
    if protocol.absent_episodes:
        blocks.append(_format_absence_table(record))
    return "\n\n".join([*blocks, "\n".join(_generate_footnotes(record))])


def describe_protocol(record: EvaluationRecord) -> str:
    protocol = record.protocol
    subset = f", PARTIAL ({protocol.subset})" if protocol.subset else ""
    return f"{protocol.benchmark}, {protocol.shots}-shot{subset}"


def get_metric_name(record: EvaluationRecord) -> str:
    return "mIoU" if record.protocol.published or len(record.protocol.sets) == 1 else "suite score"


def _format_variant_table(record: EvaluationRecord) -> str:
    row_ids = _get_row_ids(record)
    shows_recall = record.protocol.published and record.protocol.benchmark == "perseg"
    lines = [["variant", get_metric_name(record), "published", "gain", "FB-IoU", "accuracy", "s/episode"]]
    for row in record.rows:
        published, baseline = record.published.get(row.label), row.baseline
        cells = [
            f"{row_ids[row.label]} {row.label}" + (f" ({len(row.runs)} seeds)" if len(row.runs) > 1 else ""),
            _format_estimate(row.miou),
            f"{published.miou:.1f}" if published else "",
            f"{_format_estimate(row.gains[baseline], '+.1f')} on {row_ids[baseline]}" if baseline else "",
            _format_estimate(row.fb_iou),
            _format_estimate(row.recall) if shows_recall else "",
            "" if row.seconds is None else f"{row.seconds:.3g}{'*' if row.seconds_shared else ''}",
        ]
        lines.append(cells)
    return _format_table(lines)


def _format_object_table(record: EvaluationRecord) -> str:
    lines = [["objects", "instance F1", "mean segmentation accuracy", "count error %", "boundary F"]]
    for number, row in enumerate(record.rows, 1):
        estimates = row.instance_f1, row.segmentation_accuracy, row.count_error, row.boundary_f
        lines.append([f"#{number}", *(_format_estimate(each) if each else "" for each in estimates)])
    return _format_table(lines)


def _format_set_table(record: EvaluationRecord) -> str:
    lines = [["mIoU", *record.protocol.sets]]
    for number, row in enumerate(record.rows, 1):
        mious = [summary.miou for summary in row.sets.values()]
        lines.append([f"#{number}", *(f"{miou.value:.1f}" for miou in mious)])
        lines.append(["", *(f"[{miou.low:.0f}, {miou.high:.0f}]" for miou in mious)])
    return _format_table(lines)


def _format_absence_table(record: EvaluationRecord) -> str:
    lines = [["absence", "AUROC", "absent empty %", "present empty %", get_metric_name(record), "cost"]]
    for number, row in enumerate(record.rows, 1):
        if absence := row.absence:
            percentages = absence.absent_empty, absence.present_empty, absence.miou, absence.cost
            auroc = _format_estimate(absence.auroc, ".3f")
            lines.append([f"#{number}", auroc, *map(_format_estimate, percentages)])
    footnote = f"{record.protocol.absent_episodes} absent episodes; all but AUROC use the default threshold."
    return f"{_format_table(lines)}\n{footnote}"


def _generate_footnotes(record: EvaluationRecord) -> Iterator[str]:
    protocol, row_ids = record.protocol, _get_row_ids(record)
    yield f"Brackets are {protocol.confidence:.0%} bootstrap intervals over query images; gains are paired."
    if min(sizes["queries"] for sizes in protocol.sets.values()) < _MIN_QUERY_COUNT:
        yield f"A set has fewer than {_MIN_QUERY_COUNT} query images, so the intervals are too narrow."
    if any(len(row.runs) > 1 for row in record.rows):
        yield "A row with several seeds is their mean, and its intervals include the variance between seeds."
    if any(row.seconds_shared and row.seconds is not None for row in record.rows):
        yield "* Includes cache hits and work shared between variants. To compare times: --no-cache --fresh."
    if record.reused_outcomes:
        yield f"{record.reused_outcomes} outcomes are cached from earlier runs; --fresh recomputes them."
    if protocol.subset:
        yield "A partial run averages over the classes in its subset. It is not the benchmark's score."
    for source, labels in group_by(record.published, lambda label: record.published[label].source).items():
        yield f"Published score of {', '.join(row_ids[label] for label in labels)}: {source}."
    if record.published:
        yield "Published scores are for all folds, the paper's networks and the method's own settings."
    yield from record.notes
    versions = ", ".join(f"{name} {version}" for name, version in record.environment["versions"].items())
    yield f"{versions}; {record.environment['cpu']}."
    yield record.tolerance
    failures = [f"{episode}: {message}" for episode, message in record.failures.items()]
    for prefix, messages in (("Warning", record.warnings), ("Skipped", failures)):
        yield from (f"{prefix}: {message}" for message in messages[:_MAX_PRINTED_MESSAGES])
        if len(messages) > _MAX_PRINTED_MESSAGES:
            yield f"{prefix}: {len(messages) - _MAX_PRINTED_MESSAGES} more, listed in record.json."


def _get_row_ids(record: EvaluationRecord) -> dict[str, str]:
    return {row.label: f"#{number}" for number, row in enumerate(record.rows, 1)}


def _format_estimate(estimate: Estimate, spec: str = ".1f") -> str:
    return f"{estimate.value:{spec}} [{estimate.low:{spec}}, {estimate.high:{spec}}]"


def _format_table(lines: Sequence[Sequence[str]]) -> str:
    """Align the columns, omitting those that are empty below the header."""
    columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
    padded = [
        [(cell.rjust if index else cell.ljust)(max(map(len, column))) for cell in column]
        for index, column in enumerate(columns)
    ]
    return "\n".join("  ".join(cells).rstrip() for cells in zip(*padded, strict=True))
