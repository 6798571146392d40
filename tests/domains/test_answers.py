import pandas as pd
import pytest
import toys

import cbns
from cbns import CLEVR, InputError
from cbns.domains.data.text import question_words


def answers(root, rows, domain=CLEVR):
    toys.write(root / "CLEVR_questions.json", rows)
    return [(q.answer, q.unusable_answer) for q in cbns.load(root, domain=domain)["train"]]


def test_answers_as_people_write_them(tmp_path):
    spelled = {
        "3": [3, 3.0, "03", "3.00", "3,0", " Three.", "+3", "\uff13"],
        "0": ["zero", "00"],
        "21": ["twenty-one", "Twenty one"],
        "yes": [True, "Y", "yes!", "TRUE"],
        "no": [False, "n"],
        "gray": ["Grey"],
        "metal": ["metallic", "shiny"],
        "sphere": ["ball", "spheres"],
        None: [None, "", " "],
    }
    rows = toys.asked(*(("How many?", text) for texts in spelled.values() for text in texts))
    assert answers(tmp_path, rows) == [(label, None) for label, texts in spelled.items() for _ in texts]


def test_what_is_outside_the_domain_is_never_taken_for_an_answer(tmp_path, caplog):
    given = [
        -1,
        "\u22121",
        "\u20131",
        "- 1",
        ".5",
        2.5,
        ">3",
        "3+",
        "1,000",
        25,
        "1 2",
        "not red",
        "<b>red</b>",
    ]
    rows = toys.asked(*(("How many?", answer) for answer in given))
    assert answers(tmp_path, rows) == [(None, str(answer)) for answer in given]
    assert "13 of 13 answers are unusable" in caplog.text and "and 8 others" in caplog.text


def test_a_domains_own_word_is_no_synonym(tmp_path):
    domain = cbns.Domain("signs", {"kind": ("ball", "sphere", "y", "two"), "tone": ("grey",)})
    rows = toys.asked(*(("Which?", answer) for answer in ("ball", "Y", "two", "gray", "block")))
    assert [answer for answer, _ in answers(tmp_path, rows, domain)] == ["ball", "y", "two", "grey", None]


@pytest.mark.parametrize(
    ("question", "program", "answer"),
    [
        ("Is there a cube?", None, "yes"),
        ("There is a cube; does it shine?", None, "yes"),
        ("Is the number of cubes greater than the number of balls?", None, "yes"),
        ("Are there as many cubes as balls?", None, "yes"),
        ("In the picture is there a cube?", None, "yes"),
        ("True or false: the cube is red.", None, "yes"),
        ("Cubes?", "scene.exist", "yes"),
        ("Can you tell me how many cubes there are?", None, "1"),
        ("What is the number of cubes?", None, "1"),
        ("Count the cubes.", None, "1"),
        ("Do number the cubes.", "scene.count", "1"),
        ("Cubes?", None, None),
        ("Is there one cube or two?", None, None),
        ("Can you count the cubes?", None, None),
    ],
)
def test_a_1_is_read_by_the_kind_of_question(tmp_path, caplog, question, program, answer):
    [row] = toys.asked((question, 1))
    assert answers(tmp_path, [row | {"program": program}]) == [(answer, None if answer else "1")]
    assert ("'1' is ambiguous" in caplog.text) == (answer is None)


@pytest.mark.parametrize("other", [("Wie viele Kugeln?", 2), ("Gibt es Kugeln?", "no")])
def test_other_rows_can_show_that_a_0_is_a_count(tmp_path, caplog, other):
    assert answers(tmp_path, toys.asked(("Wie viele Dinge?", 0), other))[0] == ("0", None)
    assert ("are read as counts" in caplog.text) == (other[1] == "no")


@pytest.mark.parametrize("case", [str.title, str.upper])
def test_the_keys_of_json_may_have_any_case(tmp_path, case):
    rows = [{case(key): value for key, value in row.items()} for row in toys.asked(("Any cubes?", "yes"))]
    assert answers(tmp_path, rows) == [("yes", None)]


def test_a_frame_refuses_an_ambiguous_answer():
    with pytest.raises(
        InputError, match="row 0: '0' is ambiguous, as the question may ask for a count or for 'no'"
    ):
        cbns.from_frame(pd.DataFrame(toys.asked(("Cubes?", 0))), CLEVR)


@pytest.mark.parametrize("question", [None, 3, b"Any?", ["Any?"]])
def test_a_question_that_is_no_text_is_refused(question):
    with pytest.raises(InputError, match=f"a question is text, not {type(question).__name__}"):
        question_words(question)
