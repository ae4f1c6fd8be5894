/* The boundary between Python and the kernels of one instruction set. The build names it through MODULE. */
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "bf16.h"
#include "kernel.h"
#include "runtime/binder.h"
#include "runtime/pool.h"

enum { MAX_ARGUMENTS = 64 };
static const char CAPSULE[] = "nntrainer call";

/* A kernel with its arguments. It keeps the arrays alive; NumPy's memory stays put while they are. */
typedef struct {
    const Kernel *kernel;
    void *arguments;
    int threads, array_count;
    PyObject *arrays[];
} Call;

static void free_call(Call *call) {
    for (int i = 0; i < call->array_count; i++) Py_DECREF(call->arrays[i]);
    free(call->arguments);
    free(call);
}

static void free_capsule(PyObject *capsule) { free_call(PyCapsule_GetPointer(capsule, CAPSULE)); }

static Element element_of(const Py_buffer *view) {
    const char *format = view->format ? view->format : "B";
    if (strlen(format) != 1) return ELEMENT_TYPES; /* another byte order, unaligned, or a record */
    if (*format == 'e') return FLOAT16;
    if (*format == 'f') return FLOAT32;
    if (*format == 'd') return FLOAT64;
    Element with_sign = INT8 + 2 * __builtin_ctz((unsigned)view->itemsize);
    return strchr("bhilq", *format) ? with_sign : strchr("?BHILQ", *format) ? with_sign + 1 : ELEMENT_TYPES;
}

static bool take_array(Call *call, PyObject *object, Value *value) {
    Py_buffer view;
    if (PyObject_GetBuffer(object, &view, PyBUF_RECORDS_RO) < 0) return false;
    call->arrays[call->array_count++] = Py_NewRef(object);
    value->kind = MEMORY;
    value->data = view.buf;
    value->count = view.len / view.itemsize;
    value->element = element_of(&view);
    value->writable = !view.readonly;
    if (!PyBuffer_IsContiguous(&view, 'C'))
        PyErr_Format(PyExc_ValueError, "%s: %s is not C-contiguous", call->kernel->name, value->name);
    PyBuffer_Release(&view);
    return !PyErr_Occurred();
}

/* While measuring, whatever is neither a number nor None stands for an array. */
static bool read_value(Call *call, PyObject *key, PyObject *object, bool measuring, Value *value) {
    *value = (Value){.name = PyUnicode_AsUTF8AndSize(key, NULL), .kind = ABSENT};
    if (!value->name) return false;
    if (PyLong_Check(object)) {
        value->kind = INTEGER;
        value->integer = PyLong_AsLongLong(object);
    } else if (PyFloat_Check(object)) {
        value->kind = FRACTION;
        value->real = PyFloat_AsDouble(object);
    } else if (object != Py_None && measuring) {
        value->kind = PLANNED;
    } else if (object != Py_None) {
        return take_array(call, object, value);
    }
    return !PyErr_Occurred();
}

static void append_argument(void *list, const char *name, const char *type) {
    PyObject *pair = PyErr_Occurred() ? NULL : Py_BuildValue("ss", name, type);
    if (pair) PyList_Append(list, pair);
    Py_XDECREF(pair);
}

static bool fill_call(Call *call, PyObject *named, PyObject *scratch, size_t *scratch_bytes, PyObject *order) {
    Value values[MAX_ARGUMENTS];
    Binder binder = {.values = values, .observe = order ? append_argument : NULL, .observer = order, .threads = call->threads};
    PyObject *key, *object;
    for (Py_ssize_t position = 0; PyDict_Next(named, &position, &key, &object); binder.count++)
        if (!read_value(call, key, object, !scratch, &values[binder.count])) return false;
    if (scratch) {
        Value bytes = {.name = "scratch"};
        if (!take_array(call, scratch, &bytes)) return false;
        static char none;
        binder.scratch = bytes.count ? bytes.data : &none;
        binder.scratch_capacity = bytes.writable && bytes.element == UINT8 ? bytes.count : 0;
    }
    call->arguments = bind_kernel(call->kernel, &binder);
    *scratch_bytes = binder.scratch_bytes;
    if (!call->arguments) PyErr_Format(PyExc_ValueError, "%s: %s", call->kernel->name, binder.error);
    return call->arguments;
}

/* Without `scratch` the call is only measured, and must not be run. The list `order`, unless NULL, receives the name
 * and the type of each argument as BIND takes it. */
static Call *new_call(const char *name, int threads, PyObject *named, PyObject *scratch, size_t *scratch_bytes,
                      PyObject *order) {
    const Kernel *kernel = find_kernel(name);
    Py_ssize_t count = PyDict_Size(named);
    const char *fault = !kernel                                 ? "no such kernel"
                        : threads < 1 || threads > MAX_THREADS ? "bad number of threads"
                        : count > MAX_ARGUMENTS                 ? "too many arguments"
                                                                : NULL;
    if (fault) return (Call *)PyErr_Format(PyExc_ValueError, "%s: %s", name, fault);
    Call *call = calloc(1, sizeof(Call) + (count + 1) * sizeof(PyObject *));
    if (!call) return (Call *)PyErr_NoMemory();
    call->kernel = kernel;
    call->threads = threads;
    if (fill_call(call, named, scratch, scratch_bytes, order)) return call;
    free_call(call);
    return NULL;
}

static PyObject *measure(PyObject *self, PyObject *positional) {
    const char *name;
    int threads;
    PyObject *named;
    size_t bytes;
    if (!PyArg_ParseTuple(positional, "siO!", &name, &threads, &PyDict_Type, &named)) return NULL;
    Call *call = new_call(name, threads, named, NULL, &bytes, NULL);
    if (!call) return NULL;
    free_call(call);
    return PyLong_FromSize_t(bytes);
}

static PyObject *list_arguments(PyObject *self, PyObject *positional) {
    const char *name;
    int threads;
    PyObject *named;
    size_t bytes;
    if (!PyArg_ParseTuple(positional, "siO!", &name, &threads, &PyDict_Type, &named)) return NULL;
    PyObject *order = PyList_New(0);
    Call *call = order ? new_call(name, threads, named, NULL, &bytes, order) : NULL;
    if (call) free_call(call);
    if (PyErr_Occurred()) Py_CLEAR(order);
    return order;
}

static PyObject *bind(PyObject *self, PyObject *positional) {
    const char *name;
    int threads;
    PyObject *named, *scratch;
    size_t bytes;
    if (!PyArg_ParseTuple(positional, "siO!O", &name, &threads, &PyDict_Type, &named, &scratch)) return NULL;
    Call *call = new_call(name, threads, named, scratch, &bytes, NULL);
    if (!call) return NULL;
    PyObject *capsule = PyCapsule_New(call, CAPSULE, free_capsule);
    if (!capsule) free_call(call);
    return capsule;
}

static PyObject *has_bf16(PyObject *self, PyObject *unused) { return PyBool_FromLong(pair_form() != NULL); }

static PyObject *panel_columns(PyObject *self, PyObject *unused) { return PyLong_FromLong(PANEL); }

static PyObject *get_lane_count(PyObject *self, PyObject *unused) { return PyLong_FromLong(LANES); }

static PyObject *run(PyObject *self, PyObject *capsules) {
    Py_ssize_t count = PyTuple_Size(capsules), done = 0;
    if (count == 0) return PyLong_FromLong(0);
    const Call **calls = PyMem_Malloc(count * sizeof *calls);
    if (!calls) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++) {
        calls[i] = PyCapsule_GetPointer(PyTuple_GetItem(capsules, i), CAPSULE);
        if (calls[i] && calls[i]->threads != calls[0]->threads)
            PyErr_SetString(PyExc_ValueError, "the calls were bound for different numbers of threads");
    }
    if (!PyErr_Occurred()) {
        Py_BEGIN_ALLOW_THREADS
        Session session = pool_enter(calls[0]->threads);
        for (step_stopped = false; done < count; done++) {
            calls[done]->kernel->run(calls[done]->arguments);
            if (step_stopped) break;
        }
        pool_leave(session);
        Py_END_ALLOW_THREADS
    }
    PyMem_Free(calls);
    return PyErr_Occurred() ? NULL : PyLong_FromSsize_t(done);
}

static bool copy_finite_floats(float *to, const float *from, long count) {
    ivec is_unusual = {0};
    EACH_VECTOR(i, left, count) {
        const vec x = load_part(from + i, left);
        store_part(to + i, x, left);
        is_unusual |= ~(vabs(x) < INFINITY);
    }
    return sum_lanes(to_float(is_unusual)) == 0;
}

static PyObject *copy_finite(PyObject *self, PyObject *const *arrays, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "copy_finite takes a destination and a source");
    Py_buffer to, from;
    if (PyObject_GetBuffer(arrays[0], &to, PyBUF_WRITABLE) < 0) return NULL;
    if (PyObject_GetBuffer(arrays[1], &from, PyBUF_STRIDES) < 0) return PyBuffer_Release(&to), NULL;
    bool is_copied = to.len == from.len && (uintptr_t)from.buf % sizeof(float) == 0 && PyBuffer_IsContiguous(&from, 'C');
    if (is_copied) {
        Py_BEGIN_ALLOW_THREADS
        is_copied = copy_finite_floats(to.buf, from.buf, to.len / sizeof(float));
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&to);
    PyBuffer_Release(&from);
    return PyBool_FromLong(is_copied);
}

static PyObject *kernels(PyObject *self, PyObject *unused) {
    PyObject *names = PyList_New(0);
    for (const Kernel *kernel = first_kernel(); kernel && names; kernel = kernel->next) {
        PyObject *name = PyUnicode_FromString(kernel->name);
        if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *describe(PyObject *self, PyObject *name) {
    const char *text = PyUnicode_AsUTF8AndSize(name, NULL);
    const Kernel *kernel = text ? find_kernel(text) : NULL;
    if (!kernel) return PyErr_Format(PyExc_ValueError, "%S: no such kernel", name);
    return Py_BuildValue("sn", kernel->file, (Py_ssize_t)kernel->arguments_bytes);
}

static PyMethodDef methods[] = {
    {"measure", measure, METH_VARARGS, "measure(kernel, threads, arguments): the bytes of scratch it needs."},
    {"list_arguments", list_arguments, METH_VARARGS, "list_arguments(kernel, threads, arguments): (name, type) in order."},
    {"bind", bind, METH_VARARGS, "bind(kernel, threads, arguments, scratch): a checked call."},
    {"has_bf16", has_bf16, METH_NOARGS, "Whether BF16 products use the processor's instructions for them."},
    {"panel_columns", panel_columns, METH_NOARGS, "The width of the panels in which a matrix may be stored."},
    {"get_lane_count", get_lane_count, METH_NOARGS, "The 32-bit lanes of a vector."},
    {"run", run, METH_VARARGS, "run(*calls): run them without the interpreter's lock; how many got through."},
    {"copy_finite", (PyCFunction)(void (*)(void))copy_finite, METH_FASTCALL,
     "copy_finite(destination, source): whether it copied a contiguous float32 array whose values are all finite."},
    {"kernels", kernels, METH_NOARGS, "The names of all kernels."},
    {"describe", describe, METH_O, "describe(kernel): its source file, and the bytes of a bound call."},
    {NULL},
};

#define TEXT_OF(name) #name
#define TEXT(name) TEXT_OF(name)
#define INIT_OF(name) PyInit_##name
#define INIT(name) INIT_OF(name)

static PyModuleDef module = {PyModuleDef_HEAD_INIT, TEXT(MODULE), NULL, 0, methods};

PyMODINIT_FUNC INIT(MODULE)(void) { return PyModuleDef_Init(&module); }
