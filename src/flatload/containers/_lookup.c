/* Finding an int or str key in a KeyIndex. index.py builds the table, and has the same search in Python.
 *
 * A lookup in a large table waits for memory three times: for the slot, the key and the value. Python's loop waits for
 * each in turn. Here the next slot and the value are fetched while the key is being compared.
 *
 * A Finder only reads its buffers, so any number of threads may call it.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    Py_buffer table;   /* A slot is zero, or a position plus one above the `spare` lowest bits of the hash. */
    Py_buffer keys;    /* Signed integers, or UTF-8 text. */
    Py_buffer bounds;  /* Where each text starts, and the last one ends. Empty for integers. */
    Py_buffer next;    /* What the caller will read at the position that is found. It may be empty. */
    int spare;
    PyObject *general; /* The search for keys of any other type. */
} Finder;

static uint32_t crc_table[256];

/* The same as zlib's, which hashing.py uses. */
static uint32_t crc32(const char *text, Py_ssize_t size) {
    uint32_t crc = UINT32_MAX;
    for (Py_ssize_t i = 0; i < size; i++) crc = crc_table[(crc ^ (uint8_t)text[i]) & 255] ^ crc >> 8;
    return ~crc;
}

static int64_t count_of(const Py_buffer *view) { return view->len / view->itemsize; }

static const void *address_of(const Py_buffer *view, int64_t i) { return (const char *)view->buf + i * view->itemsize; }

/* Tables and bounds are uint32 or int64. */
static int64_t index_at(const Py_buffer *view, int64_t i) {
    return view->itemsize == 4 ? ((const uint32_t *)view->buf)[i] : ((const int64_t *)view->buf)[i];
}

static int64_t number_at(const Py_buffer *view, int64_t i) {
    switch (view->itemsize) {
    case 1: return ((const int8_t *)view->buf)[i];
    case 2: return ((const int16_t *)view->buf)[i];
    case 4: return ((const int32_t *)view->buf)[i];
    default: return ((const int64_t *)view->buf)[i];
    }
}

/* Python's %, which is never negative. */
static int64_t modulo(int64_t code, int64_t size) {
    int64_t rest = code % size;
    return rest < 0 ? rest + size : rest;
}

/* The position of `text` if there is one, and otherwise that of `number`; or -1. */
static int64_t search(const Finder *self, int64_t code, int64_t number, const char *text, int64_t length) {
    int64_t size = count_of(&self->table), following = modulo(code, size), step = 1 + modulo(code, size - 2);
    for (;;) {
        int64_t slot = following;
        following = slot + step < size ? slot + step : slot + step - size;
        __builtin_prefetch(address_of(&self->table, following));
        int64_t entry = index_at(&self->table, slot), position = (entry >> self->spare) - 1;
        if (!entry) return -1;
        if ((entry ^ code) & ((INT64_C(1) << self->spare) - 1)) continue;
        if (self->next.len) __builtin_prefetch(address_of(&self->next, position));
        if (text) {
            int64_t start = index_at(&self->bounds, position), stop = index_at(&self->bounds, position + 1);
            if (stop - start == length && (!length || !memcmp(address_of(&self->keys, start), text, length))) return position;
        } else if (number_at(&self->keys, position) == number) {
            return position;
        }
    }
}

static PyObject *find(PyObject *callable, PyObject *const *args, size_t flags, PyObject *keywords) {
    Finder *self = (Finder *)callable;
    if (PyVectorcall_NARGS(flags) == 1 && !keywords) {
        PyObject *key = args[0];
        if (!self->bounds.len && PyLong_CheckExact(key)) {
            int overflow;
            int64_t number = PyLong_AsLongLongAndOverflow(key, &overflow);
            return PyLong_FromLongLong(overflow ? -1 : search(self, PyObject_Hash(key), number, NULL, 0));
        }
        if (self->bounds.len && PyUnicode_CheckExact(key)) {
            /* Asking a string for its UTF-8 would store that in it, and fail for a lone surrogate. */
            int ascii = PyUnicode_IS_COMPACT_ASCII(key);
            PyObject *encoded = ascii ? NULL : PyUnicode_AsEncodedString(key, "utf-8", "surrogatepass");
            if (!ascii && !encoded) return NULL;
            const char *text = ascii ? PyUnicode_DATA(key) : PyBytes_AS_STRING(encoded);
            Py_ssize_t length = ascii ? PyUnicode_GET_LENGTH(key) : PyBytes_GET_SIZE(encoded);
            int64_t position = search(self, crc32(text, length), 0, text, length);
            Py_XDECREF(encoded);
            return PyLong_FromLongLong(position);
        }
    }
    return PyObject_Vectorcall(self->general, args, flags, keywords);
}

static void free_finder(PyObject *object) {
    Finder *self = (Finder *)object;
    PyBuffer_Release(&self->table);
    PyBuffer_Release(&self->keys);
    PyBuffer_Release(&self->bounds);
    PyBuffer_Release(&self->next);
    Py_XDECREF(self->general);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *new_finder(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *sources[4], *general;
    int spare;
    if (!PyArg_ParseTuple(args, "OOOOiO", sources, sources + 1, sources + 2, sources + 3, &spare, &general)) return NULL;
    Finder *self = (Finder *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->call = find;
    self->spare = spare;
    self->general = Py_NewRef(general);
    Py_buffer *views[] = {&self->table, &self->keys, &self->bounds, &self->next};
    for (int i = 0; i < 4; i++) {
        if (PyObject_GetBuffer(sources[i], views[i], PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0) {
            Py_DECREF(self);
            return NULL;
        }
    }
    return (PyObject *)self;
}

static PyTypeObject FinderType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "flatload.containers._lookup.Finder",
    .tp_basicsize = sizeof(Finder),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Finder, call),
    .tp_call = PyVectorcall_Call,
    .tp_new = new_finder,
    .tp_dealloc = free_finder,
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_lookup", .m_size = -1};

PyMODINIT_FUNC PyInit__lookup(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++) crc = crc & 1 ? 0xEDB88320u ^ crc >> 1 : crc >> 1;
        crc_table[byte] = crc;
    }
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddType(module, &FinderType) < 0) Py_CLEAR(module);
#ifdef Py_GIL_DISABLED
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
