// Hooks the calls between ONNX Runtime and libortnorm, to run and timestamp the tasks of each node in sequence.
// This is C because recording an event in Python would take as long as a node's serial part.
// recording.py compiles this file, and defines MAX_EVENT_COUNT, API_VERSION and the function table indices.
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { NODE_START, LOOP_START, TASK_END, NODE_END };

// recording.py reads these two variables.
struct {
  int64_t kind;
  int64_t nanoseconds;
} events[MAX_EVENT_COUNT];
int64_t event_count;

static void *(*original_add_op)(void *domain, void **op);
static void *(*original_compute)(void *kernel, void *context);

static void record_event(int kind) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  int64_t index = event_count++ % MAX_EVENT_COUNT;
  events[index].kind = kind;
  events[index].nanoseconds = now.tv_sec * 1000000000 + now.tv_nsec;
}

// Overwrites an entry of a function table, which may be in a read-only page, and returns the previous value.
static void *replace_function(void **entry, void *function) {
  void *original = *entry;
  size_t page_address = (size_t)entry - (size_t)entry % getpagesize();
  mprotect((void *)page_address, 1, PROT_READ | PROT_WRITE);
  *entry = function;
  return original;
}

// Replaces OrtApi::KernelContext_ParallelFor.
static void *run_tasks_sequentially(void *context, void (*run_task)(void *, size_t), size_t task_count,
                                    size_t batch_count, void *user_data) {
  record_event(LOOP_START);
  for (size_t index = 0; index < task_count; index++) {
    run_task(user_data, index);
    record_event(TASK_END);
  }
  return NULL;
}

// Replaces OrtCustomOp::KernelComputeV2.
static void *compute_and_record(void *kernel, void *context) {
  record_event(NODE_START);
  void *status = original_compute(kernel, context);
  record_event(NODE_END);
  return status;
}

// Replaces OrtApi::CustomOpDomain_Add. All of ortnorm's ops share one compute function.
static void *add_hooked_op(void *domain, void **op) {
  original_compute = replace_function(op + KernelComputeV2, compute_and_record);
  return original_add_op(domain, op);
}

void *RegisterCustomOps(void *options, void **(**get_api)(uint32_t)) {
  void **api = (*get_api)(API_VERSION);
  original_add_op = replace_function(api + CustomOpDomain_Add, add_hooked_op);
  replace_function(api + KernelContext_ParallelFor, run_tasks_sequentially);
  return NULL;
}
