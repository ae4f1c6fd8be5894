/* Work along the rows of a matrix, with a subgroup of threads for each. A subgroup past the last row has no columns. */

#define OWN_ROW                                         \
    LOCAL_ARRAY float shared[THREADS];                      \
    const int row = SUBGROUP_ROW, columns = row < rows ? width : 0, at = row < rows ? row * width : 0

/* If LOGARITHM, the largest terms are counted apart from the sum, in which they would swallow the small ones. */
ROUTINE(softmax) {
    OWN_ROW;
    float peak = -INFINITY, total = 0, peaks = 0;
    EACH_COLUMN(i, columns) peak = fmax(peak, x[at + i]);
    peak = subgroup_peak(peak, subgroup_size, shared);
    EACH_COLUMN(i, columns) {
        float below = x[at + i] - peak;
        if (LOGARITHM && below == 0) peaks++;
        else total += exp(below);
    }
    total = subgroup_sum(total, subgroup_size, shared);
    if (LOGARITHM) total = log1p(total + (subgroup_sum(peaks, subgroup_size, shared) - 1));
    EACH_COLUMN(i, columns) y[at + i] = LOGARITHM ? x[at + i] - peak - total : exp(x[at + i] - peak) / total;
}

ROUTINE(softmax_gradient) {
    OWN_ROW;
    float total = 0;
    EACH_COLUMN(i, columns) total += LOGARITHM ? dy[at + i] : dy[at + i] * y[at + i];
    total = subgroup_sum(total, subgroup_size, shared);
    EACH_COLUMN(i, columns) dx[at + i] = LOGARITHM ? dy[at + i] - exp(y[at + i]) * total : y[at + i] * (dy[at + i] - total);
}

/* Of scores that have their mask added. A row that sees nothing becomes zeros. */
ROUTINE(attention_weights) {
    OWN_ROW;
    int visible = causal ? min(row % queries + 1, columns) : columns;
    float peak = -INFINITY, total = 0;
    EACH_COLUMN(i, visible) peak = fmax(peak, x[at + i]);
    peak = subgroup_peak(peak, subgroup_size, shared);
    peak = peak == -INFINITY ? 0 : peak;
    EACH_COLUMN(i, visible) total += exp(x[at + i] - peak);
    total = subgroup_sum(total, subgroup_size, shared);
    EACH_COLUMN(i, columns) y[at + i] = i < visible && total != 0 ? exp(x[at + i] - peak) / total : 0;
}

ROUTINE(layer_norm) {
    OWN_ROW;
    float mean = 0, squares = 0;
    if (CENTRED) {
        EACH_COLUMN(i, columns) mean += x[at + i];
        mean = subgroup_sum(mean, subgroup_size, shared) / width;
    }
    EACH_COLUMN(i, columns) squares += (x[at + i] - mean) * (x[at + i] - mean);
    float factor = rsqrt(subgroup_sum(squares, subgroup_size, shared) / width + epsilon);
    EACH_COLUMN(i, columns) y[at + i] = (x[at + i] - mean) * factor * (gamma ? gamma[i] : 1) + (beta ? beta[i] : 0);
    if (columns && IS_SUBGROUP_LEADER) moments[2 * row] = mean, moments[2 * row + 1] = factor;
}

ROUTINE(layer_norm_gradient) {
    OWN_ROW;
    float mean = columns ? moments[2 * row] : 0, factor = columns ? moments[2 * row + 1] : 0, level = 0, tilt = 0;
    EACH_COLUMN(i, columns) {
        float g = dy[at + i] * (gamma ? gamma[i] : 1);
        level += g, tilt += g * (x[at + i] - mean) * factor;
    }
    level = CENTRED ? subgroup_sum(level, subgroup_size, shared) / width : 0;
    tilt = subgroup_sum(tilt, subgroup_size, shared) / width;
    EACH_COLUMN(i, columns) dx[at + i] = factor * (dy[at + i] * (gamma ? gamma[i] : 1) - level - (x[at + i] - mean) * factor * tilt);
}

ROUTINE(unit_length) {
    OWN_ROW;
    float squares = 0;
    EACH_COLUMN(i, columns) squares += x[at + i] * x[at + i];
    float norm = sqrt(subgroup_sum(squares, subgroup_size, shared));
    EACH_COLUMN(i, columns) y[at + i] = x[at + i] / (norm + epsilon != 0 ? norm + epsilon : 1);
    if (columns && IS_SUBGROUP_LEADER) norms[row] = norm;
}

ROUTINE(unit_length_gradient) {
    OWN_ROW;
    float norm = columns ? norms[row] : 0, along = 0;
    EACH_COLUMN(i, columns) along += dy[at + i] * y[at + i];
    along = subgroup_sum(along, subgroup_size, shared) / (norm != 0 ? norm : 1);
    EACH_COLUMN(i, columns) dx[at + i] = dy[at + i] / (norm + epsilon != 0 ? norm + epsilon : 1) - y[at + i] * along;
}

ROUTINE(maximum) {
    OWN_ROW;
    float peak = -INFINITY, spoiled = 0;
    EACH_COLUMN(i, columns) peak = fmax(peak, x[at + i]), spoiled += isnan(x[at + i]);
    peak = subgroup_peak(peak, subgroup_size, shared);
    spoiled = subgroup_sum(spoiled, subgroup_size, shared);
    if (columns && IS_SUBGROUP_LEADER) y[row] = spoiled > 0 ? NAN : peak;
}

/* Equal maxima share the gradient. */
ROUTINE(maximum_gradient) {
    OWN_ROW;
    float ties = 0;
    EACH_COLUMN(i, columns) ties += x[at + i] == y[row];
    ties = subgroup_sum(ties, subgroup_size, shared);
    EACH_COLUMN(i, columns) dx[at + i] = (x[at + i] == y[row]) * (dy[row] / ties);
}

/* A row is a pair of a sample and a class. */
ROUTINE(centroid_scores) {
    OWN_ROW;
    float squares = 0;
    EACH_COLUMN(i, columns) {
        float difference = x[row / classes * width + i] - centroids[row % classes * width + i];
        squares += difference * difference;
    }
    squares = subgroup_sum(squares, subgroup_size, shared);
    if (columns && IS_SUBGROUP_LEADER) y[row] = seen[row % classes] != 0 ? -sqrt(squares) : -FLT_MAX;
}
