/* A stand-in for libnvidia-ml.so.1. Every answer is read from a file in the folder NVML_STAND_IN,
   named for the reading ("count") or for the GPU and the reading ("gpu2.celsius"). */
#include <dirent.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long long u64;
typedef void *Device; /* Its index plus one. */
enum { OK, INVALID_ARGUMENT = 2, NOT_SUPPORTED, INSUFFICIENT_SIZE = 7, NO_DRIVER = 9, TIMEOUT };
#define INDEX(device) ((int)(intptr_t)(device) - 1)
#define TRY(call) do { int status = (call); if (status) return status; } while (0)

static FILE *open_file(Device device, const char *name) {
    const char *folder = getenv("NVML_STAND_IN");
    char path[4096];
    if (!folder) return NULL;
    if (device) snprintf(path, sizeof path, "%s/gpu%d.%s", folder, INDEX(device), name);
    else snprintf(path, sizeof path, "%s/%s", folder, name);
    return fopen(path, "r");
}

/* A file holds a number, "error CODE", or "hang", which blocks for as long as it says so. */
static int read_file(Device device, const char *name, u64 *value) {
    for (;; usleep(20000)) {
        char text[64] = "";
        int code;
        FILE *file = open_file(device, name);
        if (!file) return OK;
        if (!fgets(text, sizeof text, file)) text[0] = 0;
        fclose(file);
        if (sscanf(text, "error %d", &code) == 1) return code;
        if (strcmp(text, "hang")) return sscanf(text, "%llu", value), OK;
    }
}

/* A GPU's file "all" applies to every call about it. */
static int get(Device device, const char *name, u64 healthy, u64 *value) {
    if (device) TRY(read_file(device, "all", value));
    *value = healthy;
    return read_file(device, name, value);
}

static int get32(Device device, const char *name, u64 healthy, unsigned *value) {
    u64 wide;
    TRY(get(device, name, healthy, &wide));
    *value = wide;
    return OK;
}

#define NUMBER(call, name, healthy) \
    int nvmlDeviceGet##call(Device d, unsigned *out) { return get32(d, name, healthy, out); }
NUMBER(PowerUsage, "milliwatts", 600000)
NUMBER(CurrPcieLinkWidth, "pcie_width", 16)
NUMBER(MaxPcieLinkWidth, "pcie_max_width", 16)
NUMBER(PcieReplayCounter, "pcie_replays", 0)
NUMBER(UtilizationRates, "busy_percent", 100)

int nvmlInitWithFlags(unsigned flags) {
    u64 unused;
    return getenv("NVML_STAND_IN") ? get(NULL, "init", 0, &unused) : NO_DRIVER;
}
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlInit(void) { return nvmlInit_v2(); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlDeviceGetCount_v2(unsigned *count) { return get32(NULL, "count", 0, count); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *device) {
    unsigned count;
    u64 unused;
    TRY(nvmlDeviceGetCount_v2(&count));
    *device = (Device)(intptr_t)(index + 1);
    return index < count ? get(*device, "handle", 0, &unused) : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *address, Device *device) {
    unsigned bus;
    if (sscanf(address, "%*x:%x", &bus) != 1) return INVALID_ARGUMENT;
    return nvmlDeviceGetHandleByIndex_v2(bus - 0x18, device);
}

/* torch's allocator insists that these exist. */
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetComputeRunningProcesses(void) { return NOT_SUPPORTED; }

/* State 0 is "not supported", and 3 is "completed". */
struct fabric { unsigned version; char cluster[16]; unsigned status, clique; unsigned char state; };
int nvmlDeviceGetGpuFabricInfoV(Device d, struct fabric *fabric) {
    u64 state;
    TRY(get(d, "fabric_state", 0, &state));
    fabric->state = state;
    TRY(get32(d, "fabric_status", 0, &fabric->status));
    return get32(d, "fabric_clique", 0, &fabric->clique);
}

int nvmlSystemGetCudaDriverVersion_v2(int *version) { return *version = 13000, OK; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    snprintf(text, size, "emulated");
    return OK;
}

int nvmlDeviceGetUUID(Device d, char *text, unsigned size) {
    snprintf(text, size, "GPU-%08x-0000-0000-0000-000000000000", 0xa0 + INDEX(d));
    return OK;
}

int nvmlDeviceGetName(Device d, char *text, unsigned size) {
    snprintf(text, size, "Emulated GPU");
    return OK;
}

struct pci { char legacy[16]; unsigned domain, bus, device; };
int nvmlDeviceGetPciInfo_v3(Device d, struct pci *pci) {
    return get32(d, "bus", 0x18 + INDEX(d), &pci->bus);
}

/* The emulated driver leaves a file "gpuN.context.PID" for each process that has a context. */
static u64 context_bytes(Device d) {
    DIR *folder = opendir(getenv("NVML_STAND_IN"));
    u64 bytes = 0;
    int gpu, pid;
    for (struct dirent *file; folder && (file = readdir(folder));)
        if (sscanf(file->d_name, "gpu%d.context.%d", &gpu, &pid) == 2 && gpu == INDEX(d))
            bytes += kill(pid, 0) ? 0 : 512 << 20;
    if (folder) closedir(folder);
    return bytes;
}

struct memory { u64 total, free, used; };
int nvmlDeviceGetMemoryInfo(Device d, struct memory *memory) {
    TRY(get(d, "memory_total", 80000000000, &memory->total));
    TRY(get(d, "memory_used", context_bytes(d), &memory->used));
    memory->free = memory->total - memory->used;
    return OK;
}

int nvmlDeviceGetTemperature(Device d, unsigned sensor, unsigned *celsius) {
    return get32(d, "celsius", 60, celsius);
}

int nvmlDeviceGetTotalEccErrors(Device d, unsigned uncorrected, unsigned aggregate, u64 *count) {
    if (aggregate) return get(d, "ecc_lifetime", 0, count);
    return get(d, uncorrected ? "ecc_uncorrected" : "ecc_corrected", 0, count);
}

int nvmlDeviceGetRemappedRows(Device d, unsigned *corrected, unsigned *uncorrected,
                              unsigned *pending, unsigned *failed) {
    TRY(get32(d, "remap_pending", 0, pending));
    return get32(d, "remap_failed", 0, failed);
}

struct sram { unsigned version; u64 counts[11]; unsigned exceeded; };
int nvmlDeviceGetSramEccErrorStatus(Device d, struct sram *sram) {
    return get32(d, "sram_worn_out", 0, &sram->exceeded);
}

struct field { unsigned id, scope; int64_t time, latency; unsigned type, status; u64 value; };
int nvmlDeviceGetFieldValues(Device d, int count, struct field *fields) {
    for (struct field *f = fields; f < fields + count; f++)
        f->status = f->id == 230 ? get(d, "recovery_action", 0, &f->value) : NOT_SUPPORTED;
    return OK;
}

/* Only the older name, as in drivers before 535: the newer one is a missing symbol. */
int nvmlDeviceGetCurrentClocksThrottleReasons(Device d, u64 *reasons) {
    return get(d, "throttle_reasons", 0, reasons);
}

int nvmlDeviceGetNvLinkState(Device d, unsigned link, unsigned *up) {
    u64 down;
    if (link >= 18) return INVALID_ARGUMENT;
    TRY(get(d, "nvlinks_down_mask", 0, &down));
    *up = !(down >> link & 1);
    return OK;
}

int nvmlDeviceGetNvLinkErrorCounter(Device d, unsigned link, unsigned counter, u64 *count) {
    if (counter == 3) return get(d, "nvlink_crc_data", 0, count);
    return get(d, link == 0 && counter == 1 ? "nvlink_errors" : "other_nvlink_errors", 0, count);
}

struct process { unsigned pid; u64 memory; unsigned instances[2]; };
int nvmlDeviceGetComputeRunningProcesses_v3(Device d, unsigned *count, struct process *process) {
    unsigned pid;
    TRY(get32(d, "pid", 0, &pid));
    *count = pid != 0;
    if (!pid) return OK;
    if (!process) return INSUFFICIENT_SIZE;
    process->pid = pid;
    return get(d, "memory_used", 0, &process->memory);
}

/* "xids" has a line "GPU CODE" for each event. A set hears those appended after it was made. */
struct events { FILE *file; u64 registered; };
struct event { Device device; u64 type, data; };

int nvmlEventSetCreate(struct events **set) {
    FILE *file = open_file(NULL, "xids");
    if (!file) return NOT_SUPPORTED;
    fseek(file, 0, SEEK_END);
    *set = calloc(1, sizeof **set);
    (*set)->file = file;
    return OK;
}

int nvmlDeviceRegisterEvents(Device d, u64 types, struct events *set) {
    u64 unused;
    TRY(get(d, "events", 0, &unused));
    if (types & 8) set->registered |= 1ull << INDEX(d);
    return OK;
}

int nvmlEventSetWait_v2(struct events *set, struct event *event, unsigned milliseconds) {
    int gpu;
    clearerr(set->file);
    while (fscanf(set->file, "%d %llu", &gpu, &event->data) == 2)
        if (set->registered >> gpu & 1) {
            event->device = (Device)(intptr_t)(gpu + 1);
            event->type = 8;
            return OK;
        }
    return TIMEOUT;
}
