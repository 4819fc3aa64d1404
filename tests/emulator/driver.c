/* A stand-in for libcuda that runs kernels compiled for the host, with one fiber per CUDA thread.
 *
 * Warps run one after another, and the threads of a warp meet at each shuffle. It is stricter than hardware: a shuffle
 * that some threads of the warp never reach is an error. It models no races, streams or speed. */
#undef _FORTIFY_SOURCE /* its longjmp refuses to change stacks */
#include <pthread.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <ucontext.h>

enum { WARP = 32, STACK = 256 << 10, INVALID_VALUE = 1, INVALID_CONTEXT = 201, NOT_FOUND = 500, FAILED = 719 };
typedef void (*Entry)(void **);

static struct { jmp_buf resume; int finished; uint32_t offered; } lanes[WARP];
static uint32_t exchanged[WARP];
static jmp_buf scheduler;
static int lane, warp_start, block, started, fault;
static Entry entry;
static void **parameters;
static pthread_mutex_t device = PTHREAD_MUTEX_INITIALIZER;
static __thread int context_depth;
static int the_context;
long launches;

static void pause_lane(void) { if (!_setjmp(lanes[lane].resume)) _longjmp(scheduler, 1); }

static void lane_main(void) {
    for (;;) {
        pause_lane();
        entry(parameters);
        lanes[lane].finished = 1;
    }
}

static void start_lanes(void) {
    static ucontext_t context;
    for (lane = 0; lane < WARP; lane++) {
        getcontext(&context);
        context.uc_stack.ss_sp = malloc(STACK);
        context.uc_stack.ss_size = STACK;
        makecontext(&context, lane_main, 0);
        if (!_setjmp(scheduler)) setcontext(&context);
    }
    started = 1;
}

static int run_warp(void) {
    for (lane = 0; lane < WARP; lane++) lanes[lane].finished = 0;
    for (;;) {
        for (lane = 0; lane < WARP; lane++)
            if (!_setjmp(scheduler)) _longjmp(lanes[lane].resume, 1);
        int finished = 0;
        for (int each = 0; each < WARP; each++) {
            finished += lanes[each].finished;
            exchanged[each] = lanes[each].offered;
        }
        if (finished == WARP) return fault;
        if (finished) {
            started = 0; /* the others are stuck inside the kernel */
            return FAILED;
        }
    }
}

/* Called by kernels. */
int emulated_thread(void) { return warp_start + lane; }
int emulated_block(void) { return block; }
void emulated_access(uint64_t address, int alignment) { if (address % alignment) fault = 716; }
uint32_t emulated_shuffle(uint32_t members, int mode, uint32_t value, int distance, int clamp) {
    if (members != ~0u || mode != 3 || clamp != 31) fault = FAILED; /* only the butterfly over a whole warp */
    lanes[lane].offered = value;
    pause_lane();
    return exchanged[lane ^ distance];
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
    if (!blocks || !threads || threads > 1024 || threads % WARP || grid_y * grid_z * block_y * block_z != 1 || extra)
        return INVALID_VALUE;
    pthread_mutex_lock(&device);
    if (!started) start_lanes();
    entry = function, parameters = arguments, fault = 0, launches++;
    int status = 0;
    for (block = 0; block < blocks && !status; block++)
        for (warp_start = 0; warp_start < threads && !status; warp_start += WARP) status = run_warp();
    pthread_mutex_unlock(&device);
    return status;
}
