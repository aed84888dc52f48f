// Decodes the format that codec/mod.rs describes. A warp takes one chunk of 1,024 elements in four rows of 256, and
// each lane takes eight neighbours of every row, so that loads and stores are contiguous across the warp.
//
// unpack.ptx is compiled from this file by scripts/compile-kernel.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

enum Layout { BRAIN, HALF, SINGLE, WIDENED };

#ifdef __CUDACC__
// The sum of `value` over the lanes before this one, and over all lanes.
__device__ __forceinline__ void warp_sums(u64 value, u64& before, u64& total) {
    u64 sum = value;
#pragma unroll
    for (u32 distance = 1; distance < 32; distance *= 2) {
        u64 other = __shfl_up_sync(~0u, sum, distance);
        if (threadIdx.x % 32 >= distance) sum += other;
    }
    before = sum - value;
    total = __shfl_sync(~0u, sum, 31);
}
#endif

// Moves each of eight bits into a nibble of its own.
__device__ __forceinline__ u32 spread(u32 bits) {
    bits = (bits | bits << 12) & 0x000f000f;
    bits = (bits | bits << 6) & 0x03030303;
    return (bits | bits << 3) & 0x11111111;
}

// The table's bytes for eight codes, given a byte of each plane.
__device__ __forceinline__ u64 look_up(u32 low, u32 middle, u32 high, u64 table) {
    u32 codes = spread(low) | spread(middle) << 1 | spread(high) << 2;
    return __byte_perm(table, table >> 32, codes) | (u64)__byte_perm(table, table >> 32, codes >> 16) << 32;
}

template <Layout layout>
__device__ __forceinline__ void unpack(const u8* __restrict__ packed, u8* __restrict__ out, u64 table, u64 raw_bytes,
                                       u32 chunks, u32 escape_count) {
    constexpr u32 width = layout == BRAIN || layout == HALF ? 2 : 4;
    constexpr u32 record_bytes = 1408 + (layout == HALF ? 384 : layout == SINGLE ? 2048 : 0);
    u32 chunk = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
    if (chunk >= chunks) return;
    const u8* record = packed + (u64)chunk * record_bytes;
    const u32* positions = (const u32*)(packed + (u64)chunks * record_bytes);
    const u8* escapes = (const u8*)(positions + chunks);

    u32 position = positions[chunk], escaped[4];
    u64 keys[4], counts = 0, before, total;
    uint2 bytes[4];
#pragma unroll
    for (u32 row = 0; row < 4; row++) {
        const u8* planes = record + 1024 + 32 * row + lane;
        bytes[row] = ((const uint2*)record)[32 * row + lane];
        keys[row] = look_up(planes[0], planes[128], planes[256], table);
        escaped[row] = planes[0] & planes[128] & planes[256];
        counts |= (u64)__popc(escaped[row]) << 16 * row;
    }
    warp_sums(counts, before, total);

#pragma unroll
    for (u32 row = 0; row < 4; row++) {
        u32 next = position + (before >> 16 * row & 0xffff), group = 32 * row + lane;
        position += total >> 16 * row & 0xffff;
        // The host zeroes the table's last byte. The padding keeps a damaged position inside the buffer.
        for (u32 left = escaped[row]; left; left &= left - 1) {
            keys[row] |= (u64)escapes[min(next++, escape_count)] << 8 * (__ffs(left) - 1);
        }
        if (layout == HALF) {
            const u8* planes = record + 1408 + group;
            keys[row] |= look_up(planes[0], planes[128], planes[256], 0x8382818003020100ull);
        }
        u32 pairs[4] = {__byte_perm(bytes[row].x, keys[row], 0x5140), __byte_perm(bytes[row].x, keys[row], 0x7362),
                        __byte_perm(bytes[row].y, keys[row] >> 32, 0x5140),
                        __byte_perm(bytes[row].y, keys[row] >> 32, 0x7362)};
        uint4 halves = {0, 0, 0, 0};
        if (layout == SINGLE) halves = ((const uint4*)(record + 1408))[group];
        u32 lows[4] = {halves.x, halves.y, halves.z, halves.w}, words[2 * width];
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            u32 pair = layout == HALF ? pairs[i] : (pairs[i] >> 1 & 0x7fff7fff) | (pairs[i] << 15 & 0x80008000);
            if (width == 2) {
                words[i] = pair;
            } else {
                words[width / 2 * i] = __byte_perm(lows[i], pair, 0x5410);
                words[width / 2 * i + 1] = __byte_perm(lows[i], pair, 0x7632);
            }
        }
        // The output is padded to a multiple of 16 bytes, so the last store may pass the weight's end.
#pragma unroll
        for (u32 i = 0; i < 2 * width; i += 4) {
            u64 at = ((u64)chunk * 1024 + 8 * group) * width + 4 * i;
            if (at < raw_bytes) *(uint4*)(out + at) = uint4{words[i], words[i + 1], words[i + 2], words[i + 3]};
        }
    }
}

#define KERNEL(name, layout)                                                                                      \
    extern "C" __global__ void name(const u8* packed, u8* out, u64 table, u64 raw_bytes, u32 chunks, u32 escapes) { \
        unpack<layout>(packed, out, table, raw_bytes, chunks, escapes);                                           \
    }

KERNEL(unpack_0, BRAIN)
KERNEL(unpack_1, HALF)
KERNEL(unpack_2, SINGLE)
KERNEL(unpack_3, WIDENED)
