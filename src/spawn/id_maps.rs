//! The id maps of a new user namespace, which only a process outside it can write.

use std::{fmt::Write, fs, io};

use crate::spec::blueprint::{Blueprint, IdMap};

pub struct IdMaps {
    users: String,
    groups: String,
}

fn lines(map: &[IdMap]) -> String {
    map.iter().fold(String::new(), |mut text, range| {
        let _ = writeln!(text, "{} {} {}", range.container, range.host, range.size);
        text
    })
}

impl IdMaps {
    pub fn of(blueprint: &Blueprint) -> Self {
        Self {
            users: lines(&blueprint.uid_map),
            groups: lines(&blueprint.gid_map),
        }
    }

    /// `pid` must be an unreaped child, so that it cannot name another process.
    pub fn write(&self, pid: i32) -> io::Result<()> {
        let write = |file, text| fs::write(format!("/proc/{pid}/{file}"), text);
        write("uid_map", self.users.as_str())?;
        // Without privilege, groups can be mapped only once they can no longer be dropped.
        write("gid_map", &self.groups).or_else(|_| {
            write("setgroups", "deny")?;
            write("gid_map", &self.groups)
        })
    }
}
