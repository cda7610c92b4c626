// Attention with its rotary embedding: causal over a KV cache, or else over a whole item.
//
// Each query has a lane of its own, and keys are taken in spans that start at fixed positions. So a
// token's result is the same to the bit in a prompt, alone, in a batch and among drafts.
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "operator.h"
#include "simd.h"

// The first three may be one tensor, at different offsets.
enum { QUERY, KEY, VALUE, COS, SIN, PAST_KEY, PAST_VALUE, PAST_LENGTHS, INPUTS };

enum {
    SPAN = 96,      // keys whose softmax is taken together
    MOST_DIM = 512, // a task's buffers are on its stack
    MOST_HEADS = 1 << 16,
    STORED_ROWS = 32, // in one task
    JOINED_SPANS = 64 // in one task
};

typedef struct {
    int64_t heads, kv_heads, dim, offsets[3];
    bool interleaved;
} Attention;

typedef struct {
    Attention form;
    const float *sources[3], *cos, *sin;
    int64_t steps[3], pairs;
    int64_t batch, tokens, context;
    const int32_t *past_lengths; // NULL without a cache
    float *keys, *values, *y;    // keys and values are [batch, kv heads, context, dim]
    int width;                   // of a tile of queries, in vectors
    int64_t tiles;               // for each KV head
    int64_t spans, joined_heads;
    Floats *partials;
} Work;

// The queries that one KV head serves are numbered by token, and then by head.
typedef struct {
    int64_t item, kv_head, first, count;
    int64_t keys; // that the last of them sees
} Tile;

// A softmax so far, for each query: its greatest score, its sum of weights, and `dim` sums of
// values.
enum { PEAK, TOTAL, SUMS };

static int64_t partial_size(const Work *work) { return (SUMS + work->form.dim) * work->width; }
static int64_t group_of(const Work *work) { return work->form.heads / work->form.kv_heads; }

static void rotated(const Work *work, int part, int64_t row, int64_t head, float *restrict y) {
    int64_t dim = work->form.dim, pairs = part == VALUE ? 0 : work->pairs;
    const float *x = work->sources[part] + row * work->steps[part] + head * dim;
    memcpy(y + 2 * pairs, x + 2 * pairs, (dim - 2 * pairs) * sizeof *x);
    if (!pairs) return;
    const float *cos = work->cos + row * pairs, *sin = work->sin + row * pairs;
    for (int64_t at = 0; work->form.interleaved && at < pairs; at++) {
        y[2 * at] = x[2 * at] * cos[at] - x[2 * at + 1] * sin[at];
        y[2 * at + 1] = x[2 * at + 1] * cos[at] + x[2 * at] * sin[at];
    }
    for (int64_t at = 0; !work->form.interleaved && at < pairs; at += LANES) {
        int64_t left = pairs - at;
        Floats first = load(x + at, left), second = load(x + pairs + at, left);
        Floats own_cos = load(cos + at, left), own_sin = load(sin + at, left);
        store(y + at, first * own_cos - second * own_sin, left);
        store(y + pairs + at, second * own_cos + first * own_sin, left);
    }
}

static int64_t past_of(const Work *work, int64_t item) {
    return work->past_lengths ? work->past_lengths[item] : 0;
}

static int64_t place_of(const Work *work, int64_t item, int64_t kv_head, int64_t position) {
    return ((item * work->form.kv_heads + kv_head) * work->context + position) * work->form.dim;
}

static void store_rows(void *data, size_t task) {
    const Work *work = data;
    int64_t first = task * STORED_ROWS,
            end = least(first + STORED_ROWS, work->batch * work->tokens);
    for (int64_t row = first; row < end; row++)
        for (int64_t head = 0; head < work->form.kv_heads; head++) {
            int64_t item = row / work->tokens;
            int64_t at = place_of(work, item, head, past_of(work, item) + row % work->tokens);
            rotated(work, KEY, row, head, work->keys + at);
            rotated(work, VALUE, row, head, work->values + at);
        }
}

static int64_t keys_seen(const Work *work, int64_t item, int64_t query) {
    return work->past_lengths ? past_of(work, item) + query / group_of(work) + 1 : work->tokens;
}

static Tile tile_at(const Work *work, int64_t index) {
    int64_t head = index / work->tiles, size = work->width * LANES;
    Tile tile = {head / work->form.kv_heads, head % work->form.kv_heads,
                 index % work->tiles * size};
    tile.count = least(size, work->tokens * group_of(work) - tile.first);
    tile.keys = keys_seen(work, tile.item, tile.first + tile.count - 1);
    return tile;
}

// Fills [dim, width] with a tile's queries, and `seen` with how many keys each of them sees.
static void gather_queries(const Work *work, Tile tile, Floats *queries, Ints seen[2]) {
    int64_t dim = work->form.dim, group = group_of(work);
    float own[dim], factor = LOG2_E / sqrtf(dim);
    memset(queries, 0, dim * work->width * sizeof *queries);
    seen[0] = seen[1] = splat_int(tile.keys);
    for (int64_t lane = 0; lane < tile.count; lane++) {
        int64_t query = tile.first + lane, row = tile.item * work->tokens + query / group;
        rotated(work, QUERY, row, tile.kv_head * group + query % group, own);
        float *column = (float *)queries + lane;
        for (int64_t at = 0; at < dim; at++) column[at * work->width * LANES] = own[at] * factor;
        seen[lane / LANES][lane % LANES] = keys_seen(work, tile.item, query);
    }
}

static void multiply_tile(int rows, int width, Strided a, const Floats *b, int64_t count,
                          Floats *y) {
    if (width == 1) {
        WITH_ROWS(rows, FLOAT_TILE, float_tile, 1, a, b, count, 0, FROM_ZERO, y);
    } else {
        WITH_ROWS(rows, FLOAT_TILE, float_tile, 2, a, b, count, 0, FROM_ZERO, y);
    }
}

// In a decode step, keys and values come from memory. Each is asked for while the other is in use.
static void prefetch_floats(const Work *work, const float *first, int64_t count) {
    for (int64_t at = 0; work->tiles == 1 && at < count; at += LANES) prefetch(first + at, 0, 1);
}

static void attend_to_span(const Work *work, Tile tile, const Floats *queries, const Ints seen[2],
                           int64_t first, Floats *partial) {
    int64_t dim = work->form.dim, count = least(SPAN, tile.keys - first), width = work->width;
    int64_t place = place_of(work, tile.item, tile.kv_head, first);
    const float *keys = work->keys + place, *values = work->values + place;
    Floats scores[2 * SPAN];
    for (int64_t key = 0; key < count; key += FLOAT_TILE) {
        prefetch_floats(work, values + key * dim, FLOAT_TILE * dim);
        Strided rows = {keys + key * dim, dim, 1};
        multiply_tile(least(FLOAT_TILE, count - key), width, rows, queries, dim,
                      scores + key * width);
    }
    int64_t seen_by_all = least(most(keys_seen(work, tile.item, tile.first) - first, 0), count);
    for (int v = 0; v < width; v++) {
        Floats *own = scores + v, peak = splat(-FLT_MAX), total = {0};
        for (int64_t key = seen_by_all; key < count; key++)
            own[key * width] =
                where(splat_int(first + key) < seen[v], own[key * width], splat(-INFINITY));
        for (int64_t key = 0; key < count; key++) peak = greater(own[key * width], peak);
        for (int64_t key = 0; key < count; key++)
            total += own[key * width] = power_of_two(own[key * width] - peak);
        partial[PEAK * width + v] = peak;
        partial[TOTAL * width + v] = total;
    }
    for (int64_t at = 0; at < dim; at += FLOAT_TILE) {
        if (first + SPAN < tile.keys)
            prefetch_floats(work, keys + SPAN * (dim + at), SPAN * FLOAT_TILE);
        Strided columns = {values + at, 1, dim};
        Floats *sums = partial + (SUMS + at) * width;
        multiply_tile(least(FLOAT_TILE, dim - at), width, columns, scores, seen_by_all, sums);
    }
    // A weight of 0 would not hide a later token's value if that is infinite.
    for (int64_t key = seen_by_all; key < count; key++)
        for (int v = 0; v < width; v++) {
            Ints is_seen = splat_int(first + key) < seen[v];
            Floats weight = scores[key * width + v], *sum = partial + SUMS * width + v;
            for (int64_t at = 0; at < dim; at++, sum += width)
                *sum = where(is_seen, fused(splat(values[key * dim + at]), weight, *sum), *sum);
        }
}

// A span that a query does not see leaves that query's lane as it was.
static void join(const Work *work, Floats *whole, const Floats *next) {
    int64_t width = work->width, size = partial_size(work);
    for (int v = 0; v < width; v++) {
        Floats peak = greater(whole[v], next[v]);
        Floats ours = power_of_two(whole[v] - peak), theirs = power_of_two(next[v] - peak);
        whole[v] = peak;
        for (int64_t at = TOTAL * width + v; at < size; at += width)
            whole[at] = fused(next[at], theirs, whole[at] * ours);
    }
}

static void write_results(const Work *work, Tile tile, Floats *whole) {
    int64_t dim = work->form.dim, width = work->width, group = group_of(work);
    for (int v = 0; v < width; v++) {
        Floats factor = 1 / whole[TOTAL * width + v];
        for (int64_t at = SUMS; at < SUMS + dim; at++) whole[at * width + v] *= factor;
    }
    for (int64_t lane = 0; lane < tile.count; lane++) {
        int64_t query = tile.first + lane, row = tile.item * work->tokens + query / group;
        float *y = work->y + (row * work->form.heads + tile.kv_head * group + query % group) * dim;
        const float *column = (float *)(whole + SUMS * width) + lane;
        for (int64_t at = 0; at < dim; at++) y[at] = column[at * width * LANES];
    }
}

static void attend_to_all(void *data, size_t task) {
    const Work *work = data;
    Tile tile = tile_at(work, task);
    Floats queries[work->form.dim * work->width], whole[partial_size(work)],
        next[partial_size(work)];
    Ints seen[2];
    gather_queries(work, tile, queries, seen);
    attend_to_span(work, tile, queries, seen, 0, whole);
    for (int64_t first = SPAN; first < tile.keys; first += SPAN) {
        attend_to_span(work, tile, queries, seen, first, next);
        join(work, whole, next);
    }
    write_results(work, tile, whole);
}

// A decode step has too few tiles for the threads. So each span is a task, and they are joined
// after.
static void attend_to_one(void *data, size_t task) {
    const Work *work = data;
    Tile tile = tile_at(work, task / work->spans);
    int64_t first = task % work->spans * SPAN;
    if (first >= tile.keys) return;
    const float *keys = work->keys + place_of(work, tile.item, tile.kv_head, first);
    prefetch_floats(work, keys, least(SPAN, tile.keys - first) * work->form.dim);
    Floats queries[work->form.dim * work->width];
    Ints seen[2];
    gather_queries(work, tile, queries, seen);
    attend_to_span(work, tile, queries, seen, first, work->partials + task * partial_size(work));
}

static void join_spans(void *data, size_t task) {
    const Work *work = data;
    int64_t first = task * work->joined_heads, size = partial_size(work);
    int64_t end = least(first + work->joined_heads, work->batch * work->form.kv_heads);
    for (int64_t index = first; index < end; index++) {
        Tile tile = tile_at(work, index);
        Floats *whole = work->partials + index * work->spans * size;
        for (int64_t span = 1; span * SPAN < tile.keys; span++)
            join(work, whole, whole + span * size);
        write_results(work, tile, whole);
    }
}

static void read_rows(Call *call, Work *work) {
    const Attention *form = &work->form;
    for (int part = QUERY; part <= VALUE; part++) {
        Tensor own = input(call, part);
        if (part == QUERY) work->batch = own.shape[0], work->tokens = own.shape[1];
        int64_t offset = form->offsets[part], heads = part == QUERY ? form->heads : form->kv_heads;
        bool fits = own.rank == 3 && own.shape[0] == work->batch && own.shape[1] == work->tokens;
        fits = fits && offset >= 0 && offset <= own.width - heads * form->dim;
        if (!require(call, fits, "queries, keys and values do not fit the heads")) return;
        work->sources[part] = (float *)own.data + offset;
        work->steps[part] = own.width;
        if (part == QUERY) work->y = output(call, 0, &own, heads * form->dim);
    }
    Tensor cos = input(call, COS), sin = input(call, SIN);
    work->cos = cos.data, work->sin = sin.data, work->pairs = cos.width;
    int64_t count = work->batch * work->tokens * cos.width;
    bool fits = cos.count == count && sin.count == count && 2 * cos.width <= form->dim;
    require(call, fits, "the rotary tables do not fit the tokens");
}

// One half of the cache. Its output is bound to its input, so there is nothing to copy.
static float *cache_half(Call *call, Work *work, int index) {
    Tensor past = input(call, index);
    if (index == PAST_KEY) work->context = past.shape[2];
    int64_t shape[] = {work->batch, work->form.kv_heads, work->context, work->form.dim};
    require(call, past.rank == 4 && !memcmp(past.shape, shape, sizeof shape),
            "the cache does not fit");
    float *present = output(call, 1 + index - PAST_KEY, &past, past.width);
    if (present && present != past.data) memcpy(present, past.data, past.count * sizeof *present);
    return present;
}

static void run(Call *call, void *kernel) {
    Work work = {.form = *(const Attention *)kernel};
    read_rows(call, &work);
    if (call->failure || !work.batch || !work.tokens) return;
    Tensor lengths = input(call, PAST_LENGTHS);
    int64_t heads = work.batch * work.form.kv_heads, longest = 0;
    float *scratch = NULL;
    if ((work.past_lengths = lengths.data)) {
        work.keys = cache_half(call, &work, PAST_KEY);
        work.values = cache_half(call, &work, PAST_VALUE);
        require(call, lengths.count == work.batch, "each sequence needs one length");
        for (int64_t item = 0; !call->failure && item < work.batch; item++) {
            longest = most(longest, past_of(&work, item) + work.tokens);
            require(call, past_of(&work, item) >= 0 && longest <= work.context,
                    "the cache is full");
        }
    } else { // a head's keys are read many times, so they are worth putting side by side
        work.context = work.tokens;
        int64_t half = heads * work.tokens * work.form.dim;
        work.keys = scratch = allocate(call, 2 * half * sizeof *scratch);
        work.values = scratch + half;
    }
    in_parallel(call, store_rows, parts_of(work.batch * work.tokens, STORED_ROWS), &work);

    int64_t queries = work.tokens * group_of(&work);
    work.width = queries > LANES ? 2 : 1;
    work.tiles = parts_of(queries, work.width * LANES);
    work.spans = parts_of(longest, SPAN);
    if (work.tiles == 1 && work.spans > 1) {
        work.partials = allocate(call, heads * work.spans * partial_size(&work) * sizeof(Floats));
        work.joined_heads = parts_of(JOINED_SPANS, work.spans);
        in_parallel(call, attend_to_one, heads * work.spans, &work);
        in_parallel(call, join_spans, parts_of(heads, work.joined_heads), &work);
    } else {
        in_parallel(call, attend_to_all, heads * work.tiles, &work);
    }
    free(work.partials);
    free(scratch);
}

static void *create(Call *call) {
    Attention *form = allocate(call, sizeof *form);
    if (!form) return NULL;
    *form = (Attention){
        .heads = int_attribute(call, "heads"),
        .kv_heads = int_attribute(call, "kv_heads"),
        .dim = int_attribute(call, "dim"),
        .offsets = {int_attribute(call, "query_at"), int_attribute(call, "key_at"),
                    int_attribute(call, "value_at")},
        .interleaved = int_attribute(call, "interleaved"),
    };
    bool fits =
        form->dim > 0 && form->dim <= MOST_DIM && form->heads > 0 && form->heads <= MOST_HEADS;
    require(call, fits && form->kv_heads > 0 && form->heads % form->kv_heads == 0, "bad heads");
    return form;
}

const Operator ATTENTION = {"Attention", 3, INPUTS, 3, create, run, free, {[PAST_LENGTHS] = INT32}};
