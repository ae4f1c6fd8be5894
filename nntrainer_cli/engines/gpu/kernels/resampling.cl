/* Each of `count` pixels, between the axes `outer` and `inner`, stands for `factor` of a larger image. */

/* The nearer neighbour of a pixel in one phase, and its share. */
INLINE float neighbour_share(int pixel, int phase, int factor, int count, int *neighbour) {
    float offset = (phase + 0.5f) / factor - 0.5f;
    *neighbour = clamp(offset >= 0 ? pixel + 1 : pixel - 1, 0, count - 1);
    return fabs(offset);
}

ROUTINE(upsample) {
    int line = ITEM, minor = take_digit(&line, inner), phase = take_digit(&line, factor), pixel = take_digit(&line, count);
    if (line >= outer) return;
    const __global float *source = x + line * count * inner + minor;
    int neighbour;
    float share = neighbour_share(pixel, phase, factor, count, &neighbour), own = source[pixel * inner];
    y[ITEM] = linear && neighbour != pixel ? own + share * (source[neighbour * inner] - own) : own;
}

ROUTINE(gradient) {
    int line = ITEM, minor = take_digit(&line, inner), pixel = take_digit(&line, count);
    if (line >= outer) return;
    float sum = 0;
    for (int from = max(pixel - linear, 0); from <= min(pixel + linear, count - 1); from++)
        for (int phase = 0; phase < factor; phase++) {
            int neighbour;
            float share = linear * neighbour_share(from, phase, factor, count, &neighbour);
            float weight = (from == pixel ? 1 - share : 0) + (neighbour == pixel ? share : 0);
            if (weight) sum += weight * x[((line * count + from) * factor + phase) * inner + minor];
        }
    y[ITEM] = sum;
}
