"""Writes `{split: [(image, [(class name, (left, top, right, bottom)), ...]), ...]}` in each layout."""

import json
from xml.sax.saxutils import escape

import yaml


def class_names(splits):
    names = {name for images in splits.values() for _, objects in images for name, _ in objects}
    return sorted(names, key=lambda name: (name.casefold(), name))


def put(path, content):
    """Text, or an image with its EXIF data."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content, encoding="utf-8")
    else:
        content.save(path, exif=content.getexif())


def coco_file(images, names):
    """For `images` that are each a file name, a size and objects."""
    boxes = [(at, *one) for at, (_, _, objects) in enumerate(images, 1) for one in objects]
    return {
        "images": [
            {"id": at, "file_name": file, "width": width, "height": height}
            for at, (file, (width, height), _) in enumerate(images, 1)
        ],
        "annotations": [
            {"id": at, "image_id": image, "category_id": names.index(name) + 1, "bbox": [x, y, r - x, b - y]}
            for at, (image, name, (x, y, r, b)) in enumerate(boxes, 1)
        ],
        "categories": [{"id": at, "name": name} for at, name in enumerate(names, 1)],
    }


def voc_file(file, size, objects):
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    boxes = "".join(
        f"<object><name>{escape(name)}</name><bndbox>{corners.format(*box)}</bndbox></object>\n"
        for name, box in objects
    )
    stated = "<size><width>{}</width><height>{}</height></size>".format(*size)
    return f"<annotation>\n<filename>{file}</filename>\n{stated}\n{boxes}</annotation>\n"


def yolo_file(size, objects, names):
    w, h = size
    return "".join(
        f"{names.index(name)} {(x + r) / 2 / w} {(y + b) / 2 / h} {(r - x) / w} {(b - y) / h}\n"
        for name, (x, y, r, b) in objects
    )


def _named(split, images):
    return [(f"{split}_{at:05}", image, objects) for at, (image, objects) in enumerate(images)]


def write_coco(root, splits):
    for split, images in splits.items():
        for name, image, _ in (named := _named(split, images)):
            put(root / "images" / split / f"{name}.png", image)
        stated = [(f"{name}.png", image.size, objects) for name, image, objects in named]
        put(root / f"annotations/instances_{split}.json", json.dumps(coco_file(stated, class_names(splits))))
    return root


def write_voc(root, splits):
    for split, images in splits.items():
        for name, image, objects in (named := _named(split, images)):
            put(root / f"JPEGImages/{name}.png", image)
            put(root / f"Annotations/{name}.xml", voc_file(f"{name}.png", image.size, objects))
        put(root / f"ImageSets/Main/{split}.txt", "".join(f"{name}\n" for name, _, _ in named))
    return root


def write_yolo(root, splits):
    names = class_names(splits)
    for split, images in splits.items():
        for name, image, objects in _named(split, images):
            put(root / "images" / split / f"{name}.png", image)
            put(root / "labels" / split / f"{name}.txt", yolo_file(image.size, objects, names))
    put(root / "data.yaml", yaml.safe_dump({"names": names} | {split: f"images/{split}" for split in splits}))
    return root


WRITERS = {"coco": write_coco, "voc": write_voc, "yolo": write_yolo}
