/* Giving back the pages that a forked worker has copied but not changed. mirror.py decides where and when.
 *
 * The mirror is a sparse file that all workers share, in which a chunk of the heap lies at its own address. A worker
 * maps a chunk onto it privately, keeping each page that differs. From then on, dropping a private page that equals
 * the mirror's changes nothing that the program can see.
 *
 * Hazards:
 * - Nothing may write to a page between its comparison and its dropping. So this does nothing in a process with a
 *   second thread, blocks signals, and leaves its stack and thread-local storage alone.
 * - The kernel or a device may hold a page for I/O, and would go on using the old one. So this does nothing in a
 *   process that has pinned or locked pages, or a ring for asynchronous I/O.
 * - A chunk of the mirror must never change once anyone has mapped it. The first worker to claim it writes it, once.
 * - The program may unmap a chunk and use the address for something else. So what is mapped where is read from the
 *   kernel here, while no Python code can run.
 * - MADV_DONTNEED on a mirrored page gives the mirror's bytes, and not zeros. jemalloc and others rely on the zeros,
 *   so only memory that is known to be pymalloc's or glibc's is mirrored. Its looks are no evidence: pymalloc is asked,
 *   and the brk heap counts only if glibc's chunks account for every byte of it.
 * - A mapping that is listed as readable may have guard pages. So the kernel is asked before a page is first read.
 */
#define _GNU_SOURCE 1
#include <Python.h>
#if defined(WITH_PYMALLOC_RADIX_TREE) && !WITH_PYMALLOC_RADIX_TREE
#error "Without its radix tree, pymalloc reads an address to tell whether it is its own."
#endif
#ifdef Py_GIL_DISABLED
#error "This knows pymalloc's heap, which a free-threaded Python doesn't have. Importing it would turn the GIL on."
#endif
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>

#define PAGE 4096UL
#define CHUNK (64 * PAGE)
#define POOL (4 * PAGE)
#define SCRATCH (66 * CHUNK)  /* Two chunks, and room for the text of /proc/self/maps. */
#define MOST_MAPPINGS 30000 /* Linux allows 65,530, and a MAP_FIXED that fails may lose what was there. */
#define PRESENT (1ULL << 63)
#define NOT_ANONYMOUS (1ULL << 61)
#define LEAST_GLIBC_CHUNK 32

PyAPI_FUNC(const char *) _PyMem_GetCurrentAllocatorName(void); /* Not every version's headers declare it. */

enum { EMPTY, CLAIMED, WRITTEN };

typedef struct {
    int mirror, pagemap;
    const uint64_t *chunks; /* Their addresses, in order. */
    const uint8_t *wanted;  /* Which of them this worker would write to the mirror. */
    uint8_t *states;        /* Shared between the workers. */
    Py_ssize_t count, next;
    char *scratch;
    int has_pymalloc;
    uintptr_t heap_start;
    long dropped, mappings;
} Pass;

/* The call copies its second argument in before it rejects its first, and does nothing else. */
static int is_readable(uintptr_t address) {
    return syscall(SYS_rt_sigprocmask, -1, address, NULL, _NSIG / 8) < 0 && errno == EINVAL;
}

static void *refuse_malloc(void *was_called, size_t size) { return *(int *)was_called = 1, NULL; }
static void *refuse_realloc(void *was_called, void *block, size_t size) { return NULL; }

/* To grow a block beyond its own sizes, pymalloc asks the raw allocator for a new one if the address is in one of its
 * arenas, and otherwise asks it to resize. Here both are refused, which leaves the block as it is. For an address of
 * its own pymalloc reads the start of the pool around it, and for any other it reads nothing. */
static int is_in_arena(uintptr_t address) {
    int was_called = 0;
    PyMemAllocatorEx real, refusing;
    PyMem_GetAllocator(PYMEM_DOMAIN_RAW, &real);
    refusing = (PyMemAllocatorEx){&was_called, refuse_malloc, real.calloc, refuse_realloc, real.free};
    PyMem_SetAllocator(PYMEM_DOMAIN_RAW, &refusing);
    PyObject_Realloc((void *)address, CHUNK);
    PyMem_SetAllocator(PYMEM_DOMAIN_RAW, &real);
    return was_called;
}

/* The end of the part of the brk heap that is known to be glibc's, which is 0 if none is. */
static uintptr_t glibc_end;
static int has_walked_heap;

/* Each of glibc's chunks gives its size, so they lead from the start of the heap to the break. Where another allocator
 * has moved the break, glibc leaves two chunks of under the least size, or else the chain misses the break. */
__attribute__((no_sanitize_address)) static void walk_heap(uintptr_t chunk) {
    uintptr_t end = (uintptr_t)sbrk(0), readable = 0;
    has_walked_heap = 1;
    while (chunk < end) {
        if (chunk / PAGE != readable && !is_readable(chunk)) return;
        readable = chunk / PAGE;
        size_t size = ((const size_t *)chunk)[1] & ~(size_t)1; /* Its other flags are never set in this heap. */
        if (size < LEAST_GLIBC_CHUNK || size % 16 || size > end - chunk) return;
        chunk += size;
    }
#ifdef __GLIBC__
    glibc_end = end;
#endif
}

/* A bit for each page of a chunk that is known to be pymalloc's or glibc's, and can be read. */
static uint64_t known_pages(const Pass *pass, uintptr_t chunk, int is_heap) {
    uint64_t known = 0;
    int in_arena = 0;
    for (uintptr_t page = 0, address = chunk; page < CHUNK / PAGE; page++, address += PAGE) {
        /* An arena may begin or end in the middle of a pool's range, so each page is asked about in turn. */
        in_arena = (address % POOL ? in_arena : pass->has_pymalloc) && is_in_arena(address);
        if ((in_arena || (is_heap && address + PAGE <= glibc_end)) && is_readable(address)) known |= 1ULL << page;
    }
    return known;
}

static void map_onto_mirror(Pass *pass, char *start, size_t size) {
    char *theirs = pass->scratch, *ours = pass->scratch + CHUNK;
    if (pread(pass->mirror, theirs, size, (off_t)start) != (ssize_t)size) return;
    memcpy(ours, start, size);
    if (mmap(start, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, pass->mirror, (off_t)start) == MAP_FAILED) {
        if (mmap(start, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_ANONYMOUS, -1, 0) == MAP_FAILED)
            _exit(ENOMEM); /* The loader replaces this worker. */
        memset(theirs, 0, size);
    }
    for (size_t offset = 0; offset < size; offset += PAGE)
        if (memcmp(ours + offset, theirs + offset, PAGE)) memcpy(start + offset, ours + offset, PAGE);
    pass->mappings += 2;
}

static int is_near(uintptr_t chunk, const void *address, uintptr_t margin) {
    return (uintptr_t)address + margin >= chunk && (uintptr_t)address < chunk + CHUNK + margin;
}

/* Finds the next run of set bits, at or after `*first`. Returns its length in bytes, which is 0 if there is none. */
static size_t next_run(uint64_t bits, size_t *first) {
    size_t pages = 0;
    while (*first < CHUNK / PAGE && !(bits >> *first & 1)) ++*first;
    while (*first + pages < CHUNK / PAGE && bits >> (*first + pages) & 1) pages++;
    return pages * PAGE;
}

/* A page that is left out stays a hole, for which a worker that does know the page keeps its own copy. */
static int write_chunk(const Pass *pass, uintptr_t chunk, uint64_t known) {
    for (size_t page = 0, size; (size = next_run(known, &page)); page += size / PAGE)
        if (pwrite(pass->mirror, (char *)chunk + page * PAGE, size, chunk + page * PAGE) != (ssize_t)size) return 0;
    return 1;
}

static void mirror_chunks(Pass *pass, uintptr_t start, uintptr_t stop, int is_heap) {
    for (; pass->next < pass->count && pass->chunks[pass->next] + CHUNK <= stop; pass->next++) {
        uintptr_t address = pass->chunks[pass->next];
        uint8_t *state = &pass->states[pass->next], seen = __atomic_load_n(state, __ATOMIC_ACQUIRE);
        if (address < start || !(seen == WRITTEN || (seen == EMPTY && pass->wanted[pass->next]))) continue;
        if (pass->mappings > MOST_MAPPINGS || is_near(address, &seen, CHUNK) || is_near(address, &errno, CHUNK)) continue;
        if (is_heap && !has_walked_heap) walk_heap(pass->heap_start);
        uint64_t known = known_pages(pass, address, is_heap);
        if (!known) continue;
        if (seen == EMPTY) {
            if (!__atomic_compare_exchange_n(state, &seen, CLAIMED, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) continue;
            if (!write_chunk(pass, address, known)) continue;
            __atomic_store_n(state, WRITTEN, __ATOMIC_RELEASE);
        }
        for (size_t page = 0, size; (size = next_run(known, &page)); page += size / PAGE)
            map_onto_mirror(pass, (char *)address + page * PAGE, size);
    }
}

static void drop_unchanged(Pass *pass, uintptr_t start, uintptr_t stop) {
    uint64_t *entries = (uint64_t *)(pass->scratch + CHUNK);
    while (start < stop) {
        size_t pages = Py_MIN((stop - start) / PAGE, CHUNK / sizeof *entries), size = pages * sizeof *entries;
        if (pread(pass->pagemap, entries, size, start / PAGE * sizeof *entries) != (ssize_t)size) return;
        for (size_t i = 0; i < pages; i++, start += PAGE) {
            if ((entries[i] & (PRESENT | NOT_ANONYMOUS)) != PRESENT) continue;
            if (pread(pass->mirror, pass->scratch, PAGE, start) == PAGE && !memcmp(pass->scratch, (char *)start, PAGE))
                pass->dropped += !madvise((char *)start, PAGE, MADV_DONTNEED);
        }
    }
}

/* `line` is one of /proc/self/maps. */
static void visit(Pass *pass, const struct stat *mirror, const char *line) {
    unsigned long start, stop, offset, inode;
    unsigned device_major, device_minor;
    int name = 0;
    if (sscanf(line, "%lx-%lx rw-p %lx %x:%x %lu %n", &start, &stop, &offset, &device_major, &device_minor, &inode, &name) < 6)
        return;
    if (!inode && !pass->heap_start && !strcmp(line + name, "[heap]")) pass->heap_start = start;
    if (inode == mirror->st_ino && makedev(device_major, device_minor) == mirror->st_dev && offset == start)
        drop_unchanged(pass, start, stop);
    else if (!inode && (!line[name] || !strcmp(line + name, "[heap]") || !strcmp(line + name, "[anon:cpython:pymalloc]")))
        mirror_chunks(pass, start, stop, !strcmp(line + name, "[heap]"));
}

/* Returns the size of the text, or 0 if it can't all be read. */
static size_t read_text(const char *path, char *text, size_t room) {
    size_t size = 0;
    ssize_t count = -1;
    int file = open(path, O_RDONLY | O_CLOEXEC);
    while (file >= 0 && (count = read(file, text + size, room - 1 - size)) > 0) size += count;
    if (file >= 0) close(file);
    text[size] = 0;
    return count || size == room - 1 ? 0 : size;
}

/* Reads the whole list before it changes anything, and allocates nothing until it has finished with it. */
static void visit_mappings(Pass *pass, char *text, size_t room) {
    struct stat mirror;
    size_t size = read_text("/proc/self/maps", text, room);
    if (fstat(pass->mirror, &mirror) || strstr(text, "[aio]") || strstr(text, "[io_uring]")) return;
    for (size_t i = 0; i < size; i++) pass->mappings += text[i] == '\n';
    glibc_end = Py_MIN(glibc_end, (uintptr_t)sbrk(0)); /* What glibc has given up, another allocator may take. */
    for (char *line = text, *end; (end = memchr(line, '\n', text + size - line)); line = end + 1) {
        *end = 0;
        visit(pass, &mirror, line);
    }
}

static int has_field(const char *status, const char *name, long expected) {
    const char *field = strstr(status, name);
    return field && strtol(field + strlen(name), NULL, 10) == expected;
}

/* A ring can lie in the program's own memory, and then only its descriptor shows. */
static int may_have_a_ring(void) {
    DIR *folder = opendir("/proc/self/fd");
    int found = !folder;
    for (struct dirent *entry; !found && (entry = readdir(folder));) {
        char target[32] = "";
        found = readlinkat(dirfd(folder), entry->d_name, target, sizeof target - 1) > 0 && strstr(target, "[io_uring]");
    }
    if (folder) closedir(folder);
    return found;
}

static int is_only_writer(char *text, size_t room) {
    return read_text("/proc/self/status", text, room) && has_field(text, "\nThreads:", 1) &&
           has_field(text, "\nVmPin:", 0) && has_field(text, "\nVmLck:", 0) && !may_have_a_ring();
}

static PyObject *give_back(PyObject *module, PyObject *arguments) {
    Pass pass = {.dropped = -1};
    Py_buffer chunks, wanted, states;
    if (!PyArg_ParseTuple(arguments, "iiy*y*w*", &pass.mirror, &pass.pagemap, &chunks, &wanted, &states)) return NULL;
    pass.chunks = chunks.buf, pass.wanted = wanted.buf, pass.states = states.buf;
    pass.count = Py_MIN(chunks.len / 8, Py_MIN(wanted.len, states.len));

    sigset_t all, before;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, &before);
    pass.scratch = mmap(NULL, SCRATCH, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pass.scratch != MAP_FAILED) {
        if (sysconf(_SC_PAGESIZE) == PAGE && is_only_writer(pass.scratch, SCRATCH)) {
            const char *allocator = _PyMem_GetCurrentAllocatorName(); /* It is another under any hook. */
            pass.has_pymalloc = allocator && !strcmp(allocator, "pymalloc");
            pass.dropped = 0;
            visit_mappings(&pass, pass.scratch + 2 * CHUNK, SCRATCH - 2 * CHUNK);
        }
        munmap(pass.scratch, SCRATCH);
    }
    sigprocmask(SIG_SETMASK, &before, NULL);
    PyBuffer_Release(&chunks);
    PyBuffer_Release(&wanted);
    PyBuffer_Release(&states);
    return PyLong_FromLong(pass.dropped);
}

static PyMethodDef functions[] = {{"give_back", give_back, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_give_back", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__give_back(void) { return PyModule_Create(&definition); }
