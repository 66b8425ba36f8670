//! The surroundings of a host: machines on its networks, each a network namespace.

use std::{
    fs::File,
    io::Read,
    net::{TcpStream, UdpSocket},
    os::fd::AsFd,
    time::Duration,
};

use super::bridge::{address, web};
use crate::{harness::*, server::Server};

/// A network namespace, by a process that is in it.
#[derive(Clone, Copy)]
pub struct Place(pub i32);

impl Place {
    pub fn of(status: &Value) -> Self {
        Self(status["pid"].as_i64().unwrap_or_else(|| panic!("{status}")) as i32)
    }

    /// A socket that `work` makes stays in the namespace.
    pub fn enter<T: Send>(self, work: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(format!("/proc/{}/ns/net", self.0)).unwrap();
        let inside = || {
            rustix::thread::move_into_link_name_space(namespace.as_fd(), None).unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }

    /// Whether the payload answers at `address`, which has a port.
    pub fn reaches(self, address: &str) -> bool {
        self.enter(|| is_answered(address))
    }

    pub fn udp(self, address: &str) -> UdpSocket {
        self.enter(|| udp(address))
    }
}

pub fn udp(address: &str) -> UdpSocket {
    let socket = UdpSocket::bind(address).unwrap();
    socket.set_read_timeout(Some(patience())).unwrap();
    socket
}

pub fn is_answered(address: &str) -> bool {
    let limit = Duration::from_secs(rounds(2, 10) as u64);
    let mut answer = String::new();
    let read =
        TcpStream::connect_timeout(&address.parse().unwrap(), limit).and_then(|mut stream| {
            stream.set_read_timeout(Some(limit))?;
            stream.read_to_string(&mut answer)
        });
    read.is_ok() && answer == "hello\n"
}

/// It answers on port 80, and sends all that it has no other route for to the host.
pub struct Machine {
    _process: Process,
    place: Place,
}

impl std::ops::Deref for Machine {
    type Target = Place;

    fn deref(&self) -> &Place {
        &self.place
    }
}

impl Machine {
    /// Behind the host's new `interface`. The host is at `{ipv4}.1` and `{ipv6}::1`, and the machine at 2.
    pub fn behind(rig: &Rig, interface: &str, ipv4: &str, ipv6: &str) -> Self {
        let arguments = [
            "-n",
            payload(),
            "listen",
            "[::]:80",
            "say",
            "ready",
            "sleep",
            "1800",
        ];
        let process = rig.command("unshare").args(arguments).start();
        process.wait_for_stdout("ready");
        let pid = process.pid();
        rig.shell(&format!(
            "set -e; ip link add {interface} type veth peer eth0 netns {pid}
            echo 0 > /proc/sys/net/ipv6/conf/{interface}/accept_dad
            ip address add {ipv4}.1/24 dev {interface}; ip address add {ipv6}::1/64 dev {interface} nodad
            ip link set {interface} up
            nsenter -n -t {pid} sh -ec 'echo 0 > /proc/sys/net/ipv6/conf/eth0/accept_dad
                ip address add {ipv4}.2/24 dev eth0; ip address add {ipv6}::2/64 dev eth0 nodad
                ip link set eth0 up; ip route add default via {ipv4}.1; ip route add default via {ipv6}::1'"
        ))
        .ok();
        wait_until("the link", || is_answered(&format!("[{ipv6}::2]:80")));
        Self {
            _process: process,
            place: Place(pid),
        }
    }

    /// At 192.0.2.2 and 2001:db8:1::2.
    pub fn on_lan(rig: &Rig) -> Self {
        Self::behind(rig, "lan", "192.0.2", "2001:db8:1")
    }

    /// At 198.51.100.2 and 2001:db8:2::2.
    pub fn on_vpn(rig: &Rig) -> Self {
        Self::behind(rig, "vpn", "198.51.100", "2001:db8:2")
    }
}

/// A rig whose host has only loopback, and forwards nothing.
pub fn host() -> Rig {
    let rig = Rig::new();
    rig.tmpfs("/run/sortie-cni", "");
    // A new namespace copies this from the real host.
    std::fs::write("/proc/sys/net/ipv4/ip_forward", "0").unwrap();
    rig
}

/// Launches a container that answers on port 80. Gives its place, and its address with that port.
#[track_caller]
pub fn launch_web(server: &Server, id: &str, network: &str, publish: &[&str]) -> (Place, String) {
    let mut spec = web(publish);
    spec["network"] = json!(network);
    let status = server.launch(id, spec);
    let launched = (Place::of(&status), address(&status) + ":80");
    server.wait_for_log(id, "ready");
    launched
}

/// Only the test sees it.
pub fn set_resolv_conf(rig: &Rig, text: &str) {
    let file = rig.write("resolv.conf", text);
    rustix::mount::mount_bind(file, "/etc/resolv.conf").unwrap();
}

/// All that sortie might change of the host's network.
pub fn state(rig: &Rig) -> String {
    let settings = "grep -r '' /proc/sys/net/ipv[46]/conf/*/{forwarding,accept_r[ae]*}";
    let firewalls =
        "nft -s list ruleset; ! grep -q filter /proc/net/ip_tables_names || iptables-legacy -S";
    rig.shell(&format!("ip -br link; ip route; {firewalls}; {settings}"))
        .ok()
}
