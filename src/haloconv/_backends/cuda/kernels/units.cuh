// A unit is what the tensor cores read of one row at a time: 16 bytes of adjacent terms, as Operand.
// With PLANES == 2 an operand is a float split into a high and a low TF32, and has a unit in each plane.
#include "numbers.cuh"

constexpr int UNIT_TERMS = 16 / sizeof(Operand);

struct Unit {
  Bits<16> plane[PLANES];
};

// A unit from loads of RUN elements of T, in either of two arrangements.
template <class T, int RUN, bool ALONG_TERMS>
struct RawUnits {
  static constexpr int LOADS = ALONG_TERMS ? UNIT_TERMS / RUN : UNIT_TERMS;
  static constexpr int ROWS = ALONG_TERMS ? 1 : RUN;  // if not ALONG_TERMS, each load has one term of RUN rows
  static constexpr int TERMS_PER_LOAD = UNIT_TERMS / LOADS, LOAD_BYTES = RUN * sizeof(T);
  Bits<LOAD_BYTES> load[LOADS];

  DEVICE Unit unit(int row = 0) const {
    auto vector = [&](int term) -> const auto& { return load[term / TERMS_PER_LOAD]; };
    auto within = [&](int term) { return ALONG_TERMS ? term % RUN : row; };
    Unit result;
    if constexpr (SAME<T, Operand>) {  // 16-bit elements only change places
#pragma unroll
      for (int term = 0; term < UNIT_TERMS; term += 2) {
        const u32 low = vector(term).word[within(term) / 2], high = vector(term + 1).word[within(term + 1) / 2];
        const bool paired = ALONG_TERMS && RUN > 1;
        result.plane[0].word[term / 2] = paired ? low : permute_bytes(low, high, within(term) % 2 ? 0x7632 : 0x5410);
      }
    } else {
      float values[UNIT_TERMS];
#pragma unroll
      for (int term = 0; term < UNIT_TERMS; term++) {
        values[term] = widen<T>(vector(term), within(term));
        if constexpr (PLANES == 2) split_float(values[term], result.plane[0].word[term], result.plane[1].word[term]);
      }
      if constexpr (PLANES == 1) result.plane[0] = narrow<Operand>(values);
    }
    return result;
  }
};
