/* Which parts of a record are copied. There is one rule: an object is copied if every reference to it is replaced.
 *
 * A reference is replaced if it comes from another part that is copied, or from a slot that the index knows. A weak
 * reference is replaced if it is such a part itself. So nothing can see that there are two objects.
 */

/* A larger record is passed by reference. The program may want only a little of it, and a read copies it all. */
#define MOST_REFERENCES 8192
#define MOST_PLACES 1024

typedef struct {
    PyObject *original, *copy;
    uint8_t kind, is_constant; /* The latter is of a constant class, or inside such an object. */
    Runs runs;       /* In `references`. */
    void *extra;
} Part;

typedef struct { Place place; Py_ssize_t part; } PartPlace;

static struct {
    VECTOR(Part) parts; /* The root comes first, and every other part after all that hold it. */
    Objects references;
    VECTOR(Py_ssize_t) links; /* For each of those, its object's number in `parts`, or one of the values below. */
    VECTOR(PartPlace) places;
    Map seen;    /* For an object with several holders, or a weak one: how many references to it have been met. */
    Map numbers; /* For those of them that are copied: the number in `parts`, from 1. */
    Py_ssize_t tensors, short_numbers, copied_bytes, touched_bytes;
    int refused, is_too_large;
    int trusting; /* Take it that every holder will be found. */
} survey;

/* A NUMBER has one holder and is copied too. There may be very many, so they aren't listed as parts. */
enum { BY_REFERENCE = -1, COMMON = -2, LOOK_UP = -3, NUMBER = -4 };

/* What a worker copies by adding a reference to an object. Records that have it in common pay a share each. */
static Py_ssize_t cost_of_touching(PyObject *object, Py_ssize_t holders) {
    return Py_MIN(header_size(object), PAGE) * 4 / Py_MAX(holders, 4);
}

static Py_ssize_t number_of(PyObject *object) { return map_get(&survey.numbers, object) - 1; }

static Py_ssize_t add_part(PyObject *object, Kind kind, int in_constant) {
    PUSH(survey.parts, (Part){.original = object,
                              .kind = kind,
                              .is_constant = in_constant || (kind == INSTANCE && is_constant(Py_TYPE(object)))});
    if (Py_REFCNT(object) > 1 || (kind >= ARRAY && first_weak_reference(object)))
        map_set(&survey.numbers, object, survey.parts.count);
    survey.copied_bytes += header_size(object);
    if (kind == TENSOR) {
        Storage *storage = impl_of(object)->storage;
        survey.tensors++;
        if (!can_stand_in_for(storage)) survey.touched_bytes += cost_of_touching(object, storage->holders);
    }
    return survey.parts.count - 1;
}

static int is_copyable(PyObject *object, Kind kind, int in_constant) {
    /* One long list is left out by itself, at the cost of touching it. */
    if (count_items(object, kind) > MOST_REFERENCES) return survey.is_too_large |= !survey.parts.count, 0;
    if (!can_clone(object, kind, in_constant)) return 0;
    if (kind == WEAK_REFERENCE) return number_of(((PyWeakReference *)object)->wr_object) >= 0;
    PyWeakReference *weak = kind >= ARRAY ? first_weak_reference(object) : NULL;
    return !weak || (kind == INSTANCE && !weak->wr_next);
}

/* If the references that were met and the slots are all that hold the object, note those slots. */
static int accounts_for(PyObject *object, Found *found, Py_ssize_t part) {
    Py_ssize_t first = survey.places.count;
    find_slots(object, found);
    for (int i = 0; i < found->count; i++) /* A slot of a list that is copied is met as one of its references. */
        if (!found->places[i].inner ||
            (owner_of(found->places[i]) != survey.parts.items[0].original && number_of(owner_of(found->places[i])) < 0))
            PUSH(survey.places, (PartPlace){found->places[i], part});
    if (survey.trusting || map_get(&survey.seen, object) + survey.places.count - first == Py_REFCNT(object)) return 1;
    survey.places.count = first;
    return 0;
}

/* Meet a reference from a part that is copied. Returns its link. */
static Py_ssize_t meet(PyObject *object, int in_constant) {
    Py_ssize_t holders = object ? Py_REFCNT(object) : 0;
    if (!object || holders > MOST_HOLDERS) return COMMON;
    Kind kind = kind_of(Py_TYPE(object));
    if (holders == 1) {
        if (is_copyable(object, kind, in_constant)) return add_part(object, kind, in_constant);
        /* The program can see such an object die once it leaves its record, and the original keeps it alive. */
        survey.refused |= Py_TYPE(object)->tp_finalize || first_weak_reference(object);
        survey.touched_bytes += cost_of_touching(object, 1);
        return BY_REFERENCE;
    }
    intptr_t seen = map_get(&survey.seen, object);
    map_set(&survey.seen, object, seen + 1);
    if (number_of(object) >= 0) { /* Unless it is the root, this holder was taken for a slot, and comes too late. */
        survey.refused |= number_of(object) > 0;
        return LOOK_UP;
    }
    if (!seen) survey.touched_bytes += cost_of_touching(object, holders);
    Found found;
    found.count = 0;
    if (is_copyable(object, kind, 0) && accounts_for(object, &found, survey.parts.count)) {
        survey.touched_bytes -= cost_of_touching(object, holders);
        add_part(object, kind, 0);
    }
    return LOOK_UP;
}

static int is_number(PyObject *object) { return object && Py_REFCNT(object) == 1 && is_short_number(object); }

/* Each step misses the processor's cache, and taking it for all of these references at once overlaps the misses. */
static void prefetch_references(Py_ssize_t first) {
    static Objects shared;
    PyObject **start = survey.references.items + first, **end = survey.references.items + survey.references.count;
    shared.count = 0;
    for (PyObject **one = start; one < end; one++) __builtin_prefetch(*one);
    for (PyObject **one = start; one < end; one++) {
        if (!*one) continue;
        if (PyList_CheckExact(*one)) __builtin_prefetch(((PyListObject *)*one)->ob_item);
        if (PyDict_CheckExact(*one))
            for (int line = 0; line < 3; line++)
                __builtin_prefetch((char *)((PyDictObject *)*one)->ma_keys + 64 * line);
        if (slot_index.index && has_few_holders(*one)) prefetch_bucket(*one), PUSH(shared, *one);
    }
    for (Py_ssize_t i = 0; i < shared.count; i++) find_slots(shared.items[i], NULL);
}

static void meet_references(Part part) {
    Runs runs = part.runs;
    /* A class holds the names of its instances' attributes, once for all of them. */
    Py_ssize_t names_end = part.kind == DICT && KNOWN_PYTHON && shares_keys(part.original) ? runs.end : runs.items;
    for (Py_ssize_t k = runs.fields; k < runs.end; k++) {
        PyObject *object = survey.references.items[k];
        int is_name = k < names_end && k >= runs.attributes && (k - runs.attributes) % 2 == 0;
        if (is_name && k < runs.items && dict_of(part.original)) is_name = shares_keys(dict_of(part.original));
        Py_ssize_t link = is_name ? COMMON : is_number(object) ? NUMBER : meet(object, part.is_constant);
        survey.short_numbers += link == NUMBER;
        PUSH(survey.links, link);
    }
    survey.copied_bytes += 8 * (runs.end - runs.fields);
}

/* Returns whether the record in this slot is to be copied. It fills `survey`, and writes to no object. */
static int survey_record(Place place, PyObject *root) {
    survey.parts.count = survey.references.count = survey.links.count = survey.places.count = 0;
    survey.tensors = survey.short_numbers = survey.copied_bytes = survey.touched_bytes = 0;
    survey.refused = survey.is_too_large = out_of_memory = 0;
    map_clear(&survey.seen), map_clear(&survey.numbers);
    Kind kind = kind_of(Py_TYPE(root));
    if (Py_REFCNT(root) > MOST_HOLDERS || !is_replaceable(place, root) || !is_copyable(root, kind, 0)) return 0;
    add_part(root, kind, 0);
    if (Py_REFCNT(root) > 1) prefetch_bucket(root);

    for (Py_ssize_t met = 0, listed = 0; met < survey.parts.count && !out_of_memory;) {
        Py_ssize_t first = survey.references.count;
        for (; listed < survey.parts.count && survey.references.count < first + 256; listed++) {
            Part *part = &survey.parts.items[listed];
            if (survey.references.count + count_items(part->original, part->kind) > MOST_REFERENCES)
                return survey.is_too_large = 1, 0;
            if (part->kind != ATOM) part->runs = list_references(part->original, part->kind, &survey.references);
        }
        prefetch_references(first);
        for (; met < listed && !out_of_memory; met++) {
            if (survey.parts.items[met].kind == ATOM) continue;
            if (survey.places.count > MOST_PLACES) return survey.is_too_large = 1, 0;
            meet_references(survey.parts.items[met]);
        }
    }
    if (out_of_memory) return 0;
    survey.copied_bytes += 32 * survey.short_numbers;

    for (Part *part = survey.parts.items; survey.numbers.count && part < survey.parts.items + survey.parts.count;
         part++)
        if (part->kind == INSTANCE && first_weak_reference(part->original)) {
            int found = 0;
            for (Part *other = part; other < survey.parts.items + survey.parts.count && !found; other++)
                found = other->original == (PyObject *)first_weak_reference(part->original);
            survey.refused |= !found;
        }
    if (Py_REFCNT(root) == 1) {
        PUSH(survey.places, (PartPlace){place, 0});
    } else { /* It is settled last, since its own parts may refer to it. */
        Found found;
        found.count = 0;
        add_found(&found, place, root);
        if (!accounts_for(root, &found, 0)) return 0;
    }
    /* A copy refers to the parts that are passed by reference even if the program never reads them. That must not
     * cost much more than reading the original's first level, which torch's worker would do. */
    return !survey.refused && !out_of_memory &&
           survey.touched_bytes <= 2 * header_size(root) + survey.copied_bytes / 32;
}

static Py_ssize_t link_at(Py_ssize_t reference) {
    Py_ssize_t link = survey.links.items[reference];
    return link == LOOK_UP ? number_of(survey.references.items[reference]) : link;
}

static PyObject *empty_copy(Part *part) {
    return part->copy ? part->copy : (part->copy = new_empty(part->original, part->kind));
}

/* Clone the surveyed parts, last first. Only the root and what is weakly held can be needed before their turn. */
static int clone_parts(void) {
    PyObject **references = survey.references.items;
    for (Part *part = survey.parts.items + survey.parts.count; part-- > survey.parts.items;) {
        for (Py_ssize_t k = part->runs.fields, link; k < part->runs.end; k++)
            if ((link = link_at(k)) >= 0 && !(references[k] = empty_copy(&survey.parts.items[link]))) return -1;
        PyObject *original = part->original;
        if (part->kind == ATOM) {
            part->copy = clone_atom(original);
        } else if (part->kind >= INSTANCE) {
            if (!empty_copy(part) || fill(part->copy, original, part->kind, references, part->runs) < 0) return -1;
        } else if (part->kind == VALUE) {
            part->copy = clone_value(original, references + part->runs.fields);
        } else if (part->kind == ARRAY) {
            part->copy = clone_array((PyArrayObject *)original, references[part->runs.fields]);
        } else if (part->kind == TENSOR) {
            part->copy = clone_tensor(original, &part->extra);
        } else {
            PyObject *referent = empty_copy(&survey.parts.items[number_of(((PyWeakReference *)original)->wr_object)]);
            part->copy = referent ? PyWeakref_NewRef(referent, NULL) : NULL;
        }
        if (!part->copy || (part->kind == ATOM && Py_REFCNT(part->copy) > 1)) return -1; /* Such as Python's own 0. */
    }
    return 0;
}
