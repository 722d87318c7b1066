// A unit is what the tensor cores read of one row at a time: 16 bytes of adjacent terms, as Operand.
// With PLANES == 3 an operand is a float split into three BFloat parts, and has a unit in each plane.
// In E4M3 a unit has as many terms as in 16 bits, and so is half as long.
#include "common/numbers.cuh"

using Operand = Config::Operand;
constexpr int UNIT_TERMS = lesser<int>(16 / sizeof(Operand), 8), UNIT_BYTES = UNIT_TERMS * sizeof(Operand);

struct Unit {
  Bits<UNIT_BYTES> plane[Config::PLANES];
};

DEVICE void store_unit(u32 to, const Unit& unit, int plane_bytes) {
#pragma unroll
  for (int plane = 0; plane < Config::PLANES; plane++)
    store_shared<UNIT_BYTES>(to + plane * plane_bytes, unit.plane[plane]);
}

DEVICE Unit unit_of(const float (&values)[UNIT_TERMS]) {
  if constexpr (Config::PLANES == 1) return {narrow<Operand>(values)};
  Unit unit;
#pragma unroll
  for (int i = 0; i < UNIT_TERMS / 2; i++) {
    u32 parts[3];
    split_pair({values[2 * i], values[2 * i + 1]}, parts);
#pragma unroll
    for (int part = 0; part < Config::PLANES; part++) unit.plane[part].word[i] = parts[part];
  }
  return unit;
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

  static DEVICE int place(int row, int term) { return ALONG_TERMS ? term % RUN : row + term * SKEW % RUN; }
  DEVICE u32 word(int row, int term) const {
    return (place(row, term) < RUN ? load : spill)[term / TERMS_PER_LOAD].word[place(row, term) % RUN * sizeof(T) / 4];
  }
  DEVICE float value(int row, int term) const {
    return widen<T>(Bits<4>{word(row, term)}, place(row, term) % lesser<int>(RUN, 4 / sizeof(T)));
  }

  // `change(term, value)` has a say on each element.
  template <class Change>
  DEVICE Unit unit(int row, Change change) const {
    float values[UNIT_TERMS];
#pragma unroll
    for (int term = 0; term < UNIT_TERMS; term++) values[term] = change(term, value(row, term));
    return unit_of(values);
  }

  DEVICE Unit unit(int row = 0) const {
    if constexpr (!SAME<T, Operand> || Config::PLANES > 1) return unit(row, [](int, float value) { return value; });
    Unit result;  // elements only change places
#pragma unroll
    for (int i = 0; i < UNIT_BYTES / 4; i++) {
      const int term = i * 4 / sizeof(Operand), next = lesser(term + 1, UNIT_TERMS - 1);
      const u32 selector = 0x5410 + place(row, term) % RUN % 2 * 0x22 + place(row, next) % RUN % 2 * 0x2200;
      const bool whole = sizeof(T) == 4 || (ALONG_TERMS && RUN > 1);
      result.plane[0].word[i] = whole ? word(row, term) : permute_bytes(word(row, term), word(row, next), selector);
    }
    return result;
  }
};
