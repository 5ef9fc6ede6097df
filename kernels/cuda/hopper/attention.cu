// Flash attention for Hopper. One thread has tiles copied while warp groups of 64 queries multiply. A group weighs one
// tile's scores while the last tile's values are mixed, and the groups take turns at the tensor cores.
#include "kernels/cuda/hopper/tile.cuh"
#include "kernels/cuda/softmax.cuh"

// For heads of up to SIZE values. The tiles are as large as the registers allow.
template <int SIZE> struct GroupTiles {
    static constexpr int GROUPS = SIZE == 64 ? 3 : 2, ROWS = GROUPS * GROUP_ROWS, KEYS = SIZE <= 128 ? 128 : 64;
    static constexpr int THREADS = (1 + GROUPS) * GROUP, LOADER_REGISTERS = GROUPS == 2 ? 40 : 32,
                         REGISTERS = GROUPS == 2 ? 232 : 160;
    using Cached = Queue<Strips<KEYS, SIZE>>;
    enum { OF_KEYS, OF_VALUES, SIDES };

    Strips<ROWS, SIZE> queries;
    Strips<KEYS, SIZE> cached[SIDES][Cached::SLOTS];
    Barrier queries_landed, filled[SIDES][Cached::SLOTS], emptied[SIDES][Cached::SLOTS];

    __device__ Cached queue(int side) {
        return {cached[side], filled[side], emptied[side]};
    }

    __device__ void init() {
        barrier_init(queries_landed, 1);
        for (int side = 0; side < SIDES; side++)
            for (int slot = 0; slot < Cached::SLOTS; slot++) {
                barrier_init(filled[side][slot], 1);
                barrier_init(emptied[side][slot], GROUPS * GROUP_WARPS);
            }
    }
};

struct Maps {
    CUtensorMap queries, cached[2][2]; // [side][recent]
};

// A block's tiles of keys: the recent band's, then the older one's, each from its newest.
template <int KEYS> struct Itinerary {
    const Attention &call;
    const QueryBlock &block;
    int recent_count, count;

    __device__ Itinerary(const Attention &call, const QueryBlock &block) : call(call), block(block) {
        recent_count = ((int)Band(call, block, true).keys.rows + KEYS - 1) / KEYS;
        count = recent_count + ((int)Band(call, block, false).keys.rows + KEYS - 1) / KEYS;
    }
    __device__ Band band(int tile) const {
        return {call, block, tile < recent_count};
    }
    // Among its band's rows.
    __device__ int first_key(int tile) const {
        return (int)band(tile).keys.rows - (tile + 1 - (tile < recent_count ? 0 : recent_count)) * KEYS;
    }
};

template <int SIZE>
static __device__ __forceinline__ void load_tiles(GroupTiles<SIZE> &tiles, const Maps &maps, const Attention &call) {
    QueryBlock block(call, tiles.ROWS);
    Itinerary<GroupTiles<SIZE>::KEYS> route(call, block);
    auto put = [&](int side, int tile) {
        tiles.queue(side).put(tile, maps.cached[side][tile < route.recent_count], block.kv_head,
                              block.position - route.band(tile).lead + route.first_key(tile));
    };
    tiles.queries.load(maps.queries, block.head, block.first_row, tiles.queries_landed);
    NOT_UNROLLED
    for (int tile = 0; tile <= route.count; tile++) {
        if (tile < route.count)
            put(tiles.OF_KEYS, tile);
        if (tile > 0)
            put(tiles.OF_VALUES, tile - 1);
    }
}

template <NumberType TYPE, int SIZE>
static __device__ __forceinline__ void attend(GroupTiles<SIZE> &tiles, const Attention &call, int group) {
    constexpr int KEYS = GroupTiles<SIZE>::KEYS, GROUPS = GroupTiles<SIZE>::GROUPS;
    QueryBlock block(call, tiles.ROWS);
    Itinerary<KEYS> route(call, block);
    auto keys = tiles.queue(tiles.OF_KEYS), values = tiles.queue(tiles.OF_VALUES);
    int warp_row = threadIdx.x / WARP * 16 - GROUP_ROWS;
    Softmax<16, SIZE> softmax;
    Sums<16, KEYS> scores;
    uint32_t weights[KEYS / 16][4];

    auto wait_for_turn = [&] { numbered_wait(1 + group, 2 * GROUP); };
    auto pass_turn = [&] { numbered_pass(1 + (group + 1) % GROUPS, 2 * GROUP); };
    auto weigh = [&](int tile) {
        pin(scores.pieces);
        keys.give_back(tile);
        mask(scores, route.band(tile), warp_row, route.first_key(tile));
        softmax.weigh(scores, call.scale * LOG2_E);
    };
    auto wait_for_mix = [&] {
        products_wait<0>();
        pin(softmax.mixed.pieces);
        pin(weights);
    };
    auto round_weights = [&] {
        UNROLLED
        for (int k = 0; k < KEYS; k += 16)
            scores.template as_operand<TYPE>(weights[k / 16], 0, k);
    };

    if (group == GROUPS - 1)
        pass_turn();
    barrier_wait(tiles.queries_landed, 0);
    group_multiply_transposed<TYPE>(scores, tiles.queries, group * GROUP_ROWS, keys.take(0));
    products_wait<0>();
    weigh(0);
    round_weights();
    NOT_UNROLLED
    for (int tile = 1; tile < route.count; tile++) {
        const auto &tile_keys = keys.take(tile);
        wait_for_turn();
        group_multiply_transposed<TYPE>(scores, tiles.queries, group * GROUP_ROWS, tile_keys);
        group_multiply<TYPE>(softmax.mixed, weights, values.take(tile - 1));
        pass_turn();
        products_wait<1>();
        weigh(tile);
        barrier_wait(tiles.queries_landed, 0); // returns at once, but keeps ptxas from waiting before it weighs
        wait_for_mix();
        values.give_back(tile - 1);
        round_weights();
        softmax.rescale();
    }
    group_multiply<TYPE>(softmax.mixed, weights, values.take(route.count - 1));
    if (group == 0)
        wait_for_turn(); // so that no barrier is left half full
    wait_for_mix();

    softmax.finish(call, block, warp_row);
    Matrix out = block.part(call, call.out);
    UNROLLED
    for (int i = 0; i < softmax.mixed.OWN_ROWS; i++) {
        int row = warp_row + softmax.mixed.row(i);
        UNROLLED
        for (int j = 0; j < softmax.mixed.OWN_COLS; j += 2)
            if (row < block.rows && softmax.mixed.col(j) < call.head_size)
                *(uint32_t *)((uint16_t *)out.data + row * out.stride + softmax.mixed.col(j)) =
                    round_pair<TYPE>(softmax.mixed.at(i, j), softmax.mixed.at(i, j + 1));
    }
}

template <NumberType TYPE, int SIZE>
static __global__ void __launch_bounds__(GroupTiles<SIZE>::THREADS, 1)
    hopper_attention_kernel(const __grid_constant__ Maps maps, Attention call) {
    char *shared = shared_memory<char>();
    auto &tiles = *reinterpret_cast<GroupTiles<SIZE> *>(shared + -shared_address(shared) % PATTERN_BYTES);
    if (threadIdx.x == 0)
        tiles.init();
    __syncthreads();
    // Through a shuffle, the compiler knows that the whole warp has one value.
    int group = __shfl_sync(0xFFFFFFFF, (int)threadIdx.x / GROUP, 0) - 1;
    if (group < 0) {
        set_registers<GroupTiles<SIZE>::LOADER_REGISTERS, false>();
        if (threadIdx.x == 0)
            load_tiles(tiles, maps, call);
    } else {
        set_registers<GroupTiles<SIZE>::REGISTERS, true>();
        attend<TYPE>(tiles, call, group);
    }
}

template <int SIZE> static void launch_hopper_attention(Gpu &gpu, const Attention &call) {
    using Tiles = GroupTiles<SIZE>;
    Maps maps = {map_heads(gpu, call.queries, call.head_size, Tiles::ROWS), {}};
    const Matrix cached[][2] = {{call.keys, call.recent_keys}, {call.values, call.recent_values}};
    for (int side = 0; side < Tiles::SIDES; side++)
        for (int recent = 0; recent <= (call.recent > 0); recent++)
            maps.cached[side][recent] = map_heads(gpu, cached[side][recent], call.head_size, Tiles::KEYS);
    auto attention = call.queries.type == TYPE_F16 ? hopper_attention_kernel<TYPE_F16, SIZE>
                                                   : hopper_attention_kernel<TYPE_BF16, SIZE>;
    if (!gpu.failure[0])
        LAUNCH(gpu, attention, QueryBlock::grid(call, Tiles::ROWS, Tiles::THREADS, sizeof(Tiles) + PATTERN_BYTES), maps,
               call);
}

void gpu_attention_hopper(Gpu &gpu, const Attention &call) {
    static constexpr std::array by_strips = {launch_hopper_attention<64>, launch_hopper_attention<128>,
                                             launch_hopper_attention<192>, launch_hopper_attention<256>};
    if (call.queries.rows > 0)
        by_strips[(call.head_size - 1) / STRIP](gpu, call);
}
