//! Keeps a container from overwriting its launcher's program (CVE-2019-5736).
//!
//! A command such as `/proc/self/exe` runs that program inside the container, where its file can
//! then be opened. So the launcher first starts again from a copy that nothing can write to.

use std::{
    ffi::{CStr, CString},
    fs::File,
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::{ffi::OsStringExt, fs::MetadataExt},
    },
};

use rustix::fs::{SealFlags, StatVfsMountFlags, fcntl_get_seals, fstatvfs};

use super::{
    raw::{self, MountChange},
    sealed,
};

/// Returns once this process runs from a safe file, under `name`.
pub fn protect_executable(name: &CStr) -> io::Result<()> {
    let program = File::open("/proc/self/exe")?;
    let is_sealed =
        || fcntl_get_seals(&program).is_ok_and(|seals| seals.contains(SealFlags::WRITE));
    if fstatvfs(&program)?
        .f_flag
        .contains(StatVfsMountFlags::RDONLY)
        || is_sealed()
    {
        // The exec has named it after a descriptor.
        return Ok(rustix::thread::set_name(name)?);
    }
    let copy = match read_only_mount(&program) {
        Ok(mount) => mount,
        Err(_) if is_out_of_reach(&program)? => return Ok(()),
        Err(_) => sealed::copy_of("sortie", program)?,
    };
    let text = |word: std::ffi::OsString| CString::new(word.into_vec());
    let arguments = std::env::args_os()
        .map(text)
        .collect::<Result<Vec<_>, _>>()?;
    let addresses = arguments.iter().map(|argument| argument.as_ptr() as usize);
    let addresses: Vec<_> = addresses.chain([0]).collect();
    unsafe extern "C" {
        static environ: usize;
    }
    let fd = copy.as_raw_fd() as usize;
    let flags = libc::AT_EMPTY_PATH as usize;
    // SAFETY: reads a string and two lists of strings, of which no other thread changes any.
    let failed = unsafe {
        raw::call(
            libc::SYS_execveat,
            [
                fd,
                raw::address(c""),
                addresses.as_ptr() as usize,
                environ,
                flags,
            ],
        )
    };
    Ok(failed.map(drop)?)
}

/// It is in no mount namespace, so nobody can make it writable again.
fn read_only_mount(program: &File) -> rustix::io::Result<OwnedFd> {
    let mount = raw::copy_tree(program, c"", false)?;
    MountChange::read_only()
        .apply(&mount, false)
        .map(|()| mount)
}

/// Whether only root may write to it, for a user whose containers cannot be root.
fn is_out_of_reach(program: &File) -> io::Result<bool> {
    let file = program.metadata()?;
    Ok(!rustix::process::geteuid().is_root() && file.uid() == 0 && file.mode() & 0o022 == 0)
}
