import pyro
import pytest
import torch
from full_disk import disk_with_room_for
from toy_boxes import CellDetector

import cbns
from cbns.domains.boxes.photos import domain_of
from cbns.domains.data.naming import NamingVocabulary
from cbns.domains.data.splits import UNLABELLED
from cbns.domains.data.vocabulary import Vocabulary
from cbns.executors.bitmask import DrawnRuns
from cbns.executors.interpreter import execute
from cbns.executors.scenes import Scene, one_hot_attributes
from cbns.models.parsers.pointing import PointingParser
from cbns.models.parsers.sequences import SequenceDistribution
from cbns.models.parsers.transducer import Sizes
from cbns.models.perception.boxes import BoxNetwork
from cbns.models.perception.proposals import CACHE, Proposals, Proposer
from cbns.models.perception.screen import FOLDS, Screen

DOMAIN = domain_of(["tame cat", "tame dog", "fox"], {})
BOXES = torch.tensor([[0.1, 0.1, 0.4, 0.4], [0.1, 0.1, 0.4, 0.41], [0.6, 0.6, 0.9, 0.9]])


def proposals(lot=0):
    log_odds = torch.tensor([[3.0, -5, -5], [2, -5, -5], [-5, 0, -1]])
    return Proposals(
        torch.eye(3), BOXES, log_odds, torch.zeros(3, 8, 8, dtype=torch.uint8), torch.tensor(lot)
    )


def screen(features=0):
    return Screen(DOMAIN, Proposer(torch.nn.Identity, None), features)


def test_the_missed_objects_are_absent_as_often_as_poissons_law_says():
    slots = screen().of_image(proposals())
    network = BoxNetwork(DOMAIN, screen().features)
    presence, [classes], _ = network.read(slots, network.head.initial_weight())
    rates, missed = slots.log_odds[0, network.proposals :].exp(), slice(network.proposals, None)
    assert (-presence[0, missed]).sigmoid().prod().item() == pytest.approx(
        (-rates.sum()).exp().item(), rel=1e-4
    )
    assert torch.allclose(classes[0, missed].softmax(-1), rates / rates.sum())


def test_a_label_takes_its_best_proposal_or_else_the_slot_of_a_missed_object():
    labelled = torch.cat([BOXES[[2, 1]], torch.tensor([[0.0, 0.8, 0.1, 0.9]])])
    slots = screen().labelled(screen().of_image(proposals()), torch.tensor([[1], [0], [2]]), labelled)
    found = {
        slot: value for slot, value in enumerate(slots.attributes[0, :, 0].tolist()) if value != UNLABELLED
    }
    assert found == {0: 0, 1: 1, 84: 2}
    assert torch.equal(slots.boxes[0, :2], BOXES[[0, 2]]), "the duplicate has no slot"


def test_a_crowd_leaves_its_class_and_the_missed_objects_unlabelled():
    slots = screen().labelled(screen().of_image(proposals()), torch.tensor([[0]]), BOXES[:1], crowds={1})
    assert slots.known[0, [0, 1, 84]].tolist() == [True, False, False]


def test_an_image_teaches_every_fold_but_the_one_that_scores_it_in_training():

    network, found = screen(features=3), proposals(lot=FOLDS + 2)
    batch = cbns.Batch(
        images=torch.zeros(1, 3, 0, 0, dtype=torch.uint8), features=[(found, torch.tensor([1, 1, 0]))]
    )
    pyro.poutine.trace(network.observe).get_trace(batch).log_prob_sum().backward()
    assert network.weight.grad.abs().sum((0, 2)).bool().tolist() == [fold != 2 for fold in range(FOLDS)]
    with network.cross_validated():
        before = network.of_image(found).log_odds
        network.weight.data += network.weight.grad
        assert torch.equal(network.of_image(found).log_odds, before)
    assert not torch.equal(network.of_image(found).log_odds, before)


def test_a_full_cache_is_left_clean_and_costs_no_second_pass(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv(CACHE, str(tmp_path))
    monkeypatch.setattr(CellDetector, "calls", [])
    proposer, pixels = Proposer(CellDetector, "cells"), torch.zeros(3, 40, 40, dtype=torch.uint8)
    with disk_with_room_for(20_000):
        first, second = proposer(pixels, (40, 40)), proposer(pixels, (40, 40))
    assert all(map(torch.equal, first, second)) and CellDetector.calls == [1]
    assert CACHE in caplog.text and not any(proposer.folder.iterdir())


def test_the_pointing_parser_treats_all_classes_alike_and_names_none_unasked():
    vocabulary = NamingVocabulary(DOMAIN, Vocabulary(["how", "many"]))
    parser = PointingParser(DOMAIN, vocabulary, Sizes(8, 8, 16, 16)).eval()
    words = vocabulary.encode([("how", "many", "foxes"), ("how", "many", "tame", "dogs")])
    parses = SequenceDistribution(parser, words, parser.head.initial_weight())
    programs = DOMAIN.encode(f"scene.filter_class[{name}].count" for name in ("fox", "tame_dog"))
    asked, swapped = parses.log_prob(programs), parses.log_prob(programs.flip(0))
    assert torch.allclose(asked[0], asked[1]) and (swapped < asked - 40).all()
    drawn = {token.argument for ids in parses.sample((200,))[:, 0] for token in DOMAIN.decode(ids)}
    assert drawn.intersection([*DOMAIN.classes, *DOMAIN.groups]) == {"fox"}


def test_both_executors_select_a_group_and_take_the_most_prominent_for_the():
    classes, exists = torch.randint(3, (20, 6)), torch.rand(20, 6) < 0.7
    exists[:, 0], prominence = True, torch.rand(20, 6)
    relations = torch.zeros(20, 4, 6, 6, dtype=torch.bool)
    scene = Scene(exists.float(), one_hot_attributes(DOMAIN, [classes]), relations, prominence=prominence)
    expected = {
        "scene.among[tame].count": [str(n) for n in (exists & (classes > 0)).sum(-1).tolist()],
        "scene.unique.query_class": [
            DOMAIN.classes[row[best]]
            for row, best in zip(classes, (prominence * exists).argmax(-1), strict=True)
        ],
    }
    for text, answers in expected.items():
        programs, each = DOMAIN.encode([text] * 20), torch.arange(20)
        table, masks = (
            execute(DOMAIN, programs, scene, each),
            DrawnRuns.of(DOMAIN, programs[None], scene, each),
        )
        assert [DOMAIN.answers[n] for n in table.result.argmax(-1)] == answers
        assert [DOMAIN.answers[n] for n in masks.result[0]] == answers
