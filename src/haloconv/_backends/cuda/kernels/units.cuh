// A unit is what the tensor cores read of one row at a time: 16 bytes of adjacent terms, as Operand.
// With PLANES == 2 an operand is a float split into a high and a low TF32, and has a unit in each plane.
#include "numbers.cuh"

constexpr int UNIT_TERMS = 16 / sizeof(Operand);

struct Unit {
  Bits<16> plane[PLANES];
};

DEVICE void store_unit(u32 to, const Unit& unit, int plane_bytes) {
#pragma unroll
  for (int plane = 0; plane < PLANES; plane++) store_shared<16>(to + plane * plane_bytes, unit.plane[plane]);
}

// Units from loads of RUN elements of T. ALONG_TERMS, the loads make one row's unit. Otherwise each load has one term
// of RUN rows, and they make RUN units. With a SKEW, term i starts i * SKEW elements into an aligned run, modulo RUN,
// and so spills into the next: that is how NCHW planes of an odd size lie.
template <class T, int RUN, bool ALONG_TERMS, int SKEW = 0>
struct RawUnits {
  static constexpr int LOADS = ALONG_TERMS ? UNIT_TERMS / RUN : UNIT_TERMS;
  static constexpr int TERMS_PER_LOAD = UNIT_TERMS / LOADS, LOAD_BYTES = RUN * sizeof(T);
  Bits<LOAD_BYTES> load[LOADS], spill[LOADS];

  // The plane has `left` more elements at `from`. Reading no run that has none of them keeps within the array.
  DEVICE void load_skewed(int term, const T* from, int left) {
    const int skew = term * SKEW % RUN;
    load[term] = load_global<LOAD_BYTES>(from - skew, left > -skew);
    if (skew) spill[term] = load_global<LOAD_BYTES>(from - skew + RUN, left > RUN - skew);
  }

  DEVICE Unit unit(int row = 0) const {
    auto place = [&](int term) { return ALONG_TERMS ? term % RUN : row + term * SKEW % RUN; };
    auto vector = [&](int term) {
      return place(term) < RUN ? load[term / TERMS_PER_LOAD] : spill[term / TERMS_PER_LOAD];
    };
    Unit result;
    if constexpr (SAME<T, TF32>) {
#pragma unroll
      for (int term = 0; term < UNIT_TERMS; term++) result.plane[0].word[term] = vector(term).word[place(term) % RUN];
    } else if constexpr (SAME<T, Operand>) {  // 16-bit elements only change places
#pragma unroll
      for (int term = 0; term < UNIT_TERMS; term += 2) {
        const int i = place(term) % RUN, j = place(term + 1) % RUN;
        const u32 low = vector(term).word[i / 2], high = vector(term + 1).word[j / 2];
        const bool paired = ALONG_TERMS && RUN > 1;
        result.plane[0].word[term / 2] =
            paired ? low : permute_bytes(low, high, 0x5410 + i % 2 * 0x22 + j % 2 * 0x2200);
      }
    } else {
      float values[UNIT_TERMS];
#pragma unroll
      for (int term = 0; term < UNIT_TERMS; term++) {
        values[term] = widen<T>(vector(term), place(term) % RUN);
        if constexpr (PLANES == 2)
          split_float(values[term], result.plane[0].word[term], result.plane[PLANES - 1].word[term]);
      }
      if constexpr (PLANES == 1) result.plane[0] = narrow<Operand>(values);
    }
    return result;
  }
};
