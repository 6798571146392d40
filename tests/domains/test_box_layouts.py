import json

import numpy as np
import pytest
from box_folders import WRITERS, coco_file, put, voc_file, write_coco, write_voc, write_yolo
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from cbns.domains.boxes.layouts import find_boxes
from cbns.executors.errors import InputError, PastLimit

SIZE, BOX, SHARES = (40, 20), (10, 5, 30, 10), (0.25, 0.25, 0.75, 0.5)
IMAGE, CAT = Image.new("RGB", SIZE), [("cat", BOX)]
LINE, XML = "0 0.5 0.375 0.5 0.25\n", voc_file("old name.jpg", SIZE, CAT)


def coco(file="a.jpg", **changes):
    return json.dumps(coco_file([(file, SIZE, CAT)], ["cat"]) | changes)


def made(root, files):
    for name, content in files.items():
        put(root / name, content)
    return find_boxes(root)


def pictures(*names):
    return dict.fromkeys(names, IMAGE)


def objects(labels, split="train"):
    return [
        [(labels.classes[c], pytest.approx(box)) for c, box in zip(one.classes, one.boxes, strict=True)]
        for one in labels.splits[split]()
    ]


def span(length):
    return st.lists(st.integers(0, length), min_size=2, max_size=2, unique=True).map(sorted)


@st.composite
def marked_images(draw):
    width, height = draw(st.integers(1, 50)), draw(st.integers(1, 50))
    names = st.sampled_from(["cat", "Traffic light", "t-shirt", "no", "7", "R&D", "Äpfel"])
    found = draw(st.lists(st.tuples(names, span(width), span(height)), max_size=4))
    return Image.new("RGB", (width, height)), [(n, (x[0], y[0], x[1], y[1])) for n, x, y in found]


@settings(max_examples=20)
@given(st.lists(marked_images(), max_size=3), st.lists(marked_images(), min_size=1, max_size=2))
def test_all_layouts_give_the_boxes_that_were_written(tmp_path_factory, train, val):
    splits = {"train": [(IMAGE, CAT), *train], "val": val}
    for write in WRITERS.values():
        labels = find_boxes(write(tmp_path_factory.mktemp("boxes"), splits))
        assert (list(labels.splits), labels.unsplit) == (["train", "val"], False)
        for split, images in splits.items():
            assert objects(labels, split) == [
                [(name, tuple(np.divide(box, image.size * 2))) for name, box in found]
                for image, found in images
            ]


IN_FOLDERS = {"train": "train/images/a.jpg", "val": "valid/images/a.jpg"}
YOLO_LABELS = {"train/labels/a.txt": LINE, "valid/labels/a.txt": LINE}
BESIDE = {"train": "train/a.jpg", "val": "valid/a.jpg"}
EXPORTS = {  # the label files, and each split's image
    "official COCO": (
        {
            "annotations/instances_train2017.json": coco(),
            "annotations/instances_val2017.json": coco(),
            "annotations/person_keypoints_val2017.json": coco(categories=[{"id": 1, "name": "person"}]),
        },
        {"train": "train2017/a.jpg", "val": "val2017/a.jpg"},
    ),
    "Roboflow COCO": ({f"{split}/_annotations.coco.json": coco() for split in ("train", "valid")}, BESIDE),
    "CVAT COCO": ({"annotations/instances_default.json": coco()}, {"": "images/default/a.jpg"}),
    "Label Studio COCO": ({"result.json": coco("C:\\media\\upload\\1\\a.jpg")}, {"": "images/a.jpg"}),
    "FiftyOne": ({"labels.json": coco(), "previews/a.jpg": IMAGE}, {"": "data/a.jpg"}),
    "named COCO files": (
        {"pets_train.json": coco(), "pets_valid.json": coco("B.JPG"), "night.json": coco("c.png")},
        {"train": "images/a.jpg", "val": "images/b.jpg", "night": "images/c.jpg"},
    ),
    "Roboflow VOC": ({"train/a.xml": XML, "valid/a.xml": XML}, BESIDE),
    "labelImg VOC": ({"a.xml": XML}, {"": "a.jpg"}),
    "VOC by filename": ({"boxes/1.xml": XML}, {"": "photos/old name.jpg"}),
    "VOCdevkit": (
        {
            **{f"VOCdevkit/VOC2007/Annotations/{name}.xml": XML for name in "ab"},
            "VOCdevkit/VOC2007/ImageSets/Main/trainval.txt": "a\n",
            "VOCdevkit/VOC2007/ImageSets/Main/test.txt": "b.jpg\n",
            "VOCdevkit/VOC2007/ImageSets/Main/cat_test.txt": "b  1\n",
            "VOCdevkit/VOC2007/ImageSets/Segmentation/val.txt": "b\n",
            "VOCdevkit/VOC2007/SegmentationClass/a.png": IMAGE,
        },
        {
            split: f"VOCdevkit/VOC2007/JPEGImages/{name}.jpg"
            for split, name in [("train", "a"), ("test", "b"), ("trainval", "a")]
        },
    ),
    "Roboflow YOLO": (
        {"data.yaml": "names: [cat]\ntrain: ../train/images\nval: ../valid/images\ntest: ../test/images"}
        | YOLO_LABELS,
        IN_FOLDERS,
    ),
    "paths of another machine": (
        {"pets.yml": "names: {0: cat}\ntrain: D:\\my\\Train\\images\\\nvalid: [/home/me/val/images]\ntest:"}
        | YOLO_LABELS,
        IN_FOLDERS,
    ),
    "YOLO with one path": ({"data.yaml": "names: [cat]\ntrain: train"} | YOLO_LABELS, IN_FOLDERS),
    "YOLO without paths": ({"classes.txt": "cat\n"} | YOLO_LABELS, IN_FOLDERS),
    "YOLO lists": (
        {"data.yaml": "path: /x\nnames: [cat]\ntrain: one.txt\nval: two.txt", "one.txt": "./images/a.jpg"}
        | {"two.txt": "/x/images/b.jpg", "labels/a.txt": LINE, "labels/b.txt": LINE},
        {"train": "images/a.jpg", "val": "images/b.jpg"},
    ),
    "CVAT YOLO": (
        {"obj.names": "cat", "train.txt": "data/obj_train_data/a.jpg", "obj_train_data/a.txt": LINE},
        {"train": "obj_train_data/a.jpg"},
    ),
    "Label Studio YOLO": ({"classes.txt": "cat", "labels/a.txt": LINE}, {"": "images/a.jpg"}),
    "labelImg YOLO": ({"classes.txt": "cat", "a.txt": LINE}, {"": "a.jpg"}),
}


@pytest.mark.parametrize("wrapper", ["", "My test export/"])
@pytest.mark.parametrize("export", EXPORTS)
def test_exports(tmp_path, caplog, export, wrapper):
    files, images = EXPORTS[export]
    files = {wrapper + name: content for name, content in (files | pictures(*images.values())).items()}
    labels = made(tmp_path, files | {"__MACOSX/x/a.xml": "?", "._a.xml": "?"})
    assert (labels.classes, labels.unsplit) == (("cat",), "" in images)
    assert list(labels.splits) == [split or "train" for split in images]
    for split, name in zip(labels.splits, images.values(), strict=True):
        assert [one[:2] for one in labels.splits[split]()] == [(wrapper + name, tmp_path / wrapper / name)]
        assert objects(labels, split) == [[("cat", SHARES)]]
    assert not caplog.messages


def test_other_folders_are_none(tmp_path, clevr_original):
    assert find_boxes(clevr_original) is None
    own = {"questions.csv": "image,question", "classes.txt": "cat", "images/a.txt": "A cat.", "a.xml": "<a/>"}
    assert made(tmp_path, own | pictures("images/a.jpg")) is None
    for name, write in WRITERS.items():
        write(tmp_path / name, {"train": [(IMAGE, CAT)]})
    assert find_boxes(tmp_path) is None


def test_coco_categories_crowds_and_polygons(tmp_path, caplog):
    named = [("pets", "none"), ("Tabby-Cat", "pets"), ("dog", "pets"), ("tabby cat", "pets"), ("car", "toy")]
    categories = [{"id": at, "name": name, "supercategory": above} for at, (name, above) in enumerate(named)]
    annotations = [
        {"image_id": 1, "category_id": 3, "segmentation": [[10, 5, 20, 5, 20, 8], [30, 10, 25, 9, 26, 7]]},
        {"image_id": 1, "category_id": 2, "bbox": [0, 0, 9, 9], "iscrowd": 1},
        {"image_id": 1, "category_id": 2, "segmentation": {"counts": "abc", "size": [20, 40]}},
        {"image_id": 9, "category_id": 2, "bbox": [0, 0, 9, 9]},
    ]
    file = coco(categories=categories[::-1], annotations=annotations)
    labels = made(tmp_path, {"labels.json": file, "a.jpg": IMAGE})
    assert labels[:2] == (("Tabby-Cat", "dog", "car"), {"pets": ("Tabby-Cat", "dog")})
    assert labels.splits["train"]()[0][2:] == ((0,), (SHARES,), {1}, 1)
    assert "without a box: 1 (first annotations[2]" in caplog.text and "image_id 9" in caplog.text


def test_voc_parts_polygons_and_difficult_objects(tmp_path):
    box = "<bndbox><xmin>0</xmin><ymin>0</ymin><xmax>4</xmax><ymax>4</ymax></bndbox>"
    polygon = "<polygon><x1>10</x1><y1>5</y1><x2>30</x2><y2>7</y2><x3>20</x3><y3>10</y3></polygon>"
    part = f"<part><name>ear</name>{box}</part>"
    file = (
        f"<annotation><object>{part}<name>cat</name><difficult>1</difficult>{polygon}</object></annotation>"
    )
    assert objects(made(tmp_path, {"a.xml": file, "a.jpg": IMAGE})) == [[("cat", SHARES)]]


def test_trainval_without_val_serves_as_train(tmp_path):
    write_voc(tmp_path, {"trainval": [(IMAGE, CAT), (IMAGE, [])]})
    labels = made(tmp_path, {"ImageSets/Main/val.txt": "trainval_00001"})
    assert {name: len(read()) for name, read in labels.splits.items()} == {
        "train": 1,
        "val": 1,
        "trainval": 2,
    }


@pytest.mark.parametrize(
    ("line", "setting"),
    [
        ("0 0.5 0.375 0.5 0.25 0.9", ""),
        ("0.0\t0,5 0,375 0,5 0,25", ""),
        ("0 0.25 0.25 0.75 0.25 0.75 0.5 0.25 0.5", ""),
        ("0 0.25 0.25 0.75 0.3 0.5 0.5 0.9", ""),
        ("0 0.5 0.375 0.5 0.25 0.3 0.3 2 0 0 0", ""),
        ("0 0.5 0.375 0.5 0.25 0.3 0.3 0.4 0.4", "kpt_shape: [2, 2]"),
    ],
)
def test_yolo_lines(tmp_path, line, setting):
    files = {"data.yaml": f"names: [cat]\n{setting}", "labels/a.txt": line, "labels/b.txt": ""}
    labels = made(tmp_path, files | pictures("images/a.jpg", "images/b.jpg", "images/c.jpg"))
    assert objects(labels) == [[("cat", SHARES)], [], []]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("write", [write_coco, write_voc])
def test_boxes_of_stored_pixels_turn_with_the_image(tmp_path, write, orientation):
    image = Image.new("L", SIZE)
    image.paste(255, box := (4, 2, 12, 8))
    image.getexif()[ExifTags.Base.Orientation] = orientation
    (found,) = find_boxes(write(tmp_path, {"train": [(image, [("cat", box)])]})).splits["train"]()
    with Image.open(found.path) as stored:
        upright = ImageOps.exif_transpose(stored)
    assert found.boxes == (pytest.approx(np.divide(upright.getbbox(), upright.size * 2)),)


@pytest.mark.parametrize(("size", "box"), [((0, 0), (5, 10, 15, 20)), ((200, 400), (50, 100, 150, 200))])
def test_stated_sizes_of_the_upright_image(tmp_path, size, box):
    (image := IMAGE.copy()).getexif()[ExifTags.Base.Orientation] = 6
    labels = made(tmp_path, {"a.xml": voc_file("a.jpg", size, [("cat", box)]), "a.jpg": image})
    assert objects(labels) == [[("cat", SHARES)]]


@pytest.mark.parametrize("layout", WRITERS)
def test_what_is_skipped_is_counted_and_named(tmp_path, caplog, layout):
    odd = [("cat", box) for box in [(-10, 5, 50, 10), (5, 5, 5, 9), (45, 0, 50, 9)]]
    WRITERS[layout](tmp_path, {"train": [(IMAGE, odd), (IMAGE, CAT), (IMAGE, CAT)]})
    next(tmp_path.rglob("*1.png")).unlink()
    next(tmp_path.rglob("*2.png")).write_text("?")
    assert objects(find_boxes(tmp_path)) == [[("cat", (0, 0.25, 1, 0.5))]]
    (message,) = caplog.messages
    assert all(part in message for part in ["image: 2 (", "missing: 1 (", "read: 1 (", "train_00001"])


def test_a_split_without_images_fails_alone(tmp_path):
    files = {"train/labels.json": coco(), "test/labels.json": coco(), "train/a.jpg": IMAGE}
    labels = made(tmp_path, files)
    assert objects(labels) == [[("cat", SHARES)]]
    with pytest.raises(InputError, match=r"test has no images.*a\.jpg in test/labels\.json"):
        labels.splits["test"]()


def test_splits_may_share_a_folder(tmp_path):
    labels = made(
        tmp_path, {"train.json": coco(), "val.json": coco("b.jpg"), **pictures("train/a.jpg", "train/b.jpg")}
    )
    assert [one.name for one in labels.splits["val"]()] == ["train/b.jpg"]


YOLO_FILE, VOC_FILE = "labels/train/train_00000.txt", "Annotations/train_00000.xml"
COCO_FILE = "annotations/instances_train.json"


@pytest.mark.parametrize(
    ("write", "file", "content", "cause"),
    [
        (write_yolo, YOLO_FILE, "1 .5 .5 .1 .1", "line 1: no class has the number 1"),
        (write_yolo, YOLO_FILE, LINE + "0 .5 .5", "line 2: '0 .5 .5' is not"),
        (write_yolo, YOLO_FILE, "0 20 10 8 8", "in pixels"),
        (write_yolo, "data.yaml", "names: [cat", "malformed YAML"),
        (write_yolo, "data.yaml", "names: [on, off]", "in quotes"),
        (write_voc, VOC_FILE, XML[:-9], "malformed XML"),
        (write_voc, VOC_FILE, XML.replace(">30<", ">wide<"), "xmax is 'wide'"),
        (write_voc, VOC_FILE, f'<!DOCTYPE a [<!ENTITY b "c">]>{XML}', "entities"),
        (write_coco, "annotations/instances_val.json", "", "malformed JSON"),
        (write_coco, COCO_FILE, coco()[:-9], "malformed JSON"),
        (write_coco, COCO_FILE, coco(categories=[{"id": 0, "name": "cat"}]), "no category has the id 1"),
    ],
)
def test_mistakes_name_the_file_and_the_cause(tmp_path, write, file, content, cause):
    with pytest.raises(InputError) as raised:
        objects(made(write(tmp_path, {"train": [(IMAGE, CAT)]}), {file: content}))
    assert file in (message := str(raised.value)) and cause in message and "\n" not in message


def test_too_many_classes(tmp_path):
    with pytest.raises(PastLimit, match="1,001 classes; the limit is 1,000"):
        made(tmp_path, {"classes.txt": "\n".join(map(str, range(1001))), "a.txt": LINE, "a.jpg": IMAGE})


@pytest.mark.parametrize(
    ("name", "classes", "splits", "images"),
    [
        ("photos", 80, ["train", "val", "scenes"], 1200),
        ("blood-cells", 3, ["train", "val", "test", "trainval"], 292),
        ("fruit", 6, ["train", "val"], 160),
    ],
)
def test_real_data(real_data, name, classes, splits, images):
    labels = find_boxes(real_data / name)
    assert (len(labels.classes), list(labels.splits)) == (classes, splits)
    assert len(labels.splits["train"]() + labels.splits["val"]()) == images
