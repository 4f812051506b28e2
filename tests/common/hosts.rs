//! Hosts with links between them, as network namespaces.

use std::ffi::OsStr;
use std::process::Command;

use super::command::{Process, TWINLANE};

const NEEDS: &str = "this test needs root, iproute2 and nftables";

pub fn run(command: &str) {
    let status = Command::new("sh").args(["-c", command]).status().expect(NEEDS);
    assert!(status.success(), "`{command}` failed; {NEEDS}");
}

/// The names of namespaces. Host 0 is 192.0.2.1 on `lane0` and 198.51.100.1 on `lane1`; the
/// addresses of host 1 end in 2.
pub struct Hosts(Vec<String>);

impl Hosts {
    fn apart(test: &str, count: usize) -> Self {
        let hosts = Self(
            (0..count)
                .map(|host| format!("twinlane-{}-{test}-{host}", std::process::id()))
                .collect(),
        );
        hosts.0.iter().for_each(|host| run(&format!("ip netns add {host}")));
        hosts
    }

    /// Hosts whose `lane0`, from 192.0.2.1 on, are ports of a bridge on one more.
    pub fn bridged(test: &str, count: usize) -> Self {
        let hosts = Self::apart(test, count + 1);
        hosts.ip(count, "link add name bridge up type bridge mcast_snooping 0");
        for (host, name) in hosts.0[..count].iter().enumerate() {
            hosts.ip(count, &format!("link add name port{host} up master bridge type veth peer name lane0 netns {name}"));
            hosts.ip(host, &format!("address add 192.0.2.{}/24 dev lane0", host + 1));
            hosts.ip(host, "link set lane0 up");
        }
        hosts
    }

    pub fn new(test: &str) -> Self {
        let hosts = Self::apart(test, 2);
        let (a, b) = (&hosts.0[0], &hosts.0[1]);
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

    pub fn ip(&self, host: usize, arguments: &str) {
        run(&format!("ip -n {} {arguments}", self.0[host]));
    }

    /// A counter of the host's kernel.
    pub fn statistic(&self, host: usize, protocol: &str, name: &str) -> u64 {
        let text = String::from_utf8(
            self.command(host, "cat").arg("/proc/net/snmp").output().expect(NEEDS).stdout,
        )
        .unwrap();
        let mut rows = text
            .lines()
            .filter_map(|line| Some(line.strip_prefix(protocol)?.strip_prefix(':')?.split(' ')));
        rows.next()
            .unwrap()
            .zip(rows.next().unwrap())
            .find(|(own, _)| *own == name)
            .unwrap()
            .1
            .parse()
            .unwrap()
    }

    /// Drops packets at random in both directions of a link, one by one and not in whole runs.
    pub fn lose(&self, link: usize, percent: u8) {
        let chain = format!(
            "add chain netdev loss lane{link} {{ type filter hook ingress device lane{link} priority 1; }}"
        );
        let rule = format!(
            "add rule netdev loss lane{link} ip protocol udp numgen random mod 100 < {percent} drop"
        );
        for (number, host) in self.0.iter().enumerate() {
            self.ip(number, &format!("link set lane{link} gso_max_segs 1"));
            run(&format!("ip netns exec {host} nft 'add table netdev loss; {chain}; {rule}'"));
        }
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
        self.ip(1, &format!("link set lane{link} {}", if cut { "down" } else { "up" }));
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        self.0
            .iter()
            .for_each(|host| drop(Command::new("ip").args(["netns", "delete", host]).status()));
    }
}
