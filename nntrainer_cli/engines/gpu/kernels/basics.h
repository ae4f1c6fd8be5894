/* What every routine has. source.py says how a launch's arguments reach the body of a ROUTINE. */

#define UNROLL _Pragma("unroll")
#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)

#define THREAD ((int)get_local_id(0))
#define GROUP ((int)get_group_id(0))
#define ITEM ((int)get_global_id(0))
/* A loop that holds a barrier is a do-while. If it might not run at all, PoCL copies all the code that follows it, and
 * takes minutes to build a routine with several such loops. */
#define LOCAL_BARRIER() barrier(CLK_LOCAL_MEM_FENCE)

INLINE int divide_up(int count, int size) { return (count + size - 1) / size; }

/* Takes the lowest digit off a mixed-radix number. */
INLINE int take_digit(int *number, int radix) {
    int digit = (uint)*number % (uint)radix;
    *number = (uint)*number / (uint)radix;
    return digit;
}

/* Four neighbours, of which the first `count` exist. If `whole`, all do, at a multiple of 16 bytes. */
INLINE float4 load_vec4(const __global float *p, int count, bool whole) {
    if (whole) return *(const __global float4 *)p;
    return make_float4(count > 0 ? p[0] : 0, count > 1 ? p[1] : 0, count > 2 ? p[2] : 0, count > 3 ? p[3] : 0);
}

INLINE void store_vec4(__global float *p, int count, bool whole, float4 values) {
    if (whole) {
        *(__global float4 *)p = values;
        return;
    }
    if (count > 0) p[0] = values.x;
    if (count > 1) p[1] = values.y;
    if (count > 2) p[2] = values.z;
    if (count > 3) p[3] = values.w;
}

#define EACH_OF_FOUR(f, v) make_float4(f((v).x), f((v).y), f((v).z), f((v).w))
#define LOCAL_VEC4(p) (*(__local float4 *)(p))

/* Keeps a NaN, which fmax does not. */
INLINE float rectified(float x) { return x < 0 ? 0 : x; }

/* A subgroup is `size` neighbouring threads, a power of two. Every thread of the group must make these calls, and each
 * gets its subgroup's result. `shared` has a value for each thread. The order of the terms is fixed. */
#define SUBGROUP_REDUCTION(name, Type, combined)                       \
    INLINE Type name(Type value, int size, __local Type *shared) {     \
        LOCAL_BARRIER();                                               \
        shared[THREAD] = value;                                        \
        LOCAL_BARRIER();                                               \
        int gap = size / 2;                                            \
        do {                                                           \
            if ((THREAD & (size - 1)) < gap) {                         \
                Type a = shared[THREAD], b = shared[THREAD + gap];     \
                shared[THREAD] = combined;                             \
            }                                                          \
            LOCAL_BARRIER();                                           \
        } while (gap /= 2);                                            \
        return shared[THREAD & -size];                                 \
    }
SUBGROUP_REDUCTION(subgroup_sum, float, a + b)
SUBGROUP_REDUCTION(subgroup_peak, float, fmax(a, b))

/* In a routine that gives each row `subgroup_size` threads: its row, and a loop over its share of `count` columns. */
#define SUBGROUP_ROW (GROUP * (THREADS / subgroup_size) + THREAD / subgroup_size)
#define EACH_COLUMN(i, count) for (int i = THREAD & (subgroup_size - 1); i < (count); i += subgroup_size)
#define IS_SUBGROUP_LEADER ((THREAD & (subgroup_size - 1)) == 0)
