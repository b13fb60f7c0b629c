/* Copying past the processor's caches, for a batch that is too large to stay in them.
 *
 * An ordinary store first reads the line that it is about to overwrite, and then evicts something that is in use.
 * memcpy avoids that only for one huge copy, and a batch is made of many smaller ones.
 */
#include <Python.h>
#include <stdint.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define LINE 64

static void stream(char *to, const char *from, size_t size) {
#ifdef __SSE2__
    size_t head = -(uintptr_t)to % LINE;
    if (head < size) {
        memcpy(to, from, head);
        for (to += head, from += head, size -= head; size >= LINE; to += LINE, from += LINE, size -= LINE)
            for (int i = 0; i < 4; i++) _mm_stream_si128((__m128i *)to + i, _mm_loadu_si128((const __m128i *)from + i));
        _mm_sfence(); /* Such stores aren't ordered, and another process is about to read them. */
    }
#endif
    memcpy(to, from, size);
}

static PyObject *copy(PyObject *module, PyObject *args) {
    unsigned long long to, from, size;
    if (!PyArg_ParseTuple(args, "KKK", &to, &from, &size)) return NULL;
    stream((char *)(uintptr_t)to, (const char *)(uintptr_t)from, size);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {{"copy", copy, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_stream", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__stream(void) {
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
