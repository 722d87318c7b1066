// Conversions between element types, and division by run-time constants.

using Index = Config::Index;

template <class T>
constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}
template <class T>
constexpr T greater(T a, T b) {
  return a < b ? b : a;
}
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Element i of a vector of T.
template <class T, int BYTES>
DEVICE float widen(const Bits<BYTES>& v, int i = 0) {
  if constexpr (sizeof(T) == 4)
    return as_float(v.word[i]);
  else if constexpr (SAME<T, Half>)
    return half_to_float(v.word[i / 2] >> i % 2 * 16);
  else
    return as_float(i % 2 ? v.word[i / 2] & 0xffff0000 : v.word[i / 2] << 16);
}

template <class T, int COUNT>
DEVICE Bits<COUNT * sizeof(T)> narrow(const float (&values)[COUNT]) {
  Bits<COUNT * sizeof(T)> v;
#pragma unroll
  for (int i = 0; i < COUNT; i += 4 / sizeof(T)) {
    if constexpr (SAME<T, float>)
      v.word[i] = as_bits(values[i]);
    else if constexpr (SAME<T, TF32>)
      v.word[i] = round_to_tf32(values[i]);
    else if constexpr (SAME<T, E4M3>)
      v.word[i / 4] = round_to_e4m3(values[i], values[i + 1]) | round_to_e4m3(values[i + 2], values[i + 3]) << 16;
    else
      v.word[i / 2] = round_pair<T>(values[i], values[lesser(i + 1, COUNT - 1)]);
  }
  return v;
}

template <class T>
DEVICE float load_float(const T* from, bool wanted = true) {
  return widen<T>(load_global<sizeof(T)>(from, wanted));
}

// `type` is one of `steps.operand_types`, and is known at compile time.
DEVICE float load_operand(int type, const void* array, Index offset, bool wanted) {
  auto as = [&](auto element) { return load_float((const decltype(element)*)array + offset, wanted); };
  return type == 0 ? as(0.0f) : type == 1 ? as(Half{}) : as(BFloat{});
}

// Float32 on tensor cores: x = high + (middle + low / PART_SCALE) / PART_SCALE exactly, and each part is a BFloat. The
// scale keeps the parts out of the subnormals, and is the largest with which a product's correction cannot overflow
// unless the product does. Of the nine products of parts, three are below float32's last place and are left out.
constexpr float PART_SCALE = 128;
enum Part { HIGH, MIDDLE, LOW };
DEVICE bool is_finite(float x) { return fabsf(x) < as_float(0x7f800000); }
DEVICE void split_pair(const float (&x)[2], u32 (&parts)[3]) {
  u32 high[2];
  float rest[2];
#pragma unroll
  for (int i = 0; i < 2; i++) {
    // Adds half of the last place and cuts off. Unlike a conversion, that never takes a finite float to infinity.
    high[i] = as_bits(fma_toward_zero(as_float(as_bits(x[i]) & 0xff800000), 1.0f / 256, x[i])) & 0xffff0000;
    rest[i] = (x[i] - as_float(high[i])) * PART_SCALE;  // an infinity's is NaN, which `add_correction` drops
  }
  parts[HIGH] = permute_bytes(high[0], high[1], 0x7632);
  parts[MIDDLE] = round_pair<BFloat>(rest[0], rest[1]);
#pragma unroll
  for (int i = 0; i < 2; i++) rest[i] = (rest[i] - widen<BFloat>(Bits<4>{parts[MIDDLE]}, i)) * PART_SCALE;
  parts[LOW] = round_pair<BFloat>(rest[0], rest[1]);
}
// Where an operand is infinite, the product of the high parts alone has the right infinity or NaN.
DEVICE void add_correction(float& sum, float correction) {
  if (is_finite(correction)) sum = fmaf(correction, 1 / PART_SCALE, sum);
}

// Divides any non-negative Index with a multiplication and a shift. `params.py` derives the constants.
struct Divisor {
  i64 value, multiplier, shift;

  DEVICE Index quotient(Index n) const {
    if constexpr (sizeof(Index) == 4)
      return multiply_high(u32(n) << 1, u32(multiplier)) >> int(shift);
    else
      return multiply_high(u64(n) << 1, u64(multiplier)) >> int(shift);
  }
  // Takes the lowest digit off `n`, in base `value`.
  DEVICE Index peel(Index& n) const {
    const Index whole = n;
    n = quotient(whole);
    return whole - n * Index(value);
  }
};
