// Usage: collective barrier|allreduce WARM_UP_SECONDS SECONDS
// Prints the slowest rank's median time for one operation, in microseconds.

#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// The ranks agree after each batch on whether to go on.
enum { BATCH = 256, MOST = 4096 * BATCH };

static double times[MOST];

static int ascending(const void *a, const void *b) {
    double first = *(const double *)a, second = *(const double *)b;
    return (first > second) - (first < second);
}

// Returns how many operations it has timed.
static size_t run(int is_barrier, int ranks, double seconds) {
    size_t count = 0;
    double end = MPI_Wtime() + seconds;
    for (int more = 1; more;) {
        for (int index = 0; index < BATCH; index++) {
            int64_t own = index, sum = own * ranks;
            double start = MPI_Wtime();
            if (is_barrier)
                MPI_Barrier(MPI_COMM_WORLD);
            else
                MPI_Allreduce(&own, &sum, 1, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
            times[count++] = MPI_Wtime() - start;
            if (sum != own * ranks)
                MPI_Abort(MPI_COMM_WORLD, 1);
        }
        more = count < MOST && MPI_Wtime() < end;
        MPI_Bcast(&more, 1, MPI_INT, 0, MPI_COMM_WORLD);
    }
    return count;
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    if (argc != 4)
        MPI_Abort(MPI_COMM_WORLD, 2);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);

    int is_barrier = strcmp(argv[1], "barrier") == 0;
    run(is_barrier, ranks, atof(argv[2]));
    size_t count = run(is_barrier, ranks, atof(argv[3]));
    qsort(times, count, sizeof *times, ascending);
    double slowest;
    MPI_Reduce(&times[count / 2], &slowest, 1, MPI_DOUBLE, MPI_MAX, 0, MPI_COMM_WORLD);
    if (rank == 0)
        printf("%f\n", slowest * 1e6);
    return MPI_Finalize();
}
