import gzip
import json
import pickle
import shutil

import h5py
import pytest
import toys
from PIL import Image

import cbns
from cbns import CLEVR, InputError
from cbns.domains.clevr.programs import to_graph
from cbns.domains.data.files import write_domain

CUBES = "scene.filter_shape[cube].count"
ROWS = toys.asked(
    ("How many cubes?", "two"), ("There\u2019s a ball?", 1), ("Its hue?", "mauve"), ("Any?", None)
)
ROWS[0]["program"] = CUBES
READ = [
    (0, "How many cubes?", "toys.png", "2", None, CUBES),
    (1, "There\u2019s a ball?", "toys.png", "yes", None, "None"),
    (2, "Its hue?", "toys.png", None, "mauve", "None"),
    (3, "Any?", "toys.png", None, None, "None"),
]
# Where the questions, the labels and the image lie.
LAYOUTS = {
    "published": ("questions/CLEVR_train_questions", "scenes/CLEVR_train_scenes.json", "images/train"),
    "side by side": ("CLEVR_train_questions", "CLEVR_train_scenes.jsonl", "images"),
    "generator": ("CLEVR_questions", "CLEVR_scenes.json", "images"),
    "tables": ("questions", "objects.xlsx", "images"),
}


def contents(split):
    return [(q.index, q.text, q.image, q.answer, q.unusable_answer, str(q.program)) for q in split]


def lay_out(root, layout, suffix=".json", rows=ROWS):
    questions, labels, images = LAYOUTS[layout]
    toys.write(root / (questions + suffix), rows)
    toys.write(root / labels, toys.OBJECTS if layout == "tables" else [toys.SCENE])
    (root / images).mkdir(parents=True)
    Image.new("RGB", (4, 4)).save(root / images / "toys.png")
    if layout == "tables":
        write_domain(CLEVR, root / "domain.json")
    return root


@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".csv", ".tsv", ".xlsx"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_format_gives_the_same_rows_in_every_layout(tmp_path, caplog, layout, suffix):
    inside = lay_out(tmp_path / "inside", layout, suffix)
    other = lay_out(tmp_path / "other", layout, rows=ROWS[3:])
    nameless = toys.write(tmp_path / f"mine{suffix}", ROWS).rename(tmp_path / "mine")
    for data in (cbns.load(inside), cbns.load(other, questions=nameless)):
        caplog.clear()
        split = data["train"]
        assert contents(split) == contents(pickle.loads(pickle.dumps(split.questions))) == READ
        assert "toys.png" in split.images and len(split.scenes["toys.png"].attributes) == 3
        [warning] = caplog.messages
        assert warning.startswith("1 of 4 answers are unusable, and are left out: 'mauve'")


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
@pytest.mark.parametrize("key", ["image_index", "image_id"])
def test_a_number_names_the_image_of_that_scene(tmp_path, key, suffix):
    file = toys.write(tmp_path / f"mine{suffix}", [{key: 0, "question": "Any?"}])
    assert cbns.load(lay_out(tmp_path / "data", "published"), questions=file)["train"][0].image == "toys.png"


def test_a_file_that_names_splits_gives_each_its_rows(clevr_original, tmp_path):
    rows = [{"image_index": 1, "question": "Any?", "split": name} for name in ("Train", "val", "train")]
    data = cbns.load(clevr_original, questions=toys.write(tmp_path / "mine.csv", rows))
    assert [(q.index, q.image) for q in data["val"]] == [(1, "CLEVR_val_000001.png")]
    assert [q.index for q in data["train"]] == [0, 2]


def test_spare_question_files_do_not_change_a_folders_layout(tmp_path):
    for layout, suffix in (("tables", ".csv"), ("generator", ".json")):
        toys.write(lay_out(tmp_path / layout, layout, suffix) / "more_questions.json", ROWS[:1])
        assert [contents(split) for split in cbns.load(tmp_path / layout).values()] == [READ]


def test_a_graph_survives_being_saved_in_a_table(tmp_path):
    rows = [ROWS[0] | {"program": to_graph(CLEVR.program(CUBES))}, *ROWS[1:]]
    cbns.load(lay_out(tmp_path / "data", "tables", rows=rows)).save(tmp_path / "saved")
    assert contents(cbns.load(tmp_path / "saved")["train"]) == READ


@pytest.mark.parametrize("layout", ["generator", "tables"])
def test_a_folder_without_splits_opens_under_any_name_and_says_so(tmp_path, caplog, layout):
    data = cbns.load(lay_out(tmp_path, layout, rows=ROWS[:1]))
    assert (list(data), "val" in data, data.get("val"), caplog.messages) == (["train"], False, None, [])
    assert data["val"] is data["train"]
    assert "has no splits, so 'val' is all its questions" in caplog.text


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: h5py.File(path, "w").close(), "it is an HDF5 file"),
        (lambda path: path.write_bytes(pickle.dumps(ROWS)), "it is a pickle"),
        (lambda path: path.write_bytes(gzip.compress(b"[]")), "it is a gzip archive"),
        (lambda path: shutil.move(shutil.make_archive(path, "zip", path.parent / "images"), path), "ZIP"),
        (lambda path: path.write_text('[\n{"question": "Any?", "answer": NaN}]'), "at 'NaN}]' in line 2"),
        (lambda path: path.write_text(json.dumps([{"question": "Any?"}])), "question 0: the image is blank"),
    ],
)
def test_what_is_not_read_is_named(tmp_path, write, cause):
    write(path := lay_out(tmp_path, "published") / "mine.dat")
    with pytest.raises(InputError, match=rf"mine\.dat: .*{cause}"):
        cbns.load(tmp_path, questions=path)["train"]


def test_a_folder_whose_only_questions_are_not_read_says_what_they_are(tmp_path):
    h5py.File(tmp_path / "val_questions.h5", "w").close()
    with pytest.raises(InputError, match=r"val_questions\.h5: it is an HDF5 file"):
        cbns.load(tmp_path)


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        ("tables", "objects.parquet"),
        ("tables", "Objects (1).csv"),
        ("tables", "objects.ods"),
        ("tables", "questions.jsonl"),
        ("published", "objects.csv"),
        ("published", "scenes/scenes.json"),
    ],
)
def test_a_file_of_labels_is_never_left_out_in_silence(tmp_path, caplog, layout, name):
    (path := lay_out(tmp_path, layout) / name).touch()
    cbns.load(tmp_path)
    assert f"the data leaves out {path.name}; it is read from" in caplog.text


@pytest.mark.parametrize(
    "coordinates",
    [
        lambda x, y: {"position": [x / 40 - 6, y / 40 - 4, 0.35]},
        lambda x, y: {"pixel_coords": [[x, y, 10], [480, 320]]},
    ],
)
def test_other_publishers_coordinates_give_the_same_relations(tmp_path, coordinates):
    things = [t | {"pixel_coords": None} | coordinates(*t["pixel_coords"][:2]) for t in toys.THINGS]
    toys.write(lay_out(tmp_path, "generator") / "CLEVR_scenes.json", [toys.SCENE | {"objects": things}])
    left, right, front, behind = cbns.load(tmp_path)["train"].scenes["toys.png"].relations[:, 2].tolist()
    assert (left, right, front, behind) == ([1, 1, 0], [0, 0, 0], [1, 0, 0], [0, 1, 0])


def test_an_empty_scene_file_is_refused(tmp_path):
    (lay_out(tmp_path, "generator") / "CLEVR_scenes.json").write_text("\n")
    with pytest.raises(InputError, match=r"CLEVR_scenes\.json: the file is empty"):
        dict(cbns.load(tmp_path)["train"].scenes)
