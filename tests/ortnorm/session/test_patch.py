"""`ortnorm.patch()` makes ONNX Runtime's own sessions optimize their models."""

from functools import partial

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime import InferenceSession as PreimportedSession

import ortnorm
from tests.support.drop_in import assert_same_output_metadata
from tests.support.models import count_ops, create_instance_norm, create_seeded_inputs, run_model

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
MODEL = create_instance_norm("N,4,H,W")
MODEL_BYTES = MODEL.SerializeToString()
FEEDS = create_seeded_inputs(MODEL)


class SessionSubclass(PreimportedSession):
    def __init__(self, model):
        super().__init__(model, providers=["CPUExecutionProvider"])


@pytest.mark.parametrize("session_class", [PreimportedSession, SessionSubclass])
def test_a_patch_covers_earlier_imports_and_subclasses(session_class):
    with ortnorm.patch():
        session = session_class(MODEL_BYTES)
    assert type(session) is session_class
    assert session.report.counts() == {"instance norm": 1}
    np.testing.assert_allclose(session.run(None, FEEDS)[0], run_model(MODEL, FEEDS)["y"], atol=1e-5)
    assert_same_output_metadata(session, session_class(MODEL_BYTES))
    assert not hasattr(session_class(MODEL_BYTES), "report")


def test_patches_nest_and_are_undone_in_any_order():
    outer = ortnorm.patch(target="onnx")
    inner = ortnorm.patch(skip=["norm"])
    assert ort.InferenceSession(MODEL_BYTES).report.fused == []
    outer.undo()
    outer.undo()
    assert ort.InferenceSession(MODEL_BYTES).report.target == "ortnorm"
    inner.undo()
    assert not hasattr(ort.InferenceSession(MODEL_BYTES), "report")


def test_ortnorm_itself_works_under_a_patch():
    expected = ortnorm.optimize(MODEL).model
    with ortnorm.patch(skip=["norm"]):
        assert ortnorm.optimize(MODEL).model == expected
        assert ortnorm.InferenceSession(MODEL_BYTES).report.fused
        assert ort.InferenceSession(expected.SerializeToString()).run(None, FEEDS)


def test_a_subclass_keeps_its_own_report_attribute():
    class ReportingSession(PreimportedSession):
        def report(self):
            return "custom report"

    with ortnorm.patch():
        assert ReportingSession(MODEL_BYTES).report() == "custom report"


def test_a_model_that_the_program_saves_needs_no_library(tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    with ortnorm.patch():
        ort.InferenceSession(MODEL_BYTES, options)
    assert "InstanceNormAffine" not in count_ops(onnx.load(tmp_path / "saved.onnx"))


@pytest.mark.parametrize("entry_point", [ortnorm.patch, partial(ortnorm.InferenceSession, MODEL_BYTES)])
def test_invalid_choices_are_rejected(entry_point):
    with pytest.raises(ortnorm.OrtnormError, match="cannot skip 'all'"):
        entry_point(skip=["all"])
    with pytest.raises(ortnorm.OrtnormError, match="target must be"):
        entry_point(target="gpu")
