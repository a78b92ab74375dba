// The source of the kernels, compiled for the CPU, where a block's threads run one after another.
// NCCL's arithmetic is here too, since it needs the same types.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <type_traits>

#include "standin.h"

namespace twin {

#define DEVICE inline
#define KERNEL void
#define __grid_constant__

constexpr unsigned THREADS = 256;
thread_local struct {
  unsigned x;
} threadIdx, blockIdx, gridDim;

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
using std::fma, std::max, std::min;

float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
float half_to_float(unsigned short half) { return __builtin_bit_cast(_Float16, half); }
unsigned short float_to_half(float value) {
  return __builtin_bit_cast(unsigned short, _Float16(value));
}
void* global_pointer(unsigned long long address) { return reinterpret_cast<void*>(address); }
void store_vector(void* to, const unsigned (&words)[4]) {
  *static_cast<uint4*>(to) = {words[0], words[1], words[2], words[3]};
}
void atomicMax(unsigned* word, unsigned value) { *word = max(*word, value); }

template <class T, class Combine, class Finish>
void reduce_block(T value, Combine combine, Finish finish) {
  thread_local T values[THREADS];
  values[threadIdx.x] = value;
  if (threadIdx.x < THREADS - 1) return;
  for (T* warp = values; warp < values + THREADS; warp += 32) {
    for (unsigned distance = 16; distance > 0; distance /= 2) {
      for (unsigned i = 0; i < distance; i++) warp[i] = combine(warp[i], warp[i + distance]);
    }
    if (warp != values) values[0] = combine(values[0], warp[0]);
  }
  finish(values[0]);
}

#include "../../kernels/bucket.cuh"
#include "../../kernels/exact.cuh"

template <class Argument>
CUfunc_st grid(void (*kernel)(Argument)) {
  return {[kernel](const void* pointer, unsigned blocks) {
    return [kernel, blocks, argument = *static_cast<const Argument*>(pointer)] {
      gridDim.x = blocks;
      for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        for (threadIdx.x = 0; threadIdx.x < THREADS; threadIdx.x++) kernel(argument);
      }
    };
  }};
}

// NCCL rounds at every step, drops NaN in Min and Max, scales floats by a rounded 1/n before it
// averages them, and lets an integer sum wrap before it divides.
template <class Bits, class Widen, class Narrow>
void fold(void* out, const char* parts, size_t count, int ranks, ncclRedOp_t op, Widen widen,
          Narrow narrow) {
  constexpr bool is_float = std::is_floating_point_v<decltype(widen(Bits()))>;
  auto part = [&](int rank, size_t i) {
    Bits bits = reinterpret_cast<const Bits*>(parts)[rank * count + i];
    if (is_float && op == ncclAvg) bits = narrow(widen(bits) * widen(narrow(1.0 / ranks)));
    return bits;
  };
  for (size_t i = 0; i < count; i++) {
    Bits total = part(0, i);
    for (int rank = 1; rank < ranks; rank++) {
      auto a = widen(total), b = widen(part(rank, i));
      if (op == ncclMin) total = narrow(a != a || b < a ? b : a);
      if (op == ncclMax) total = narrow(a != a || b > a ? b : a);
      using Wrapping = std::conditional_t<is_float, decltype(a), u64>;
      if (op == ncclProd) total = narrow(Wrapping(a) * Wrapping(b));
      if (op == ncclSum || op == ncclAvg) total = narrow(Wrapping(a) + Wrapping(b));
    }
    static_cast<Bits*>(out)[i] = !is_float && op == ncclAvg ? total / Bits(ranks) : total;
  }
}

template <class T>
void fold(void* out, const char* parts, size_t count, int ranks, ncclRedOp_t op) {
  fold<T>(out, parts, count, ranks, op, [](T x) { return x; }, [](auto x) { return T(x); });
}

}  // namespace twin

using namespace twin;

const unsigned KERNEL_THREADS = THREADS;

#define NAMED(kernel) {#kernel, grid(twin::kernel)}
#define WIRES(step) NAMED(step##_f16), NAMED(step##_bf16), NAMED(step##_f32)

CUfunc_st* find_kernel(const std::string& name) {
  static auto& kernels = *new std::map<std::string, CUfunc_st>{
      WIRES(measure),    WIRES(pack_f16),    WIRES(pack_bf16),  WIRES(pack_f32),
      WIRES(unpack_f16), WIRES(unpack_bf16), WIRES(unpack_f32), NAMED(total),
      NAMED(store),      NAMED(restate),     NAMED(conclude)};
  auto found = kernels.find(name);
  return found == kernels.end() ? nullptr : &found->second;
}

size_t size_of(ncclDataType_t type) {
  static const size_t sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
  if (type < 0 || type > ncclBfloat16) misuse("unknown NCCL data type");
  return sizes[type];
}

void reduce(void* out, const char* parts, size_t count, int ranks, ncclDataType_t type,
            ncclRedOp_t op) {
  switch (type) {
    case ncclInt8: return fold<int8_t>(out, parts, count, ranks, op);
    case ncclUint8: return fold<uint8_t>(out, parts, count, ranks, op);
    case ncclInt32: return fold<int32_t>(out, parts, count, ranks, op);
    case ncclUint32: return fold<uint32_t>(out, parts, count, ranks, op);
    case ncclInt64: return fold<int64_t>(out, parts, count, ranks, op);
    case ncclUint64: return fold<uint64_t>(out, parts, count, ranks, op);
    case ncclFloat32: return fold<float>(out, parts, count, ranks, op);
    case ncclFloat64: return fold<double>(out, parts, count, ranks, op);
    case ncclFloat16: return fold<uint16_t>(out, parts, count, ranks, op, F16::widen, F16::narrow);
    default: return fold<uint16_t>(out, parts, count, ranks, op, Bf16::widen, Bf16::narrow);
  }
}
