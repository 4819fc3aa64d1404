/* A stand-in for libcuda that runs kernels compiled for the host, with one fiber per CUDA thread.
 *
 * The threads of a warp meet at each shuffle, and warps run one after another from barrier to barrier. It is stricter
 * than hardware: a shuffle or barrier that some threads never reach is an error. It models no streams or speed, and of
 * races only that one order. */
#undef _FORTIFY_SOURCE /* its longjmp refuses to change stacks */
#include <pthread.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <ucontext.h>

enum { WARP = 32, BLOCK = 256, STACK = 256 << 10, INVALID_VALUE = 1, INVALID_CONTEXT = 201, NOT_FOUND = 500, FAILED = 719 };
enum Stop { SHUFFLE, BARRIER, END, DIVERGED };
typedef void (*Entry)(void **);

static struct Fiber { jmp_buf resume; enum Stop stop; uint32_t offered; } fibers[BLOCK], *current;
static uint32_t exchanged[WARP];
static jmp_buf scheduler;
static int thread, block, started, fault;
static Entry entry;
static void **parameters;
static pthread_mutex_t device = PTHREAD_MUTEX_INITIALIZER;
static __thread int context_depth;
static int the_context;
long launches;

static void stop_at(enum Stop stop) {
    current->stop = stop;
    if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

static void fiber_main(void) {
    for (;;) {
        stop_at(END);
        entry(parameters);
    }
}

static void start_fibers(void) {
    static ucontext_t context;
    for (current = fibers; current < fibers + BLOCK; current++) {
        getcontext(&context);
        context.uc_stack.ss_sp = malloc(STACK);
        context.uc_stack.ss_size = STACK;
        makecontext(&context, fiber_main, 0);
        if (!_setjmp(scheduler)) setcontext(&context);
    }
    started = 1;
}

/* Runs the threads from `first` on, in these fibers, up to their next barrier or their end. */
static enum Stop run_warp(int first, struct Fiber *warp) {
    do {
        for (current = warp, thread = first; thread < first + WARP; current++, thread++)
            if (!_setjmp(scheduler)) _longjmp(current->resume, 1);
        for (int lane = 0; lane < WARP; lane++) {
            if (warp[lane].stop != warp->stop) return DIVERGED;
            exchanged[lane] = warp[lane].offered;
        }
    } while (warp->stop == SHUFFLE);
    return warp->stop;
}

/* Without barriers the warps take turns in the same fibers, which stay in the cache. */
static int run_block(void) {
    for (int has_waited = 0;; has_waited = 1) {
        enum Stop stop = run_warp(0, fibers);
        for (int first = WARP; first < BLOCK && stop != DIVERGED; first += WARP)
            if (run_warp(first, stop == BARRIER || has_waited ? fibers + first : fibers) != stop) stop = DIVERGED;
        if (stop == END) return fault;
        if (stop == DIVERGED) {
            started = 0; /* some are stuck inside the kernel */
            return FAILED;
        }
    }
}

/* Called by kernels. */
int emulated_thread(void) { return thread; }
int emulated_block(void) { return block; }
void emulated_access(uint64_t address, int alignment) { if (address % alignment) fault = 716; }
void emulated_barrier(void) { stop_at(BARRIER); }
uint32_t emulated_shuffle(uint32_t members, int mode, uint32_t value, int distance, int clamp) {
    if (members != ~0u || mode != 3 || clamp != 31) fault = FAILED; /* only the butterfly over a whole warp */
    current->offered = value;
    stop_at(SHUFFLE);
    return exchanged[thread % WARP ^ distance];
}

/* The driver's interface. */
void *(*load_image)(const void *image);
void *(*find_kernel)(void *module, const char *name);

int cuInit(unsigned flags) { return flags ? INVALID_VALUE : 0; }
int cuDeviceGet(int *result, int index) { *result = index; return 0; }
int cuDevicePrimaryCtxRetain(void **result, int index) { *result = &the_context; return 0; }
int cuGetErrorString(int status, const char **text) { *text = "emulated error"; return 0; }
int cuDeviceGetAttribute(int *result, int attribute, int index) {
    *result = attribute == 75 ? 9 : 0;
    return attribute == 75 || attribute == 76 ? 0 : INVALID_VALUE;
}
int cuCtxPushCurrent_v2(void *context) { return context == &the_context ? context_depth++, 0 : INVALID_CONTEXT; }
int cuCtxPopCurrent_v2(void **result) { *result = &the_context; return context_depth ? context_depth--, 0 : INVALID_CONTEXT; }
int cuModuleLoadData(void **result, const void *image) {
    return !context_depth ? INVALID_CONTEXT : (*result = load_image(image)) ? 0 : INVALID_VALUE;
}
int cuModuleGetFunction(void **result, void *module, const char *name) {
    return (*result = find_kernel(module, name)) ? 0 : NOT_FOUND;
}

int cuLaunchKernel(void *function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads, unsigned block_y,
                   unsigned block_z, unsigned shared, void *stream, void **arguments, void **extra) {
    if (!context_depth) return INVALID_CONTEXT;
    if (!blocks || threads != BLOCK || grid_y * grid_z * block_y * block_z != 1 || extra)
        return INVALID_VALUE;
    pthread_mutex_lock(&device);
    if (!started) start_fibers();
    entry = function, parameters = arguments, fault = 0, launches++;
    int status = 0;
    for (block = 0; block < blocks && !status; block++) status = run_block();
    pthread_mutex_unlock(&device);
    return status;
}
