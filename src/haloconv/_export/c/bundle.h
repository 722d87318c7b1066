// The bundle's format, and the checks after which its tables can be followed blindly.
//
// It is little-endian, and is these structs with no gaps: a Header, then the tables in the order of its counts.
//
//   Card --+-- Kernel ---- its name and its cubin, in the data
//          +-- Plan ------ Launch --+-- its parameter, in the data
//                                   +-- Patch ---- Map
//
// Every version of the format starts with the same `magic` and `version`.

enum { FORMAT_VERSION = 1, MOST_PARAMETER_BYTES = 4096, MAP_BYTES = 128, MAP_ALIGNMENT = 64 };
enum { CARDS, KERNELS, PLANS, LAUNCHES, PATCHES, MAPS, DATA, TABLES };
enum { AT_INPUT, AT_FILTER, AT_BIAS, AT_RESIDUAL, AT_OUTPUT, AT_WORKSPACE, AT_PACKED, ARRAYS, TOKEN = ARRAYS };

typedef struct {
  char magic[8];
  uint32_t version;
  uint32_t checksum;        // zlib's CRC-32, from `counts` to the end
  uint64_t bytes;           // of the whole
  uint64_t counts[TABLES];  // rows; those of the data are 8-byte words
} Header;

typedef struct {
  uint64_t first, count;  // rows of a table
} Span;

typedef struct {
  uint64_t capability;  // 90 for 9.0
  uint64_t shared_bytes, starts_early;
  Span kernels, plans;  // plans are in the order of their keys' bytes, and then from the most SMs to the fewest
} Card;

typedef struct {
  Span name, image;  // each ends with a zero byte
} Kernel;

typedef struct {
  Key key;
  uint64_t least_sms;  // with fewer, a block could wait for one that is not resident
  uint64_t input_bytes, filter_bytes, bias_bytes, output_bytes, packed_bytes;
  uint64_t workspace_offset;  // past a filter that is packed for one call
  uint64_t workspace_bytes;
  Span pack, run;  // launches. If a patch of `run` names the filter, `run` packs that itself, unless it is null.
} Plan;

typedef struct {
  uint64_t kernel;  // among its card's
  uint64_t blocks, threads, shared_bytes;
  Span parameter, patches;
} Launch;

typedef struct {
  uint64_t place;   // in the parameter, in bytes
  uint64_t array;   // or TOKEN, for the value of the flags between blocks
  uint64_t offset;  // from the array's start, modulo 2^64
  uint64_t map;     // 0 to write that address; else 1 + the row of the tensor map to make of it
} Patch;

typedef struct {  // the arguments of cuTensorMapEncodeTiled
  uint64_t sizes[5], strides[4];
  uint32_t box[5], steps[5];
  int32_t type, interleave, swizzle, promotion, fill, unused;
} Map;

typedef struct {
  const uint64_t* counts;
  const Card* cards;
  const Kernel* kernels;
  const Plan* plans;
  const Launch* launches;
  const Patch* patches;
  const Map* maps;
  const uint64_t* data;
} Tables;

static uint32_t checksum_of(const unsigned char* data, size_t bytes) {
  uint32_t table[256], sum = 0xFFFFFFFFu;
  for (uint32_t i = 0; i < 256; i++) {
    table[i] = i;
    for (int bit = 0; bit < 8; bit++) table[i] = table[i] >> 1 ^ (table[i] & 1) * 0xEDB88320u;
  }
  for (size_t i = 0; i < bytes; i++) sum = sum >> 8 ^ table[(sum ^ data[i]) & 255];
  return ~sum;
}

static int is_within(const Tables* tables, int table, Span span) {
  return span.first <= tables->counts[table] && span.count <= tables->counts[table] - span.first;
}

static int is_terminated(const Tables* tables, Span span) {
  return is_within(tables, DATA, span) && span.count &&
         ((const char*)(tables->data + span.first + span.count))[-1] == 0;
}

static int is_sound_launch(const Tables* tables, const Card* card, const Launch* launch) {
  if (launch->kernel >= card->kernels.count || launch->blocks - 1 >= INT32_MAX || launch->threads - 1 >= 1024 ||
      launch->shared_bytes > card->shared_bytes || !is_within(tables, DATA, launch->parameter) ||
      launch->parameter.count > MOST_PARAMETER_BYTES / 8 || !is_within(tables, PATCHES, launch->patches))
    return 0;
  const uint64_t bytes = 8 * launch->parameter.count;
  for (uint64_t i = 0; i < launch->patches.count; i++) {
    const Patch* patch = &tables->patches[launch->patches.first + i];
    if (patch->array > TOKEN || patch->map > tables->counts[MAPS] || patch->place > bytes ||
        bytes - patch->place < (patch->map ? MAP_BYTES : 8) || patch->place % (patch->map ? MAP_ALIGNMENT : 8))
      return 0;
  }
  return 1;
}

static int are_sound_launches(const Tables* tables, const Card* card, Span span) {
  if (!is_within(tables, LAUNCHES, span)) return 0;
  for (uint64_t i = 0; i < span.count; i++)
    if (!is_sound_launch(tables, card, &tables->launches[span.first + i])) return 0;
  return 1;
}

static int is_sound_card(const Tables* tables, const Card* card) {
  if (!is_within(tables, KERNELS, card->kernels) || !is_within(tables, PLANS, card->plans)) return 0;
  for (uint64_t i = 0; i < card->kernels.count; i++) {
    const Kernel* kernel = &tables->kernels[card->kernels.first + i];
    if (!is_terminated(tables, kernel->name) || !is_terminated(tables, kernel->image)) return 0;
  }
  for (uint64_t i = 0; i < card->plans.count; i++) {
    const Plan* plan = &tables->plans[card->plans.first + i];
    if (!are_sound_launches(tables, card, plan->pack) || !are_sound_launches(tables, card, plan->run) ||
        !plan->run.count || !plan->pack.count != !plan->packed_bytes || plan->workspace_offset < plan->packed_bytes ||
        plan->workspace_bytes > SIZE_MAX - plan->workspace_offset ||
        (i && memcmp(&plan[-1].key, &plan->key, sizeof(Key)) > 0))
      return 0;
  }
  return 1;
}

static int find_tables(const Header* header, Tables* tables) {
  static const size_t row_bytes[TABLES] = {sizeof(Card),  sizeof(Kernel), sizeof(Plan),    sizeof(Launch),
                                           sizeof(Patch), sizeof(Map),    sizeof(uint64_t)};
  const void* starts[TABLES];
  uint64_t used = sizeof *header;
  for (int i = 0; i < TABLES; i++) {
    if (header->counts[i] > (header->bytes - used) / row_bytes[i]) return 0;
    starts[i] = (const char*)header + used;
    used += header->counts[i] * row_bytes[i];
  }
  *tables = (Tables){header->counts,   starts[CARDS],   starts[KERNELS], starts[PLANS],
                     starts[LAUNCHES], starts[PATCHES], starts[MAPS],    starts[DATA]};
  return used == header->bytes;
}

// `data` is aligned as malloc's memory is, and `name` stands for it in messages.
static haloconv_status parse(const void* data, size_t bytes, const char* name, Tables* tables) {
  const Header* header = data;
  const size_t summed = offsetof(Header, counts);
  if (memcmp(data, "HALOCONV", bytes < 8 ? bytes : 8))
    return FAIL(HALOCONV_BAD_BUNDLE, "%s is not a bundle from haloconv export", name);
  if (bytes < sizeof *header) return FAIL(HALOCONV_BAD_BUNDLE, "%s is truncated: it has %zu bytes", name, bytes);
  if (header->version != FORMAT_VERSION)
    return FAIL(HALOCONV_BAD_BUNDLE,
                "%s has format %lu, but this haloconv.c reads format %d; use the one exported with it", name,
                (unsigned long)header->version, FORMAT_VERSION);
  if (header->bytes != bytes)
    return FAIL(HALOCONV_BAD_BUNDLE, "%s is %s: it has %zu bytes, not %llu", name,
                header->bytes > bytes ? "truncated" : "damaged", bytes, (unsigned long long)header->bytes);
  if (header->checksum != checksum_of((const unsigned char*)data + summed, bytes - summed))
    return FAIL(HALOCONV_BAD_BUNDLE, "%s is damaged: its checksum is wrong", name);
  int is_sound = find_tables(header, tables) && header->counts[CARDS];
  for (uint64_t i = 0; is_sound && i < header->counts[CARDS]; i++) is_sound = is_sound_card(tables, &tables->cards[i]);
  return is_sound ? HALOCONV_OK : FAIL(HALOCONV_BAD_BUNDLE, "%s is damaged: its tables do not fit together", name);
}
