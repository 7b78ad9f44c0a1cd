#!/usr/bin/env bash
# Unpack the SLURM packages of a newer Debian suite into DIRECTORY, without installing them.
#
#   unpack-slurm.sh SUITE DIRECTORY
#
# with-slurm.sh runs this SLURM if UDGRAFT_TEST_SLURM_ROOT is DIRECTORY. Requires patchelf.
set -euo pipefail

suite=$1 root=$(realpath --canonicalize-missing "$2")
apt_directory=$(mktemp -d)
trap 'rm -rf "$apt_directory"' EXIT
mkdir -p "$root" "$apt_directory"/{lists,archives}/partial

# shellcheck disable=SC2016 # apt expands it.
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Codename: bookworm')
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] ${mirror%%$'\n'*} $suite main" \
    >"$apt_directory/sources.list"
# With an empty package database, apt downloads every dependency, including the C library.
apt=(apt-get -qq -o "Dir::Etc::SourceList=$apt_directory/sources.list" -o Dir::Etc::SourceParts=-
    -o "Dir::State::Lists=$apt_directory/lists" -o "Dir::Cache=$apt_directory"
    -o Dir::State::status=/dev/null -o APT::Sandbox::User=root)
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends slurm-client slurmctld slurmd
for package in "$apt_directory"/archives/*.deb; do dpkg-deb --extract "$package" "$root/all"; done

libraries=$root/all/usr/lib/$(uname -m)-linux-gnu
for package in "$apt_directory"/archives/slurm{-client,ctld,d}_*.deb; do
    dpkg-deb --extract "$package" "$root"
done
for file in "$root"/usr/{bin,sbin}/* "$libraries"/slurm-wlm/*.so; do
    [[ -f $file && $(head -c 4 "$file") == $'\x7fELF' ]] || continue
    [[ $file == *.so ]] || patchelf --set-interpreter "$libraries"/ld-linux-*.so.* "$file"
    patchelf --force-rpath --set-rpath "$libraries:$libraries/slurm-wlm" "$file"
done
# The PMIx plugin loads libpmix by an absolute path. Replace it by a relative one of equal length.
system_pmix=${libraries#"$root/all"}/pmix2/lib
relative_pmix=$(printf "%-${#system_pmix}s" "\$ORIGIN/../pmix2/lib" | tr ' ' /)
sed -i --follow-symlinks "s|$system_pmix|$relative_pmix|" "$libraries"/slurm-wlm/mpi_pmix*.so
# The packages would create these links through update-alternatives.
for file in "$root"/usr/sbin/*-wlm; do ln -sf "$file" "${file%-wlm}"; done
ln -sfn "$libraries/slurm-wlm" "$root/plugins"
"$root/usr/sbin/slurmd" -V
