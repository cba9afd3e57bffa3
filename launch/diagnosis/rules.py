"""What log lines mean. The first rule that matches a line claims it: specific before general.

These named groups have a meaning of their own: `rank`, `host` and `task` say whom the line is
about; `peer` is the other end of a connection; `culprit` is a rank that the line accuses.
"""
# ruff: noqa: E501
# fmt: off

from .clues import Role, Rule

HOST = r"[A-Za-z0-9][\w.-]*"
HOSTS = r"[A-Za-z0-9][\w.,\[\]-]*"
N = r"\d\d?\d?\d?\d?\d?\d?\d?\d?\d?"  # bounded, so that any match is a sane integer
# What launchers put before a line: a host, a task label, [rank3]: and the like.
START = r"^\s*(?:[\w.-]*\d: +)?(?:\[[^\]]*\](?:<std\w+>)?:? ?)*[ |]*"
RERUN = rf"Rank (?P<rank>{N}), node (?P<host>{HOST}), device \d+, iteration #?(?P<step>{N}): "

# Tried only on lines that no other rule claims.
PROGRESS = Rule("progress", Role.PROGRESS, None,
    rf"iteration +(?P<step>{N})/ *(?P<steps>{N}) \|"
    r"|\b(?:[Ss]tep|[Ii]ter|iteration)[:= ]+\d+.*[Ll]oss[:= ]+(?:\d|nan|inf)|'loss': (?:\d|nan|inf).*'epoch'")

KERNEL = [
    Rule("xid", Role.SYSTEM, "gpu_hardware", r"Xid \((?:PCI:)?[0-9a-fA-F:.]+\): \d"),
    Rule("off the bus", Role.SYSTEM, "gpu_hardware", r"NVRM: .*fallen off the bus"),
    # Only the first line of that message has a time, and the scanner lends it to the rest.
    Rule("heading", Role.CONTEXT, None, r"NVRM: The NVIDIA GPU [0-9a-fA-F:.]+\s*$"),
    Rule("adapter failed", Role.SYSTEM, "gpu_hardware", r"NVRM: .*(?:RmInitAdapter failed|rm_init_adapter failed)"),
    Rule("driver loaded", Role.CONTEXT, None, r"NVRM: loading NVIDIA|\] Linux version \d|kernel: Linux version \d|^-- (?:Boot|Reboot) "),
    Rule("kernel link down", Role.SYSTEM, "interconnect",
        r"mlx\d_core .*(?:Link (?:down|DOWN)|health compromised|[Ff]atal error \d+ detected|firmware internal error)"),
    Rule("host failed", Role.SYSTEM, "node_lost", r"Kernel panic - not syncing|Uncorrected hardware memory error|MCE: Killing .* hardware memory corruption"),
    Rule("oom killer", Role.SYSTEM, "host_oom", rf"[Oo]ut of memory: Kill(?:ed)? process (?P<pid>{N})"),
    Rule("file system stalled", Role.SYSTEM, "storage",
        r"nfs: server \S+ not responding|Lustre(?:Error)?: .*(?:was evicted|was lost|has timed out|Request sent has)"
        r"|mmfs: .*(?:unmounted|expelled)|I/O error, dev (?:nvme|sd|md)|EXT4-fs error|XFS \(\w+\): .*(?:I/O error|[Ss]hutting down)"),
]

SLURM = [
    Rule("job killed with node", Role.SYSTEM, "node_lost",
        rf"(?:Killing|[Rr]equeue(?: job)?) (?:JobId=|job_id |job )(?P<job>{N})\S* (?:on failed node|due to failure of node) (?P<hosts>{HOSTS})"),
    Rule("node silent", Role.SYSTEM, "node_lost", rf"Nodes? (?P<hosts>{HOSTS}) (?:not responding|unexpectedly rebooted)"),
    Rule("node failure", Role.HARDWARE, "node_lost", rf"srun: error: Node failure on (?P<hosts>{HOSTS})"),
    # The host in these lines is the survivor that printed them.
    Rule("cancelled with node", Role.STOP, "node_lost", rf"\*\*\* (?:JOB|STEP) (?P<job>{N})\S* ON .* DUE TO NODE FAIL"),
    Rule("time limit", Role.STOP, "time_limit", rf"\*\*\* (?:JOB|STEP) (?P<job>{N})\S* .*DUE TO TIME LIMIT"),
    Rule("preemption", Role.STOP, "preempted", rf"\*\*\* (?:JOB|STEP) (?P<job>{N})\S* .*DUE TO (?:PREEMPTION|JOB REQUEUE)|srun: .*\bPREEMPTED\b"),
    Rule("cancelled", Role.STOP, "none", rf"\*\*\* (?:JOB|STEP) (?P<job>{N})\S* (?:ON \S+ )?CANCELLED AT",
        "The job was cancelled, and nothing had failed before that. sacct shows by whom."),
    Rule("step ended", Role.STOP, None, rf"srun: Terminating (?:StepId=|job step )(?P<job>{N})"),
    Rule("cgroup oom", Role.FAULT, "host_oom", r"Detected \d+ oom[-_]kill event|Exceeded (?:job|step) memory limit|\bOOMKilled\b"),
    Rule("task oom", Role.FAULT, "host_oom", rf"srun: error: (?P<host>{HOST}): tasks? (?P<tasks>[\d,-]+): Out Of Memory"),
    Rule("task exit", Role.DEATH, "crash", rf"srun: error: (?P<host>{HOST}): tasks? (?P<tasks>[\d,-]+): (?:Exited with exit code (?P<code>{N})|(?P<signal>[A-Z][a-z]+))"),
    Rule("container", Role.HINT, "user_error", r"pyxis: (?:failed to import|couldn't start container|container start failed)|enroot-mount: failed",
        "The container did not start: check the image's name, the credentials and the mounts."),
    Rule("no program", Role.HINT, "user_error",
        r"execve\(\): .*: (?:No such file|Permission denied)|: command not found|can't open file '|error while loading shared libraries"
        r"|\.py: error: |torchrun: error: |sbatch: error: |srun: error: Unable to (?:create step|allocate resources)"),
]

LAUNCHER = [
    # The scanner joins these three to the `exitcode` line that follows them in torchrun's summary.
    Rule("summary time", Role.CONTEXT, None, r"  time      : \d"),
    Rule("summary host", Role.CONTEXT, None, rf"  host      : (?P<host>{HOST})"),
    Rule("summary rank", Role.CONTEXT, None, rf"  rank      : (?P<rank>{N}) \(local_rank"),
    Rule("summary", Role.DEATH, "crash", rf"  exitcode  : (?P<code>-?{N}) \(pid: (?P<pid>{N})"),
    Rule("worker exit", Role.DEATH, "crash", rf"failed \(exitcode: (?P<code>-?{N})\) local_rank: \d+ \(pid: (?P<pid>{N})"),
    Rule("fatal signal", Role.DEATH, "crash",
        r"(?:Fatal Python error: |Caught signal \d+ \(|line \d+: +\d+ )(?P<signal>Segmentation|Bus|Illegal|Floating|Aborted|Killed)"),
    Rule("interrupted", Role.STOP, "none", START + r"KeyboardInterrupt|Received (?:2|Signals.SIGINT) death signal|got signal: 2\b", "The job was interrupted from a terminal."),
    Rule("signalled", Role.STOP, "preempted", r"Received \S+ death signal|SignalException: Process \d+ got signal|exiting program after receiving SIG",
        "A signal from outside ended the job; the logs do not say who sent it."),
    Rule("finished", Role.CONTEXT, None, r"\[after training is done\]|\[exiting program (?:at iteration|after [\d.]+ minutes)|Training completed"),
    Rule("ignored", Role.CONTEXT, None, r"Exception ignored (?:in|on|while)|--- Logging error ---"),
    Rule("relayed", Role.CONTEXT, None, r"CheckpointException ranks:\s*(?:dict_keys\()?\[(?P<ranks>[\d, ]*)"),
    Rule("wrapper", Role.CONTEXT, None, r"ChildFailedError|ProcessRaisedException|ProcessExitedException|CalledProcessError.*(?:torchrun|srun)"),
    Rule("rendezvous", Role.COLLATERAL, "crash", rf"The node '(?P<host>{HOST})_\d+_\d+' has failed to .* the rendezvous '(?P<job>[^']+)'"),
    Rule("communicator", Role.LAYOUT, None, rf"NCCL INFO .*comm \S+ rank (?P<member>{N}) n[rR]anks (?P<world>{N}) .*Init COMPLETE"),
    Rule("address", Role.LAYOUT, None, r"NCCL INFO (?:Bootstrap ?: Using|NET/\w+ : Using .*OOB) [\w.-]+:(?P<address>[\da-f.:]+)<"),
    Rule("world", Role.LAYOUT, None, rf"using world size: (?P<world>{N})"),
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
    # An aborted broadcast leaves garbage where a size should be.
    Rule("absurd allocation", Role.COLLATERAL, "crash", r"Tried to allocate more than 1EB"),
    Rule("gpu oom", Role.FAULT, "gpu_oom",
        r"CUDA out of memory|CUDA [Ee]rror:? out of memory|Cuda failure (?:2 )?'out of memory'|Failed to CUDA (?:calloc|malloc)|\[CUDA\]: out of memory"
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
    Rule("port down", Role.LINK, "interconnect", r"NET/IB ?: .*async (?:fatal )?event.*(?:port error|(?:local|device) (?:catastrophic|fatal) error)"),
    Rule("transfer failed", Role.LINK, "interconnect",
        r"NET/IB ?: Got completion from peer (?:::ffff:)?(?P<peer>[\w.:-]+)<.*(?:(?:status=|error )12\b|RETRY_EXC_ERR)"),
    Rule("fabric error", Role.LINK, "interconnect", r"NET/IB ?: Got completion|ibv_modify_qp failed|NET/OFI .*completed with error|NCCL WARN .*No route to host"),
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
    Rule("nccl error", Role.COLLATERAL, "crash", r"nccl(?:System|Internal)Error|NCCL error|DistBackendError"),
]

PYTHON = [
    # Faults of the surroundings, which a second try may not meet.
    Rule("transient", Role.EXCEPTION, "crash",
        r"DataLoader worker .* (?:killed by signal|exited unexpectedly)|INTERNAL ASSERT FAILED|BrokenProcessPool|"
        + START + r"(?:\w+\.)*(?:Connection\w*Error|TimeoutError|ReadTimeout\w*|SystemError)(?:: |\s*$)"),
    Rule("exception", Role.EXCEPTION, "user_error", START + r"(?:\w+\.)*(?:(?:[A-Z]\w*)?(?:Error|Exception)|StopIteration|[A-Z]\w*(?:NotFound|Unsupported))(?:: |\s*$)"),
]

RULES = [*KERNEL, *SLURM, *LAUNCHER, *NUMERICS, *GPU, *HOST_AND_STORAGE, *NETWORK, *PYTHON]
