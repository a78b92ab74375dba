// The reductions that NCCL gets wrong, restated as ones on integers that it gets right.
// Its Min and Max of floats drop NaN, and its Avg of integers wraps before it divides.

typedef long long i64;

enum Form : unsigned { LEAST, GREATEST, SIGNED_MEAN, UNSIGNED_MEAN };

// `pieces` runs of `count` elements, `stride` apart in `data` and adjacent in `wide`.
struct Restated {
  void* data;
  void* wide;
  u64 stride;
  // For floats, the bits of infinity.
  u64 infinity;
  unsigned count;
  unsigned pieces;
  unsigned bytes;
  unsigned wide_bytes;
  Form form;
  unsigned ranks;
};

DEVICE u64 read(const void* from, u64 index, unsigned bytes) {
  switch (bytes) {
    case 1: return static_cast<const unsigned char*>(from)[index];
    case 2: return static_cast<const unsigned short*>(from)[index];
    case 4: return static_cast<const unsigned*>(from)[index];
    default: return static_cast<const u64*>(from)[index];
  }
}

DEVICE void write(void* to, u64 index, unsigned bytes, u64 value) {
  switch (bytes) {
    case 1: static_cast<unsigned char*>(to)[index] = value; break;
    case 2: static_cast<unsigned short*>(to)[index] = value; break;
    case 4: static_cast<unsigned*>(to)[index] = value; break;
    default: static_cast<u64*>(to)[index] = value;
  }
}

DEVICE u64 sign_extend(u64 value, unsigned bytes) {
  u64 sign = 1ull << (8 * bytes - 1);
  return (value ^ sign) - sign;
}

// Floats become unsigned keys in the same order, with NaN at the end that wins. Integers widen;
// the widest become two words, the high half and the low, which are summed apart.
KERNEL restate(Restated job) {
  unsigned index = blockIdx.x * THREADS + threadIdx.x;
  if (index >= job.count * job.pieces) return;
  u64 value = read(job.data, index / job.count * job.stride + index % job.count, job.bytes);
  if (job.form == LEAST || job.form == GREATEST) {
    u64 sign = 1ull << (8 * job.bytes - 1), ones = sign | (sign - 1);
    if ((value & ~sign) > job.infinity) value = job.form == LEAST ? ones : sign - 1;
    write(job.wide, index, job.wide_bytes, value ^ (value & sign ? ones : sign));
    return;
  }
  if (job.form == SIGNED_MEAN) value = sign_extend(value, job.bytes);
  if (job.bytes < 8) return write(job.wide, index, job.wide_bytes, value);
  write(job.wide, 2ull * index, 8, job.form == SIGNED_MEAN ? i64(value) >> 32 : value >> 32);
  write(job.wide, 2ull * index + 1, 8, value & 0xffffffff);
}

// (high * 2^32 + low) / ranks, towards zero, by long division.
DEVICE u64 divide_halves(i64 high, i64 low, i64 ranks) {
  high += low >> 32;
  i64 upper = high / ranks - (high % ranks < 0);
  i64 rest = (high - upper * ranks) << 32 | (low & 0xffffffff);
  return (u64(upper) << 32) + rest / ranks + (high < 0 && rest % ranks != 0);
}

// The inverse of `restate`, for one piece.
KERNEL conclude(Restated job) {
  unsigned index = blockIdx.x * THREADS + threadIdx.x;
  if (index >= job.count) return;
  u64 value;
  if (job.form == LEAST || job.form == GREATEST) {
    u64 sign = 1ull << (8 * job.bytes - 1), key = read(job.wide, index, job.wide_bytes);
    value = key & sign ? key ^ sign : ~key;
  } else if (job.bytes < 8) {
    value = i64(sign_extend(read(job.wide, index, job.wide_bytes), job.wide_bytes)) / job.ranks;
  } else {
    value = divide_halves(read(job.wide, 2ull * index, 8), read(job.wide, 2ull * index + 1, 8),
                          job.ranks);
  }
  write(job.data, index, job.bytes, value);
}
