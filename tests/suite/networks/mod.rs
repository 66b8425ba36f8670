//! The built-in bridge networks, and CNI's protocol against scripted plugins.

mod bridge;
mod created;
mod faults;
mod firewalls;
mod protocol;
mod publishing;
mod recovery;
mod recycling;
mod resolver;
mod routing;
mod site;
mod subnets;

use std::fs;

use crate::{harness::*, server::Server};

/// A plugin that notes each call, runs the file `<its name>.<command>` if there is one, and else
/// succeeds with a result that lists the plugins so far.
const PLUGIN: &str = r#"#!/bin/sh
name=${0##*/} home=${0%/*}/..
read -r request
printf '{"plugin": "%s", "command": "%s", "container": "%s", "netns": "%s", "request": %s}\n' \
    "$name" "$CNI_COMMAND" "$CNI_CONTAINERID" "$CNI_NETNS" "$request" >> "$home/calls"
[ -e "$home/$name.$CNI_COMMAND" ] && . "$home/$name.$CNI_COMMAND"
[ "$CNI_COMMAND" = ADD ] && echo '{"by": "'$name'", "ips": [{"address": "192.0.2.7/24"}]}'
exit 0
"#;

/// The networks and plugins of one test.
pub struct Cni<'a> {
    rig: &'a Rig,
    flags: Vec<String>,
}

impl<'a> Cni<'a> {
    pub fn new(rig: &'a Rig) -> Self {
        rig.tmpfs("/run/sortie-cni", "");
        let real = ["/usr/lib/cni", "/opt/cni/bin", "/usr/libexec/cni"].map(String::from);
        let folders = [rig.mkdir("cni/bin")].into_iter().chain(real);
        let mut flags: Vec<_> = folders.map(|it| format!("--cni-bin-dir={it}")).collect();
        flags.push(format!("--cni-conf-dir={}", rig.mkdir("cni/conf")));
        rig.script("cni/plugin", PLUGIN);
        Self { rig, flags }
    }

    /// This test's folders, and then `more`.
    pub fn flags<'b>(&'b self, more: &[&'b str]) -> Vec<&'b str> {
        let own = self.flags.iter().map(String::as_str);
        own.chain(more.iter().copied()).collect()
    }

    /// A network of scripted plugins.
    pub fn network(&self, name: &str, plugins: &[&str]) {
        let list: Value = plugins.iter().map(|it| self.plugin(it)).collect();
        self.configure(json!({"cniVersion": "1.0.0", "name": name, "plugins": list}));
    }

    /// Installs a scripted plugin, and gives its configuration.
    pub fn plugin(&self, name: &str) -> Value {
        let _ = std::os::unix::fs::symlink("../plugin", self.rig.path(&format!("cni/bin/{name}")));
        json!({"type": name})
    }

    /// Returns the file's path.
    pub fn configure(&self, list: Value) -> String {
        let name = list["name"].as_str().unwrap();
        (self.rig).write(&format!("cni/conf/{name}.conflist"), list.to_string())
    }

    /// `event` reads like `first.ADD`.
    pub fn on(&self, event: &str, script: &str) {
        let draft = self.rig.write("cni/draft", script);
        fs::rename(draft, self.rig.path(&format!("cni/{event}"))).unwrap();
    }

    pub fn calls(&self) -> Vec<Value> {
        let calls = fs::read_to_string(self.rig.path("cni/calls")).unwrap_or_default();
        let whole = calls.split_inclusive('\n').filter(|it| it.ends_with('\n'));
        whole.map(|it| serde_json::from_str(it).unwrap()).collect()
    }

    /// Each call so far, as `ADD first`.
    pub fn history(&self) -> Vec<String> {
        let line = |call: &Value| format!("{} {}", call["command"], call["plugin"]);
        (self.calls().iter().map(|it| line(it).replace('"', ""))).collect()
    }

    /// No lease, interface, firewall rule or entry in the host's roll is left of any container.
    #[track_caller]
    pub fn assert_released(&self) {
        let leftovers = "ip -o link show type veth; iptables-save | grep -e CNI-DN- -e 'id: '; \
             nft list ruleset | grep ' comment .* : '; find dir/networks -name '10.*'; \
            find /run/sortie-cni/networks -type f ! -name '.*'; find dir/leases -name '10.*'";
        // The kernel removes the interfaces of a dead namespace a little later.
        wait_until("the interfaces to go", || {
            let left = self.rig.shell(leftovers).stdout;
            let is_interface = |line: &str| line.contains(" link/ether ");
            assert!(left.lines().all(is_interface), "{left}");
            left.is_empty()
        });
    }
}

/// Whether the real plugins are installed.
pub fn has_plugins() -> bool {
    let folders = ["/usr/lib/cni", "/opt/cni/bin", "/usr/libexec/cni"];
    let found = (folders.iter()).any(|folder| which(&format!("{folder}/bridge")).is_some());
    if !found {
        report_skip("the CNI plugins are not installed (scripts/test installs them)");
    }
    found
}

/// The status after DEL. A wait does not last out a slow one.
#[track_caller]
fn released(server: &Server, id: &str) -> Value {
    wait_for("the end of the cleanup", || {
        Some(server.status(id)).filter(|status| status["state"] == "finished")
    })
}

/// Runs a container on the default bridge that connects to `address`, and prints what it is sent.
#[track_caller]
fn connect_from_bridge(rig: &Rig, address: &str) -> Ran {
    let volume = rig.payload_volume();
    let flags = ["--network", "bridge", "-v", &volume];
    rig.run(&[&flags[..], &["/payload", "connect", address]].concat())
}
