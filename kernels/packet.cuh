// Moves floats of any width between memory and registers, eight at a time.

typedef unsigned long long u64;

struct F32 {
  typedef unsigned Bits;
  static constexpr float LARGEST = 0x1.fffffep127f;
  static DEVICE float widen(Bits bits) { return __uint_as_float(bits); }
  static DEVICE Bits narrow(float value) { return __float_as_uint(value); }
};

struct F16 {
  typedef unsigned short Bits;
  static constexpr float LARGEST = 0x1.ffcp15f;
  static DEVICE float widen(Bits bits) { return half_to_float(bits); }
  static DEVICE Bits narrow(float value) { return float_to_half(value); }
};

struct Bf16 {
  typedef unsigned short Bits;
  static constexpr float LARGEST = 0x1.fep127f;
  static DEVICE float widen(Bits bits) { return __uint_as_float(unsigned(bits) << 16); }
  // In integers, because the instruction needs sm_80 and memory is the limit either way.
  static DEVICE Bits narrow(float value) {
    unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

constexpr unsigned LANES = 8;

struct Packet {
  float lanes[LANES];
};

// `count` elements in memory, seen as packets. A packet of 2-byte elements is one 16-byte vector.
// One of 4-byte elements is two vectors, one from each half of the run, so that a warp's accesses
// are contiguous on both sides of a conversion. That permutes the wire, alike on every rank.
template <class T>
struct Run {
  typedef typename T::Bits Bits;
  static constexpr unsigned WIDTH = 16 / sizeof(Bits);

  Bits* data;
  unsigned count;

  DEVICE unsigned packets() const { return (count + LANES - 1) / LANES; }
  DEVICE bool is_aligned() const { return u64(data) % 16 == 0; }

  DEVICE unsigned position(unsigned packet, unsigned lane) const {
    return (lane / WIDTH * packets() + packet) * WIDTH + lane % WIDTH;
  }

  // Where the element at `position` of this run lies in `other`.
  template <class Other>
  DEVICE unsigned position_in(Run<Other> other, unsigned position) const {
    unsigned vector = position / WIDTH, second = vector >= packets();
    return other.position(vector - second * packets(), second * WIDTH + position % WIDTH);
  }

  // Lanes past the end are zero.
  DEVICE Packet load(unsigned packet) const {
    Packet out;
    if (is_aligned() && position(packet, LANES - 1) < count) return load_whole(packet);
#pragma unroll
    for (unsigned lane = 0; lane < LANES; lane++) {
      unsigned at = position(packet, lane);
      out.lanes[lane] = T::widen(at < count ? data[at] : 0);
    }
    return out;
  }

  DEVICE Packet load_whole(unsigned packet) const {
    Packet out;
#pragma unroll
    for (unsigned lane = 0; lane < LANES; lane += WIDTH) {
      uint4 vector = *reinterpret_cast<const uint4*>(data + position(packet, lane));
      unsigned words[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (unsigned i = 0; i < WIDTH; i++) {
        out.lanes[lane + i] = T::widen(WIDTH == 4 ? words[i % 4] : words[i / 2] >> i % 2 * 16);
      }
    }
    return out;
  }

  DEVICE void store_whole(unsigned packet, const Packet& values) const {
#pragma unroll
    for (unsigned lane = 0; lane < LANES; lane += WIDTH) {
      unsigned words[4] = {};
#pragma unroll
      for (unsigned i = 0; i < WIDTH; i++) {
        unsigned bits = T::narrow(values.lanes[lane + i]);
        words[i * 4 / WIDTH] |= WIDTH == 4 ? bits : bits << i % 2 * 16;
      }
      store_vector(data + position(packet, lane), words);
    }
  }
};
