"""CBNS among boxes: its usual parts, and the networks that take the place of the built-in ones."""

from functools import partial

from msgspec.structs import asdict

from cbns.domains.boxes.photos import PHOTOS
from cbns.domains.data.naming import NamingVocabulary, names_of
from cbns.domains.data.splits import Split
from cbns.domains.data.vocabulary import Vocabulary
from cbns.executors.domain import Boxes, Domain
from cbns.executors.errors import InputError
from cbns.guides.families import Mixture
from cbns.methods.networks import UserNetworks
from cbns.models.cbns import CBNSModel
from cbns.models.parsers.pointing import PointingParser
from cbns.models.parsers.transducer import Sizes
from cbns.models.parsers.user_parser import UserParser
from cbns.models.parts import Parts
from cbns.models.perception.boxes import BoxNetwork
from cbns.models.perception.detectors import DETR, OWL_VIT, detector_class
from cbns.models.perception.proposals import Proposer
from cbns.models.perception.screen import Screen
from cbns.models.perception.user_networks import UserProposals

GUIDE = Mixture(2)
_PARTS = Parts(augmentation=False, pasting=False, readings=True, corpus=True, least_p_valid=0.5)
_FREE_PARTS = ("readings", "corpus", "least_p_valid", "concept_confidence", "program_confidence", "beam")
_PARSER = Sizes(embedding=32, encoder=40, decoder=80, head=64, dropout=0)
_HELD_OUT, _FEWEST_HELD_OUT, _MOST_HELD_OUT = 8, 5, 500  # one image in so many; the fewest and the most


def usual_parts(method: str, preset: str, backbone: object) -> Parts:
    if method in ("cbns-cl", "ns-vqa", "ns-cl") or preset != "default" or backbone:
        raise InputError("boxes are for the methods cbns and mle, in the default preset and with no backbone")
    return _PARTS


def usual_held_out(split: Split) -> int | None:
    count = len({question.image for question in split if question.answer is not None}) // _HELD_OUT
    return min(count, _MOST_HELD_OUT) if count >= _FEWEST_HELD_OUT else None


def detector_for(domain: Domain, parts: Parts, detector: object, perception: object) -> str | None:
    """Its name, if the model has one. Refuses the options that do not go with it."""
    on_boxes = isinstance(domain.layout, Boxes)
    if detector is not None and not (on_boxes and perception is None):
        raise InputError("detector is for a domain whose layout is Boxes, with the built-in perception")
    if not on_boxes:
        return None
    for name, value in asdict(parts).items():
        if name not in _FREE_PARTS and value != getattr(_PARTS, name):
            raise InputError(f"the part {name} cannot be changed among boxes")
    if perception is not None:
        return None
    return str(detector or (DETR if domain.classes == PHOTOS.classes else OWL_VIT))


def model_of(
    domain: Domain, vocabulary: Vocabulary, parts: Parts, detector: str | None, user: UserNetworks
) -> CBNSModel:
    vocabulary = NamingVocabulary(domain, vocabulary)
    if detector:
        kind, classes = detector_class(detector), tuple(names_of(domain, one)[0] for one in domain.classes)
        screen = Screen(
            domain, Proposer(partial(kind, detector, classes), (detector, classes)), kind.features
        )
    else:
        network = UserProposals(user.perception, domain)
        screen = Screen(domain, Proposer(lambda: network, None), network.features)
    parser = (
        UserParser(user.parser, domain, vocabulary, True)
        if user.parser
        else PointingParser(domain, vocabulary, _PARSER)
    )
    model = CBNSModel(parser, BoxNetwork(domain, screen.features), vocabulary, parts)
    model.screen = screen
    return model
