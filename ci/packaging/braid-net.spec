# Wraps the tree that ci/packaging/dist has built and staged.
%global debug_package %{nil}
%global _build_id_links none
%global __os_install_post %{nil}
%global _binary_payload w6.xzdio

Name: braid-net
Version: %{braid_version}
Release: 1
Summary: %{braid_summary}
License: Apache-2.0
Prefix: /usr
Requires: glibc >= %{oldest_glibc}
Recommends: libibverbs

%description
%{braid_description}

%install
cp -a "%{staged}/." "%{buildroot}"

%files
/usr/bin/braid
/usr/include/braid_inspect.h
/usr/lib/braid
/usr/lib64/libnccl-net-braid.so
/usr/lib64/librccl-net-braid.so
/usr/share/bash-completion/completions/braid
/usr/share/fish/vendor_completions.d/braid.fish
/usr/share/zsh/site-functions/_braid
%doc /usr/share/man/man1/braid.1
%license /usr/share/doc/braid-net
