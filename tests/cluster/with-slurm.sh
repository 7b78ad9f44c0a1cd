#!/usr/bin/env bash
# Run a command on a private SLURM cluster of four nodes, each with four fake V100s. Requires root.
#
#   with-slurm.sh COMMAND...
#
# The cluster has its own network and PID namespaces, so no process outlives COMMAND.
# UDGRAFT_TEST_SLURM_ROOT selects a SLURM from unpack-slurm.sh instead of the installed one.
set -euo pipefail

if [[ $$ != 1 ]]; then
    # Not under /tmp, which containers mount: a real slurmd's spool directory is hidden from them.
    directory=$(mktemp -d /var/spool/udgraft-test.XXXXXX)
    trap 'rm -rf "$directory"' EXIT
    UDGRAFT_TEST_SLURM=$directory unshare --net --pid --mount-proc --kill-child bash "$0" "$@"
    exit
fi

directory=$UDGRAFT_TEST_SLURM host=$(hostname -s)
ip link set lo up
ip address add 127.0.0.2/8 dev lo # Without a second address, SLURM cannot resolve 127.0.0.1.
chmod 755 "$directory"
mkdir -p "$directory"/{state,log,run,dev} "$directory"/spool/n{1..4}
for gpu in 0 1 2 3; do mknod "$directory/dev/gpu$gpu" c 1 3; done

echo "Name=gpu Type=v100 File=$directory/dev/gpu[0-3]" >"$directory/gres.conf"
cat >"$directory/slurm.conf" <<CONF
ClusterName=test
SlurmctldHost=$host(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$directory/run/munge.sock
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation=$directory/state
SlurmdSpoolDir=$directory/spool/%n
TmpFS=$directory/spool/%n
SlurmctldPidFile=$directory/run/controller.pid
SlurmdPidFile=$directory/run/%n.pid
SlurmctldLogFile=$directory/log/controller.log
SlurmdLogFile=$directory/log/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=1000
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MessageTimeout=60
MinJobAge=3600
MaxArraySize=8
ReturnToService=2
MailProg=/bin/true
GresTypes=gpu
NodeName=n[1-4] NodeHostname=$host NodeAddr=127.0.0.1 Port=[17001-17004] CPUs=32 RealMemory=192000 Gres=gpu:v100:4
PartitionName=gpu Nodes=ALL Default=YES MaxTime=INFINITE State=UP
PartitionName=other Nodes=ALL MaxTime=INFINITE State=UP
CONF

# If this script runs inside a job, the commands below must not inherit that cluster's variables.
unset "${!SLURM_@}" "${!SBATCH_@}" "${!SQUEUE_@}"
export SLURM_CONF=$directory/slurm.conf PATH=$PATH:/usr/sbin
if [[ ${UDGRAFT_TEST_SLURM_ROOT:-} ]]; then
    slurm_root=$(realpath "$UDGRAFT_TEST_SLURM_ROOT")
    PATH=$slurm_root/usr/bin:$slurm_root/usr/sbin:$PATH
    echo "PluginDir=$slurm_root/plugins" >>"$SLURM_CONF"
    echo CgroupPlugin=disabled >"$directory/cgroup.conf"
fi
mungekey --create --keyfile "$directory/munge.key"
munged --key-file="$directory/munge.key" --socket="$directory/run/munge.sock" \
    --pid-file="$directory/run/munged.pid" --log-file="$directory/log/munged.log" \
    --seed-file="$directory/munge.seed"
slurmctld -c
for node in n{1..4}; do slurmd -N "$node" -d "$(command -v slurmstepd)"; done

until [[ $(sinfo --noheader --partition=gpu --states=idle --format=%D) == 4 ]]; do
    if ((SECONDS > 90)); then
        tail "$directory"/log/*.log >&2
        echo "Error: the test cluster did not start within 90 seconds." >&2
        exit 1
    fi
    sleep 0.5
done

# All nodes are one machine with few cores, so MPI uses loopback and yields the CPU while waiting.
export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp OMPI_MCA_mpi_yield_when_idle=1
export OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_oob_tcp_if_include=lo GLOO_SOCKET_IFNAME=lo
"$@"
