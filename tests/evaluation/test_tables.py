import numpy as np
import pytest
from evaluation.synthetic_datasets import HEADER, get_sample_names, save_image, write_labeled_set

from masklike.core.errors import InputError
from masklike.evaluation.benchmarks import load_benchmark
from masklike.evaluation.benchmarks import table as table_module


def list_episodes(path, **options):
    episodes = load_benchmark(str(path), **options).episodes
    return [(episode.set_name, episode.class_name, *get_sample_names(episode)) for episode in episodes]


def test_shots_select_first_references(table_path):
    assert list_episodes(table_path)[0] == ("shapes", "square", "001", "002")
    assert [len(row) for row in list_episodes(table_path, shots=5)] == [5, 5, 5, 4, 4]


def map_lines(transform):
    return lambda text: "\n".join(map(transform, text.splitlines()))


SPREADSHEET_DIALECTS = {
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "semicolons": lambda text: "sep=;\n" + text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "title and empty rows": lambda text: "My episodes,,,\n,,,\n" + text.replace("\n", "\n,,,\n\n"),
    "quoted": map_lines(lambda line: ", ".join(f'"{cell}"' for cell in line.split(","))),
    "padded": lambda text: text.replace(",", " , ").replace("002 003", "002\xa0 003"),
    "capitals": lambda text: text.replace(HEADER, HEADER.title()),
    "other columns": map_lines(lambda line: ",".join(["note", *reversed(line.split(",")), ""])),
    "zeros dropped": lambda text: text.replace(",001,", ",1,").replace(",002,", ",2,"),
    "extensions": lambda text: text.replace(",a,b", ",a.jpg,b.jpg"),
    "joined tables": lambda text: text.replace("cells,cell,a", f"{HEADER}\ncells,cell,a"),
}


@pytest.mark.parametrize("transform", SPREADSHEET_DIALECTS.values(), ids=SPREADSHEET_DIALECTS)
def test_spreadsheet_dialects_are_equivalent(table_path, transform):
    expected = list_episodes(table_path, shots=2)
    table_path.write_bytes(transform(table_path.read_text()).encode())
    assert list_episodes(table_path, shots=2) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "needs the header"),
        (b"image,mask\na,b", "needs the header"),
        (HEADER.encode(), "lists no episodes"),
        (HEADER.encode("utf-16"), "CSV UTF-8"),
        (f"{HEADER}\n\nshapes,square,001".encode(), "line 3: 'references' is empty"),
        (f"{HEADER}\nshapes,square,001,002,003".encode(), "line 2: more cells"),
        (f"{HEADER}\nshapes,square,009,002".encode(), "line 2: .*images has no image named '009'"),
        (f"{HEADER}\nshapes,circle,001,002".encode(), "line 2: .*circle has no image named '002'"),
        (f'{HEADER}\nshapes,"square,001,002'.encode(), "line 2: .*Save it as CSV"),
    ],
)
def test_invalid_table_error_names_cause(table_path, content, message):
    table_path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        list_episodes(table_path)


def test_ambiguous_id_without_leading_zeros_is_rejected(table_path):
    write_labeled_set(table_path.parent / "shapes", ["01"])
    table_path.write_text(f"{HEADER}\nshapes,square,1,002")
    with pytest.raises(InputError, match="could be 001 or 01"):
        list_episodes(table_path)


def test_oversized_table_is_rejected(table_path):
    with table_path.open("ab") as file:
        file.truncate(table_module.MAX_TABLE_BYTES + 1)
    with pytest.raises(InputError, match="over the limit"):
        list_episodes(table_path)


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("row", [[0, 128, 255], [0, 128, 0], [255, 0, 255], [255, 255, 255]])
def test_trimap_255_is_foreground_and_128_is_ignored(table_path, row, channels):
    values = np.pad([row], ((1, 38), (1, 44)), constant_values=row[0])
    planes = [values] * min(channels, 3) + [np.full_like(values, 255)] * (channels == 4)
    save_image(table_path.parent / "shapes/masks/square/001.png", np.dstack(planes).squeeze())
    _, mask, ignore_mask, _ = load_benchmark(str(table_path)).episodes[0].query.read()
    assert np.array_equal(mask, values == 255)
    assert np.array_equal(ignore_mask, values == 128)


def test_subsets_are_nested_and_keep_all_episodes_of_query(tmp_path):
    ids = [str(number) for number in range(12)]
    write_labeled_set(tmp_path / "s", ids, ["a", "b"])
    rows = [f"s,{name},{query},0" for name in "ab" for query in ids]
    (tmp_path / "t.csv").write_text("\n".join([HEADER, *rows]))
    complete = load_benchmark(str(tmp_path / "t.csv"))
    smaller, larger = complete.select_subset(max_queries=3), complete.select_subset(max_queries=7)
    assert (len(smaller.episodes), len(larger.episodes)) == (6, 14)
    assert set(smaller.episodes) < set(larger.episodes)
    assert smaller.subset_description == "at most 3 query images a set"
    assert complete.select_subset(["s"], max_queries=12).subset_description == ""


def test_sets_are_selected_by_name_or_fold_number(table_path, data_directory):
    assert load_benchmark(str(table_path)).select_subset(["cells"]).subset_description == "only cells"
    assert (
        load_benchmark("isaid-5i", data_directory=data_directory)
        .select_subset(["2", "fold0"])
        .subset_description
        == "only fold0, fold2"
    )
    with pytest.raises(InputError, match="Choose one of: shapes, cells"):
        load_benchmark(str(table_path)).select_subset(["coco"])
    with pytest.raises(InputError, match="no row in cells"):
        load_benchmark(str(table_path), absent_table=table_path.with_name("absent.csv")).select_subset(
            ["cells"]
        )


def test_development_tables_load(sample_directory):
    benchmark = load_benchmark(
        str(sample_directory / "suite/full.csv"), absent_table=sample_directory / "suite/absent.csv"
    )
    assert (len(benchmark.episodes), len(benchmark.absent_episodes)) == (647, 280)
