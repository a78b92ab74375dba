// Gradient buckets: measure, pack and unpack, each one launch with one block per tile.
// The structs mirror those of src/cuda/kernels.rs.
#include "packet.cuh"

constexpr unsigned TILE = 4096;
constexpr unsigned ROUNDS = TILE / LANES / THREADS;

// Up to TILE elements of one tensor. On the wire it is padded with zeros to whole packets.
struct Tile {
  u64 start;
  u64 wire_start;
  unsigned count;
  unsigned tensor;
};

// Set in a tensor's address when this rank has no gradient for it, so that it adds zeros. An
// address of ABSENT alone has nowhere to put the average either.
constexpr u64 ABSENT = 1;

struct Bucket {
  const Tile* tiles;
  const u64* addresses;
  // For each tensor, the bits of its largest magnitude. Null when the scale is fixed.
  unsigned* ranges;
  // Where the launch's first tile goes, and that tile's `wire_start`.
  void* wire;
  u64 wire_start;
  // For each tile, the sum of the squares of its averages.
  double* squares;
  // Multiplies every value: this rank's share when packing, the rest of the scale when unpacking.
  float factor;
};

// The power of two that puts `range` in [2^14, 2^15). The ranks' shares add up to one at most, so
// no partial sum can reach fp16's limit of 2^16, whatever the size of the group.
DEVICE int range_exponent(unsigned range) { return min(141 - int(range >> 23), 126); }
DEVICE float power_of_two(int exponent) { return __uint_as_float(unsigned(127 + exponent) << 23); }

template <class T>
DEVICE Run<T> gradient_run(u64 address, Tile tile) {
  typedef typename T::Bits Bits;
  u64 start = (address & ~ABSENT) + tile.start * sizeof(Bits);
  return {static_cast<Bits*>(global_pointer(start)), tile.count};
}

template <class T>
DEVICE Run<T> wire_run(const Bucket& bucket, Tile tile) {
  return {static_cast<typename T::Bits*>(bucket.wire) + (tile.wire_start - bucket.wire_start),
          (tile.count + LANES - 1) / LANES * LANES};
}

DEVICE unsigned packet_of(unsigned round) { return round * THREADS + threadIdx.x; }

// Loads this thread's packets. In a whole tile no branch parts the loads, so all fly at once.
template <class T>
DEVICE void load_tile(Run<T> run, Packet (&packets)[ROUNDS]) {
  if (run.count == TILE && run.is_aligned()) {
#pragma unroll
    for (unsigned round = 0; round < ROUNDS; round++) {
      packets[round] = run.load_whole(packet_of(round));
    }
  } else {
#pragma unroll
    for (unsigned round = 0; round < ROUNDS; round++) {
      packets[round] = packet_of(round) < run.packets() ? run.load(packet_of(round)) : Packet{};
    }
  }
}

// Magnitudes order as their bits do, with NaN above infinity, so an integer maximum is exact.
template <class Gradient>
DEVICE void measure(const Bucket& bucket) {
  Tile tile = bucket.tiles[blockIdx.x];
  u64 address = bucket.addresses[tile.tensor];
  if (address & ABSENT) return;
  Packet packets[ROUNDS];
  load_tile(gradient_run<Gradient>(address, tile), packets);
  unsigned range = 0;
#pragma unroll
  for (unsigned i = 0; i < ROUNDS * LANES; i++) {
    range = max(range, __float_as_uint(packets[i / LANES].lanes[i % LANES]) & 0x7fffffff);
  }
  reduce_block(
      range, [](unsigned a, unsigned b) { return max(a, b); },
      [&](unsigned largest) { atomicMax(bucket.ranges + tile.tensor, largest); });
}

template <class Gradient, class Wire>
DEVICE void pack(const Bucket& bucket) {
  // Backwards, to begin with what `measure` left in the L2 cache.
  Tile tile = bucket.tiles[gridDim.x - 1 - blockIdx.x];
  u64 address = bucket.addresses[tile.tensor];
  float scale = bucket.ranges ? power_of_two(range_exponent(bucket.ranges[tile.tensor])) : 1;
  Packet packets[ROUNDS] = {};
  if (!(address & ABSENT)) load_tile(gradient_run<Gradient>(address, tile), packets);
  Run<Wire> wire = wire_run<Wire>(bucket, tile);
#pragma unroll
  for (unsigned round = 0; round < ROUNDS; round++) {
#pragma unroll
    for (float& value : packets[round].lanes) value = value * scale * bucket.factor;
    if (packet_of(round) < wire.packets()) wire.store_whole(packet_of(round), packets[round]);
  }
}

template <class Gradient, class Wire>
DEVICE void unpack(const Bucket& bucket) {
  Tile tile = bucket.tiles[blockIdx.x];
  Run<Wire> wire = wire_run<Wire>(bucket, tile);
  Packet packets[ROUNDS] = {};
#pragma unroll
  for (unsigned round = 0; round < ROUNDS; round++) {
    if (packet_of(round) < wire.packets()) packets[round] = wire.load_whole(packet_of(round));
  }

  // The scale comes off in two halves, so that nothing overflows or vanishes on the way.
  int exponent = bucket.ranges ? -range_exponent(bucket.ranges[tile.tensor]) : 0;
  float first = power_of_two(exponent / 2) * bucket.factor;
  float second = power_of_two(exponent - exponent / 2);
  auto average = [&](float sum) {
    // A result that only the wire's rounding took past the largest value is the largest value.
    constexpr float LARGEST = Gradient::LARGEST;
    bool fits = fabsf(sum * first * (second / 2)) <= LARGEST / 2 * (1 + 0x1p-7f);
    return fits ? fminf(fmaxf(sum * first * second, -LARGEST), LARGEST) : sum * first * second;
  };

  // In doubles no finite float's square overflows, so the sum is also the finite check.
  double squares = 0;
#pragma unroll
  for (unsigned i = 0; i < ROUNDS * LANES; i++) {
    float& value = packets[i / LANES].lanes[i % LANES];
    value = average(value);
    double stored = Gradient::widen(Gradient::narrow(value));
    squares = fma(stored, stored, squares);
  }

  u64 address = bucket.addresses[tile.tensor];
  Run<Gradient> out = gradient_run<Gradient>(address, tile);
  if (address == ABSENT) {
    // Nothing to store, but the norm must match that of the ranks that do.
  } else if (out.is_aligned() && out.count % LANES == 0) {
#pragma unroll
    for (unsigned round = 0; round < ROUNDS; round++) {
      if (packet_of(round) < out.packets()) out.store_whole(packet_of(round), packets[round]);
    }
  } else {
    // Neighbouring threads store neighbouring elements. The wire comes from the L1 cache.
#pragma unroll 4
    for (unsigned at = threadIdx.x; at < out.count; at += THREADS) {
      out.data[at] = Gradient::narrow(average(Wire::widen(wire.data[out.position_in(wire, at)])));
    }
  }
  reduce_block(
      squares, [](double a, double b) { return a + b; },
      [&](double total) { bucket.squares[blockIdx.x] = total; });
}

#define WIRE_KERNELS(gradient, Gradient, wire, Wire)                                  \
  KERNEL pack_##gradient##_##wire(Bucket bucket) { pack<Gradient, Wire>(bucket); } \
  KERNEL unpack_##gradient##_##wire(Bucket bucket) { unpack<Gradient, Wire>(bucket); }

#define GRADIENT_KERNELS(gradient, Gradient)                                  \
  KERNEL measure_##gradient(Bucket bucket) { measure<Gradient>(bucket); } \
  WIRE_KERNELS(gradient, Gradient, f16, F16)                                  \
  WIRE_KERNELS(gradient, Gradient, bf16, Bf16)                                \
  WIRE_KERNELS(gradient, Gradient, f32, F32)

GRADIENT_KERNELS(f16, F16)
GRADIENT_KERNELS(bf16, Bf16)
GRADIENT_KERNELS(f32, F32)

struct Total {
  const double* values;
  u64 count;
  double* total;
};

// One block, and no atomics: the same bits on every rank.
KERNEL total(Total sum) {
  double mine = 0;
#pragma unroll 8
  for (u64 i = threadIdx.x; i < sum.count; i += THREADS) mine += sum.values[i];
  reduce_block(
      mine, [](double a, double b) { return a + b; }, [&](double all) { *sum.total = all; });
}

// Words that travel as a launch's argument, so that no host buffer has to outlive the call.
struct Words {
  u64* to;
  u64 count;
  u64 words[500];
};

KERNEL store(const __grid_constant__ Words from) {
  for (unsigned i = threadIdx.x; i < from.count; i += THREADS) from.to[i] = from.words[i];
}
