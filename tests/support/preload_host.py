"""A host of ONNX Runtime's C API, whose API table comes from the preload library."""

import ctypes
import os
from ctypes import POINTER, byref, c_size_t, c_void_p

import numpy as np
import onnx

from ortnorm.runtime import PRELOAD_LIBRARY
from tests.support.programs import INSTALLED_RUNTIME

_API_VERSION = 20
_FUNCTION_INDICES = {
    "GetErrorMessage": 2,
    "CreateEnv": 3,
    "CreateSession": 7,
    "CreateSessionFromArray": 8,
    "Run": 9,
    "CreateSessionOptions": 10,
    "SetOptimizedModelFilePath": 11,
    "CloneSessionOptions": 12,
    "SetIntraOpNumThreads": 24,
    "CreateTensorWithDataAsOrtValue": 49,
    "GetTensorMutableData": 51,
    "CreateCpuMemoryInfo": 69,
    "AddSessionConfigEntry": 130,
    "AddInitializer": 150,
    "CreatePrepackedWeightsContainer": 166,
    "CreateSessionWithPrepackedWeightsContainer": 168,
    "CreateSessionFromArrayWithPrepackedWeightsContainer": 169,
    "GetSessionConfigEntry": 238,
}
_LOG_SEVERITY_FATAL = 4


class HostError(Exception):
    pass


class PreloadHost:
    def __init__(self):
        ctypes.CDLL(next(INSTALLED_RUNTIME.glob("capi/libonnxruntime.so.*")))
        get_api_base = ctypes.CDLL(PRELOAD_LIBRARY).OrtGetApiBase
        get_api_base.restype = POINTER(c_void_p)
        self._table = ctypes.CFUNCTYPE(POINTER(c_void_p), ctypes.c_uint32)(get_api_base()[0])(_API_VERSION)
        self._environment = self.create_object("CreateEnv", _LOG_SEVERITY_FATAL, b"test")

    def _get_function(self, name, result_type):
        return ctypes.CFUNCTYPE(result_type)(self._table[_FUNCTION_INDICES[name]])

    def call_function(self, name, *arguments):
        arguments = (c_size_t(argument) if isinstance(argument, int) else argument for argument in arguments)
        if status := self._get_function(name, c_void_p)(*arguments):
            raise HostError(self._get_function("GetErrorMessage", ctypes.c_char_p)(c_void_p(status)).decode())

    def create_object(self, name, *arguments):
        """Call a function whose last argument receives a pointer."""
        result = c_void_p()
        self.call_function(name, *arguments, byref(result))
        return result

    def wrap_array(self, array):
        memory = self.create_object("CreateCpuMemoryInfo", 0, 0)
        data = array.ctypes.data, array.nbytes
        shape = array.ctypes.shape, array.ndim
        return self.create_object("CreateTensorWithDataAsOrtValue", memory, *data, *shape, onnx.TensorProto.FLOAT)

    def create_session(self, source, options=None, has_container=False):
        is_bytes = isinstance(source, bytes)
        name = "CreateSession" + "FromArray" * is_bytes + "WithPrepackedWeightsContainer" * has_container
        model = (source, len(source)) if is_bytes else (os.fsencode(source),)
        container = [self.create_object("CreatePrepackedWeightsContainer")] if has_container else []
        return self.create_object(name, self._environment, *model, options, *container)

    def run_session(self, session, x):
        """The model's input is `x`, and its output `y` has the same shape."""
        input_names, output_names = (byref(ctypes.c_char_p(name)) for name in (b"x", b"y"))
        y = self.create_object("Run", session, None, input_names, byref(self.wrap_array(x)), 1, output_names, 1)
        data = ctypes.cast(self.create_object("GetTensorMutableData", y), POINTER(ctypes.c_float))
        return np.ctypeslib.as_array(data, x.shape)
