/* The forms of OpenCL C for which a driver with a C++ compiler would need other definitions. */

#define KERNEL __kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void
#define KERNEL_PROLOGUE
#define INLINE static inline __attribute__((always_inline))
/* Declares an array in local memory. `__local` is only for pointers. */
#define LOCAL_ARRAY __local __attribute__((aligned(16)))

/* Starts a compound literal, which C++ lacks. */
#define LITERAL(Type) (Type)
/* C++ would read a vector literal as a cast of a comma expression. */
#define make_float2 (float2)
#define make_float3 (float3)
#define make_float4 (float4)
#define make_int2 (int2)
#define make_int3 (int3)
#define make_int4 (int4)
