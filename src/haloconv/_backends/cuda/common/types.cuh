// The types that every kernel shares. NVRTC has no standard library, so nothing is included.

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// Element types beside float. TF32 is a float whose low 13 bits the tensor cores ignore.
struct Half {
  u16 bits;
};
struct BFloat {
  u16 bits;
};
struct TF32 {
  u32 bits;
};
struct E4M3 {
  unsigned char bits;
};

template <class A, class B>
constexpr bool SAME = false;
template <class A>
constexpr bool SAME<A, A> = true;

template <bool FIRST, class A, class B>
struct Picker {
  using Type = A;
};
template <class A, class B>
struct Picker<false, A, B> {
  using Type = B;
};
template <bool FIRST, class A, class B>
using Pick = typename Picker<FIRST, A, B>::Type;

// What one load or store moves: 2, 4, 8 or 16 bytes. Two bytes lie in the low half of a word.
template <int BYTES>
struct Bits {
  u32 word[(BYTES + 3) / 4];
};

// The driver's description of a tensor for the TMA.
struct alignas(64) TensorMap {
  u64 opaque[16];
};
