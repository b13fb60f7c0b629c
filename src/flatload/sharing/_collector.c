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
typedef struct { Header ring, *last_marked; PyObject *container; pid_t process; int depth; } Hidden;

static Header *header_of(PyObject *object) { return (Header *)object - 1; }
static Header *following(uintptr_t link) { return (Header *)(link & ~FLAGS); }

static void join(Header *first, Header *second) {
    first->next = (first->next & FLAGS) | (uintptr_t)second;
    second->previous = (second->previous & FLAGS) | (uintptr_t)first;
}

static void add_to_ring(Hidden *hidden, Header *header) {
    join(following(hidden->ring.previous), header);
    join(header, &hidden->ring);
}

static void hide_parts(PyObject *holder, Hidden *hidden);

/* An object that may be met again joins the ring only in the end. Until then it is untracked, which marks it. */
static int hide_part(PyObject *object, Hidden *hidden) {
    if (!PyType_IS_GC(Py_TYPE(object)) || Py_REFCNT(object) > MOST_HOLDERS || !PyObject_GC_IsTracked(object) ||
        object == hidden->container)
        return 0;
    if (hidden->depth >= DEEPEST || PyType_Check(object) || PyModule_Check(object) || PyFunction_Check(object))
        return 0;
    PyObject_GC_UnTrack(object);
    Header *header = header_of(object);
    if (Py_REFCNT(object) == 1) add_to_ring(hidden, header);
    else header->previous = (header->previous & FLAGS) | (uintptr_t)hidden->last_marked, hidden->last_marked = header;
    /* A list that begins and ends with a number or string is taken to hold only such. A wrong guess does no harm. */
    Py_ssize_t length = PyList_CheckExact(object) ? Py_SIZE(object) : 0;
    if (length > 2 && !PyObject_IS_GC(PyList_GET_ITEM(object, 0)) &&
        !PyObject_IS_GC(PyList_GET_ITEM(object, length - 1)))
        return 0;
    hide_parts(object, hidden);
    return 0;
}

/* Each part waits while it is fetched into the processor's cache. */
typedef struct { Hidden *hidden; size_t count; PyObject *parts[16]; } Queue;

static int enqueue(PyObject *part, void *context) {
    Queue *queue = context;
    PyObject **place = &queue->parts[queue->count++ % 16], *due = queue->count > 16 ? *place : NULL;
    __builtin_prefetch(header_of(*place = part)), __builtin_prefetch(&part->ob_type);
    return due ? hide_part(due, queue->hidden) : 0;
}

static void hide_parts(PyObject *holder, Hidden *hidden) {
    Queue queue;
    queue.hidden = hidden, queue.count = 0;
    hidden->depth++;
    Py_TYPE(holder)->tp_traverse(holder, enqueue, &queue);
    for (size_t i = queue.count > 16 ? queue.count - 16 : 0; i < queue.count; i++)
        hide_part(queue.parts[i % 16], hidden);
    hidden->depth--;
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
    *hidden = (Hidden){.container = Py_NewRef(container), .process = getpid()};
    join(&hidden->ring, &hidden->ring);
    hide_parts(container, hidden);
    if (others != container) hide_parts(others, hidden);
    for (Header *header; (header = hidden->last_marked); add_to_ring(hidden, header))
        hidden->last_marked = following(header->previous);
    return capsule;
}

static PyMethodDef functions[] = {{"hide", hide, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_collector", .m_size = -1,
                                        .m_methods = functions};

PyMODINIT_FUNC PyInit__collector(void) { return PyModule_Create(&definition); }
