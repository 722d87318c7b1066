// Conversions between element types, and division by run-time constants.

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
    else
      v.word[i / 2] = round_pair<T>(values[i], values[lesser(i + 1, COUNT - 1)]);
  }
  return v;
}

template <class T>
DEVICE float load_float(const T* from, bool wanted = true) {
  return widen<T>(load_global<sizeof(T)>(from, wanted));
}

// Float32 on tensor cores: x = high + low / LOW_SCALE, both TF32. The scale keeps `low` out of the subnormals, and is
// the largest with which a product's correction cannot overflow unless the product does.
constexpr float LOW_SCALE = 1024;
DEVICE bool is_finite(float x) { return fabsf(x) < as_float(0x7f800000); }
DEVICE void split_float(float x, u32& high, u32& low) {
  // Adds half of TF32's last place and cuts off. Unlike a conversion, that never takes a finite float to infinity.
  high = as_bits(fma_toward_zero(as_float(as_bits(x) & 0xff800000), 1.0f / 2048, x)) & 0xffffe000;
  low = as_bits((x - as_float(high)) * LOW_SCALE);  // an infinity's is NaN, which `add_correction` drops
}
// Where an operand is infinite, the product of the high parts alone has the right infinity or NaN.
DEVICE void add_correction(float& sum, float correction) {
  if (is_finite(correction)) sum = fmaf(correction, 1 / LOW_SCALE, sum);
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
