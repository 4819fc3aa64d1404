"""Writes to what a replay reads give plain torch's gradient, or an error that names the cause."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import accel

from .budget_support import (
    CHANGED,
    NAMES_THE_BUDGET,
    WIDTH,
    after_steps,
    around,
    assert_replays_and_follows,
    backward_from,
    chain,
    either_step,
    fused_optimizer,
    layered,
    one_element,
    one_step,
    outcome_of,
    rows,
    swap_data,
    through,
    through_data,
    through_numpy,
    transpose_data,
    with_a_version,
    with_out,
)

# Changes between forward and backward that spoil torch's gradient too.


@either_step
@pytest.mark.parametrize(
    "change", [with_a_version, through_data, one_element, fused_optimizer, swap_data, transpose_data]
)
def test_a_changed_weight_raises_where_it_is_replayed(change, earlier_steps, either_way):
    model = after_steps(layered(), earlier_steps)
    output = model(rows().requires_grad_())
    change(model.before[0].weight)
    with pytest.raises(RuntimeError, match=f"{CHANGED}.*{NAMES_THE_BUDGET}"):
        backward_from(output)


@either_step
def test_no_change_to_one_weight_goes_unnoticed_and_alters_the_gradient(earlier_steps):
    errors = []
    for name in [name for name, _ in layered().named_parameters() if name.endswith("weight")]:

        def use(model, step, name=name):
            output = model(rows().requires_grad_())
            one_element(model.get_parameter(name))
            return backward_from(output)

        model = layered()
        converted = after_steps(model, earlier_steps)
        try:
            assert_replays_and_follows(model, use, steps=1, converted=converted)
        except RuntimeError as error:
            errors.append(str(error))
    assert errors
    assert all(NAMES_THE_BUDGET in error for error in errors)


@either_step
@pytest.mark.parametrize("change", [with_a_version, through_data])
def test_a_changed_input_that_torch_saves_raises(change, earlier_steps, either_way):
    model, x = after_steps(layered(), earlier_steps), rows().requires_grad_()
    output = model(x)
    change(x)
    with pytest.raises(RuntimeError, match=NAMES_THE_BUDGET):
        backward_from(output)


def test_weights_may_change_between_steps(either_way):
    def use(model, step):
        for parameter in model.parameters():
            (through_data, swap_data, fused_optimizer)[step](parameter)
        return one_step(model, step)

    assert_replays_and_follows(layered(), use, steps=3)


# Changes between forward and backward that torch does not mind.

refills = pytest.mark.parametrize("refill", [with_a_version, through_data, swap_data])


def changing(refill, tensors_of):
    def use(model, step):
        output = model(rows())
        for tensor in tensors_of(model):
            refill(tensor)
        return backward_from(output)

    return use


@refills
def test_a_first_weight_that_torch_does_not_save_may_change(refill):
    assert_replays_and_follows(layered(), changing(refill, lambda m: [m.before[0].weight]))


@refills
def test_biases_may_change(refill, either_way):
    assert_replays_and_follows(layered(), changing(refill, lambda m: [each.bias for each in (*m.before, *m.after)]))


def shifted(m, x, shift):
    for layer in (*m.before, *m.after):
        x = (layer(x) + shift).tanh()
    return x


@refills
@pytest.mark.parametrize(("kind", "count"), [("buffer", 1), ("buffer", 256), ("parameter", 256), ("attribute", 256)])
def test_an_added_tensor_may_change(refill, kind, count):
    model = layered(lambda m, x: shifted(m, x, m.shift))
    model.shift = {"buffer": nn.Buffer, "parameter": nn.Parameter, "attribute": torch.clone}[kind](rows(count))
    assert_replays_and_follows(model, changing(refill, lambda m: [m.shift]))


class Masked(nn.Module):
    """No node saves either argument."""

    def __init__(self):
        super().__init__()
        self.layers = layered()

    def forward(self, x, mask):
        return shifted(self.layers, x + 1, mask)


@pytest.mark.parametrize("refill", [with_a_version, through_data, swap_data, "its_array"])
@pytest.mark.parametrize("by_keyword", [False, True], ids=["positional", "keyword"])
@pytest.mark.parametrize("refilled", ["x", "mask"])
def test_an_input_that_torch_does_not_save_may_be_refilled(refilled, by_keyword, refill):
    def use(model, step):
        arrays = {"x": rows().numpy().copy(), "mask": rows().numpy().copy()}
        make = torch.from_numpy if refill == "its_array" else torch.tensor
        given = {name: make(array) for name, array in arrays.items()}
        output = model(**given) if by_keyword else model(*given.values())
        if refill == "its_array":
            arrays[refilled].fill(3)
        else:
            refill(given[refilled])
        return backward_from(output)

    assert_replays_and_follows(Masked(), use)


@refills
def test_the_input_of_a_frozen_layer_may_be_refilled(refill):
    def use(model, step):
        x = rows().requires_grad_()
        output = model(x)
        refill(x)
        return backward_from(output), x.grad

    model = layered()
    model.before[0].requires_grad_(False)
    assert_replays_and_follows(model, use)


@refills
@pytest.mark.parametrize("aside_comes", ["first", "last"])
def test_an_input_that_only_an_unused_output_saves_may_be_refilled(aside_comes, refill):
    def forward(m, x, shift):
        if aside_comes == "first":
            return m.head(shift), shifted(m, x, shift)
        output = shifted(m, x, shift)
        return m.head(shift), output

    def use(model, step):
        shift = rows()
        aside, output = model(rows(), shift)
        refill(shift)
        return backward_from(output), aside.detach()

    assert_replays_and_follows(layered(forward, head=nn.Linear(WIDTH, 1)), use)


@pytest.mark.parametrize("wrap", [torch.from_numpy, torch.as_tensor])
def test_an_array_that_forward_wraps_may_be_refilled(wrap):
    def use(model, step):
        array = np.array(rows().tolist())
        output = model(rows(), array)
        array.fill(3)
        return backward_from(output)

    assert_replays_and_follows(layered(lambda m, x, array: shifted(m, x, wrap(array))), use)


@pytest.mark.parametrize("refill", [with_a_version, through_data, through_numpy, swap_data])
@pytest.mark.parametrize("returned", ["products", "views_of_products", "noise"])
def test_a_returned_tensor_that_torch_does_not_save_may_be_overwritten(returned, refill):
    def forward(m, x):
        noise, products = torch.randn_like(x), []  # no call can make the noise again
        for layer in (*m.before, *m.after):
            products.append(layer(x))
            x = (products[-1] + noise).tanh()
        views = [product[1:] for product in products]
        return x, {"products": products, "views_of_products": views, "noise": [noise]}[returned]

    def use(model, step):
        output, others = model(rows())
        for tensor in others:
            refill(tensor)
        return backward_from(output)

    assert_replays_and_follows(layered(forward), use)


def test_a_buffer_may_be_refilled_through_numpy_between_its_uses(either_way):
    def forward(m, x):
        for index, layer in enumerate((*m.before, *m.after)):
            m.array[...] = index
            x = layer(x + m.staged).sin()
        return x

    def use(model, step):
        model.array = model.staged.numpy()
        return one_step(model, step)

    model = layered(forward)
    model.register_buffer("staged", rows())
    assert_replays_and_follows(model, use)


@refills
@pytest.mark.parametrize("budget", [None, 0])
def test_a_cheap_op_does_not_read_an_input_that_only_an_unused_output_saves(budget, refill):
    def use(model, step):
        x = rows()
        aside, output = model(x)
        refill(x)
        return backward_from(output), aside.detach()

    model = layered(lambda m, x: (m.head(x), chain(m, x + m.after[0].bias)), head=nn.Linear(WIDTH, 1))
    converted = accel.convert(copy.deepcopy(model), budget=budget)
    assert_close(outcome_of(converted, use, 0)[0], outcome_of(model, use, 0)[0])


# Writes during forward. They do not show among the calls, so a stored plan may not expect them.

writes = pytest.mark.parametrize("write", [with_a_version, through_data, through_numpy, with_out, swap_data])


def assert_write_is_followed(model, write, earlier_steps):
    def use(model, step):
        model.write = write if step >= earlier_steps else lambda tensor: None
        return one_step(model, step)

    assert_replays_and_follows(model, use, steps=earlier_steps + 2)


@either_step
@writes
@pytest.mark.parametrize("written", ["products", "noise"])
def test_forward_may_overwrite_an_activation_that_only_a_replay_reads(written, write, earlier_steps):
    def forward(m, x):
        noise, products = torch.randn_like(x), []
        for layer in m.before:
            products.append(layer(x))
            x = (products[-1] + noise).tanh()
        x = through(m.after, x)
        for tensor in products if written == "products" else [noise]:
            m.write(tensor)
        return chain(m, x)

    assert_write_is_followed(layered(forward), write, earlier_steps)


@either_step
@writes
def test_forward_may_write_to_an_activation_before_it_is_read(write, earlier_steps):
    def middle(m, x):
        x = m.layer(x)
        m.write(x)
        return x

    assert_write_is_followed(around(middle, layer=nn.Linear(WIDTH, WIDTH)), write, earlier_steps)


@either_step
@pytest.mark.parametrize("write", [through_data, through_numpy])
def test_an_unseen_write_to_a_saved_activation_has_the_effect_that_it_has_in_torch(write, earlier_steps):
    def forward(m, x):
        hidden = through(m.before, x)
        output = through(m.after, hidden)
        m.write(hidden)
        return output

    assert_write_is_followed(layered(forward), write, earlier_steps)


@either_step
def test_a_write_to_a_saved_activation_raises_as_in_torch(earlier_steps):
    def forward(m, x, write=lambda tensor: None):
        hidden = through(m.before, x)
        output = through(m.after, hidden)
        write(hidden)
        return output

    model = layered(forward)
    for subject in (after_steps(model, earlier_steps), model):
        with pytest.raises(RuntimeError, match=CHANGED):
            backward_from(subject(rows(), with_a_version))


@either_step
@writes
def test_forward_may_write_to_weights_before_their_use(write, earlier_steps):
    def forward(m, x):
        for layer in (*m.before, *m.after):
            m.write(layer.weight)
            x = layer(x).tanh()
        return x

    assert_write_is_followed(layered(forward), write, earlier_steps)


@either_step
@writes
def test_forward_may_write_to_what_torch_does_not_save_after_its_use(write, earlier_steps):
    def forward(m, x):
        x = shifted(m, m.first(x.detach()), m.shift)
        for tensor in (m.shift, m.first.weight, m.before[2].bias, m.after[1].bias):
            m.write(tensor)
        return chain(m, x)

    model = layered(forward, first=nn.Linear(WIDTH, WIDTH))
    model.shift = nn.Buffer(rows())
    assert_write_is_followed(model, write, earlier_steps)


@either_step
@pytest.mark.parametrize("write", [through_data, through_numpy, swap_data])
def test_an_unseen_write_to_a_used_weight_gives_torchs_gradient_or_names_the_cause(write, earlier_steps):
    def middle(m, x):
        m.write(m.before[1].weight)
        return x

    try:
        assert_write_is_followed(around(middle), write, earlier_steps)
    except RuntimeError as error:
        assert NAMES_THE_BUDGET in str(error)


@either_step
def test_forward_may_clamp_a_used_weight_that_is_within_bounds(earlier_steps):
    def middle(m, x):
        for layer in m.before:
            m.write(layer.weight)
        return x

    assert_write_is_followed(around(middle), lambda weight: weight.data.clamp_(-9, 9), earlier_steps)


@pytest.mark.parametrize(
    "transposed",
    [
        pytest.param(lambda weight: weight.transpose(0, 1), id="transpose"),
        pytest.param(lambda weight: weight.t(), id="t"),
        pytest.param(lambda weight: weight.T, id="T"),
    ],
)
def test_a_view_of_a_shared_weight_is_not_taken_for_a_write(transposed):
    def forward(m, x):
        for _ in range(8):
            x = (x @ transposed(m.before[0].weight)).tanh()
        return x

    assert_replays_and_follows(layered(forward))


def test_in_place_ops_are_replayed_on_copies(either_way):
    def forward(m, x):
        for layer in (*m.before, *m.after):
            x = layer(x).mul_(0.7).add_(x).tanh_()
        return x

    assert_replays_and_follows(layered(forward))
