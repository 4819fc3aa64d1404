"""What `convert` takes as a budget, and how a model keeps it."""

import copy
import io
import pickle
import pickletools
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import accel
from accel._convert.options import Limit, limit_of

SHARES = [0, 1, 0.0, 0.25, 1.0, np.float16(0.5), np.float32(0.25), np.float64(0.1), np.int64(1), Fraction(1, 3)]
SIZES = {
    "6GiB": 6 * 2**30,
    "500 MB": 500 * 10**6,
    "1.5gb": 1_500_000_000,
    " 2 GiB ": 2 * 2**30,
    "512kib": 512 * 2**10,
    "100 B": 100,
    "0B": 0,
    "3 kB": 3000,
    ".5MiB": 2**19,
    "2.TB": 2 * 10**12,
    "1\N{NO-BREAK SPACE}TiB": 2**40,
    "4.1MB": 4_100_000,
    "0.9999 KiB": 1023,
    np.str_("1KB"): 1000,
}
REFUSED = [
    *((number, ValueError, "share") for number in (1.01, 6, 10**400, -0.1, -1, float("nan"), float("inf"))),
    (np.float32("nan"), ValueError, "share"),
    (1 + Fraction(1, 10**30), ValueError, "share"),
    *((text, ValueError, "needs a unit") for text in ("6", "0.25")),
    *((text, ValueError, "comma") for text in ("1,5 GB", "1,500 MB")),
    *((text, ValueError, "number and a unit") for text in ("", "GB", "-1GB", "25%", "1.2.3GB", "nan GB", "1GB 2MB")),
    *((text, ValueError, "the units are") for text in ("6 gigs", "6km", "6iB")),
    ("6G", ValueError, "GB for powers of 1000 or GiB"),
    ("500 m", ValueError, "MB for powers of 1000 or MiB"),
    ("99999999 TB", ValueError, "64 bits"),
    *((other, TypeError, "type") for other in (True, False, np.True_, torch.tensor(0.5), np.array(0.5), [0.5])),
    *((other, TypeError, "type") for other in (0.5j, b"6GiB")),
]
BUDGETS = pytest.mark.parametrize(("budget", "limit"), [(0.25, Limit(0.25, None)), ("1MiB", Limit(None, 2**20))])


def network():
    return nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.GELU()), nn.Linear(8, 2))


def limits(model):
    return [limit_of(module) for module in model.modules()]


def attributes(model):
    return [set(vars(module)) for module in model.modules()]


@pytest.mark.parametrize("budget", SHARES, ids=repr)
def test_a_number_is_a_share(budget):
    limit = limit_of(accel.convert(network(), budget=budget))
    assert limit == Limit(float(budget), None) and type(limit.share) is float


@pytest.mark.parametrize(("budget", "size"), SIZES.items())
def test_a_string_is_a_size(budget, size):
    limit = limit_of(accel.convert(network(), budget=budget))
    assert limit == Limit(None, size) and type(limit.size) is int


@pytest.mark.parametrize(("budget", "error", "cause"), REFUSED, ids=lambda value: repr(value)[:20])
def test_anything_else_is_refused_and_changes_nothing(budget, error, cause):
    for model in (network(), accel.convert(network(), budget=0.5)):
        before = pickle.dumps(model)
        with pytest.raises(error, match=f"^budget .* from 0 to 1.*6GiB.*: .*{cause}") as caught:
            accel.convert(model, budget=budget)
        assert f"not {budget!r}:" in str(caught.value)
        assert pickle.dumps(model) == before


def test_the_budget_is_a_keyword():
    with pytest.raises(TypeError, match="positional"):
        accel.convert(network(), 0.5)


@BUDGETS
def test_each_module_with_the_hook_has_the_budget(budget, limit):
    assert limits(accel.convert(network(), budget=budget)) == [limit, limit, None, limit, None]
    assert limit_of(accel.convert(nn.Linear(2, 2), budget=budget)) == limit


def test_without_a_budget_nothing_is_stored():
    model = accel.convert(network())
    assert attributes(model) == attributes(network()) and limits(model) == [None] * 5


def test_converting_again_replaces_the_budget():
    model = accel.convert(network(), budget=0.5)
    accel.convert(model[1], budget=0.1)  # it loses its hook again, and must lose the budget with it
    assert set(limits(accel.convert(model, budget="1KB"))) == {Limit(None, 1000), None}
    assert set(limits(accel.convert(model, budget=0))) == {Limit(0.0, None), None}
    assert attributes(accel.convert(model)) == attributes(network())


def test_converting_a_part_or_a_copy_leaves_the_rest():
    model = accel.convert(network(), budget=0.5)
    accel.convert(copy.deepcopy(model), budget=0.3)
    accel.convert(model[0], budget=0.1)
    assert (limit_of(model).share, limit_of(model[0]).share) == (0.5, 0.1)


def test_revert_removes_the_budget():
    assert attributes(accel.revert(accel.convert(network(), budget=0.5))) == attributes(network())


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@BUDGETS
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded])
def test_copies_keep_the_budget(duplicate, budget, limit):
    assert limits(duplicate(accel.convert(network(), budget=budget))) == [limit, limit, None, limit, None]


@pytest.mark.parametrize("budget", [np.float32(0.25), Fraction(1, 4), np.str_("1GB")], ids=repr)
def test_a_budget_adds_no_class_to_a_pickle(budget):
    def classes(model):
        return {arg for op, arg, _ in pickletools.genops(pickle.dumps(model, 2)) if op.name == "GLOBAL"}

    assert classes(accel.convert(nn.ReLU(), budget=budget)) == classes(accel.convert(nn.ReLU()))


def test_a_compiled_wrapper_has_its_own_budget():
    inner = network()
    wrapper = accel.convert(torch.compile(inner, backend="eager"), budget=0.5)
    accel.convert(inner, budget=0.1)
    assert (limit_of(wrapper).share, limit_of(inner).share) == (0.5, 0.1)
    assert set(limits(accel.revert(wrapper))) == {None}


def compiled_code(model, x):
    graphs = []
    torch.compiler.reset()
    torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(x)
    return [graph.code for graph in graphs]


VIEWS = {
    "repr": lambda model, x: repr(model),
    "state_dict": lambda model, x: (list(model.state_dict()), model.state_dict()._metadata),
    "export": lambda model, x: str(torch.export.export(model, (x,), strict=False).graph),
    "strict export": lambda model, x: str(torch.export.export(model, (x,), strict=True).graph),
    "fx": lambda model, x: torch.fx.symbolic_trace(model).code,
    "compile": compiled_code,
}


@BUDGETS
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_torch_sees_the_same_model(view, budget, limit):
    without, x = accel.convert(network()), torch.randn(4, 8)
    model = accel.convert(copy.deepcopy(without), budget=budget)
    assert view(model, x) == view(without, x)
    assert limit_of(model) == limit
    assert_close(model(x), without(x))
