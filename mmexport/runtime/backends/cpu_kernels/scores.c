// Scores: applies the repetition penalty to a head's logits, and finds what sampling needs of them.
#include <math.h>
#include <stdlib.h>

#include "operator.h"
#include "simd.h"

enum { RAW, PENALTIES, SLOTS, INPUTS };
enum { LOGITS, TOP_LOGITS, TOP_IDS, LOG_SUM_EXP, FINITE, OUTPUTS };

typedef struct {
    int64_t vocabulary, candidates;
    const float *raw, *penalties;
    const int32_t *slots;
    float *logits, *top_logits, *log_sum_exp;
    int32_t *top_ids;
    bool *finite;
} Work;

// Puts a token among the best so far, after any that it ties with.
static void insert(float *best, int32_t *ids, int64_t count, float logit, int32_t id) {
    int64_t place = count - 1;
    if (!(logit > best[place])) return;
    for (; place > 0 && logit > best[place - 1]; place--) {
        best[place] = best[place - 1];
        ids[place] = ids[place - 1];
    }
    best[place] = logit;
    ids[place] = id;
}

static void score_row(void *data, size_t row) {
    const Work *work = data;
    int64_t size = work->vocabulary, count = work->candidates;
    const float *raw = work->raw + row * size,
                *penalties = work->penalties + work->slots[row] * size;
    float *logits = work->logits + row * size, *best = work->top_logits + row * count;
    int32_t *ids = work->top_ids + row * count;
    for (int64_t place = 0; place < count; place++) best[place] = -INFINITY, ids[place] = place;
    Floats zeros = {0}, total = {0}; // NaN or infinity times 0 is NaN
    for (int64_t at = 0; at < size; at += LANES) {
        Floats x = load(raw + at, size - at), penalty = load(penalties + at, size - at);
        zeros += x * 0;
        x = where(x > 0, x / penalty, x * penalty);
        store(logits + at, x, size - at);
        if (!any_lane(x > best[count - 1])) continue;
        for (int64_t id = at; id < least(at + LANES, size); id++)
            insert(best, ids, count, logits[id], id);
    }
    for (int64_t at = 0; at < size; at += LANES) {
        Floats weights = power_of_two((load(logits + at, size - at) - best[0]) * LOG2_E);
        total += size - at < LANES ? where(first_lanes(size - at), weights, splat(0)) : weights;
    }
    work->log_sum_exp[row] = logf(sum_of(total)) + best[0];
    work->finite[row] = sum_of(zeros) == 0;
}

static void run(Call *call, void *kernel) {
    Tensor raw = input(call, RAW), penalties = input(call, PENALTIES), slots = input(call, SLOTS);
    Work work = {raw.width, *(int64_t *)kernel, raw.data, penalties.data, slots.data};
    bool fits = work.candidates > 0 && work.candidates <= raw.width && penalties.width == raw.width;
    fits = fits && slots.rank == 1 && slots.count == raw.rows;
    for (int64_t row = 0; fits && row < raw.rows; row++)
        fits = work.slots[row] >= 0 && work.slots[row] < penalties.rows;
    require(call, fits, "the logits do not fit their penalties");
    work.logits = output(call, LOGITS, &raw, raw.width);
    work.top_logits = output(call, TOP_LOGITS, &raw, work.candidates);
    work.top_ids = output(call, TOP_IDS, &raw, work.candidates);
    work.log_sum_exp = output(call, LOG_SUM_EXP, &slots, raw.rows);
    work.finite = output(call, FINITE, &slots, raw.rows);
    in_parallel(call, score_row, raw.rows, &work);
}

static void *create(Call *call) {
    int64_t *candidates = allocate(call, sizeof *candidates);
    if (candidates) *candidates = int_attribute(call, "candidates");
    return candidates;
}

const Operator SCORES = {
    "Scores",
    INPUTS,
    INPUTS,
    OUTPUTS,
    create,
    run,
    free,
    {[SLOTS] = INT32},
    {[TOP_IDS] = INT32, [FINITE] = BOOL},
};
