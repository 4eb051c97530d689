// Scatters blocks into an engine's pages, or gathers them. On the way it packs or unpacks them, and
// computes the CRC of their stored bytes. After a change here, run scripts/build_ptx.py.
//
// A warp takes a frame at a time, as docs/protocol.md defines it, and each of its lanes holds one
// column in registers. Every stored byte is read once, so the CRC is of the bytes that were used.
// No address depends on a block's bytes, but for the bounded index of an escape.

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned u32;
typedef unsigned char u8;

constexpr int THREADS = 128, LANES = 32, ROWS = 16, MOST_SPAN = 8;
constexpr int FRAME_BYTES = 8192, PACKED_FRAME_BYTES = 6240, MAX_ESCAPES = 64;
// A packed frame is rows too: the fractions, the codes, and a short one with the exponents.
constexpr int CODES_ROW = ROWS, TAIL_ROW = CODES_ROW + ROWS / 2, TAIL_BYTES = LANES + MAX_ESCAPES;
constexpr int DIGITS = 7;  // A word has this many digits of 5 bits.
constexpr u32 WARP = 0xFFFFFFFF, POLYNOMIAL = 0x82F63B78, OVERFLOWED = 1u << 31;
constexpr u64 ONES = 0x0101010101010101;

// A run is a piece of a block that is contiguous in its page too.
struct Run {
    i64 stop;     // It ends here in the block, and the next begins.
    i64 address;  // If it began the block and lay in the engine's page 0, it would be here.
    i64 page_stride;
    i64 page_index;  // This says which of the block's pages has it.
};

// crc_factors.py explains these.
struct CrcFactors {
    u32 next_row[DIGITS][LANES], next_word[DIGITS][LANES], lane[LANES], frame[1];
};

struct Result {
    u32 crc;
    u32 frames;  // how many are done, plus OVERFLOWED if one did not fit
};

struct Job {
    const Run* runs;
    const i64* first_runs;  // for each frame
    i64 run_bits;           // the OR of all runs' ends, addresses and strides, for their alignment
    i64 block_bytes;
    const CrcFactors* factors;  // If this is null, no CRC is computed.
    i64 first_frame;
    i64 frame_count;
    i64 block_count;
    const i64* block_addresses;  // If this is null, block b is at first_block + b * block_pitch.
    i64 first_block;
    i64 block_pitch;
    const i64* page_ids;
    i64 pages_per_block;
    Result* sums;     // These begin as zeros, and gather all the launches for a block.
    Result* results;  // These are in host memory. If this is null, there are none.
};

template <int WORDS>
struct alignas(4 * WORDS) Cell {
    u32 words[WORDS];
};

// One lane's share of a frame.
template <int WORDS, int HEIGHT>
struct Column {
    Cell<WORDS> cells[HEIGHT];
};
typedef Column<4, ROWS> Raw;
typedef Column<2, TAIL_ROW + 1> Packed;

// These two give the address of a byte of a frame, for offsets that never decrease.
struct InBlock {
    i64 address;
    __device__ i64 at(int offset) { return address + offset; }
};

struct InPages {
    const Run* next;
    const i64* page_ids;
    i64 frame_offset, address;
    int stop;
    __device__ i64 at(int offset) {
        while (offset >= stop) {
            const Run run = *next++;
            address = run.address + page_ids[run.page_index] * run.page_stride + frame_offset;
            stop = min(run.stop - frame_offset, (i64)FRAME_BYTES);
        }
        return address + offset;
    }
};

__device__ int lane() { return threadIdx.x % LANES; }

// An array that is indexed at run time cannot be in registers, so this takes a copy of the column.
template <bool STORES, typename Unit, int WORDS, int HEIGHT, typename Place>
__device__ void copy_in_units(Column<WORDS, HEIGHT>& column, Place place, int size) {
    constexpr int CELL_BYTES = 4 * WORDS;
#pragma unroll 1
    for (int at = 0; at < HEIGHT * CELL_BYTES; at += sizeof(Unit)) {
        const int offset = (at / CELL_BYTES * LANES + lane()) * CELL_BYTES + at % CELL_BYTES;
        if (offset >= size) break;
        Unit *theirs = (Unit*)place.at(offset), *own = (Unit*)&column + at / sizeof(Unit);
        if (STORES) *theirs = *own;
        else *own = *theirs;
    }
}

// Copies between a column and a frame of `size` bytes. Beyond those, a column holds zeros.
template <bool STORES, int WORDS, int HEIGHT, typename Place>
__device__ void copy(Column<WORDS, HEIGHT>& column, Place place, int size, int odd_bits) {
    if (odd_bits) {
        Column<WORDS, HEIGHT> staged = {};
        if (STORES) staged = column;
        if (odd_bits % 4) copy_in_units<STORES, u8>(staged, place, size);
        else copy_in_units<STORES, u32>(staged, place, size);
        if (!STORES) column = staged;
        return;
    }
#pragma unroll
    for (int row = 0; row < HEIGHT; row++) {
        const int offset = (row * LANES + lane()) * sizeof(Cell<WORDS>);
        if (!STORES) column.cells[row] = {};
        if (offset >= size) continue;
        Cell<WORDS>* cell = (Cell<WORDS>*)place.at(offset);
        __builtin_assume(__isGlobal(cell));
        if (STORES) *cell = column.cells[row];
        else column.cells[row] = *cell;
    }
}

// The checksum

__device__ u32 multiply(u32 a, u32 b) {
    u32 product = 0;
#pragma unroll 8
    for (int bit = 0; bit < 32; bit++, a <<= 1) {
        product ^= (int)a >> 31 & b;
        b = b >> 1 ^ (b & 1) * POLYNOMIAL;
    }
    return product;
}

// Multiplies by a constant. The lanes hold a table for each digit, and a shuffle looks it up.
struct Multiplier {
    u32 entries[DIGITS];
    __device__ void load(const u32 (*tables)[LANES]) {
#pragma unroll
        for (int digit = 0; digit < DIGITS; digit++) entries[digit] = tables[digit][lane()];
    }
    __device__ u32 times(u32 value) const {
        u32 product = 0;
#pragma unroll
        for (int digit = 0; digit < DIGITS; digit++)
            product ^= __shfl_sync(WARP, entries[digit], value >> 5 * digit);
        return product;
    }
};

template <int WORDS, int HEIGHT>
__device__ u32 crc_of(
    const Column<WORDS, HEIGHT>& column, const Multiplier& next_row, const Multiplier& next_word
) {
    u32 crc = 0;
#pragma unroll
    for (int row = 0; row < HEIGHT; row++) {
        if (row) crc = next_row.times(crc);
#pragma unroll
        for (int word = 0; word < WORDS; word++)
            crc = (word ? next_word.times(crc) : crc) ^ column.cells[row].words[word];
    }
    return crc;
}

// Adds some frames to a block's result. The warp that completes it hands it to the host.
__device__ void report(const Job& job, i64 block, u32 crc, u32 frames, bool fits) {
    for (int step = 1; step < LANES; step *= 2) crc ^= __shfl_xor_sync(WARP, crc, step);
    if (lane()) return;
    Result* sum = job.sums + block;
    atomicXor(&sum->crc, crc);
    if (!fits) atomicOr(&sum->frames, OVERFLOWED);
    __threadfence();
    frames += atomicAdd(&sum->frames, frames);
    if ((frames & ~OVERFLOWED) * (i64)FRAME_BYTES < job.block_bytes) return;
    __threadfence();
    job.results[block] = {atomicXor(&sum->crc, 0), frames};
}

// Packing. A u64 holds a byte for each of a cell's values.

__device__ u64 joined(u32 low, u32 high) { return (u64)high << 32 | low; }
__device__ u64 bytes_of(Cell<2> cell) { return joined(cell.words[0], cell.words[1]); }
__device__ Cell<2> cell_of(u64 bytes) { return {{(u32)bytes, (u32)(bytes >> 32)}}; }

// The lowest bit of each code that is an escape, in one row or in the two that share a cell.
__device__ u64 escapes_in(u64 codes) {
    codes &= codes >> 1;
    return codes & codes >> 2 & 0x11 * ONES;
}

__device__ u64 codes_of(const Packed& packed, int row) {
    return bytes_of(packed.cells[CODES_ROW + row % 8]) >> row / 8 * 4 & 15 * ONES;
}

// How many escapes the columns before this one have.
__device__ int first_escape(const Packed& packed) {
    int own = 0;
#pragma unroll
    for (int row = CODES_ROW; row < TAIL_ROW; row++)
        own += __popcll(escapes_in(bytes_of(packed.cells[row])));
    int sum = own;
    for (int step = 1; step < LANES; step *= 2) {
        const int before = __shfl_up_sync(WARP, sum, step);
        if (lane() >= step) sum += before;
    }
    return sum - own;
}

// Returns whether the frame fits. `tail` is the warp's own shared memory.
__device__ bool pack(const Raw& raw, int size, Packed& packed, Cell<2>* tail) {
    u64 exponents[ROWS];
    u32 largest = 0;
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        u32 rotated[4];
#pragma unroll
        for (int word = 0; word < 4; word++) {
            const u32 pair = raw.cells[row].words[word];
            rotated[word] = (pair << 1 & 0xFFFEFFFE) | (pair >> 15 & 0x00010001);
            largest = max(largest, max(rotated[word], rotated[word] << 16));
        }
        packed.cells[row] = {{__byte_perm(rotated[0], rotated[1], 0x6420),
                              __byte_perm(rotated[2], rotated[3], 0x6420)}};
        exponents[row] = joined(__byte_perm(rotated[0], rotated[1], 0x7531),
                                __byte_perm(rotated[2], rotated[3], 0x7531));
    }
    largest >>= 24;
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        const u64 distances = largest * ONES - exponents[row];
        const u64 far = (((distances & 127 * ONES) + (128 - 15) * ONES) | distances) >> 7 & ONES;
        u64 codes = (distances | 15 * far) & 15 * ONES;
        const int values = (size + 1) / 2 - (row * LANES + lane()) * 8;
        if (values < 8) codes &= (1ull << 8 * max(values, 0)) - 1;  // The rest is padding.
        Cell<2>& cell = packed.cells[CODES_ROW + row % 8];
        cell = cell_of(row < 8 ? codes : bytes_of(cell) | codes << 4);
    }
    u8* bytes = (u8*)tail;
    __syncwarp();
    bytes[lane()] = largest;
    bytes[LANES + lane()] = bytes[2 * LANES + lane()] = 0;
    __syncwarp();
    int rank = first_escape(packed);
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
#pragma unroll 1
        for (u64 left = escapes_in(codes_of(packed, row)); left; left &= left - 1, rank++)
            if (rank < MAX_ESCAPES) bytes[LANES + rank] = exponents[row] >> (__ffsll(left) - 1);
    }
    __syncwarp();
    packed.cells[TAIL_ROW] = lane() < TAIL_BYTES / 8 ? tail[lane()] : Cell<2>{};
    return __shfl_sync(WARP, rank, LANES - 1) <= MAX_ESCAPES;
}

__device__ void unpack(const Packed& packed, Raw& raw, Cell<2>* tail) {
    const u8* bytes = (u8*)tail;
    __syncwarp();
    if (lane() < TAIL_BYTES / 8) tail[lane()] = packed.cells[TAIL_ROW];
    __syncwarp();
    const u64 largest = bytes[lane()] * ONES;
    int rank = first_escape(packed);
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        const u64 codes = codes_of(packed, row);
        // No byte borrows from its neighbour, even if a damaged code exceeds the largest exponent.
        u64 exponents = ((largest | 128 * ONES) - codes) ^ (~largest & 128 * ONES);
#pragma unroll 1
        for (u64 left = escapes_in(codes); left; left &= left - 1, rank++) {
            const u64 place = left & -left;
            const u64 escape = bytes[LANES + min(rank, MAX_ESCAPES - 1)];
            exponents = (exponents & ~(255 * place)) | escape * place;
        }
#pragma unroll
        for (int word = 0; word < 4; word++) {
            const u32 rotated = __byte_perm(packed.cells[row].words[word / 2],
                                            cell_of(exponents).words[word / 2],
                                            word % 2 ? 0x7362 : 0x5140);
            raw.cells[row].words[word] = (rotated >> 1 & 0x7FFF7FFF) | (rotated << 15 & 0x80008000);
        }
    }
}

// The kernels

template <bool TO_PAGES, bool IS_PACKED>
__device__ void copy_frames(const Job& job) {
    __shared__ Cell<2> tails[THREADS / LANES][TAIL_BYTES / 8];
    Cell<2>* tail = tails[threadIdx.x / LANES];
    Multiplier next_row, next_word;
    if (job.factors) next_row.load(job.factors->next_row), next_word.load(job.factors->next_word);
    // In a long copy a warp takes a span of frames at once, so that fewer reports contend.
    const i64 warps = (i64)gridDim.x * THREADS / LANES;
    const i64 frames_each = job.block_count * job.frame_count / warps;
    const i64 span = max(1ll, min(frames_each / MOST_SPAN, (i64)MOST_SPAN));
    const i64 spans = (job.frame_count + span - 1) / span;
    for (i64 item = ((i64)blockIdx.x * THREADS + threadIdx.x) / LANES;
         item < job.block_count * spans; item += warps) {
        const i64 b = item / spans;
        const int first = job.first_frame + (item - b * spans) * span;
        const int stop = min(first + span, job.first_frame + job.frame_count);
        const i64 block =
            job.block_addresses ? job.block_addresses[b] : job.first_block + b * job.block_pitch;
        const int odd_bits = (job.run_bits | block) & 15;
        u32 crc = 0;
        bool fits = true;
        for (int frame = first; frame < stop; frame++) {
            const i64 offset = (i64)frame * FRAME_BYTES;
            const int size = min(job.block_bytes - offset, (i64)FRAME_BYTES);
            const InPages pages = {
                job.runs + job.first_runs[frame], job.page_ids + b * job.pages_per_block, offset
            };
            Raw raw;
            u32 own = 0;
            if (!TO_PAGES) copy<false>(raw, pages, size, odd_bits);
            if (IS_PACKED) {
                Packed packed;
                const InBlock stored = {block + (i64)frame * PACKED_FRAME_BYTES};
                if (!TO_PAGES) fits &= pack(raw, size, packed, tail);
                copy<!TO_PAGES>(packed, stored, PACKED_FRAME_BYTES, odd_bits);
                if (job.factors) own = crc_of(packed, next_row, next_word);
                if (TO_PAGES) unpack(packed, raw, tail);
            } else {
                copy<!TO_PAGES>(raw, InBlock{block + offset}, size, odd_bits);
            }
            if (TO_PAGES) copy<true>(raw, pages, size, odd_bits);
            if (!job.factors) continue;
            if (!IS_PACKED) own = crc_of(raw, next_row, next_word);
            crc ^= multiply(own, job.factors->frame[frame]);
        }
        if (job.factors) crc = multiply(crc, job.factors->lane[lane()]);
        if (job.results) report(job, b, crc, stop - first, fits);
    }
}

#define KERNEL(name, ...)                                                           \
    extern "C" __global__ void __launch_bounds__(THREADS, 3) name(const Job job) { \
        copy_frames<__VA_ARGS__>(job);                                              \
    }
KERNEL(gather, false, false)
KERNEL(scatter, true, false)
KERNEL(gather_packed, false, true)
KERNEL(scatter_packed, true, true)
