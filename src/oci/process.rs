//! What a container's first process and an exec both need besides their description.

use std::{os::unix::net::UnixStream, sync::Arc};

use serde_json::{Value, json};

use super::{OCI_VERSION, Result, cannot, log, streams};
use crate::{
    rootfs::Accounts,
    spawn::{self, Child, Gate, Options, seccomp},
    spec::{
        blueprint::{Namespace, Process, Root},
        bundle::{Bundle, Profile},
        capability,
    },
};

/// Adds the seccomp filter and `HOME`.
pub fn complete(process: &mut Process, bundle: &Bundle) -> Result {
    let wanted = process.capabilities.bounding | process.capabilities.permitted;
    if let Some(profile) = &bundle.seccomp {
        process.seccomp = Some(Arc::new(seccomp::compile(
            profile,
            process.capabilities.bounding,
        )?));
    }
    if !bundle.blueprint.namespaces.contains_key(&Namespace::User)
        && let Ok(own) = rustix::thread::capabilities(None)
        && let lacking @ 1.. = wanted & !own.permitted.bits()
    {
        log::warn(capability::ignored(capability::names(lacking)));
    }
    if !process.env.iter().any(|entry| entry.starts_with("HOME=")) {
        let home = home(&bundle.blueprint.root, process.uid);
        process
            .env
            .push(format!("HOME={}", home.as_deref().unwrap_or("/")));
    }
    Ok(())
}

fn home(root: &Root, uid: u32) -> Option<String> {
    let Root::Directory(root) = root else {
        return None;
    };
    let accounts = Accounts::read(std::slice::from_ref(root)).ok()?;
    accounts.find(&uid.to_string()).ok()?.home
}

/// Carries the descriptor of `SCMP_ACT_NOTIFY` from the process to the profile's agent.
pub struct Listener<'a> {
    profile: &'a Profile,
    from_child: UnixStream,
}

impl<'a> Listener<'a> {
    /// Makes the process stop at [`Gate::Ready`], by when it has sent the descriptor.
    pub fn open(bundle: &'a Bundle, options: &mut Options) -> Result<Option<Self>> {
        let Some(profile) = bundle.seccomp.as_ref().filter(|profile| profile.notifies()) else {
            return Ok(None);
        };
        let (from_child, theirs) = UnixStream::pair().map_err(cannot("create a socket"))?;
        options.listener_socket = Some(Arc::new(theirs.into()));
        options.gates.push(Gate::Ready);
        Ok(Some(Self {
            profile,
            from_child,
        }))
    }

    pub fn hand_over(&self, child: &Child, state: Value) -> Result {
        let message = json!({
            "ociVersion": OCI_VERSION,
            "fds": ["seccompFd"],
            "pid": child.pid(),
            "metadata": self.profile.listener_metadata,
            "state": state,
        });
        let listener = spawn::receive_descriptor(&self.from_child);
        let listener = listener.map_err(cannot("receive the seccomp listener"))?;
        streams::send(
            &self.profile.listener_path,
            message.to_string().as_bytes(),
            listener,
        )
    }
}
