// Everything that only a GPU can do. tests/standin/twin.cpp has a CPU twin of each helper, so the
// other files must use no assembly, shared memory, barrier or shuffle of their own.

#define DEVICE __device__ __forceinline__
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS) void

constexpr unsigned THREADS = 256;

// Saying that an address is in global memory spares each access a test.
DEVICE void* global_pointer(unsigned long long address) {
  return __cvta_global_to_generic(address);
}

// In assembly, because the compiler sometimes splits a store of a `uint4` into four.
DEVICE void store_vector(void* to, const unsigned (&words)[4]) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

DEVICE float half_to_float(unsigned short half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

DEVICE unsigned short float_to_half(float value) {
  unsigned short half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}

// Combines one value from every thread of the block, always in the same order, and has one thread
// call `finish` with the total. It must be the last thing that a kernel does.
template <class T, class Combine, class Finish>
DEVICE void reduce_block(T value, Combine combine, Finish finish) {
  __shared__ T warps[THREADS / 32];
#pragma unroll
  for (unsigned distance = 16; distance > 0; distance /= 2) {
    value = combine(value, __shfl_down_sync(0xffffffff, value, distance));
  }
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  if (threadIdx.x == 0) {
#pragma unroll
    for (unsigned warp = 1; warp < THREADS / 32; warp++) value = combine(value, warps[warp]);
    finish(value);
  }
}
