/* Replays one program from standard input and writes the memory back. emulated_arm.py puts the kernels' sources
   in front of this file. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

static const Kernel *const kernels[] = {&pack, &repack, &embed, &quantise, &matmul, &write_cache, &attend,
                                        &add_normed, &copy_channels, &delta_rule, &score_experts, &route,
                                        &sum_experts, &convolve_rows, &move_slots};
static Pool pool;

static void *help(void *thread) {
    pool_help(&pool, (int64_t)thread);
    return 0;
}

int main(void) {
    struct {
        int64_t threads, rows, length, calls, bytes;
    } job;
    fread(&job, sizeof job, 1, stdin);
    Call *calls = malloc(job.calls * sizeof(Call));
    char *memory = malloc(job.bytes);
    for (Call *call = calls; call < calls + job.calls; call++) {
        int64_t kernel, is_pointer;
        fread(&kernel, 8, 1, stdin);
        fread(&is_pointer, 8, 1, stdin);
        fread(call->arguments, sizeof call->arguments, 1, stdin);
        call->kernel = kernels[kernel];
        for (int i = 0; is_pointer >> i; i++) call->arguments[i] += is_pointer >> i & 1 ? (int64_t)memory : 0;
    }
    fread(memory, 1, job.bytes, stdin);
    pool_init(&pool, job.threads);
    pthread_t helper;
    for (int64_t thread = 1; thread < job.threads; thread++) pthread_create(&helper, 0, help, (void *)thread);
    pool_run(&pool, calls, job.calls, job.rows, job.length);
    fwrite(memory, 1, job.bytes, stdout);
    return 0;
}
