"""The layout of ONNX Runtime's C API, as `onnxruntime_c_api.h` has it. A test compares the two."""

API_VERSION = 20
"""The oldest host that can load the library is ONNX Runtime 1.20. Node.js packages pin versions as old as that."""
KERNEL_CONFIG_VERSION = 24
"""The first version that has KernelInfo_GetConfigEntries."""

BASE_FUNCTIONS = {
    # The index in `struct OrtApiBase`, and the signature.
    "GetApi": (0, "word(int)"),
    "GetVersionString": (1, "word()"),
}

FUNCTIONS = {
    # The index in `struct OrtApi`, and the signature.
    "CreateStatus": (0, "word(int, word)"),
    "GetErrorMessage": (2, "word(word)"),
    "CreateEnv": (3, "word(int, word, word)"),
    "CreateSession": (7, "word(word, word, word, word)"),
    "CreateSessionFromArray": (8, "word(word, word, word, word, word)"),
    "CreateSessionOptions": (10, "word(word)"),
    "SetOptimizedModelFilePath": (11, "word(word, word)"),
    "CloneSessionOptions": (12, "word(word, word)"),
    "DisableProfiling": (15, "word(word)"),
    "SetSessionLogSeverityLevel": (22, "word(word, int)"),
    "SetIntraOpNumThreads": (24, "word(word, int)"),
    "CreateCustomOpDomain": (26, "word(word, word)"),
    "CustomOpDomain_Add": (27, "word(word, word)"),
    "AddCustomOpDomain": (28, "word(word, word)"),
    "GetTensorMutableData": (51, "word(word, word)"),
    "GetDimensionsCount": (61, "word(word, word)"),
    "GetDimensions": (62, "word(word, word, word)"),
    "GetTensorTypeAndShape": (65, "word(word, word)"),
    "AllocatorAlloc": (75, "word(word, word, word)"),
    "AllocatorFree": (76, "word(word, word)"),
    "KernelInfoGetAttribute_float": (85, "word(word, word, word)"),
    "KernelInfoGetAttribute_int64": (86, "word(word, word, word)"),
    "KernelInfoGetAttribute_string": (87, "word(word, word, word, word)"),
    "KernelContext_GetInput": (90, "word(word, word, word)"),
    "KernelContext_GetOutput": (91, "word(word, word, word, word, word)"),
    "ReleaseEnv": (92, "void(word)"),
    "ReleaseStatus": (93, "void(word)"),
    "ReleaseTensorTypeAndShapeInfo": (99, "void(word)"),
    "ReleaseSessionOptions": (100, "void(word)"),
    "AddSessionConfigEntry": (130, "word(word, word, word)"),
    "ReleaseAllocator": (132, "void(word)"),
    "AddInitializer": (150, "word(word, word, word)"),
    "KernelInfoGetAttributeArray_float": (162, "word(word, word, word, word)"),
    "KernelInfoGetAttributeArray_int64": (163, "word(word, word, word, word)"),
    "CreateSessionWithPrepackedWeightsContainer": (168, "word(word, word, word, word, word)"),
    "CreateSessionFromArrayWithPrepackedWeightsContainer": (169, "word(word, word, word, word, word, word)"),
    "AddExternalInitializers": (210, "word(word, word, word, word)"),
    "SessionOptionsAppendExecutionProvider": (216, "word(word, word, word, word, word)"),
    "RegisterCustomOpsLibrary_V2": (228, "word(word, word)"),
    "KernelInfo_GetInputCount": (230, "word(word, word)"),
    "KernelInfo_GetInputName": (232, "word(word, word, word, word)"),
    "HasSessionConfigEntry": (237, "word(word, word, word)"),
    "GetSessionConfigEntry": (238, "word(word, word, word, word)"),
    "KernelInfoGetConstantInput_tensor": (249, "word(word, word, word, word)"),
    "KernelContext_ParallelFor": (274, "word(word, word, word, word, word)"),
    "KernelInfoGetAllocator": (278, "word(word, int, word)"),
    "AddExternalInitializersFromFilesInMemory": (279, "word(word, word, word, word, word)"),
    "GetKeyValue": (297, "word(word, word)"),
    "ReleaseKeyValuePairs": (300, "void(word)"),
    "SessionOptionsAppendExecutionProvider_V2": (304, "word(word, word, word, word, word, word, word)"),
    "SessionOptionsSetEpSelectionPolicy": (305, "word(word, int)"),
    "SessionOptionsSetEpSelectionPolicyDelegate": (306, "word(word, word, word)"),
    "KernelInfo_GetConfigEntries": (391, "word(word, word)"),
}

CUSTOM_OP = {
    # Indices in `struct OrtCustomOp`. The fields that are not listed stay null: InferOutputShapeFn among them,
    # because it turns an unknown rank into a scalar.
    "version": 0,
    "GetName": 2,
    "GetExecutionProviderType": 3,
    "GetInputType": 4,
    "GetInputTypeCount": 5,
    "GetOutputType": 6,
    "GetOutputTypeCount": 7,
    "KernelDestroy": 9,
    "GetInputCharacteristic": 10,
    "GetOutputCharacteristic": 11,
    "GetInputMemoryType": 12,
    "CreateKernelV2": 17,
    "KernelComputeV2": 18,
    "GetStartVersion": 20,
    "GetEndVersion": 21,
}
CUSTOM_OP_WORDS = 26

CONSTANTS = {
    "ORT_INVALID_ARGUMENT": 2,
    "ORT_LOGGING_LEVEL_WARNING": 2,
    "ORT_LOGGING_LEVEL_FATAL": 4,
    "INPUT_OUTPUT_REQUIRED": 0,
    "INPUT_OUTPUT_OPTIONAL": 1,
    "OrtMemTypeDefault": 0,
}
