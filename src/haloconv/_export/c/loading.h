// An open bundle: its card and plans for one GPU, with their kernels and tensor maps ready there.
#include <stdlib.h>

typedef struct {
  void *module, *function;
} Loaded;

struct haloconv_plan {
  const Plan* record;
  haloconv_bundle* bundle;
  int run_reads_filter;  // and so packs it, if need be
};

struct haloconv_bundle {
  void* data;
  Tables tables;
  Driver driver;
  int device;
  void* context;
  const Card* card;
  Loaded* kernels;
  char (*maps)[MAP_BYTES];  // for each row of their table: encoded with no address, if a plan has it
  haloconv_plan* plans;     // one for each key
  size_t plan_count;
  uint64_t tokens;
};

static haloconv_status no_memory(void) { return FAIL(HALOCONV_OUT_OF_MEMORY, "the host has no memory for the bundle"); }

static haloconv_status choose_card(haloconv_bundle* bundle, const char* name, int ordinal) {
  const Driver* driver = &bundle->driver;
  int count, major, minor, shared_bytes;
  RETURN_IF_FAILED(CALL(driver, cuDeviceGetCount, &count));
  if (ordinal < 0 || ordinal >= count)
    return FAIL(HALOCONV_BAD_ARGUMENT, "device=%d must be from 0 to %d", ordinal, count - 1);
  RETURN_IF_FAILED(CALL(driver, cuDeviceGet, &bundle->device, ordinal));
  RETURN_IF_FAILED(CALL(driver, cuDeviceGetAttribute, &major, ATTRIBUTE_MAJOR, bundle->device));
  RETURN_IF_FAILED(CALL(driver, cuDeviceGetAttribute, &minor, ATTRIBUTE_MINOR, bundle->device));
  RETURN_IF_FAILED(CALL(driver, cuDeviceGetAttribute, &shared_bytes, ATTRIBUTE_SHARED_BYTES, bundle->device));
  char others[256] = "";
  for (uint64_t i = 0; i < bundle->tables.counts[CARDS]; i++) {
    const Card* card = &bundle->tables.cards[i];
    if (card->capability == (uint64_t)(10 * major + minor) && card->shared_bytes <= (uint64_t)shared_bytes) {
      bundle->card = card;
      return HALOCONV_OK;
    }
    const size_t length = strlen(others);
    snprintf(others + length, sizeof others - length, "%ssm_%u with %u KiB", i ? ", " : "", (unsigned)card->capability,
             (unsigned)(card->shared_bytes / 1024));
  }
  return FAIL(HALOCONV_WRONG_GPU,
              "device %d is sm_%d%d with %d KiB of shared memory, but %s is for %s; export it for this GPU", ordinal,
              major, minor, shared_bytes / 1024, name, others);
}

static int run_reads_filter(const Tables* tables, const Plan* plan) {
  for (uint64_t i = 0; i < plan->run.count; i++) {
    const Span patches = tables->launches[plan->run.first + i].patches;
    for (uint64_t j = 0; j < patches.count; j++)
      if (tables->patches[patches.first + j].array == AT_FILTER) return 1;
  }
  return 0;
}

// Of each key's plans, the first that this GPU has the SMs for.
static haloconv_status choose_plans(haloconv_bundle* bundle) {
  const Span span = bundle->card->plans;
  int sms;
  RETURN_IF_FAILED(CALL(&bundle->driver, cuDeviceGetAttribute, &sms, ATTRIBUTE_SMS, bundle->device));
  if (!(bundle->plans = calloc(span.count + 1, sizeof *bundle->plans))) return no_memory();
  const Plan* last = NULL;
  for (uint64_t i = 0; i < span.count; i++) {
    const Plan* plan = &bundle->tables.plans[span.first + i];
    if (plan->least_sms > (uint64_t)sms || (last && !memcmp(&last->key, &plan->key, sizeof(Key)))) continue;
    bundle->plans[bundle->plan_count++] = (haloconv_plan){last = plan, bundle, run_reads_filter(&bundle->tables, plan)};
  }
  return HALOCONV_OK;
}

static haloconv_status load_kernel(const haloconv_bundle* bundle, const Kernel* kernel, Loaded* loaded) {
  const Driver* driver = &bundle->driver;
  const uint64_t* data = bundle->tables.data;
  void* module;
  RETURN_IF_FAILED(CALL(driver, cuModuleLoadData, &module, data + kernel->image.first));
  loaded->module = module;
  RETURN_IF_FAILED(
      CALL(driver, cuModuleGetFunction, &loaded->function, module, (const char*)(data + kernel->name.first)));
  return CALL(driver, cuFuncSetAttribute, loaded->function, FUNCTION_MOST_SHARED_BYTES,
              (int)bundle->card->shared_bytes);
}

static void* aligned_for_maps(char* buffer) { return buffer + (MAP_ALIGNMENT - (uintptr_t)buffer % MAP_ALIGNMENT); }

// A launch then only replaces their addresses, which takes the driver a third of the time.
static haloconv_status encode_maps(haloconv_bundle* bundle, Span launches) {
  const Tables* tables = &bundle->tables;
  char buffer[MAP_BYTES + MAP_ALIGNMENT];
  void* encoded = aligned_for_maps(buffer);
  for (uint64_t i = 0; i < launches.count; i++) {
    const Span patches = tables->launches[launches.first + i].patches;
    for (uint64_t j = 0; j < patches.count; j++) {
      const Patch* patch = &tables->patches[patches.first + j];
      if (!patch->map) continue;
      const Map* map = &tables->maps[patch->map - 1];
      RETURN_IF_FAILED(CALL(&bundle->driver, cuTensorMapEncodeTiled, encoded, map->type, COUNT_OF(map->sizes), NULL,
                            map->sizes, map->strides, map->box, map->steps, map->interleave, map->swizzle,
                            map->promotion, map->fill));
      memcpy(bundle->maps[patch->map - 1], encoded, MAP_BYTES);
    }
  }
  return HALOCONV_OK;
}

// All of them now, as loading a kernel may allocate and synchronise.
static haloconv_status load_kernels_and_maps(haloconv_bundle* bundle) {
  const Driver* driver = &bundle->driver;
  const Span span = bundle->card->kernels;
  void* context;
  if (!(bundle->kernels = calloc(span.count + 1, sizeof *bundle->kernels)) ||
      !(bundle->maps = calloc(bundle->tables.counts[MAPS] + 1, sizeof *bundle->maps)))
    return no_memory();
  RETURN_IF_FAILED(CALL(driver, cuDevicePrimaryCtxRetain, &context, bundle->device));
  bundle->context = context;
  RETURN_IF_FAILED(CALL(driver, cuCtxPushCurrent, context));
  haloconv_status status = HALOCONV_OK;
  for (uint64_t i = 0; i < span.count && status == HALOCONV_OK; i++)
    status = load_kernel(bundle, &bundle->tables.kernels[span.first + i], &bundle->kernels[i]);
  for (size_t i = 0; i < bundle->plan_count && status == HALOCONV_OK; i++) {
    status = encode_maps(bundle, bundle->plans[i].record->pack);
    if (status == HALOCONV_OK) status = encode_maps(bundle, bundle->plans[i].record->run);
  }
  driver->cuCtxPopCurrent(&context);
  return status;
}

static haloconv_status prepare(haloconv_bundle* bundle, size_t bytes, const char* name, int device) {
  RETURN_IF_FAILED(parse(bundle->data, bytes, name, &bundle->tables));
  RETURN_IF_FAILED(load_driver(&bundle->driver));
  RETURN_IF_FAILED(choose_card(bundle, name, device));
  RETURN_IF_FAILED(choose_plans(bundle));
  return load_kernels_and_maps(bundle);
}
