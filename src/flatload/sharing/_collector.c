/* Keeping a dataset's records out of the garbage collector's way while forked workers share their pages.
 *
 * A full collection writes to the header of every container and instance, and so the training process would copy their
 * pages. Here the records are moved from the collector's lists to a ring of their own. One that dies unlinks itself
 * from that, as it would from any list. To the collector they are alive, and so is all that they refer to.
 */
#include <Python.h>
#ifdef Py_GIL_DISABLED
#error "A free-threaded Python's collector keeps no lists."
#endif

#ifndef KNOWN_PYTHON
#define KNOWN_PYTHON (PY_VERSION_HEX < 0x03100000)
#endif
#define MOST_HOLDERS 64 /* An object with more, such as the dataset or a class, is no part of one record. */
#define DEEPEST 64
#define FLAGS ((uintptr_t)3)

typedef struct { uintptr_t next, previous; } Header; /* It lies just before the object. Both links have flags. */
typedef struct { Header ring; PyObject *container; pid_t process; int depth; } Hidden;

static Header *header_of(PyObject *object) { return (Header *)object - 1; }
static Header *following(uintptr_t link) { return (Header *)(link & ~FLAGS); }

static void join(Header *first, Header *second) {
    first->next = (first->next & FLAGS) | (uintptr_t)second;
    second->previous = (second->previous & FLAGS) | (uintptr_t)first;
}

/* For now an object is linked only backwards. So it counts as untracked, which marks it as visited. */
static int hide_part(PyObject *object, void *context) {
    Hidden *hidden = context;
    if (!PyType_IS_GC(Py_TYPE(object)) || Py_REFCNT(object) > MOST_HOLDERS || !PyObject_GC_IsTracked(object) ||
        object == hidden->container)
        return 0;
    if (hidden->depth >= DEEPEST || PyType_Check(object) || PyModule_Check(object) || PyFunction_Check(object))
        return 0;
    PyObject_GC_UnTrack(object);
    header_of(object)->previous = (header_of(object)->previous & FLAGS) | hidden->ring.previous;
    hidden->ring.previous = (uintptr_t)header_of(object);
    /* A list that begins and ends with a number or string is taken to hold only such. A wrong guess does no harm. */
    Py_ssize_t length = PyList_CheckExact(object) ? Py_SIZE(object) : 0;
    if (length > 8 && !PyObject_IS_GC(PyList_GET_ITEM(object, 0)) &&
        !PyObject_IS_GC(PyList_GET_ITEM(object, length - 1)))
        return 0;
    hidden->depth++;
    Py_TYPE(object)->tp_traverse(object, hide_part, hidden);
    hidden->depth--;
    return 0;
}

/* They join the container's own generation, which takes no time, and writes to two of them. */
static void put_back(PyObject *capsule) {
    Hidden *hidden = PyCapsule_GetPointer(capsule, NULL);
    if (hidden->process != getpid()) return;
    if (following(hidden->ring.next) != &hidden->ring) {
        if (!PyObject_GC_IsTracked(hidden->container)) PyObject_GC_Track(hidden->container);
        Header *anchor = header_of(hidden->container);
        join(following(hidden->ring.previous), following(anchor->next));
        join(anchor, following(hidden->ring.next));
    }
    Py_DECREF(hidden->container);
    PyMem_RawFree(hidden);
}

static PyObject *hide(PyObject *module, PyObject *arguments) {
    PyObject *container, *others;
    if (!PyArg_ParseTuple(arguments, "OO!", &container, &PyList_Type, &others)) return NULL;
    if (!KNOWN_PYTHON || !PyObject_GC_IsTracked(container)) Py_RETURN_NONE;
    Hidden *hidden = PyMem_RawCalloc(1, sizeof *hidden);
    PyObject *capsule = hidden ? PyCapsule_New(hidden, NULL, put_back) : PyErr_NoMemory();
    if (!capsule) return PyMem_RawFree(hidden), NULL;
    *hidden = (Hidden){{0, (uintptr_t)&hidden->ring}, Py_NewRef(container), getpid(), 0};
    Py_TYPE(container)->tp_traverse(container, hide_part, hidden);
    if (others != container) PyList_Type.tp_traverse(others, hide_part, hidden);
    Header *header = &hidden->ring;
    do following(header->previous)->next = (uintptr_t)header;
    while ((header = following(header->previous)) != &hidden->ring);
    return capsule;
}

static PyMethodDef functions[] = {{"hide", hide, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_collector", .m_size = -1,
                                        .m_methods = functions};

PyMODINIT_FUNC PyInit__collector(void) { return PyModule_Create(&definition); }
