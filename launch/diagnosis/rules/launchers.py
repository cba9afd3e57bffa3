"""What launchers and shells say of the processes that they started."""
# ruff: noqa: E501
# fmt: off

from ..clues import Role, Rule
from .patterns import HOST, HOSTS, START, N

_NO_ANSWER = (
    r"Communication connection failure|Socket timed out|Connection (?:timed out|refused|reset)|No route to host|Zero Bytes were transmitted"
    r"|Transport endpoint is not connected|Network is unreachable|Host is down|Message (?:send|receive) failure|Unable to contact"
)
_STATE = r"(?:JobState=|^State: |^\d+(?:_\d+)?[ |].*[ |])"  # in scontrol, seff and sacct
_FATAL_SIGNAL = r"Segmentation|Bus|Illegal|Floating|Aborted|Killed"

SLURM = [
    Rule("node failure", Role.HARDWARE, "node_lost", rf"error: Node failure on (?P<hosts>{HOSTS})"),
    Rule("launch unreachable", Role.UNREACHABLE, "node_lost", rf"Task launch for \S+ failed on node (?P<hosts>{HOST}): (?:{_NO_ANSWER})"),
    # These give no name, or an index, or the names of all the job's nodes.
    Rule("step unreachable", Role.UNREACHABLE, "node_lost",
        r"io error with slurmstepd on node|Aborting, (?:can not test connection to|io error and missing step on|step missing and io error on) node"
        r"|Something is wrong with the boot of the nodes|error: Nodes \S+ are still not ready"),
    Rule("state node failure", Role.UNREACHABLE, "node_lost", _STATE + rf"NODE_FAIL\b(?:.* FailedNode=(?P<hosts>{HOST}))?"),
    # The host in these lines is the survivor that printed them.
    Rule("cancelled with node", Role.STOP, "node_lost", rf"\*\*\* (?:JOB|STEP) (?P<job>{N})\S* ON .* DUE TO NODE FAIL"),
    Rule("time limit", Role.STOP, "time_limit", rf"\*\*\* (?:JOB|STEP) (?P<job>{N})\S* .*DUE TO TIME LIMIT"
        r"|Job \d+ has exceeded its time limit|PBS: job killed: walltime|TERM_RUNLIMIT: |user-provided time limit for job execution has been reached|APPLICATION TIMED OUT|" + _STATE + r"TIMEOUT\b"),
    Rule("preemption", Role.STOP, "preempted", rf"\*\*\* (?:JOB|STEP) (?P<job>{N})\S* .*DUE TO (?:PREEMPTION|JOB REQUEUE)|srun: .*\bPREEMPTED\b"),
    Rule("task failure", Role.FAILURE, "crash", r"\*\*\* (?:JOB|STEP) .*(?:DUE TO TASK FAILURE|FAILED \(non-zero|STEPD TERMINATED)"),
    Rule("cancelled", Role.STOP, "none", rf"\*\*\* (?:JOB|STEP) (?P<job>{N})\S* (?:ON \S+ )?CANCELLED AT",
        "The job was cancelled, and nothing had failed before that. sacct shows by whom."),
    Rule("step ended", Role.STOP, None, rf"srun: (?:launch/slurm: _step_signal: )?Terminating (?:StepId=|job step )(?P<job>{N})"),
    Rule("cgroup oom", Role.FAULT, "host_oom", r"Detected \d+ oom[-_]kill event|Exceeded (?:job|step) memory limit|\bOOMKilled\b"
        r"|exceeded memory limit \(|TERM_MEMLIMIT: |PBS: job killed: v?mem|node was low on resource: memory|" + _STATE + r"OUT_OF_ME"),
    Rule("task oom", Role.FAULT, "host_oom", rf"srun: error: (?P<host>{HOST}): tasks? (?P<tasks>[\d,-]+): Out Of Memory"),
    Rule("task exit", Role.DEATH, "crash", rf"srun: error: (?P<host>{HOST}): tasks? (?P<tasks>[\d,-]+): (?:Exited with exit code (?P<code>{N})|(?P<signal>[A-Z][a-z]+))"),
    Rule("container", Role.HINT, "user_error", r"pyxis: (?:failed to import|couldn't start container|container start failed)|enroot-mount: failed",
        "The container did not start: check the image's name, the credentials and the mounts."),
    Rule("no program", Role.HINT, "user_error",
        r"execve\(\): .*: (?:No such file|Permission denied)|: command not found|can't open file '|error while loading shared libraries|: symbol lookup error: |: version `GLIBC\S+ not found"
        r"|: line \d+: (?:.*: )?(?:No such file or directory|Permission denied|syntax error|unbound variable|cannot execute)|: bad interpreter: "
        r"|python[\d.]*: No module named |Lmod has detected the following error"
        r"|\.py: error: |torchrun: error: |sbatch: error: |srun: error: Unable to (?:create step|allocate resources)"),
    Rule("bad launch", Role.HINT, "user_error",
        r"(?:srun|salloc|sbatch): (?:fatal: |unrecognized option|invalid option)|(?:srun|salloc): error: .*(?:plugin|[Dd]lopen|Invalid (?:MPI|generic|node|partition|account)"
        r"|Unable to (?:layout tasks|satisfy cpu bind|confirm allocation|resolve)|CPU binding outside|Job submit/allocate failed|[Cc]ould not establish a configuration source|Only allocated \d+ nodes|check slurm\.conf|s_p_parse_file|Munge encode failed)",
        "Slurm could not start the step: check srun's options, and its libraries and settings where it was called."),
]

TORCHRUN = [
    # `MultilineMessages` joins these three to the `exitcode` line that follows them in torchrun's summary.
    Rule("summary time", Role.CONTEXT, None, r"  time      : \d"),
    Rule("summary host", Role.CONTEXT, None, rf"  host      : (?P<host>{HOST})"),
    Rule("summary rank", Role.CONTEXT, None, rf"  rank      : (?P<rank>{N}) \(local_rank: (?P<local>\d\d?\d?)"),
    Rule("summary", Role.DEATH, "crash", rf"  exitcode  : (?P<code>-?{N}) \(pid: (?P<pid>{N})"),
    Rule("worker exit", Role.DEATH, "crash", rf"failed \(exitcode: (?P<code>-?{N})\) local_rank: (?P<local>{N}) \(pid: (?P<pid>{N})"),
    Rule("interrupted", Role.STOP, "none", START + r"KeyboardInterrupt|Received (?:2|Signals.SIGINT) death signal|got signal: 2\b|Main process received SIGINT|Ctrl-C caught", "The job was interrupted from a terminal."),
    Rule("signalled", Role.STOP, "preempted", r"Received \S+ death signal|SignalException: Process \d+ got signal|exiting program after receiving SIG|Main process received SIGTERM",
        "A signal from outside ended the job; the logs do not say who sent it."),
    Rule("rendezvous", Role.COLLATERAL, "crash", rf"The node '(?P<host>{HOST})_\d+_\d+' has failed to .* the rendezvous '(?P<job>[^']+)'"),
    Rule("spawned exit", Role.DEATH, "crash", rf"process \d+ terminated with (?:signal (?P<signal>SIG[A-Z]+)|exit code (?P<code>{N}))"),
]

MPI = [
    # Open MPI 4 and 5, and Horovod, which copies its wording.
    Rule("mpirun signal", Role.DEATH, "crash",
        rf"noticed that (?P<mpi>process) rank (?P<task>{N}) with PID \d+ on node (?P<host>{HOST})(?: exited on signal (?P<signal>{N}))?"),
    Rule("mpirun signal number", Role.DETAIL, None, START + rf"(?:(?:exited )?on )?signal (?P<signal>{N})(?: \(|\.)", continues="mpirun signal"),
    Rule("mpirun exit", Role.DEATH, "crash", r"detected that one or more (?P<mpi>processes) exited with non-zero status"),
    Rule("mpirun exit rank", Role.DETAIL, None, rf"Process name: (?:\[\S*,)?(?P<task>{N})\]?\s*$", continues="mpirun exit"),
    Rule("mpirun exit code", Role.DETAIL, None, START + rf"Exit code: +(?P<code>{N})\s*$", continues="mpirun exit"),
    Rule("mpi abort", Role.DEATH, "crash",
        rf"has exited due to (?P<mpi>process) rank (?P<task>{N}) with PID|(?P<mpi_2>MPI_ABORT) was invoked on rank (?P<task_2>{N})|called (?P<mpi_3>MPI_Abort)\(.*- process (?P<task_3>{N})"),
    Rule("daemon lost", Role.UNREACHABLE, "node_lost", r"[OP]RTE has lost communication with (?:a remote|its) daemon|A critical communication path was lost"),
    Rule("daemon's node", Role.DETAIL, None, rf"(?:Remote daemon: .* on node|  hostname: |  Node: ) *(?P<hosts>{HOST})\s*$", continues="daemon lost"),
    # MPICH's and Intel's Hydra. Its exit code can be the raw wait status, in which a signal is a small number.
    Rule("hydra", Role.DEATH, "crash", r"BAD TERMINATION OF ONE OF YOUR (?P<mpi>APPLICATION) PROCESSES"),
    Rule("hydra process", Role.DETAIL, None, rf"= +(?:RANK (?P<task>{N}) )?PID (?P<pid>{N}) RUNNING AT (?P<host>{HOST})", continues="hydra"),
    Rule("hydra status", Role.DETAIL, None, rf"= +(?:EXIT (?:CODE|STATUS): (?:(?P<status>[4679]|11|15)\b|(?P<code>{N}))|KILLED BY SIGNAL: (?P<signal>{N}))", continues="hydra"),
    Rule("hydra signal", Role.DETAIL, None, rf"TERMINATED WITH THE EXIT STRING: .*\(signal (?P<signal>{N})\)", continues="hydra"),
    # Cray's PALS.
    Rule("pals", Role.DEATH, "crash", rf"(?P<host>{HOST}): (?P<mpi>rank) (?P<task>{N}) (?:died from signal (?P<signal>{N})|exited with code (?P<code>[1-9]\d?\d?))"),
    Rule("bad mpirun", Role.HINT, "user_error",
        r"There are not enough slots available|was unable to (?:find the specified executable|launch the specified application)|has detected an attempt to run as root"
        r"|execvp error on file|OMPI was not built with SLURM's PMI|unable to reliably start one or more daemons|[op]rted: (?:command )?not found",
        "The launcher could not start the ranks: check its options, its host file and its paths on every node."),
]

RAY = [
    Rule("ray oom", Role.FAULT, "host_oom", r"killed due to (?:the node running low on memory|memory pressure)|ray\.exceptions\.OutOfMemoryError|RayOutOfMemoryError"),
    Rule("ray preemption", Role.FAULT, "preempted", r"node was preempted: "),
    Rule("ray node lost", Role.UNREACHABLE, "node_lost",
        rf"(?:(?:node name|ip): (?P<hosts>{HOST}) )?has been marked dead because|because its node has died|node was terminated unexpectedly|node it was running on (?:is dead|died)|NodeDiedError"),
    Rule("ray actor raised", Role.FAILURE, "crash", r"The actor died because of an error raised in its creation task"),
    Rule("worker died", Role.DEATH, "crash",
        r"A worker died or was killed while|The (?:actor|worker) died unexpectedly|its worker process has died|local raylet died|ray\.exceptions\.(?:ActorUnavailable|OwnerDied)Error"),
]

OTHER_LAUNCHERS = [
    # The rank in DeepSpeed's command line is only the last one that it started.
    Rule("deepspeed exit", Role.DEATH, "crash", rf"\] exits with return code = (?P<code>-?{N})"),
    Rule("deepspeed hosts", Role.LAYOUT, None, rf"Running on the following workers: (?P<workers>{HOSTS})"),
    Rule("ssh unreachable", Role.UNREACHABLE, "node_lost",
        rf"ssh: connect to host (?P<hosts>{HOST}) port \d+: (?:No route to host|Connection timed out|Host is down)"
        rf"|Connection to (?P<hosts_2>{HOST}) closed by remote host|Timeout, server (?P<hosts_3>{HOST}) not responding"),
    Rule("ssh refused", Role.HINT, "user_error", r"Permission denied \(publickey|Host key verification failed|ssh: Could not resolve hostname|ssh: connect to host .*Connection refused",
        "The launcher could not log in to a node: check the host file, the keys and sshd."),
    Rule("pdsh exit", Role.DEATH, "crash", rf"pdsh@\S+: (?P<host>{HOST}): ssh exited with exit code (?P<code>{N})"),
    Rule("pbs node lost", Role.UNREACHABLE, "node_lost", rf"PBS: job killed: node \d+ \((?P<hosts>{HOST})\) requested job (?:die|terminate)"),
    Rule("lsf exit", Role.DEATH, "crash", rf"^Exited with (?:exit code (?P<code>{N})|signal termination: (?P<signal>{N}))"),
    Rule("hydra config", Role.HINT, "user_error", r"Set the environment variable HYDRA_FULL_ERROR=1"),
    Rule("lightning exit", Role.DEATH, "crash", rf"\[rank: (?P<rank>{N})\] Child process with PID (?P<pid>{N}) terminated with code (?P<code>-?{N})"),
    # Accelerate, and any script that starts the training with subprocess.run.
    Rule("command exit", Role.DEATH, "crash",
        r"CalledProcessError: Command '(?:\[')?(?:[^ ,']*/)?(?:python[\d.]*|torchrun|srun|mpirun|mpiexec|deepspeed|accelerate)[' ]"
        rf"(?:.*(?:died with <Signals\.(?P<signal>SIG[A-Z]+)|returned non-zero exit status (?P<code>{N})))?"),
    Rule("container exit", Role.DEATH, "crash", r"(?:command terminated with exit code|[\w-]\d exited with code|  Exit Code: +) ?(?P<code>[1-9]\d?\d?)\b"),
    Rule("fatal signal", Role.DEATH, "crash",
        rf"(?:Fatal Python error: |Caught signal \d+ \(|line \d+: +\d+ |\] Signal: )(?P<signal>{_FATAL_SIGNAL})|\*\*\* (?P<signal_2>SIG(?:SEGV|BUS|ILL|FPE|ABRT)) received at"
        rf"|(?:{START}|\])(?:(?P<signal_3>Segmentation|Bus|Illegal|Floating) (?:fault|error|instruction|point exception)|(?P<signal_4>Aborted|Killed))(?: +\(core dumped\)|\s*$)"),
    # These stand for an error that is printed elsewhere.
    Rule("wrapper", Role.FAILURE, "crash",
        r"(?:ChildFailedError|ProcessRaisedException|RayTaskError(?:\(\w+\))?|TrainingFailedError|WorkerGroupError|TuneError)(?::|\s*$)"),
]

# Tried last, so that they claim only what no other rule explains.
UNEXPLAINED = [
    Rule("stray connection", Role.CONTEXT, None, r"srun: error: (?:eio_message_socket_accept|slurm_receive_msg|slurm_unpack_received_msg|ioctl)"),
    # Launchers also say this when a user stops the job.
    Rule("winding up", Role.FAILURE, "crash", r"srun: Job step aborted|sigkill_handler\] Killing subprocess"),
    Rule("launcher error", Role.FAILURE, "crash",
        r"(?:srun|salloc): error: |Primary job +terminated normally, but|\[(?:mpiexec|proxy:\S+)@\S+\] .*(?:error|failed)"
        r"|An? [OP]RTE daemon has unexpectedly failed|\*\*\* An error occurred in MPI_|Fatal error in P?MPI_|BackoffLimitExceeded|" + _STATE + r"FAILED[ |]+(?:\(exit|\d+:\d)"),
    Rule("runtime abort", Role.FAILURE, "crash",
        r"terminate called |Fatal Python error: |\(core dumped\)|double free or corruption|(?:free|malloc|munmap_chunk)\(\): (?:invalid|corrupted)|Check failed: |LLVM ERROR: |Assertion `.*' failed"
        r"|Test (?:NCCL|CUDA) failure"),
]
