import json

import pytest
from box_folders import WRITERS, coco_file, put, write_coco
from PIL import Image
from toy_boxes import picture

import cbns
from cbns.domains.boxes.photos import domain_of
from cbns.domains.boxes.wordings import written_pairs
from cbns.domains.data.naming import NamingVocabulary
from cbns.domains.data.text import question_words
from cbns.domains.data.vocabulary import Vocabulary

OWN = domain_of(["White-Pawn", "black pawn", "RBC", "TrafficCone", "Platelets", "7", "count", "Person"], {})


def named(domain, text):
    return [
        one.token
        for one in NamingVocabulary(domain, Vocabulary(["how", "many"])).mentioned(question_words(text))
    ]


@pytest.mark.parametrize(
    ("text", "token"),
    [
        ("white pawns", "filter_class[white_pawn]"),
        ("WHITE_PAWN", "filter_class[white_pawn]"),
        ("pawns", "among[pawn]"),
        ("RBCs", "filter_class[rbc]"),
        ("red blood cells", "filter_class[rbc]"),
        ("traffic cones", "filter_class[trafficcone]"),
        ("a platelet", "filter_class[platelets]"),
        ("platlets", "filter_class[platelets]"),
        ("people", "filter_class[person]"),
        ("7s", "filter_class[class_7]"),
        ("counts", "filter_class[class_count]"),
        ("twenty-one", "number[21]"),
    ],
)
def test_a_class_is_found_however_it_is_written(text, token):
    assert named(OWN, f"How many {text}?") == [token]


def test_classes_that_are_letters_or_digits_leave_the_questions_own_words_alone():
    domain = domain_of(["A", "B", "I", "2", "3", "red blood cell", "white blood cell"], {})
    assert named(domain, "Is there a B?") == ["filter_class[b]"]
    assert named(domain, "Is there an A?") == ["filter_class[a]"]
    assert named(domain, "Are there 2 3s?") == ["number[2]", "filter_class[class_3]"]
    assert named(domain, "How many blood cells?") == ["among[blood_cell]"]


def test_the_longest_name_prevails_and_a_real_word_is_no_slip():
    assert named(cbns.PHOTOS, "hot dogs, teddy bears and mice") == [
        f"filter_class[{name}]" for name in ("hot_dog", "teddy_bear", "mouse")
    ]
    assert named(cbns.PHOTOS, "How many houses, cubes or ATVs?") == []


@pytest.mark.parametrize("domain", [cbns.PHOTOS, domain_of(["widget"], {})], ids=["photos", "one class"])
def test_a_written_question_names_all_that_its_program_points_at(domain):
    vocabulary = NamingVocabulary(domain, Vocabulary([]))
    pointed = {one.token for one in vocabulary.mentions}
    for words, program in written_pairs(domain, 300, 0):
        program.check()
        assert pointed.intersection(token.text for token in program) <= {
            one.token for one in vocabulary.mentioned(words)
        }


@pytest.mark.parametrize("write", WRITERS.values() if isinstance(WRITERS, dict) else WRITERS)
def test_questions_are_written_from_the_boxes_of_each_layout(write, tmp_path):
    shown = picture(["Ripe-Berry", "Ripe-Berry", "Box"])
    data = cbns.load(
        write(tmp_path, {"train": [shown, picture(["green berry"])], "valid": [shown, picture([])]})
    )
    assert data.domain.classes == ("box", "green_berry", "ripe_berry")
    assert data.domain.groups == {"berry": ("green_berry", "ripe_berry")}
    answers = [(question.text, question.answer) for question in data["val"]]
    assert answers[:7] == [
        ("How many boxes are there?", "1"),
        ("How many green berries are there?", "0"),
        ("How many ripe berries are there?", "2"),
        ("Is there a box?", "yes"),
        ("Is there a green berry?", "no"),
        ("Is there a ripe berry?", "yes"),
        ("How many objects are there?", "3"),
    ]
    assert {answer for _, answer in answers[9:]} == {"0", "no"}


def test_classes_that_differ_only_in_a_sign_are_not_merged_in_silence(tmp_path):
    objects = [(name, (0, 0, 9, 9)) for name in ("A+", "A-")]
    with pytest.raises(cbns.InputError, match="cannot tell the classes"):
        cbns.load(write_coco(tmp_path, {"train": [(Image.new("RGB", (20, 20)), objects)]}))


def test_a_crowd_is_present_but_is_not_counted(tmp_path):
    write_coco(tmp_path, {"train": [picture(["Box", "Ripe-Berry"])]})
    [path] = tmp_path.rglob("*.json")
    labels = json.loads(path.read_text())
    labels["annotations"][0]["iscrowd"] = 1
    path.write_text(json.dumps(labels))
    answers = {question.text: question.answer for question in cbns.load(tmp_path)["train"]}
    assert answers == {
        "How many ripe berries are there?": "1",
        "Is there a box?": "yes",
        "Is there a ripe berry?": "yes",
    }


def test_labels_are_read_as_a_given_domains_classes_and_the_others_are_named(tmp_path, caplog):
    image = Image.new("RGB", (20, 20))
    objects = [("Aeroplane", (0, 0, 9, 9)), ("orange", (9, 9, 19, 19)), ("widget", (0, 9, 9, 19))]
    [scene] = cbns.load(write_coco(tmp_path, {"val": [(image, objects)]}), domain=cbns.PHOTOS)[
        "val"
    ].scenes.values()
    assert [cbns.PHOTOS.classes[row] for row in scene.attributes[:, 0]] == ["airplane", "orange_fruit"]
    assert "'widget'" in caplog.text


@pytest.mark.parametrize(
    ("questions", "annotations"),
    [
        ("v2_OpenEnded_mscoco_val2014_questions.json", "v2_mscoco_val2014_annotations.json"),
        ("Questions/OpenEnded_mscoco_val2014_questions.json", "Annotations/mscoco_val2014_annotations.json"),
    ],
)
def test_vqas_published_files_are_read(tmp_path, questions, annotations):
    asked = ["How many dogs?", "What sport is this?", "Is it grey?", "What color is it?"]
    answers = [
        {"multiple_choice_answer": "2"},
        {"multiple_choice_answer": "table tennis"},
        {"answers": [{"answer": "no"}, {"answer": "yes"}, {"answer": "yes"}]},
        {"multiple_choice_answer": "grey"},
    ]
    contents = {
        questions: {
            "questions": [
                {"image_id": 42, "question": text, "question_id": 420 + n} for n, text in enumerate(asked)
            ]
        },
        annotations: {
            "annotations": [{"question_id": 420 + n, **one} for n, one in enumerate(answers)][::-1]
        },
    }
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content), encoding="utf-8-sig")
    (tmp_path / "val2014").mkdir()
    Image.new("RGB", (30, 20)).save(tmp_path / "val2014" / "COCO_val2014_000000000042.jpg")
    val = cbns.load(tmp_path)["val"]
    assert [(one.index, one.answer) for one in val] == [
        (420, "2"),
        (421, "table_tennis"),
        (422, "yes"),
        (423, "gray"),
    ]
    assert val.domain == cbns.PHOTOS and val.picture(val[0].image).source_size == (30, 20)


def test_the_real_photographs_have_their_published_questions(real_data):
    val = cbns.load(real_data / "photos")["val"]
    assert (len(val), len(val.scenes), sum(one.words[:2] == ("how", "many") for one in val)) == (
        1350,
        450,
        189,
    )


@pytest.mark.parametrize(
    "files",
    [
        {"notes.xml": "<annotation><object></annotation>"},
        {"config.yaml": "names: [a", "labels/notes.txt": "none"},
        {"masks.json": json.dumps(coco_file([("a.png", (48, 32), [("cube", (0, 0, 9, 9))])], ["cube"]))},
    ],
    ids=["voc", "yolo", "coco"],
)
def test_another_programs_boxes_do_not_hide_clevr_or_shapes(files, clevr_folder, tmp_path):
    cbns.generate("shapes", images=16, out=tmp_path / "shapes")
    for folder, domain in ((clevr_folder, cbns.CLEVR), (tmp_path / "shapes", cbns.SHAPES)):
        (folder / "domain.json").unlink(missing_ok=True)
        for name, content in files.items():
            put(folder / name, content)
        assert cbns.load(folder).domain == domain
