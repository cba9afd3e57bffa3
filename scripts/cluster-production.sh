# Sourced by scripts/cluster: what its production profile adds. The machines take /usr and /etc
# from a Debian release with a recent Slurm, and everything else from this machine.
release=trixie
system=${CLUSTER_SYSTEM:-/var/cache/outlast-cluster/$release}
packages=(
    slurmctld slurmd slurmdbd slurm-client munge mariadb-server iproute2 procps mawk mount
    libffi8 libsqlite3-0 libstdc++6 libreadline8t64 # for this machine's Python
)
controllers=(freezer cpuset)

is_installed() { [ "$(cat "$system/packages" 2>/dev/null)" = "${packages[*]}" ]; }
require_system() { is_installed || fail "the production profile needs \`$self install\` first"; }

install_system() {
    ! is_installed || return 0
    [ "$(id -u)" = 0 ] || fail "installing needs root"
    command -v mmdebstrap >/dev/null || fail "mmdebstrap is not installed: see $self --help"
    [ ! -e "$system" ] || [ -e "$system/packages" ] || fail "$system exists, and is something else"
    local mirror=${CLUSTER_MIRROR:-} keys=/usr/share/keyrings/debian-archive-keyring.gpg partial
    : "${mirror:=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)}"
    [ -n "$mirror" ] || fail "apt knows no Debian mirror: run apt-get update, or set CLUSTER_MIRROR"
    mkdir -p "${system%/*}"
    partial=$(mktemp -d "$system.XXXXXX")
    chmod 755 "$partial"
    # In namespaces, so that none of its mounts or processes can outlive it.
    if ! unshare --mount --pid --mount-proc --fork --kill-child mmdebstrap --quiet \
        --variant=essential --include="${packages[*]}" --aptopt='Acquire::Retries "5"' \
        --aptopt=<(apt-config dump Acquire --no-empty | grep -iE 'proxy|check-') \
        $release "$partial" "deb [signed-by=$keys] $mirror $release main"; then
        rm -rf --one-file-system "$partial"
        fail "Debian $release could not be installed"
    fi
    touch "$partial/etc/hosts"
    echo "${packages[*]}" >"$partial/packages"
    rm -rf --one-file-system "$system"
    mv "$partial" "$system"
}

configure_production() {
    echo "$subnet6::254 login" >>"$state/etc/hosts"
    for number in $(seq "$count"); do
        echo "$subnet6::$number ip-n$number n$number"
    done >>"$state/etc/hosts"
    cat >"$state/topology.conf" <<CONF
BlockName=block0 Nodes=n[1-$((count / 2))]
BlockName=block1 Nodes=n[$((count / 2 + 1))-$count]
BlockSizes=$((count / 2))
CONF
    install -m 600 /dev/stdin "$state/slurmdbd.conf" <<CONF
AuthInfo=socket=$state/munge/socket
$(grep ^CommunicationParameters= <<<"${CLUSTER_CONF:-}" || true)
DbdHost=login
SlurmUser=root
PidFile=$state/spool/slurmdbd.pid
LogFile=$state/log/slurmdbd.log
PrivateData=accounts,jobs,usage,users
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
CONF
    if make_cgroups; then
        printf '%s\n' CgroupPlugin=cgroup/v1 ConstrainCores=yes >"$state/cgroup.conf"
    else
        echo "cluster: warning: no cgroup v1 ${controllers[*]} here, so jobs get no cgroups" >&2
        echo CgroupPlugin=disabled >"$state/cgroup.conf"
    fi
}

production_conf() {
    [ ! -e "$state/cgroups" ] || printf '%s\n' ProctrackType=proctrack/cgroup TaskPlugin=task/cgroup
    cat <<CONF
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=login
AccountingStoragePass=$state/munge/socket
AccountingStorageEnforce=associations,limits,qos
AccountingStorageTRES=gres/gpu
PriorityType=priority/multifactor
PrivateData=accounts,jobs,usage,users
PrologFlags=Contain
SlurmctldParameters=enable_stepmgr
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
TopologyPlugin=topology/block
InactiveLimit=30
KillOnBadExit=1
WaitTime=5
CONF
    for number in $(seq "$count"); do
        echo "NodeName=n$number NodeHostname=ip-n$number NodeAddr=ip-n$number $hardware"
    done
}

# Each node gets new groups below this process's own, and sees them as the root of its hierarchies.
make_cgroups() {
    local controller own groups=()
    for controller in "${controllers[@]}"; do
        own=$(sed -n "s/^[0-9]*:$controller://p" /proc/self/cgroup)
        [ -n "$own" ] && [ -w "/sys/fs/cgroup/$controller$own" ] || return 1
        groups+=("/sys/fs/cgroup/$controller${own%/}/outlast-cluster-$$-$RANDOM")
    done
    printf '%s\n' "${groups[@]}" >"$state/cgroups"
    for group in "${groups[@]}"; do make_cgroup "$group"; done
}

make_cgroup() {
    mkdir "$1"
    for file in cpuset.cpus cpuset.mems; do
        [ ! -e "$1/$file" ] || cat "$1/../$file" >"$1/$file"
    done
}

# A node that boots again gets new ones.
enter_cgroups() {
    local boot=$(date +%s%N)
    [ -e "$state/cgroups" ] || return 0
    while read -r group; do
        make_cgroup "$group/$1-$boot"
        echo 0 >"$group/$1-$boot/cgroup.procs"
    done <"$state/cgroups"
}

mount_cgroups() {
    [ -e "$state/cgroups" ] || return 0
    mount -t tmpfs tmpfs /sys/fs/cgroup
    for controller in "${controllers[@]}"; do
        mount --mkdir -t cgroup -o "$controller" cgroup "/sys/fs/cgroup/$controller"
    done
}

# Fails while processes are still dying. Those of a suspended job cannot die until they are thawed.
remove_cgroups() {
    [ -e "$state/cgroups" ] || return 0
    while read -r group; do
        [ -d "$group" ] || continue
        find "$group" -name freezer.state -exec sh -c 'echo THAWED >"$0"' {} \;
        find "$group" -depth -type d -delete || return
    done <"$state/cgroups"
}

enter_system() {
    local checkout=${self%/scripts/*} python folders
    mapfile -t folders < <(find "$checkout" -mindepth 1 -maxdepth 1 -xtype d)
    python=$(readlink -e "$checkout/.venv/bin/python" || true)
    show_to_everyone "${folders[@]}" ${python:+"${python%/bin/*}"}
    for folder in etc usr; do mount --bind --read-only "$system/$folder" "/$folder"; done
    hash -r
}

# Where folders lie in a closed one, such as root's home, the cluster sees an open one in its place
# that holds only them.
show_to_everyone() {
    local index folder folders=("$@") opened=() descriptor
    for folder; do
        exec {descriptor}<"$folder"
        opened+=("/proc/self/fd/$descriptor")
    done
    for index in "${!folders[@]}"; do
        folder=
        while read -rd / name; do
            folder+=$name/
            [ -z "$(find "$folder" -maxdepth 0 ! -perm -o=x 2>/dev/null)" ] ||
                mount -t tmpfs -o mode=755 tmpfs "$folder"
        done <<<"${folders[index]}"
        [ -d "${folders[index]}" ] ||
            mount --no-canonicalize --mkdir --rbind "${opened[index]}" "${folders[index]}"
    done
}

start_accounting() {
    local options=(
        --no-defaults --user=root --datadir="$state/database" --innodb-log-file-size=8M
        --innodb-flush-method=nosync --innodb-flush-log-at-trx-commit=0 --innodb-use-native-aio=0
        --innodb-file-per-table=0 --skip-sync-frm --debug-no-sync --tmpdir="$state/spool"
    )
    mariadb-install-db "${options[@]}" --skip-test-db &>"$state/log/database.log"
    mariadbd "${options[@]}" --skip-grant-tables --bind-address=127.0.0.1 \
        --socket="$state/spool/database" &>>"$state/log/database.log" &
    await mariadb --no-defaults --socket="$state/spool/database" \
        -e 'create database if not exists slurm_acct_db'
    slurmdbd -D &>/dev/null &
    await add_accounts
}

# On a slow machine a request may time out and yet be heard, so only the outcome counts.
add_accounts() {
    sacctmgr --immediate add cluster rehearsal
    sacctmgr --immediate add account lab
    sacctmgr --immediate add user trainer account=lab
    [ "$(sacctmgr -nP show association user=trainer format=cluster,account)" = "rehearsal|lab" ]
}
