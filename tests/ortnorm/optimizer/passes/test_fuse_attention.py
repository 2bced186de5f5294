"""Attention becomes FusedAttention in any spelling, and its masks keep their meaning."""

import numpy as np
import pytest

import ortnorm
from tests.support.models import (
    assert_outputs,
    count_ops,
    create_seeded_inputs,
    get_attributes,
    optimize_and_compare,
    parse_model,
    run_model,
)
from tests.support.nodes import choose_random
from tests.support.seeds import repeat_with_seeds
from tests.support.transformers import TransformerBuilder, create_encoder, create_feeds

QKV = "float[N,4,S,8] q, float[N,4,T,8] k, float[N,4,T,8] v"
SCORES = "kt = Transpose <perm = [0, 1, 3, 2]> (k)  s = MatMul (q, kt)"


def get_tolerance(choices, feeds):
    """Adding a mask such as -10000 to every score of a row rounds them coarsely, and so amplifies any difference."""
    has_masked_row = not feeds["attention_mask"][:, 0].all()
    return 5e-3 if choices.get("fill value") == -1e4 and has_masked_row else 5e-5


@repeat_with_seeds
def test_a_random_transformer_is_fused_and_keeps_its_outputs(seed):
    builder = TransformerBuilder(seed)
    model = builder.build_model()
    result = ortnorm.optimize(model, check=seed % 8 == 0)
    op_counts = count_ops(result.model)
    assert op_counts["FusedAttention"] == 2, (builder.choices, result.report.explain())
    assert not op_counts.keys() & {"Softmax", "MatMul", "Einsum", "Neg", "IsNaN"}

    rng = np.random.default_rng(seed)
    feeds = create_feeds(rng, choose_random(rng, [1, 5, 5]), choose_random(rng, [1, 2, 7, 19, 40]))
    assert_outputs(result.model, feeds, run_model(model, feeds), get_tolerance(builder.choices, feeds))


@pytest.mark.parametrize("mask_shape", [(1, 9), (3, 1), (1, 1)])
@pytest.mark.parametrize("output", ["all", "first token", "masked mean"])
def test_a_mask_that_broadcasts_at_run_time_keeps_its_meaning(output, mask_shape):
    model = create_encoder(output=output)
    feeds = create_feeds(np.random.default_rng(0), 3, 9)
    feeds["attention_mask"] = np.resize([1, 0, 1, 1, 0], mask_shape)
    assert_outputs(ortnorm.optimize(model).model, feeds, run_model(model, feeds))


def test_a_row_of_minus_infinity_is_nan_without_a_guard():
    body = f"{SCORES}  m = Add (s, mask)  p = Softmax (m)  y = MatMul (p, v)"
    model = parse_model(f"({QKV}, float[N,1,S,T] mask) => (float[] y) {{ {body} }}")
    feeds = create_seeded_inputs(model, N=2, T=40)
    feeds["mask"][0, 0, 1] = -np.inf
    feeds["mask"][1, 0, 2, 39] = np.nan
    expected = run_model(model, feeds)
    assert np.isnan(expected["y"]).any(-1).sum() == 2 * 4
    assert_outputs(ortnorm.optimize(model).model, feeds, expected)


@pytest.mark.parametrize("opset", [23, 25])
@pytest.mark.parametrize("is_causal", [0, 1])
def test_the_standard_op_keeps_its_cache_and_grouped_heads(opset, is_causal):
    inputs = "float[N,S,32] x, float[N,2,P,8] past_key, float[N,2,P,8] past_value"
    body = f"""k, v = Split <axis = 2, num_outputs = 2> (x)
        y, key, value = Attention <q_num_heads = 4, kv_num_heads = 2, is_causal = {is_causal}>
            (x, k, v, "", past_key, past_value)"""
    model = parse_model(f"({inputs}) => (float[] y, float[] key, float[] value) {{ {body} }}", opset)
    attributes = get_attributes(optimize_and_compare(model, dim_values={"P": 21}).model, "FusedAttention")
    assert (attributes["head_repeats"], attributes["causal"]) == (2, "last" if is_causal else "none")


def test_the_heads_are_read_and_written_without_transposes():
    op_counts = count_ops(ortnorm.optimize(create_encoder(grouping="interleave", joint_projection=True)).model)
    assert not op_counts.keys() & {"Transpose", "Split", "Tile"}


@pytest.mark.parametrize(
    ("outputs", "body", "reason"),
    [
        ("float[] y, float[] p", f"{SCORES}  p = Softmax (s)  y = MatMul (p, v)", "its weights go elsewhere"),
        ("float[] y", "y = Attention <softcap = 2.0> (q, k, v)", "has no softcap"),
        ("int64[] y", f"{SCORES}  p = Softmax (s)  o = MatMul (p, v)  y = ArgMax (o)", "its last digit may matter"),
    ],
)
def test_the_report_says_why_an_attention_stays(outputs, body, reason):
    result = optimize_and_compare(parse_model(f"({QKV}) => ({outputs}) {{ {body} }}", 23))
    assert "FusedAttention" not in count_ops(result.model)
    assert reason in result.report.explain()


def test_a_softmax_over_the_queries_is_not_attention():
    model = parse_model(f"({QKV}) => (float[] y) {{ {SCORES}  p = Softmax <axis = 2> (s)  y = MatMul (p, v) }}")
    assert "FusedAttention" not in count_ops(optimize_and_compare(model).model)


def test_attention_can_be_skipped():
    op_counts = count_ops(ortnorm.optimize(create_encoder(), skip=["attention"]).model)
    assert (op_counts["Softmax"], op_counts["FusedAttention"]) == (2, 0)
