"""XLA's handler for CUDA, which JAX calls only on a GPU. Here a C program plays XLA, with XLA's own header."""

import ctypes
import re
import subprocess

import jax
import numpy as np

import convsmith as cs
from convsmith.ops.jax import custom_call
from tests.driver.workloads import WITH_A_WORKSPACE, X
from tests.stand_in.arrays import DeviceArray, values_of

CALLER = """
#include "xla/ffi/api/c_api.h"
static XLA_FFI_Error* get_stream(XLA_FFI_Stream_Get_Args* args) { args->stream = args->ctx; return nullptr; }
extern "C" void* call(XLA_FFI_Handler* handler, int64_t key, void* stream, void** data) {
  XLA_FFI_Api api{};
  api.XLA_FFI_Stream_Get = get_stream;
  XLA_FFI_Buffer buffers[4]{};
  void* pointers[4];
  for (int i = 0; i < 4; ++i) buffers[i].data = data[i], pointers[i] = &buffers[i];
  XLA_FFI_Scalar scalar{XLA_FFI_DataType_S64, &key};
  void* attribute = &scalar;
  XLA_FFI_CallFrame frame{};
  frame.api = &api, frame.ctx = static_cast<XLA_FFI_ExecutionContext*>(stream);
  frame.args.size = frame.rets.size = 2, frame.args.args = pointers, frame.rets.rets = pointers + 2;
  frame.attrs.size = 1, frame.attrs.attrs = &attribute;
  return handler(&frame);
}
"""


def test_it_launches_on_xlas_stream_with_xlas_workspace(stand_in, stream, tmp_path, monkeypatch):
    command = ["g++", "-shared", "-fPIC", "-I", jax.ffi.include_dir(), "-x", "c++", "-", "-o", tmp_path / "caller.so"]
    subprocess.run(command, input=CALLER, text=True, check=True)
    (caller := ctypes.CDLL(str(tmp_path / "caller.so")).call).restype = ctypes.c_void_p
    monkeypatch.setattr(custom_call, "_first_gpu", lambda: 0)
    monkeypatch.setattr(custom_call, "_registered", {})

    weight = np.ones((64, 3, 3, 64), "float16")
    with cs.options(**WITH_A_WORKSPACE):
        text = jax.jit(lambda x, w: cs.conv2d(x, w, layout="NHWC")).lower(X, weight).as_text()
    key, workspace_bytes = (int(re.search(pattern, text)[1]) for pattern in (r"call = (\d+)", r"tensor<(\d+)xui8>"))
    with cs.options(device="cpu"):
        wanted = cs.conv2d(X, weight, layout="NHWC")
    arrays = [DeviceArray(each, stream) for each in (X, weight, 0 * wanted, np.zeros(workspace_bytes, "uint8"))]
    addresses = (ctypes.c_void_p * 4)(*(each.address for each in arrays))
    assert caller(custom_call.HANDLERS["CUDA"], ctypes.c_int64(key), ctypes.c_void_p(stream), addresses) is None
    np.testing.assert_array_equal(values_of(arrays[2], stream), wanted)
    assert values_of(arrays[3], stream).any()
