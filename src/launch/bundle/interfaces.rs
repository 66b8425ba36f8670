//! `linux.netDevices`: moves interfaces of the host into the container, with their addresses.

use std::{collections::BTreeMap, io};

use crate::{
    network::{Netns, Route},
    spawn::Child,
    spec::{Failure, Stage},
};

/// `names` has the name inside by the name on the host.
pub fn move_interfaces(names: &BTreeMap<String, String>, child: &Child) -> Result<(), Failure> {
    if names.is_empty() {
        return Ok(());
    }
    let open = || {
        let netns = Netns::of_process(child.pid())?;
        io::Result::Ok((Route::open()?, netns.enter(Route::open)?, netns))
    };
    let (host, container, netns) =
        open().map_err(Stage::Starting.cannot("open the network namespace"))?;
    names.iter().try_for_each(|(outside, inside)| {
        let moved = host.move_link(outside, netns.fd(), &container, inside);
        moved.map_err(
            Stage::Starting.cannot(&format!("move the interface {outside} into the container")),
        )
    })
}
