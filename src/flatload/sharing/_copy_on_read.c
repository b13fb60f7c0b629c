/* Copy on read: a forked worker reads a record without writing a reference count, and so copies no page.
 *
 * Reading from a container first puts a private copy of the record in the record's slots. The real containers stay the
 * truth, so any code that reads their storage finds the copy. This file has the containers' methods. In csrc/:
 *
 *   survey.h   which parts of a record are copied, by the rule that keeps this exact
 *   loans.h    how a copy takes its original's place, and gives it up again
 *   parts.h    the kinds of object, with tensors.h for tensors, and layouts.h for what depends on Python's version
 *   slots.h    finding the slots that hold an object, and keeping their own pages shared
 *
 * The GIL guards all state. Nothing that reads through borrowed references may run Python code.
 */
#include <patchlevel.h>
#ifndef KNOWN_PYTHON
#define KNOWN_PYTHON (PY_VERSION_HEX < 0x03100000)
#endif
#if KNOWN_PYTHON
#define Py_BUILD_CORE_MODULE
#endif
#include <Python.h>
#ifdef Py_GIL_DISABLED
#error "This relies on the GIL, and on reference counts that one field holds."
#endif
#include <datetime.h>
#include <dlfcn.h>
#include <structmember.h>
#include <sys/mman.h>
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define NPY_TARGET_VERSION NPY_1_22_API_VERSION
#include <numpy/arrayobject.h>

#include "csrc/tables.h"
#include "csrc/layouts.h"
#include "csrc/tensors.h"
#include "csrc/slots.h"
#include "csrc/parts.h"
#include "csrc/survey.h"
#include "csrc/loans.h"

#define LONGEST_SLICE 1024
#define READS_PER_SAMPLE 256

/* ---- Indexing. Lending is harmless whichever slot it is for, and the builtin then does the reading. ---- */

static int is_plain_bound(PyObject *bound) {
    return bound == Py_None || PyLong_Check(bound) || PyArray_IsScalar(bound, Integer);
}

static int lend_slice(PyObject *self, PySliceObject *slice) {
    Py_ssize_t start, stop, step;
    if (!is_plain_bound(slice->start) || !is_plain_bound(slice->stop) || !is_plain_bound(slice->step)) return 0;
    /* The builtin raises it again. */
    if (PySlice_Unpack((PyObject *)slice, &start, &stop, &step) < 0) return PyErr_Clear(), 0;
    Py_ssize_t count = PySlice_AdjustIndices(Py_SIZE(self), &start, &stop, step);
    for (Py_ssize_t i = 0; i < count && count <= LONGEST_SLICE; i++)
        __builtin_prefetch(item_at(self, start + i * step));
    for (Py_ssize_t i = 0; i < count && count <= LONGEST_SLICE; i++)
        if (lend(self, start + i * step) < 0) return -1;
    return 0;
}

static PyObject *index_sequence(PyObject *self, PyObject *key) {
    binaryfunc subscript = (PyList_Check(self) ? &PyList_Type : &PyTuple_Type)->tp_as_mapping->mp_subscript;
    settle_if_due();
    if (PySlice_Check(key) && lend_slice(self, (PySliceObject *)key) < 0) return NULL;
    if (!PyIndex_Check(key)) return subscript(self, key);
    PyObject *index = PyNumber_Index(key);
    if (!index) return NULL;
    Py_ssize_t position = PyNumber_AsSsize_t(index, NULL);
    Py_SETREF(index,
              lend(self, position < 0 ? position + Py_SIZE(self) : position) < 0 ? NULL : subscript(self, index));
    return index;
}

/* Unless its keys are all strings, a dict's own lookup writes to the reference count of the key that it compares. */
static int are_equal_keys(PyObject *key, PyObject *stored) {
    if (key == stored) return 1;
    if (!stored || Py_TYPE(key) != Py_TYPE(stored)) return 0;
    if (PyTuple_CheckExact(key)) {
        int equal = Py_SIZE(key) == Py_SIZE(stored);
        for (Py_ssize_t i = 0; equal && i < Py_SIZE(key); i++)
            equal = are_equal_keys(PyTuple_GET_ITEM(key, i), PyTuple_GET_ITEM(stored, i));
        return equal;
    }
    return is_answer(Py_TYPE(key)->tp_richcompare(key, stored, Py_EQ), Py_True);
}

/* The value of a plain key, borrowed, or NULL if the dict must look for it or there is an exception. */
static PyObject *find_value(PyObject *self, PyObject *key, int lending) {
    if (lending) settle_if_due();
    if (!may_lend() || !is_plain_key(key, 2)) return NULL;
    Py_hash_t hash = PyObject_Hash(key);
    Py_ssize_t slot = hash == -1 ? -1 : slot_with_hash(self, hash);
    if (slot < 0) return PyErr_Clear(), NULL;
    if (lending && lend(self, slot + 1) < 0) return NULL;
    return are_equal_keys(key, item_at(self, slot)) ? item_at(self, slot + 1) : NULL;
}

static PyObject *index_dict(PyObject *self, PyObject *key) {
    PyObject *value = find_value(self, key, 1);
    return value || PyErr_Occurred() ? Py_XNewRef(value) : PyDict_Type.tp_as_mapping->mp_subscript(self, key);
}

static PyObject *get_from_dict(PyObject *self, PyObject *arguments) {
    PyObject *key, *fallback = Py_None;
    if (!PyArg_UnpackTuple(arguments, "get", 1, 2, &key, &fallback)) return NULL;
    PyObject *value = find_value(self, key, 1);
    if (!value && !PyErr_Occurred()) value = PyDict_GetItemWithError(self, key);
    return PyErr_Occurred() ? NULL : Py_NewRef(value ? value : fallback);
}

static int dict_contains(PyObject *self, PyObject *key) {
    return !has_only_text_keys(self) && find_value(self, key, 0) ? 1 : PyDict_Contains(self, key);
}

/* ---- Iterating. The builtin's iterator does it, and this lends each record just before its turn. ---- */

typedef struct { PyObject_HEAD PyObject *builtin, *container; Py_ssize_t slot, passed; int with_keys; } Iterator;

static Py_ssize_t length_of(PyObject *container) {
    return PyDict_Check(container) ? PyDict_GET_SIZE(container) : Py_SIZE(container);
}

static PyObject *next_item(Iterator *self) {
    settle_if_due();
    if (PyDict_Check(self->container)) {
        while (self->slot < count_slots(self->container) && !item_at(self->container, self->slot + 1)) self->slot += 2;
        if (self->with_keys && lend(self->container, self->slot) < 0) return NULL;
        self->slot++;
    }
    if (lend(self->container, self->slot++) < 0) return NULL;
    if (reads_left <= 0 && ++self->passed == length_of(self->container) / 4 * 3)
        map_set(&lenders, self->container, SCANNED);
    return Py_TYPE(self->builtin)->tp_iternext(self->builtin);
}

static int visit_iterator(Iterator *self, visitproc visit, void *arg) {
    Py_VISIT(self->builtin);
    return 0;
}

static void free_iterator(Iterator *self) {
    PyObject_GC_UnTrack(self);
    Py_DECREF(self->builtin);
    PyObject_GC_Del(self);
}

/* That includes `__class__` and `__reduce_ex__`. */
static PyObject *builtins_attribute(Iterator *self, PyObject *name) {
    int is_ours =
        !PyUnicode_CompareWithASCIIString(name, "__next__") || !PyUnicode_CompareWithASCIIString(name, "__iter__");
    return is_ours ? PyObject_GenericGetAttr((PyObject *)self, name) : PyObject_GetAttr(self->builtin, name);
}

static PyObject *length_hint(Iterator *self, PyObject *unused) {
    return PyObject_CallMethod(self->builtin, "__length_hint__", NULL);
}

static PyMethodDef iterator_methods[] = {{"__length_hint__", (PyCFunction)length_hint, METH_NOARGS, NULL},
                                         {NULL, NULL, 0, NULL}};

static PyTypeObject iterator_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "flatload.iterator",
    .tp_basicsize = sizeof(Iterator),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_dealloc = (destructor)free_iterator,
    .tp_traverse = (traverseproc)visit_iterator,
    .tp_getattro = (getattrofunc)builtins_attribute,
    .tp_iter = PyObject_SelfIter,
    .tp_iternext = (iternextfunc)next_item,
    .tp_methods = iterator_methods,
};

/* Takes over `builtin`. The container is borrowed, since one that lends is never freed. */
static PyObject *lend_ahead_of(PyObject *builtin, PyObject *container, int with_keys) {
    Iterator *self =
        builtin && reads_left > 0 && map_get(&lenders, container) ? PyObject_GC_New(Iterator, &iterator_type) : NULL;
    if (!self) return builtin ? (PyErr_Clear(), builtin) : NULL;
    self->builtin = builtin, self->container = container, self->slot = self->passed = 0, self->with_keys = with_keys;
    PyObject_GC_Track(self);
    return (PyObject *)self;
}

static PyObject *iterate_sequence(PyObject *self) {
    return lend_ahead_of((PyList_Check(self) ? &PyList_Type : &PyTuple_Type)->tp_iter(self), self, 0);
}

/* A dict's views are the real ones, with a subclass that only iterates differently. */
static PyObject *iterate_view(PyObject *view) {
    PyObject *dict = FIELD(view, sizeof(PyObject));
    return lend_ahead_of(Py_TYPE(view)->tp_base->tp_iter(view), dict, PyDictItems_Check(view));
}

static PyTypeObject values_type = {PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dict_values", .tp_iter = iterate_view};
static PyTypeObject items_type = {PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dict_items", .tp_iter = iterate_view};

static PyObject *view_of(PyObject *self, const char *method, PyTypeObject *type) {
    PyObject *view = PyObject_CallMethod((PyObject *)&PyDict_Type, method, "(O)", self);
    if (view) Py_SET_TYPE(view, type);
    return view;
}

static PyObject *values_of(PyObject *self, PyObject *unused) { return view_of(self, "values", &values_type); }
static PyObject *items_of(PyObject *self, PyObject *unused) { return view_of(self, "items", &items_type); }

/* ---- The module ---- */

static PyObject *methods_for(PyObject *module, PyObject *type) {
    static PyMethodDef sequence[] = {{"__getitem__", index_sequence, METH_O, NULL}, {NULL, NULL, 0, NULL}};
    static PyMethodDef mapping[] = {
        {"__getitem__", index_dict, METH_O, NULL}, {"get", get_from_dict, METH_VARARGS, NULL},
        {"values", values_of, METH_NOARGS, NULL},  {"items", items_of, METH_NOARGS, NULL}, {NULL, NULL, 0, NULL},
    };
    int is_dict = type == (PyObject *)&PyDict_Type;
    if (!is_dict && type != (PyObject *)&PyList_Type && type != (PyObject *)&PyTuple_Type)
        return PyErr_Format(PyExc_TypeError, "expected list, tuple or dict");
    PyObject *methods = PyDict_New();
    for (PyMethodDef *method = is_dict ? mapping : sequence; methods && method->ml_name; method++) {
        PyObject *descriptor = PyDescr_NewMethod((PyTypeObject *)type, method);
        if (!descriptor || PyDict_SetItemString(methods, method->ml_name, descriptor) < 0) Py_CLEAR(methods);
        Py_XDECREF(descriptor);
    }
    return methods;
}

static PyMethodDef real_id, our_id;

static PyObject *id_of_original(PyObject *module, PyObject *object) {
    return real_id.ml_meth(module, original_of(object));
}

/* Changing the function itself also reaches the names that were bound to it before the fork. */
static int replace_id_and_hash(void) {
    PyObject *id = PyDict_GetItemString(PyEval_GetBuiltins(), "id");
    if (real_id.ml_meth || !id || !PyCFunction_CheckExact(id) || PyCFunction_GET_FLAGS(id) != METH_O) return 0;
    our_id = real_id = *((PyCFunctionObject *)id)->m_ml;
    our_id.ml_meth = id_of_original;
    ((PyCFunctionObject *)id)->m_ml = &our_id;
    PyObject *hash = PyObject_GetAttrString((PyObject *)&PyBaseObject_Type, "__hash__");
    if (!hash) return -1;
    /* What `super().__hash__()` calls. */
    if (KNOWN_PYTHON) ((PyWrapperDescrObject *)hash)->d_wrapped = hash_of_original;
    Py_DECREF(hash);
    return 0;
}

static PyObject *start_lending(PyObject *module, PyObject *arguments) {
    PyObject *container;
    PyTypeObject *subclass;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "OO!n", &container, &PyType_Type, &subclass, &size)) return NULL;
    PyTypeObject *type = Py_TYPE(container);
    if (subclass->tp_base != type || subclass->tp_basicsize != type->tp_basicsize ||
        has_dict(subclass) != has_dict(type))
        return PyErr_Format(PyExc_TypeError, "expected a direct subclass of the container's type, of the same layout");
    if (!is_python_class(type)) {
        Py_SET_TYPE(container, (PyTypeObject *)Py_NewRef(subclass));
    } else { /* Python's own assignment knows what an instance's attributes need. */
        PyObject *name = PyUnicode_FromString("__class__");
        int result = name ? PyObject_GenericSetAttr(container, name, (PyObject *)subclass) : -1;
        Py_XDECREF(name);
        if (result < 0) return NULL;
    }
    Py_INCREF(container); /* Loans borrow it, and freeing it would write to every page of its records. */
    map_set(&lenders, container, LENDING);
    most_kept_bytes += size / 64, most_held_bytes += size / 32;

    subclass->tp_as_mapping->mp_subscript = PyDict_Check(container) ? index_dict : index_sequence;
    if (type->tp_iter == PyList_Type.tp_iter || type->tp_iter == PyTuple_Type.tp_iter)
        subclass->tp_iter = iterate_sequence;
    if (PyDict_Check(container)) subclass->tp_as_sequence->sq_contains = dict_contains;
    return replace_id_and_hash() < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *end_batch(PyObject *module, PyObject *argument) {
    Py_ssize_t samples = PyLong_AsSsize_t(argument);
    if (samples == -1 && PyErr_Occurred()) return NULL;
    batch++;
    settle_loans(1);
    reads_left = 4096 + READS_PER_SAMPLE * samples;
    return PyLong_FromSsize_t(recent.count + kept.count);
}

static PyObject *set_types(PyObject *module, PyObject *arguments) {
    if (!PyArg_ParseTuple(arguments, "O!OO!", &PyType_Type, &decimal_type, &negate_decimal, &PyTuple_Type,
                          &constant_types))
        return NULL;
    Py_INCREF(arguments);
    Py_RETURN_NONE;
}

static PyObject *set_tensor_layout(PyObject *module, PyObject *arguments) {
    if (!PyArg_ParseTuple(arguments, "nnnOOOOOO", &torch.impl_offset, &torch.shape_offset, &torch.storage_object_offset,
                          &torch.plain, &torch.borrowing, &torch.make_blanks, &torch.has_mode, &torch.requires_grad,
                          &torch.grad))
        return NULL;
    Py_INCREF(arguments);
    torch.type = Py_TYPE(torch.plain);
    Py_RETURN_NONE;
}

static const Index *index_in(PyObject *table) {
    return PyCapsule_IsValid(table, "index") ? PyCapsule_GetPointer(table, "index") : NULL;
}

static PyObject *use_index(PyObject *module, PyObject *arguments) {
    PyObject *holders, *table;
    if (!PyArg_ParseTuple(arguments, "O!O", &PyTuple_Type, &holders, &table)) return NULL;
    Py_INCREF(arguments); /* Loans borrow the holders. */
    slot_index = (SlotIndex){holders, index_in(table)};
    Py_RETURN_NONE;
}

/* Survey the record at a position of a container. Returns -1 if there is none, or another survey may be under way. */
static int survey_position(PyObject *container, Py_ssize_t position, SlotIndex index, int trusting) {
    Py_ssize_t slot = PyDict_Check(container) ? 2 * position + 1 : position;
    if (!item_at(container, slot) || busy) return -1;
    SlotIndex in_use = slot_index;
    slot_index = index, survey.trusting = trusting;
    int copied = survey_record((Place){container, slot, 0}, item_at(container, slot));
    slot_index = in_use, survey.trusting = 0;
    return copied;
}

static PyObject *parts_held_elsewhere(PyObject *module, PyObject *arguments) {
    PyObject *container, *found;
    Py_ssize_t position;
    if (!PyArg_ParseTuple(arguments, "On", &container, &position) || !(found = PyList_New(0))) return NULL;
    if (survey_position(container, position, (SlotIndex){NULL, NULL}, 1) < 0) return found;
    for (Py_ssize_t i = 0; i < survey.parts.count && Py_SIZE(found) < 32; i++) {
        PyObject *part = survey.parts.items[i].original;
        if (Py_REFCNT(part) > Py_MAX(map_get(&survey.seen, part) + !i, 1) && PyList_Append(found, part) < 0)
            return Py_DECREF(found), NULL;
    }
    return found;
}

/* Of the surveyed record's parts that aren't copied, the likely costliest. NULL if all are common ones. */
static PyObject *costliest_by_reference(void) {
    PyObject *costliest = NULL;
    Py_ssize_t most = 0;
    for (Py_ssize_t k = 0; k < survey.links.count; k++) {
        PyObject *object = survey.references.items[k];
        if (survey.links.items[k] == COMMON || survey.links.items[k] == NUMBER || link_at(k) >= 0) continue;
        Py_ssize_t cost = cost_of_touching(object, Py_REFCNT(object)) * (PyObject_IS_GC(object) ? 8 : 1);
        if (cost > most) costliest = object, most = cost;
    }
    return costliest;
}

static PyObject *passed_by_reference(PyObject *module, PyObject *arguments) {
    PyObject *container, *holders, *table;
    Py_ssize_t position;
    if (!PyArg_ParseTuple(arguments, "OnO!O", &container, &position, &PyTuple_Type, &holders, &table)) return NULL;
    int copied = survey_position(container, position, (SlotIndex){holders, index_in(table)}, 0);
    if (copied < 0) Py_RETURN_NONE;
    PyObject *root = item_at(container, PyDict_Check(container) ? 2 * position + 1 : position);
    if (survey.is_too_large) return Py_BuildValue("Os", root, "size");
    PyObject *cause = costliest_by_reference();
    if (!cause && (copied || Py_REFCNT(root) > MOST_HOLDERS)) Py_RETURN_NONE;
    if (!cause || (!copied && !survey.places.count && Py_REFCNT(root) > 1)) cause = root;
    int has_holders = Py_REFCNT(cause) > 1 && kind_of(Py_TYPE(cause)) != UNKNOWN;
    PyObject *passed = copied ? cause : root;
    if (count_items(cause, kind_of(Py_TYPE(cause))) > MOST_REFERENCES) return Py_BuildValue("Os", passed, "size");
    return has_holders ? Py_BuildValue("Os", passed, "holders") : PyTuple_Pack(2, passed, Py_TYPE(cause));
}

/* The candidates are asked for here, because no other thread may run while they are held: it may be building one. */
static PyObject *find_holders(PyObject *module, PyObject *arguments) {
    PyObject *get_candidates, *objects, *candidates;
    Py_ssize_t least;
    if (!PyArg_ParseTuple(arguments, "OO!n", &get_candidates, &PyList_Type, &objects, &least)) return NULL;
    if (!(candidates = PyObject_CallNoArgs(get_candidates))) return NULL;
    int collecting = PyGC_Disable();
    PyObject *found = PyList_New(0);
    Map wanted = {NULL, 0, 0}, none = wanted;
    /* The odd addresses make room, so that most misses take one step. */
    for (Py_ssize_t i = 0; i < 8 * Py_SIZE(objects); i++)
        map_set(&wanted, i % 8 ? (void *)(16 * i + 1) : PyList_GET_ITEM(objects, i / 8), 1);
    for (Py_ssize_t i = 0; found && i < count_slots(candidates); i++) {
        PyObject *one = item_at(candidates, i);
        Py_ssize_t slots = count_slots(one), size = slots >= 16 && has_groups(one) ? slots * 16 : slots;
        if (size < least || one == objects || (is_sequence(one) && !item_at(one, slots - 1))) continue;
        if (any_slot(one, &none, is_wanted, &wanted) && PyList_Append(found, one) < 0) Py_CLEAR(found);
    }
    PyMem_RawFree(wanted.entries);
    Py_DECREF(candidates);
    if (collecting) PyGC_Enable();
    return found;
}

static PyObject *index_slots(PyObject *module, PyObject *arguments) {
    PyObject *holders;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "O!n", &PyTuple_Type, &holders, &size)) return NULL;
    return make_index(holders, Py_MAX(size, 64) / sizeof(uint64_t));
}

static PyObject *size_of_index(PyObject *module, PyObject *holders) {
    if (!PyTuple_Check(holders)) return PyErr_Format(PyExc_TypeError, "expected a tuple");
    return PyLong_FromSize_t(count_buckets(holders) * sizeof(uint64_t));
}

static PyObject *size_of_slots(PyObject *module, PyObject *container) {
    Mirror pages = pages_of(container);
    return PyLong_FromSsize_t(sysconf(_SC_PAGESIZE) == PAGE && allocator_takes_any_pages() ? pages.stop - pages.start
                                                                                           : 0);
}

static PyObject *save_slots(PyObject *module, PyObject *arguments) {
    PyObject *container;
    int file;
    if (!PyArg_ParseTuple(arguments, "Oi", &container, &file)) return NULL;
    Mirror pages = pages_of(container);
    for (ssize_t done = 0, count; pages.start + done < pages.stop; done += count)
        if ((count = pwrite(file, pages.start + done, pages.stop - pages.start - done, done)) <= 0)
            return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

static PyObject *mirror_slots(PyObject *module, PyObject *arguments) {
    PyObject *container;
    int file;
    if (!PyArg_ParseTuple(arguments, "Oi", &container, &file)) return NULL;
    Mirror mirror = pages_of(container);
    size_t size = mirror.stop - mirror.start;
    if (!size || lseek(file, 0, SEEK_END) != (off_t)size) Py_RETURN_NONE;
    if ((mirror.contents = mmap(NULL, size, PROT_READ, MAP_SHARED, file, 0)) == MAP_FAILED) Py_RETURN_NONE;
    if (map_onto(&mirror, file)) Py_INCREF(container), PUSH(mirrors, mirror);
    Py_RETURN_NONE;
}

/* The two loops each miss the cache at every step, and apart the processor can overlap their misses. */
static PyObject *take_ints(PyObject *module, PyObject *arguments) {
    PyObject *list;
    Py_buffer places, out;
    if (!PyArg_ParseTuple(arguments, "Oy*w*", &list, &places, &out)) return NULL;
    Py_ssize_t count = places.len / 8, found = 0, done = 0;
    const int64_t *from = places.buf;
    int64_t *to = out.buf;
    for (; PyList_Check(list) && out.len == places.len && found < count; found++) {
        if (from[found] < 0 || from[found] >= PyList_GET_SIZE(list)) break;
        to[found] = (intptr_t)PyList_GET_ITEM(list, from[found]);
        __builtin_prefetch((void *)(intptr_t)to[found]);
    }
    for (int overflow = 0; done < found && PyLong_CheckExact((PyObject *)(intptr_t)to[done]); done++) {
        to[done] = PyLong_AsLongLongAndOverflow((PyObject *)(intptr_t)to[done], &overflow);
        if (overflow) break;
    }
    PyBuffer_Release(&places);
    PyBuffer_Release(&out);
    return PyBool_FromLong(done == count);
}

static PyMethodDef functions[] = {
    {"set_types", set_types, METH_VARARGS, NULL},
    {"set_tensor_layout", set_tensor_layout, METH_VARARGS, NULL},
    {"parts_held_elsewhere", parts_held_elsewhere, METH_VARARGS, NULL},
    {"passed_by_reference", passed_by_reference, METH_VARARGS, NULL},
    {"find_holders", find_holders, METH_VARARGS, NULL},
    {"index_slots", index_slots, METH_VARARGS, NULL},
    {"size_of_index", size_of_index, METH_O, NULL},
    {"use_index", use_index, METH_VARARGS, NULL},
    {"size_of_slots", size_of_slots, METH_O, NULL},
    {"save_slots", save_slots, METH_VARARGS, NULL},
    {"mirror_slots", mirror_slots, METH_VARARGS, NULL},
    {"methods_for", methods_for, METH_O, NULL},
    {"start_lending", start_lending, METH_VARARGS, NULL},
    {"end_batch", end_batch, METH_O, NULL},
    {"take_ints", take_ints, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_copy_on_read", .m_size = -1,
                                        .m_methods = functions};

PyMODINIT_FUNC PyInit__copy_on_read(void) {
    import_array();
    PyDateTime_IMPORT;
    values_type.tp_base = &PyDictValues_Type, items_type.tp_base = &PyDictItems_Type;
    if (!PyDateTimeAPI || PyType_Ready(&iterator_type) || PyType_Ready(&values_type) || PyType_Ready(&items_type))
        return NULL;
    timezone_type = Py_TYPE(PyDateTime_TimeZone_UTC);
    namespace_type = Py_TYPE(PySys_GetObject("implementation"));
    python_class = (PyTypeObject *)PyObject_CallFunction((PyObject *)&PyType_Type, "s(){}", "Example");
    no_arguments = PyTuple_New(0);
    borrowed_memory = PyCapsule_New(&borrowing, "mem_handler", NULL);
    PyObject *module = python_class && no_arguments && borrowed_memory ? PyModule_Create(&definition) : NULL;
    if (module && PyModule_AddObjectRef(module, "KNOWN_PYTHON", KNOWN_PYTHON ? Py_True : Py_False) < 0)
        Py_CLEAR(module);
    return module;
}
