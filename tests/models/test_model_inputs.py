import pytest
import torch
from model_cases import (
    DIMS,
    FIELDLESS,
    NAMES,
    NOISY,
    gradients,
    ragged_batch,
    random_ids,
    random_model,
    small_model,
)
from torch.testing import assert_close

from iofm_ext.models import FM, IOFM, Interaction, build, fields


@pytest.mark.parametrize("stray", [7, -2, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("slots", [(), (2,)])
def test_an_id_outside_its_field_raises_and_names_the_field(stray, slots):
    ids = random_ids(4, slots=slots)
    ids[3, 2] = stray
    with pytest.raises(ValueError, match=rf"ids\[3, 2.*is {stray}, outside field 2, .* 0 to 6"):
        IOFM(DIMS)(ids)


@pytest.mark.parametrize("name", NAMES)
def test_where_raising_would_synchronise_only_that_row_is_nan(name, monkeypatch):
    model = random_model(name)
    ids = random_ids(4)
    expected = model(ids).detach()
    monkeypatch.setattr(fields, "_can_raise", lambda ids: False)
    ids[1, 0], ids[2, 3] = DIMS[0], -2
    expected[1:3] = torch.nan
    assert_close(model(ids), expected, equal_nan=True)
    assert model.terms(ids).linear.isnan().any(1).tolist() == [False, True, True, False]
    assert all(gradient.isfinite().all() for gradient in gradients(model, ids).values())


@pytest.mark.parametrize(
    ("ids", "values", "error", "message"),
    [
        (torch.zeros(2, 4), None, TypeError, "ids must be a tensor of integers"),
        ([[0, 0, 0, 0]], None, TypeError, "ids must be a tensor of integers"),
        (torch.zeros(4).long(), None, ValueError, r"ids must be \[batch, 4\]"),
        (torch.zeros(2, 1).long(), None, ValueError, r"ids must be \[batch, 4\]"),
        (torch.zeros(2, 4, device="meta").long(), None, ValueError, "ids is on meta"),
        (torch.zeros(2, 4).long(), torch.ones(2, 1), ValueError, "values must have the shape"),
        (torch.zeros(2, 4).long(), 1.0, TypeError, "values must be a tensor"),
        (torch.zeros(2, 4).long(), torch.ones(2, 4, device="meta"), ValueError, "values is on"),
    ],
)
def test_bad_inputs_are_named(ids, values, error, message):
    with pytest.raises(error, match=message):
        IOFM(DIMS)(ids, values)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("iofm", {"temperature": 0}),
        ("iofm", {"temperature": float("nan")}),
        ("iofm", {"dropout": 1.0}),
        ("iofm", {"rank": 0}),
        ("iofm", {"embed_dim": 2.5}),
        ("iofm", {"backend": "tpu"}),
        ("iofm", {"aware_l2": -1}),
        ("afm", {"attention_dim": "8"}),
        ("fm", {"rank": 4}),
        ("fm", {"batch_norm": "false"}),
        ("deepfm", {"hidden": []}),
        ("deepfm", {"hidden": 64}),
        ("pnn", {"product": "cross"}),
    ],
)
def test_bad_options_are_named(name, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        build(name, DIMS, **options)


@pytest.mark.parametrize("dims", [[], [3, 0], [3, 2.0], 3, "34"])
def test_bad_field_dims_are_named(dims):
    with pytest.raises((ValueError, TypeError), match="field_dims"):
        FM(dims)


@pytest.mark.parametrize(
    "make",
    [
        lambda: IOFM([3, 10**30]),
        lambda: FM([3, 10**7], embed_dim=10**7),
        lambda: FM([3, 3]).grown([3, 10**13]),
        lambda: build("deepfm", DIMS, hidden=[10**7, 10**7]),
        lambda: Interaction(10**7, 16),
    ],
)
def test_what_cannot_fit_in_memory_is_refused(make):
    with pytest.raises(ValueError, match=r"would need .* GiB"):
        make()


@pytest.mark.parametrize("name", sorted(set(NAMES) - set(FIELDLESS)))
def test_models_that_need_fields_say_why(name):
    with pytest.raises(ValueError, match="needs rows with fields, because"):
        build(name, [20], fieldless=True)


@pytest.mark.parametrize("slots", [(), (2,)])
@pytest.mark.parametrize("name", NAMES)
def test_nan_in_an_absent_field_reaches_nothing(name, slots):
    model = random_model(name)
    ids, values = ragged_batch(slots=slots)
    ids[:, 0] = -1
    values[:, 1] = 0
    expected = model(ids, values.nan_to_num()), gradients(model, ids, values.nan_to_num())
    for table in model.tables():
        table.weight.data[: DIMS[0] + DIMS[1]] = torch.nan
    assert_close((model(ids, values), gradients(model, ids, values)), expected)


@pytest.mark.parametrize("name", NAMES)
def test_a_live_nan_reaches_its_own_score(name):
    values = torch.ones(3, 4)
    values[1, 2] = torch.nan
    assert random_model(name)(random_ids(3), values).isnan().tolist() == [False, True, False]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.uint8])
def test_narrow_ids_and_other_value_dtypes_score_the_same(dtype):
    dims = [200, 200, 200]
    model, ids = random_model("iofm", dims), random_ids(5, dims)
    assert_close(model(ids.to(dtype), torch.ones_like(ids, dtype=dtype)), model(ids))


@pytest.mark.parametrize(("batch", "dims"), [(0, DIMS), (1, DIMS), (3, [4])])
@pytest.mark.parametrize("name", NAMES)
def test_smallest_batches_and_one_field_train_and_score(name, batch, dims):
    model = small_model(name, dims, **NOISY)
    ids = random_ids(batch, dims)
    assert all(gradient.isfinite().all() for gradient in gradients(model, ids).values())
    scores = model.eval()(ids)
    assert scores.shape == (batch,)
    assert scores.isfinite().all()
    assert torch.equal(scores, model(ids))


@pytest.mark.parametrize("slots", [(), (2,)])
def test_field_dropout_makes_whole_fields_absent(slots):
    model = random_model("iofm", [3, 3], field_dropout=0.25)
    row = random_ids(1, [3, 3], slots)
    outcomes = row.repeat_interleave(4, 0)
    outcomes[1, 0] = outcomes[2, 1] = outcomes[3] = -1
    expected = model(outcomes)
    scores = model.train()(row.repeat_interleave(4000, 0))
    shares = torch.isclose(scores[:, None], expected).double().mean(0)
    assert shares.tolist() == pytest.approx([9 / 16, 3 / 16, 3 / 16, 1 / 16], abs=0.03)


@pytest.mark.parametrize("name", NAMES)
def test_much_padding_changes_no_score_and_no_gradient(name):
    model = random_model(name)
    ids, values = ragged_batch(slots=(3,))
    wide = torch.nn.functional.pad(ids, (0, 30), value=-1)
    wide_values = torch.nn.functional.pad(values, (0, 30), value=torch.nan)
    scores = model(ids, values), model(wide, wide_values)
    assert_close(*scores)
    assert_close(*(torch.autograd.grad(s.sum(), list(model.parameters())) for s in scores))


def test_much_padding_is_not_read():
    model = small_model("deepfm", sparse=True)
    ids = torch.nn.functional.pad(random_ids(4, slots=(1,)), (0, 30), value=-1)
    model(ids).sum().backward()
    assert len(model.embedding.weight.grad._values()) == (ids >= 0).sum()


def test_a_table_past_the_address_space_limit_is_refused(monkeypatch):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(resource, "getrlimit", lambda _: (2**20, 2**20))
    with pytest.raises(ValueError, match="would need"):
        FM([100_000])


@pytest.mark.parametrize("name", ["iofm", "afm"])
@pytest.mark.parametrize("shared", [[0, 2], [1, 2, 3], [0, 1, 2, 3]])
@pytest.mark.parametrize("with_values", [False, True])
def test_fields_that_all_samples_share_are_embedded_once(name, shared, with_values):
    model = random_model(name)
    ids, values = ragged_batch(200, slots=(2,))
    ids[:, shared], values[:, shared] = ids[5, shared], values[5, shared]
    if len(shared) == 3:
        ids[:, 3] = -1
    inputs = (ids, values if with_values else None)
    expected = model(*inputs)
    with torch.no_grad():
        vectors = model.fields(*inputs, torch.float64).table_form(model.embedding).table
        assert len(vectors) == len(shared) + 200 * (4 - len(shared))
        assert_close(model(*inputs), expected)
    terms = model.terms(*inputs)
    assert_close(terms.bias + terms.linear.sum(1) + terms.pairs.sum(1), expected)


def test_equal_ids_with_other_values_or_absences_are_not_shared():
    model = random_model("iofm")
    ids = torch.zeros(200, 4, 2, dtype=torch.long)
    values = torch.ones(ids.shape, dtype=torch.float64)
    values[100, 0, 1], ids[150, 1, 0] = 3, -1
    for inputs in ((ids, values), (ids, None)):
        expected = model(*inputs)
        with torch.no_grad():
            assert_close(model(*inputs), expected)


@pytest.mark.parametrize("assign", [False, True])
def test_a_model_that_was_built_on_meta_loads_a_state_dict(assign):
    dims, ids = [9, 5, 7], torch.tensor([[8, 4, 6], [0, -1, 3]])
    model = IOFM(dims, init_std=1)
    with torch.device("meta"):
        other = IOFM(dims)
    (other if assign else other.to_empty(device="cpu")).load_state_dict(
        model.state_dict(), assign=assign
    )
    assert torch.equal(other(ids), model(ids))
