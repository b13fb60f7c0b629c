/* Looking at objects without writing their reference counts, which in a forked worker would copy their pages.
 *
 * All references are borrowed, so nothing here may run Python code. The answers only say whether a search in Python
 * is needed, and where they can't be sure they say that it is.
 */
#include <Python.h>
#ifdef Py_GIL_DISABLED
#error "This reads through borrowed references, which only the GIL makes safe."
#endif
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define NPY_TARGET_VERSION NPY_1_22_API_VERSION
#include <numpy/arrayobject.h>

#define DEEPEST 64
#define MOST_STEPS 400000

static int is_instance(PyObject *object, PyObject *kinds) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(kinds); i++)
        if (PyType_IsSubtype(Py_TYPE(object), (PyTypeObject *)PyTuple_GET_ITEM(kinds, i))) return 1;
    return 0;
}

static int is_object_array(PyObject *object) {
    return PyArray_Check(object) && PyArray_TYPE((PyArrayObject *)object) == NPY_OBJECT;
}

static int is_indexed(PyObject *object) {
    return PyList_Check(object) || PyTuple_Check(object) || is_object_array(object);
}

static Py_ssize_t length_of(PyObject *indexed) {
    return PyArray_Check(indexed) ? PyArray_SIZE((PyArrayObject *)indexed) : Py_SIZE(indexed);
}

/* It may be NULL. An array's items are numbered as `flat` has them. */
static PyObject *item_of(PyObject *indexed, Py_ssize_t position) {
    if (!PyArray_Check(indexed)) return PySequence_Fast_ITEMS(indexed)[position];
    PyArrayObject *array = (PyArrayObject *)indexed;
    char *place = PyArray_BYTES(array);
    for (int axis = PyArray_NDIM(array); axis--; position /= PyArray_DIM(array, axis))
        place += position % PyArray_DIM(array, axis) * PyArray_STRIDE(array, axis);
    PyObject *item;
    return memcpy(&item, place, sizeof item), item;
}

/* Visit what an object refers to. For a class, that is its own attributes, apart from one that pickling adds. */
static int traverse(PyObject *object, visitproc visit, void *arg) {
    if (PyType_Check(object)) {
        PyObject *attributes = ((PyTypeObject *)object)->tp_dict, *name, *value;
        for (Py_ssize_t position = 0; attributes && PyDict_Next(attributes, &position, &name, &value);)
            if (!PyUnicode_Check(name) || PyUnicode_CompareWithASCIIString(name, "__slotnames__")) Py_VISIT(value);
        return 0;
    }
    for (Py_ssize_t i = 0; is_object_array(object) && i < length_of(object); i++) Py_VISIT(item_of(object, i));
    return PyObject_IS_GC(object) ? Py_TYPE(object)->tp_traverse(object, visit, arg) : 0;
}

static int visit_instance(PyObject *object, void *kinds) { return is_instance(object, kinds); }

static PyObject *holds_instance(PyObject *module, PyObject *arguments) {
    PyObject *holder, *kinds;
    if (!PyArg_ParseTuple(arguments, "OO!", &holder, &PyTuple_Type, &kinds)) return NULL;
    return PyBool_FromLong(traverse(holder, visit_instance, kinds));
}

typedef struct { PyObject *objects; uint64_t bits[64]; int depth; } Wanted;

static int bit_of(PyObject *object) { return (uintptr_t)object * 0x9E3779B97F4A7C15ULL >> 52; }

static int is_or_holds(PyObject *object, void *context) {
    Wanted *wanted = context;
    if (wanted->bits[bit_of(object) / 64] >> bit_of(object) % 64 & 1)
        for (Py_ssize_t i = 0; i < PyList_GET_SIZE(wanted->objects); i++)
            if (PyList_GET_ITEM(wanted->objects, i) == object) return 1;
    if (!wanted->depth) return 0;
    wanted->depth--;
    int found = traverse(object, is_or_holds, wanted);
    wanted->depth++;
    return found;
}

static PyObject *holds_any(PyObject *module, PyObject *arguments) {
    PyObject *holder;
    Wanted wanted = {.depth = 1};
    if (!PyArg_ParseTuple(arguments, "OO!", &holder, &PyList_Type, &wanted.objects)) return NULL;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(wanted.objects); i++) {
        int bit = bit_of(PyList_GET_ITEM(wanted.objects, i));
        wanted.bits[bit / 64] |= 1ULL << bit % 64;
    }
    return PyBool_FromLong(traverse(holder, is_or_holds, &wanted));
}

/* ---- Whether some objects still hold what they held ---- */

typedef struct { PyObject *kinds, *holder; uint64_t hash, position; } Outline;

static int add_to_outline(PyObject *object, void *context) {
    Outline *outline = context;
    /* A container that lends its records has another type, and so refers to that. */
    PyObject *holder = outline->holder;
    if (object == (PyObject *)Py_TYPE(holder) && (is_indexed(holder) || PyDict_Check(holder))) return 0;
    outline->position++;
    if (object == Py_None || PyBool_Check(object) || PyLong_CheckExact(object) || PyFloat_CheckExact(object) ||
        PyUnicode_CheckExact(object) || PyBytes_CheckExact(object))
        return 0;
    uint64_t bits = outline->hash ^ ((uintptr_t)object + is_instance(object, outline->kinds));
    bits = (bits * 0x9E3779B97F4A7C15ULL + outline->position) * 0xBF58476D1CE4E5B9ULL;
    outline->hash = bits ^ bits >> 31;
    return 0;
}

static PyObject *outline_of(PyObject *module, PyObject *arguments) {
    PyObject *holders;
    Outline outline = {NULL, NULL, 0, 0};
    if (!PyArg_ParseTuple(arguments, "O!O!", &PyList_Type, &holders, &PyTuple_Type, &outline.kinds)) return NULL;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(holders); i++) {
        outline.holder = PyList_GET_ITEM(holders, i), outline.position = (uint64_t)i << 32;
        traverse(outline.holder, add_to_outline, &outline);
    }
    return PyLong_FromUnsignedLongLong(outline.hash);
}

/* ---- Whether a sample of a long container's items may lead to an instance ---- */

typedef struct {
    PyObject *kinds, *container, *holder, *recent[512]; /* Records may have parts in common, and cycles. */
    Py_ssize_t depth, steps, sample, length, position;
} Search;

static int may_lead(PyObject *object, void *context) {
    Search *search = context;
    if (++search->steps > MOST_STEPS || search->depth == DEEPEST) return 1;
    if (PyLong_CheckExact(object) || PyFloat_CheckExact(object) || PyUnicode_CheckExact(object)) return 0;
    if (is_instance(object, search->kinds)) return 1;
    if (PyType_Check(object) || PyModule_Check(object) || PyAnySet_Check(object)) return 0;
    if ((PyList_CheckExact(object) || PyTuple_CheckExact(object)) && Py_SIZE(object) > search->sample) return 0;
    PyObject *holder = search->holder, **recent = &search->recent[(uintptr_t)object * 0x9E3779B97F4A7C15ULL >> 55];
    PyFunctionObject *function = (PyFunctionObject *)holder;
    if (PyFunction_Check(holder) && (object == function->func_globals || object == function->func_builtins)) return 0;
    if (object == search->container || object == *recent) return 0;
    search->holder = *recent = object, search->depth++;
    int found = traverse(object, may_lead, search);
    search->holder = holder, search->depth--;
    return found;
}

/* Twice the sample at each end allows for what a subclass adds. */
static int may_lead_if_near_an_end(PyObject *object, void *context) {
    Search *search = context;
    Py_ssize_t position = search->position++, most = 2 * search->sample;
    return (position < most || position >= search->length - most) && may_lead(object, search);
}

static int count_one(PyObject *object, void *count) { return ++*(Py_ssize_t *)count, 0; }

static PyObject *may_lead_to(PyObject *module, PyObject *arguments) {
    Search search = {.depth = 1};
    Py_ssize_t whole;
    PyObject *container, *item;
    if (!PyArg_ParseTuple(arguments, "OO!nn", &container, &PyTuple_Type, &search.kinds, &whole, &search.sample))
        return NULL;
    search.container = search.holder = container;
    int found = 0;
    if (is_indexed(container)) {
        Py_ssize_t length = length_of(container), step = length <= whole ? 1 : length / search.sample + 1;
        for (Py_ssize_t i = 0; !found && i < length + step - 1; i += step)
            found = (item = item_of(container, Py_MIN(i, length - 1))) && may_lead(item, &search);
    } else if (PyDict_Check(container)) { /* A position counts entries, those that were deleted too. */
        Py_ssize_t length = PyDict_GET_SIZE(container), skipped = length <= whole ? 0 : length - 2 * search.sample;
        for (Py_ssize_t position = 0, seen = 0; !found && PyDict_Next(container, &position, NULL, &item);) {
            found = may_lead(item, &search);
            if (++seen == search.sample) position += skipped;
        }
    } else {
        traverse(container, count_one, &search.length);
        int is_long = search.length > whole + search.sample;
        found = traverse(container, is_long ? may_lead_if_near_an_end : may_lead, &search);
    }
    return PyBool_FromLong(found);
}

static PyMethodDef functions[] = {
    {"holds_instance", holds_instance, METH_VARARGS, NULL},
    {"holds_any", holds_any, METH_VARARGS, NULL},
    {"outline_of", outline_of, METH_VARARGS, NULL},
    {"may_lead_to", may_lead_to, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_peek", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__peek(void) {
    import_array();
    return PyModule_Create(&definition);
}
