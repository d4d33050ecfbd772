// Prints the GFLOP/s that one core reaches on nothing but fused multiply-adds.
#include <stdio.h>
#include <time.h>

#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif

typedef float vector __attribute__((vector_size(BYTES)));
enum { CHAINS = 12, ROUNDS = 400000000 };

int main(int count, char **unused) {
    vector sums[CHAINS], factor = (vector){0} + 0.5f * count, addend = factor * 0.3f;
    for (int chain = 0; chain < CHAINS; chain++) sums[chain] = factor * (float)chain;
    struct timespec began, ended;
    clock_gettime(CLOCK_MONOTONIC, &began);
    for (long round = 0; round < ROUNDS; round++)
        for (int chain = 0; chain < CHAINS; chain++) sums[chain] = sums[chain] * factor + addend;
    clock_gettime(CLOCK_MONOTONIC, &ended);
    for (int chain = 1; chain < CHAINS; chain++) sums[0] += sums[chain];
    volatile vector kept = sums[0];
    double seconds = (ended.tv_sec - began.tv_sec) + (ended.tv_nsec - began.tv_nsec) / 1e9;
    printf("%f\n", 2.0 * CHAINS * (BYTES / 4) * ROUNDS / seconds / 1e9);
    return kept[0] < 0;
}
