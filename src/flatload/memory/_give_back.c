/* Giving back the pages that a forked worker has copied but not changed. mirror.py decides where and when.
 *
 * The mirror is a sparse file that all workers share, in which a chunk of the heap lies at its own address. A worker
 * maps a chunk onto it privately, keeping each page that differs. From then on, dropping a private page that equals
 * the mirror's changes nothing that the program can see.
 *
 * Hazards:
 * - Nothing may write to a page between its comparison and its dropping. So this blocks signals and parks every other
 *   thread in a signal handler, where it is in no system call of its own. The handler and the kernel still write to a
 *   parked thread's stack and thread-local storage, so those are left alone.
 * - A parked thread may hold any lock, such as malloc's. So nothing here allocates while threads are parked.
 * - The kernel or a device may hold a page for I/O, and would go on using the old one. So this does nothing in a
 *   process that has pinned or locked pages, or a ring for asynchronous I/O.
 * - A page of the mirror must never change while anyone may read it. The worker that claims a chunk writes it, once.
 * - The program may unmap a chunk and use the address for something else, or map a file over it. So what is mapped
 *   where is read from the kernel here, while no other code can run.
 * - MADV_DONTNEED on a mirrored page gives the mirror's bytes, and not zeros. jemalloc and others rely on the zeros,
 *   so only memory that is known to be pymalloc's or glibc's is mirrored. Its looks are no evidence: pymalloc is asked,
 *   and the brk heap counts only if glibc's chunks account for every byte of it.
 * - A mapping that is listed as readable may have guard pages. So the kernel is asked before a page is first read.
 */
#define _GNU_SOURCE 1
#include <Python.h>
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <ucontext.h>

#define PAGE 4096UL
#define PAGES 64UL
#define CHUNK (PAGES * PAGE)
#define POOL (4 * PAGE)
#define SCRATCH (66 * CHUNK)  /* Two chunks, and room for the text of /proc/self/maps. */
#define MOST_MAPPINGS 30000 /* Linux allows 65,530, and a MAP_FIXED that fails may lose what was there. */
#define NOT_ANONYMOUS (1ULL << 61)
#define EXCLUSIVE (1ULL << 56)
#define LEAST_GLIBC_CHUNK 32
#define MOST_THREADS 1024
#define SECONDS_TO_PARK 1.0
#define LONGEST_YIELDING_TURN 100e-6 /* In seconds. A thread that is preempted has had a millisecond or so. */

/* Reading /proc */

/* Returns the size of the text, or 0 if it can't all be read. */
static size_t read_text(int folder, const char *path, char *text, size_t room) {
    size_t size = 0;
    ssize_t count = -1;
    int file = openat(folder, path, O_RDONLY | O_CLOEXEC);
    while (file >= 0 && (count = read(file, text + size, room - 1 - size)) > 0) size += count;
    if (file >= 0) close(file);
    text[size] = 0;
    return count || size == room - 1 ? 0 : size;
}

/* A field of a status file, with all bits set if it is missing. */
static unsigned long long field(const char *status, const char *name, int base) {
    const char *found = strstr(status, name);
    return found ? strtoull(found + strlen(name), NULL, base) : ~0ULL;
}

/* Whether `holds` is true of every entry of a folder. opendir would allocate. */
static int for_all(const char *path, int (*holds)(int folder, const char *name)) {
    _Alignas(struct dirent64) char entries[4096];
    long size = -1;
    int folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC), all = folder >= 0;
    while (all && (size = syscall(SYS_getdents64, folder, entries, sizeof entries)) > 0)
        for (long at = 0; all && at < size; at += *(unsigned short *)(entries + at + offsetof(struct dirent64, d_reclen))) {
            const char *name = entries + at + offsetof(struct dirent64, d_name);
            all = *name == '.' || holds(folder, name);
        }
    if (folder >= 0) close(folder);
    return all && !size;
}

/* Parking the other threads
 *
 * A signal can end a system call with EINTR, which its caller may not expect. So the way to a thread depends on what it
 * is doing, and if any is in a call that can't be resumed, none is disturbed.
 * - One that waits is sent the signal, and the handler resumes the wait.
 * - One that runs gets it from a timer on its own CPU time, which the kernel checks on its way back to user code.
 * - One that spins by yielding on a crowded machine, as OpenCV's do, gets no CPU time to speak of. It is sent the signal,
 *   which it finds when its yield returns.
 * The signal is one that has no handler and that no thread blocks, and it is ours only meanwhile.
 */

#if defined(__x86_64__)
#define CALL_SIZE 2
#define PC(context) (context)->uc_mcontext.gregs[REG_RIP]
#define SP(context) (context)->uc_mcontext.gregs[REG_RSP]
#define RESULT(context) (context)->uc_mcontext.gregs[REG_RAX]
#define SECOND_ARGUMENT(context) (context)->uc_mcontext.gregs[REG_RSI]
#define UNDER_RESULT(wait) (wait).call
#elif defined(__aarch64__)
#define CALL_SIZE 4
#define PC(context) (context)->uc_mcontext.pc
#define SP(context) (context)->uc_mcontext.sp
#define RESULT(context) (context)->uc_mcontext.regs[0]
#define SECOND_ARGUMENT(context) (context)->uc_mcontext.regs[1]
#define UNDER_RESULT(wait) (wait).arguments[0]
#endif

enum { RELEASED, WANTED, PARKED };
enum { STUCK, RUNNING, WAITING };

typedef struct {
    long call;
    unsigned long arguments[6], sp, pc;
} Wait;

typedef struct {
    int id, state, timer, was_sent;
    Wait wait;
    unsigned long long sleeps, turns; /* Its context switches, voluntary and not, and its CPU time, when last noted. */
    double seconds;
    uintptr_t stack, storage;
} Thread;

static struct {
    Thread threads[MOST_THREADS]; /* The first is the one that parks the others. */
    int count, signal;
    unsigned long long blocked; /* The signals that any thread blocks. */
    double deadline;
} parking;

static double seconds_on(clockid_t clock) {
    struct timespec time = {0};
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

/* This is how Linux numbers the clock of a thread's CPU time. */
static clockid_t clock_of(const Thread *thread) { return ~(unsigned)thread->id << 3 | 6; }

static int pause_within_deadline(void) { return seconds_on(CLOCK_MONOTONIC) < parking.deadline && (usleep(200), 1); }

/* A futex may always wake for no reason, and the other calls can be made again because their deadlines stay put. */
static int can_resume(const Wait *wait) {
    int operation = wait->arguments[1] & FUTEX_CMD_MASK;
    switch (wait->call) {
#ifdef CALL_SIZE
    case SYS_futex: return operation == FUTEX_WAIT || operation == FUTEX_WAIT_BITSET;
    case SYS_clock_nanosleep: return wait->arguments[1] & TIMER_ABSTIME;
#ifdef SYS_epoll_wait
    case SYS_epoll_wait: return (int)wait->arguments[3] < 0;
#endif
    case SYS_epoll_pwait: return (int)wait->arguments[3] < 0 && !wait->arguments[4];
#endif
    default: return (void)operation, 0;
    }
}

/* If the signal has ended this wait, undo that. */
static void resume(ucontext_t *context, Wait wait) {
#ifdef CALL_SIZE
    if ((long)RESULT(context) != -EINTR || (unsigned long)PC(context) != wait.pc || (unsigned long)SP(context) != wait.sp) return;
    if ((unsigned long)SECOND_ARGUMENT(context) != wait.arguments[1]) return;
    if (wait.call == SYS_futex) RESULT(context) = 0;
    else RESULT(context) = UNDER_RESULT(wait), PC(context) -= CALL_SIZE;
#endif
}

static void stay_parked(int signal, siginfo_t *info, void *context) {
    int error = errno, id = syscall(SYS_gettid), wanted = WANTED;
    for (Thread *thread = parking.threads; thread < parking.threads + MOST_THREADS; thread++) {
        if (thread->id != id) continue;
        if (info->si_code == SI_TKILL) resume(context, thread->wait);
        thread->stack = (uintptr_t)__builtin_frame_address(0), thread->storage = (uintptr_t)&errno;
        if (__atomic_compare_exchange_n(&thread->state, &wanted, PARKED, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
            while (__atomic_load_n(&thread->state, __ATOMIC_SEQ_CST) == PARKED)
                syscall(SYS_futex, &thread->state, FUTEX_WAIT_PRIVATE, PARKED, NULL);
        break;
    }
    errno = error;
}

static int read_about(const Thread *thread, const char *name, char *text, size_t room) {
    char path[64];
    snprintf(path, sizeof path, "/proc/self/task/%d/%s", thread->id, name);
    return read_text(AT_FDCWD, path, text, room) > 0;
}

static int activity(Thread *thread) {
    char text[256];
    Wait wait = {0};
    unsigned long *a = wait.arguments;
    if (!read_about(thread, "syscall", text, sizeof text)) return STUCK;
    if (sscanf(text, "%ld %lx %lx %lx %lx %lx %lx %lx %lx", &wait.call, a, a + 1, a + 2, a + 3, a + 4, a + 5, &wait.sp, &wait.pc) < 9)
        return RUNNING; /* Or it is in a page fault. */
    return can_resume(&wait) ? (thread->wait = wait, WAITING) : STUCK;
}

/* Whether a thread has had two very short turns on a processor, with no sleep before or between them. */
static int is_yielding(Thread *thread) {
    char status[16384];
    if (!read_about(thread, "status", status, sizeof status)) return 0;
    unsigned long long sleeps = field(status, "\nvoluntary_ctxt_switches:", 10), turns = field(status, "\nnonvoluntary_ctxt_switches:", 10);
    double seconds = seconds_on(clock_of(thread));
    int is_same_spell = thread->seconds && sleeps == thread->sleeps;
    if (is_same_spell && turns < thread->turns + 2) return 0;
    if (is_same_spell && seconds - thread->seconds < LONGEST_YIELDING_TURN * (turns - thread->turns)) return 1;
    thread->sleeps = sleeps, thread->turns = turns, thread->seconds = seconds;
    return 0;
}

static int list_thread(int folder, const char *name) {
    char status[16384];
    if (atoi(name) == parking.threads[0].id) return 1;
    if (parking.count == MOST_THREADS) return 0;
    Thread *thread = &parking.threads[parking.count++];
    *thread = (Thread){.id = atoi(name), .timer = -1};
    for (int doing; (doing = activity(thread)) != STUCK && read_about(thread, "status", status, sizeof status);) {
        unsigned long long blocked = field(status, "\nSigBlk:", 16);
        /* It blocks them all for a moment while it starts, or until it has left the handler after the last pass. */
        if (~blocked >> (SIGRTMIN - 1)) return parking.blocked |= blocked, 1;
        if (doing == WAITING || !pause_within_deadline()) break;
    }
    return 0;
}

static int borrow_signal(void) {
    struct sigaction ours = {.sa_sigaction = stay_parked, .sa_flags = SA_SIGINFO | SA_RESTART | SA_ONSTACK}, theirs;
    sigset_t own;
    sigfillset(&ours.sa_mask), pthread_sigmask(SIG_BLOCK, NULL, &own);
    for (int signal = Py_MIN(SIGRTMAX, 64); signal >= SIGRTMIN; signal--)
        if (!(parking.blocked >> (signal - 1) & 1) && !sigismember(&own, signal) && !sigaction(signal, NULL, &theirs))
            if (theirs.sa_handler == SIG_DFL && !sigaction(signal, &ours, NULL)) return parking.signal = signal;
    return 0;
}

/* Takes the next step towards parking a thread, and returns whether there is still hope. */
static int approach(Thread *thread) {
    if (thread->was_sent) return !syscall(SYS_tgkill, getpid(), thread->id, 0);
    int doing = activity(thread);
    if (doing == STUCK) return 0;
    if (doing == WAITING || is_yielding(thread)) return thread->was_sent = !syscall(SYS_tgkill, getpid(), thread->id, parking.signal);
    if (thread->timer >= 0) return 1;
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = parking.signal, ._sigev_un._tid = thread->id};
    struct itimerspec soon = {.it_value.tv_nsec = 50000};
    return !syscall(SYS_timer_create, clock_of(thread), &event, &thread->timer) && !syscall(SYS_timer_settime, thread->timer, 0, &soon, NULL);
}

/* Parks the threads that there were when it began. Whatever it returns, `release_threads` must follow. */
static int park_threads(void) {
    parking.threads[0] = (Thread){.id = syscall(SYS_gettid), .stack = (uintptr_t)__builtin_frame_address(0), .storage = (uintptr_t)&errno};
    parking.count = 1, parking.signal = 0, parking.blocked = 0, parking.deadline = seconds_on(CLOCK_MONOTONIC) + SECONDS_TO_PARK;
    if (!for_all("/proc/self/task", list_thread) || (parking.count > 1 && !borrow_signal())) return 0;
    for (int i = 1; i < parking.count; i++) __atomic_store_n(&parking.threads[i].state, WANTED, __ATOMIC_SEQ_CST);
    do {
        int is_done = 1;
        for (Thread *thread = parking.threads + 1; thread < parking.threads + parking.count; thread++) {
            if (__atomic_load_n(&thread->state, __ATOMIC_SEQ_CST) == PARKED) continue;
            if (!approach(thread)) return 0;
            is_done = 0;
        }
        if (is_done) return 1;
    } while (pause_within_deadline());
    return 0;
}

static void release_threads(void) {
    if (!parking.signal) return;
    for (int i = 1; i < parking.count; i++)
        if (parking.threads[i].timer >= 0) syscall(SYS_timer_delete, parking.threads[i].timer);
    /* Only the handler can resume a wait that the signal has ended, so let it run before the signal is discarded. */
    for (Thread *thread = parking.threads + 1; thread < parking.threads + parking.count; thread++)
        while (thread->was_sent && __atomic_load_n(&thread->state, __ATOMIC_SEQ_CST) != PARKED)
            if (!approach(thread) || !pause_within_deadline()) break;
    signal(parking.signal, SIG_IGN); /* This discards it wherever it is still pending. */
    signal(parking.signal, SIG_DFL);
    for (int i = 1; i < parking.count; i++) {
        __atomic_store_n(&parking.threads[i].state, RELEASED, __ATOMIC_SEQ_CST);
        syscall(SYS_futex, &parking.threads[i].state, FUTEX_WAKE_PRIVATE, 1);
    }
}

/* A ring can lie in the program's own memory, and then only its descriptor shows. */
static int is_no_ring(int folder, const char *name) {
    char target[32] = "";
    return readlinkat(folder, name, target, sizeof target - 1) <= 0 || !strstr(target, "[io_uring]");
}

/* The count shows a thread that was started meanwhile. Once it is right, none is left to start another. */
static int is_only_writer(char *text, size_t room) {
    return read_text(AT_FDCWD, "/proc/self/status", text, room) && field(text, "\nThreads:", 10) == (size_t)parking.count &&
           !field(text, "\nVmPin:", 10) && !field(text, "\nVmLck:", 10) && for_all("/proc/self/fd", is_no_ring);
}

static int is_near_a_thread(uintptr_t chunk) {
    for (const Thread *thread = parking.threads; thread < parking.threads + parking.count; thread++)
        if (thread->stack + CHUNK - chunk < 3 * CHUNK || thread->storage + CHUNK - chunk < 3 * CHUNK) return 1;
    return 0;
}

/* Whose memory a page is */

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

static const char *(*allocator_name)(void); /* It is private to Python, so it may be missing. */

/* `is_in_arena` relies on how pymalloc works, so it is for the versions in which that is known. */
static int uses_pymalloc(void) {
#if PY_VERSION_HEX >= 0x03100000 || defined(Py_GIL_DISABLED)
    return 0;
#elif defined(WITH_PYMALLOC_RADIX_TREE) && !WITH_PYMALLOC_RADIX_TREE
    return 0; /* Without its tree, pymalloc reads an address to tell whether it is its own. */
#else
    const char *name = allocator_name ? allocator_name() : NULL;
    return name && !strcmp(name, "pymalloc"); /* It is another under any hook. */
#endif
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
static uint64_t known_pages(uintptr_t chunk, int has_pymalloc, int is_heap) {
    uint64_t known = 0;
    int in_arena = 0;
    for (uintptr_t page = 0, address = chunk; page < CHUNK / PAGE; page++, address += PAGE) {
        /* An arena may begin or end in the middle of a pool's range, so each page is asked about in turn. */
        in_arena = (address % POOL ? in_arena : has_pymalloc) && is_in_arena(address);
        if ((in_arena || (is_heap && address + PAGE <= glibc_end)) && is_readable(address)) known |= 1ULL << page;
    }
    return known;
}

/* The mirror */

enum { EMPTY, CLAIMED, WRITTEN, CONFIRMED };

typedef struct {
    int mirror, pagemap;
    const uint64_t *chunks; /* Their addresses, in order. */
    const uint8_t *offered;
    uint8_t *states;                  /* Shared between the workers. */
    uint64_t *copied, *given, *mapped; /* A bit for each page of a chunk. */
    size_t count, next;
    char *scratch;
    int has_pymalloc;
    uintptr_t heap_start;
    long forced, mappings;
} Pass;

/* Finds the next run of set bits, at or after `*first`. Returns its length in bytes, which is 0 if there is none. */
static size_t next_run(uint64_t bits, size_t *first) {
    size_t pages = 0;
    while (*first < PAGES && !(bits >> *first & 1)) ++*first;
    while (*first + pages < PAGES && bits >> (*first + pages) & 1) pages++;
    return pages * PAGE;
}

#define FOR_RUNS(page, size, bits) for (size_t page = 0, size; (size = next_run(bits, &page)); page += size / PAGE)

/* Looks at all chunks, or at those for which `only` has a bit. */
static void find_copies(int pagemap, const uint64_t *chunks, size_t count, const uint64_t *only, uint64_t *copied) {
    uint64_t entries[32 * PAGES];
    for (size_t i = 0, run; i < count; i += run) {
        run = 1;
        if (only && !only[i]) continue;
        while (run < 32 && i + run < count && chunks[i + run] == chunks[i] + run * CHUNK && (!only || only[i + run])) run++;
        ssize_t size = run * PAGES * sizeof *entries;
        if (pread(pagemap, entries, size, chunks[i] / PAGE * sizeof *entries) != size) memset(entries, 0, size);
        for (size_t k = 0; k < run; k++) {
            uint64_t bits = 0;
            for (size_t page = 0; page < PAGES; page++)
                bits |= (uint64_t)((entries[k * PAGES + page] & (EXCLUSIVE | NOT_ANONYMOUS)) == EXCLUSIVE) << page;
            copied[i + k] = bits;
        }
    }
}

/* Keeps a copy of each page that differs from the mirror's. */
static void map_pages(Pass *pass, char *chunk, uint64_t pages, uint64_t equal) {
    char *ours = pass->scratch + CHUNK;
    FOR_RUNS(first, size, pages) {
        char *start = chunk + first * PAGE;
        memcpy(ours, start, size);
        if (mmap(start, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, pass->mirror, (off_t)start) == MAP_FAILED) {
            if (mmap(start, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_ANONYMOUS, -1, 0) == MAP_FAILED)
                _exit(ENOMEM); /* The loader replaces this worker. */
            equal = 0;
        }
        for (size_t page = 0; page < size / PAGE; page++)
            if (!(equal >> (first + page) & 1)) memcpy(start + page * PAGE, ours + page * PAGE, PAGE);
        pass->mappings += 2;
    }
}

static void mirror_chunk(Pass *pass, size_t i, int is_heap) {
    char *chunk = (char *)pass->chunks[i];
    if (is_heap && !has_walked_heap) walk_heap(pass->heap_start);
    uint64_t known = known_pages((uintptr_t)chunk, pass->has_pymalloc, is_heap), equal = 0, own = pass->copied[i] & known;
    int is_ours = __atomic_load_n(&pass->states[i], __ATOMIC_ACQUIRE) == CLAIMED;
    if (!known) return;
    if (is_ours) {
        /* A page that is left out stays a hole, for which a worker that does know the page keeps its own copy. */
        FOR_RUNS(page, size, known)
            if (pwrite(pass->mirror, chunk + page * PAGE, size, (off_t)chunk + page * PAGE) != (ssize_t)size) break;
        __atomic_store_n(&pass->states[i], WRITTEN, __ATOMIC_RELEASE);
    }
    if (pread(pass->mirror, pass->scratch, CHUNK, (off_t)chunk) != CHUNK) return;
    for (size_t page = 0; page < PAGES; page++)
        if (known >> page & 1 && !memcmp(chunk + page * PAGE, pass->scratch + page * PAGE, PAGE)) equal |= 1ULL << page;
    /* A page that the chunk's writer had changed has to be copied, though this worker may not have touched it. */
    int gained = __builtin_popcountll(own & equal), forced = __builtin_popcountll(known & ~own & ~equal);
    if (forced > gained) return;
    map_pages(pass, chunk, known, equal);
    pass->mapped[i] |= known, pass->given[i] |= own & equal, pass->forced += forced;
    if (!is_ours && 2 * gained >= __builtin_popcountll(own)) __atomic_store_n(&pass->states[i], CONFIRMED, __ATOMIC_RELEASE);
}

/* The bitmaps lie in the heap themselves, so none is written between a comparison and a drop. */
static void drop_unchanged(Pass *pass, size_t i, uintptr_t start, uintptr_t stop) {
    char *chunk = (char *)pass->chunks[i];
    uint64_t equal = 0;
    for (uint64_t rest = pass->copied[i]; rest; rest &= rest - 1) {
        char *page = chunk + __builtin_ctzll(rest) * PAGE;
        if ((uintptr_t)page < start || (uintptr_t)page >= stop) continue;
        if (pread(pass->mirror, pass->scratch, PAGE, (off_t)page) == PAGE && !memcmp(pass->scratch, page, PAGE)) equal |= rest & -rest;
    }
    FOR_RUNS(page, size, equal) madvise(chunk + page * PAGE, size, MADV_DONTNEED);
    pass->given[i] |= equal;
}

/* `line` is one of /proc/self/maps. */
static void visit(Pass *pass, const struct stat *mirror, const char *line) {
    unsigned long start, stop, offset, inode;
    unsigned device_major, device_minor;
    int name = 0;
    if (sscanf(line, "%lx-%lx rw-p %lx %x:%x %lu %n", &start, &stop, &offset, &device_major, &device_minor, &inode, &name) < 6)
        return;
    int is_mirror = inode == mirror->st_ino && makedev(device_major, device_minor) == mirror->st_dev && offset == start;
    int is_heap = !inode && !strcmp(line + name, "[heap]");
    int is_anonymous = is_heap || (!inode && (!line[name] || !strcmp(line + name, "[anon:cpython:pymalloc]")));
    if (is_heap && !pass->heap_start) pass->heap_start = start;
    while (pass->next < pass->count && pass->chunks[pass->next] + CHUNK <= start) pass->next++;
    for (size_t i = pass->next; i < pass->count && pass->chunks[i] < stop; i++) {
        int is_inside = pass->chunks[i] >= start && pass->chunks[i] + CHUNK <= stop;
        int is_due = is_mirror ? pass->mapped[i] && pass->copied[i] : is_anonymous && is_inside && pass->offered[i];
        if (!is_due || is_near_a_thread(pass->chunks[i])) continue;
        if (is_mirror) drop_unchanged(pass, i, start, stop);
        else if (pass->mappings < MOST_MAPPINGS) mirror_chunk(pass, i, is_heap);
    }
}

/* Reads the whole list before it changes anything. */
static int visit_mappings(Pass *pass, char *text, size_t room) {
    struct stat mirror;
    size_t size = read_text(AT_FDCWD, "/proc/self/maps", text, room);
    if (!size || fstat(pass->mirror, &mirror) || strstr(text, "[aio]") || strstr(text, "[io_uring]")) return 0;
    for (size_t i = 0; i < size; i++) pass->mappings += text[i] == '\n';
    glibc_end = Py_MIN(glibc_end, (uintptr_t)sbrk(0)); /* What glibc has given up, another allocator may take. */
    find_copies(pass->pagemap, pass->chunks, pass->count, pass->mapped, pass->copied);
    memset(pass->given, 0, pass->count * sizeof *pass->given);
    for (char *line = text, *end; (end = memchr(line, '\n', text + size - line)); line = end + 1) {
        *end = 0;
        visit(pass, &mirror, line);
    }
    return 1;
}

static int run_pass(Pass *pass) {
    sigset_t all, before;
    pass->has_pymalloc = uses_pymalloc();
    pass->scratch = mmap(NULL, SCRATCH, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pass->scratch == MAP_FAILED) return 0;
    sigfillset(&all);
    int has_run = park_threads();
    /* While this thread blocks signals, the kernel gives the program's to any other that isn't parked. */
    if (has_run) {
        pthread_sigmask(SIG_BLOCK, &all, &before);
        has_run = is_only_writer(pass->scratch, SCRATCH) &&
                  visit_mappings(pass, pass->scratch + 2 * CHUNK, SCRATCH - 2 * CHUNK);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
    }
    release_threads();
    munmap(pass->scratch, SCRATCH);
    return has_run;
}

/* The module */

static PyObject *give_back(PyObject *module, PyObject *arguments) {
    Pass pass = {0};
    Py_buffer chunks, offered, states, bitmaps;
    if (!PyArg_ParseTuple(arguments, "iiy*y*w*w*", &pass.mirror, &pass.pagemap, &chunks, &offered, &states, &bitmaps)) return NULL;
    pass.chunks = chunks.buf, pass.offered = offered.buf, pass.states = states.buf;
    pass.count = Py_MIN(Py_MIN(chunks.len / 8, bitmaps.len / 24), Py_MIN(offered.len, states.len));
    pass.copied = bitmaps.buf, pass.given = pass.copied + pass.count, pass.mapped = pass.given + pass.count;
    int has_run = sysconf(_SC_PAGESIZE) == PAGE && run_pass(&pass);
    PyBuffer_Release(&chunks), PyBuffer_Release(&offered), PyBuffer_Release(&states), PyBuffer_Release(&bitmaps);
    return PyLong_FromLong(has_run ? pass.forced : -1);
}

static PyObject *look(PyObject *module, PyObject *arguments) {
    int pagemap;
    Py_buffer chunks, copied;
    if (!PyArg_ParseTuple(arguments, "iy*w*", &pagemap, &chunks, &copied)) return NULL;
    find_copies(pagemap, chunks.buf, Py_MIN(chunks.len, copied.len) / 8, NULL, copied.buf);
    PyBuffer_Release(&chunks), PyBuffer_Release(&copied);
    Py_RETURN_NONE;
}

static PyObject *free_pages(PyObject *module, PyObject *arguments) {
    int mirror;
    Py_buffer chunks, pages;
    if (!PyArg_ParseTuple(arguments, "iy*y*", &mirror, &chunks, &pages)) return NULL;
    for (Py_ssize_t i = 0; i < Py_MIN(chunks.len, pages.len) / 8; i++)
        FOR_RUNS(page, size, ((uint64_t *)pages.buf)[i])
            fallocate(mirror, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, ((uint64_t *)chunks.buf)[i] + page * PAGE, size);
    PyBuffer_Release(&chunks), PyBuffer_Release(&pages);
    Py_RETURN_NONE;
}

static Py_buffer fork_flag;

static void before_fork(void) {
    if (fork_flag.len) __atomic_store_n((char *)fork_flag.buf, 1, __ATOMIC_SEQ_CST);
}

static PyObject *note_forks(PyObject *module, PyObject *flag) {
    /* An earlier flag is never released, as another thread may be about to set it. */
    if (!fork_flag.obj && pthread_atfork(before_fork, NULL, NULL)) return PyErr_NoMemory();
    return PyObject_GetBuffer(flag, &fork_flag, PyBUF_WRITABLE) ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"give_back", give_back, METH_VARARGS, NULL},
    {"look", look, METH_VARARGS, NULL},
    {"free_pages", free_pages, METH_VARARGS, NULL},
    {"note_forks", note_forks, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_give_back", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__give_back(void) {
    allocator_name = dlsym(RTLD_DEFAULT, "_PyMem_GetCurrentAllocatorName");
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
