"""What the kernel and the cluster's controller say. It may concern any job."""
# ruff: noqa: E501
# fmt: off

from ..clues import Role, Rule
from .patterns import HOST, HOSTS, N

# The last line of a file: it tells how old a kernel message is, where the log has only uptimes.
LAST_LINE = Rule("last line", Role.CONTEXT, None, r"^(?:<\d>)?\[ *\d+\.\d{6}\]")

_FRAME = r"(?:^|[\]:]) *"
# Kernel modules, and then the calls through which any file system is entered or waited for.
_FILE_SYSTEMS = r"nfs\w*|sunrpc|lustre|ptlrpc|obdclass|osc|mdc|lov|lmv|mmfs\w*|ceph|libceph|fuse|beegfs|weka\w*|panfs|dvs\w*|cifs|orangefs|virtiofs|xfs|ext4|jbd2|btrfs|zfs"
_FILE_CALLS = (
    r"vfs_|do_filp_open|path_openat|path_lookupat|iterate_dir|do_fsync|filemap_|io_schedule|folio_wait_|wait_on_page_|balance_dirty_pages"
    r"|request_wait_answer|(?:fuse|nfs|nfs4|rpc|ext4|jbd2|xfs|btrfs|ceph)_"
)

KERNEL = [
    Rule("xid", Role.SYSTEM, "gpu_hardware", r"Xid \((?:PCI:)?[0-9a-fA-F:.]+\): \d"),
    Rule("off the bus", Role.SYSTEM, "gpu_hardware", r"NVRM: .*fallen off the bus"),
    # Only the first line of that message has a time, and `MultilineMessages` lends it to the rest.
    Rule("heading", Role.CONTEXT, None, r"NVRM: The NVIDIA GPU [0-9a-fA-F:.]+\s*$"),
    Rule("adapter failed", Role.SYSTEM, "gpu_hardware", r"NVRM: .*(?:RmInitAdapter failed|rm_init_adapter failed)"),
    Rule("reset required", Role.SYSTEM, "gpu_hardware", r"NVRM: .*NV_ERR_RESET_REQUIRED"),
    Rule("driver loaded", Role.CONTEXT, None, r"NVRM: loading NVIDIA|\] Linux version \d|kernel: Linux version \d|^-- (?:Boot|Reboot) "),
    Rule("kernel link down", Role.SYSTEM, "interconnect",
        r"mlx\d_core .*(?:Link (?:down|DOWN)|health compromised|[Ff]atal error \d+ detected|firmware internal error)"),
    Rule("host failed", Role.SYSTEM, "node_lost", r"Kernel panic - not syncing|Uncorrected hardware memory error|MCE: Killing .* hardware memory corruption"),
    Rule("oom killer", Role.SYSTEM, "host_oom", rf"[Oo]ut of memory.*: Kill(?:ed)? process (?P<pid>{N})|oom-kill:constraint=.*,pid=(?P<pid_2>{N})"),
    Rule("file system stalled", Role.SYSTEM, "storage",
        r"nfs: server \S+ not responding|Lustre(?:Error)?: .*(?:was evicted|was lost|has timed out|Request sent has)"
        r"|mmfs: .*(?:unmounted|expelled)|I/O error, dev (?:nvme|sd|md)|EXT4-fs error|XFS \(\w+\): .*(?:I/O error|[Ss]hutting down)"
        r"|ceph: mds\d+ (?:hung|caps stale)|libceph: (?:osd|mon)\d+ .*(?:down|connect error)|beegfs: .*Communication error|CIFS:? VFS: .*has not responded|nvme\d+: .*timeout, (?:reset|abort)"),
    Rule("blocked task", Role.SYSTEM, "hang", rf"INFO: task .*:(?P<pid>{N}) blocked (?:in I/O wait )?for more than {N} seconds|task:.* state:D .* pid: *(?P<pid_2>{N})"),
    # The kernel marks with "?" the frames that are only left-overs on the stack.
    Rule("frame in a driver", Role.DETAIL, None, _FRAME + r"[\w.]+\+0x\w+/0x\w+ \[(?P<driver>nvidia\w*|amdgpu)[\] ]", continues="blocked task"),
    Rule("frame in a file system", Role.DETAIL, None,
        _FRAME + rf"(?:[\w.]+\+0x\w+/0x\w+ \[(?P<filesystem>{_FILE_SYSTEMS})[\] ]|_*(?P<filesystem_2>{_FILE_CALLS})[\w.]*\+0x)", continues="blocked task"),
    Rule("kernel segfault", Role.SYSTEM, "crash", rf"(?:python|pt_)[\w.]*\[(?P<pid>{N})\]:? (?:segfault at|general protection|trap invalid opcode)"),
    Rule("lockup", Role.SYSTEM, "hang", r"BUG: soft lockup|Watchdog detected hard LOCKUP"),
]

CONTROLLER = [
    Rule("job killed with node", Role.SYSTEM, "node_lost",
        rf"(?:Killing|[Rr]equeue(?: job)?) (?:JobId=|job_id |job )(?P<job>{N})\S* (?:StepId=\S+ )?(?:on failed node|due to failure of node) (?P<hosts>{HOSTS})"
        rf"|Removing failed node (?P<hosts_2>{HOSTS}) from (?:JobId=|job_id )(?P<job_2>{N})|Killing StepId=(?P<job_3>{N})\S* on failed node (?P<hosts_3>{HOSTS})"),
    Rule("node silent", Role.SYSTEM, "node_lost",
        rf"[Nn]odes? (?P<hosts>{HOSTS}) (?:not responding|unexpectedly rebooted|not resumed by ResumeTimeout)|Node (?P<hosts_2>{HOST}) status is now: NodeNotReady"),
]
