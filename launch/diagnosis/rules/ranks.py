"""What the training processes and their libraries say."""
# ruff: noqa: E501
# fmt: off

import re

from ..clues import Role, Rule
from .patterns import HOST, START, N

RERUN = rf"Rank (?P<rank>{N}), node (?P<host>{HOST}), device \d+, iteration #?(?P<step>{N}): "
_COUNT = r"(?:\b|_)(?:[Ss]tep|[Ii]ter|[Ii]teration|[Ee]poch|[Bb]atch|num_updates)['\"]?[:= ]+[\['\"]* *\d+"
_LOSS = r"[Ll]oss['\"]?[:= ]+['\"]?(?:\d|nan|inf)"

# Tried only on lines that no other rule claims.
PROGRESS = Rule("progress", Role.PROGRESS, None,
    rf"iteration +(?P<step>{N})/ *(?P<steps>{N}) \||{_COUNT}.*{_LOSS}|{_LOSS}.*(?:{_COUNT}|'epoch')|\d/\d+ \[[\d:]+<.*{_LOSS}")

# For the line that ends a traceback, where no other rule claims it.
RAISED = Rule("raised", Role.EXCEPTION, "user_error", r"\S")
LOGGED = Rule("logged", Role.HINT, "user_error", r"\S")

# For a file's last lines, where no other rule claims them and they are not routine.
FINAL_OUTPUT = Rule("final output", Role.FAILURE, "crash",
    r"\b(?:ERROR|FATAL|CRITICAL|FAILED)\b|(?:\b[Ee]rror|\w(?:Error|Exception)|\b[Ff]atal)(?:: *[^\d\s]| in | while )|\b[Ff]ailed (?:to|with)\b|\bNCCL WARN .*[Ff]ail"
    r"|Traceback \(most recent call last\)|File \".*\", line \d|\bexit(?:ed)?(?: with)? (?:exit )?(?:code|status):? -?[1-9]")
ROUTINE = re.compile(rb"(?i:warning)|(?<!NCCL )\bWARN\b|\b(?:INFO|DEBUG)\b|\b[WI]\d{3,4} |slurmstepd.*(?:chdir|TMPDIR|_is_a_lwp|cgroup|energy|joules)|wandb: |ld\.so: |^\[[\d-]{10}T[\d:.]+\] ")

TRAINING = [
    Rule("finished", Role.CONTEXT, None,
        r"\[after training is done\]|\[exiting program (?:at iteration|after [\d.]+ minutes)|Training completed"),
    # A last save may still follow these.
    Rule("steps done", Role.CONTEXT, None,
        r"\{'train_runtime': |`Trainer\.fit` stopped: `max_|Process \d+ exits successfully|(?:Training (?:complete|finished)|Finished [Tt]raining)(?:[.!]|\s*$| in \d| successfully)"),
    Rule("ignored", Role.CONTEXT, None, r"Exception ignored (?:in|on|while)|--- Logging error ---|Error in atexit\._run_exitfuncs"),
    Rule("in a thread", Role.CONTEXT, None, r"Exception in thread "),
    Rule("relayed", Role.CONTEXT, None, r"CheckpointException ranks:\s*(?:dict_keys\()?\[(?P<ranks>[\d, ]*)"),
    Rule("communicator", Role.LAYOUT, None, rf"NCCL INFO .*comm \S+ rank (?P<member>{N}) n[rR]anks (?P<world>{N}) .*Init COMPLETE"),
    Rule("address", Role.LAYOUT, None, r"NCCL INFO (?:Bootstrap ?: Using|NET/\w+ : Using .*OOB) [\w.-]+:(?P<address>[\da-f.:]+)<"),
    Rule("world", Role.LAYOUT, None, rf"(?:using world size: |GLOBAL_RANK: \d+, MEMBER: \d+/|dist_world_size=)(?P<world>{N})"),
]

NUMERICS = [
    Rule("irreproducible", Role.HARDWARE, "gpu_hardware", RERUN + r"(?:Possible transient error|First rerun: unexpected result is not reproducible)",
        "The same GPU gave two answers to one step: suspect silent data corruption."),
    # Printed by the healthy GPU that replayed the step, so it captures no host.
    Rule("other gpu disagrees", Role.HARDWARE, "gpu_hardware", rf"Rank (?P<rank>{N}), node \S+ device \d+, iteration #?(?P<step>{N}): Possible persistent error",
        "A wrong result repeated on one GPU and vanished on another: suspect the first."),
    Rule("reproducible", Role.FAULT, "numerics", RERUN + r"First rerun: unexpected result is reproducible",
        "It repeated on the same GPU. Resume on other nodes: if it repeats there too, the hardware is cleared."),
    Rule("rejected result", Role.FAULT, "numerics", RERUN + r"(?:Unexpected result|Correct result \(but possible)"),
    Rule("unexpected result", Role.FAULT, "numerics", rf"Unexpected result \S+ on rank (?P<rank>{N})|Rank (?P<culprit>{N}): found (?:NaN|Inf) in"),
    Rule("not finite", Role.FAULT, "numerics",
        r"found (?:NaN|Inf) in|returned nan values|FloatingPointError|[Ll]oss (?:is|became|was) (?:[Nn]a[Nn]|[Ii]nf\b|not finite|non-finite)|[Nn]on-finite (?:loss|grad)"
        r"|gradients .* is non-finite|loss scale already at minimum|checkForNaN.*Assertion|Assertion `!isnan|Error: .*\bNaN\b"),
]

GPU = [
    Rule("ecc", Role.HARDWARE, "gpu_hardware", r"uncorrectable ECC error|cudaErrorECCUncorrectable|CUDA_ERROR_ECC_UNCORRECTABLE"),
    Rule("gpu lost", Role.HARDWARE, "gpu_hardware", r"GPU is lost|GpuIsLost|GPU requires reset|Unable to determine the device handle for GPU"),
    Rule("nvlink", Role.HARDWARE, "interconnect", r"uncorrectable NVLink error|cudaErrorNvlinkUncorrectable|CUDA_ERROR_NVLINK_UNCORRECTABLE"),
    Rule("fabric manager", Role.HARDWARE, "interconnect", r"system not yet initialized|cudaErrorSystemNotReady", "Check that nvidia-fabricmanager runs and matches the driver."),
    Rule("multicast", Role.HARDWARE, "interconnect",
        rf"(?:NCCL WARN |{START})Failed to bind NVLink SHARP .*CUDA error (?:1|\d\d\d) |nvls\.cc:\d+ NCCL WARN Cuda failure (?:(?:1|\d\d\d) |'(?:invalid argument|the operation cannot|unknown error))",
        "NVSwitch multicast does not work: restart nvidia-fabricmanager and reset the GPUs. NCCL_NVLS_ENABLE=0 avoids it meanwhile."),
    Rule("imex", Role.LINK, "interconnect", r"MNNVL .*is available but not (?:working|supported)", "Check that nvidia-imex runs, and that the job has an IMEX channel."),
    # An aborted broadcast leaves garbage where a size should be.
    Rule("absurd allocation", Role.COLLATERAL, "crash", r"Tried to allocate more than 1EB"),
    Rule("gpu oom", Role.FAULT, "gpu_oom",
        r"(?:CUDA|HIP) out of memory|CUDA [Ee]rror:? (?:2 ')?out of memory|Cuda failure (?:2 )?'out of memory'|Failed to CUDA (?:calloc|malloc)|\[CUDA\]: out of memory"
        r"|CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY|torch\.(?:cuda\.)?OutOfMemoryError"),
    Rule("device assert", Role.FAULT, "user_error", r"device-side assert triggered|thread: \[[\d,]+\] Assertion `",
        "A kernel's assertion failed, most often for a token id beyond the vocabulary."),
    Rule("wrong build", Role.FAULT, "user_error",
        r"no kernel image is available|driver version is insufficient|driver on your system is too old|unsupported toolchain|Duplicate GPU detected|ncclInvalid(?:Usage|Argument)"),
    Rule("gpu missing", Role.GPU_SYMPTOM, "user_error",
        r"invalid device ordinal|No CUDA GPUs are available|no CUDA-capable device|no GPUs found|device >= 0 && device < num_gpus|Driver/library version mismatch|Found no NVIDIA driver",
        "Compare the ranks per node with the GPUs that nvidia-smi shows inside the job."),
    Rule("bad access", Role.GPU_SYMPTOM, "crash", r"an illegal (?:memory access|instruction) was encountered|misaligned address",
        "Usually a bug in a kernel. Suspect the GPU only if it stays with one node."),
    Rule("peer memory", Role.GPU_SYMPTOM, "interconnect", r"Invalid access of peer GPU memory"),
    Rule("cuda error", Role.GPU_SYMPTOM, "crash",
        r"CUDA (?:driver )?[Ee]rror: |CUDA unknown error|CUDA driver initialization failed|Cuda failure (?:\d+ )?'|cuDNN error: |cuBLAS Error: |ncclUnhandledCudaError|unhandled cuda error"),
    Rule("throughput", Role.CONTEXT, None, rf"MnEtpt/Rnk: (?P<least>{N})\.\d+TF/(?P<rank>{N}) \| MxEtpt/Rnk: (?P<most>{N})"),
    Rule("slow rank", Role.CONTEXT, None, rf"STRAGGLER DETECTION WARNING.*?rank=(?P<rank>{N})|[Ss]traggler(?: detected)?:? (?:on )?rank[ =](?P<culprit>{N})"),
]

FABRIC = [
    Rule("port down", Role.LINK, "interconnect", r"NET/IB\w* ?: ?.*async (?:fatal )?event.*(?:port error|(?:local|device) (?:catastrophic|fatal) error)"),
    Rule("transfer failed", Role.LINK, "interconnect",
        r"NET/[\w/-]+ ?: ?Got completion from peer (?:::ffff:)?(?P<peer>[\w.:-]+)<.*(?:(?:status=|error )12\b|RETRY_EXC_ERR)"),
    Rule("fabric error", Role.LINK, "interconnect",
        r"NET/[\w/-]+ ?: ?Got completion|NET/IB\w* ?: .*async fatal event|ibv_modify_qp failed|NET/OFI .*completed with error|NCCL WARN .*No route to host"
        r"|Transport retry count exceeded|RETRY EXCEEDED ERROR|IBV_WC_RETRY_EXC_ERR|mlx5: \S+: got completion with error|UCX +ERROR .*(?:Endpoint timeout|Destination is unreachable)"
        r"|OFI \w+ failed \(|Unresponsive receiver|NCCL WARN NET/.*(?:timed out|rx timeout)"
        r"|(?:NET/\w+|libfabric:|UCX +ERROR|Call to ibv_|\bfi_\w+|MPIDI_OFI|\bcxil_|NCCL WARN socket).*(?:Input/output error|Remote I/O error|No space left on device|transport endpoint shutdown)"),
]

HOST_AND_STORAGE = [
    Rule("shared memory", Role.FAULT, "user_error",
        r"/dev/shm.*No space left|Error while creating shared memory segment|(?:insufficient|out of) shared memory|unable to (?:write to file </torch_|allocate shared memory)",
        "/dev/shm is too small: raise the container's shared memory size."),
    Rule("limits", Role.FAULT, "user_error", r"Too many open files|ibv_(?:reg_mr|create_cq|create_qp)\w* failed.*Cannot allocate memory", "Raise `ulimit -n` and `ulimit -l` inside the job."),
    Rule("host oom", Role.FAULT, "host_oom",
        r"DefaultCPUAllocator: (?:can't allocate|not enough) memory|std::bad_alloc|\[Errno 12\]|Cannot allocate memory \(12\)|DataLoader worker .* killed by signal: Killed|" + START + r"(?:[\w.]*_Array)?MemoryError"),
    Rule("storage full", Role.FAULT, "storage", r"No space left on device|Disk quota exceeded", "Free space or raise the quota; the last checkpoint may be incomplete."),
    Rule("storage error", Role.FAULT, "storage",
        r"Stale (?:NFS )?file handle|Input/output error|Read-only file system|transport endpoint shutdown|\[Errno 107\]|Remote I/O error|No locks available"
        r"|Pytorch[Ss]tream(?:Writer|Reader) failed|inline_container\.cc.*unexpected pos|basic_ios::clear: iostream error|MetadataIncompleteBuffer|pickle data was truncated"
        r"|botocore\.exceptions\.\w*(?:Timeout|Connection)\w*|An error occurred \((?:SlowDown|InternalError|ServiceUnavailable|503)\)"),
]

NETWORK = [
    Rule("port in use", Role.FAULT, "user_error", r"(?:Error|Exception)\b.*(?:EADDRINUSE|[Aa]ddress already in use)", "Start one launcher per node, on a port that is free."),
    Rule("no interface", Role.FAULT, "user_error", r"Bootstrap : no socket interface found|Unable to find (?:address|interface) for", "Check NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME."),
    Rule("mismatch", Role.FAULT, "user_error", r"Detected mismatch between collectives|op\.preamble\.length <= op\.nbytes", "Ranks called different collectives."),
    Rule("no store", Role.HINT, "user_error", r"client socket has (?:timed out|failed to connect to any)|Name or service not known\)?\s*$",
        "Ranks could not reach the rendezvous: check its address and port, and that its host started."),
    Rule("timeout", Role.WAITING, "hang", rf"Watchdog caught collective operation timeout(?:: WorkNCCL\((?:SeqNum=(?P<sequence>{N}), )?OpType=(?P<operation>\w+))?"),
    Rule("counters", Role.WAITING, "hang", rf"\[PG (?:ID )?(?:\d+ PG GUID )?(?P<group>\d+).*[Ll]ast enqueued (?:NCCL )?work: (?P<enqueued>-?{N}), last completed (?:NCCL )?work: (?P<completed>-?{N})"),
    Rule("absent rank", Role.WAITING, "hang",
        rf"(?:Ranks? |\[)(?P<culprit>{N})(?: failed to pass monitoredBarrier|\] (?:finished collective #\d+, but )?didn't join)"),
    Rule("watchdog stuck", Role.WAITING, "hang", r"watchdog got stuck for|Heartbeat monitor timed out"),
    Rule("gave up", Role.WAITING, "hang",
        r"Timed out waiting \d+ms for (?:send|recv)|Timed out after \d+ seconds waiting for clients|Timed out initializing process group|RendezvousTimeoutError"
        r"|DistStoreError: .*[Tt]ime|(?:got error|Error): (?:Socket Timeout|wait timeout)|failed to pass monitoredBarrier|DataLoader timed out"),
    Rule("peer gone", Role.COLLATERAL, "crash", r"Connection (?:closed|reset) by (?:remote )?peer(?: \[?(?P<peer>[\w.:-]+)[<\]])?"),
    Rule("connection lost", Role.COLLATERAL, "crash",
        r"ncclRemoteError|remote process exited|NCCL communicator was aborted|Some NCCL operations have failed|failed to recv, got 0 bytes|Failed to recv, got 0 bytes|Broken pipe"
        r"|Rendezvous(?:Connection|Closed|State)Error|DistNetworkError|Connection was likely closed|connectFullMesh failed|gloo/transport/.*(?:[Ee]rror|closed)|socketStartConnect.*failed"),
    Rule("nccl error", Role.COLLATERAL, "crash", r"nccl(?:System|Internal)Error|NCCL [Ee]rror|DistBackendError|HorovodInternalError"),
]

PYTHON = [
    # Faults of the surroundings, which a second try may not meet.
    Rule("transient", Role.EXCEPTION, "crash",
        r"DataLoader worker .* (?:killed by signal|exited unexpectedly)|INTERNAL ASSERT FAILED|BrokenProcessPool|"
        + START + r"(?:\w+\.)*(?:Connection\w*Error|TimeoutError|ReadTimeout\w*|SystemError|queue\.Empty|_queue\.Empty|socket\.timeout)(?:: |\s*$)"),
    Rule("exception", Role.EXCEPTION, "user_error", START + r"(?:\w+\.)*(?:(?:[A-Z]\w*)?(?:Error|Exception)|StopIteration|[A-Z]\w*(?:NotFound|Unsupported))(?:: |\s*$)"),
]
