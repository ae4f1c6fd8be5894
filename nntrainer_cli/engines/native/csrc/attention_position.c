/* Positional encoding. Each pair of columns is turned by its own angle from row to row, in double precision, so
 * there is no table and there are few sines to take. */
#include "kernel.h"

enum { PAIRS = 32, COLUMNS = 2 * PAIRS }; /* of a task */

typedef struct {
    long planes, steps, width, plane_parts;
    const float *x;
    float *y;
} Sinusoids;

static void add_sinusoids_part(const void *arguments, long task, int worker) {
    const Sinusoids *a = arguments;
    const Range planes = share(a->planes, 1, task % a->plane_parts, a->plane_parts);
    const long first = task / a->plane_parts * COLUMNS, count = min(COLUMNS, a->width - first);
    double sines[PAIRS], cosines[PAIRS], turn_sines[PAIRS], turn_cosines[PAIRS];
    for (int j = 0; j < PAIRS; j++) {
        double angle = pow(10000, -(double)(first + 2 * j) / a->width);
        sines[j] = 0, cosines[j] = 1, turn_sines[j] = sin(angle), turn_cosines[j] = cos(angle);
    }
    for (long step = 0; step < a->steps; step++) {
        float row[COLUMNS];
        for (int j = 0; j < PAIRS; j++) {
            double sine = sines[j], cosine = cosines[j];
            row[2 * j] = sine, row[2 * j + 1] = cosine;
            sines[j] = sine * turn_cosines[j] + cosine * turn_sines[j];
            cosines[j] = cosine * turn_cosines[j] - sine * turn_sines[j];
        }
        for (long plane = planes.begin; plane < planes.end; plane++) {
            long at = (plane * a->steps + step) * a->width + first;
            EACH_VECTOR(i, left, count) store_part(a->y + at + i, load_part(a->x + at + i, left) + load(row + i), left);
        }
    }
}

BIND(add_sinusoids, Sinusoids) {
    POSITIVE(planes); POSITIVE(steps); POSITIVE(width);
    const long count = a->planes * a->steps * a->width;
    IN(x, count); OUT(y, count);
    a->plane_parts = min(ceil_div(a->planes, 4), tasks_for(a->planes * a->steps * COLUMNS / 4));
}
RUN(add_sinusoids, Sinusoids) { parallel(a->plane_parts * ceil_div(a->width, COLUMNS), add_sinusoids_part, a); }
