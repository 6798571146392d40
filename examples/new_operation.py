"""An operation of one's own, declared once: for the generator, for training and for prediction."""

import cbns


@cbns.operation(inputs=["set"], output="set", wording="anything but {0}")
def without(scene, members):
    """Each number is 0 or 1 on a drawn scene, and a probability in learning from answers."""
    return scene.exists * (1 - members)


domain = cbns.SHAPES.with_operations(without)

if __name__ == "__main__":
    data = cbns.generate(domain, images=2048)
    short = {"parser_steps": 300, "perception_steps": 200}
    quick = cbns.CBNS(domain, guide="variational-dropout")
    quick.fit(data["train"], **short, out="runs/new-operation", force=True)
    model = cbns.CBNS.load("runs/new-operation", operations=[without])
    print(model.parse("Is anything but a red shape above a circle?", width=1))
    results = {"draws": model.predict(data["val"]), "means": model.with_mean_weights().predict(data["val"])}
    print(cbns.compare(results))
