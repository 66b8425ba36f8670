//! A file system that never answers.

use std::{ffi::CString, fs::File, os::fd::AsRawFd};

use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use super::Rig;

/// A FUSE mount with no server. Dropping it fails all who wait for it.
pub struct Hung {
    pub path: String,
    device: Option<File>,
}

impl Rig {
    pub fn hung(&self) -> Hung {
        let device = File::options()
            .read(true)
            .write(true)
            .open("/dev/fuse")
            .unwrap();
        let options = format!(
            "fd={},rootmode=40000,user_id=0,group_id=0,allow_other",
            device.as_raw_fd()
        );
        let (path, options) = (self.mkdir("hung"), CString::new(options).unwrap());
        mount("hung", &path, "fuse", MountFlags::empty(), &*options).unwrap();
        Hung {
            path,
            device: Some(device),
        }
    }
}

impl Drop for Hung {
    fn drop(&mut self) {
        self.device.take();
        let _ = unmount(&self.path, UnmountFlags::DETACH);
    }
}
