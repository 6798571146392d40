import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cbns import InputError
from cbns.domains.data.images import read_image
from cbns.domains.data.names import name_finder
from cbns.domains.data.text import answer_label, question_words

WORDS = ("how", "many", "red", "cubes")
GAPS = st.text(' \t\r\n\u00a0\u2003\u3000\ufeff\u200b.,;?!"\u201c\uff1f-', min_size=1, max_size=3)
PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)


@given(st.lists(GAPS, min_size=5, max_size=5), st.sampled_from([str.upper, str.title, str.lower]))
def test_case_spacing_and_punctuation_change_nothing(gaps, case):
    assert question_words("".join(g + case(w) for g, w in zip(gaps, [*WORDS, ""], strict=True))) == WORDS


@pytest.mark.parametrize(
    ("text", "words"),
    {
        "> Red/blue & big>": "red or blue and big",
        "cubes >= balls ?/": "cubes >= balls",
        "How many \U0001f436?": "how many \U0001f436",
        "What\u2019s the caf\u00e9 + bar\ufffd": "whats the caf\u00e9 and bar",
    }.items(),
)
def test_a_symbol_that_means_something_is_a_word(text, words):
    assert question_words(text) == tuple(words.split())


@pytest.mark.parametrize(
    ("given_answer", "label"),
    [(True, "yes"), (1, "1"), (False, "no"), (0, "0"), (3.0, "3"), (" Red. ", "red"), ("", None)],
)
def test_answers_have_one_spelling(given_answer, label):
    assert answer_label(given_answer) == label


@pytest.mark.parametrize(
    ("suffix", "mode"), [("png", "RGBA"), ("bmp", "RGB"), ("tiff", "RGB"), ("gif", "RGB")]
)
def test_lossless_formats_give_the_same_pixels(tmp_path, suffix, mode):
    Image.fromarray(PIXELS).convert(mode).save(path := tmp_path / f"image.{suffix}")
    assert np.array_equal(read_image(path, (8, 6)).pixels.permute(1, 2, 0), PIXELS)


def test_a_turned_photograph_is_set_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save(path := tmp_path / "turned.png", exif=exif)
    assert torch.equal(read_image(path, (8, 6)).pixels, read_image(PIXELS, (8, 6)).pixels)


def test_sixteen_bits_are_scaled(tmp_path):
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save(path := tmp_path / "deep.png")
    assert np.array_equal(read_image(path, (8, 6)).pixels[1], PIXELS[..., 0])


def test_a_cut_off_file_is_named(tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "cut.png")
    path.write_bytes(path.read_bytes()[:80])
    with pytest.raises(InputError, match=r"cut\.png: broken image"):
        read_image(path, (8, 6))


@pytest.mark.parametrize(
    "source", [PIXELS / 255, PIXELS.astype(int), torch.from_numpy(PIXELS).permute(2, 0, 1) / 255]
)
def test_arrays_and_tensors_of_any_number_type_read_the_same(source):
    assert torch.equal(read_image(source, (8, 6)).pixels, read_image(PIXELS, (8, 6)).pixels)


@pytest.mark.parametrize("source", [None, PIXELS - 300.0, torch.zeros(9, 6, 8)])
def test_what_is_no_image_is_refused(source):
    with pytest.raises(InputError, match="broken image"):
        read_image(source, (8, 6))


@pytest.mark.parametrize(
    ("asked", "found"),
    [
        ("A.JPG", "a.png"),
        (r"images\val\a.png", "a.png"),
        ("1/view.jpg", "1/view.png"),
        ("view.png", None),
        ("b.png", "0/b.png"),
        ("1/b.png", None),
    ],
)
def test_a_name_finds_its_own_image_and_no_other(asked, found):
    assert name_finder(["a.png", "0/view.png", "1/view.png", "0/b.png"])(asked) == found
