#!/usr/bin/env bash
# Runs a command where there is no network but loopback. Ray and Slurm would otherwise reach outward.
set -euo pipefail

if [ -z "${ELASTIC_FSM_ISOLATED:-}" ]; then
    as_root=()
    [ "$(id -u)" = 0 ] || as_root=(--map-root-user)
    ELASTIC_FSM_ISOLATED=1 exec unshare "${as_root[@]}" --net --mount "$0" "$@"
fi

ip link set lo up
ip addr add 127.0.0.2/8 dev lo  # Slurm's daemons fail in getaddrinfo without a second address
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
echo "nameserver 127.0.0.1" >"$scratch/resolv.conf"
mount --bind "$scratch/resolv.conf" /etc/resolv.conf
echo "{}" >"$scratch/ray_bootstrap_config.yaml"  # else Ray looks for a cloud's metadata

HOME=$scratch RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 "$@"
