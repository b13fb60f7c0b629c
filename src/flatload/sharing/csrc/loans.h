/* A loan is a copy of a record that lies in the record's slots.
 *
 * It takes over those slots' references to the originals, and holds one reference to each part of the copy. It ends
 * once nothing else refers to any part. What the program has changed is then written back, and the originals return.
 * Until then, id() and the default hash() of a copy answer as for its original.
 */

/* Copies are settled within a batch too, while the processor's cache has them. */
#define MOST_UNSETTLED_BYTES (512 << 10)

typedef struct {
    PyObject *copy, *original;
    void *extra;      /* A tensor's own storage, or else the dict of attributes that `copies` knows it by. */
    int32_t holders;  /* The copy's reference count when it was made. */
    int32_t words;    /* How many of the loan's words describe it as it was then. */
    int32_t met;      /* Scratch: the references to it that are accounted for. */
    uint8_t kind, is_constant, is_changed;
} LentPart;

/* The copy of a NUMBER lies in its loan, whose reference to it is never dropped. That spares the allocator. */
typedef union { PyObject object; PyFloatObject real; PyLongObject whole; } Number;

typedef struct { Place place; LentPart *part; PyObject **slot; } LentSlot;

typedef struct {
    Py_ssize_t part_count, number_count, slot_count, batch, bytes;
    int is_indexed;
    Number *numbers;
    LentSlot *slots;
    PyObject **words;
    LentPart parts[]; /* Those of the numbers come last. */
} Loan;
#define FOR_EACH_PART(loan, part)                                                                                      \
    for (LentPart *part = (loan)->parts; part < (loan)->parts + (loan)->part_count; part++)
#define FOR_EACH_LISTED_PART(loan, part)                                                                               \
    for (LentPart *part = (loan)->parts; part < (loan)->parts + (loan)->part_count - (loan)->number_count; part++)
#define FOR_EACH_LENT_SLOT(loan, lent)                                                                                 \
    for (LentSlot *lent = (loan)->slots; lent < (loan)->slots + (loan)->slot_count; lent++)

static VECTOR(Loan *) recent; /* Made in this batch or the one before. */
static VECTOR(Loan *) kept;   /* Older: the program holds on to a part. All of these are indexed. */
static Py_ssize_t outlasting; /* How many of `recent`, from the first, have been looked at. */
static Py_ssize_t indexed;    /* How many of `recent`, from the first, are known to be indexed. */
static Map copies;            /* The LentPart of each copy that is in a slot, or in an indexed loan. */
static Objects words;         /* Scratch. */
static Objects spent;         /* The copies of loans that have ended, holders first. */
static VECTOR(Loan *) ended;  /* Those loans. */
static int busy;              /* Python code may run while this is set, but starts and ends no loan. */
static Py_ssize_t batch, unsettled_bytes, kept_bytes, outlasting_bytes;

/* Past any of these limits, records are passed by reference. A copy that the program holds costs more than torch's
 * worker pays for the record, and a scan would take many times as long. */
static Py_ssize_t most_kept_bytes = 1 << 20;
static Py_ssize_t most_held_bytes = 4 << 20; /* That includes what the samples of one batch hold. */
static Py_ssize_t reads_left = 65536;

static Runs describe(PyObject *copy, Kind kind) {
    Runs runs = list_references(copy, kind, &words);
    PUSH(words, (void *)(intptr_t)(runs.items - runs.fields));
    list_state(copy, kind, &words);
    return runs;
}

static int can_change(Kind kind) { return kind >= ARRAY; }

/* ---- id() and hash() ---- */

static void index_loan(Loan *loan) {
    if (loan->is_indexed) return;
    loan->is_indexed = 1;
    FOR_EACH_PART(loan, part) {
        map_set(&copies, part->copy, (intptr_t)part);
        if (part->kind >= INSTANCE && has_dict(Py_TYPE(part->copy)) && (part->extra = dict_of(part->copy)))
            map_set(&copies, part->extra, (intptr_t)part);
    }
}

/* Borrowed. It is the object itself unless that is a copy. */
static PyObject *original_of(PyObject *object) {
    if (!kind_of(Py_TYPE(object)) && !is_python_class(Py_TYPE(object))) return object;
    for (; indexed < recent.count; indexed++) index_loan(recent.items[indexed]);
    LentPart *part = (LentPart *)map_get(&copies, object);
    if (!part || part->copy == object) return part ? part->original : object;
    if (dict_of(part->copy) != object) return object;
    /* If the original has no dict yet, it is known by an address inside it, which no other object has. */
    return dict_of(part->original) ? dict_of(part->original) : (PyObject *)((char *)part->original + 8);
}

static Py_hash_t hash_of_original(PyObject *object) { return PyBaseObject_Type.tp_hash(original_of(object)); }

/* ---- Ending a loan ---- */

static LentPart *part_in(Loan *loan, PyObject *object) {
    LentPart *part = object ? (LentPart *)map_get(&copies, object) : NULL;
    return part >= loan->parts && part < loan->parts + loan->part_count && part->copy == object ? part : NULL;
}

/* Whether nothing uses a part in a way that its reference count doesn't show, and a change can be written back. */
static int can_return(LentPart *part) {
    PyObject *copy = part->copy;
    if (!Py_IS_TYPE(copy, Py_TYPE(part->original))) return 0;
    if (part->kind == ARRAY && PyArray_FLAGS((PyArrayObject *)copy) & NPY_ARRAY_WRITEBACKIFCOPY) return 0;
    if (part->kind == TENSOR && !can_return_tensor(copy, part->original, part->extra)) return 0;
    /* If the original has a weak reference, the copy's first is the copy of that. Two lists of them aren't merged. */
    PyWeakReference *weak = first_weak_reference(copy);
    return !(weak && weak->wr_next && first_weak_reference(part->original)) && has_plain_contents(copy, part->kind);
}

/* Put the originals in the slots that still hold their copies. Returns whether all do. */
static int restore_slots(Loan *loan, int moved) {
    int all = 1;
    FOR_EACH_LENT_SLOT(loan, lent) {
        lent->slot = resolve(lent->place);
        if (lent->slot && *lent->slot == lent->part->copy && !(moved && part_in(loan, owner_of(lent->place))))
            *lent->slot = lent->part->original, lent->part->met++;
        else
            lent->slot = NULL, all = 0;
    }
    return all;
}

static void undo_restore(Loan *loan) {
    FOR_EACH_LENT_SLOT(loan, lent)
        if (lent->slot) *lent->slot = lent->part->copy, lent->part->met--;
}

/* For a loan in which something has changed: count the references to each part, and write the changes back. */
static int return_changes(Loan *loan) {
    index_loan(loan);
    FOR_EACH_PART(loan, part) part->met = 1;
    FOR_EACH_LISTED_PART(loan, part) {
        words.count = 0;
        if (part->kind != ATOM) list_references(part->copy, part->kind, &words);
        for (Py_ssize_t i = 0; i < words.count; i++) {
            LentPart *held = part_in(loan, words.items[i]);
            if (held) held->met++;
        }
    }
    restore_slots(loan, 1);
    int idle = !out_of_memory;
    /* Python 3.12 makes a string immortal as it interns it, as it does with those in a path. */
    FOR_EACH_PART(loan, part)
        idle &= Py_REFCNT(part->copy) == part->met || (part->is_constant && Py_REFCNT(part->copy) > 1 << 29);
    Py_ssize_t dropped_before = dropped.count;
    for (LentPart *part = loan->parts; idle && part < loan->parts + loan->part_count; part++) {
        if (!part->is_changed || part->is_constant) continue;
        words.count = 0;
        Runs runs = list_references(part->copy, part->kind, &words);
        for (Py_ssize_t i = 0; i < words.count; i++) {
            LentPart *held = part_in(loan, words.items[i]);
            if (held) words.items[i] = held->original;
        }
        idle = !out_of_memory && write_back(part->copy, part->original, part->kind, words.items, runs) == 0;
    }
    if (!idle) { /* If memory ran out half way, the originals stay alive, and the copy stays the truth. */
        PyErr_Clear();
        undo_restore(loan);
        dropped.count = dropped_before;
    }
    return idle;
}

static int do_numbers_have(Loan *loan, Py_ssize_t holders) {
    int all = 1;
    for (Py_ssize_t i = 0; i < loan->number_count; i++) all &= Py_REFCNT(&loan->numbers[i].object) == holders;
    return all;
}

/* If anything still refers to one of its numbers, its memory has to stay. */
static void free_loan(Loan *loan) {
    PyMem_Free(loan->words);
    if (do_numbers_have(loan, 1)) PyMem_Free(loan);
}

/* Returns whether the loan has ended. */
static int settle(Loan *loan) {
    int is_held = 0, is_changed = 0, as_lent = 1;
    PyObject **before = loan->words;
    out_of_memory = 0;
    Py_ssize_t in_question = loan->part_count - (do_numbers_have(loan, 2) ? loan->number_count : 0);
    for (LentPart *part = loan->parts; part < loan->parts + in_question; part++) {
        as_lent &= Py_REFCNT(part->copy) == part->holders;
        is_held |= Py_REFCNT(part->copy) > part->holders && !part->is_constant;
        if (!can_change(part->kind)) continue;
        if (!can_return(part)) return 0;
        words.count = 0;
        describe(part->copy, part->kind);
        part->is_changed = words.count != part->words || memcmp(words.items, before, words.count * sizeof *before);
        as_lent &= !part->is_changed, is_changed |= part->is_changed;
        before += part->words;
    }
    if (!is_changed && is_held) return 0;
    if (as_lent && !(as_lent = restore_slots(loan, 0))) undo_restore(loan);
    if (!as_lent && !return_changes(loan)) return 0;

    FOR_EACH_LENT_SLOT(loan, lent) {
        if (lent->slot) Py_DECREF(lent->part->copy), note_written(lent->slot);
        else PUSH(dropped, lent->part->original); /* The program has put something else there. */
        map_remove(&copies, lent->part->copy, (intptr_t)lent->part);
    }
    for (LentPart *part = loan->parts; loan->is_indexed && part < loan->parts + loan->part_count; part++)
        map_remove(&copies, part->copy, (intptr_t)part), map_remove(&copies, part->extra, (intptr_t)part);
    FOR_EACH_LISTED_PART(loan, part) {
        if (can_change(part->kind) && first_weak_reference(part->copy) && !first_weak_reference(part->original))
            move_weak_references(part->copy, part->original);
        if (part->kind == TENSOR) end_tensor_loan(part->copy, part->extra);
        if (part->kind == ATOM) Py_DECREF(part->copy);
        else PUSH(spent, part->copy);
    }
    PUSH(ended, loan);
    return 1;
}

/* A copy that still has a holder is part of a cycle, and the program may have turned the collector off. */
static void dispose_of(PyObject *copy) {
    if (Py_IS_TYPE(copy, torch.type)) return recycle_tensor(copy);
    if (Py_REFCNT(copy) > 1 && Py_TYPE(copy)->tp_clear) Py_TYPE(copy)->tp_clear(copy);
    Py_DECREF(copy);
}

/* Look at the new loans, or at all the recent ones, and at as many kept ones in turn. */
static void settle_loans(int all) {
    static Py_ssize_t next_kept, held_at_last_look;
    if (busy) return;
    /* The newest loan is often still in use. Where each is large, most would then wait for the end of the batch. */
    all |= outlasting_bytes > 2 * held_at_last_look + MOST_UNSETTLED_BYTES;
    int collecting = PyGC_Disable();
    busy = 1;
    for (Py_ssize_t left = Py_MIN(kept.count, recent.count - outlasting + 16 + kept.count / 32); left > 0; left--) {
        if (next_kept >= kept.count) next_kept = 0;
        Py_ssize_t bytes = kept.items[next_kept]->bytes;
        if (settle(kept.items[next_kept])) kept.items[next_kept] = kept.items[--kept.count], kept_bytes -= bytes;
        else next_kept++;
    }
    Py_ssize_t remaining = all ? 0 : outlasting;
    indexed = Py_MIN(indexed, remaining);
    if (all) outlasting_bytes = 0;
    for (Py_ssize_t i = remaining; i < recent.count; i++) {
        Loan *loan = recent.items[i];
        if (settle(loan)) continue;
        if (loan->batch < batch - 1) index_loan(loan), PUSH(kept, loan), kept_bytes += loan->bytes;
        else recent.items[remaining++] = loan, outlasting_bytes += loan->bytes;
    }
    recent.count = outlasting = remaining;
    if (all) held_at_last_look = outlasting_bytes;
    unsettled_bytes = 0;
    give_back_slots();
    for (Py_ssize_t i = 0; i < dropped.count; i++) Py_DECREF(dropped.items[i]);
    for (Py_ssize_t i = 0; i < spent.count; i++) dispose_of(spent.items[i]);
    for (Py_ssize_t i = 0; i < ended.count; i++) free_loan(ended.items[i]);
    dropped.count = spent.count = ended.count = busy = 0;
    if (collecting) PyGC_Enable();
}

static void settle_if_due(void) {
    if (unsettled_bytes > MOST_UNSETTLED_BYTES) settle_loans(0);
}

/* ---- Starting a loan ---- */

/* A loan for the surveyed record, which so far has only its numbers. Their copies take their places as references. */
static Loan *lend_numbers(void) {
    Py_ssize_t numbers = survey.short_numbers, count = survey.parts.count + numbers;
    size_t before_numbers = _Py_SIZE_ROUND_UP(sizeof(Loan) + count * sizeof(LentPart), 16);
    Loan *loan = PyMem_Malloc(before_numbers + numbers * sizeof(Number) + survey.places.count * sizeof(LentSlot));
    if (!loan) return NULL;
    Number *number = (Number *)((char *)loan + before_numbers);
    *loan = (Loan){count, numbers, .batch = batch, .numbers = number, .slots = (LentSlot *)(number + numbers)};
    LentPart *part = loan->parts + survey.parts.count;
    for (Py_ssize_t k = 0; number < loan->numbers + numbers; k++) {
        if (survey.links.items[k] != NUMBER) continue;
        PyObject *original = survey.references.items[k];
        if (PyFloat_CheckExact(original)) number->real = *(PyFloatObject *)original;
        else memcpy(number, original, sizeof(PyVarObject) + sizeof(digit));
        *part++ = (LentPart){&number->object, original, .holders = 2, .kind = ATOM};
        survey.references.items[k] = &number++->object;
    }
    return loan;
}

/* Complete a loan whose parts have been cloned, and put them in their slots. Returns whether that could be done. */
static int record_loan(Loan *loan) {
    Py_ssize_t count = survey.parts.count;
    words.count = 0;
    for (Part *part = survey.parts.items; part < survey.parts.items + count; part++) {
        part->runs.fields = words.count;
        if (can_change(part->kind)) describe(part->copy, part->kind);
        part->runs.end = words.count;
    }
    if (words.count && !(loan->words = PyMem_Malloc(words.count * sizeof(void *)))) return 0;
    if (!out_of_memory) PUSH(recent, loan);
    if (out_of_memory) return 0;
    if (words.count) memcpy(loan->words, words.items, words.count * sizeof(void *));
    for (Py_ssize_t i = 0; i < count; i++) {
        Part *part = &survey.parts.items[i];
        loan->parts[i] = (LentPart){part->copy,         part->original,
                                    part->extra,        .words = part->runs.end - part->runs.fields,
                                    .kind = part->kind, .is_constant = part->is_constant};
        PyTypeObject *type = Py_TYPE(part->copy);
        if (part->kind >= INSTANCE && type->tp_hash == PyBaseObject_Type.tp_hash && is_python_class(type))
            type->tp_hash = hash_of_original;
    }
    for (PartPlace *one = survey.places.items; one < survey.places.items + survey.places.count; one++) {
        LentPart *part = &loan->parts[one->part];
        *resolve(one->place) = Py_NewRef(part->copy);
        loan->slots[loan->slot_count++] = (LentSlot){one->place, part, NULL};
        map_set(&copies, part->copy, (intptr_t)part);
    }
    FOR_EACH_LISTED_PART(loan, part) part->holders = Py_REFCNT(part->copy);
    loan->bytes = survey.copied_bytes + loan->part_count * (sizeof(LentPart) + 3 * sizeof(Entry)) +
                  2 * words.count * sizeof(void *) + 128;
    unsettled_bytes += loan->bytes;
    return 1;
}

static void start_loan(void) {
    Loan *loan = lend_numbers();
    if (!loan || (clone_parts() == 0 && record_loan(loan))) return;
    for (Py_ssize_t i = 0; i < survey.parts.count; i++) Py_XDECREF(survey.parts.items[i].copy);
    PyErr_Clear();
    free_loan(loan);
}

static int may_lend(void) {
    return reads_left > 0 && !busy && kept_bytes < most_kept_bytes && kept_bytes + outlasting_bytes < most_held_bytes;
}

/* The program may make more containers of a lending class, and free those while a loan borrows them. */
static Map lenders;
enum { LENDING = 1, SCANNED }; /* The latter has passed most of its records by reference. */

/* Only ever compared. A dataset often reads one record several times in a row, and a large one is slow to survey. */
static PyObject *last_refused;
static Map large_and_refused;

static int is_worth_a_survey(PyObject *root) {
    if (!root || root == last_refused || Py_REFCNT(root) > MOST_HOLDERS || map_get(&large_and_refused, root)) return 0;
    return Py_REFCNT(root) == 1 || !map_get(&copies, root);
}

/* Put a copy in a slot, if its record can be copied. This may run Python code, and fails only if that raises. */
static int lend(PyObject *container, Py_ssize_t slot) {
    if (!may_lend() || slot > UINT32_MAX || !is_worth_a_survey(item_at(container, slot)) ||
        !map_get(&lenders, container))
        return 0;
    int result = 0;
    reads_left--;
    busy = 1;
    for (int attempt = 0; attempt < 2 && !result && item_at(container, slot); attempt++) {
        PyObject *root = item_at(container, slot);
        int collecting = PyGC_Disable(), copyable = survey_record((Place){container, slot, 0}, root);
        /* A scan has copied the page of each root. If a record has no more to it, a loan would only copy its slot's. */
        copyable &= survey.parts.count + survey.short_numbers > 1 || map_get(&lenders, container) != SCANNED;
        int lacks_blanks = copyable && survey.tensors > blanks.count;
        if (!copyable) last_refused = root;
        if (!copyable && survey.references.count > 512) map_set(&large_and_refused, root, 1);
        if (copyable && !lacks_blanks) start_loan();
        if (collecting) PyGC_Enable();
        if (!lacks_blanks) break;
        result = add_blanks(survey.tensors + 16);
    }
    busy = 0;
    return result;
}
