"""CBNS's stages: the parser on programs, perception, and then the parser on programs and answers together."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from jaxtyping import Int
from torch import Tensor, nn

from cbns.domains.augment.questions import Pair
from cbns.domains.data.batch import Batch
from cbns.domains.data.splits import Question, Split, rows_by_image
from cbns.executors.domain import END
from cbns.guides.model_guides import RandomLayers, policy_guide
from cbns.inference.elbo import Baseline, ScoreFunctionELBO, elbo_for
from cbns.inference.predictive.cbns import CBNSPredictive
from cbns.inference.predictive.paper_scores import EVEN_SHARE, tuned_share
from cbns.inference.stages.answers import beams_for
from cbns.inference.stages.cbns_data import CBNSData
from cbns.inference.stages.minibatches import (
    FRAMES,
    answered_batches,
    frame_batches,
    labelled_batches,
    located_batches,
    pair_batches,
    random_rows,
    usual_parser_steps,
)
from cbns.inference.stages.recipes import Preset
from cbns.inference.svi import Stage
from cbns.models.cbns import CBNSModel
from cbns.models.parser_losses import answer_likelihood, answer_reward, composed, question_terms, wording
from cbns.models.program_model import PARSER, PERCEPTION

# The parser's and perception's stages are named after their layers.
CURRICULUM, ANSWERS = "curriculum", "answer-loss"
CHECKER, FRAMING = "checker", "framing"
_FRAMING_SHARE, _CHECKER_SHARE = 0.4, 0.5  # of perception's steps, and of the parser's
_REINFORCE_QUESTIONS, _BEAM_QUESTIONS = 64, 48
# The baseline, and the programs that are drawn for each question.
_REINFORCE: dict[Preset, tuple[Baseline, int]] = {
    "default": ("leave-one-out", 4),
    "paper": ("moving-average", 1),
}
_REWARD_DECAY = 0.9  # of the moving average, as in Yi et al. (2018)
_PARSER_RATE, CORPUS_RATE = 5e-3, 1e-2
_TAUGHT_SHARE = 0.02  # of the checker's examples
_PROBED, _SURE = 512, 0.95
_STEPS_BEFORE_ANSWERS = 1000  # the answers finish what more steps would
_LONGEST_HOT_PARSER = 2000  # steps
_LONGEST_ALONE, _LONGEST_IN_A_MIXTURE = 2200, 1500  # steps on scenes; components mend each other's slips
_STEPS_FOR_DOUBT = 4000  # if the parser were unsure of every question
_IMAGES, _QUESTIONS, _DRAWS = 128, 1500, 8  # on which Eq. 14's share is tuned


def parser_stage(model: CBNSModel, guide: RandomLayers, data: CBNSData, preset: Preset) -> Stage:
    parts, usual = model.parts, data.parser_steps or usual_parser_steps(data.pairs)
    if data.for_parser and parts.answer_loss != "labelled":
        usual = min(usual, _STEPS_BEFORE_ANSWERS)
    stage = Stage(
        name=PARSER,
        steps=data.options.parser_steps or (20_000 if parts.published_size else usual),
        model=partial(composed, model, question_terms(parts)),
        guide=guide,
        loss=elbo_for(guide, PARSER),
        batches=pair_batches(data.domain, data.vocabulary, data.pairs, parts),
        examples=len(data.pairs),
        learning_rate=data.parser_rate or (CORPUS_RATE if parts.corpus else _PARSER_RATE),
        network=nn.ModuleList(network for network in (model.parser, model.reconstructor) if network),
        posterior=guide.layer(PARSER),
        layers={PARSER: len(data.pairs)},
    )
    if parts.published_size:
        return replace(stage, learning_rate=7e-4, weight_decay=0, kernel_rate=None)
    return replace(stage, weight_decay=0) if preset == "paper" else stage


def checker_stage(model: CBNSModel, data: CBNSData, taught: Sequence[Pair], parser_steps: int) -> Stage:
    """p(question | program), from the labelled pairs and those that answers have `taught` the parser."""
    assert model.checker is not None
    pairs = [*data.pairs, *list(taught) * math.ceil(_TAUGHT_SHARE * len(data.pairs) / max(len(taught), 1))]
    return Stage(
        name=CHECKER,
        steps=math.ceil(_CHECKER_SHARE * parser_steps),
        model=partial(wording, model),
        guide=no_guide,
        batches=pair_batches(data.domain, data.vocabulary, pairs, model.parts),
        examples=len(pairs),
        learning_rate=CORPUS_RATE,
        network=model.checker,
        posterior=nn.Module(),
    )


def framing_stage(model: CBNSModel, data: CBNSData, perception_steps: int) -> Stage:
    """Each training image is taken to show a whole scene."""
    assert model.framing is not None
    return Stage(
        name=FRAMING,
        steps=math.ceil(_FRAMING_SHARE * perception_steps),
        model=model.framing.observe,
        guide=no_guide,
        batches=frame_batches(data.images, list(data.images.sizes)),
        examples=FRAMES,
        learning_rate=6e-3,
        network=model.framing,
        posterior=nn.Module(),
    )


def no_guide(batch: Batch) -> None:
    """For a network of point weights."""


def perception_stage(
    guide: RandomLayers, predictive: CBNSPredictive, data: CBNSData, curriculum: bool
) -> Stage:
    """From scene labels, or else from answers. The `curriculum` is a fifth as long, on the easy questions."""
    model, domain = guide.model, data.domain
    rate, decay = 6e-3, 0.1
    if data.scenes:
        batches = labelled_batches(domain, data.occluder(), model.parts)
        examples, usual = len(data.scenes), min(200 + 15 * len(data.scenes), _LONGEST_ALONE)
        if len({other.model.perception for other in predictive.guides}) > 1:
            usual = min(usual, _LONGEST_IN_A_MIXTURE)
    else:
        questions, programs = data.asked_about(predictive)
        if curriculum:
            easy = _easy(data, questions, programs)
            questions, programs = [questions[row] for row in easy], programs[easy]
        examples = len(questions)
        if data.positions:
            batches = located_batches(domain, data.occluder(), questions, programs)
            usual = min(1200, 200 + 10 * len({question.image for question in questions}))
        else:
            batches = answered_batches(domain, data.images, questions, programs)
            usual = 600
            rate = 4e-3
            decay = 0.05
    steps = data.options.perception_steps or usual
    return Stage(
        name=CURRICULUM if curriculum else PERCEPTION,
        steps=math.ceil(steps / 5) if curriculum else steps,
        model=model,
        guide=guide,
        loss=elbo_for(guide, PERCEPTION),
        batches=batches,
        examples=examples,
        learning_rate=rate,
        weight_decay=decay,
        network=model.perception,
        posterior=guide.layer(PERCEPTION),
        layers={} if curriculum else {PERCEPTION: examples},
    )


def usual_answer_steps(predictive: CBNSPredictive, data: CBNSData, parser_steps: int) -> int:
    """The more of the questions that the parser is unsure of, the more steps. It may be 0."""
    parts = predictive.model.parts
    if parts.published_size or parts.answer_loss == "labelled":
        return math.ceil(parser_steps / (1 if parts.answer_loss == "reinforce" else 10))
    distinct = list(dict.fromkeys(question.words for question in data.for_parser))
    probed = [distinct[row] for row in random_rows(np.random.default_rng(0), len(distinct), _PROBED)]
    unsure = [beam[0][1] < _SURE for beam in predictive.parse(probed, 1)]
    doubt = np.logical_or(unsure, [bool(data.vocabulary.unlearned & set(words)) for words in probed]).mean()
    return min(math.ceil(_STEPS_FOR_DOUBT * doubt), math.ceil(parser_steps / 2))


def answer_stage(
    guide: RandomLayers,
    predictive: CBNSPredictive,
    data: CBNSData,
    preset: Preset,
    steps: int,
    parser_steps: int,
) -> Stage:
    """The parser's stage with one more term: the answers' likelihood over a beam, or their reward."""
    model, answered = guide.model, data.with_scenes(predictive)
    parts, (baseline, samples) = model.parts, _REINFORCE[preset]
    labelled = parser_stage(model, guide, data, preset)

    def summed(rng: np.random.Generator) -> Batch:
        pairs, asked = labelled.batches(rng), answered.batch(model, rng, _BEAM_QUESTIONS)
        scale = len(data.pairs) / pairs.questions  # an answer weighs as much as a program beside it
        return replace(pairs, beams=beams_for(guide, asked.to(model.device), scale))

    def rewarded(rng: np.random.Generator) -> Batch:
        pairs = labelled.batches(rng)
        # The published NS-VQA forgets its labelled pairs here. Ours is stronger for keeping them.
        pairs = pairs if parts.augmentation else Batch(words=pairs.words[:0])  # type: ignore[index]
        asked = answered.batch(model, rng, _REINFORCE_QUESTIONS // samples, samples)
        return replace(pairs, answered=replace(asked, total_questions=labelled.examples))

    reinforce = parts.answer_loss == "reinforce"
    rate = min(labelled.learning_rate, _PARSER_RATE) * (
        0.4 if not reinforce else 0.2 if parts.augmentation else 0.02
    )
    # A parser that has been cooled for long would lose at that rate what a short stage cannot win back.
    rate *= 1 if parts.published_size else min(_LONGEST_HOT_PARSER / parser_steps, 1)
    terms = [*question_terms(parts), answer_reward if reinforce else answer_likelihood]
    stage = replace(
        labelled,
        name=ANSWERS,
        steps=steps,
        model=partial(composed, model, terms),
        learning_rate=rate,
        layers={},
    )
    if not reinforce:
        return replace(stage, batches=summed)
    loss = ScoreFunctionELBO(baseline, samples, False, model.get_buffer("average_reward"), _REWARD_DECAY)
    return replace(stage, guide=partial(policy_guide, guide), loss=loss, batches=rewarded)


def _easy(
    data: CBNSData, questions: Sequence[Question], programs: Int[Tensor, "questions steps"]
) -> list[int]:
    """The shorter half of the programs on the emptier half of the scenes."""
    objects = np.array([len(data.positions[q.image].attributes) if data.positions else 0 for q in questions])
    lengths, few = (programs != END).sum(-1).numpy(), objects <= np.median(objects)
    return np.flatnonzero(few & (lengths <= np.median(lengths[few]))).tolist()


def tune_share(predictive: CBNSPredictive, split: Split) -> float:
    if len(predictive.guides) == 1 and predictive.guide.points >= set(predictive.model.priors):
        return EVEN_SHARE  # as every score is 1
    split = split[[question.answer is not None and question.image in split.images for question in split]]
    groups = rows_by_image(split)
    chosen = np.random.default_rng(0).permutation(len(groups))[:_IMAGES]
    split = split[[row for group in chosen for row in groups[group]][:_QUESTIONS]]
    predictions = replace(predictive, draws=_DRAWS).predict(split, gold_scenes=False)
    rows = [
        (scores.perception, scores.program, prediction.answer == question.answer)
        for question, prediction in zip(split, predictions, strict=True)
        if prediction.paper_score and (scores := prediction.paper_scores)
    ]
    return tuned_share(*map(np.array, zip(*rows, strict=True))) if rows else EVEN_SHARE
