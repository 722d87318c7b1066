// fuzz BUNDLE SEED ROUNDS: opens damaged copies whose size and checksum are put right, and runs all plans that load.
// It includes the runtime, to reach those plans. The sanitizers judge it.
#include "haloconv.c"

static uint64_t state;

static uint64_t draw(uint64_t bound) {
  state = state * 6364136223846793005u + 1442695040888963407u;
  return (state >> 24) % bound;
}

static void damage(uint64_t* words, size_t table_words, size_t all_words) {
  static const uint64_t edges[] = {0,         1,          7,          64,         512,   530,  4096,
                                   INT32_MAX, 1ull << 32, 1ull << 61, 1ull << 63, -8ull, -1ull};
  uint64_t* word = &words[draw(draw(8) ? table_words : all_words)];
  const uint64_t choices[] = {edges[draw(COUNT_OF(edges))], *word + draw(17) - 8, *word ^ 1ull << draw(64),
                              words[draw(table_words)]};
  *word = choices[draw(COUNT_OF(choices))];
}

static void* address(int array, uint64_t bytes) { return bytes ? (void*)((uintptr_t)(1 + array) << 48) : NULL; }

static int run_all(const haloconv_bundle* bundle) {
  int ran = 0;
  for (const haloconv_plan* plan = bundle->plans; plan < bundle->plans + bundle->plan_count; plan++) {
    const Plan* record = plan->record;
    const haloconv_arrays arrays = {address(0, 1),
                                    address(1, 1),
                                    NULL,
                                    address(2, record->bias_bytes),
                                    address(3, record->key.residual),
                                    address(4, 1),
                                    address(5, 1),
                                    haloconv_workspace_bytes(plan, 0)};
    ran += haloconv_run(plan, &arrays, NULL) == HALOCONV_OK;
  }
  return ran;
}

int main(int count, char** arguments) {
  haloconv_bundle *whole, *bundle;
  if (count != 4 || haloconv_open_file(arguments[1], 0, &whole)) return fputs(haloconv_message(), stderr), 1;
  state = strtoull(arguments[2], NULL, 10);
  const size_t whole_bytes = ((const Header*)whole->data)->bytes, summed = offsetof(Header, counts);
  int opened = 0, refused = 0, ran = 0;
  for (int round = atoi(arguments[3]); round > 0; round--) {
    Header* header = memcpy(malloc(whole_bytes), whole->data, whole_bytes);
    for (uint64_t i = 1 + draw(3); i > 0; i--)
      damage((uint64_t*)header, whole->tables.data - (const uint64_t*)whole->data, whole_bytes / 8);
    const size_t bytes = header->bytes = draw(16) ? whole_bytes : draw(draw(2) ? whole_bytes : 2 * sizeof *header);
    if (bytes >= summed) header->checksum = checksum_of((unsigned char*)header + summed, bytes - summed);
    if (haloconv_open_memory(header, bytes, 0, &bundle) == HALOCONV_OK)
      opened++, ran += run_all(bundle);
    else
      refused++;
    haloconv_close(bundle);
    free(header);
  }
  haloconv_close(whole);
  fprintf(stderr, "%d %d %d\n", opened, refused, ran);
  return 0;
}
