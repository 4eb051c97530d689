// Scatters blocks into an engine's pages, or gathers them. After a change here, run
// scripts/build_ptx.py.

typedef long long i64;

// A tile is a piece of a block that is contiguous in its page too.
struct Tile {
    i64 block_offset;
    i64 size;
    i64 address;  // The tile would be here in the engine's page 0.
    i64 page_stride;
    i64 page_index;  // This says which of the block's pages has the tile.
};

struct Job {
    const Tile* tiles;
    i64 tile_count;
    i64 block_count;
    const i64* block_addresses;  // If this is null, block b is at first_block + b * block_pitch.
    i64 first_block;
    i64 block_pitch;
    const i64* page_ids;
    i64 pages_per_block;
    i64 to_pages;
};

// Several loads are in flight before the first store, which hides the latency of PCIe and HBM.
template <typename Word>
__device__ void copy_by_warp(i64 target, i64 source, int size, int lane) {
    Word* __restrict__ to = (Word*)target;
    const Word* __restrict__ from = (const Word*)source;
    const int count = size / sizeof(Word), depth = 8;
    int i = lane;
    for (; i + 32 * (depth - 1) < count; i += 32 * depth) {
        Word words[depth];
#pragma unroll
        for (int k = 0; k < depth; k++) words[k] = from[i + 32 * k];
#pragma unroll
        for (int k = 0; k < depth; k++) to[i + 32 * k] = words[k];
    }
#pragma unroll 1
    for (; i < count; i += 32) to[i] = from[i];
}

// One warp copies one tile of one block at a time.
extern "C" __global__ void copy_tiles(const Job job) {
    const int lane = threadIdx.x % 32;
    const i64 warps = (i64)gridDim.x * blockDim.x / 32;
    const i64 first = ((i64)blockIdx.x * blockDim.x + threadIdx.x) / 32;
    for (i64 item = first; item < job.block_count * job.tile_count; item += warps) {
        const i64 b = item / job.tile_count;
        const Tile tile = job.tiles[item - b * job.tile_count];
        const i64 block =
            job.block_addresses ? job.block_addresses[b] : job.first_block + b * job.block_pitch;
        const i64 in_block = block + tile.block_offset;
        const i64 page = job.page_ids[b * job.pages_per_block + tile.page_index];
        const i64 in_page = tile.address + page * tile.page_stride;
        const i64 target = job.to_pages ? in_page : in_block;
        const i64 source = job.to_pages ? in_block : in_page;
        const i64 bits = target | source | tile.size;
        if (bits % 16 == 0) copy_by_warp<uint4>(target, source, tile.size, lane);
        else if (bits % 4 == 0) copy_by_warp<unsigned>(target, source, tile.size, lane);
        else copy_by_warp<unsigned char>(target, source, tile.size, lane);
    }
}
