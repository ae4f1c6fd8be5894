/* `LogMel`, with a group for each frame. Its transform of SIZE points is done in local memory, by halving. */
ROUTINE(log_mel) {
    LOCAL_ARRAY float2 points[SIZE];
    int row = GROUP, frame = take_digit(&row, frames);
    for (int i = THREAD; i < SIZE; i += THREADS) {
        int place = i - (SIZE - window_length) / 2, reversed = 0;
        for (int bit = 1; bit < SIZE; bit *= 2) reversed = 2 * reversed + (i & bit ? 1 : 0);
        float root = place >= 0 && place < window_length ? sinpi((float)place / window_length) : 0;
        points[reversed] = make_float2(root * root * x[row * samples + frame * hop + i], 0);
    }
    LOCAL_BARRIER();
    int gap = 1;
    do {
        for (int pair = THREAD; pair < SIZE / 2; pair += THREADS) {
            int phase = pair & (gap - 1), at = 2 * pair - phase;
            float cosine = cospi((float)phase / gap), sine = sinpi((float)phase / gap);
            float2 even = points[at], odd = points[at + gap];
            odd = make_float2(cosine * odd.x + sine * odd.y, cosine * odd.y - sine * odd.x);
            points[at] = even + odd, points[at + gap] = even - odd;
        }
        LOCAL_BARRIER();
    } while ((gap *= 2) < SIZE);
    for (int band = THREAD; band < bands; band += THREADS) {
        float3 edges = corner * expm1(low + spacing * (band + make_float3(0, 1, 2)));
        float energy = 0;
        for (int bin = (int)edges.x + 1; bin < edges.z && bin <= SIZE / 2; bin++) {
            float weight = bin < edges.y ? (bin - edges.x) / (edges.y - edges.x) : (edges.z - bin) / (edges.z - edges.y);
            energy += weight * dot(points[bin], points[bin]);
        }
        y[GROUP * bands + band] = log(energy + epsilon);
    }
}
