import json
import shutil
from dataclasses import replace

import pytest
import torch
from flat_clevr import QUESTIONS, SCENES, edit
from PIL import Image

import cbns
from cbns import CLEVR, InputError
from cbns.domains.clevr.programs import from_graph, to_graph
from cbns.domains.data.images import GivenImages
from cbns.domains.data.usable import UsableImages

VAL = QUESTIONS.format("val")


def contents(split):
    return [(q.index, q.words, q.image, q.answer, q.program) for q in split]


def test_the_release_format(clevr):
    val = clevr["val"]
    assert (list(clevr), len(val), len(val.scenes)) == (["train", "val"], 12, 4)
    assert str(val[0].program) == f"scene.filter_color[{val[0].words[2]}].count"
    assert val.picture(val[0].image).pixels.shape == (3, 320, 480)


def test_the_generators_format_reads_the_same(clevr, clevr_folder):
    def as_generated(question):
        answer = question["answer"]
        question["answer"] = (
            int(answer) if answer.isdigit() else {"yes": True, "no": False}.get(answer, answer)
        )
        for node in question["program"]:
            node.update(type=node.pop("function"), side_inputs=node.pop("value_inputs"), _output=[])

    edit(clevr_folder, VAL, as_generated)
    assert contents(cbns.load(clevr_folder)["val"]) == contents(clevr["val"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_encodings_and_line_ends_change_nothing(clevr, clevr_folder, encoding):
    text = json.dumps(json.loads((clevr_folder / VAL).read_text()), indent=2)
    (clevr_folder / VAL).write_text(f"\n{text}\n\n", encoding=encoding, newline="\r\n")
    assert contents(cbns.load(clevr_folder)["val"]) == contents(clevr["val"])


def test_case_and_punctuation_in_names_change_nothing(clevr, clevr_folder):
    def retype(record, key):
        record[key] = f" {record[key].upper()}."

    edit(clevr_folder, VAL, lambda question: retype(question["program"][1], "function"))
    edit(clevr_folder, SCENES.format("val"), lambda scene: retype(scene["objects"][0], "color"))
    val = cbns.load(clevr_folder)["val"]
    assert contents(val) == contents(clevr["val"])
    assert all(
        torch.equal(s.attributes, clevr["val"].scenes[name].attributes) for name, s in val.scenes.items()
    )


@pytest.mark.parametrize("key", ["question_index", "image_filename", "image_index"])
def test_a_field_that_follows_from_the_others_may_be_absent(clevr, clevr_folder, key):
    edit(clevr_folder, VAL, lambda question: question.pop(key))
    assert contents(cbns.load(clevr_folder)["val"]) == contents(clevr["val"])


def test_labels_may_be_present_for_some_questions(clevr_folder):
    edit(clevr_folder, VAL, lambda q: q["question_index"] % 2 and (q.pop("answer"), q.update(program=[])))
    shutil.rmtree(clevr_folder / "scenes")
    val = cbns.load(clevr_folder)["val"]
    assert [(q.answer is None, q.program is None) for q in val[:2]] == [(False, False), (True, True)]
    assert not val.scenes


def test_a_question_file_keeps_the_splits_images_and_scenes(clevr_folder, tmp_path):
    path = tmp_path / "mine.json"
    path.write_text(json.dumps({"questions": [{"question": "Any toys?", "image_index": 2, "answer": "Yes"}]}))
    shutil.rmtree(clevr_folder / "questions")
    val = cbns.load(clevr_folder, questions=path)["val"]
    assert contents(val) == [(0, ("any", "toys"), "CLEVR_val_000002.png", "yes", None)]
    assert val[0].image in val.scenes and val[0].image in val.images


def test_images_saved_again_are_found_and_their_labels_still_fit(clevr, clevr_folder):
    for path in (clevr_folder / "images" / "train").iterdir():
        Image.open(path).resize((960, 640)).save(path.with_suffix(".JPG"), quality=95)
        path.unlink()
    ours, theirs = UsableImages(cbns.load(clevr_folder)["train"]), UsableImages(clevr["train"])
    for name, scene in theirs.labels().items():
        assert (ours.pixels(name).float() - theirs.pixels(name)).abs().mean() < 2
        torch.testing.assert_close(ours.labels()[name].centres, scene.centres)


def test_relations_follow_from_coordinates_where_they_are_absent(clevr, clevr_folder):
    edit(clevr_folder, SCENES.format("val"), lambda scene: scene.pop("relationships"))
    for name, scene in cbns.load(clevr_folder)["val"].scenes.items():
        assert torch.equal(scene.relations, clevr["val"].scenes[name].relations)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda q: q.update(question=" ?! "), "question 0: the question is empty"),
        (lambda q: q.update(question="very " * 201), "the limit is 200"),
        (lambda q: q["program"][1].update(function="paint"), "question 0: unknown operation 'paint"),
        (lambda q: q["program"][1].update(inputs=[2]), "does not come before it"),
        (lambda q: q["program"].pop(), "does not end in one answer"),
    ],
)
def test_a_bad_question_names_the_file_and_the_cause(clevr_folder, change, cause):
    edit(clevr_folder, VAL, change)
    with pytest.raises(InputError, match=f"CLEVR_val_questions.json: .*{cause}"):
        cbns.load(clevr_folder)["val"].check_programs()


def test_a_graph_that_doubles_at_every_node_is_refused():
    graph = [{"function": "scene"}, *({"function": "union", "inputs": [n, n]} for n in range(38))]
    with pytest.raises(InputError, match="limit of 40 steps"):
        from_graph(CLEVR, [*graph, {"function": "count", "inputs": [38]}])


@pytest.mark.slow
def test_real_programs_convert_both_ways(real_data):
    data = cbns.load(real_data / "clevr")
    for program in {question.program for split in data.values() for question in split}:
        assert from_graph(CLEVR, to_graph(program)) == program == CLEVR.program(str(program))


def test_clevr_humans_has_answers_and_no_programs(real_data):
    [path] = (real_data / "clevr-humans").glob("**/*val*.json")
    val = cbns.load(real_data / "clevr", questions=path)["val"]
    assert [question.index for question in val] == list(range(273))
    assert all(question.answer in CLEVR.answers and question.program is None for question in val)


@pytest.mark.parametrize("size", [(480, 270), (440, 300), (512, 341)])
@pytest.mark.parametrize("scenes_follow", [False, True])
def test_labels_fit_real_images_that_were_resized_a_little(real_data, size, scenes_follow):
    original = cbns.load(real_data / "clevr")["val"]
    names = [name for name in original.scenes if name in original.images][:4]
    original = original[[question.image in names for question in original]]
    pictures = {name: Image.open(real_data / "clevr/images/val" / name).resize(size) for name in names}
    scale = torch.tensor(size) / torch.tensor([480, 320]) if scenes_follow else 1
    scenes = {name: replace(scene, centres=scene.centres * scale) for name, scene in original.scenes.items()}
    labels = UsableImages(
        replace(original, images=GivenImages(pictures), read_scenes=lambda: scenes)
    ).labels()
    assert labels
    for name, scene in labels.items():
        torch.testing.assert_close(scene.centres, original.scenes[name].centres)


def test_a_scene_must_say_which_image_it_is_of(clevr_folder):
    edit(
        clevr_folder,
        SCENES.format("val"),
        lambda scene: (scene.pop("image_index"), scene.pop("image_filename")),
    )
    with pytest.raises(InputError, match="scene 0: it has neither"):
        dict(cbns.load(clevr_folder)["val"].scenes)
