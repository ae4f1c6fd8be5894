/* Which instruction sets this processor runs. A module of its own, because the others are unsafe to load blindly. */
#include <Python.h>

static PyObject *instruction_sets(PyObject *self, PyObject *unused) {
#if defined(__x86_64__)
    if (!(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))) return Py_BuildValue("(s)", "baseline");
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
        return Py_BuildValue("(sss)", "avx512", "avx2", "baseline");
    return Py_BuildValue("(ss)", "avx2", "baseline");
#elif defined(__aarch64__)
    return Py_BuildValue("(ss)", "neon", "baseline");
#else
    return Py_BuildValue("(s)", "baseline");
#endif
}

static PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, "The sets that this processor runs, the fastest first."},
    {NULL},
};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_cpu", NULL, 0, methods};

PyMODINIT_FUNC PyInit__cpu(void) { return PyModuleDef_Init(&module); }
