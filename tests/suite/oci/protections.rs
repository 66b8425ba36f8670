//! What the advisories of other runtimes have taught.

use std::{
    fs,
    io::ErrorKind,
    os::{fd::AsRawFd, unix::fs::symlink},
};

use super::*;

/// CVE-2019-5736.
#[test]
fn the_runtimes_file_cannot_be_written_through_the_container() {
    let oci = Runtime::new();
    oci.bundle("c", "", json!({}));
    oci.shell(&format!(
        "cp {OCI} runtime && ./runtime --root state create -b c c"
    ))
    .ok();
    let seen_inside = File::open(format!("/proc/{}/exe", oci.state("c")["pid"])).unwrap();
    oci.remove("c");
    let again = format!("/proc/self/fd/{}", seen_inside.as_raw_fd());
    let error = File::options().append(true).open(again).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ReadOnlyFilesystem);
}

/// CVE-2024-21626.
#[test]
fn no_descriptor_or_directory_of_the_host_gets_in() {
    let oci = Runtime::new();
    oci.bundle("c", "payload fds", json!({}));
    assert_eq!(
        oci.shell(&format!("{OCI} --root state --log log run -b c c 3<. 9<."))
            .ok(),
        "0 1 2\n"
    );
    oci.sleeper("d", json!({}));
    for fd in 3..rounds(20, 6) {
        let cwd = format!("/proc/self/fd/{fd}");
        oci.run("", json!({"process": {"cwd": cwd}}))
            .fails(1, "working directory");
        oci.call(&["exec", "--cwd", &cwd, "d", "true"])
            .fails(255, "working directory");
    }
    oci.remove("d");
}

/// CVE-2021-30465.
#[test]
fn a_link_in_the_root_leads_no_mount_out_of_it() {
    let oci = Runtime::new();
    let outside = oci.mkdir("outside");
    symlink(format!("../../../..{outside}"), oci.path("rootfs/link")).unwrap();
    let mounts = json!([{"destination": "/link/made", "type": "tmpfs"}]);
    let table = oci.run("cat /proc/mounts", json!({"mounts": mounts})).ok();
    assert!(table.contains(&format!(" {outside}/made tmpfs")), "{table}");
    assert_eq!(fs::read_dir(outside).unwrap().count(), 0);
}

/// CVE-2019-19921 and CVE-2023-27561.
#[test]
fn proc_cannot_be_moved_or_replaced() {
    let oci = Runtime::new();
    let false_proc = json!([{"destination": "/proc/self", "type": "tmpfs"}]);
    oci.run("", json!({"mounts": false_proc}))
        .fails(1, "inside /proc");
    fs::remove_dir(oci.path("rootfs/proc")).unwrap();
    symlink("tmp", oci.path("rootfs/proc")).unwrap();
    oci.run("", json!({}))
        .fails(1, "must be mounted on ordinary directory");
}

/// CVE-2025-31133.
#[test]
fn a_false_dev_null_is_never_used_as_a_mask() {
    let mut oci = Runtime::new();
    let keep = |mount: &Value| !mount["destination"].as_str().unwrap().starts_with("/dev");
    oci.config["mounts"].as_array_mut().unwrap().retain(keep);
    symlink("/proc/sys/kernel/hostname", oci.path("rootfs/dev/null")).unwrap();
    oci.run("", json!({})).fails(1, "cannot mask");
}
