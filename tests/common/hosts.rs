//! Two hosts with two links between them, as network namespaces.

use std::ffi::OsStr;
use std::process::Command;

use super::command::{Process, TWINLANE};

const NEEDS: &str = "this test needs root, iproute2 and nftables";

pub fn run(command: &str) {
    let status = Command::new("sh").args(["-c", command]).status().expect(NEEDS);
    assert!(status.success(), "`{command}` failed; {NEEDS}");
}

/// The names of two namespaces. Host 0 is 192.0.2.1 on `lane0` and 198.51.100.1 on `lane1`; the
/// addresses of host 1 end in 2.
pub struct Hosts([String; 2]);

impl Hosts {
    pub fn new(test: &str) -> Self {
        let hosts =
            Self(["a", "b"].map(|host| format!("twinlane-{}-{test}-{host}", std::process::id())));
        let [a, b] = &hosts.0;
        run(&format!("ip netns add {a} && ip netns add {b}"));
        for (link, network) in ["192.0.2", "198.51.100"].into_iter().enumerate() {
            run(&format!(
                "ip -n {a} link add name lane{link} type veth peer name lane{link} netns {b}"
            ));
            for (host, number) in [(a, 1), (b, 2)] {
                run(&format!(
                    "ip -n {host} address add {network}.{number}/24 dev lane{link} && ip -n {host} link set lane{link} up"
                ));
            }
        }
        hosts
    }

    pub fn command(&self, host: usize, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &self.0[host]]).arg(program);
        command
    }

    pub fn twinlane(&self, host: usize, arguments: &str) -> Process {
        Process::start(self.command(host, TWINLANE).args(arguments.split(' ')))
    }

    /// Drops every frame on a link as it comes in, so that neither end is told.
    pub fn cut_silently(&self, link: usize, cut: bool) {
        let drop = format!(
            "add chain netdev cut lane {{ type filter hook ingress device lane{link} priority 0; policy drop; }}"
        );
        let rules = if cut {
            format!("add table netdev cut; {drop}")
        } else {
            "delete table netdev cut".into()
        };
        self.0.iter().for_each(|host| run(&format!("ip netns exec {host} nft '{rules}'")));
    }

    pub fn cut_carrier(&self, link: usize, cut: bool) {
        run(&format!(
            "ip -n {} link set lane{link} {}",
            self.0[1],
            if cut { "down" } else { "up" }
        ));
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        self.0
            .iter()
            .for_each(|host| drop(Command::new("ip").args(["netns", "delete", host]).status()));
    }
}
