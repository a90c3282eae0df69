"""Predictions by image content and configuration. A threshold is a view of them."""

from collections.abc import Iterator
from dataclasses import replace

from masklike.storage.class_table import ClassTable
from masklike.storage.database import Database
from masklike.storage.entry import PARSE_ERRORS, ResultEntry
from masklike.storage.run_config import RunConfig, hash_run_config, hash_search_config


class PredictionTable:
    """The predictions of the current run configuration, one per image and set of passing classes.

    Attributes:
        run_config: The current configuration, or None if no job has been started.
        job_digest: Its hash, which is the `ResultEntry.job` of current predictions.
        is_interactive: The app started the job. An earlier prediction is then valid until it is replaced.
        command_digest: The search hash of the command's run that the app has continued, or "".
    """

    def __init__(self, database: Database, classes: ClassTable) -> None:
        self._database, self._classes = database, classes
        database.rollback_callbacks.append(self._reload_run_config)
        self._reload_run_config()

    def set_run_config(self, run_config: RunConfig | None, *, is_interactive: bool = False) -> None:
        """Set the configuration. Unless `is_interactive`, delete the predictions of other configurations."""
        search_digest = hash_search_config(run_config or {})
        if is_interactive and not self.is_interactive:
            self._database.set_setting("command_digest", self._search_digest if self.run_config else "")
        elif not is_interactive and search_digest != self._search_digest:
            self._database.execute("DELETE FROM predictions WHERE config != ?", search_digest)
            self._database.set_setting("command_digest", None)
        self._database.set_setting("run_config", run_config)
        self._reload_run_config()

    def transfer_predictions(self, old_config: RunConfig, new_config: RunConfig) -> None:
        """Reassign predictions to a configuration that differs only in class names."""
        statement = "UPDATE OR REPLACE predictions SET config = ? WHERE config = ?"
        self._database.execute(statement, hash_search_config(new_config), hash_search_config(old_config))

    def add_prediction(self, sha256: str, frame: int | None, entry: ResultEntry) -> None:
        """Store a result that was computed with `run_config`, replacing those of other configurations."""
        key = *_get_image_key(sha256, frame), self._search_digest
        if self.is_interactive:
            self._database.execute(
                "DELETE FROM predictions WHERE (sha256, frame) = (?,?) AND config != ?", *key
            )
        values = *key, (self.run_config or {})["min_score"], entry.to_json(self._classes)
        self._database.execute("REPLACE INTO predictions VALUES (?, ?, ?, ?, ?)", *values)

    def find_prediction(self, sha256: str, frame: int | None) -> ResultEntry | None:
        """Return exactly what inference would at the current threshold, or None if that is unknown."""
        with self._database.lock:
            config = self.run_config or {}
            for min_score, entry in self._select_entries(sha256, frame, "config = ?", self._search_digest):
                if view := apply_threshold(entry, min_score, config["min_score"], config["overlap"]):
                    return replace(view, job=self.job_digest)
        return None

    def find_nearest_prediction(self, sha256: str, frame: int | None) -> ResultEntry | None:
        """Return a prediction of any configuration, without the classes below the current threshold."""
        with self._database.lock:
            threshold = (self.run_config or {}).get("min_score", 0)
            clause = "1 ORDER BY min_score > ?3, abs(min_score - ?3)"
            for _, entry in self._select_entries(sha256, frame, clause, threshold):
                return entry.select_instances(_get_passing_classes(entry, threshold))
        return None

    def _select_entries(
        self, sha256: str, frame: int | None, clause: str, parameter: object
    ) -> Iterator[tuple[float, ResultEntry]]:
        statement = f"SELECT min_score, entry FROM predictions WHERE sha256 = ? AND frame = ? AND {clause}"
        for min_score, text in self._database.execute(statement, *_get_image_key(sha256, frame), parameter):
            try:
                entry = ResultEntry.from_json(text, self._classes)
            except PARSE_ERRORS:
                continue  # Inference reproduces it.
            yield min_score, entry

    def _reload_run_config(self) -> None:
        self.run_config: RunConfig | None = self._database.get_setting("run_config")
        self.job_digest = hash_run_config(self.run_config)
        self._search_digest: str = hash_search_config(self.run_config or {})
        command_digest = self._database.get_setting("command_digest")
        self.is_interactive, self.command_digest = command_digest is not None, command_digest or ""


def apply_threshold(entry: ResultEntry, old: float, new: float, overlap: bool) -> ResultEntry | None:
    """Derive the result at threshold `new` from the one computed at `old`, or return None if inexact.

    Without `overlap`, a class that passed may have taken pixels or whole instances from the others. The
    result does not show that, so removing the class needs inference unless no class remains.
    """
    computed, passing = _get_passing_classes(entry, old), _get_passing_classes(entry, new)
    if passing == computed or not passing or (overlap and passing < computed):
        return entry.select_instances(passing)
    return None


def _get_passing_classes(entry: ResultEntry, threshold: float) -> set[str]:
    return {name for name, score in entry.scores.items() if score >= threshold}


def _get_image_key(sha256: str, frame: int | None) -> tuple[str, int]:
    return sha256, -1 if frame is None else frame
