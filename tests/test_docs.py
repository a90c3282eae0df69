"""Check the manual's links, preset table and API list, and run its examples with the default networks."""

import pkgutil
import re
from pathlib import Path

import pytest
from doc_examples import ROOT, get_code_blocks, parse_commands, read_page
from PIL import Image
from scenes import EXAMPLE_COINS, compute_iou, make_background, make_scene

import masklike
from masklike.cli import main
from masklike.core.settings import PRESETS
from masklike.models.checkpoints import CHECKPOINTS

PAGES = ["README.md", "CONTRIBUTING.md", *(f"docs/{page.name}" for page in sorted(ROOT.glob("docs/*.md")))]
QUERY_PIXELS, QUERY_LABELS = make_scene((300, 360), 2, 90, 2)


@pytest.fixture
def example_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reference_pixels, reference_labels = make_scene((360, 360), 1, 100, 1, coins=EXAMPLE_COINS)
    images = {
        "cat.jpg": reference_pixels,
        "cat.png": reference_labels > 0,
        "garden.jpg": QUERY_PIXELS,
        "photos/1.jpg": QUERY_PIXELS,
        "lawn.jpg": make_background((200, 200), 9),
        **{f"empty/{seed}.jpg": make_background((200, 200), seed) for seed in range(5)},
    }
    for name, pixels in images.items():
        Path(name).parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(name)


@pytest.mark.parametrize("page", ["README.md", "docs/library.md"])
def test_code_examples_run(example_files, page):
    namespace = {}
    for code in get_code_blocks(page, "python"):
        exec(code, namespace)
    assert compute_iou(namespace["result"].mask, QUERY_LABELS > 0) > 0.9
    for argv in parse_commands("".join(get_code_blocks(page, "sh"))):
        if argv[0] != "app":
            assert main(argv) == 0
    assert Path("out/masks/1.png").is_file()


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve_in_repository(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_page(page)):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]


def test_preset_table_matches_settings():
    rows = {
        row.split("`")[1]: row for row in read_page("docs/models.md").splitlines() if row.startswith("| `")
    }
    for name, preset in PRESETS.items():
        assert {preset.encoder, preset.decoder} <= CHECKPOINTS.keys()
        assert f"`{preset.encoder}` at {preset.encoder_side}²" in rows[name]
        assert f"`{preset.decoder}` at {preset.decoder_side}²" in rows[name]


def test_api_reference_imports_and_covers_top_level_exports():
    import_paths = re.findall(r"^::: (.*)", read_page("docs/api.md"), re.MULTILINE)
    documented_objects = {pkgutil.resolve_name(import_path) for import_path in import_paths}
    assert {getattr(masklike, name) for name in masklike.__all__} <= documented_objects
