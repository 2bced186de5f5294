"""Rows that reach no output are skipped, and so are padded outputs with `masked_outputs="zero"`."""

import numpy as np
import onnx
import pytest

import ortnorm
from ortnorm.schemas.linear import Linear
from tests.support.models import assert_outputs, run_model
from tests.support.seeds import repeat_with_seeds
from tests.support.transformers import TransformerBuilder, create_encoder, create_feeds

MASK = np.array([[1, 1, 1, 0, 0], [0, 1, 0, 1, 0], [0, 0, 0, 0, 0]])
ALL_ROWS = np.ones_like(MASK)
FIRST_TOKEN = np.broadcast_to([1, 0, 0, 0, 0], MASK.shape)
VISIBLE_KEYS = np.where(MASK.any(1, keepdims=True), MASK, 1)
"""The lowest float absorbs all scores of a sample that is masked completely, so all its keys have weight."""
FEEDS = create_feeds(np.random.default_rng(0), *MASK.shape) | {"attention_mask": MASK}


def list_live_rows(model, **options):
    """Return the rows that each Linear computes for FEEDS, in the order of the graph."""
    optimized = ortnorm.optimize(model, **options).model
    names = [node.input[Linear.INPUTS.index("live_rows")] for node in optimized.graph.node if node.op_type == "Linear"]
    optimized.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names))
    outputs = run_model(optimized, FEEDS)
    return [(outputs[name].reshape(MASK.shape) if outputs[name].size else ALL_ROWS).tolist() for name in names]


@pytest.mark.parametrize(("output", "read_rows"), [("first token", FIRST_TOKEN), ("masked mean", MASK)])
def test_a_pooling_model_computes_only_the_rows_that_it_reads(output, read_rows):
    first_layer = [(VISIBLE_KEYS | read_rows).tolist()] * 4
    last_layer = [read_rows.tolist(), VISIBLE_KEYS.tolist()] + [read_rows.tolist()] * 3
    assert list_live_rows(create_encoder(output=output)) == first_layer + last_layer


def test_a_model_that_outputs_all_rows_skips_only_the_keys_and_values_of_padding():
    layer = [ALL_ROWS.tolist(), VISIBLE_KEYS.tolist()] + [ALL_ROWS.tolist()] * 3
    assert list_live_rows(create_encoder()) == 2 * layer


@pytest.mark.parametrize(("fill_value", "expected"), [(-1e4, VISIBLE_KEYS | FIRST_TOKEN), (-5.0, ALL_ROWS)])
def test_a_finite_mask_counts_only_if_it_outweighs_any_score(fill_value, expected):
    assert list_live_rows(create_encoder(output="first token", fill_value=fill_value))[0] == expected.tolist()


def test_scores_that_can_outweigh_the_mask_keep_their_keys():
    model = create_encoder(output="first token", fill_value=-1e4)
    scale = next(tensor for tensor in model.graph.initializer if tensor.raw_data == np.float32(0.35).tobytes())
    scale.raw_data = np.float32(1e4).tobytes()
    assert list_live_rows(model, check=False)[0] == ALL_ROWS.tolist()


def test_a_cache_that_is_an_output_keeps_all_rows():
    assert list_live_rows(create_encoder(output="first token", outputs_cache=True))[0] == ALL_ROWS.tolist()


def test_skipping_rows_can_be_turned_off():
    assert list_live_rows(create_encoder(output="first token"), skip=["rows"]) == [ALL_ROWS.tolist()] * 8


def test_zeroed_outputs_are_not_computed():
    assert list_live_rows(create_encoder(), masked_outputs="zero")[-1] == MASK.tolist()


@repeat_with_seeds
def test_zeroed_outputs_equal_the_original_at_real_positions(seed):
    rng = np.random.default_rng(seed)
    choices = {"output": "all", "mask": ["additive", "replace"][seed % 2], "fill value": [-1e9, -np.inf][seed // 2 % 2]}
    model = TransformerBuilder(seed, **choices).build_model()
    feeds = create_feeds(rng, 4, 11)
    expected = run_model(model, feeds)
    expected["y"] *= feeds["attention_mask"][..., None]
    assert_outputs(ortnorm.optimize(model, check=False, masked_outputs="zero").model, feeds, expected, 5e-5)


@pytest.mark.parametrize("choices", [{"output": "first slice"}, {"output": "masked mean"}, {"mask": "none"}], ids=str)
def test_an_output_without_padded_positions_is_not_zeroed(choices):
    model = create_encoder(**choices)
    result = ortnorm.optimize(model, masked_outputs="zero")
    assert_outputs(result.model, FEEDS, run_model(model, FEEDS))
    assert "no output has a row for each token" in str(result.report)


def test_an_unknown_value_of_masked_outputs_is_an_error():
    with pytest.raises(ortnorm.OrtnormError, match="masked_outputs must be 'keep' or 'zero', not 'zeros'"):
        ortnorm.optimize(create_encoder(), masked_outputs="zeros")
