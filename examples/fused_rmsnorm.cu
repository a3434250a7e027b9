/* An all-reduce fused with RMSNorm, as after a tensor-parallel layer, timed beside the two separate steps.
 * Each rank sums its share of the rows straight from its peers' memory, normalises them, and stores them on all ranks.
 *
 *     nvcc -O2 -arch=sm_80 -Ibuild/include examples/fused_rmsnorm.cu -Lbuild/lib -ltutti -o fused_rmsnorm
 *     LD_LIBRARY_PATH=build/lib ./fused_rmsnorm [RANKS]
 *
 * With fewer GPUs than ranks, ranks share them. */
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <nccl_device_wrapper.h>
#include <vector>

constexpr int WIDTH = 4096, THREADS = WIDTH / 8, MOST_ROWS = 4096, MOST_RANKS = 8;
constexpr float EPSILON = 1e-5F;

/* One thread's part of a row. */
struct alignas(16) Part {
    __nv_bfloat16 at[8];
};

/* The block's threads hold one row between them. */
__device__ Part normalise(const float (&row)[8], const Part &weights)
{
    __shared__ float warp_sums[THREADS / 32];
    float squares = 0;
    for (float value : row)
        squares += value * value;
    for (int distance = 16; distance; distance /= 2)
        squares += __shfl_xor_sync(~0U, squares, distance);
    if (threadIdx.x % 32 == 0)
        warp_sums[threadIdx.x / 32] = squares;
    __syncthreads();
    squares = 0;
    for (float sum : warp_sums)
        squares += sum;
    __syncthreads();
    float scale = rsqrtf(squares / WIDTH + EPSILON);
    Part result;
    for (int i = 0; i < 8; i++)
        result.at[i] = row[i] * scale * float(weights.at[i]);
    return result;
}

__device__ void add(float (&row)[8], Part part)
{
    for (int i = 0; i < 8; i++)
        row[i] += float(part.at[i]);
}

__global__ void rmsnorm(Part *rows, const Part *weights)
{
    float row[8] = {};
    Part *own = rows + blockIdx.x * THREADS + threadIdx.x;
    add(row, *own);
    *own = normalise(row, Part(weights[threadIdx.x]));
}

__global__ void __launch_bounds__(THREADS, 2)
    all_reduce_rmsnorm(ncclDevComm comm, ncclWindow_t input, ncclWindow_t output, const Part *weights, int rows)
{
    ncclTeam team = ncclTeamLsa(comm);
    ncclCoopAny block;
    ncclCoopAnyInitCta(&block);
    ncclLsaBarrierSession_C barrier;
    ncclLsaBarrierSessionInit(&barrier, block, comm, team, comm.lsaBarrier, blockIdx.x);
    /* Copies, so that the loop need not read the windows again after each store. */
    ncclWindow_vidmem from = *input, to = *output;
    Part own_weights = weights[threadIdx.x];
    /* Once a peer's kernel has started, its input is ready and its output is free. */
    ncclLsaBarrierSessionSync(&barrier, block, __ATOMIC_RELAXED);

    for (int index = blockIdx.x * team.nRanks + team.rank; index < rows; index += gridDim.x * team.nRanks) {
        size_t offset = (size_t(index) * THREADS + threadIdx.x) * sizeof(Part);
        float row[8] = {};
        for (int peer = 0; peer < team.nRanks; peer++)
            add(row, *static_cast<Part *>(ncclGetLsaPointer(&from, offset, peer)));
        Part result = normalise(row, own_weights);
        for (int peer = 0; peer < team.nRanks; peer++)
            *static_cast<Part *>(ncclGetLsaPointer(&to, offset, peer)) = result;
    }
    ncclLsaBarrierSessionSync(&barrier, block, __ATOMIC_RELEASE);
}

static void must(bool succeeded, const char *reason)
{
    if (!succeeded) {
        fprintf(stderr, "fused_rmsnorm: %s\n", reason);
        exit(1);
    }
}

static void must(cudaError_t result)
{
    must(result == cudaSuccess, cudaGetErrorString(result));
}

static void must(ncclResult_t result)
{
    must(result == ncclSuccess, result == ncclSuccess ? "" : ncclGetLastError(nullptr));
}

struct Rank {
    int number, gpu;
    ncclComm_t comm;
    ncclDevComm device_comm;
    cudaStream_t stream;
    Part *input, *output, *weights;
    ncclWindow_t input_window, output_window;
};

static std::vector<Rank> ranks;
static int most_blocks;

template <typename Step> static void on_each(Step step)
{
    for (Rank &rank : ranks) {
        must(cudaSetDevice(rank.gpu));
        step(rank);
    }
}

template <typename Step> static void in_group(Step step)
{
    must(ncclGroupStart());
    on_each(step);
    must(ncclGroupEnd());
}

static void separate(int rows)
{
    in_group([&](Rank &r) {
        must(ncclAllReduce(r.input, r.output, rows * WIDTH, ncclBfloat16, ncclSum, r.comm, r.stream));
    });
    on_each([&](Rank &r) { rmsnorm<<<rows, THREADS, 0, r.stream>>>(r.output, r.weights); });
}

static void fused(int rows)
{
    int blocks = std::min<int>(most_blocks, (rows + ranks.size() - 1) / ranks.size());
    on_each([&](Rank &r) {
        all_reduce_rmsnorm<<<blocks, THREADS, 0, r.stream>>>(r.device_comm, r.input_window, r.output_window, r.weights,
                                                             rows);
    });
}

static float input_at(int rank, int index)
{
    return (index * 7 + index / WIDTH * 3 + rank * 5) % 31 - 15;
}

static float weight_at(int column)
{
    return 1 + column % 5 * 0.25F;
}

static void check(int rows)
{
    std::vector<__nv_bfloat16> result(rows * WIDTH);
    on_each([&](Rank &r) {
        must(cudaMemcpy(result.data(), r.output, result.size() * 2, cudaMemcpyDeviceToHost));
        for (int first = 0; first < rows * WIDTH; first += WIDTH) {
            double sums[WIDTH] = {}, squares = 0;
            for (int column = 0; column < WIDTH; column++) {
                for (const Rank &peer : ranks)
                    sums[column] += input_at(peer.number, first + column);
                squares += sums[column] * sums[column];
            }
            for (int column = 0; column < WIDTH; column++) {
                double right = sums[column] / std::sqrt(squares / WIDTH + EPSILON) * weight_at(column);
                must(std::fabs(float(result[first + column]) - right) <= std::fabs(right) / 128, "a result is wrong");
            }
        }
    });
}

/* The median microseconds a step, of several batches. */
static double measure(void (*step)(int), int rows)
{
    constexpr int BATCHES = 9, STEPS = 50;
    on_each([&](Rank &r) { must(cudaMemsetAsync(r.output, 0xff, rows * WIDTH * 2, r.stream)); });
    double times[BATCHES];
    for (double &time : times) {
        auto start = std::chrono::steady_clock::now();
        for (int i = 0; i < STEPS; i++)
            step(rows);
        on_each([](Rank &r) { must(cudaStreamSynchronize(r.stream)); });
        time = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() / STEPS;
    }
    must(cudaGetLastError());
    check(rows);
    std::sort(times, times + BATCHES);
    return times[BATCHES / 2];
}

static void prepare(Rank &r)
{
    std::vector<__nv_bfloat16> values(MOST_ROWS * WIDTH);
    must(cudaStreamCreateWithFlags(&r.stream, cudaStreamNonBlocking));
    must(ncclMemAlloc((void **)&r.input, values.size() * 2));
    must(ncclMemAlloc((void **)&r.output, values.size() * 2));
    must(cudaMalloc(&r.weights, WIDTH * 2));
    for (size_t i = 0; i < values.size(); i++)
        values[i] = input_at(r.number, i);
    must(cudaMemcpy(r.input, values.data(), values.size() * 2, cudaMemcpyHostToDevice));
    for (int i = 0; i < WIDTH; i++)
        values[i] = weight_at(i);
    must(cudaMemcpy(r.weights, values.data(), WIDTH * 2, cudaMemcpyHostToDevice));
    /* Loading a kernel at its first launch could wait for a peer's kernel, which would be waiting for this one. */
    cudaFuncAttributes loaded;
    must(cudaFuncGetAttributes(&loaded, rmsnorm));
    must(cudaFuncGetAttributes(&loaded, all_reduce_rmsnorm));
    must(cudaDeviceSynchronize());
}

int main(int argc, char **argv)
{
    int nranks = argc > 1 ? atoi(argv[1]) : 2, gpus = 0, processors = 0;
    must(nranks >= 1 && nranks <= MOST_RANKS, "the number of ranks is from 1 to 8");
    must(cudaGetDeviceCount(&gpus));
    must(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, 0));
    /* Blocks wait for their peers, so all must fit on the GPUs at once. */
    most_blocks = std::max(1, 2 * processors / ((nranks + gpus - 1) / gpus));
    for (int i = 0; i < nranks; i++)
        ranks.push_back({i, i % gpus});

    ncclUniqueId id;
    must(ncclGetUniqueId(&id));
    in_group([&](Rank &r) { must(ncclCommInitRank(&r.comm, nranks, id, r.number)); });
    on_each(prepare);
    ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    requirements.lsaBarrierCount = most_blocks;
    in_group([&](Rank &r) {
        must(ncclCommWindowRegister(r.comm, r.input, MOST_ROWS * WIDTH * 2, &r.input_window, NCCL_WIN_COLL_SYMMETRIC));
        must(
            ncclCommWindowRegister(r.comm, r.output, MOST_ROWS * WIDTH * 2, &r.output_window, NCCL_WIN_COLL_SYMMETRIC));
        must(ncclDevCommCreate(r.comm, &requirements, &r.device_comm));
    });

    printf("%d ranks on %d GPUs, rows of %d bfloat16, microseconds\n%8s %10s %10s\n", nranks, std::min(gpus, nranks),
           WIDTH, "rows", "separate", "fused");
    for (int rows = 1; rows <= MOST_ROWS; rows *= 8) {
        double apart = measure(separate, rows), together = measure(fused, rows);
        printf("%8d %10.1f %10.1f\n", rows, apart, together);
    }
    on_each([](Rank &r) { must(ncclCommDestroy(r.comm)); });
    printf("All results are right.\n");
}
