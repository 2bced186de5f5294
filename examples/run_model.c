// Runs an optimized model from C, with no Python:
//
//     cc run_model.c -I $ORT/include -L $ORT/lib -lonnxruntime -o run_model
//     ./run_model "$(ortnorm library)" fast.onnx < input.f32 > output.f32
//
// The model has one float32 input of fixed shape. Its values come from stdin, and the first output goes to stdout.
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>

static const OrtApi *ort;

static void check(OrtStatus *status) {
  if (status) {
    fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
    exit(1);
  }
}

int main(int argc, char **argv) {
  if (argc != 3) {
    fprintf(stderr, "usage: %s LIBRARY MODEL < input > output\n", argv[0]);
    return 2;
  }
  ort = OrtGetApiBase()->GetApi(20);  // Any ONNX Runtime from 1.20 on.
  OrtEnv *env;
  OrtSessionOptions *options;
  OrtSession *session;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "example", &env));
  check(ort->CreateSessionOptions(&options));
  check(ort->RegisterCustomOpsLibrary_V2(options, argv[1]));  // The only line that ortnorm adds.
  check(ort->CreateSession(env, argv[2], options, &session));

  OrtAllocator *allocator;
  char *input_name, *output_name;
  OrtTypeInfo *type;
  const OrtTensorTypeAndShapeInfo *input_shape;
  size_t rank, count;
  check(ort->GetAllocatorWithDefaultOptions(&allocator));
  check(ort->SessionGetInputName(session, 0, allocator, &input_name));
  check(ort->SessionGetOutputName(session, 0, allocator, &output_name));
  check(ort->SessionGetInputTypeInfo(session, 0, &type));
  check(ort->CastTypeInfoToTensorInfo(type, &input_shape));
  check(ort->GetDimensionsCount(input_shape, &rank));
  int64_t dims[rank];
  check(ort->GetDimensions(input_shape, dims, rank));
  check(ort->GetTensorShapeElementCount(input_shape, &count));

  OrtValue *input, *output = NULL;
  void *values;
  check(ort->CreateTensorAsOrtValue(allocator, dims, rank, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &input));
  check(ort->GetTensorMutableData(input, &values));
  if (fread(values, sizeof(float), count, stdin) != count) {
    fprintf(stderr, "expected %zu float32 values on stdin\n", count);
    return 2;
  }
  check(ort->Run(session, NULL, (const char **)&input_name, (const OrtValue **)&input, 1,
                 (const char **)&output_name, 1, &output));

  OrtTensorTypeAndShapeInfo *output_shape;
  check(ort->GetTensorTypeAndShape(output, &output_shape));
  check(ort->GetTensorShapeElementCount(output_shape, &count));
  check(ort->GetTensorMutableData(output, &values));
  fwrite(values, sizeof(float), count, stdout);

  ort->ReleaseTensorTypeAndShapeInfo(output_shape);
  ort->ReleaseValue(output);
  ort->ReleaseValue(input);
  ort->ReleaseTypeInfo(type);
  check(ort->AllocatorFree(allocator, input_name));
  check(ort->AllocatorFree(allocator, output_name));
  ort->ReleaseSession(session);
  ort->ReleaseSessionOptions(options);
  ort->ReleaseEnv(env);
  return 0;
}
