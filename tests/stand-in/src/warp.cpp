// Runs unpack.cu on the host, one lane after another.

#include <algorithm>
#include <cstdint>

#define __device__
#define __global__
#define __forceinline__ inline
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
using std::min;

struct alignas(8) uint2 { uint32_t x, y; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };
static thread_local struct { uint32_t x; } blockIdx, blockDim, threadIdx;
static thread_local unsigned long long lane_values[32];

static uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
    uint32_t result = 0;
    for (int i = 0; i < 4; i++) result |= (((uint64_t)high << 32 | low) >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}

// Right on a warp's second run, when every lane's value is known.
static void warp_sums(unsigned long long value, unsigned long long& before, unsigned long long& total) {
    lane_values[threadIdx.x % 32] = value;
    before = total = 0;
    for (uint32_t lane = 0; lane < 32; lane++) {
        total += lane_values[lane];
        if (lane < threadIdx.x % 32) before += lane_values[lane];
    }
}

#include "unpack.cu"

struct Launch {
    uint32_t layout, blocks, threads, chunks, escapes;
    const u8* packed;
    u8* out;
    u64 table, raw_bytes;
};

extern "C" void unpack_on_host(const Launch* launch) {
    decltype(&unpack_0) kernels[] = {unpack_0, unpack_1, unpack_2, unpack_3}, kernel = kernels[launch->layout];
    blockDim.x = launch->threads;
    for (blockIdx.x = 0; blockIdx.x < launch->blocks; blockIdx.x++) {
        for (uint32_t turn = 0; turn < 2 * launch->threads; turn++) {
            threadIdx.x = turn / 64 * 32 + turn % 32;
            kernel(launch->packed, launch->out, launch->table, launch->raw_bytes, launch->chunks, launch->escapes);
        }
    }
}
