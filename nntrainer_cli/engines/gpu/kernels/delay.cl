/* A thread takes one unit of one sample through all the steps, so y may be h. It loads several before it stores. */
ROUTINE(delay) {
    if (ITEM >= samples * units) return;
    int stride = reverse ? -units : units, at = (ITEM / units * steps + (reverse ? steps - 1 : 0)) * units + ITEM % units;
    float held[9];
    held[8] = h0 ? h0[ITEM] : 0;
    for (int left = steps; left > 0; left -= 8, at += 8 * stride) {
        held[0] = held[8];
        UNROLL for (int i = 0; i < 8; i++) held[i + 1] = i < left ? h[at + i * stride] : 0;
        UNROLL for (int i = 0; i < 8; i++) if (i < left) y[at + i * stride] = held[i];
    }
}
