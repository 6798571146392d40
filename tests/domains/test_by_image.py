import pytest
from hypothesis import given
from hypothesis import strategies as st

from cbns import SHAPES, InputError
from cbns.domains.data.images import GivenImages
from cbns.domains.data.splits import Question, Split


def split_of(images, missing=()):
    questions = [Question(row, "is it red", image) for row, image in enumerate(images)]
    return Split(SHAPES, "sample", questions, GivenImages({i: i for i in images if i not in missing}))


def images_of(split):
    return {question.image for question in split}


@given(st.lists(st.sampled_from("abcdefgh"), max_size=30), st.integers(1, 3), st.integers(), st.randoms())
def test_each_image_goes_whole_to_one_side_whatever_the_order_of_rows(more, count, seed, random):
    images = [*"abcd", *more]
    rest, held = split_of(images).by_image(count, seed=seed)
    chosen = images_of(held)
    assert len(chosen) == count
    assert [q.index for q in held] == [row for row, image in enumerate(images) if image in chosen]
    assert [q.index for q in rest] == [row for row, image in enumerate(images) if image not in chosen]
    random.shuffle(images)
    assert images_of(split_of(images).by_image(count, seed=seed)[1]) == chosen


@pytest.mark.parametrize(("held_out", "count"), [(0.2, 2), (0.001, 1), (0.94, 9), (1, 1), (3.0, 3)])
def test_a_share_is_of_images_and_not_of_questions(held_out, count):
    assert len(images_of(split_of("a" * 50 + "bcdefghij").by_image(held_out)[1])) == count


def test_another_seed_holds_out_other_images():
    split = split_of("abcdefghij")
    assert [sorted(images_of(split.by_image(2, seed=seed)[1])) for seed in (0, 1)] == [["g", "j"], ["b", "c"]]


def test_a_missing_image_is_never_held_out():
    for seed in range(10):
        assert images_of(split_of("abcdef", missing="abcd").by_image(1, seed=seed)[1]) <= {"e", "f"}


@pytest.mark.parametrize("held_out", [0, -1, 1.5, float("nan"), float("inf"), "2", None])
def test_a_meaningless_amount_is_refused(held_out):
    with pytest.raises(InputError, match="a whole number of images, or a share below 1"):
        split_of("abc").by_image(held_out)


@pytest.mark.parametrize("held_out", [3, 0.9])
def test_something_must_be_left(held_out):
    with pytest.raises(InputError, match="sample: holding out 3 of its 3 images would leave none"):
        split_of("abc").by_image(held_out)
