"""PyTorch's tensors as weights and in a learner's state. They skip where PyTorch is not installed."""

import ml_dtypes
import numpy as np
import pytest

import stepstream
from stepstream_proto.like import as_like
from stepstream_proto.params import decode_params, decode_state, encode_params, encode_state

torch = pytest.importorskip("torch")
DTYPES = ["bfloat16", "float8_e4m3fn", "float16", "float32", "int64", "bool"]


def weights(name):
    values = torch.tensor([[0.0, 1.0, 2.0], [3.0, -4.0, 0.5]]).to(getattr(torch, name))
    return {"turned": values.T, "number": values[1, 1], "none": values[:0]}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype and torch.equal(found[name].float(), tensor.float())


@pytest.mark.parametrize("name", DTYPES)
def test_tensors_travel_in_their_own_dtype_and_come_back_as_tensors(name, tmp_path):
    own = weights(name)
    for key, array in decode_params(encode_params(own)).items():
        assert array.dtype.name == name and array.astype(np.float32).tolist() == own[key].float().tolist()
    like = {key: torch.zeros_like(tensor) for key, tensor in own.items()}
    stepstream.save_params(tmp_path / "weights", own)
    assert_same(stepstream.load_params(tmp_path / "weights", like=like), own)
    assert_same(as_like(decode_state(encode_state(own))[0], like, "the state"), own)


def test_a_module_in_bfloat16_is_encoded_with_its_gradients_on_and_its_nan_is_found():
    layer, nans = torch.nn.Linear(3, 2).bfloat16(), []
    torch.nn.init.constant_(layer.weight, float("nan"))
    found = decode_params(encode_params(dict(layer.named_parameters()), on_nan=nans.append))
    assert found["bias"].dtype == ml_dtypes.bfloat16 and nans == ["weight"]


def test_a_like_of_another_dtype_is_refused():
    with pytest.raises(ValueError, match=r"it has bfloat16\[2\] at w, and they float16\[2\]"):
        as_like({"w": np.zeros(2, np.float16)}, {"w": torch.zeros(2, dtype=torch.bfloat16)}, "the weights")
