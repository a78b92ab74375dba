/* Times one MPI collective on f32 by the steps of `allhands bench` (src/cli/bench/measure.rs), and
 * prints the part of its JSON that the comparison reads.
 *
 *     mpi COLLECTIVE SECONDS CORE,CORE,... BYTES,BYTES,...
 */
#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { PERIOD = 1021, FEWEST_ITERATIONS = 5, MOST_ITERATIONS = 10000, LONGEST_LIST = 256 };
static const double WARM_UP = 0.2;

enum collective { ALL_REDUCE, ALL_GATHER, BROADCAST, REDUCE_SCATTER, COLLECTIVES };
static const char *const NAMES[] = {"all-reduce", "all-gather", "broadcast", "reduce-scatter"};

static int rank, ranks;

struct subject {
    enum collective collective;
    int count, input_blocks, output_blocks, salt;
    float *input, *output;
    float *periods; /* One for each block of the input. */
};

static void fail(const char *message) {
    fprintf(stderr, "rank %d: %s\n", rank, message);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void *allocate(size_t bytes) {
    void *memory = malloc(bytes);
    if (!memory) fail("out of memory");
    return memory;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static int least(int a, int b) { return a < b ? a : b; }

static float given(const struct subject *s, int from, int block, int index) {
    return 1 + (index * (from + 1) + 3 * from + 5 * block + 7 * s->salt) % 101;
}

static float expected(const struct subject *s, int block, int index) {
    if (s->collective == ALL_GATHER || s->collective == BROADCAST) return given(s, block, 0, index);
    float sum = 0;
    for (int from = 0; from < ranks; from++)
        sum += given(s, from, s->collective == REDUCE_SCATTER ? rank : 0, index);
    return sum;
}

static void choose_values(struct subject *s, int salt) {
    s->salt = salt;
    for (int block = 0; block < s->input_blocks; block++)
        for (int index = 0; index < PERIOD; index++)
            s->periods[block * PERIOD + index] = given(s, rank, block, index);
    if (s->output != s->input) memset(s->output, 0, sizeof(float) * s->count * s->output_blocks);
}

static void rewrite_input(struct subject *s) {
    for (int block = 0; block < s->input_blocks; block++)
        for (int at = 0; at < s->count; at += PERIOD)
            memcpy(s->input + (size_t)block * s->count + at, s->periods + block * PERIOD,
                   sizeof(float) * least(PERIOD, s->count - at));
}

static void call(struct subject *s) {
    MPI_Comm world = MPI_COMM_WORLD;
    if (s->collective == ALL_REDUCE)
        MPI_Allreduce(MPI_IN_PLACE, s->input, s->count, MPI_FLOAT, MPI_SUM, world);
    else if (s->collective == ALL_GATHER)
        MPI_Allgather(s->input, s->count, MPI_FLOAT, s->output, s->count, MPI_FLOAT, world);
    else if (s->collective == BROADCAST)
        MPI_Bcast(s->input, s->count, MPI_FLOAT, 0, world);
    else
        MPI_Reduce_scatter_block(s->input, s->output, s->count, MPI_FLOAT, MPI_SUM, world);
}

static long count_wrong(const struct subject *s) {
    long wrong = 0;
    for (int block = 0; block < s->output_blocks; block++) {
        float right[PERIOD];
        for (int index = 0; index < PERIOD; index++) right[index] = expected(s, block, index);
        for (int at = 0; at < s->count; at += PERIOD) {
            const float *chunk = s->output + (size_t)block * s->count + at;
            int length = least(PERIOD, s->count - at);
            for (int index = 0; index < length; index++) wrong += chunk[index] != right[index];
        }
    }
    return wrong;
}

static void time_calls(struct subject *s, int calls, double *seconds) {
    for (int i = 0; i < calls; i++) {
        rewrite_input(s);
        MPI_Barrier(MPI_COMM_WORLD);
        double start = now();
        call(s);
        seconds[i] = now() - start;
    }
}

/* Gives the number of iterations that fit `budget`, on which the ranks agree. */
static int warm_up(struct subject *s, double budget, double *seconds) {
    double start = now();
    for (int done = 0;;) {
        int batch = done + 1;
        time_calls(s, batch, seconds);
        done += batch;
        double elapsed = now() - start;
        MPI_Allreduce(MPI_IN_PLACE, &elapsed, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
        if (elapsed >= budget * WARM_UP || done >= MOST_ITERATIONS * WARM_UP) {
            double fitting = budget / elapsed * done;
            if (fitting < FEWEST_ITERATIONS) return FEWEST_ITERATIONS;
            return fitting > MOST_ITERATIONS ? MOST_ITERATIONS : (int)fitting;
        }
    }
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static void measure(enum collective collective, long bytes, double budget) {
    static double seconds[MOST_ITERATIONS];
    struct subject s = {.collective = collective};
    s.input_blocks = collective == REDUCE_SCATTER ? ranks : 1;
    s.output_blocks = collective == ALL_GATHER ? ranks : 1;
    size_t unit = sizeof(float) * s.input_blocks * s.output_blocks;
    s.count = bytes / unit;
    s.periods = allocate(sizeof(float) * PERIOD * s.input_blocks);
    s.output = s.input = allocate(sizeof(float) * s.count * s.input_blocks);
    if (collective == ALL_GATHER || collective == REDUCE_SCATTER)
        s.output = allocate(sizeof(float) * s.count * s.output_blocks);

    choose_values(&s, 0);
    time_calls(&s, 1, seconds);
    long wrong = count_wrong(&s);
    choose_values(&s, 1);
    int iterations = warm_up(&s, budget, seconds);
    time_calls(&s, iterations, seconds);
    wrong += count_wrong(&s);

    MPI_Allreduce(MPI_IN_PLACE, seconds, iterations, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    qsort(seconds, iterations, sizeof *seconds, ascending);
    if (rank == 0)
        printf("{\"size\": %zu, \"time_us\": %.3f, \"wrong\": %ld}", s.count * unit,
               seconds[iterations / 2] * 1e6, wrong);
    if (s.output != s.input) free(s.output);
    free(s.input);
    free(s.periods);
}

static int parse_list(char *text, long *list) {
    int length = 0;
    for (char *item = strtok(text, ","); item && length < LONGEST_LIST; item = strtok(NULL, ","))
        list[length++] = atol(item);
    if (length == 0) fail("a list is empty");
    return length;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (argc != 5) fail("usage: mpi COLLECTIVE SECONDS CORE,CORE,... BYTES,BYTES,...");
    enum collective collective = 0;
    while (strcmp(argv[1], NAMES[collective]) != 0)
        if (++collective == COLLECTIVES) fail("no such collective");

    long cores[LONGEST_LIST], sizes[LONGEST_LIST];
    int core_count = parse_list(argv[3], cores), size_count = parse_list(argv[4], sizes);
    cpu_set_t core;
    CPU_ZERO(&core);
    CPU_SET(cores[rank % core_count], &core);
    if (sched_setaffinity(0, sizeof core, &core) != 0) fail("could not pin this rank");

    static char version[MPI_MAX_LIBRARY_VERSION_STRING];
    int length;
    MPI_Get_library_version(version, &length);
    const char *number = version + strcspn(version, "0123456789");
    if (rank == 0)
        printf("{\"version\": \"%.*s\", \"ranks\": %d, \"results\": [\n",
               (int)strspn(number, "0123456789."), number, ranks);
    for (int i = 0; i < size_count; i++) {
        measure(collective, sizes[i], atof(argv[2]));
        if (rank == 0) puts(i + 1 < size_count ? "," : "]}");
    }
    return MPI_Finalize();
}
