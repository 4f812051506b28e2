//! `twinlane pub`, `sub` and `call`

mod interface;

use std::io::{self, IsTerminal, Read, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::value_parser;
use twinlane::media::{Instant, Link, Media};
use twinlane::message::{Envelope, Node, Port, Priority, Protocol, Received, Subscription};
use twinlane::replicate::BoxedMedia;

use self::interface::Interface;
use crate::output::{log, or_dash, print_json};
use crate::process::{self, Lifetime, seconds};

/// The most bytes in a payload, and the extent unless one is given.
const MAX_PAYLOAD: usize = 1 << 20;
/// How long a transfer may wait to be sent.
const LIFETIME: Duration = Duration::from_secs(5);
/// How long a sender waits for a fabric to connect.
const CONNECTING: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
struct Network {
    /// udp://ADDRESS for multicast on the interface with that address, udp://ADDRESS:PORT?to=PEER:PORT,
    /// can://NAME, canfd://NAME or fabric+PROVIDER://HOST:PORT[?listen]; repeat for redundancy
    #[arg(long, short, required = true)]
    interface: Vec<Interface>,
    /// This node's ID [default: anonymous]
    #[arg(long, short, value_name = "ID", value_parser = value_parser!(u16).range(..65_535))]
    node_id: Option<u16>,
}

#[derive(clap::Args)]
struct Content {
    /// The payload, as text [default: standard input]
    #[arg(long, conflicts_with = "hex")]
    text: Option<String>,
    /// The payload, in hexadecimal
    #[arg(long)]
    hex: Option<String>,
    /// From 0, the most urgent, to 7
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u8).range(..8))]
    priority: u8,
    /// The first transfer-ID [default: with CAN, 0; else the time, so that a new run is never taken for a repeat]
    #[arg(long, value_name = "N")]
    transfer_id: Option<u64>,
}

#[derive(clap::Args)]
pub struct Pub {
    /// The subject-ID
    #[arg(value_parser = value_parser!(u16).range(..8192))]
    subject: u16,
    #[command(flatten)]
    network: Network,
    #[command(flatten)]
    content: Content,
    /// Stop after this many messages [default: 1, or with --period no limit]
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Seconds between messages
    #[arg(long, value_name = "N", value_parser = seconds)]
    period: Option<Duration>,
    #[command(flatten)]
    lifetime: Lifetime,
}

#[derive(clap::Args)]
pub struct Sub {
    /// The subject-IDs
    #[arg(value_parser = value_parser!(u16).range(..8192), required_unless_present = "echo")]
    subject: Vec<u16>,
    #[command(flatten)]
    network: Network,
    /// Also serve this service, answering each request with its own payload
    #[arg(long, value_name = "SERVICE", value_parser = value_parser!(u16).range(..512), requires = "node_id")]
    echo: Option<u16>,
    /// Cut payloads at this many bytes
    #[arg(long, value_name = "BYTES", default_value_t = MAX_PAYLOAD)]
    extent: usize,
    /// Stop after this many transfers
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Print a line of JSON for each transfer
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    lifetime: Lifetime,
}

#[derive(clap::Args)]
#[command(mut_arg("node_id", |id| id.required(true).help("This node's ID")))]
pub struct Call {
    /// The server's node-ID
    #[arg(value_parser = value_parser!(u16).range(..65_535))]
    server: u16,
    /// The service-ID
    #[arg(value_parser = value_parser!(u16).range(..512))]
    service: u16,
    #[command(flatten)]
    network: Network,
    #[command(flatten)]
    content: Content,
    /// Seconds to wait for the response
    #[arg(long, value_name = "N", value_parser = seconds, default_value = "1")]
    timeout: Duration,
    /// Print the response as JSON
    #[arg(long)]
    json: bool,
}

impl Pub {
    pub fn run(self) -> Result<()> {
        let (payload, mut node) = (self.content.payload()?, self.network.node(CONNECTING)?);
        let mut envelope = self.content.envelope(&self.network, Port::Message(self.subject), None);
        let (mut due, count) = (
            Instant::now(),
            self.count.unwrap_or(if self.period.is_some() { u64::MAX } else { 1 }),
        );
        for _ in 0..count {
            node.poll(Instant::now());
            while (Instant::now() < due || is_backed_up(&node)) && !self.lifetime.is_over() {
                node.wait(
                    Lifetime::PATIENCE.min((due - Instant::now()).max(Duration::from_micros(50))),
                );
            }
            if self.lifetime.is_over() {
                break;
            }
            envelope.deadline = Instant::now() + LIFETIME;
            node.queue(&envelope, &[&payload])?;
            envelope.transfer_id = envelope.transfer_id.wrapping_add(1);
            due += self.period.unwrap_or_default();
        }
        self.network.finish(node)
    }
}

impl Sub {
    pub fn run(self) -> Result<()> {
        let mut node = self.network.node(Duration::ZERO)?;
        let ports: Vec<_> = self
            .subject
            .iter()
            .copied()
            .map(Port::Message)
            .chain(self.echo.map(Port::Request))
            .collect();
        ports.iter().try_for_each(|port| {
            self.network.subscribe(&mut node, *port, Subscription::new(self.extent))
        })?;
        log("listening");
        let mut left = self.count.unwrap_or(u64::MAX);
        while left > 0 && !self.lifetime.is_over() {
            let now = node.wait(Lifetime::PATIENCE);
            for port in &ports {
                while let Some(transfer) = (left > 0).then(|| node.receive(*port)).flatten() {
                    left -= 1;
                    print(&transfer, self.json)?;
                    let (Port::Request(service), request) = (*port, transfer.metadata) else {
                        continue;
                    };
                    let (port, priority, deadline) =
                        (Port::Response(service), request.priority, now + LIFETIME);
                    let envelope = Envelope {
                        port,
                        priority,
                        destination: request.source,
                        transfer_id: request.transfer_id,
                        deadline,
                    };
                    let fragments: Vec<&[u8]> =
                        transfer.payload.fragments().map(|fragment| &**fragment).collect();
                    node.queue(&envelope, &fragments)
                        .unwrap_or_else(|error| log(format_args!("cannot respond: {error}")));
                }
            }
        }
        log(format_args!("dropped: {}", serde_json::to_string(&node.drops())?));
        if self.echo.is_some() { self.network.finish(node) } else { Ok(()) }
    }
}

impl Call {
    pub fn run(self) -> Result<()> {
        let (payload, mut node, port) =
            (self.content.payload()?, self.network.node(CONNECTING)?, Port::Response(self.service));
        self.network.subscribe(
            &mut node,
            port,
            Subscription { timeout: Duration::ZERO, ..Subscription::new(MAX_PAYLOAD) },
        )?;
        let request =
            self.content.envelope(&self.network, Port::Request(self.service), Some(self.server));
        let request = Envelope { deadline: Instant::now() + self.timeout, ..request };
        node.queue(&request, &[&payload])?;
        while Instant::now() < request.deadline && !process::interrupted() {
            node.wait(Lifetime::PATIENCE.min(request.deadline - Instant::now()));
            while let Some(response) = node.receive(port) {
                if response.metadata.answers(
                    self.server,
                    request.transfer_id,
                    self.network.has_can(),
                ) {
                    return print(&response, self.json);
                }
            }
        }
        self.network.finish(node)?;
        bail!("node {} did not answer within {:?}", self.server, self.timeout)
    }
}

impl Network {
    fn has_can(&self) -> bool {
        self.interface.iter().any(|interface| interface.protocol == Protocol::Can)
    }

    /// Waits up to `patience` for an interface to come up, and then a little for the others.
    fn node(&self, patience: Duration) -> Result<Node<BoxedMedia>> {
        let (mut node, mut media) = (
            Node::new(self.node_id)?,
            self.interface.iter().map(Interface::open).collect::<Result<Vec<_>>>()?,
        );
        let (mut give_up, is_up) = (Instant::now() + patience, |media: &BoxedMedia| {
            matches!(media.link(), Link::Up { .. })
        });
        while !media.iter().all(is_up) && Instant::now() < give_up && !process::interrupted() {
            media.iter_mut().for_each(|media| media.poll(Instant::now(), &mut drop));
            if media.iter().any(is_up) {
                give_up = give_up.min(Instant::now() + patience / 10);
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        if let (Some(fault), false) =
            (media[0].fault(), patience.is_zero() || media.iter().any(is_up))
        {
            bail!("{}: {fault}", self.interface[0].text);
        }
        for (interface, media) in self.interface.iter().zip(media) {
            node.add_interface(interface.protocol, media)
                .with_context(|| interface.text.clone())?;
        }
        Ok(node)
    }

    fn subscribe(
        &self,
        node: &mut Node<BoxedMedia>,
        port: Port,
        rules: Subscription,
    ) -> Result<()> {
        node.subscribe(port, rules).with_context(|| self.faults(node).join("; "))
    }

    /// Sends what is left, and fails if no interface got everything out.
    fn finish(&self, mut node: Node<BoxedMedia>) -> Result<()> {
        while node
            .interfaces()
            .any(|interface| interface.queued > 0 || interface.items.in_flight() > 0)
            && !process::interrupted()
        {
            node.wait(Duration::from_millis(1));
        }
        self.faults(&node).iter().for_each(log);
        let mut failures = node.interfaces().map(|each| {
            each.items.failed
                + each.transfers.expired
                + each.transfers.failed
                + each.transfers.refused
        });
        ensure!(
            failures.any(|failures| failures == 0),
            "on every interface, something could not be sent"
        );
        Ok(())
    }

    fn faults(&self, node: &Node<BoxedMedia>) -> Vec<String> {
        let named = node.interfaces().zip(&self.interface);
        named
            .filter_map(|(status, interface)| {
                Some(format!("{}: {}", interface.text, status.media.fault()?))
            })
            .collect()
    }
}

impl Content {
    fn payload(&self) -> Result<Vec<u8>> {
        let mut bytes = match (&self.text, &self.hex) {
            (_, Some(digits)) => {
                hex::decode(digits.split_whitespace().collect::<String>()).context("--hex")?
            }
            (text, None) => text.clone().unwrap_or_default().into_bytes(),
        };
        if self.text.is_none() && self.hex.is_none() && !io::stdin().is_terminal() {
            io::stdin().take(MAX_PAYLOAD as u64 + 1).read_to_end(&mut bytes)?;
        }
        ensure!(bytes.len() <= MAX_PAYLOAD, "the payload is over the limit of {MAX_PAYLOAD} bytes");
        Ok(bytes)
    }

    fn envelope(&self, network: &Network, port: Port, destination: Option<u16>) -> Envelope {
        let transfer_id = self.transfer_id.unwrap_or(if network.has_can() {
            0
        } else {
            twinlane::ring::tai_now()
        });
        Envelope {
            port,
            priority: Priority::from_level(self.priority),
            destination,
            transfer_id,
            deadline: Instant::NEVER,
        }
    }
}

/// Whether even the quickest interface is still busy with the last message.
fn is_backed_up(node: &Node<BoxedMedia>) -> bool {
    node.interfaces().all(|interface| interface.queued > 0)
}

fn print(transfer: &Received, json: bool) -> Result<()> {
    let (metadata, payload) =
        (transfer.metadata, hex::encode(transfer.payload.bytes().collect::<Vec<_>>()));
    let (kind, port) = match metadata.port {
        Port::Message(subject) => ("message", subject),
        Port::Request(service) => ("request", service),
        Port::Response(service) => ("response", service),
    };
    let (source, transfer_id, priority) =
        (metadata.source, metadata.transfer_id, metadata.priority as u8);
    if !json {
        return Ok(writeln!(
            io::stdout(),
            "{kind} {port} from {} #{transfer_id}: {payload}",
            or_dash(source)
        )?);
    }
    let protocol = if transfer.protocol == Protocol::Udp { "udp" } else { "can" };
    print_json(&serde_json::json!({
        "kind": kind, "port": port, "source": source, "transfer_id": transfer_id,
        "priority": priority, "protocol": protocol, "payload": payload,
    }))
}
