// The runtime. All planning was done by the export: this looks a plan up, writes addresses into its kernels'
// parameters, and launches them. An open bundle never changes, but for the counter of its tokens.
#include "haloconv.h"

#include <errno.h>
#include <stdlib.h>
#include <time.h>

#include "system.h"
#include "driver.h"
#include "problem.h"
#include "bundle.h"
#include "loading.h"

enum { ARRAY_ALIGNMENT = 16 };

static haloconv_status is_null(const char* name) { return FAIL(HALOCONV_BAD_ARGUMENT, "%s is NULL", name); }

// Opening and closing

// It takes `data` over, even if it fails.
static haloconv_status adopt(void* data, size_t bytes, const char* name, int device, haloconv_bundle** opened) {
  haloconv_bundle* bundle = calloc(1, sizeof *bundle);
  if (!bundle) return free(data), no_memory();
  bundle->data = data;
  bundle->tokens = (uint64_t)time(NULL) << 32 ^ (uint64_t)clock() ^ (uint64_t)(uintptr_t)bundle << 16;
  const haloconv_status status = prepare(bundle, bytes, name, device);
  if (status == HALOCONV_OK)
    *opened = bundle;
  else
    haloconv_close(bundle);
  return status;
}

haloconv_status haloconv_open_memory(const void* data, size_t bytes, int device, haloconv_bundle** bundle) {
  if (!bundle) return is_null("bundle");
  *bundle = NULL;
  if (!data) return is_null("data");
  void* copy = malloc(bytes ? bytes : 1);
  return copy ? adopt(memcpy(copy, data, bytes), bytes, "the data", device, bundle) : no_memory();
}

static haloconv_status unreadable(const char* path) {
  return FAIL(HALOCONV_BAD_BUNDLE, "%s cannot be read: %s", path, strerror(errno));
}

static haloconv_status read_file(FILE* file, const char* path, void** data, size_t* bytes) {
  long length;  // a folder opens and has a length, and fails only when it is read
  if ((fgetc(file) == EOF && ferror(file)) || fseek(file, 0, SEEK_END) || (length = ftell(file)) < 0)
    return unreadable(path);
  rewind(file);
  if (!(*data = malloc((size_t)length + 1))) return no_memory();
  *bytes = fread(*data, 1, (size_t)length, file);
  return ferror(file) ? unreadable(path) : HALOCONV_OK;
}

haloconv_status haloconv_open_file(const char* path, int device, haloconv_bundle** bundle) {
  if (!bundle) return is_null("bundle");
  *bundle = NULL;
  if (!path) return is_null("path");
  FILE* file = fopen(path, "rb");
  if (!file) return unreadable(path);
  void* data = NULL;
  size_t bytes = 0;
  const haloconv_status status = read_file(file, path, &data, &bytes);
  fclose(file);
  if (status == HALOCONV_OK) return adopt(data, bytes, path, device, bundle);
  free(data);
  return status;
}

void haloconv_close(haloconv_bundle* bundle) {
  if (!bundle) return;
  const Driver* driver = &bundle->driver;
  if (bundle->context) {
    if (driver->cuCtxPushCurrent(bundle->context) == 0) {
      for (const Loaded* loaded = bundle->kernels; loaded->module; loaded++) driver->cuModuleUnload(loaded->module);
      driver->cuCtxPopCurrent(&bundle->context);
    }
    driver->cuDevicePrimaryCtxRelease(bundle->device);
  }
  free(bundle->kernels);
  free(bundle->maps);
  free(bundle->plans);
  free(bundle->data);
  free(bundle);
}

// Plans

static int compare_with_plan(const void* key, const void* plan) {
  return memcmp(key, &((const haloconv_plan*)plan)->record->key, sizeof(Key));
}

haloconv_status haloconv_find(const haloconv_bundle* bundle, const haloconv_problem* problem,
                              const haloconv_plan** plan) {
  if (!plan) return is_null("plan");
  *plan = NULL;
  if (!bundle || !problem) return is_null(bundle ? "problem" : "bundle");
  Key key;
  RETURN_IF_FAILED(make_key(problem, &key));
  *plan = bsearch(&key, bundle->plans, bundle->plan_count, sizeof *bundle->plans, compare_with_plan);
  return *plan ? HALOCONV_OK : unsupported(&key);
}

size_t haloconv_workspace_bytes(const haloconv_plan* plan, int is_packed) {
  return plan ? (size_t)(plan->record->workspace_bytes + (is_packed ? 0 : plan->record->workspace_offset)) : 0;
}

size_t haloconv_packed_bytes(const haloconv_plan* plan) { return plan ? (size_t)plan->record->packed_bytes : 0; }

// Launching

// Flags between blocks lie in a workspace that may hold anything, so a token must be unlike all data and earlier
// tokens. Odd numbers times an odd constant are distinct, never zero, and scattered.
static uint64_t new_token(haloconv_bundle* bundle) { return (2 * COUNT_UP(&bundle->tokens) + 1) * 0x9E3779B97F4A7C15u; }

static haloconv_status launch_one(haloconv_bundle* bundle, const Launch* launch, const uint64_t* addresses,
                                  void* stream) {
  const Driver* driver = &bundle->driver;
  const Tables* tables = &bundle->tables;
  char buffer[MOST_PARAMETER_BYTES + MAP_ALIGNMENT];
  void* parameter = aligned_for_maps(buffer);
  memcpy(parameter, tables->data + launch->parameter.first, 8 * launch->parameter.count);
  for (uint64_t i = 0; i < launch->patches.count; i++) {
    const Patch* patch = &tables->patches[launch->patches.first + i];
    const uint64_t value = patch->array == TOKEN ? new_token(bundle) : addresses[patch->array] + patch->offset;
    void* place = (char*)parameter + patch->place;
    if (patch->map) {
      memcpy(place, bundle->maps[patch->map - 1], MAP_BYTES);
      RETURN_IF_FAILED(CALL(driver, cuTensorMapReplaceAddress, place, (void*)(uintptr_t)value));
    } else {
      memcpy(place, &value, sizeof value);
    }
  }
  LaunchAttribute early = {LAUNCH_MAY_START_EARLY, 0, {1}};
  const LaunchConfig config = {{(unsigned)launch->blocks, 1, 1},
                               {(unsigned)launch->threads, 1, 1},
                               (unsigned)launch->shared_bytes,
                               stream,
                               &early,
                               bundle->card->starts_early != 0};
  return CALL(driver, cuLaunchKernelEx, &config, bundle->kernels[launch->kernel].function, &parameter, NULL);
}

// In the bundle's context, whichever is the thread's.
static haloconv_status launch_all(haloconv_bundle* bundle, Span launches, const uint64_t* addresses, void* stream) {
  const Driver* driver = &bundle->driver;
  void* current;
  RETURN_IF_FAILED(CALL(driver, cuCtxGetCurrent, &current));
  if (current != bundle->context) RETURN_IF_FAILED(CALL(driver, cuCtxPushCurrent, bundle->context));
  haloconv_status status = HALOCONV_OK;
  for (uint64_t i = 0; i < launches.count && status == HALOCONV_OK; i++)
    status = launch_one(bundle, &bundle->tables.launches[launches.first + i], addresses, stream);
  if (current != bundle->context) driver->cuCtxPopCurrent(&current);
  return status;
}

static const char* const ARRAY_NAMES[ARRAYS] = {"input",  "filter",    "bias",         "residual",
                                                "output", "workspace", "packed_filter"};

// `bytes` is 0 for an array that the call must not have.
static haloconv_status check_arrays(const Plan* plan, const uint64_t* addresses, const uint64_t* bytes) {
  for (int i = 0; i < ARRAYS; i++) {
    const unsigned long long address = addresses[i];
    const int misalignment = i == AT_FILTER ? plan->key.filter_misalignment : 0;
    if (!address && bytes[i]) return is_null(ARRAY_NAMES[i]);
    if (address && !bytes[i])
      return FAIL(HALOCONV_BAD_ARGUMENT, "%s=%#llx, but this call takes none", ARRAY_NAMES[i], address);
    if (address && (int)(address % ARRAY_ALIGNMENT) != misalignment)
      return FAIL(HALOCONV_BAD_ARGUMENT, "%s=%#llx must be %d modulo %d", ARRAY_NAMES[i], address, misalignment,
                  ARRAY_ALIGNMENT);
  }
  return HALOCONV_OK;
}

// An array that a call writes overlaps no other, though the output may be the residual itself.
static haloconv_status check_written(int written, const uint64_t* addresses, const uint64_t* bytes) {
  const unsigned long long start = addresses[written], end = start + bytes[written];
  for (int i = 0; i < ARRAYS; i++) {
    if (start >= addresses[i] + bytes[i] || addresses[i] >= end || i == written) continue;
    if (written != AT_OUTPUT || i != AT_RESIDUAL || start != addresses[i])
      return FAIL(HALOCONV_BAD_ARGUMENT, "%s=%#llx overlaps %s=%#llx", ARRAY_NAMES[written], start, ARRAY_NAMES[i],
                  (unsigned long long)addresses[i]);
  }
  return HALOCONV_OK;
}

haloconv_status haloconv_pack(const haloconv_plan* plan, const void* filter, void* packed_filter, void* stream) {
  if (!plan) return is_null("plan");
  const Plan* record = plan->record;
  if (!record->packed_bytes)
    return FAIL(HALOCONV_BAD_ARGUMENT,
                "plan takes no packed_filter, as haloconv_packed_bytes is 0; run it with filter");
  const uint64_t addresses[ARRAYS] = {[AT_FILTER] = (uintptr_t)filter, [AT_PACKED] = (uintptr_t)packed_filter};
  const uint64_t bytes[ARRAYS] = {[AT_FILTER] = record->filter_bytes, [AT_PACKED] = record->packed_bytes};
  RETURN_IF_FAILED(check_arrays(record, addresses, bytes));
  RETURN_IF_FAILED(check_written(AT_PACKED, addresses, bytes));
  return launch_all(plan->bundle, record->pack, addresses, stream);
}

haloconv_status haloconv_run(const haloconv_plan* plan, const haloconv_arrays* arrays, void* stream) {
  if (!plan || !arrays) return is_null(plan ? "arrays" : "plan");
  const Plan* record = plan->record;
  const int is_packed = arrays->packed_filter && record->packed_bytes;
  const size_t needed = haloconv_workspace_bytes(plan, is_packed);
  if (arrays->workspace_bytes < needed)
    return FAIL(HALOCONV_BAD_ARGUMENT, "workspace_bytes=%zu, but this call needs %zu", arrays->workspace_bytes, needed);
  uint64_t addresses[ARRAYS] = {(uintptr_t)arrays->input,        (uintptr_t)arrays->filter,
                                (uintptr_t)arrays->bias,         (uintptr_t)arrays->residual,
                                (uintptr_t)arrays->output,       needed ? (uintptr_t)arrays->workspace : 0,
                                (uintptr_t)arrays->packed_filter};
  const uint64_t bytes[ARRAYS] = {record->input_bytes,
                                  is_packed ? 0 : record->filter_bytes,
                                  record->bias_bytes,
                                  record->key.residual ? record->output_bytes : 0,
                                  record->output_bytes,
                                  needed,
                                  is_packed ? record->packed_bytes : 0};
  RETURN_IF_FAILED(check_arrays(record, addresses, bytes));
  RETURN_IF_FAILED(check_written(AT_OUTPUT, addresses, bytes));
  RETURN_IF_FAILED(check_written(AT_WORKSPACE, addresses, bytes));
  if (record->packed_bytes && !is_packed) {
    addresses[AT_PACKED] = addresses[AT_WORKSPACE];
    addresses[AT_WORKSPACE] += record->workspace_offset;
    if (!plan->run_reads_filter) RETURN_IF_FAILED(launch_all(plan->bundle, record->pack, addresses, stream));
  }
  return launch_all(plan->bundle, record->run, addresses, stream);
}
