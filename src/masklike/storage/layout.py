"""File and subdirectory names in an output directory."""

STATE = "masklike-state"
MASKS = "masks"
INSTANCE_MASKS = "instance-masks"  # The track ids of volumes whose masks hold classes.
OVERLAYS = "overlays"
EXPORTS = "exports"
RESULTS_CSV = "results.csv"
CONTACT_SHEET = "contact-sheet.jpg"
EXAMPLES = "examples.jpg"
STAGES = "stages.png"

SUFFIXES = {MASKS: ".png", OVERLAYS: ".jpg"}  # The subdirectories with one file per image.
RESULT_NAMES = (MASKS, OVERLAYS, RESULTS_CSV, CONTACT_SHEET, EXAMPLES, STAGES)
TRACK_DIRECTORIES = (MASKS, INSTANCE_MASKS, EXPORTS, STATE)  # Those of a tracking run.

# In the state directory.
DATABASE = "store.sqlite3"
TRACK_DATABASE = "tracks.sqlite3"
CONCEPT = "concept.masklike"
RUN_CONCEPT = "run-concept.masklike"  # The concept of the command's run that the app has opened.
FORMAT_MARKER = "run.json"  # Every version reads its "format" key, so older ones reject a newer directory.


def get_output_name(stem: str, kind: str = MASKS) -> str:
    """Return the path of a mask or overlay relative to the output directory."""
    return f"{kind}/{stem}{SUFFIXES[kind]}"
