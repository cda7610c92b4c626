// CosSin. ONNX Runtime's Cos and Sin round the last few values of a tensor in another way.
#include <math.h>

#include "operator.h"

static void run(Call *call, void *kernel) {
    Tensor angles = input(call, 0);
    float *cos = output(call, 0, &angles, angles.width),
          *sin = output(call, 1, &angles, angles.width);
    for (int64_t at = 0; !call->failure && at < angles.count; at++) {
        float angle = ((float *)angles.data)[at];
        cos[at] = cosf(angle);
        sin[at] = sinf(angle);
    }
}

const Operator COS_SIN = {"CosSin", 1, 1, 2, NULL, run, NULL};
