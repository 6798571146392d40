"""Tells which layout a folder of images with boxes has."""

from pathlib import Path

from cbns.domains.boxes import coco, voc, yolo
from cbns.domains.boxes.labels import BoxLabels, Folder


def find_boxes(root: Path) -> BoxLabels | None:
    """`None` if the folder is in neither COCO's, Pascal VOC's nor YOLO's layout."""
    found = (layout.find(folder) for folder in Folder.unwrapping(root) for layout in (coco, voc, yolo))
    return next(filter(None, found), None)
