"""A method of one's own: a Bayesian classifier of a question's words, which never looks at the image."""

import pyro
from torch import nn

import cbns


class BagOfWordsModel(cbns.Model):
    def __init__(self, domain, vocabulary):
        super().__init__(domain, vocabulary)
        self.embed = nn.EmbeddingBag(len(vocabulary), 16, padding_idx=0)
        self.classifier = cbns.RandomHead(16, 16, len(domain.answers))

    def forward(self, batch):
        classifier, weight = self.draw("classifier")
        logits = classifier(cbns.module("embed", self.embed)(batch.words), weight)
        with self.questions(batch):
            pyro.sample("answer", pyro.distributions.Categorical(logits=logits), obs=batch.answers)


class BagOfWords(cbns.Estimator):
    name, layer_names = "bag-of-words", ("classifier",)

    def build(self, vocabulary):
        return BagOfWordsModel(self.domain, vocabulary)

    def stages(self, model, guide, data):
        steps, batches = data.options.perception_steps or 300, data.answer_batches(64)
        size = len(data.answered)
        yield cbns.Stage(name="all", steps=steps, model=model, guide=guide, batches=batches, examples=size)


if __name__ == "__main__":
    data = cbns.generate("shapes", images=4096)
    BagOfWords(data.domain).fit(data["train"], out="runs/new-method", force=True)
    print(cbns.compare({"bag of words": BagOfWords.load("runs/new-method").predict(data["val"])}))
