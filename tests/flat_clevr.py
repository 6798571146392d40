"""A few flat drawings with questions, in CLEVR's release layout."""

import json
import random

from PIL import Image, ImageDraw

COLORS = ("red", "blue", "green")
QUESTIONS = "questions/CLEVR_{}_questions.json"
SCENES = "scenes/CLEVR_{}_scenes.json"


def write(root, split, images):
    rng = random.Random(split)
    for folder in ("questions", "scenes", f"images/{split}"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    scenes, questions = [], []
    for index in range(images):
        about = {"image_index": index, "image_filename": f"CLEVR_{split}_{index:06d}.png"}
        objects = [_thing(rng, color, x) for color, x in zip(rng.sample(COLORS, 2), (150, 320), strict=True)]
        _draw(objects).save(root / "images" / split / about["image_filename"])
        first_behind = objects[0]["pixel_coords"][1] < objects[1]["pixel_coords"][1]
        rising, falling = [[1], []], [[], [0]]
        relationships = {"left": falling, "right": rising}
        relationships |= {"front": rising if first_behind else falling}
        relationships |= {"behind": falling if first_behind else rising}
        scenes.append(about | {"objects": objects, "relationships": relationships})
        for text, steps, answer in _questions(rng, objects):
            program = [
                {"function": name, "inputs": [step - 1] if step else [], "value_inputs": values}
                for step, (name, *values) in enumerate([["scene"], *steps])
            ]
            asked = {"question_index": len(questions), "question": text, "program": program, "answer": answer}
            questions.append(about | asked)
    (root / SCENES.format(split)).write_text(json.dumps({"scenes": scenes}))
    (root / QUESTIONS.format(split)).write_text(json.dumps({"questions": questions}))


def edit(root, file, change):
    """Calls `change` on each record of a question or scene file."""
    content = json.loads((root / file).read_text())
    for record in content.get("questions") or content["scenes"]:
        change(record)
    (root / file).write_text(json.dumps(content))


def _thing(rng, color, x):
    where = [x + rng.randint(-20, 20), rng.randint(100, 220), 10.0]
    size, shape = rng.choice(["small", "large"]), rng.choice(["cube", "sphere"])
    return {"size": size, "color": color, "material": "rubber", "shape": shape, "pixel_coords": where}


def _draw(objects):
    image = Image.new("RGB", (480, 320), "gray")
    pen = ImageDraw.Draw(image)
    for thing in objects:
        (x, y, _), radius = thing["pixel_coords"], 36 if thing["size"] == "large" else 18
        outline = pen.rectangle if thing["shape"] == "cube" else pen.ellipse
        outline((x - radius, y - radius, x + radius, y + radius), fill=thing["color"])
    return image


def _questions(rng, objects):
    color, thing = rng.choice(COLORS), rng.choice(objects)
    count = sum(other["color"] == color for other in objects)
    yield f"How many {color} things are there?", [["filter_color", color], ["count"]], str(count)
    yield f"Are there any {color} things?", [["filter_color", color], ["exist"]], "yes" if count else "no"
    steps = [["filter_color", thing["color"]], ["unique"], ["query_shape"]]
    yield f"What shape is the {thing['color']} thing?", steps, thing["shape"]
