//! The id maps of a new user namespace, which only a process outside it can write.

use std::{fmt::Write, fs, io, time::Duration};

use super::Helper;
use crate::spec::{
    Exit,
    blueprint::{Blueprint, IdMap},
};

pub struct IdMaps {
    users: String,
    groups: String,
}

pub fn lines(map: &[IdMap]) -> String {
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
    pub async fn write(&self, pid: i32) -> io::Result<()> {
        let write = |file, text| fs::write(format!("/proc/{pid}/{file}"), text);
        let needs_help = |error: &io::Error| error.kind() == io::ErrorKind::PermissionDenied;
        match write("uid_map", self.users.as_str()) {
            Err(error) if needs_help(&error) => ask("newuidmap", pid, &self.users).await?,
            written => written?,
        }
        let own_group = format!(" {} 1\n", rustix::process::getegid().as_raw());
        let only_own = self.groups.lines().count() == 1 && self.groups.ends_with(&own_group);
        match write("gid_map", &self.groups) {
            // Without privilege, groups can be mapped only once they can no longer be dropped.
            Err(_) if only_own => {
                write("setgroups", "deny").and_then(|()| write("gid_map", &self.groups))
            }
            Err(error) if needs_help(&error) => ask("newgidmap", pid, &self.groups).await,
            written => written,
        }
    }
}

/// These programs map the ranges that `/etc/subuid` and `/etc/subgid` give to a user.
async fn ask(program: &str, pid: i32, map: &str) -> io::Result<()> {
    let helper = Helper {
        program: program.into(),
        args: format!("{pid} {map}")
            .split_whitespace()
            .map(Into::into)
            .collect(),
        deadline: Duration::from_secs(30),
        max_output: 64 << 10,
        ..Helper::default()
    };
    let problem = match Box::pin(helper.run()).await {
        Ok(output) if output.exit == Exit::Code(0) => return Ok(()),
        Ok(output) => String::from_utf8_lossy(&output.stderr)
            .trim()
            .replace('\n', " "),
        Err(error) => format!("{program}: {error}"),
    };
    let remedy = "other ids than the user's own need the package uidmap and ranges in /etc/subuid and /etc/subgid";
    Err(io::Error::other(format!("{problem} ({remedy})")))
}
