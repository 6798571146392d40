import pytest
import torch
from pyro import poutine

import cbns
from cbns.executors.grammar import AnyOrder, Grammar
from cbns.models.modules.attention import AttentionModules
from cbns.models.modules.network import ModuleNetwork
from cbns.models.modules.tbd import TbdModules
from cbns.models.parsers.sequences import SequenceDistribution
from cbns.models.parsers.transducer import Sizes, Transducer
from cbns.models.perception.feature_maps import CellFeatures, LearnedFeatures

SMALL_CLEVR = cbns.Domain(
    "small", cbns.CLEVR.attributes, cbns.CLEVR.relations, cbns.CLEVR.operations, cbns.Free(10, (128, 64)), 14
)


def build(domain, library, kind):
    features = (CellFeatures if isinstance(domain.layout, cbns.Grid) else LearnedFeatures)(domain.layout)
    network = ModuleNetwork(domain, features, library, kind).eval()
    images = torch.randint(256, (3, 3, *domain.layout.image_size[::-1]), dtype=torch.uint8)
    return network, images, network.head.initial_weight()


def programs_with_every_operation(domain):
    drawn = Grammar(domain).simulate(3000)
    rows = [
        next(i for i, ids in enumerate(drawn) if any(t.operation == name for t in domain.decode(ids)))
        for name in domain.operations
    ]
    return drawn[rows]


@pytest.mark.parametrize("kind", ["token", "operation"])
@pytest.mark.parametrize("library", [AttentionModules, TbdModules])
@pytest.mark.parametrize("domain", [cbns.SHAPES, SMALL_CLEVR])
def test_a_batch_of_programs_runs_as_each_does_alone(domain, library, kind):
    network, images, weight = build(domain, library, kind)
    programs = programs_with_every_operation(domain)
    image_of = torch.arange(len(programs)) % 3
    together = network(programs, images, image_of, weight).result
    alone = [
        network(programs[[i]], images[image_of[[i]]], torch.tensor([0]), weight).result
        for i in range(len(programs))
    ]
    torch.testing.assert_close(together, torch.cat(alone), atol=1e-5, rtol=1e-3)
    torch.testing.assert_close(together.sum(-1), torch.ones(len(programs)), atol=1e-4, rtol=0)
    together[:, 1].sum().backward()
    assert all(p.grad is None or p.grad.isfinite().all() for p in network.parameters())


@pytest.mark.parametrize(("kind", "shared"), [("token", False), ("operation", True)])
def test_tokens_share_a_network_only_if_asked(kind, shared):
    network, images, weight = build(cbns.SHAPES, AttentionModules, kind)
    touched = []
    for name in ("red", "circle"):  # of two attributes, as the values of one compete
        programs = cbns.SHAPES.encode([f"is(find[{name}], find[{name}])"])
        answer = network(programs, images, torch.tensor([0]), weight).result[0, 1]
        found = torch.autograd.grad(answer, list(network.library.filter.parameters()), materialize_grads=True)
        touched.append({number for number, gradient in enumerate(found) if gradient.any()})
    assert all(touched) and bool(touched[0] & touched[1]) == shared


@pytest.mark.parametrize("library", [AttentionModules, TbdModules])
def test_only_ill_typed_programs_fail(library):
    network, images, weight = build(cbns.SHAPES, library, "token")
    programs = torch.cat(
        [torch.randint(12, (60, 8)), Grammar(cbns.SHAPES).simulate(4), torch.zeros(1, 8).long()]
    )
    walk = network(programs, images, torch.zeros(65).long(), weight)
    assert walk.p_valid.bool().tolist() == [cbns.SHAPES.decode(ids).well_typed for ids in programs]
    assert walk.result.isfinite().all()


def test_a_conditioned_step_changes_the_answer():
    network, images, weight = build(cbns.SHAPES, AttentionModules, "token")
    arguments = cbns.SHAPES.encode(["is(find[red], find[circle])"]), images, torch.tensor([0]), weight
    assert poutine.condition(network, {"step.1": torch.zeros(1, 9)})(*arguments).result.tolist() == [[1, 0]]
    assert network(*arguments).result[0, 1] > 0.01


@pytest.mark.parametrize("domain", [cbns.SHAPES, cbns.CLEVR])
def test_simulated_programs_are_well_typed(domain):
    assert all(domain.decode(ids).well_typed for ids in Grammar(domain).simulate(200))


def test_without_a_grammar_every_sequence_but_the_empty_one_is_allowed():
    network = Transducer(2, AnyOrder(3, 3), Sizes(4, 4, 4, 4)).eval()
    sequences = torch.cartesian_prod(*[torch.arange(3)] * 3)[:, None]
    distribution = SequenceDistribution(network, torch.ones(1, 1).long(), network.head.initial_weight())
    probs = distribution.log_prob(sequences).exp()
    assert (probs.sum().item(), (probs > 0).sum()) == (pytest.approx(1), 2 + 4 + 8)
