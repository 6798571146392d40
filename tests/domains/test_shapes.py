import shutil

import numpy as np
import pytest
import torch

import cbns
from cbns import SHAPES, Domain, Grid, InputError
from cbns.domains.shapes.reader import from_s_expression, to_s_expression


def contents(split):
    return [(q.words, q.answer, q.program) for q in split]


@pytest.fixture
def folder(shapes_folder, tmp_path):
    return shutil.copytree(shapes_folder, tmp_path / "shapes")


def test_s_expressions_convert_both_ways():
    program = from_s_expression(SHAPES, "(is blue (above (left_of circle)))")
    assert str(program) == "is(find[blue], find[circle].shift[left_of].shift[above])"
    assert to_s_expression(program) == "(is blue (above (left_of circle)))"


def test_what_is_generated_reads_back_and_depends_on_the_seed_alone(tmp_path):
    made = cbns.generate("shapes", images=64, seed=3, out=tmp_path)["train"]
    for same in (cbns.load(tmp_path)["train"], cbns.generate("shapes", images=64, seed=3)["train"]):
        assert contents(same) == contents(made)
        assert torch.equal(same.picture("5").pixels, made.picture("5").pixels)
    assert contents(cbns.generate("shapes", images=64, seed=4)["train"]) != contents(made)
    with pytest.raises(InputError, match="not an empty folder"):
        cbns.generate("shapes", images=64, out=tmp_path)


def test_generated_splits_share_no_question(shapes):
    train, val, test = ({question.text for question in shapes[name]} for name in ("train", "val", "test"))
    assert not (train & val or train & test or val & test)


def test_a_new_domain_is_drawn_as_its_answers_say(tmp_path):
    domain = Domain(
        "lamps", {"glow": ("dim", "bright")}, {}, ("find", "count"), Grid(np.int64(2), 4, cell_pixels=3)
    )

    def draw_cell(thing, pixels, rng):
        return np.full((pixels, pixels, 3), (200 if thing["glow"] == "bright" else 50, 0, 0), np.uint8)

    cbns.generate(domain, draw_cell=draw_cell, images=40, out=tmp_path)
    train = cbns.load(tmp_path)["train"]
    assert train.domain == domain
    for question in train:
        red = train.picture(question.image).pixels[0, ::3, ::3]
        assert int((red == (200 if "bright" in question.words else 50)).sum()) == int(question.answer)


def test_files_as_people_save_them_read_the_same(shapes, folder):
    for suffix in (".query_str.txt", ".query", ".output"):
        path = folder / f"val{suffix}"
        lines = [f" {line.upper()} " for line in path.read_text().splitlines()]
        path.write_text("\n".join(["", *lines[:5], "", *lines[5:], "", ""]), "utf-8-sig", newline="\r\n")
    assert contents(cbns.load(folder)["val"]) == contents(shapes["val"])


def test_files_of_unequal_length_are_named(folder):
    (folder / "val.output").write_text("true\nfalse\n")
    with pytest.raises(InputError, match=r"val\.output: 2 rows, but val\.query_str\.txt has 256"):
        cbns.load(folder)["val"]


def test_a_pickled_array_is_refused(folder):
    np.save(folder / "val.input.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(InputError, match=r"val\.input\.npy: not a whole array"):
        cbns.load(folder)["val"]


def test_the_published_files(real_data):
    data = cbns.load(real_data / "shapes")
    assert [len(data[name]) for name in ("train", "train.tiny", "val")] == [13_568, 64, 1024]
    assert len({question.program for question in data["train"]}) == 212
    assert round(np.mean([question.answer == "no" for question in data["val"]]), 3) == 0.615


@pytest.mark.parametrize(("values", "cause"), [("dim", "not one string"), (("true", "false"), "reserved")])
def test_values_that_would_be_misread_are_refused(values, cause):
    with pytest.raises(InputError, match=cause):
        Domain("lamps", {"glow": values}, {}, ("find", "count"), Grid(2, 2))
