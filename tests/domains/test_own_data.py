import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import cbns
from cbns import InputError
from cbns.domains.data.batch import Objects
from cbns.domains.data.usable import UsableImages
from cbns.executors.grammar import Grammar
from cbns.executors.interpreter import execute
from cbns.models.perception.scenes import given_scene

DOMAIN_TEXT = """{
  "name": "cakes",
  "attributes": {"topping": ["none", "cherry"], "icing": ["pink", "white"]},
  "relations": {"left": [-1, 0], "above": [0, 1]},
  "layout": {"type": "free", "slots": 3, "image_size": [64, 48]}
}"""
CAKES = cbns.Domain(
    "cakes",
    {"topping": ("none", "cherry"), "icing": ("pink", "white")},
    {"left": (-1, 0), "above": (0, 1)},
    layout=cbns.Free(3, (64, 48)),
)
PINK = "scene.filter_icing[pink]"
ASKED = [
    ("a.png", "How many cakes?", "2", "scene.count", "train"),
    ("a.png", "=Any above the pink one?", "yes", f"{PINK}.unique.relate[above].exist", "train"),
    ("a.png", "Any left of the pink one?", "no", f"{PINK}.unique.relate[left].exist", "train"),
    ("b.jpg", "What is on the pink one?", "none", f"{PINK}.unique.query_topping", "val"),
    ("c.png", "How many cakes?", "0", "scene.count", "val"),
]
LABELLED = [
    ("a.png", 32, 72, "cherry", "pink"),
    ("a.png", 96.5, 24, "none", "white"),
    ("b.jpg", 10, 20, "none", "pink"),
    ("c.png", None, None, None, None),
]
SIZES = {"a.png": (128, 96), "b.jpg": (32, 96), "c.png": (64, 48)}


@pytest.fixture
def frame():
    return pd.DataFrame(ASKED, columns=["image", "question", "answer", "program", "split"], dtype=object)


@pytest.fixture
def objects():
    return pd.DataFrame(LABELLED, columns=["image", "x", "y", "topping", "icing"], dtype=object)


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for shade, (name, size) in enumerate(SIZES.items(), 1):
        Image.new("RGB", size, (60 * shade,) * 3).save(folder / name)
    return folder


@pytest.fixture
def data(frame, objects, photos):
    return cbns.from_frame(frame, CAKES, images=photos, objects=objects)


@pytest.fixture
def folder(data, tmp_path):
    data.save(tmp_path / "cakes")
    return tmp_path / "cakes"


def rows(data):
    return [(q.image, q.text, q.answer, str(q.program), name) for name, split in data.items() for q in split]


def seen(data):
    """For each question, its image's shade and size, and the objects as perception gets them."""
    found = []
    for split in data.values():
        labels = UsableImages(split).labels()
        for question in split:
            (pixels, size), scene = split.picture(question.image), labels[question.image]
            found.append((int(pixels.max()), size, scene.centres.tolist(), scene.attributes.tolist()))
    return found


SEEN = [
    *[(60, (128, 96), [[16, 36], [48.25, 12]], [[1, 0], [0, 1]])] * 3,
    (120, (32, 96), [[20, 10]], [[0, 0]]),
    (180, (64, 48), [], []),
]


def test_a_frame_and_its_saved_folder_give_the_same_data(data, folder, photos, caplog):
    assert (folder / "images" / "b.jpg").read_bytes() == (photos / "b.jpg").read_bytes()
    for opened in (data, cbns.load(folder)):
        assert (rows(opened), seen(opened)) == (ASKED, SEEN)
        assert [question.index for question in opened["val"]] == [3, 4]
        assert opened.domain.matches(CAKES)
    assert caplog.messages == []


def test_the_programs_give_the_answers_on_the_labelled_objects(data):
    for split in data.values():
        scene = given_scene(CAKES, Objects.of(CAKES, [split.scenes[q.image] for q in split]))
        outcome = execute(CAKES, CAKES.encode(q.program for q in split), scene)
        assert [CAKES.answers[best] for best in outcome.result.argmax(-1)] == [q.answer for q in split]


def test_centres_are_in_the_images_own_pixels_even_where_others_would_fit_better(frame, objects, photos):
    misleading = Image.new("RGB", SIZES["a.png"])
    misleading.paste("white", (70, 50, 90, 70))  # where x=40, y=30 lies after resizing, if not scaled
    misleading.save(photos / "a.png")
    data = cbns.from_frame(frame, CAKES, images=photos, objects=objects[:1].assign(x=40, y=30))
    assert UsableImages(data["train"]).labels()["a.png"].centres.tolist() == [[20, 15]]


def test_a_messy_frame_gives_the_same_data(frame, objects, photos):
    frame["image"] = ["a.png", "A.PNG ", photos / "a.png", "b", "photos\\c.png"]
    frame["answer"] = [2.0, True, " No.", "None", np.int64(0)]
    frame["split"] = ["train", "Train.", " TRAIN", "val", "Val"]
    frame.loc[1, "program"] = "Scene . filter_icing['Pink'].unique().relate[ above ].exist()"
    frame.loc[0, "program"] = CAKES.program("count(scene)")
    frame.loc[9] = [None, np.nan, pd.NA, " ", ""]
    objects = pd.concat([objects, objects[:1]]).replace({"b.jpg": "./b.jpg", "cherry": "Cherry"})
    data = cbns.from_frame(
        frame.rename(columns=lambda name: f" {name.upper()}").assign(notes="x"),
        CAKES,
        images=photos,
        objects=objects.rename(columns=str.title),
    )
    assert (rows(data), seen(data)) == (ASKED, SEEN)


@pytest.mark.parametrize(
    "convert",
    [Image.Image.copy, np.array, lambda image: torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255],
)
def test_images_in_memory_are_matched_by_their_pixels_and_saved(frame, objects, photos, tmp_path, convert):
    for table in (frame, objects):
        copies = [convert(Image.open(photos / name).convert("RGB")) for name in table["image"]]
        table["image"] = pd.Series(copies, dtype=object)
    data = cbns.from_frame(frame, CAKES, objects=objects)
    data.save(tmp_path / "saved")
    for opened in (data, cbns.load(tmp_path / "saved")):
        assert [row[0] for row in rows(opened)] == [f"image_00000{number}.png" for number in (0, 0, 0, 1, 2)]
        assert seen(opened) == SEEN


def test_an_image_in_memory_never_takes_the_name_of_a_file(frame, photos):
    (photos / "a.png").rename(photos / "image_000000.png")
    frame.at[0, "image"], frame.at[1, "image"] = np.full((4, 4, 3), 9, np.uint8), "image_000000.png"
    split = cbns.from_frame(frame[:2], CAKES, images=photos)["train"]
    assert [int(split.picture(question.image).pixels.max()) for question in split] == [9, 60]


def test_images_from_anywhere_are_saved_inside_the_folder_and_kept_apart(frame, photos, tmp_path):
    (inner := photos / "inner").mkdir()
    shutil.copy(photos / "c.png", inner / "a.png")
    frame["image"] = ["a.png", "../a.png", str(photos / "b.jpg"), "a.png", "../gone.png"]
    cbns.from_frame(frame.drop(columns="split"), CAKES, images=inner).save(tmp_path / "saved")
    split = cbns.load(tmp_path / "saved")["train"]
    assert [question.image for question in split] == ["a.png", "more/a.png", "b.jpg", "a.png", "../gone.png"]
    assert [int(split.picture(question.image).pixels.max()) for question in split[:4]] == [180, 60, 120, 180]
    assert "../gone.png" not in split.images


def test_only_an_image_and_a_question_are_needed(frame, photos, monkeypatch):
    monkeypatch.chdir(photos)
    data = cbns.from_frame(
        frame[["image", "question"]].assign(question_index=[7, 7, "q1", "007", None]), CAKES
    )
    assert [(q.index, q.answer, q.program) for q in data["train"]] == [
        (index, None, None) for index in (7, 7, "q1", "007", 4)
    ]
    assert (data["train"].scenes, data["train"].picture("b.jpg").source_size) == ({}, (32, 96))


def test_held_out_images_are_those_of_by_image_and_are_saved(frame, photos, tmp_path):
    plain = frame.drop(columns="split")
    for seed in range(3):
        cbns.from_frame(plain, CAKES, images=photos, held_out=1, seed=seed).save(tmp_path / "s", force=True)
        expected = cbns.from_frame(plain, CAKES, images=photos)["train"].by_image(1, seed=seed)
        assert [list(split) for split in cbns.load(tmp_path / "s").values()] == list(map(list, expected))
    with pytest.raises(InputError, match="has a split column, so held_out cannot be used"):
        cbns.from_frame(frame, CAKES, images=photos, held_out=1)


@pytest.mark.parametrize(
    ("table", "column", "value", "warning"),
    [
        (0, "split", "val", "1 of 3 images are in more than one split.* a.png, in train and val"),
        (0, "image", "gone.png", "1 of 4 images are missing. The first: gone.png"),
        (1, "image", "z.png", "labels of 1 images are not used, as no question.* z.png"),
        (1, "icing", None, "labels of 1 images are not used, as an object has a blank attribute.* a.png"),
    ],
)
def test_doubtful_data_gives_one_warning(frame, objects, photos, caplog, table, column, value, warning):
    (frame, objects)[table].loc[1, column] = value
    cbns.from_frame(frame, CAKES, images=photos, objects=objects)
    [message] = caplog.messages
    assert re.search(warning, message)


@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [
        ("image", None, "the image is blank"),
        ("image", b"\x89PNG", "an image is a path, .* not bytes"),
        ("image", np.full((4, 4, 3), -1.0), "pixels must be from 0 to 255"),
        ("question", np.nan, "the question is blank"),
        ("question", "??", "the question is empty"),
        ("split", "", "the split is blank"),
        ("answer", "NA", r"'NA' is not an answer \(known: 0 to 3, no, yes, none, cherry, pink, white;"),
        ("answer", -1, "'-1' is not an answer"),
        ("answer", 2.5, "'2.5' is not an answer"),
        ("answer", 4, "'4' is not an answer"),
        ("answer", 2, r"the last step \(exist\) can never give the row's answer, '2'"),
        ("program", "scene.filter_icing[blue].exist", r"unknown operation .*known: filter_icing\[pink\]"),
        ("program", "union(scene, scene.exist", "unbalanced brackets"),
        ("program", "scene.unique.exist", r"step 3 \(exist\) takes set but gets object"),
        ("program", "exist", r"step 1 \(exist\) lacks an input"),
        ("program", "scene", "in the program 'scene': the program does not end in one answer"),
    ],
)
def test_a_bad_question_names_its_row(frame, photos, column, value, cause):
    frame.index = list("vwxyz")
    frame.at["w", column] = value
    with pytest.raises(InputError, match=f"^the frame: row w: .*{cause}"):
        cbns.from_frame(frame, CAKES, images=photos)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda table: table.drop(columns="icing"), "objects: the column 'icing' is missing"),
        (lambda table: table.replace({"white": "blue"}), r"row 1: unknown icing 'blue' \(known: pink, white"),
        (lambda table: table.replace({96.5: "far"}), "row 1: x must be pixels .* not 'far'"),
        (lambda table: table.replace({24: -24}), "row 1: y must be pixels from the top left"),
        (lambda table: table.replace({24: None}), "row 1: the y is blank"),
        (lambda table: table[:3].assign(x=0.5, y=0.25), "give pixels, not shares of the image"),
        (
            lambda table: table.iloc[[0] * 4].assign(x=range(4)),
            "row 3: a.png has more objects than .* 3 slots",
        ),
        (lambda table: table.replace({10: 40}), "b.jpg: the object at x=40, y=20 is outside its 32 x 96"),
        (lambda table: table.to_dict(), "objects must be a pandas DataFrame, not dict"),
    ],
)
def test_bad_objects_name_their_cause(frame, objects, photos, change, cause):
    with pytest.raises(InputError, match=cause):
        seen(cbns.from_frame(frame, CAKES, images=photos, objects=change(objects)))


def test_a_grid_takes_questions_but_no_objects(objects, photos):
    frame = pd.DataFrame({"image": "a.png", "question": "is red a circle", "answer": [1, 0]})
    assert [q.answer for q in cbns.from_frame(frame, cbns.SHAPES, images=photos)["train"]] == ["yes", "no"]
    with pytest.raises(InputError, match="on a grid, perception learns from answers alone"):
        cbns.from_frame(frame, cbns.SHAPES, images=photos, objects=objects)


@given(st.integers(0, 2**32), st.sampled_from([CAKES, cbns.CLEVR, cbns.SHAPES]))
def test_any_printed_program_is_read_back(seed, domain):
    torch.manual_seed(seed)
    programs = [domain.decode(ids) for ids in Grammar(domain).simulate(5)]
    frame = pd.DataFrame({"image": "a", "question": "what", "program": list(map(str, programs))})
    assert [question.program for question in cbns.from_frame(frame, domain)["train"]] == programs


def test_saving_replaces_only_with_force_and_leaves_no_old_labels(frame, folder, photos):
    unlabelled = cbns.from_frame(frame, CAKES, images=photos)
    with pytest.raises(InputError, match="not an empty folder"):
        unlabelled.save(folder)
    cbns.load(folder).save(folder, force=True)
    assert seen(cbns.load(folder)) == SEEN
    unlabelled.save(folder, force=True)
    assert (rows(cbns.load(folder)), cbns.load(folder)["train"].scenes) == (ASKED, {})


def test_a_folder_written_by_hand_needs_only_a_domain_file(frame, objects, photos, tmp_path):
    frame.to_csv(photos / "Questions.CSV", sep=";", encoding="utf-8-sig")
    objects.to_csv(photos / "objects.tsv", sep="\t", index=False)
    with pytest.raises(InputError, match=r"Questions\.CSV needs a domain; add domain\.json, or use --domain"):
        cbns.load(photos)
    (file := tmp_path / "cakes.json").write_text(DOMAIN_TEXT)
    data = cbns.load(photos, domain=file)
    assert (rows(data), seen(data)) == (ASKED, SEEN)
    assert data.domain.matches(CAKES)
    assert cbns.from_frame(frame, str(file), images=photos).domain.matches(CAKES)


def test_a_folders_faults_matter_only_when_they_are_used(frame, folder, caplog):
    frame.loc[0, "answer"], frame.loc[4, "program"] = "many", "scene"
    frame.to_csv(folder / "questions.csv", index=False)
    (folder / "objects.csv").write_text("broken")
    val = cbns.load(folder)["val"]
    assert [question.answer for question in val] == ["none", "0"]
    with pytest.raises(InputError, match=r"questions\.csv: row 6: in the program 'scene'"):
        val.check_programs()
    assert not caplog.messages
    assert cbns.load(folder)["train"][0].answer is None
    assert "questions.csv: row 2: 'many' is not an answer" in caplog.text


def test_other_questions_keep_the_folders_images_and_objects(folder, tmp_path):
    (other := tmp_path / "other.csv").write_text("image,question\nb.jpg,Any cake?\n")
    val = cbns.load(folder, questions=other)["val"]
    assert [question.text for question in val] == ["Any cake?"]
    assert UsableImages(val).labels()["b.jpg"].centres.tolist() == [[20, 10]]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"attributes"', '"atributes"', "unknown field `atributes`"),
        ('"name": "cakes",', "", "missing required field `name`"),
        ('"cherry"', '"glace cherry"', "'glace cherry' must be one lower-case word"),
        ('"white"', '"none"', "'none' is reserved or used twice"),
        ('["pink", "white"]', '"pink"', r"Expected `array`, got `str` - at `\$.attributes"),
        ("[0, 1]", "[0, 0]", "the relation 'above' needs a direction"),
        ('"type": "free", ', "", r"missing required field `type` - at `\$.layout`"),
        ("48]}", "48]},", "malformed JSON .trailing comma"),
    ],
)
def test_a_bad_domain_file_names_its_cause(folder, refusal, tmp_path, old, new, cause):
    (file := tmp_path / "cakes.json").write_text(DOMAIN_TEXT.replace(old, new))
    line = refusal("train", "cbns", folder, "--domain", file, "--out", tmp_path / "run")
    assert re.search(rf"cakes\.json: .*{cause}", line)


@pytest.mark.parametrize("method", ["cbns", "prob-nmn"])
@pytest.mark.slow
def test_the_commands_run_on_the_shortest_domain_file(frame, folder, cli, refusal, tmp_path, method):
    (folder / "domain.json").unlink()
    frame.drop([1, 2]).to_csv(folder / "questions.csv")
    (file := tmp_path / "cakes.json").write_text(
        json.dumps({"name": "cakes", "attributes": CAKES.attributes})
    )
    run, steps = tmp_path / "run", ["--parser-steps", 2, "--perception-steps", 2]
    steps += ["--joint-steps", 1] * (method != "cbns")
    taught = "scene labels" if method == "cbns" else "answers"
    assert f"{taught} on 1 images" in cli("train", method, folder, "--domain", file, "--out", run, *steps)
    asked = [folder, "--domain", file, "--split", "val", "--model", run, "--draws", 2]
    lines = cli("predict", *asked, "--out", "-").splitlines()
    assert [json.loads(line)["question_index"] for line in lines] == [1, 2]
    assert json.loads(cli("evaluate", *asked, "--json"))["scored"] == 2
    assert "would overwrite" in refusal("predict", *asked, "--out", file)
